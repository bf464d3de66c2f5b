"""The general sampler finds the input pixels that a tap's sample blends, and their weights, at each pixel of a tile.

It serves the forward pass of every operation that has offsets, and the backward pass of all. A task is one tap of
one offset group. This module reads a task's offsets, mask and any parameter into rows, and the compiled `rule`
does the arithmetic.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import float64, int32

from numbadcn.core.geometry import SIDE_LIMIT
from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.memory import FLOAT64, Strided, fill, read_run, write_run
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, call, convert, pointer, prefetch
from numbadcn.cpu.samplers.layout import Image
from numbadcn.cpu.samplers.rule import cells_of, count_corners, locate_code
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
from numbadcn.sampling.taps import Steps, Taps

# A thread's table has rows of TILE entries of up to 8 bytes: one for each axis, where there are several.
# The parameter's rows follow those of the offsets, and those of the fractions.
ROW_BYTES = 8 * TILE
_ITEMS, _STEPS, _ORIGINS, _SIZES, _OFFSETS, MASKS, FRACTIONS, FLAGS, _POINTS, _OFFSET_RUNS = (
    row * ROW_BYTES for row in (0, 1, 4, 6, 8, 14, 15, 21, 22, 23)
)
_MASK_RUNS, _PARAMETER_RUNS, TABLE_BYTES = (_OFFSET_RUNS + count * RUNS_BYTES for count in (1, 2, 3))


class Moves(NamedTuple):
    """`Moves` locates the offsets, the mask or the parameter, or the gradient of one."""

    target: Target
    steps: Steps

    @classmethod
    def of(
        cls, taps: Taps, offset: np.ndarray | None, mask: np.ndarray | None, parameter: np.ndarray | None
    ) -> "SampleMoves":
        """Return the offsets, the mask and the parameter of a dense batch."""
        own, (offset_steps, mask_steps) = cls.of_points(parameter), taps.move_steps
        if not taps.points:
            return cls(Target.of(offset), offset_steps), cls(Target.of(mask), mask_steps), own
        return cls.of_points(offset), cls.of_points(None if mask is None else mask[..., None]), own

    @classmethod
    def of_points(cls, array: np.ndarray | None) -> "Moves":
        """Describe an array that is shaped as points, with steps that count elements, as a channel is one element."""
        if array is None:
            return cls(Target.of(None), Steps(0, 0, 0))
        strided = Strided.of(first := array[:, :1, 0, ..., 0])._replace(channel=array.itemsize)
        return cls(
            Target.of(first)._replace(array=strided),
            Steps(*(array.strides[axis] // array.itemsize for axis in (1, 2, -1))),
        )


SampleMoves = tuple[Moves, Moves, Moves]  # as in `Operands.of_samples`


class Locator(NamedTuple):
    """A locator is `Taps`, with their operands, as a kernel's argument."""

    image: Image  # in the backward pass it counts pixels, not bytes
    table: int  # of a ragged input, or 0
    offset: Moves
    mask: Moves
    parameter: Moves
    splits: bool  # the points or locations are wider than the sums
    levels: int  # a table of each tap's level, as a ragged batch's is of its items; or 0
    shift: float  # as in `Levels`
    code: int  # the address of the compiled rule
    cells: int  # of a sample
    corners: int  # of a cell
    axes: int  # that are moved
    taps: int
    skipped: int
    shape: tuple[int, ...]
    centre: tuple[int, ...]
    scale: float
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @classmethod
    def of(
        cls, taps: Taps, like: np.floating, image: Image, table: int, moves: SampleMoves, backward: bool
    ) -> "Locator":
        splits = bool(taps.points or taps.levels) and like.itemsize < moves[0].target.array.kind == FLOAT64
        levels = (table, taps.levels.shift) if taps.levels else (0, 0.0)
        ragged = table if taps.ragged else 0
        return cls(image, ragged, *moves, splits, *levels, *_geometry(taps, like.itemsize, backward))


