"""Runs max and average pooling, in vectors over channels."""

import math

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from numbadcn.core.specs import sum_type
from numbadcn.cpu.forward import tiles
from numbadcn.cpu.runtime.compiler import helper
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.threads import Kernel
from numbadcn.cpu.runtime.vectors import TILE, Emitter, Masked, Value, bytes_of, convert
from numbadcn.cpu.samplers import layout
from numbadcn.cpu.samplers.runs import COUNT, ITEM, RUNS_BYTES, Target, X, Y, count_runs, list_runs, run_at, store
from numbadcn.problems import Operands, Pooling

_SPAN = 256  # the channels that are pooled together
_PITCH = 8 * _SPAN + 64
_TAP_COST = 8  # in multiply-adds


@intrinsic
def _pool_vector(
    typing_context: object, share: Value, totals: Value, corner: Value, count: Value, taps: Value, largest: Value
) -> tuple[Signature, Value]:
    """Store the largest, or else the sum, times a `share`, of up to one vector of `count` channels over a window.

    `taps` is the count and the step of its rows, and then of its columns. Each row has a sum of its own, so that a
    large window keeps its accuracy.
    """

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> None:
        share, totals, corner, count, taps, largest = values
        v = Emitter(builder, share.type, VECTOR_BYTES * 8 // signature.args[0].bitwidth)
        load = Masked(v, count).load
        rows, row_step, columns, column_step = cgutils.unpack_tuple(builder, taps)

        def larger(total: ir.Value, value: ir.Value) -> ir.Value:
            wins = builder.or_(builder.fcmp_ordered(">", value, total), builder.fcmp_unordered("uno", value, value))
            return builder.select(wins, value, total)

        with builder.if_else(largest) as branches:
            for branch, join, start in zip(branches, (larger, builder.fadd), (-math.inf, 0.0), strict=True):
                with branch:
                    total = cgutils.alloca_once_value(builder, nothing := v.splat(v.scalar(start)))
                    with cgutils.for_range(builder, rows) as y:
                        row = cgutils.alloca_once_value(builder, nothing)
                        with cgutils.for_range(builder, columns) as x:
                            steps = builder.mul(y.index, row_step), builder.mul(x.index, column_step)
                            builder.store(join(builder.load(row), load(corner, *steps)), row)
                        builder.store(join(builder.load(total), builder.load(row)), total)
                    v.store(builder.fmul(builder.load(total), v.splat(share)), totals)

    return types.void(share, *[types.int64] * 3, types.UniTuple(types.int64, 4), types.boolean), emit


@helper
def _inside(first: Value, taps: Value, dilation: Value, side: Value) -> Value:
    """Return the place of a window's first tap that lies in the image, and how many do."""
    while taps and first < 0:
        first, taps = first + dilation, taps - 1
    while taps and first + (taps - 1) * dilation >= side:
        taps -= 1
    return first, taps


@helper
def _pool_window(like: Value, totals: Value, item_at: Value, count: Value, top_left: Value, pool: Value) -> None:
    """Pool `count` channels of one window into `totals`."""
    (top, left), (image, window, largest, counted, divisor), share = top_left, pool, convert(like, 1)
    (kernel_y, kernel_x), (dilation_y, dilation_x), (height, width) = window.kernel, window.dilation, window.size
    if not largest:
        first_row, stop_row, first_column, stop_column = counted
        rows = min(top + kernel_y, stop_row) - max(top, first_row)
        share = convert(like, 1 / (divisor or rows * (min(left + kernel_x, stop_column) - max(left, first_column))))
    (y, rows), (x, columns) = _inside(top, kernel_y, dilation_y, height), _inside(left, kernel_x, dilation_x, width)
    corner, taps = item_at + y * image.y + x * image.x, (rows, dilation_y * image.y, columns, dilation_x * image.x)
    for done in range(0, count * bytes_of(like), VECTOR_BYTES):
        _pool_vector(share, totals + done, corner + done, count - done // bytes_of(like), taps, largest)


@Kernel
def _pool(like: Value, pool: Value, target: Value, channels: Value, scratch: Value, first: Value, stop: Value) -> None:
    (image, window), runs, sums = pool[:2], scratch, scratch + RUNS_BYTES
    for start in range(first, stop, TILE):
        list_runs(runs, target, start, min(TILE, stop - start))
        for channel in range(0, channels, _SPAN):
            count, totals = min(_SPAN, channels - channel), sums
            for number in range(count_runs(runs)):
                run = run_at(runs, number)
                item_at = image.start + run[ITEM] * image.item + channel * bytes_of(like)
                for x in range(run[X], run[X] + run[COUNT]):
                    top_left = run[Y] * window.stride[0] - window.padding[0], x * window.stride[1] - window.padding[1]
                    _pool_window(like, totals, item_at, count, top_left, pool)
                    totals += _PITCH
            store(like, runs, target.array, (channel, 1, count), sums, _PITCH)


def run(problem: Pooling, output: np.ndarray, given: Operands[np.ndarray]) -> list[tiles.Job] | None:
    """Fill the output. Return the jobs that did so, if they alone would fill it again from the same arrays."""
    image, jobs = given.input, []
    like, channels, window = np.dtype(sum_type(problem.output.dtype)).type(0), image.shape[1], problem.window
    counted = tuple(end for side in problem.counted for end in (side.start, side.stop))
    for items, readable in (reader := layout.Reader(image, like, channels)).slices(image, tiles.COPY_BYTES):
        pool = readable, window, problem.largest, counted, problem.divisor
        arguments = like, pool, Target.of(output[items]), channels
        pixels, cost = len(output[items]) * math.prod(window.out_size), _TAP_COST * channels * window.taps
        jobs.append(tiles.done(_pool, arguments, pixels, cost, RUNS_BYTES + TILE * _PITCH))
    return jobs if reader.in_place else None
