"""Holds the three kernels, which between them give every derivative of a `Warp`. Each works a tile at a time."""

import math
from typing import NamedTuple

from numba import int32, uint64

from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.memory import fill, read_matrix, read_run, write_matrix, write_run
from numbadcn.cpu.runtime.threads import Kernel
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, convert, pointer, prefetch, vectorise_freely
from numbadcn.cpu.warping import loops
from numbadcn.cpu.warping.carries import carry_some, no_carries, put_back
from numbadcn.cpu.warping.loops import NARROW, Work
from numbadcn.cpu.warping.patches import (
    INDEX_ROW,
    begin,
    find_factors,
    find_places,
    find_states,
    meet_corners,
    row,
)
from numbadcn.sampling.frames import OUTSIDE, UNDEFINED
from numbadcn.sampling.traced import BY_PARAMETER, BY_POINT


class Operand(NamedTuple):
    """An operand is an array (N, G, rows, *out), where a row is a channel or a tap. Its strides are in bytes."""

    start: int  # 0 if it is absent
    item: int
    group: int
    row: int
    z: int
    y: int
    x: int
    axis: int  # of points: to the next coordinate. They start at x
    kind: int


class Tiles(NamedTuple):
    """`Tiles` has the problem's sizes. A tile is some adjacent outputs along x, for one group of one item."""

    groups: int
    channels: int  # of a group
    taps: int
    depth: int
    height: int
    width: int
    across: int  # the tiles along x
    pitch: int  # the bytes of a row of the tile's channels; or 0 if the tile has a row for each channel


class Input(NamedTuple):
    """`Input` locates the input as the loops read it. Its strides are in bytes."""

    start: int
    item: int
    group: int
    channel: int
    place: int


class _Tile(NamedTuple):
    item: int
    group: int
    z: int
    y: int
    x: int
    pixels: int


@helper
@never_inlined
def _tile(tiles: Value, number: Value) -> Value:
    line, x = divmod(uint64(number), uint64(tiles.across))
    plane, y = divmod(line, uint64(tiles.height))
    volume, z = divmod(plane, uint64(tiles.depth))
    item, group = divmod(volume, uint64(tiles.groups))
    first = convert(0, x) * TILE
    place = convert(0, item), convert(0, group), convert(0, z), convert(0, y)
    return _Tile(place[0], place[1], place[2], place[3], first, min(tiles.width - first, TILE))


@helper
def _address(array: Value, tile: Value, number: Value) -> Value:
    """Return where a tile starts in the row of this `number`."""
    start = array.start + tile.item * array.item + tile.group * array.group + number * array.row
    return start + tile.z * array.z + tile.y * array.y + tile.x * array.x


@helper
@never_inlined
def _locate(
    like: Value, scratch: Value, patch: Value, points: Value, parameter: Value, tile: Value, tap: Value
) -> None:
    coordinates = _address(points, tile, tap), points.x, points.kind, points.axis
    values = _address(parameter, tile, tap), parameter.x, parameter.kind, parameter.axis
    find_places(like, scratch, patch, coordinates, values, tile.pixels)


@helper
@never_inlined
def _read_mask(like: Value, target: Value, mask: Value, tile: Value, number: Value) -> None:
    if mask.start:
        read_run(like, target, _address(mask, tile, number), mask.x, tile.pixels, mask.kind)
    else:
        fill(like, target, TILE, convert(like, 1))


@helper
def _spoil(like: Value, starts: Value, masks: Value, states: Value) -> None:
    vectorise_freely()
    for at in range(TILE):
        starts[at] += convert(like, math.nan) if states[at] >= UNDEFINED else convert(like, 0) * masks[at]


@helper
@never_inlined
def _weigh(like: Value, scratch: Value, patch: Value, mask: Value, tile: Value, tap: Value) -> None:
    """Fill the values with the entries' weights, and the first of the `rows` with NaN where a sample is, or with 0."""
    starts, masks = row(like, scratch + patch.rows, 0), scratch + patch.rows + TILE * bytes_of(like)
    states = pointer(int32(0), masks + TILE * bytes_of(like))
    find_factors(like, scratch, patch, -1, BY_POINT)
    fill(like, scratch + patch.values, patch.entries * TILE, convert(like, 0))
    fill(like, scratch + patch.rows, TILE, convert(like, 0))
    for displacement in range(patch.displacements):
        _read_mask(like, masks, mask, tile, tap * patch.displacements + displacement)
        meet_corners(
            like, scratch, patch, find_states(scratch, patch, displacement, states), pointer(like, masks), True
        )
        _spoil(like, starts, pointer(like, masks), states)


