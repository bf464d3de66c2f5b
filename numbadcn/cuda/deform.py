"""Plans deformable convolution: picks a path, and gives it the deformed sampler or im2col kernel."""

import functools
import math
from dataclasses import replace
from typing import Any

from numbadcn._geometry import ceil_div
from numbadcn._problem import ITEM_BYTES, Deformation, Product, Spec
from numbadcn.cuda import explicit, fused
from numbadcn.cuda.program import OUTPUT, Card, Kernel, Launch, Pointer, Program, View, operand_views
from numbadcn.cuda.records import Deformed, Divisor, Sampler, Strided

_LEAST_FUSED_UNIT = 3  # with many groups of fewer channels than this, chunks would be mostly padding


@functools.lru_cache(maxsize=1024)
def plan(problem: Deformation, specs: tuple[Any, ...], card: Card, path: str | None) -> Program:
    """The launches for a problem. `specs` are of the image, offset and mask, then any weight and bias."""
    image, offset, mask, *filters = operand_views(specs)
    output, window, product = View.of(Pointer(OUTPUT), problem.output), problem.window, problem.product
    im2col = functools.partial(_im2col, problem, image, offset, mask, card)
    instruction = _instruction(card, image.dtype, path) if product else None
    if not problem.output.nbytes:
        return Program("fused" if instruction else "explicit", instruction, [], 0)
    if product is None:
        shape = (problem.batch, problem.channels, *window.kernel, *window.out_size)
        columns = View.of(output.start, Spec.dense(shape, image.dtype))
        return Program("explicit", None, [im2col(tuple(map(range, (problem.batch, *window.out_size))), columns)], 0)

    unit = math.gcd(problem.channels // product.groups, problem.channels // problem.offset_groups)
    if instruction and (path or unit >= min(_LEAST_FUSED_UNIT, problem.channels)):
        program = _plan_fused(problem, product, specs, fused.arrange_channels(specs[0], unit), card, instruction)
        if program:
            return program
        if path:
            raise ValueError(f"path is {path!r}, but this problem is too large for it; expected None or 'explicit'")
    return explicit.plan(im2col, window, product, filters[0], filters[1], output, specs[0].channels_last)


def _instruction(card: Card, dtype: str, path: str | None) -> str | None:
    """The tensor-core instruction that `path` allows, or `None` for the explicit path."""
    usable = ["wgmma"] * (card.capability == 90) + ["mma"] * (card.capability >= 80) if dtype != "float64" else []
    if path == "explicit" or (path is None and not usable):
        return None
    if usable and path in (None, "fused", *usable):
        return path if path in usable else usable[0]
    raise ValueError(
        f"path is {path!r}, which cannot run {dtype} on sm_{card.capability}: fused kernels need sm_80 and a type "
        f"narrower than float64, and wgmma needs sm_90; expected one of {[None, 'explicit', *usable]}"
    )


def _im2col(
    problem: Deformation, image: View, offset: View, mask: View | None, card: Card, box: explicit.Box, columns: View
) -> Launch:
    window, (items, rows, row_part) = problem.window, box
    offset = offset[items, range(offset.shape[1]), rows, row_part]
    mask = mask[items, range(mask.shape[1]), rows, row_part] if mask else replace(offset, shape=(0, 0, 0, 0))
    padding = tuple(
        pad - part.start * step for pad, part, step in zip(window.padding, box[1:], window.stride, strict=True)
    )

    # Threads share a sample where its channels are adjacent, or where samples alone cannot fill the card.
    samples, group_channels = math.prod(offset.shape) // 2, problem.channels // problem.offset_groups
    most_sharing = 1 << max(group_channels // 8, 1).bit_length() - 1
    lanes = min(most_sharing, 32) if columns.byte_strides[1] == ITEM_BYTES[image.dtype] else 1
    blocks = ceil_div(samples, 256 // lanes)
    grid = min(blocks, 2**20), min(ceil_div(8 * card.multiprocessors, blocks), most_sharing // lanes)
    arguments = (
        image[items, *map(range, image.shape[1:])],
        offset,
        mask,
        columns,
        window.stride,
        padding,
        window.dilation,
    )
    return Launch(Kernel("deform_im2col"), grid, (lanes, 256 // lanes), arguments)


def _plan_fused(
    problem: Deformation,
    product: Product,
    specs: tuple[Any, ...],
    channels: fused.Channels,
    card: Card,
    instruction: str,
) -> Program | None:
    image, offset, mask, weight, bias = operand_views(specs)
    window = problem.window

    def source(items: range, readable: View, zeros: Pointer) -> Deformed:
        item_bytes, _, row_bytes, pixel_bytes = readable.byte_strides
        offsets, masks = (Strided.of(view[items, *map(range, view.shape[1:])]) for view in (offset, mask or offset))
        pieces = Divisor.of(channels.pieces(problem.channels // problem.offset_groups))
        geometry = *window.size, *window.stride, *window.padding, *window.dilation
        return Deformed(readable.start, item_bytes, row_bytes, pixel_bytes, zeros, offsets, masks, pieces, *geometry)

    sampler = Sampler("deform_sampler", (offset.dtype, mask and mask.dtype), channels.slot_bytes)
    views = image, weight, bias, View.of(Pointer(OUTPUT), problem.output)
    return fused.plan(sampler, source, channels, window, product, views, specs[3], card, instruction)
