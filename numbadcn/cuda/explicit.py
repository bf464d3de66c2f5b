"""Plans the explicit path: an im2col kernel, cuBLAS and the finish, over boxes of bounded size."""

import math
from collections.abc import Callable
from dataclasses import replace

from numbadcn._geometry import Window, ceil_div, round_up
from numbadcn._parts import Box, boxes
from numbadcn._problem import ITEM_BYTES, Spec, sum_type
from numbadcn.cuda import launches
from numbadcn.cuda.finishing import describe_output, finish_sums
from numbadcn.cuda.program import SCRATCH_LIMIT, Convolution, Launch, Matmul, Program, Scratch, View
from numbadcn.cuda.records import OCTET, Sums, number_pixels


def padding_before(window: Window, box: Box) -> tuple[int, ...]:
    """The padding that puts a box's first output at 0."""
    return tuple(
        pad - side.start * stride for pad, side, stride in zip(window.padding, box[1:], window.stride, strict=True)
    )


def _dense_weight(weight: View, dtype: str, by_pixel: bool, scratch: Scratch, steps: list[Launch | Matmul]) -> View:
    shape = (weight.shape[0] * weight.shape[1], *weight.shape[2:])
    wanted = View.of(weight.start, Spec.dense(shape, dtype, by_pixel)).in_groups(weight.shape[0])
    if weight.dtype == dtype and weight.used_strides == wanted.used_strides:
        return weight
    copy = replace(wanted, start=scratch.take(wanted.nbytes, packed=True))
    steps.append(launches.copy(weight, copy)._replace(packs=copy.nbytes))
    return copy


def plan(convolution: Convolution, im2col: Callable[[Box, View], Launch], channels_together: bool) -> Program:
    """`im2col(box, columns)` fills the columns (N, C, *kernel, *size) of a box (items, *sides) of the output.

    It would rather write a sample's `channels_together`, or else a channel's pixels.
    """
    _, window, product, image, weight, _, output = convolution
    dtype, groups, filters = image.dtype, product.groups, product.filters
    item, sum_item = ITEM_BYTES[dtype], ITEM_BYTES[sum_type(dtype)]
    channels, group_filters, depth = image.shape[1], filters // groups, math.prod(weight.shape[2:])
    by_pixel = channels_together and groups == 1
    scratch = Scratch()
    steps: list[Launch | Matmul] = []

    weight = _dense_weight(weight, dtype, by_pixel, scratch, steps)
    weights = View.of(weight.start, Spec.dense((groups, group_filters, depth), dtype))

    pixel_bytes = groups * depth * item + filters * sum_item
    cover = list(boxes((output.shape[0], *output.shape[2:]), (SCRATCH_LIMIT - 2**20) // pixel_bytes // 8 * 8))
    pitch = math.prod(map(len, cover[0]))
    pitch = round_up(pitch, 8) if pitch > 8 else pitch  # aligned rows let cuBLAS use its best kernels
    columns_at, sums_at = (scratch.take(pitch * groups * depth * item), scratch.take(pitch * filters * sum_item))
    workspace = scratch.workspace(pitch * filters)

    for box in cover:
        items, *size = map(len, box)
        count = items * math.prod(size)
        if by_pixel:
            pixel, channel, tap = depth * item, item, channels * item
            left = View(columns_at, (1, count, depth), (0, pixel, item), dtype)
            right = replace(weights, shape=(1, depth, filters), byte_strides=(0, item, depth * item))
            sums = View(sums_at, (1, count, filters), (0, filters * sum_item, sum_item), sum_type(dtype))
            unfinished = Sums(sums_at, 1, 0, filters * sum_item, sum_item)
        else:
            pixel, channel, tap = item, window.taps * pitch * item, pitch * item
            left, right = weights, View(columns_at, (groups, depth, count), (depth * tap, tap, item), dtype)
            row = pitch * sum_item
            sums = View(sums_at, (groups, group_filters, count), (group_filters * row, row, sum_item), sum_type(dtype))
            unfinished = Sums(sums_at, 1, 0, sum_item, row)
        strides = math.prod(size) * pixel, channel, tap, pixel
        columns = View(columns_at, (items, channels, window.taps, math.prod(size)), strides, dtype)
        part = output[box[0], range(filters), *box[1:]]
        ending, target = describe_output(*convolution.finish, part, 1)
        layout, pixels = "rows" if by_pixel and ending.dense else "strided", number_pixels(part)
        steps += [
            im2col(box, columns.split(3, tuple(size)).split(2, window.kernel)),
            Matmul(left, right, sums, product.precision == "tf32", workspace),
            finish_sums(unfinished, layout, pixels, ending, target, 1, ceil_div(filters, OCTET)),
        ]
    return Program("explicit", None, steps, scratch.nbytes)