@helper
def _work(like: Value, scratch: Value, patch: Value, tiles: Value, image: Value, tile: Value) -> Value:
    tables = scratch + patch.places, scratch + patch.values, patch.entries, tile.pixels, scratch + patch.end
    start = image.start + tile.item * image.item + tile.group * image.group
    pitch = tiles.pitch if tiles.pitch else TILE * bytes_of(like)
    return Work(
        tables[0],
        tables[1],
        tables[2],
        tables[3],
        tables[4],
        pitch,
        start,
        image.place,
        image.channel,
        tiles.channels,
        3 * patch.y.step * image.place,
    )


@helper
def _prefetch(tiles: Value, work: Value) -> None:
    """Ask for a planar input's first lines all at once. A gather would wait for them one vector after another."""
    first, last = row(int32(0), work.places, 0), row(int32(0), work.places, work.entries - 1)
    for channel in range(0 if tiles.pitch else min(work.channels, 4)):
        for pixel in range(0, work.pixels, 4):
            prefetch(work.image + channel * work.channel_bytes + first[pixel] * work.place_bytes)
            prefetch(work.image + channel * work.channel_bytes + last[pixel] * work.place_bytes)


@helper
def _matrix(tiles: Value, array: Value, tile: Value) -> Value:
    """Return the steps and the shape with which a tile of the query is the matrix that the loops take."""
    if tiles.pitch:
        return (array.x, array.row), (tile.pixels, tiles.channels)
    return (array.row, array.x), (tiles.channels, tile.pixels)


