"""Plain depthwise convolution straight from the image, as copying columns would cost more than multiplying them."""

import numpy as np

from numbadcn.cpu.forward.product import Block, Filters, Panels, finish, weigh_channels
from numbadcn.cpu.runtime.compiler import helper
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.memory import fill
from numbadcn.cpu.runtime.threads import Kernel
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, convert
from numbadcn.cpu.samplers.grid import Source
from numbadcn.cpu.samplers.runs import COUNT, ITEM, RUNS_BYTES, Target, X, Y, Z, count_runs, list_runs, run_at

_SUMS_BYTES = 8192  # of a tile, which stay in L1
_TAP_COST = 4  # in multiply-adds


@helper
def _add_row(
    like: Value, sums: Value, source: Value, filters: Value, row_at: Value, first_tap: Value, run: Value
) -> None:
    """Add one row of the kernel to a run's sums. Pixels that have all its taps inside go together."""
    taps, stride, dilation, step = source.kernel.x, source.stride.x, source.dilation.x, source.image.x
    done, last = 0, source.size.x - 1 - (taps - 1) * dilation
    while done < run[COUNT]:
        x, low, high, count = (run[X] + done) * stride - source.padding.x, 0, taps, 1
        if 0 <= x <= last:
            count = min(run[COUNT] - done, (last - x if stride == 1 else (last - x) // stride) + 1)
        while low < high and x + low * dilation < 0:
            low += 1
        while high > low and x + (high - 1) * dilation >= source.size.x:
            high -= 1
        samples, pitch = (row_at + (x + low * dilation) * step, stride * step, dilation * step), filters.row_bytes
        block = Block(0, source.channels, first_tap + low, high - low)
        weigh_channels(like, sums + done * pitch, pitch, samples, count, filters, block, False)
        done += count


@Kernel
def _convolve(
    like: Value, source: Value, target: Value, filters: Value, tile: Value, runs: Value, first: Value, stop: Value
) -> None:
    image, sums, pitch = source.image, runs + RUNS_BYTES, filters.row_bytes
    for start in range(first, stop, tile):
        pixels, run_sums = min(tile, stop - start), sums
        list_runs(runs, target, start, pixels)
        fill(like, sums, pixels * pitch // bytes_of(like), convert(like, 0))
        for number in range(count_runs(runs)):
            run = run_at(runs, number)
            for k in range(source.kernel.z):
                z = run[Z] * source.stride.z - source.padding.z + k * source.dilation.z
                for i in range(source.kernel.y):
                    y = run[Y] * source.stride.y - source.padding.y + i * source.dilation.y
                    if 0 <= z < source.size.z and 0 <= y < source.size.y:
                        row_at = image.start + run[ITEM] * image.item + z * image.z + y * image.y
                        _add_row(
                            like, run_sums, source, filters, row_at, (k * source.kernel.y + i) * source.kernel.x, run
                        )
            run_sums += run[COUNT] * pitch
        finish(like, sums, pitch, pixels, filters, Panels(0, pitch), runs, target.array)


def suits(filters: Filters, like: np.floating) -> bool:
    """Only whole vectors are read, so they must not pass a pixel's end."""
    return filters.depthwise and filters.group_filters * like.itemsize % VECTOR_BYTES == 0


def run(like: np.floating, source: Source, target: Target, pixels: int, filters: Filters) -> None:
    tile = min(max(_SUMS_BYTES // filters.row_bytes, 8), TILE)
    cost = _TAP_COST * source.channels * source.taps
    _convolve.parallel_for((like, source, target, filters, tile), pixels, cost, RUNS_BYTES + tile * filters.row_bytes)
