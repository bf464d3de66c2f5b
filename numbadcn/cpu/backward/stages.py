"""Holds the backward pass's stages, each of which works on one chunk of the output's pixels.

Every sum has one owner and one order, whatever the threads: `scatter` shares out the input's pixels, and
the products the panels of their results.
"""

import math
from typing import NamedTuple

from numba import int32, uint32

from numbadcn.cpu.backward import carries, slopes
from numbadcn.cpu.backward.inner_loops import Corners, Piece, Span, blend_and_dot, scatter_add, widest
from numbadcn.cpu.backward.slopes import DOTS, Slopes
from numbadcn.cpu.runtime.compiler import helper, never_inlined, reassociating
from numbadcn.cpu.runtime.memory import fill, read_matrix, write_matrix
from numbadcn.cpu.runtime.threads import Kernel
from numbadcn.cpu.runtime.vectors import (
    AHEAD_BYTES,
    PANEL_BYTES,
    ROWS,
    TILE,
    VECTORS,
    Loop,
    Value,
    bytes_of,
    convert,
    mover,
    multiplier,
    pointer,
)
from numbadcn.cpu.samplers import corners
from numbadcn.cpu.samplers.batch import Rows
from numbadcn.cpu.samplers.corners import Locator
from numbadcn.cpu.samplers.runs import RUNS_BYTES, Target, list_runs, load

PIECE_BYTES = 4096  # of a pixel's channels that are taken together, at most
SCRATCH_BYTES = PIECE_BYTES + RUNS_BYTES + slopes.TABLE_BYTES  # of a thread, for any stage
CARRY_PIXELS = 128 * TILE  # between calls of `carry`
_BLOCK_FILTERS = 128  # whose part of a panel stays in L1
_multiply_pixels, _multiply_filters = multiplier(VECTORS, 1), multiplier(VECTORS, TILE)
_move_panel = mover(PANEL_BYTES)


class Chunk(NamedTuple):
    """A chunk is the buffers for some tiles of the output.

    A row of `columns`, or of their gradient, has each bundle's taps, and each tap's channels. It is cut
    into panels, and a tile has (panels, TILE, PANEL_BYTES). So are the weights, with a row for each filter.
    """

    grads: int  # for each tile, the output's gradient as (filters, TILE)
    grads_bytes: int
    grad_columns: int
    columns: int
    row_bytes: int
    bundles: int
    bundle_bytes: int
    tap_bytes: int
    bundle_channels: int
    bundle_filters: int
    weight_groups: int  # of a bundle
    weight_rows: int
    numbers: int  # for each tile and task, the corners' pixels as (corners, TILE)
    weights: int
    reach: int  # and the least and the greatest of those pixels
    corners: int
    taps: int
    tasks: int
    group_channels: int
    carry_bytes: int  # from a matrix of the weights' gradient to its carry, or 0: see `carry`


class Part(NamedTuple):
    """A part is some pixels of the output, and where their share of the parameters' gradients goes."""

    first_pixel: int
    pixels: int
    grad_weights: int  # a matrix like the weights', to add to
    fresh: int  # or, if 1, to overwrite
    grad_bias: int  # a row for each tile
    sums: int = 0  # of a band: its own sums of the input's gradient, in the place of `Shared.sums`
    span: int = 0  # and the address of the first and the stop of the pixels that those hold
    carries: int = 0  # the address of any `Carries` of the sums that it adds to


class Shared(NamedTuple):
    """`Shared` holds what is the same for all the chunks of a pass."""

    locator: Locator
    slopes: Slopes
    grad: Target  # the output's gradient
    image: Rows
    sums: Rows  # of the input's gradient
    summed: Span  # the input's pixels that have sums
    shares: int  # into which `scatter` cuts the pixels that it reaches
    weights: int  # the matrix, or 0 if the columns' gradient is the output's own
    filters: int
    bias_bytes: int  # of a tile's row, or 0


