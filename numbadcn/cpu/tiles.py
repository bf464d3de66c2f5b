"""Joins any sampler to the product, a tile of pixels at a time, on all threads.

A sampler is a module with a `Source` record and two helpers, which may use TABLE_BYTES of their own:

    begin_tile(like, table, runs, source, pixels)                   what is worked out once for a tile
    gather(like, table, runs, source, pixels, columns, block)       fill one block of the tile's columns
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload

from numbadcn._geometry import ceil_div
from numbadcn.cpu.memory import aligned
from numbadcn.cpu.product import BLOCK_DEPTH, PITCH, Filters, clear_spare_rows, finish, multiply
from numbadcn.cpu.runs import RUNS_BYTES, Target, list_runs, store
from numbadcn.cpu.threads import spread
from numbadcn.cpu.vectors import HELPER_OPTIONS, ROWS, TILE, Value, bytes_of, kernel

SPAN = 64  # the channels that are sampled together
COPY_BYTES = 16 * 2**20  # an input is re-laid in slices of about this size, which stay in cache
TABLE_BYTES = 20 * 2**10
_SCRATCH_BYTES = 128 * 2**20  # of all threads together


def _of_the_sampler(name: str) -> Callable[..., None]:
    """Calls the helper `name` in the module of its `source` argument's type."""

    def generic(*arguments: Value) -> None:
        raise TypeError(f"{name} can only be called from a kernel")

    @overload(generic, jit_options=HELPER_OPTIONS, strict=False)
    def select(*arguments: Any) -> Callable[..., None]:
        function = getattr(sys.modules[arguments[3].instance_class.__module__], name)
        return lambda *arguments: function(*arguments)

    return generic


_begin_tile, _gather = _of_the_sampler("begin_tile"), _of_the_sampler("gather")


@kernel
def _convolve(
    like: Value,
    source: Value,
    target: Value,
    blocking: Value,
    filters: Value,
    pitch: Value,
    scratch: Value,
    first: Value,
    stop: Value,
) -> None:
    """`blocking` is a tile's pixels, a column's channels and taps, and a block's."""
    tile, channels, taps, block_channels, block_taps = blocking
    table, runs, columns = scratch, scratch + TABLE_BYTES, scratch + TABLE_BYTES + RUNS_BYTES
    sums = columns + tile * PITCH * bytes_of(like)
    for start in range(first, stop, tile):
        pixels = min(tile, stop - start)
        list_runs(runs, target, start, pixels)
        _begin_tile(like, table, runs, source, pixels)
        clear_spare_rows(like, columns, pixels)
        for channel in range(0, channels, block_channels):
            for tap in range(0, taps, block_taps):
                block = (channel, min(block_channels, channels - channel), tap, min(block_taps, taps - tap))
                _gather(like, table, runs, source, pixels, columns, block)
                multiply(like, sums, pitch, columns, pixels, filters, block)
        finish(like, sums, pitch, pixels, filters, runs, target.array)


@kernel
def _im2col(
    like: Value, source: Value, target: Value, blocking: Value, scratch: Value, first: Value, stop: Value
) -> None:
    tile, channels, taps, block_channels, _ = blocking
    table, runs, columns = scratch, scratch + TABLE_BYTES, scratch + TABLE_BYTES + RUNS_BYTES
    for start in range(first, stop, tile):
        pixels = min(tile, stop - start)
        list_runs(runs, target, start, pixels)
        _begin_tile(like, table, runs, source, pixels)
        for channel in range(0, channels, block_channels):
            count = min(block_channels, channels - channel)
            for tap in range(taps):
                _gather(like, table, runs, source, pixels, columns, (channel, count, tap, 1))
                store(like, runs, target.array, (channel * taps + tap, taps, count), columns, PITCH * bytes_of(like))


def run(like: np.floating, source: Any, target: Target, pixels: range, filters: Filters | None) -> None:
    """Convolve some `pixels` of the target or, with no `filters`, store their columns.

    `source` also gives its `channels`, its `kernel` and the `cost` of one entry in multiply-adds.
    """
    channels, taps = source.channels, math.prod(source.kernel)
    entry_cost, sums_pitch, tile = source.cost, 0, TILE
    if filters:
        entry_cost += 1 if filters.depthwise else filters.row_bytes // like.itemsize
        sums_pitch = filters.sums_pitch
        if filters.depthwise or TILE * sums_pitch >= _SCRATCH_BYTES // 8:
            tile = ROWS  # with no weights to reuse, columns had best stay in L1
    block_channels = min(channels, max(BLOCK_DEPTH // taps // SPAN, 1) * SPAN)
    blocking = tile, channels, taps, block_channels, ceil_div(taps, ceil_div(taps, BLOCK_DEPTH // block_channels))
    scratch_bytes = TABLE_BYTES + RUNS_BYTES + tile * (PITCH * like.itemsize + sums_pitch)
    call = (
        _convolve(like, source, target, blocking, filters, sums_pitch)
        if filters
        else _im2col(like, source, target, blocking)
    )
    share(call, pixels, channels * taps * entry_cost, scratch_bytes)


def share(call: Callable[..., None], pixels: range, pixel_cost: int, scratch_bytes: int) -> None:
    """Share `call(scratch, first, stop)` over the pixels, giving each thread its own scratch."""
    owned = []

    def make_worker() -> Callable[[int, int], None]:
        owned.append(memory := aligned(scratch_bytes))
        scratch, start = memory.ctypes.data, pixels.start
        return lambda first, stop: call(scratch, start + first * ROWS, min(start + stop * ROWS, pixels.stop))

    spread(ceil_div(len(pixels), ROWS), ROWS * pixel_cost, make_worker, max(_SCRATCH_BYTES // scratch_bytes, 1))
