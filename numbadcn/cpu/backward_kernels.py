"""The backward pass's kernels, each of which works on one chunk of the output's pixels.

Every sum has one owner and one order, whatever the threads: `scatter` shares out the input's pixels, and
`multiply` the panels of its result.
"""

from typing import NamedTuple

from numbadcn.cpu import corners
from numbadcn.cpu.corners import DOTS, ZEROS
from numbadcn.cpu.memory import fill, read_matrix
from numbadcn.cpu.product import PANEL_BYTES
from numbadcn.cpu.runs import ADDRESS, CHANNEL_BYTES, COUNT, count_runs, list_runs, run_at, store
from numbadcn.cpu.threads import Kernel
from numbadcn.cpu.vectors import ROWS, TILE, VECTORS, Value, add_scaled, bytes_of, convert, dot, helper, multiplier, pointer, widest

_multiply_pixels, _multiply_filters = multiplier(VECTORS, 1), multiplier(VECTORS, TILE)


class Chunk(NamedTuple):
    """Some tiles of the output, and their buffers.

    A row of `columns`, or of their gradient, has each bundle's taps, and each tap's channels.
    """

    first_pixel: int
    pixels: int
    tile: int
    grads: int  # for each tile, the output's gradient as (filters, TILE)
    grads_bytes: int
    grad_columns: int  # 0 if not needed, as are the next
    columns: int
    row_bytes: int
    bundles: int
    bundle_bytes: int
    bundle_channels: int
    bundle_filters: int
    numbers: int  # for each tile and task, the corners' pixels as (corners, TILE)
    weights: int
    reach: int  # and the least and the greatest of those pixels
    corners: int
    taps: int
    tasks: int
    group_channels: int


class Rows(NamedTuple):
    """An array with a row of channels for each pixel. `start` is where pixel 0 would be."""

    start: int
    pixel_bytes: int


@helper
def _pixels_of(chunk: Value, tile: Value) -> Value:
    return min(chunk.tile, chunk.pixels - tile * chunk.tile)


@helper
def _load(like: Value, runs: Value, array: Value, channels: Value, target: Value, pitch: Value, planar: Value) -> None:
    """Read the runs' pixels into a row for each pixel or, if `planar`, for each channel."""
    for number in range(count_runs(runs)):
        run = run_at(runs, number)
        steps, shape = (array.x, run[CHANNEL_BYTES]), (run[COUNT], channels)
        if planar:
            steps, shape = steps[::-1], shape[::-1]
        read_matrix(like, target, pitch, run[ADDRESS], steps, shape, array.kind)
        target += run[COUNT] * (bytes_of(like) if planar else pitch)


@Kernel
def relay(like: Value, rows: Value, array: Value, skipped: Value, stores: Value, runs: Value, first: Value, stop: Value) -> None:
    """Copy pixels from an array to `rows`, or back if it `stores`."""
    channels = rows.pixel_bytes // bytes_of(like)
    for start in range(skipped + first, skipped + stop, TILE):
        list_runs(runs, array, start, min(TILE, skipped + stop - start))
        if stores:
            store(like, runs, array.array, (0, 1, channels), rows.start + start * rows.pixel_bytes, rows.pixel_bytes)
        else:
            _load(like, runs, array.array, channels, rows.start + start * rows.pixel_bytes, rows.pixel_bytes, False)


@Kernel
def read_grads(like: Value, chunk: Value, grad: Value, filters: Value, runs: Value, first: Value, stop: Value) -> None:
    for tile in range(first, stop):
        target, pixels = chunk.grads + tile * chunk.grads_bytes, _pixels_of(chunk, tile)
        if pixels < TILE:
            fill(like, target, filters * TILE, convert(like, 0))
        list_runs(runs, grad, chunk.first_pixel + tile * chunk.tile, pixels)
        _load(like, runs, grad.array, filters, target, TILE * bytes_of(like), True)


