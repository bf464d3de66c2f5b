"""Plans the explicit path: an im2col kernel, cuBLAS and the finish, over boxes of bounded size."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from numbadcn._geometry import ceil_div, round_up
from numbadcn._problem import ITEM_BYTES, Spec, sum_type
from numbadcn.cuda.finishing import describe_output, finish_sums
from numbadcn.cuda.program import SCRATCH_LIMIT, Convolution, Kernel, Launch, Matmul, Program, Scratch, View
from numbadcn.cuda.records import OCTET, Pixels, Sums

Box = tuple[range, ...]  # items, rows and columns of the output


def boxes(shape: tuple[int, ...], most: int) -> Iterator[Box]:
    """Cover `shape` with boxes of at most `most` elements, cutting the outer axes first."""
    sides: list[int] = []
    for size in reversed(shape):
        fits = max(most // math.prod(sides), 1)
        sides.insert(0, ceil_div(size, ceil_div(size, fits)))
    cuts = [
        [range(at, min(at + side, size)) for at in range(0, size, side)]
        for size, side in zip(shape, sides, strict=True)
    ]
    return itertools.product(*cuts)


def plan(convolution: Convolution, im2col: Callable[[Box, View], Launch], channels_together: bool) -> Program:
    """`im2col(box, columns)` fills the columns (N, C, kh, kw, Ho, Wo) of a box of the output.

    It would rather write a sample's `channels_together`, or else a channel's pixels.
    """
    _, window, product, image, weight, _, output = convolution
    dtype, groups, filters = output.dtype, product.groups, product.filters
    item, sum_item = ITEM_BYTES[dtype], ITEM_BYTES[sum_type(dtype)]
    channels, group_filters, depth = image.shape[1], filters // groups, math.prod(weight.shape[1:])
    by_pixel = channels_together and groups == 1
    scratch = Scratch()
    steps: list[Launch | Matmul] = []

    if not weight.is_laid_out_as(wanted := Spec.dense(weight.shape, dtype, by_pixel)):
        copy = View.of(scratch.take(wanted.nbytes), wanted)
        steps.append(Launch(Kernel("copy_array"), (ceil_div(filters * depth, 256), 1), (256, 1), (weight, copy)))
        weight = copy
    weights = View.of(weight.start, Spec.dense((groups, group_filters, depth), dtype))

    pixel_bytes = groups * depth * item + filters * sum_item
    cover = list(boxes((output.shape[0], *window.out_size), (SCRATCH_LIMIT - 2**20) // pixel_bytes // 8 * 8))
    pitch = math.prod(map(len, cover[0]))
    pitch = round_up(pitch, 8) if pitch > 8 else pitch  # aligned rows let cuBLAS use its best kernels
    columns_at, sums_at = (scratch.take(pitch * groups * depth * item), scratch.take(pitch * filters * sum_item))
    workspace = scratch.workspace(pitch * filters)

    for box in cover:
        items, height, width = map(len, box)
        count = items * height * width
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
        strides = height * width * pixel, channel, window.kernel[1] * tap, tap, width * pixel, pixel
        ending, target = describe_output(convolution, output[box[0], range(filters), *box[1:]], 1)
        layout, pixels = "rows" if by_pixel and ending.dense else "strided", Pixels.of(items, height, width, width)
        steps += [
            im2col(box, View(columns_at, (items, channels, *window.kernel, height, width), strides, dtype)),
            Matmul(left, right, sums, product.precision == "tf32", workspace),
            finish_sums(unfinished, layout, pixels, ending, target, 1, ceil_div(filters, OCTET)),
        ]
    return Program("explicit", None, steps, scratch.nbytes)
