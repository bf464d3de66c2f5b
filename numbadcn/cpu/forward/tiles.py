"""Joins any sampler to the product, a tile of pixels at a time, on all threads.

A sampler is a module with a `Source` record and the helpers `begin_tile` and `gather`, which may use TABLE_BYTES.
One that lists addresses in place of columns has its own `multiply`.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbadcn.core.geometry import ceil_div
from numbadcn.cpu.forward import product
from numbadcn.cpu.forward.product import (
    BLOCK_DEPTH,
    PITCH,
    Block,
    Filters,
    Panels,
    clear_spare_rows,
    finish,
)
from numbadcn.cpu.runtime.compiler import helper
from numbadcn.cpu.runtime.threads import Kernel, threads_for
from numbadcn.cpu.runtime.vectors import ROWS, TILE, WIDE_PANEL_BYTES, Value, bytes_of
from numbadcn.cpu.samplers.runs import RUNS_BYTES, Target, list_runs, store

Job = Callable[[], None]  # launches a kernel again, on the same addresses

SPAN = 64  # the channels that are sampled together
COPY_BYTES = 16 * 2**20  # an input is repacked in slices of about this size, which stay in cache
TABLE_BYTES = 80 * 2**10
_SUMS_BYTES = 16 * 2**20  # of one thread
_PLACING_COST = 20  # of an entry, from which on a sampler is a deformed one
_MOST_ADDRESS_ROWS = 64  # which fit the table
_WEIGHT_COST = 12  # of bringing one weight to a core, in multiply-adds


def _of_the_sampler(function: Callable[..., None]) -> Callable[..., None]:
    """Make a function stand for its namesake in the module of its `source` argument's type, if there is one."""

    def choose(like: Any, table: Any, runs: Any, source: Any, *rest: Any) -> Callable[..., None]:
        return getattr(sys.modules[source.instance_class.__module__], function.__name__, function)

    return helper(function, choose)


@_of_the_sampler
def begin_tile(like: Value, table: Value, runs: Value, source: Value, first: Value, pixels: Value) -> None:
    """Work out what all the blocks of a tile share."""


@_of_the_sampler
def gather(like: Value, table: Value, runs: Value, source: Value, pixels: Value, columns: Value, block: Value) -> None:
    """Fill one block of the tile's columns."""


