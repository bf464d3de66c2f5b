"""Plans the explicit path: an im2col kernel, cuBLAS and the finish, over boxes of bounded size."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from numbadcn._geometry import Window, ceil_div, round_up
from numbadcn._problem import ITEM_BYTES, Product, Spec, sum_type
from numbadcn.cuda.finishing import describe_output, finish_sums
from numbadcn.cuda.program import SCRATCH_LIMIT, Kernel, Launch, Matmul, Program, Scratch, View
from numbadcn.cuda.records import OCTET, Pixels, Sums

Box = tuple[range, ...]  # items, rows and columns of the output

_WORKSPACE_BYTES = 32 * 2**20  # what cuBLAS asks for on Hopper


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


def plan(
    im2col: Callable[[Box, View], Launch],
    window: Window,
    product: Product,
    weight: View,
    bias: View | None,
    output: View,
    channels_last: bool,
) -> Program:
    """`im2col(box, columns)` fills the columns (N, C, kh, kw, Ho, Wo) of a box of the output."""
    dtype, groups, filters = output.dtype, product.groups, product.filters
    item, sum_item = ITEM_BYTES[dtype], ITEM_BYTES[sum_type(dtype)]
    channels, group_filters, depth = groups * weight.shape[1], filters // groups, math.prod(weight.shape[1:])
    by_pixel = channels_last and groups == 1  # a pixel's column is contiguous, channels innermost
    scratch = Scratch()
    steps: list[Launch | Matmul] = []

    wanted = Spec.dense(weight.shape, dtype, by_pixel).byte_strides
    axes = zip(weight.shape, weight.byte_strides, wanted, strict=True)
    if weight.dtype != dtype or any(size > 1 and has != needs for size, has, needs in axes):
        copy = View(scratch.take(filters * depth * item), weight.shape, wanted, dtype)
        steps.append(Launch(Kernel("copy_array"), (ceil_div(filters * depth, 256), 1), (256, 1), (weight, copy)))
        weight = copy
    weights = View(
        weight.start, (groups, group_filters, depth), (group_filters * depth * item, depth * item, item), dtype
    )

    pixel_bytes = groups * depth * item + filters * sum_item
    cover = list(boxes((output.shape[0], *window.out_size), (SCRATCH_LIMIT - 2**20) // pixel_bytes // 8 * 8))
    pitch = math.prod(map(len, cover[0]))
    pitch = round_up(pitch, 8) if pitch > 8 else pitch  # aligned rows let cuBLAS use its best kernels
    columns_at, sums_at = (scratch.take(pitch * groups * depth * item), scratch.take(pitch * filters * sum_item))
    workspace_bytes = min(_WORKSPACE_BYTES, 16 * round_up(pitch * filters * sum_item, 2**16))
    workspace = View(scratch.take(workspace_bytes), (workspace_bytes // 4,), (4,), "float32")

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
        ending, target = describe_output(output[box[0], range(filters), *box[1:]], 1, bias, product, fused=False)
        steps += [
            im2col(box, View(columns_at, (items, channels, *window.kernel, height, width), strides, dtype)),
            Matmul(left, right, sums, product.precision == "tf32", workspace),
            finish_sums(
                unfinished, Pixels.of(items, height, width, width), ending, target, 1, ceil_div(filters, OCTET), False
            ),
        ]
    return Program("explicit", None, steps, scratch.nbytes)
