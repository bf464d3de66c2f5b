"""The general sampler: for one tap at each pixel of a tile, the input pixels that its sample blends, and their weights.

It serves the forward pass of every operation that has offsets, and the backward pass of all. A task is one tap of
one offset group. This module reads a task's offsets and mask into rows, and the compiled `rule` does the arithmetic.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import int32

from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.memory import fill, read_run, write_run
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, call, convert, pointer, prefetch
from numbadcn.cpu.samplers.layout import Image
from numbadcn.cpu.samplers.rule import locate_code
from numbadcn.cpu.samplers.runs import (
    ADDRESS,
    CHANNEL_BYTES,
    COUNT,
    ITEM,
    RUNS_BYTES,
    Target,
    X,
    Y,
    Z,
    count_runs,
    item_row,
    list_joined_runs,
    run_at,
)
from numbadcn.sampling.taps import Taps

# A thread's table has rows of TILE entries of up to 8 bytes: one for each axis, where there are several.
ROW_BYTES = 8 * TILE
_ITEMS, _STEPS, _ORIGINS, _SIZES, _OFFSETS, MASKS, FRACTIONS, FLAGS, _OFFSET_RUNS = (
    row * ROW_BYTES for row in (0, 1, 4, 6, 8, 11, 12, 15, 16)
)
_MASK_RUNS = _OFFSET_RUNS + RUNS_BYTES
TABLE_BYTES = _MASK_RUNS + RUNS_BYTES


class Locator(NamedTuple):
    """`Taps`, with their operands, as a kernel's argument."""

    image: Image  # in the backward pass it counts pixels, not bytes
    table: int  # of a ragged input, or 0
    offset: Target
    mask: Target
    code: int  # the address of the compiled rule
    axes: int  # that are moved
    taps: int
    skipped: int
    shape: tuple[int, ...]
    group_steps: tuple[int, int]
    centre: tuple[int, ...]
    scale: float
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @classmethod
    def of(
        cls, taps: Taps, like: np.floating, image: Image, table: int, offset: Target, mask: Target, backward: bool
    ) -> "Locator":
        return cls(image, table, offset, mask, *_geometry(taps, like.itemsize, backward))


@functools.lru_cache(maxsize=1024)
def _geometry(taps: Taps, item_bytes: int, backward: bool) -> tuple[Any, ...]:
    window, code = taps.window.in_3d(), locate_code(taps, item_bytes, backward)
    numbering = len(taps.moved), taps.total, taps.skipped, taps.shape, taps.group_steps, taps.centre, taps.scale
    return code, *numbering, (1, 1, 1) if taps.ragged else window.size, window.stride, window.padding, window.dilation


@helper
@never_inlined
def begin_tile(like: Value, table: Value, runs: Value, locator: Value, first: Value, pixels: Value) -> None:
    """For the output's `runs`: note where each pixel's item and window lie, and list the offsets' and mask's runs."""
    list_joined_runs(table + _OFFSET_RUNS, locator.offset, first, pixels)
    list_joined_runs(table + _MASK_RUNS, locator.mask, first, pixels)
    image, stride, padding, (depth, height, width) = locator.image, locator.stride, locator.padding, locator.size
    items, steps, pixel = pointer(table, table + _ITEMS), pointer(table, table + _STEPS), 0
    origins, sizes = pointer(int32(0), table + _ORIGINS), pointer(int32(0), table + _SIZES)
    for number in range(count_runs(runs)):
        run = run_at(runs, number)
        item_at, row_step = image.start + run[ITEM] * image.item, image.y
        if locator.table:
            start, height, width = item_row(locator.table, run[ITEM])
            item_at, row_step = image.start + start * image.x, width * image.x
        z, y = run[Z] * stride[0] - padding[0], run[Y] * stride[1] - padding[1]
        for x in range(run[X], run[X] + run[COUNT]):
            items[pixel] = item_at
            origins[pixel], origins[TILE + pixel], origins[2 * TILE + pixel] = z, y, x * stride[2] - padding[2]
            sizes[pixel], sizes[TILE + pixel], sizes[2 * TILE + pixel] = depth, height, width
            steps[pixel], steps[TILE + pixel], steps[2 * TILE + pixel] = image.z, row_step, image.x
            pixel += 1
    fill(like, table + MASKS, TILE, convert(like, 1))
    fill(like, table + _OFFSETS, 3 * TILE, convert(like, 0))  # what lies past the last pixel could be subnormal


@helper
@never_inlined
def move_channels(
    like: Value, rows: Value, runs: Value, array: Value, first: Value, count: Value, writes: Value
) -> None:
    """Read or write a row for each of `count` channels, and prefetch the next task's: they are too many streams."""
    for number in range(count_runs(runs)):
        run = run_at(runs, number)
        for channel in range(count):
            address, row = run[ADDRESS] + (first + channel) * run[CHANNEL_BYTES], rows + channel * TILE * bytes_of(like)
            for pixel in range(0, run[COUNT] + 15, 16):
                prefetch(address + count * run[CHANNEL_BYTES] + pixel * array.x)
            if writes:
                write_run(like, address, array.x, array.kind, row, run[COUNT])
            else:
                read_run(like, row, address, array.x, run[COUNT], array.kind)
        rows += run[COUNT] * bytes_of(like)


@helper
def channels_of(locator: Value, task: Value) -> Value:
    """A task's first channel in the offsets, and its channel in the mask."""
    group, tap = divmod(task, locator.taps)
    return group * locator.group_steps[0] + tap * locator.axes, group * locator.group_steps[1] + tap


@helper
def locate(
    like: Value,
    table: Value,
    locator: Value,
    task: Value,
    start: Value,
    absent: Value,
    places: Value,
    weights: Value,
    pixels: Value,
) -> None:
    """Fill a row of `places` and of `weights` for each corner. A place counts from `start`, or else is `absent`."""
    (offset_channel, mask_channel), tap = channels_of(locator, task), task % locator.taps
    offsets, masks = table + _OFFSETS, table + MASKS
    move_channels(like, offsets, table + _OFFSET_RUNS, locator.offset.array, offset_channel, locator.axes, False)
    move_channels(like, masks, table + _MASK_RUNS, locator.mask.array, mask_channel, 1, False)
    rest, fastest = divmod(tap + (tap >= locator.skipped), locator.shape[2])
    slowest, middle = divmod(rest, locator.shape[1])
    shared = (slowest, middle, fastest), locator.dilation, locator.centre, convert(like, locator.scale), start, absent
    rows = table + _ITEMS, table + _STEPS, table + _ORIGINS, table + _SIZES, offsets, masks
    call(locator.code, (shared, rows, places, weights, table + FRACTIONS, table + FLAGS, pixels))
