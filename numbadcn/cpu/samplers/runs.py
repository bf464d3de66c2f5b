"""Lists a tile's pixels as runs along the output's rows, and loads and stores those runs."""

from typing import NamedTuple

import numpy as np

from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.memory import Strided, read_matrix, write_matrix
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, pointer

# The list is a count, then a row of int64 for each run.
COUNT, ITEM, Z, Y, X, ADDRESS, CHANNEL_BYTES = range(7)
_ROW_BYTES = 64
RUNS_BYTES = (TILE + 1) * _ROW_BYTES


class Target(NamedTuple):
    """A target is an output: a strided array, or a ragged batch if it has a `table`."""

    array: Strided  # of a ragged batch, `item` is the bytes for each pixel of the earlier items
    size: tuple[int, ...]
    table: int = 0
    items: int = 0

    @classmethod
    def of(cls, array: np.ndarray | None) -> "Target":
        return cls(Strided.of(array), (1, 1, 1) if array is None else (1, *array.shape[2:])[-3:])

    @classmethod
    def of_ragged(cls, data: np.ndarray, channels: int, table: np.ndarray, items: int) -> "Target":
        flat = Strided.of(data[None, None, None])
        return cls(flat._replace(item=channels * flat.x), (1, 1, 1), table.ctypes.data, items)


def item_cuts(starts: np.ndarray, most: int) -> np.ndarray:
    """Return the items at which to cut a batch into slices of about `most` pixels. `starts` ends with the total."""
    marks = np.arange(0, starts[-1], max(most, 1))
    return np.array(sorted({0, *np.searchsorted(starts, marks).tolist(), len(starts) - 1}))


@helper
def item_row(table: Value, item: Value) -> Value:
    """Return an item's first pixel, height and width."""
    row = pointer(item, table + 24 * item)
    return row[0], row[1], row[2]


@helper
def item_of(target: Value, pixel: Value) -> Value:
    """Return the last item of a ragged batch that starts at or before a pixel."""
    low, high = 0, target.items - 1
    while low < high:
        middle = (low + high + 1) >> 1
        low, high = (middle, high) if item_row(target.table, middle)[0] <= pixel else (low, middle - 1)
    return low


@helper
def count_runs(runs: Value) -> Value:
    return pointer(runs, runs)[0]


@helper
def run_at(runs: Value, number: Value) -> Value:
    return pointer(runs, runs + (number + 1) * _ROW_BYTES)


@helper
@never_inlined
def list_runs(runs: Value, target: Value, first: Value, pixels: Value) -> None:
    """List the runs of `pixels`, from number `first` of the batch on."""
    array, (depth, height, width) = target.array, target.size
    item = item_of(target, first) if target.table else first // (depth * height * width)
    number, pixel, stop = 0, first, first + pixels
    while pixel < stop:
        if target.table:
            start, height, width = item_row(target.table, item)
            item_at = array.start + start * array.item
            channel_bytes = height * width * array.x
            row_bytes = width * array.x
        else:
            start = item * depth * height * width
            item_at, channel_bytes, row_bytes = array.start + item * array.item, array.channel, array.y
        item_stop, z, y, x = min(start + depth * height * width, stop), 0, 0, 0
        if pixel > start:
            line, x = divmod(pixel - start, width)
            z, y = divmod(line, height)
        while pixel < item_stop:
            run, count = run_at(runs, number), min(width - x, item_stop - pixel)
            run[COUNT], run[ITEM], run[Z], run[Y], run[X] = count, item, z, y, x
            run[ADDRESS], run[CHANNEL_BYTES] = item_at + z * array.z + y * row_bytes + x * array.x, channel_bytes
            number, pixel, x = number + 1, pixel + count, 0
            z, y = (z, y + 1) if y + 1 < height else (z + 1, 0)
        item += 1
    pointer(runs, runs)[0] = number


@helper
@never_inlined
def list_joined_runs(runs: Value, target: Value, first: Value, pixels: Value) -> None:
    """List the runs of `pixels`, and join those that follow one another in memory. An absent array has none."""
    joined, step = 0, target.array.x
    if target.array.kind:
        list_runs(runs, target, first, pixels)
        for number in range(count_runs(runs)):
            last, run = run_at(runs, max(joined - 1, 0)), run_at(runs, number)
            if joined and (run[ADDRESS], run[CHANNEL_BYTES]) == (
                last[ADDRESS] + last[COUNT] * step,
                last[CHANNEL_BYTES],
            ):
                last[COUNT] += run[COUNT]
            else:
                last, joined = run_at(runs, joined), joined + 1
                last[COUNT], last[ADDRESS], last[CHANNEL_BYTES] = run[COUNT], run[ADDRESS], run[CHANNEL_BYTES]
    pointer(runs, runs)[0] = joined


@helper
def store(like: Value, runs: Value, array: Value, channels: Value, source: Value, pitch: Value) -> None:
    """Write each pixel's row of values to `channels`, which are (first, step, count)."""
    first, step, width = channels
    number = 0
    while number < count_runs(runs):
        address, channel_bytes, count = run_at(runs, number)[ADDRESS], run_at(runs, number)[CHANNEL_BYTES], 0
        while number < count_runs(runs):  # runs that follow one another in memory are stored as one
            run = run_at(runs, number)
            if run[ADDRESS] != address + count * array.x or run[CHANNEL_BYTES] != channel_bytes:
                break
            number, count = number + 1, count + run[COUNT]
        steps = array.x, step * channel_bytes
        write_matrix(like, address + first * channel_bytes, steps, array.kind, source, pitch, (count, width))
        source += count * pitch


@helper
def load(like: Value, runs: Value, array: Value, channels: Value, target: Value, pitch: Value, planar: Value) -> None:
    """Read the runs' pixels into a row for each pixel or, if `planar`, for each channel."""
    for number in range(count_runs(runs)):
        run = run_at(runs, number)
        steps, shape = (array.x, run[CHANNEL_BYTES]), (run[COUNT], channels)
        if planar:
            steps, shape = steps[::-1], shape[::-1]
        read_matrix(like, target, pitch, run[ADDRESS], steps, shape, array.kind)
        target += run[COUNT] * (bytes_of(like) if planar else pitch)
