"""Runs max and average pooling, in vectors over channels."""

import math

import numpy as np

from numbadcn.core.specs import sum_type
from numbadcn.cpu.forward import tiles
from numbadcn.cpu.runtime.compiler import helper
from numbadcn.cpu.runtime.memory import fill
from numbadcn.cpu.runtime.threads import Kernel
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, convert, pointer, vectorise_freely
from numbadcn.cpu.samplers import layout
from numbadcn.cpu.samplers.runs import COUNT, ITEM, RUNS_BYTES, Target, X, Y, count_runs, list_runs, run_at, store
from numbadcn.problems import Operands, Pooling

_SPAN = 256  # the channels that are pooled together
_PITCH = 8 * _SPAN + 64
_TAP_COST = 8  # in multiply-adds


@helper
def _combine(totals: Value, values: Value, count: Value, largest: Value) -> None:
    vectorise_freely()
    if largest:
        for index in range(count):
            total, value = totals[index], values[index]
            totals[index] = value if (value > total) | (value != value) else total
    else:
        for index in range(count):
            totals[index] += values[index]


@helper
def _pool_window(
    like: Value, totals: Value, row: Value, item_at: Value, count: Value, top_left: Value, pool: Value
) -> None:
    """Pool one window into `totals`. Each row has a sum of its own, so that a large window keeps its accuracy."""
    (top, left), (image, window, largest, counted, divisor) = top_left, pool
    (kernel_y, kernel_x), (dilation_y, dilation_x), (height, width) = window.kernel, window.dilation, window.size
    nothing = convert(like, -np.inf if largest else 0.0)
    fill(like, totals, count, nothing)
    for y in range(top, min(top + kernel_y * dilation_y, height), dilation_y):
        if y >= 0:
            fill(like, row, count, nothing)
            for x in range(left, min(left + kernel_x * dilation_x, width), dilation_x):
                if x >= 0:
                    _combine(pointer(like, row), pointer(like, item_at + y * image.y + x * image.x), count, largest)
            _combine(pointer(like, totals), pointer(like, row), count, largest)
    if not largest:
        first_row, stop_row, first_column, stop_column = counted
        rows = min(top + kernel_y, stop_row) - max(top, first_row)
        share = convert(like, 1 / (divisor or rows * (min(left + kernel_x, stop_column) - max(left, first_column))))
        for index in range(count):
            pointer(like, totals)[index] *= share


@Kernel
def _pool(like: Value, pool: Value, target: Value, channels: Value, scratch: Value, first: Value, stop: Value) -> None:
    (image, window), runs, row, sums = pool[:2], scratch, scratch + RUNS_BYTES, scratch + RUNS_BYTES + _PITCH
    for start in range(first, stop, TILE):
        list_runs(runs, target, start, min(TILE, stop - start))
        for channel in range(0, channels, _SPAN):
            count, totals = min(_SPAN, channels - channel), sums
            for number in range(count_runs(runs)):
                run = run_at(runs, number)
                item_at = image.start + run[ITEM] * image.item + channel * bytes_of(like)
                for x in range(run[X], run[X] + run[COUNT]):
                    top_left = run[Y] * window.stride[0] - window.padding[0], x * window.stride[1] - window.padding[1]
                    _pool_window(like, totals, row, item_at, count, top_left, pool)
                    totals += _PITCH
            store(like, runs, target.array, (channel, 1, count), sums, _PITCH)


def run(problem: Pooling, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    image = given.input
    like, channels, window = np.dtype(sum_type(problem.output.dtype)).type(0), image.shape[1], problem.window
    counted = tuple(end for side in problem.counted for end in (side.start, side.stop))
    for items, readable in layout.Reader(image, like, channels).slices(image, tiles.COPY_BYTES):
        pool = readable, window, problem.largest, counted, problem.divisor
        arguments = like, pool, Target.of(output[items]), channels
        pixels = len(output[items]) * math.prod(window.out_size)
        _pool.parallel_for(arguments, pixels, _TAP_COST * channels * window.taps, RUNS_BYTES + (TILE + 1) * _PITCH)
