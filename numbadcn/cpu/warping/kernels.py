"""Holds three kernels, which between them give every derivative of a `Warp`. They take channels in vectors."""

import math

from numba import int32

from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.memory import fill, read_matrix, read_run, write_matrix, write_run
from numbadcn.cpu.runtime.threads import Kernel
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, convert, pointer, vectorise_freely
from numbadcn.cpu.warping import loops
from numbadcn.cpu.warping.carries import carry_some, no_carries, put_back
from numbadcn.cpu.warping.loops import NARROW, Work
from numbadcn.cpu.warping.patches import (
    INDEX_ROW,
    begin,
    find_factors,
    find_places,
    find_states,
    find_weights,
    meet_corners,
    row,
)
from numbadcn.cpu.warping.tiles import address_of, tile_at
from numbadcn.sampling.frames import OUTSIDE, UNDEFINED
from numbadcn.sampling.traced import BY_PARAMETER, BY_POINT


@helper
def _source(array: Value, tile: Value, tap: Value) -> Value:
    """Return a tile of the points or of the parameter, as `find_places` takes it."""
    return address_of(array, tile, tap), array.x, array.kind, array.axis


@helper
def _read_mask(like: Value, target: Value, mask: Value, tile: Value, number: Value) -> None:
    if mask.start:
        read_run(like, target, address_of(mask, tile, number), mask.x, tile.pixels, mask.kind)
    else:
        fill(like, target, TILE, convert(like, 1))


@helper
def _spoil(like: Value, starts: Value, masks: Value, states: Value) -> None:
    vectorise_freely()
    for at in range(TILE):
        starts[at] += convert(like, math.nan) if states[at] >= UNDEFINED else convert(like, 0) * masks[at]


@helper
@never_inlined
def _sum_weights(like: Value, scratch: Value, patch: Value, mask: Value, tile: Value, tap: Value) -> None:
    """Do the rest of `_weigh` after `find_places`, a displacement at a time."""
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
def _weigh(like: Value, scratch: Value, patch: Value, arrays: Value, tile: Value, tap: Value) -> None:
    """Fill in the entries' places and weights, and the first of the `rows` with NaN where a sample is, or with 0."""
    points, mask, parameter = _source(arrays[0], tile, tap), arrays[1], _source(arrays[2], tile, tap)
    if patch.code:
        masks = scratch + patch.rows + TILE * bytes_of(like)
        _read_mask(like, masks, mask, tile, tap)
        find_weights(like, scratch, patch, points, parameter, masks, tile.pixels)
    else:
        find_places(like, scratch, patch, points, parameter, tile.pixels)
        _sum_weights(like, scratch, patch, mask, tile, tap)


@helper
def _work(like: Value, scratch: Value, patch: Value, tiles: Value, image: Value, tile: Value) -> Value:
    places, values, rows = scratch + patch.places, scratch + patch.values, scratch + patch.end
    start = image.start + tile.item * image.item + tile.group * image.group
    pitch = tiles.channels * bytes_of(like) + VECTOR_BYTES - 1 & -VECTOR_BYTES
    return Work(places, values, patch.entries, tile.pixels, rows, pitch, start, image.place, tiles.channels)