@helper
def count_tiles(part: Value) -> Value:
    return -(-part.pixels // TILE)


@helper
def _pixels_of(part: Value, tile: Value) -> Value:
    return min(TILE, part.pixels - tile * TILE)


@helper
@reassociating
def _sum_rows(totals: Value, rows: Value, count: Value) -> None:
    for row in range(count):
        total = convert(rows[0], 0)
        for pixel in range(TILE):
            total += rows[row * TILE + pixel]
        totals[row] = total


@Kernel
def read_grads(like: Value, chunk: Value, part: Value, given: Value, runs: Value, first: Value, stop: Value) -> None:
    """Read some tiles of the output's gradient, and sum them for the bias. Without weights, they are the columns'."""
    size, grad, filters = bytes_of(like), given.grad, given.filters
    for tile in range(first, stop):
        target, pixels = chunk.grads + tile * chunk.grads_bytes, _pixels_of(part, tile)
        list_runs(runs, grad, part.first_pixel + tile * TILE, pixels)
        if pixels < TILE:
            fill(like, target, filters * TILE, convert(like, 0))
        load(like, runs, grad.array, filters, target, TILE * size, True)
        if given.bias_bytes:
            _sum_rows(pointer(like, part.grad_bias + tile * given.bias_bytes), pointer(like, target), filters)
        for place in range(0, 0 if given.weights else filters * size, PANEL_BYTES):
            panel = chunk.grad_columns + (tile * chunk.row_bytes + place) * TILE
            shape = pixels, min(filters * size - place, PANEL_BYTES) // size
            read_matrix(like, panel, PANEL_BYTES, target + place * TILE, (size, TILE * size), shape, size)


@Kernel
def move_weights(
    like: Value,
    chunk: Value,
    matrix: Value,
    weight: Value,
    channels: Value,
    stores: Value,
    row: Value,
    first: Value,
    stop: Value,
) -> None:
    """Copy filters from a `weight` (filters, `channels`, taps) to their rows of `matrix`, or back if it `stores`."""
    size, group_filters = bytes_of(like), chunk.bundle_filters * channels // chunk.bundle_channels
    steps, shape = (weight.x, weight.channel), (chunk.taps, channels)
    for number in range(first, stop):
        bundle, own = divmod(number, chunk.bundle_filters)
        block, address = row + own // group_filters * channels * size, weight.start + number * weight.item
        if not stores:
            fill(like, row, chunk.bundle_bytes // size, convert(like, 0))
            read_matrix(like, block, chunk.tap_bytes, address, steps, shape, weight.kind)
        for place in range(0, chunk.bundle_bytes, PANEL_BYTES):
            panel = matrix + (bundle * chunk.bundle_bytes + place) * chunk.weight_rows + own * PANEL_BYTES
            _move_panel(row + place if stores else panel, panel if stores else row + place, 0)
        if stores:
            write_matrix(like, address, steps, weight.kind, block, chunk.tap_bytes, shape)


@helper
def _factors(like: Value, chunk: Value, tile: Value, place: Value) -> Value:
    """Return the bytes into the columns of the panel at `place` in a row, and the address of its bundle's `grads`."""
    skipped = place // chunk.bundle_bytes * chunk.bundle_filters * TILE * bytes_of(like)
    return (tile * chunk.row_bytes + place) * TILE, chunk.grads + tile * chunk.grads_bytes + skipped


@helper
@never_inlined
def _separate_groups(like: Value, chunk: Value, sums: Value, grads: Value, weights: Value, place: Value) -> None:
    """Work out one pixel's row of a panel again, from each channel's own weight group alone."""
    size, group_filters = bytes_of(like), chunk.bundle_filters // chunk.weight_groups
    for index in range(PANEL_BYTES // size):
        channel = min((place % chunk.bundle_bytes + index * size) % chunk.tap_bytes // size, chunk.bundle_channels - 1)
        first, total = channel * chunk.weight_groups // chunk.bundle_channels * group_filters, convert(like, 0)
        for row in range(first, first + group_filters):
            total += pointer(like, grads)[row * TILE] * pointer(like, weights + row * PANEL_BYTES)[index]
        pointer(like, sums)[index] = total


@Kernel
def find_grad_columns(
    like: Value, chunk: Value, part: Value, given: Value, _: Value, first: Value, stop: Value
) -> None:
    """Compute some panels of the columns' gradient, which is the output's gradient times the weights."""
    size, once, filters = bytes_of(like), Loop(1, 0, 0), chunk.bundle_filters
    for place in range(first * PANEL_BYTES, stop * PANEL_BYTES, PANEL_BYTES):
        weights = given.weights + place * chunk.weight_rows
        for tile in range(count_tiles(part)):
            panel, grads = _factors(like, chunk, tile, place)
            for row in range(0, filters, _BLOCK_FILTERS):
                right, depth = weights + row * PANEL_BYTES, min(filters - row, _BLOCK_FILTERS)
                for pixel in range(0, _pixels_of(part, tile), ROWS):
                    sums, left = chunk.grad_columns + panel + pixel * PANEL_BYTES, grads + (row * TILE + pixel) * size
                    ahead = right + PANEL_BYTES * chunk.weight_rows + pixel // ROWS * depth * AHEAD_BYTES
                    loop = Loop(depth, TILE * size, PANEL_BYTES)
                    _multiply_pixels(like, sums, PANEL_BYTES, not row, left, right, ahead, once, loop)
            # A gradient that is not finite spoils its pixel's whole row, through the zeros between a bundle's groups.
            for pixel in range(_pixels_of(part, tile) if chunk.weight_groups > 1 else 0):
                sums = chunk.grad_columns + panel + pixel * PANEL_BYTES
                if not abs(pointer(like, sums)[0]) < math.inf:
                    _separate_groups(like, chunk, sums, grads + pixel * size, weights, place)


@helper
def carry(like: Value, sums: Value, carry_bytes: Value, nbytes: Value) -> None:
    """Move running sums to their carry, but for what that addition rounds off (Knuth's TwoSum).

    The true sum is the two together. Its error then does not grow with its length.
    """
    lows, highs = pointer(like, sums), pointer(like, sums + carry_bytes)
    for index in range(nbytes // bytes_of(like)):
        low, high = lows[index], highs[index]
        total = high + low
        taken = total - high
        lost = (high - (total - taken)) + (low - taken)
        lows[index], highs[index] = lost if lost == lost else convert(like, 0), total


@Kernel
def add_grad_weights(like: Value, chunk: Value, part: Value, given: Value, _: Value, first: Value, stop: Value) -> None:
    """Add the transpose of the output's gradient times the columns to some panels of the weights' gradient."""
    size, once = bytes_of(like), Loop(1, 0, 0)
    for place in range(first * PANEL_BYTES, stop * PANEL_BYTES, PANEL_BYTES):
        for tile in range(count_tiles(part)):
            (panel, grads), fresh = _factors(like, chunk, tile, place), part.fresh != 0 and not tile
            right, loop = chunk.columns + panel, Loop(_pixels_of(part, tile), size, PANEL_BYTES)
            for row in range(0, chunk.bundle_filters, ROWS):
                sums = part.grad_weights + place * chunk.weight_rows + row * PANEL_BYTES
                left, ahead = grads + row * TILE * size, sums + PANEL_BYTES * chunk.weight_rows
                _multiply_filters(like, sums, PANEL_BYTES, fresh, left, right, ahead, once, loop)
            if chunk.carry_bytes and (part.first_pixel + tile * TILE) % CARRY_PIXELS + loop.iterations >= CARRY_PIXELS:
                carry(
                    like,
                    part.grad_weights + place * chunk.weight_rows,
                    chunk.carry_bytes,
                    PANEL_BYTES * chunk.weight_rows,
                )


@helper
def _piece(like: Value, chunk: Value, unit: Value, done: Value) -> Value:
    """Return a task's next adjacent channels, as their bytes into a pixel and their piece of the columns' gradient."""
    tile, task = divmod(unit, chunk.tasks)
    group, tap = divmod(task, chunk.taps)
    channel = group * chunk.group_channels + done
    bundle, own = divmod(channel, chunk.bundle_channels)
    place = bundle * chunk.bundle_bytes + tap * chunk.tap_bytes + own * bytes_of(like)
    count = min(chunk.group_channels - done, chunk.bundle_channels - own, PIECE_BYTES // bytes_of(like))
    lanes = widest(like, place, count)
    return channel * bytes_of(like), Piece(
        chunk.grad_columns + tile * TILE * chunk.row_bytes, place, lanes, count // lanes
    )


@helper
def _corners_of(like: Value, chunk: Value, part: Value, unit: Value, first: Value) -> Value:
    """Return up to four corners of a tile's task, from the `first` on."""
    skipped, pixels = (unit * chunk.corners + first) * TILE, _pixels_of(part, unit // chunk.tasks)
    numbers, weights = chunk.numbers + 4 * skipped, chunk.weights + bytes_of(like) * skipped
    return Corners(numbers, weights, min(chunk.corners, 4), pixels, not chunk.tap_bytes)


@helper
def _note_reach(reach: Value, numbers: Value, corners: Value, pixels: Value) -> None:
    least, greatest = uint32(2**32 - 1), int32(-1)
    for corner in range(corners):
        row = pointer(int32(0), numbers + 4 * corner * TILE)
        for pixel in range(pixels):
            least, greatest = min(least, uint32(row[pixel])), max(greatest, row[pixel])
    pointer(reach, reach)[0], pointer(reach, reach)[1] = least, greatest


@Kernel
def resample(like: Value, chunk: Value, part: Value, given: Value, zeros: Value, first: Value, stop: Value) -> None:
    """Find the corners of a tile's task, fill its columns, and store the offsets' and the mask's gradients."""
    locator, image, runs, size = given.locator, given.image, zeros + PIECE_BYTES, bytes_of(like)
    table = runs + RUNS_BYTES
    fill(like, zeros, PIECE_BYTES // size, convert(like, 0))
    for unit in range(first, stop):
        (tile, task), (numbers, _, _, pixels, _) = divmod(unit, chunk.tasks), _corners_of(like, chunk, part, unit, 0)
        if unit == first or not task:
            start = part.first_pixel + tile * TILE
            list_runs(runs, given.grad, start, pixels)
            corners.begin_tile(like, table, runs, locator, start, pixels)
            slopes.begin_tile(table, given.slopes, start, pixels)
        (group, tap), columns = divmod(task, chunk.taps), chunk.columns + tile * TILE * chunk.row_bytes
        corners.read_task(like, table, locator, group, tap)
        for cell in range(locator.cells):
            done, skipped = 0, cell * locator.corners
            own = _corners_of(like, chunk, part, unit, skipped)
            corners.locate(like, table, locator, tap, cell, 0, -1, own.numbers, own.weights, pixels)
            fill(like, table + DOTS, locator.corners * TILE, convert(like, 0))
            while done < (chunk.group_channels if image.pixel_bytes else 0):
                skip_bytes, piece = _piece(like, chunk, unit, done)
                for corner in range(0, locator.corners, 4):
                    rows, dots = Rows(image.start + skip_bytes, image.pixel_bytes), table + DOTS + corner * TILE * size
                    four = _corners_of(like, chunk, part, unit, skipped + corner)
                    blend_and_dot(like, piece, four, rows, zeros, columns, not skipped + corner, dots)
                done += piece.lanes * piece.vectors
            if given.slopes.code:
                slopes.add(like, table, given.slopes, locator, cell, pixels)
        _note_reach(chunk.reach + 16 * unit, numbers, chunk.corners, pixels)
        slopes.store(like, table, given.slopes, locator, group, tap)


@helper
def reach_of(chunk: Value, part: Value, given: Value) -> Value:
    """Return the span of the summed pixels that the chunk's corners lie in."""
    least, greatest, reach = given.summed.stop, -1, pointer(chunk.reach, chunk.reach)
    for unit in range(count_tiles(part) * chunk.tasks):
        least, greatest = min(least, reach[2 * unit]), max(greatest, reach[2 * unit + 1])
    least = max(least, given.summed.start)
    return least, max(min(greatest + 1, given.summed.stop), least)


@helper
def _count_additions(like: Value, chunk: Value, part: Value, unit: Value, sums: Value, owned: Value) -> None:
    """Tell the `carries` of some of the additions that a tile's task has made to the `owned` pixels."""
    (tile, task), groups = divmod(unit, chunk.tasks), chunk.tasks // chunk.taps
    numbers, group = pointer(int32(0), chunk.numbers + 4 * unit * chunk.corners * TILE), task // chunk.taps
    first, skip_bytes = part.first_pixel + tile * TILE, group * chunk.group_channels * bytes_of(like)
    for at in range(carries.first_counted(first, task), chunk.corners * TILE, carries.PERIOD):
        if at % TILE < _pixels_of(part, tile) and owned.start <= numbers[at] < owned.stop:
            sums_at = sums.start + numbers[at] * sums.pixel_bytes + skip_bytes
            carries.count(like, part.carries, numbers[at] * groups + group, sums_at, chunk.group_channels)


@Kernel
def scatter(like: Value, chunk: Value, part: Value, given: Value, spare: Value, first: Value, stop: Value) -> None:
    """Add the columns' gradient to some shares of the input's pixels that the chunk reaches."""
    (least, end), reach = reach_of(chunk, part, given), pointer(first, chunk.reach)
    owned = Span(least + (end - least) * first // given.shares, least + (end - least) * stop // given.shares)
    units = count_tiles(part) * chunk.tasks
    sums = Rows(part.sums if part.span else given.sums.start, given.sums.pixel_bytes)
    fill(like, spare, PIECE_BYTES // bytes_of(like), convert(like, 0))
    for unit in range(units):
        done = 0 if reach[2 * unit] < owned.stop and reach[2 * unit + 1] >= owned.start else chunk.group_channels
        while done < chunk.group_channels:
            skip_bytes, piece = _piece(like, chunk, unit, done)
            for corner in range(0, chunk.corners, 4):
                rows = Rows(sums.start + skip_bytes, sums.pixel_bytes)
                scatter_add(like, piece, _corners_of(like, chunk, part, unit, corner), rows, owned, spare)
            done += piece.lanes * piece.vectors
        if part.carries:
            _count_additions(like, chunk, part, unit, sums, owned)