@Kernel
def gather(
    like: Value, patch: Value, tiles: Value, image: Value, arrays: Value, scratch: Value, first: Value, stop: Value
) -> None:
    """Write the derivative by the query, which is the sum of the samples times their mask."""
    points, mask, parameter, result = arrays
    begin(like, scratch, patch)
    for number in range(first, stop):
        tile = _tile(tiles, number)
        work, (steps, shape) = _work(like, scratch, patch, tiles, image, tile), _matrix(tiles, result, tile)
        fill(like, work.tile, shape[0] * work.pitch // bytes_of(like), convert(like, 0))
        for tap in range(tiles.taps):
            _locate(like, scratch, patch, points, parameter, tile, tap)
            _prefetch(tiles, work)
            _weigh(like, scratch, patch, mask, tile, tap)
            if tiles.pitch:
                loops.gather_rows(like, work, scratch + patch.rows)
            else:
                loops.gather_planes(like, work, scratch + patch.rows)
        write_matrix(like, _address(result, tile, 0), steps, result.kind, work.tile, work.pitch, shape)


@helper
def _settle(like: Value, blends: Value, states: Value, keeps_outside: Value) -> None:
    vectorise_freely()
    for at in range(TILE):
        blend = blends[at] if keeps_outside | (states[at] != OUTSIDE) else convert(like, 0)
        blends[at] = convert(like, math.nan) if states[at] >= UNDEFINED else blend


@helper
@never_inlined
def _blend(like: Value, scratch: Value, patch: Value, displacement: Value, is_slope: Value) -> None:
    """Fill the first of the `rows` with one displacement's dot products, blended by the factors."""
    blends, states = pointer(like, scratch + patch.rows), pointer(int32(0), scratch + patch.rows + 4 * INDEX_ROW)
    fill(like, scratch + patch.rows, TILE, convert(like, 0))
    meet_corners(like, scratch, patch, find_states(scratch, patch, displacement, states), blends, False)
    _settle(like, blends, states, is_slope)


@helper
def _add_slopes(sums: Value, slopes: Value, masks: Value) -> None:
    """Add the slopes times their mask. A far point's slope stays 0, whatever its mask is."""
    vectorise_freely()
    for at in range(TILE):
        sums[at] += slopes[at] * masks[at] if slopes[at] != 0 else slopes[at]


@helper
@never_inlined
def _write_slopes(like: Value, scratch: Value, patch: Value, arrays: Value, tile: Value, tap: Value, by: Value) -> None:
    (mask, slopes), blends = arrays, scratch + patch.rows
    masks, sums = blends + TILE * bytes_of(like), blends + 5 * TILE * bytes_of(like)
    for axis in range(0 if patch.z.code else 1 if patch.y.code else 2, 3):
        find_factors(like, scratch, patch, axis, by)
        fill(like, sums, TILE, convert(like, 0))
        for displacement in range(patch.displacements):
            _blend(like, scratch, patch, displacement, True)
            _read_mask(like, masks, mask, tile, tap * patch.displacements + displacement)
            _add_slopes(pointer(like, sums), pointer(like, blends), pointer(like, masks))
        target = _address(slopes, tile, tap) + (axis - 2) * slopes.axis
        write_run(like, target, slopes.x, slopes.kind, sums, tile.pixels)


@Kernel
def multiply(
    like: Value, patch: Value, tiles: Value, image: Value, arrays: Value, scratch: Value, first: Value, stop: Value
) -> None:
    """Write any derivatives by the points, the mask and the parameter, as blends of the entries' dot products."""
    points, mask, parameter, query, slopes, dots, parameter_slopes = arrays
    begin(like, scratch, patch)
    fill(like, scratch + patch.end, 0 if tiles.pitch else tiles.channels * TILE, convert(like, 0))
    for number in range(first, stop):
        tile = _tile(tiles, number)
        work, (steps, shape) = _work(like, scratch, patch, tiles, image, tile), _matrix(tiles, query, tile)
        read_matrix(like, work.tile, work.pitch, _address(query, tile, 0), steps, shape, query.kind)
        for tap in range(tiles.taps):
            _locate(like, scratch, patch, points, parameter, tile, tap)
            _prefetch(tiles, work)
            if tiles.pitch:
                loops.dot_rows(like, work, 0)
            else:
                loops.dot_planes(like, work, 0)
            if dots.start:
                find_factors(like, scratch, patch, -1, BY_POINT)
                for displacement in range(patch.displacements):
                    _blend(like, scratch, patch, displacement, False)
                    target = _address(dots, tile, tap * patch.displacements + displacement)
                    write_run(like, target, dots.x, dots.kind, scratch + patch.rows, tile.pixels)
            if slopes.start:
                _write_slopes(like, scratch, patch, (mask, slopes), tile, tap, BY_POINT)
            if parameter_slopes.start:
                _write_slopes(like, scratch, patch, (mask, parameter_slopes), tile, tap, BY_PARAMETER)


@Kernel
def scatter(
    like: Value, patch: Value, tiles: Value, span: Value, arrays: Value, scratch: Value, first: Value, stop: Value
) -> None:
    """Write the derivative by the input. A unit of work is a `span` of one group's channels, over a whole item.

    So a sum's terms are added in the same order on any number of threads.
    """
    (points, mask, parameter, query, result), pitch, lanes = arrays, tiles.pitch, tiles.pitch // bytes_of(like)
    pixels, count = patch.z.size * patch.y.size * patch.x.size, tiles.depth * tiles.height * tiles.across
    sums = scratch + patch.end + TILE * pitch
    begin(like, scratch, patch)
    fill(like, scratch + patch.end, TILE * lanes, convert(like, 0))
    for unit in range(first, stop):
        volume, part = divmod(unit, -(-tiles.channels // span))
        channels = min(span, tiles.channels - part * span)
        carries = no_carries(sums + (pixels * pitch + 7 & -8), pixels, unit == first)
        fill(like, sums, pixels * lanes, convert(like, 0))
        tables = scratch + patch.places, scratch + patch.values, scratch + patch.end
        for number in range(volume * count, (volume + 1) * count):
            tile = _tile(tiles, number)
            work = Work(tables[0], tables[1], patch.entries, tile.pixels, tables[2], pitch, sums, pitch, 0, lanes, 0)
            source, shape = _address(query, tile, part * span), (tile.pixels, channels)
            read_matrix(like, work.tile, pitch, source, (query.x, query.row), shape, query.kind)
            for tap in range(tiles.taps):
                _locate(like, scratch, patch, points, parameter, tile, tap)
                _weigh(like, scratch, patch, mask, tile, tap)
                if lanes == 1:
                    loops.scatter_one(like, work, 0)
                elif lanes == NARROW:
                    loops.scatter_narrow(like, work, 0)
                else:
                    loops.scatter_wide(like, work, 0)
                carries = carry_some(like, work, carries)
        put_back(like, sums, pitch, lanes, carries)
        target = _address(result, _tile(tiles, volume * count), part * span)
        write_matrix(like, target, (result.x, result.row), result.kind, sums, pitch, (pixels, channels))