def tables_of(taps: Taps, ragged: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Return a problem's tables. The first is a `Locator`'s: a ragged batch's items, or each tap's level."""
    if not taps.levels:
        return ragged
    sizes = np.array(taps.levels.sizes, np.int64)
    return [np.column_stack([sizes.prod(1).cumsum() - sizes.prod(1), sizes]).repeat(taps.levels.counts, axis=0)]


@functools.lru_cache(maxsize=256)
def _geometry(taps: Taps, item_bytes: int, backward: bool) -> tuple[Any, ...]:
    window, code = taps.window.in_3d(), locate_code(taps, item_bytes, backward)
    numbering = len(taps.moved), taps.total, taps.skipped, taps.shape, taps.centre, taps.scale
    size = (1, 1, 1) if taps.ragged else window.size
    return (
        code,
        cells_of(taps, backward).total,
        count_corners(taps, backward),
        *numbering,
        size,
        window.stride,
        window.padding,
        window.dilation,
    )


@helper
@never_inlined
def begin_tile(like: Value, table: Value, runs: Value, locator: Value, first: Value, pixels: Value) -> None:
    """Note where the item and window of each pixel of the `runs` lie, and list the runs of each `Moves`."""
    list_joined_runs(table + _OFFSET_RUNS, locator.offset.target, first, pixels)
    list_joined_runs(table + _MASK_RUNS, locator.mask.target, first, pixels)
    list_joined_runs(table + _PARAMETER_RUNS, locator.parameter.target, first, pixels)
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
    fill(
        like, table + _OFFSETS, 2 * locator.axes * TILE, convert(like, 0)
    )  # past the last pixel, one could be subnormal


@helper
@never_inlined
def move_channels(
    like: Value, rows: Value, runs: Value, moves: Value, group: Value, tap: Value, axes: Value, writes: Value
) -> None:
    """Read or write a task's row for each of some `axes`, and prefetch the next task's: they are too many streams."""
    array, steps = moves.target.array, moves.steps
    for number in range(count_runs(runs)):
        run = run_at(runs, number)
        for axis in range(axes):
            address = run[ADDRESS] + (group * steps.group + tap * steps.tap + axis * steps.axis) * run[CHANNEL_BYTES]
            row = rows + axis * TILE * bytes_of(like)
            for pixel in range(0, run[COUNT] + 15, 16):
                prefetch(address + steps.tap * run[CHANNEL_BYTES] + pixel * array.x)
            if writes:
                write_run(like, address, array.x, array.kind, row, run[COUNT])
            else:
                read_run(like, row, address, array.x, run[COUNT], array.kind)
        rows += run[COUNT] * bytes_of(like)


@helper
@never_inlined
def _split_points(like: Value, table: Value, locator: Value, group: Value, tap: Value) -> None:
    """Turn float64 points, or any locations, into origins and offsets, so that their fractions keep their bits."""
    points, moves, height, width = pointer(float64(0), table + _POINTS), locator.offset, 1, 1
    if locator.levels:
        _, height, width = item_row(locator.levels, tap)
        fill(int32(0), table + _SIZES + 4 * TILE, TILE, int32(height))
        fill(int32(0), table + _SIZES + 8 * TILE, TILE, int32(width))
        fill(table, table + _STEPS + ROW_BYTES, TILE, width * locator.image.x)
    for axis in range(locator.axes):
        own, scale = (2 - axis, height if axis else width) if locator.levels else (3 - locator.axes + axis, 1)
        origins = pointer(int32(0), table + _ORIGINS + 4 * own * TILE)
        offsets, at = pointer(like, table + _OFFSETS + axis * TILE * bytes_of(like)), 0
        for pixel in range(TILE):
            points[pixel] = offsets[pixel]
        channel = group * moves.steps.group + tap * moves.steps.tap + axis * moves.steps.axis
        for number in range(count_runs(table + _OFFSET_RUNS) if locator.splits else 0):
            run = run_at(table + _OFFSET_RUNS, number)
            for pixel in range(run[COUNT]):
                address = run[ADDRESS] + channel * run[CHANNEL_BYTES] + pixel * moves.target.array.x
                points[at], at = pointer(float64(0), address)[0], at + 1
        for pixel in range(TILE):
            point = points[pixel] * scale - locator.shift
            origin = int32(np.floor(point + 0.5) if abs(point) < SIDE_LIMIT else 0.0)
            origins[pixel], offsets[pixel] = origin, point - origin


@helper
def read_task(like: Value, table: Value, locator: Value, group: Value, tap: Value) -> None:
    """Read one task's offsets, mask and any parameter into the table."""
    if not locator.splits:
        move_channels(like, table + _OFFSETS, table + _OFFSET_RUNS, locator.offset, group, tap, locator.axes, False)
    if locator.splits or locator.levels:
        _split_points(like, table, locator, group, tap)
    move_channels(like, table + MASKS, table + _MASK_RUNS, locator.mask, group, tap, 1, False)
    if locator.parameter.target.array.kind:
        rows = table + _OFFSETS + locator.axes * TILE * bytes_of(like)
        move_channels(like, rows, table + _PARAMETER_RUNS, locator.parameter, group, tap, locator.axes, False)


@helper
def locate(
    like: Value,
    table: Value,
    locator: Value,
    tap: Value,
    cell: Value,
    start: Value,
    absent: Value,
    places: Value,
    weights: Value,
    pixels: Value,
) -> None:
    """After `read_task`, fill a row of `places` and of `weights` for each corner of one cell.

    A place counts from `start`, or else is `absent`.
    """
    if locator.levels:
        start += item_row(locator.levels, tap)[0] * locator.image.x
    rest, fastest = divmod(tap + (tap >= locator.skipped), locator.shape[2])
    slowest, middle = divmod(rest, locator.shape[1])
    geometry = (slowest, middle, fastest), locator.dilation, locator.centre, convert(like, locator.scale)
    rows = table + _ITEMS, table + _STEPS, table + _ORIGINS, table + _SIZES, table + _OFFSETS, table + MASKS
    call(locator.code, (geometry, start, absent, cell, rows, places, weights, table + FRACTIONS, table + FLAGS, pixels))
