"""Plans the explicit path: an im2col kernel, cuBLAS and the finish, over chunks of bounded size."""

import math
from collections.abc import Callable
from dataclasses import replace

from numbadcn._geometry import Window, ceil_div, round_up
from numbadcn._parts import Ranges, chunks_of
from numbadcn._problem import ITEM_BYTES, Spec, sum_type
from numbadcn.cuda.plans import launches
from numbadcn.cuda.plans.finishing import describe_output, finish_sums
from numbadcn.cuda.records.forward import FRAGMENT, Sums
from numbadcn.cuda.records.indexing import VECTOR_BYTES, number_pixels
from numbadcn.cuda.runtime.program import SCRATCH_LIMIT, Convolution, Launch, Matmul, Program, Scratch, View

# By the bytes of a value. cuBLAS cuts a lone float32 product by itself, which few parts do not beat.
_PARTS = {2: (8, 4, 2), 4: (16, 8), 8: ()}
_MOST_TILES = {2: 2, 4: 8}  # of 64x64 sums, on a multiprocessor
_LEAST_PART_DEPTH = 128


def _parts(convolution: Convolution, depth: int) -> int:
    """How many ways to cut the depth, so that a small product still fills the card."""
    card, _, product, image, *_, output = convolution
    tiles, item = ceil_div(output.pixels, 64) * ceil_div(product.filters, 64), image.item_bytes
    for parts in _PARTS[item] if product.groups == 1 else ():
        aligned = depth * item % (parts * VECTOR_BYTES) == 0
        if aligned and depth >= parts * _LEAST_PART_DEPTH and parts * tiles <= _MOST_TILES[item] * card.multiprocessors:
            return parts
    return 1


def padding_before(window: Window, chunk: Ranges) -> tuple[int, ...]:
    """The padding that puts a chunk's first output at 0."""
    return tuple(
        pad - side.start * stride for pad, side, stride in zip(window.padding, chunk[1:], window.stride, strict=True)
    )


def weight_copy(convolution: Convolution, channels_together: bool) -> View | None:
    """The weight as cuBLAS needs it, or `None` if it is so already."""
    weight, dtype = convolution.weight, convolution.image.dtype
    groups, filters, *rest = weight.shape
    dense = Spec.dense((groups * filters, *rest), dtype, channels_together and groups == 1)
    wanted = View.of(weight.start, dense).in_groups(groups)
    return None if weight.dtype == dtype and weight.used_strides == wanted.used_strides else wanted


def plan(convolution: Convolution, im2col: Callable[[Ranges, View], Launch], channels_together: bool) -> Program:
    """`im2col(chunk, columns)` fills the columns (N, C, *kernel, *size) of a chunk (items, *sides) of the output.

    It would rather write a sample's `channels_together`, or else a channel's pixels.
    """
    _, window, product, image, weight, _, output = convolution
    dtype, groups, filters = image.dtype, product.groups, product.filters
    item, sum_item = ITEM_BYTES[dtype], ITEM_BYTES[sum_type(dtype)]
    channels, group_filters, depth = image.shape[1], filters // groups, math.prod(weight.shape[2:])
    by_pixel = channels_together and groups == 1
    scratch = Scratch()
    steps: list[Launch | Matmul] = []

    if copy := weight_copy(convolution, channels_together):
        weight = replace(copy, start=scratch.take(copy.nbytes, packed=True))
        steps.append(launches.copy(convolution.weight, weight)._replace(packs=copy.nbytes))
    parts = _parts(convolution, depth)
    stack, part_depth = groups * parts, depth // parts  # of matrices, and what each sums over
    apart = (part_depth if parts > 1 else group_filters * depth) * item
    weights = View(weight.start, (stack, group_filters, part_depth), (apart, depth * item, item), dtype)

    pixel_bytes = groups * depth * item + parts * filters * sum_item
    cover = list(chunks_of((output.shape[0], *output.shape[2:]), (SCRATCH_LIMIT - 2**20) // pixel_bytes // 8 * 8))
    pitch = math.prod(map(len, cover[0]))
    pitch = round_up(pitch, 8) if pitch > 8 else pitch  # aligned sizes let cuBLAS use its best kernels
    part_bytes = pitch * filters * sum_item
    columns_at, sums_at = scratch.take(pitch * groups * depth * item), scratch.take(parts * part_bytes)
    workspace = scratch.workspace(pitch * filters)

    for chunk in cover:
        items, *size = map(len, chunk)
        count = min(round_up(items * math.prod(size), 8), pitch)  # the sums of the spare pixels are never read
        if by_pixel:
            pixel, channel, tap = depth * item, item, channels * item
            left = View(columns_at, (parts, count, part_depth), (part_depth * item, pixel, item), dtype)
            right, row = weights.swapped(1, 2), filters * sum_item
            sums = View(sums_at, (parts, count, filters), (part_bytes, row, sum_item), sum_type(dtype))
            unfinished = Sums(sums_at, parts, part_bytes, row, sum_item)
        else:
            pixel, channel, tap = item, window.taps * pitch * item, pitch * item
            left, right = weights, View(columns_at, (stack, part_depth, count), (part_depth * tap, tap, item), dtype)
            row = pitch * sum_item
            sums = View(sums_at, (stack, group_filters, count), (group_filters * row, row, sum_item), sum_type(dtype))
            unfinished = Sums(sums_at, parts, part_bytes, sum_item, row)
        strides = math.prod(size) * pixel, channel, tap, pixel
        columns = View(columns_at, (items, channels, window.taps, math.prod(size)), strides, dtype)
        part = output[chunk[0], range(filters), *chunk[1:]]
        finishing, target = describe_output(*convolution.finish, part, 1)
        layout, pixels = "rows" if by_pixel and finishing.dense else "strided", number_pixels(part)
        steps += [
            im2col(chunk, columns.split(3, tuple(size)).split(2, window.kernel)),
            Matmul(left, right, sums, product.precision == "tf32", workspace),
            finish_sums(unfinished, layout, pixels, finishing, target, 1, ceil_div(filters, FRAGMENT)),
        ]
    return Program("explicit", None, steps, scratch.nbytes)