@_of_the_sampler
def multiply(
    like: Value,
    table: Value,
    sums: Value,
    source: Value,
    pitch: Value,
    columns: Value,
    pixels: Value,
    filters: Value,
    block: Value,
    part: Value,
) -> None:
    product.multiply(like, sums, pitch, columns, pixels, filters, block, part)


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
    """Begin a tile. Return its count of pixels, and the addresses of the sampler's table, the runs and the columns."""
    table, runs, start = scratch, scratch + TABLE_BYTES, blocking.first_pixel + tile * blocking.tile
    pixels = min(blocking.tile, blocking.stop_pixel - start)
    list_runs(runs, target, start, pixels)
    begin_tile(like, table, runs, source, start, pixels)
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
    panels = -(-filters.row_bytes // WIDE_PANEL_BYTES)
    for unit in range(first, stop):
        number, share = divmod(unit, parts)
        part = Panels(
            panels * share // parts * WIDE_PANEL_BYTES,
            min(panels * (share + 1) // parts * WIDE_PANEL_BYTES, filters.row_bytes),
        )
        pixels, table, runs, columns = _begin(like, source, target, blocking, scratch, number)
        sums = columns + tile * PITCH * bytes_of(like)
        clear_spare_rows(like, columns, pixels)
        for channel in range(0, channels, block_channels):
            for tap in range(0, taps, block_taps):
                block = Block(channel, min(block_channels, channels - channel), tap, min(block_taps, taps - tap))
                gather(like, table, runs, source, pixels, columns, block)
                multiply(like, table, sums, source, pitch, columns, pixels, filters, block, part)
        finish(like, sums, pitch, filters, part, runs, target.array, columns)


@Kernel
def _im2col(
    like: Value, source: Value, target: Value, blocking: Value, scratch: Value, first: Value, stop: Value
) -> None:
    """Store the columns of some tiles. The taps of one block make one row for each channel."""
    channels, taps, rows = blocking.channels, blocking.block_taps, blocking.taps // blocking.block_taps
    for number in range(first, stop):
        pixels, table, runs, columns = _begin(like, source, target, blocking, scratch, number)
        for channel in range(0, channels, blocking.block_channels):
            count = min(blocking.block_channels, channels - channel)
            for row in range(rows):
                gather(like, table, runs, source, pixels, columns, Block(channel, count, row * taps, taps))
                store(like, runs, target.array, (channel * rows + row, rows, count), columns, PITCH * bytes_of(like))


@functools.lru_cache(maxsize=1024)
def cut_work(pixels: int, most: int, panels: int, width: int, sample_cost: int, threads: int) -> tuple[int, int]:
    """Return the tile and the parts that leave the busiest thread least to do. Every part gathers the samples anew."""

    def cost(tile: int, parts: int) -> float:
        filters = width * ceil_div(panels, parts) / panels
        return ceil_div(ceil_div(pixels, tile) * parts, threads) * (
            tile * (sample_cost + filters) + _WEIGHT_COST * filters
        )

    options = itertools.product(range(most, 0, -ROWS), range(1, min(panels, threads) + 1))
    return min(options, key=lambda option: cost(*option))


def done(kernel: Kernel, arguments: tuple[object, ...], units: int, cost: float, scratch_bytes: int) -> Job:
    """Run a kernel on all threads, and return that job."""
    (job := functools.partial(kernel.parallel_for, arguments, units, cost, scratch_bytes))()
    return job


def run(
    like: np.floating, source: Any, target: Target, pixels: range, filters: Filters | None, sums: bool = False
) -> Job:
    """Convolve some `pixels` of the target or, with no `filters`, store their columns or the `sums` of those.

    `source` also gives its `channels`, its `taps`, the `cost` of one entry in multiply-adds, and whether it
    `lists_addresses`. The job that was run is returned.
    """
    channels, taps = source.channels, source.taps
    tile, parts, width, sums_pitch = TILE, 1, 1, filters.sums_pitch if filters else 0
    most = TILE if TILE * sums_pitch < _SUMS_BYTES else ROWS
    if filters and filters.depthwise:  # columns had best stay in L1, unless placing the samples needs long runs
        tile = most if source.cost >= _PLACING_COST or source.lists_addresses else ROWS
    elif filters:
        width, panels = filters.row_bytes // like.itemsize, ceil_div(filters.row_bytes, WIDE_PANEL_BYTES)
        threads = threads_for(len(pixels) * channels * taps * (source.cost + width))
        tile, parts = cut_work(len(pixels), most, panels, width, source.cost, threads)
    block_channels, most_taps = min(channels, SPAN if sums else max(BLOCK_DEPTH // taps // SPAN, 1) * SPAN), 1
    if filters and source.lists_addresses:  # all of a tap's channels, so that a block's weights are adjacent
        block_channels = min(channels, BLOCK_DEPTH)
        most_taps = min(BLOCK_DEPTH // min(filters.group_channels, BLOCK_DEPTH), _MOST_ADDRESS_ROWS)
    elif filters:
        most_taps = BLOCK_DEPTH // block_channels
    block_taps = taps if sums else ceil_div(taps, ceil_div(taps, most_taps))
    blocking = Blocking(pixels.start, pixels.stop, tile, parts, channels, taps, block_channels, block_taps, sums_pitch)

    units = ceil_div(len(pixels), tile) * parts
    cost = min(tile, len(pixels)) * channels * taps * (source.cost + width / parts)
    scratch_bytes = TABLE_BYTES + RUNS_BYTES + tile * (PITCH * like.itemsize + sums_pitch) + 64
    kernel, more = (_convolve, [filters]) if filters else (_im2col, [])
    return done(kernel, (like, source, target, blocking, *more), units, cost, scratch_bytes)
