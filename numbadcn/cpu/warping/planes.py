"""Reads an input a plane at a time, for the derivatives by the query, the points, the mask and the parameter.

Code that `planar_code` emits for the rule does the arithmetic. The kernel here gives it each tile's operands: in place
where that code can take them, and otherwise as copies in the thread's scratch.
"""

from typing import NamedTuple

import numpy as np
from numba import float64

from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.memory import FLOAT64, read_run, write_run
from numbadcn.cpu.runtime.rowwise import LANES
from numbadcn.cpu.runtime.threads import Kernel
from numbadcn.cpu.runtime.vectors import Value, call
from numbadcn.cpu.warping.planar_code import planar_code
from numbadcn.cpu.warping.strips import Geometry, Layouts, Variant
from numbadcn.cpu.warping.tiles import ABSENT, Operand, address_of, tile_at
from numbadcn.problems.warping import Warp

_MOST_PIXELS = 256  # of a tile
_TILE_BYTES = 2**14  # that a tile's tables and copies should keep within, to stay in L1


class Rows(NamedTuple):
    """`Rows` has the part of an operand that the emitted code takes at once: a row for each channel or each axis."""

    array: Operand
    total: int  # of rows, or 0 if the operand is absent
    step: int  # in bytes, from one row to the next. Axes go from x outward
    item_bytes: int  # as the code takes them
    copy: int  # where a copy lies, as bytes into the scratch; or 0 if the code takes the operand in place
    pitch: int  # what the code takes as the step


class Sweep(NamedTuple):
    """A sweep has all that is the same for each tile. The scratch starts with the emitted code's tables."""

    code: int
    geometry: Geometry
    radius: tuple[int, ...]
    dilation: tuple[int, ...]
    multiplies: bool  # the query is read, and not written
    length: int  # of a tile
    end: int  # of the scratch
    points: Rows
    mask: Rows
    parameter: Rows
    query: Rows
    slopes: Rows
    dots: Rows
    parameter_slopes: Rows


def _layout(array: Operand, axes: int, item_bytes: int) -> int | None:
    """Return an operand's entry in `Layouts`. Only one that has several `axes` can be interleaved."""
    is_interleaved = array.kind == abs(array.axis) == item_bytes and array.x == axes * item_bytes and axes > 1
    return -array.axis // item_bytes if is_interleaved else 0 if array.kind else None