@Kernel
def multiply(
    like: Value, chunk: Value, matrix: Value, gathers: Value, fresh: Value, _: Value, first: Value, stop: Value
) -> None:
    """The output's gradient times `matrix`, the weights, gives the columns' gradient.

    Or if it `gathers`, its transpose times the columns is added to `matrix`, which may be `fresh`.
    A row of `matrix` has one filter of each bundle. A unit is a panel of the rows.
    """
    size, once, pitch = bytes_of(like), (1, 0, 0), chunk.row_bytes
    for place in range(first * PANEL_BYTES, stop * PANEL_BYTES, PANEL_BYTES):
        for tile in range(-(-chunk.pixels // chunk.tile)):
            pixels, rows = _pixels_of(chunk, tile), tile * chunk.tile * pitch + place
            grads = chunk.grads + tile * chunk.grads_bytes + place // chunk.bundle_bytes * chunk.bundle_filters * TILE * size
            if gathers:
                for row in range(0, chunk.bundle_filters, ROWS):
                    sums, columns = matrix + row * pitch + place, chunk.columns + rows
                    loop = pixels, size, pitch
                    _multiply_filters(like, sums, pitch, fresh and not tile, grads + row * TILE * size, columns, grads, once, loop)
            else:
                for pixel in range(0, pixels, ROWS):
                    sums, loop = chunk.grad_columns + rows + pixel * pitch, (chunk.bundle_filters, TILE * size, pitch)
                    _multiply_pixels(like, sums, pitch, True, grads + pixel * size, matrix + place, grads, once, loop)


@helper
def _piece(like: Value, chunk: Value, unit: Value, done: Value) -> Value:
    """The next channels of a tile's task that are adjacent: their bytes into a pixel and the columns, and their count."""
    tile, task = divmod(unit, chunk.tasks)
    group, tap = divmod(task, chunk.taps)
    channel = group * chunk.group_channels + done
    bundle, own = divmod(channel, chunk.bundle_channels)
    column = tile * chunk.tile * chunk.row_bytes + bundle * chunk.bundle_bytes + (tap * chunk.bundle_channels + own) * bytes_of(like)
    return channel * bytes_of(like), column, widest(min(chunk.group_channels - done, chunk.bundle_channels - own))


@helper
def _corners_of(like: Value, chunk: Value, unit: Value) -> Value:
    skipped = unit * chunk.corners * TILE
    return pointer(unit, chunk.numbers + 8 * skipped), pointer(like, chunk.weights + bytes_of(like) * skipped)


@Kernel
def resample(like: Value, chunk: Value, samples: Value, image: Value, table: Value, first: Value, stop: Value) -> None:
    """Find the corners of a tile's task, fill its columns, and store the offsets' and the mask's gradients."""
    slopes, dots = samples.grad_offset.array.kind | samples.grad_mask.array.kind, pointer(like, table + DOTS)
    for unit in range(first, stop):
        tile, task = divmod(unit, chunk.tasks)
        pixels, (numbers, weights) = _pixels_of(chunk, tile), _corners_of(like, chunk, unit)
        if unit == first or not task:
            corners.begin_tile(like, table, samples, chunk.first_pixel + tile * chunk.tile, pixels)
        corners.resolve(like, table, samples, task, numbers, weights, pixels)
        least, greatest = 2**62, -1
        for corner in range(chunk.corners):
            for at in range(corner * TILE, corner * TILE + pixels):
                least, greatest = min(least, numbers[at] if numbers[at] >= 0 else 2**62), max(greatest, numbers[at])
                dots[at] = 0
        pointer(unit, chunk.reach)[2 * unit], pointer(unit, chunk.reach)[2 * unit + 1] = least, greatest

        done = 0
        while done < (chunk.group_channels if image.pixel_bytes else 0):
            skip_bytes, column, lanes = _piece(like, chunk, unit, done)
            for pixel in range(pixels):
                for at in range(pixel, chunk.corners * TILE, TILE):
                    source = image.start + numbers[at] * image.pixel_bytes + skip_bytes if numbers[at] >= 0 else table + ZEROS
                    if slopes:
                        dots[at] += dot(like, lanes, source, chunk.grad_columns + column)
                    if chunk.columns:
                        add_scaled(lanes, chunk.columns + column, at == pixel, source, weights[at])
                column += chunk.row_bytes
            done += lanes
        if slopes:
            corners.store_slopes(like, table, samples, task, pixels)


@Kernel
def scatter(like: Value, chunk: Value, sums: Value, bands: Value, _: Value, first: Value, stop: Value) -> None:
    """Add the columns' gradient to some `bands` of the input's pixels, which are (first pixel, pixels in one)."""
    low, high = bands[0] + first * bands[1], bands[0] + stop * bands[1]
    for unit in range(-(-chunk.pixels // chunk.tile) * chunk.tasks):
        if pointer(unit, chunk.reach)[2 * unit] >= high or pointer(unit, chunk.reach)[2 * unit + 1] < low:
            continue
        (numbers, weights), done = _corners_of(like, chunk, unit), 0
        while done < chunk.group_channels:
            skip_bytes, column, lanes = _piece(like, chunk, unit, done)
            for pixel in range(_pixels_of(chunk, unit // chunk.tasks)):
                for at in range(pixel, chunk.corners * TILE, TILE):
                    if low <= numbers[at] < high:
                        target = sums.start + numbers[at] * sums.pixel_bytes + skip_bytes
                        add_scaled(lanes, target, False, chunk.grad_columns + column, weights[at])
                column += chunk.row_bytes
            done += lanes
