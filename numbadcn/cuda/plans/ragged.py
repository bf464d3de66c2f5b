"""Plans variable-size convolution: gives the paths the ragged sampler and the LoD im2col kernel."""

from numbadcn.core.formulas import length
from numbadcn.core.specs import Spec
from numbadcn.cuda.plans import launches
from numbadcn.cuda.plans.paths import choice, explicit
from numbadcn.cuda.records.forward import RaggedSource, Sampling
from numbadcn.cuda.records.indexing import Triple
from numbadcn.cuda.runtime.program import (
    OUTPUT,
    Card,
    Convolution,
    Launch,
    Pointer,
    Program,
    RaggedView,
    View,
    operand_views,
    table_view,
)
from numbadcn.problems import Forward, Operands
from numbadcn.problems.network import INPUT_BUFFERS
from numbadcn.problems.parts import Ranges


def plan(problem: Forward, specs: Operands[Spec], card: Card, path: str | None) -> Program:
    data = (given := operand_views(specs)).input
    (taps, channels, product, _), output = problem.operation, View.of(Pointer(OUTPUT), problem.output)
    window = taps.window
    items, out_items = (table_view(buffer, (taps.items, 3)) for buffer in INPUT_BUFFERS.ragged_tables)

    def im2col(pixels: range, columns: View, pitch: int) -> Launch:
        geometry = (channels, *window.kernel), window.stride, window.dilation
        arguments = data, items, columns, out_items, *geometry, (pixels.start, pixels.stop), pitch
        return launches.over_pixels("var_im2col", card, length(pixels), channels, *arguments)

    if product is None:
        return Program("explicit", None, [im2col(range(taps.ragged[1]), output, 0)] if output.nbytes else [], 0)

    def im2col_chunk(chunk: Ranges, columns: View) -> list[Launch]:
        pitch = columns.byte_strides[3] // columns.item_bytes
        flat = Spec.dense((channels * window.taps * pitch,), data.dtype)
        return [im2col(chunk[1], View.of(columns.start, flat), pitch)]

    def source(_: range, readable: View, pieces: int) -> RaggedSource:
        pixel_bytes = readable.byte_strides[2]
        earlier_bytes = readable.byte_strides[0] if isinstance(readable, RaggedView) else pixel_bytes
        geometry = map(Triple.of, (window.stride, window.padding, window.dilation))
        return RaggedSource(readable.start, items.start, earlier_bytes, pixel_bytes, *geometry)

    image = RaggedView.over(data, channels, items)
    target = RaggedView.over(output, product.filters, out_items)
    convolution = Convolution(card, window, product, image, given.weight.in_groups(product.groups), given.bias, target)
    sampling = Sampling("samplers.ragged", (), channels, 1, source)
    return choice.choose(convolution, sampling, lambda: explicit.by_plane(convolution, im2col_chunk), path)
