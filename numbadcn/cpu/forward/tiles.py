"""Joins any sampler to the product, a tile of pixels at a time, on all threads.

A sampler is a module with a `Source` record and two helpers, which may use TABLE_BYTES of their own:

    begin_tile(like, table, runs, source, first, pixels)            what is worked out once for a tile
    gather(like, table, runs, source, pixels, columns, block)       fill one block of the tile's columns
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from numbadcn._geometry import ceil_div
from numbadcn.cpu.forward.product import BLOCK_DEPTH, PANEL_BYTES, PITCH, Filters, clear_spare_rows, finish, multiply
from numbadcn.cpu.runtime.threads import Kernel, threads_for
from numbadcn.cpu.runtime.vectors import HELPER_OPTIONS, ROWS, TILE, Value, bytes_of, helper
from numbadcn.cpu.samplers.runs import RUNS_BYTES, Target, list_runs, store

SPAN = 64  # the channels that are sampled together
COPY_BYTES = 16 * 2**20  # an input is repacked in slices of about this size, which stay in cache
TABLE_BYTES = 80 * 2**10
_SUMS_BYTES = 16 * 2**20  # of one thread
_PLACING_COST = 20  # of an entry, from which on a sampler is a deformed one
_WEIGHT_COST = 12  # of bringing one weight to a core, in multiply-adds


def _of_the_sampler(name: str) -> Callable[..., None]:
    """Calls the helper `name` in the module of its `source` argument's type."""

    def generic(*arguments: Value) -> None:
        raise TypeError(f"{name} can only be called from a kernel")

    @overload(generic, jit_options=HELPER_OPTIONS, strict=False)
    def select(*arguments: Any) -> Callable[..., None]:
        return getattr(sys.modules[arguments[3].instance_class.__module__], name).py_func

    return generic


_begin_tile, _gather = _of_the_sampler("begin_tile"), _of_the_sampler("gather")


class Blocking(NamedTuple):
    """A unit of work is one of `parts` of the filters, at one tile of the pixels."""

    first_pixel: int
    stop_pixel: int
    tile: int
    parts: int
    channels: int
    taps: int
    block_channels: int
    block_taps: int
    sums_pitch: int


@helper
def _begin(like: Value, source: Value, target: Value, blocking: Value, scratch: Value, tile: Value) -> Value:
    """The tile's pixels, and the addresses of the sampler's table, the runs and the columns."""
    table, runs, start = scratch, scratch + TABLE_BYTES, blocking.first_pixel + tile * blocking.tile
    pixels = min(blocking.tile, blocking.stop_pixel - start)
    list_runs(runs, target, start, pixels)
    _begin_tile(like, table, runs, source, start, pixels)
    return pixels, table, runs, runs + RUNS_BYTES


@Kernel
def _convolve(
    like: Value,
    source: Value,
    target: Value,
    blocking: Value,
    filters: Value,
    scratch: Value,
    first: Value,
    stop: Value,
) -> None:
    _, _, tile, parts, channels, taps, block_channels, block_taps, pitch = blocking
    panels = -(-filters.row_bytes // PANEL_BYTES)
    for unit in range(first, stop):
        number, share = divmod(unit, parts)
        part = (
            panels * share // parts * PANEL_BYTES,
            min(panels * (share + 1) // parts * PANEL_BYTES, filters.row_bytes),
        )
        pixels, table, runs, columns = _begin(like, source, target, blocking, scratch, number)
        sums = columns + tile * PITCH * bytes_of(like)
        clear_spare_rows(like, columns, pixels)
        for channel in range(0, channels, block_channels):
            for tap in range(0, taps, block_taps):
                block = (channel, min(block_channels, channels - channel), tap, min(block_taps, taps - tap))
                _gather(like, table, runs, source, pixels, columns, block)
                multiply(like, sums, pitch, columns, pixels, filters, block, part)
        finish(like, sums, pitch, pixels, filters, part, runs, target.array)


@Kernel
def _im2col(
    like: Value, source: Value, target: Value, blocking: Value, scratch: Value, first: Value, stop: Value
) -> None:
    channels, taps = blocking.channels, blocking.taps
    for number in range(first, stop):
        pixels, table, runs, columns = _begin(like, source, target, blocking, scratch, number)
        for channel in range(0, channels, blocking.block_channels):
            count = min(blocking.block_channels, channels - channel)
            for tap in range(taps):
                _gather(like, table, runs, source, pixels, columns, (channel, count, tap, 1))
                store(like, runs, target.array, (channel * taps + tap, taps, count), columns, PITCH * bytes_of(like))


@functools.lru_cache(maxsize=1024)
def _cut(pixels: int, most: int, panels: int, width: int, sample_cost: int, threads: int) -> tuple[int, int]:
    """The tile and the parts with which the busiest thread has least to do. Every part gathers the samples anew."""

    def cost(tile: int, parts: int) -> float:
        filters = width * ceil_div(panels, parts) / panels
        return ceil_div(ceil_div(pixels, tile) * parts, threads) * (
            tile * (sample_cost + filters) + _WEIGHT_COST * filters
        )

    options = itertools.product(range(most, 0, -ROWS), range(1, min(panels, threads) + 1))
    return min(options, key=lambda option: cost(*option))


def run(like: np.floating, source: Any, target: Target, pixels: range, filters: Filters | None) -> None:
    """Convolve some `pixels` of the target or, with no `filters`, store their columns.

    `source` also gives its `channels`, its `kernel` and the `cost` of one entry in multiply-adds.
    """
    channels, taps = source.channels, math.prod(source.kernel)
    tile, parts, width, sums_pitch = TILE, 1, 1, filters.sums_pitch if filters else 0
    most = TILE if TILE * sums_pitch < _SUMS_BYTES else ROWS
    if filters and filters.depthwise:  # columns had best stay in L1, unless placing the samples needs long runs
        tile = most if source.cost >= _PLACING_COST else ROWS
    elif filters:
        width, panels = filters.row_bytes // like.itemsize, ceil_div(filters.row_bytes, PANEL_BYTES)
        threads = threads_for(len(pixels) * channels * taps * (source.cost + width))
        tile, parts = _cut(len(pixels), most, panels, width, source.cost, threads)
    block_channels = min(channels, max(BLOCK_DEPTH // taps // SPAN, 1) * SPAN)
    block_taps = ceil_div(taps, ceil_div(taps, BLOCK_DEPTH // block_channels))
    blocking = Blocking(pixels.start, pixels.stop, tile, parts, channels, taps, block_channels, block_taps, sums_pitch)

    units, cost = (
        ceil_div(len(pixels), tile) * parts,
        min(tile, len(pixels)) * channels * taps * (source.cost + width / parts),
    )
    scratch_bytes = TABLE_BYTES + RUNS_BYTES + tile * (PITCH * like.itemsize + sums_pitch)
    if filters:
        _convolve.parallel_for((like, source, target, blocking, filters), units, cost, scratch_bytes)
    else:
        _im2col.parallel_for((like, source, target, blocking), units, cost, scratch_bytes)