def sweep_of(problem: Warp, like: np.floating, steps: tuple[int, ...], given: tuple[Operand, ...]) -> Sweep:
    """Describe the work on an input whose pixels are `steps` apart.

    `given` has the points, the mask, the parameter and the query. If derivatives by the first three follow, the query
    is read; otherwise it is written.
    """
    taps, multiplies, arrays = problem.operation.taps, len(given) > 4, (*given, ABSENT, ABSENT, ABSENT)[:7]
    axes, real_bytes = len(taps.moved), max(like.itemsize, 8 * (given[0].kind == FLOAT64))
    totals = axes, 1, axes, problem.operation.group_channels, axes, 1, axes
    sizes = (real_bytes,) * 3 + (like.itemsize,) * 4
    layouts = Layouts(*map(_layout, arrays, totals, sizes))
    variant = Variant(taps.rule, problem.frame, axes, real_bytes, like.itemsize, steps[2] == 1, multiplies, layouts)
    code, block_bytes = planar_code(variant)

    each = [*zip(arrays, layouts, totals, sizes, strict=True)]
    copied_bytes = [
        total * size * (layout == 0 and not array.kind == array.x == size) for array, layout, total, size in each
    ]
    pixel_bytes = block_bytes // LANES + sum(copied_bytes)
    length = min(max(_TILE_BYTES // pixel_bytes // LANES, 1) * LANES, _MOST_PIXELS)
    rows, end = list[Rows](), length // LANES * block_bytes
    for (array, layout, total, size), copied in zip(each, copied_bytes, strict=True):
        step = array.row if len(rows) == Layouts._fields.index("query") else -array.axis
        where = (end, length * size) if copied else (0, step)
        rows.append(Rows(array, 0 if layout is None else total, step, size, *where))
        end += length * copied
    geometry, (radius, dilation) = Geometry.of(taps.window.in_3d().size, steps), problem.displacements
    return Sweep(code, geometry, radius, dilation, multiplies, length, end, *rows)


@helper
@never_inlined
def _copy_in(like: Value, target: Value, rows: Value, source: Value, pixels: Value) -> None:
    """Copy a tile's rows in the type that the emitted code takes, which is float64 beside points of that type."""
    for row in range(rows.total):
        to, at = target + row * rows.pitch, source + row * rows.step
        if rows.item_bytes == FLOAT64:
            read_run(float64(0), to, at, rows.array.x, pixels, rows.array.kind)
        else:
            read_run(like, to, at, rows.array.x, pixels, rows.array.kind)


@helper
def _found(scratch: Value, rows: Value, tile: Value, number: Value) -> Value:
    """Return the address and the pitch at which the emitted code takes a tile's part of the row of this `number`."""
    if not rows.total:
        return 0, 0
    return scratch + rows.copy if rows.copy else address_of(rows.array, tile, number), rows.pitch


@helper
def _read(like: Value, scratch: Value, rows: Value, tile: Value, number: Value) -> None:
    """Fill an operand's copy, if it has one."""
    if rows.copy:
        _copy_in(like, scratch + rows.copy, rows, address_of(rows.array, tile, number), tile.pixels)


@helper
def _write(like: Value, scratch: Value, rows: Value, tile: Value, number: Value) -> None:
    """Store an operand's copy, if it has one."""
    for row in range(rows.total if rows.copy else 0):
        target, source = address_of(rows.array, tile, number) + row * rows.step, scratch + rows.copy + row * rows.pitch
        write_run(like, target, rows.array.x, rows.array.kind, source, tile.pixels)


@helper
def _shifts(sweep: Value, displacement: Value) -> Value:
    """Return the displacement of this number, along (z, y, x)."""
    (z, y, x), i, j, k = sweep.radius, 0, 0, 0
    if displacement:
        rest, k = divmod(displacement, 2 * x + 1)
        i, j = divmod(rest, 2 * y + 1)
    return (i - z) * sweep.dilation[0], (j - y) * sweep.dilation[1], (k - x) * sweep.dilation[2]


@Kernel
def sweep_tiles(
    like: Value, sweep: Value, tiles: Value, image: Value, scratch: Value, first: Value, stop: Value
) -> None:
    """Write the derivative by the query, or else any by the points, the mask and the parameter."""
    displacements = (2 * sweep.radius[0] + 1) * (2 * sweep.radius[1] + 1) * (2 * sweep.radius[2] + 1)
    for number in range(first, stop):
        tile = tile_at(tiles, number)
        planes = image.start + tile.item * image.item + tile.group * image.group, image.channel, tiles.channels
        if sweep.multiplies:
            _read(like, scratch, sweep.query, tile, 0)
        for tap in range(tiles.taps):
            _read(like, scratch, sweep.points, tile, tap)
            _read(like, scratch, sweep.parameter, tile, tap)
            for displacement in range(displacements):
                sample = tap * displacements + displacement
                _read(like, scratch, sweep.mask, tile, sample)
                rows = (
                    _found(scratch, sweep.points, tile, tap),
                    _found(scratch, sweep.mask, tile, sample),
                    _found(scratch, sweep.parameter, tile, tap),
                    _found(scratch, sweep.query, tile, 0),
                    _found(scratch, sweep.slopes, tile, tap),
                    _found(scratch, sweep.dots, tile, sample),
                    _found(scratch, sweep.parameter_slopes, tile, tap),
                )
                earlier = displacement if sweep.multiplies else sample
                call(
                    sweep.code,
                    (_shifts(sweep, displacement), sweep.geometry, planes, rows, scratch, earlier, tile.pixels),
                )
                _write(like, scratch, sweep.dots, tile, sample)
            _write(like, scratch, sweep.slopes, tile, tap)
            _write(like, scratch, sweep.parameter_slopes, tile, tap)
        if not sweep.multiplies:
            _write(like, scratch, sweep.query, tile, 0)
