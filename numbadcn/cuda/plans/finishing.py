"""Plans the finish, which all paths share."""

from numbadcn.core.geometry import ceil_div
from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.records.forward import FRAGMENT, Finish, Output, Phased, Sums
from numbadcn.cuda.records.indexing import Divisor, Pixels, RaggedPixels, Strided, number_pixels
from numbadcn.cuda.runtime.program import (
    INDEX_LIMIT,
    OUTPUT,
    Card,
    Convolution,
    Kernel,
    Launch,
    PhasedView,
    Pointer,
    View,
)
from numbadcn.problems import CLAMPS, Product
from numbadcn.problems.network import INPUT_BUFFERS
from numbadcn.problems.parts import chunks_of

_THREADS = 128


def describe_output(card: Card, product: Product, bias: View | None, view: View, groups: int) -> tuple[Finish, Output]:
    """Return the configuration and the argument that finish `view`, a part of the output with sums in `groups`."""
    group_filters = product.filters // groups
    recent = card.capability >= 80 and view.dtype != "float64"
    packs = view.dtype != "float64" and card.computes_in(view.dtype)
    dense = packs and group_filters % FRAGMENT == 0 and view.has_whole_vectors(group_filters)
    planar = not dense and view.byte_strides[-1] == view.item_bytes
    bias_at = bias.start if bias else 0
    scale_bytes, bias_stride = bias.with_axes(2, 0).byte_strides if bias else (0, 0)
    low, high = CLAMPS[product.activation]
    array = Phased.of(view, group_filters) if isinstance(view, PhasedView) else Strided.of(view)
    kinds = view.dtype, bias.dtype if bias else None
    finishing = Finish(*kinds, product.scaled, dense, planar, view.placement, recent, product.function)
    residual = (Pointer(OUTPUT), Pointer(INPUT_BUFFERS.residual)) if finishing.has_residual else (0, 0)
    clamps = bool(product.activation), low, high
    return finishing, Output(array, group_filters, bias_at, bias_stride, scale_bytes, *clamps, *residual)


def finish_sums(
    sums: Sums,
    layout: str,
    pixels: Pixels | RaggedPixels,
    finishing: Finish,
    output: Output,
    groups: int,
    group_fragments: int,
) -> Launch:
    """Return the launch that adds up the parts of some sums and finishes them. Its kernel explains each `layout`."""
    fragments = groups * group_fragments
    grid, block, columns = over_fragments(pixels, finishing, output, fragments)
    arguments = sums, pixels, output, columns, Divisor.of(group_fragments), fragments
    bounds = _THREADS, 3 if finishing.dtype == "float64" else 6
    return Launch(Kernel("forward.finish_sums", (finishing, layout), bounds), grid, block, arguments)


def copy_from_rows(card: Card, start: Pointer, row_bytes: int, target: View) -> Launch:
    """Return the launch that fills `target` from rows of whole fragments, one for each pixel, in the target's type."""
    channels = target.shape[1]
    finish = describe_output(card, Product(channels, 1, None, None), None, target, 1)
    rows = Sums(start, 1, 0, row_bytes, target.item_bytes)
    return finish_sums(rows, "rounded", number_pixels(target), *finish, 1, ceil_div(channels, FRAGMENT))


def over_fragments(
    pixels: Pixels | RaggedPixels, finishing: Finish, output: Output, fragments: int
) -> tuple[tuple[int, int], tuple[int, int], Divisor]:
    """Return a grid and a block with a thread for each fragment of each pixel, and the blocks that span a pixel."""
    array = output.array.items if isinstance(output.array, Phased) else output.array
    channels_last = array.channel == ITEM_BYTES[finishing.dtype]
    lanes = min(8, 1 << (fragments - 1).bit_length()) if channels_last else 1
    columns, rows = ceil_div(fragments, lanes), _THREADS // lanes
    return (ceil_div(pixels.total, rows) * columns, 1), (lanes, rows), Divisor.of(columns)


def fill_with_bias(convolution: Convolution) -> list[Launch]:
    """Return the launches that fill the output with its finished bias, as though every sum were zero."""
    output, fragments = convolution.output, ceil_div(convolution.product.filters, FRAGMENT)
    steps: list[Launch] = []
    for items, *sides in chunks_of((output.shape[0], *output.shape[2:]), INDEX_LIMIT // fragments):
        part = output[items, range(output.shape[1]), *sides]
        finishing, target = describe_output(*convolution.finish, part, 1)
        steps.append(finish_sums(Sums(0, 0, 0, 0, 0), "rows", number_pixels(part), finishing, target, 1, fragments))
    return steps