@Kernel
def gather(
    like: Value, patch: Value, tiles: Value, image: Value, arrays: Value, scratch: Value, first: Value, stop: Value
) -> None:
    """Write the derivative by the query, which is the sum of the samples times their mask."""
    result = arrays[3]
    begin(like, scratch, patch)
    for number in range(first, stop):
        tile = tile_at(tiles, number)
        work, shape = _work(like, scratch, patch, tiles, image, tile), (tile.pixels, tiles.channels)
        fill(like, work.tile, shape[0] * work.pitch // bytes_of(like), convert(like, 0))
        for tap in range(tiles.taps):
            _weigh(like, scratch, patch, arrays, tile, tap)
            loops.gather_rows(like, work, scratch + patch.rows)
        write_matrix(
            like, address_of(result, tile, 0), (result.x, result.row), result.kind, work.tile, work.pitch, shape
        )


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
        target = address_of(slopes, tile, tap) + (axis - 2) * slopes.axis
        write_run(like, target, slopes.x, slopes.kind, sums, tile.pixels)


@Kernel
def multiply(
    like: Value, patch: Value, tiles: Value, image: Value, arrays: Value, scratch: Value, first: Value, stop: Value
) -> None:
    """Write any derivatives by the points, the mask and the parameter, as blends of the entries' dot products."""
    points, mask, parameter, query, slopes, dots, parameter_slopes = arrays
    begin(like, scratch, patch)
    for number in range(first, stop):
        tile = tile_at(tiles, number)
        work, shape = _work(like, scratch, patch, tiles, image, tile), (tile.pixels, tiles.channels)
        read_matrix(like, work.tile, work.pitch, address_of(query, tile, 0), (query.x, query.row), shape, query.kind)
        for tap in range(tiles.taps):
            find_places(like, scratch, patch, _source(points, tile, tap), _source(parameter, tile, tap), tile.pixels)
            loops.dot_rows(like, work, 0)
            if dots.start:
                find_factors(like, scratch, patch, -1, BY_POINT)
                for displacement in range(patch.displacements):
                    _blend(like, scratch, patch, displacement, False)
                    target = address_of(dots, tile, tap * patch.displacements + displacement)
                    write_run(like, target, dots.x, dots.kind, scratch + patch.rows, tile.pixels)
            if slopes.start:
                _write_slopes(like, scratch, patch, (mask, slopes), tile, tap, BY_POINT)
            if parameter_slopes.start:
                _write_slopes(like, scratch, patch, (mask, parameter_slopes), tile, tap, BY_PARAMETER)


@Kernel
def scatter(
    like: Value, patch: Value, tiles: Value, share: Value, arrays: Value, scratch: Value, first: Value, stop: Value
) -> None:
    """Write the derivative by the input. A unit of work is a span of one group's channels, over a whole item.

    So a sum's terms are added in the same order on any number of threads. The `share` has the span's channels, and
    the lanes that their sums take.
    """
    (query, result), (span, lanes) = arrays[3:], share
    pitch = lanes * bytes_of(like)
    pixels, count = patch.z.size * patch.y.size * patch.x.size, tiles.depth * tiles.height * tiles.across
    spare, in_place = scratch + patch.end + TILE * pitch, pitch == result.x == result.kind == bytes_of(like)
    begin(like, scratch, patch)
    fill(like, scratch + patch.end, TILE * lanes, convert(like, 0))
    for unit in range(first, stop):
        volume, part = divmod(unit, -(-tiles.channels // span))
        channels = min(span, tiles.channels - part * span)
        item, group = divmod(volume, tiles.groups)
        target = result.start + item * result.item + group * result.group + part * span * result.row
        sums = target if in_place else spare
        carries = no_carries(spare + (pixels * pitch + 7 & -8), pixels, unit == first)
        fill(like, sums, pixels * lanes, convert(like, 0))
        tables = scratch + patch.places, scratch + patch.values, scratch + patch.end
        for number in range(volume * count, (volume + 1) * count):
            tile = tile_at(tiles, number)
            work = Work(tables[0], tables[1], patch.entries, tile.pixels, tables[2], pitch, sums, pitch, lanes)
            source, shape = address_of(query, tile, part * span), (tile.pixels, channels)
            read_matrix(like, work.tile, pitch, source, (query.x, query.row), shape, query.kind)
            for tap in range(tiles.taps):
                _weigh(like, scratch, patch, arrays, tile, tap)
                if lanes == 1:
                    loops.scatter_one(like, work, 0)
                elif lanes == NARROW:
                    loops.scatter_narrow(like, work, 0)
                else:
                    loops.scatter_wide(like, work, 0)
                carries = carry_some(like, work, carries)
        put_back(like, sums, pitch, lanes, carries)
        if not in_place:
            write_matrix(like, target, (result.x, result.row), result.kind, sums, pitch, (pixels, channels))
