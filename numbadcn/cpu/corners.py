"""The backward pass's sampler: which input pixels a sample blends, for any operation.

Input pixels are numbered in row order through the batch, and a corner outside its image has a negative number.
A task is one tap of one offset group. Every loop runs over a tile's pixels, so that it vectorises.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from numbadcn._geometry import SIDE_LIMIT
from numbadcn.cpu.memory import fill, read_run, write_run
from numbadcn.cpu.runs import ADDRESS, CHANNEL_BYTES, COUNT, ITEM, RUNS_BYTES, Target, X, Y, Z, count_runs, item_row, list_runs, run_at
from numbadcn.cpu.vectors import TILE, Value, bytes_of, convert, helper, pointer

# A thread's table: rows of TILE entries of up to 8 bytes, one for each axis or corner where there are several.
ROW_BYTES = 8 * TILE
_FIRST, _STATE, _SCALE, _LOW, _HIGH, _ORIGINS, _SIZES, _STEPS, _FRACTIONS, DOTS, _PARTIAL, ZEROS, _RUNS = (
    row * ROW_BYTES for row in (0, 1, 2, 3, 4, 5, 8, 11, 14, 17, 25, 29, 30)
)
_OFFSET, _MASK, _GRAD_OFFSET, _GRAD_MASK = (_RUNS + number * RUNS_BYTES for number in range(1, 5))
TABLE_BYTES = _RUNS + 5 * RUNS_BYTES

_ABSENT = -(2**60)
_OUTSIDE, _NAN, _CORNERLESS = 1, 2, 4  # of a sample's state; at exactly -1 it is outside, but has a slope


class Samples(NamedTuple):
    image: Target
    output: Target
    offset: Target
    mask: Target
    grad_offset: Target
    grad_mask: Target
    moved: int  # a bit for each of z, y and x that has offsets
    axes: int  # how many do
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


@helper
def begin_tile(like: Value, table: Value, samples: Value, first: Value, pixels: Value) -> None:
    """Note where each pixel's item and window lie, and the runs of each array."""
    list_runs(table + _RUNS, samples.output, first, pixels)
    list_runs(table + _OFFSET, samples.offset, first, pixels)
    list_runs(table + _MASK, samples.mask, first, pixels)
    list_runs(table + _GRAD_OFFSET, samples.grad_offset, first, pixels)
    list_runs(table + _GRAD_MASK, samples.grad_mask, first, pixels)
    (depth, height, width), pixel = samples.image.size, 0
    origins, sizes, steps = pointer(table, table + _ORIGINS), pointer(table, table + _SIZES), pointer(table, table + _STEPS)
    for number in range(count_runs(table + _RUNS)):
        run = run_at(table + _RUNS, number)
        start = run[ITEM] * depth * height * width
        if samples.image.table:
            start, height, width = item_row(samples.image.table, run[ITEM])
        for x in range(run[X], run[X] + run[COUNT]):
            pointer(table, table + _FIRST)[pixel] = start
            origins[pixel] = run[Z] * samples.stride[0] - samples.padding[0]
            origins[TILE + pixel] = run[Y] * samples.stride[1] - samples.padding[1]
            origins[2 * TILE + pixel] = x * samples.stride[2] - samples.padding[2]
            sizes[pixel], sizes[TILE + pixel], sizes[2 * TILE + pixel] = depth, height, width
            steps[pixel], steps[TILE + pixel], steps[2 * TILE + pixel] = height * width, width, 1
            pixel += 1
    fill(like, table + _SCALE, pixels, convert(like, 1))
    fill(like, table + ZEROS, TILE, convert(like, 0))


@helper
def _move_channel(like: Value, row: Value, runs: Value, array: Value, channel: Value, writes: Value) -> None:
    """Read or write one channel of the tile's pixels."""
    for number in range(count_runs(runs) if array.kind else 0):
        run = run_at(runs, number)
        address = run[ADDRESS] + channel * run[CHANNEL_BYTES]
        if writes:
            write_run(like, address, array.x, array.kind, row, run[COUNT])
        else:
            read_run(like, row, address, array.x, run[COUNT], array.kind)
        row += run[COUNT] * bytes_of(like)


@helper
def _straddle(like: Value, table: Value, axis: Value, shift: Value, fractions: Value, pixels: Value) -> None:
    """Along one axis: what the low and the high corner add to a pixel's number. The moves become their fractions."""
    far = convert(like, SIDE_LIMIT)
    for pixel in range(pixels):
        given, at = fractions[pixel], axis * TILE + pixel
        move = given if abs(given) < far else -far  # NaN too
        whole = np.floor(move)
        fractions[pixel] = move - whole  # from the move alone, so it keeps its bits at any coordinate
        low = pointer(table, table + _ORIGINS)[at] + shift + int64(whole)
        size, step = pointer(table, table + _SIZES)[at], pointer(table, table + _STEPS)[at]
        has_low, has_high = (low >= 0) & (low < size), (low >= -1) & (low < size - 1)
        pointer(table, table + _LOW)[pixel] = low * step if has_low else _ABSENT
        pointer(table, table + _HIGH)[pixel] = low * step + step if has_high else _ABSENT
        state = _NAN if given != given else 0 if has_low | (has_high & (move > whole)) else _OUTSIDE
        pointer(table, table + _STATE)[pixel] |= state | (0 if has_low | has_high else _CORNERLESS)


@helper
def resolve(
    like: Value, table: Value, samples: Value, task: Value, numbers: Value, weights: Value, pixels: Value
) -> None:
    """Fill a row of `numbers` and of `weights` for each corner. Each moved axis doubles the corners."""
    taps, one = samples.kernel[0] * samples.kernel[1] * samples.kernel[2], convert(like, 1)
    row, tap_x = divmod(task % taps, samples.kernel[2])
    tap = (*divmod(row, samples.kernel[1]), tap_x)
    low, high, state = pointer(table, table + _LOW), pointer(table, table + _HIGH), pointer(table, table + _STATE)
    _move_channel(like, table + _SCALE, table + _MASK, samples.mask.array, task, False)
    for pixel in range(pixels):
        numbers[pixel], weights[pixel] = pointer(table, table + _FIRST)[pixel], pointer(like, table + _SCALE)[pixel]
        state[pixel] = 0

    moved = 0
    for axis in range(3):
        moves_at, moves = table + _FRACTIONS + moved * ROW_BYTES, samples.moved >> axis & 1
        fractions = pointer(like, moves_at if moves else table + ZEROS)
        if moves:
            _move_channel(like, moves_at, table + _OFFSET, samples.offset.array, task * samples.axes + moved, False)
        _straddle(like, table, axis, tap[axis] * samples.dilation[axis], fractions, pixels)
        for corner in range((1 << moved) - 1, -1, -1):
            before, after = corner * TILE, (corner << moves) * TILE
            for pixel in range(pixels if moves else 0):
                numbers[after + TILE + pixel] = numbers[before + pixel] + high[pixel]
                weights[after + TILE + pixel] = weights[before + pixel] * fractions[pixel]
            for pixel in range(pixels):
                numbers[after + pixel] = numbers[before + pixel] + low[pixel]
                weights[after + pixel] = weights[before + pixel] * (one - fractions[pixel])
        moved += moves
    for pixel in range(pixels):
        weights[pixel] = convert(like, np.nan) if state[pixel] & (_NAN | _OUTSIDE) == _NAN else weights[pixel]


@helper
def store_slopes(like: Value, table: Value, samples: Value, task: Value, pixels: Value) -> None:
    """Store the mask's and the offsets' gradients, from the DOTS of each corner with the sample's gradient."""
    one, state, partial = convert(like, 1), pointer(table, table + _STATE), pointer(like, table + _PARTIAL)
    for by in range(-1, samples.axes):
        values = pointer(like, table + DOTS)
        for axis in range(samples.axes - 1, -1, -1):  # each halves the corners
            fractions = pointer(like, table + _FRACTIONS + axis * ROW_BYTES)
            for corner in range(1 << axis):
                for pixel in range(pixels):
                    low, high = values[2 * corner * TILE + pixel], values[(2 * corner + 1) * TILE + pixel]
                    blend = low * (one - fractions[pixel]) + high * fractions[pixel]
                    partial[corner * TILE + pixel] = high - low if axis == by else blend
            values = partial
        for pixel in range(pixels):
            value = convert(like, 0) if state[pixel] & _CORNERLESS else partial[pixel]
            value = convert(like, np.nan) if state[pixel] & (_NAN | _OUTSIDE) == _NAN else value
            partial[pixel] = value if by < 0 else value * pointer(like, table + _SCALE)[pixel]
        if by < 0:
            _move_channel(like, table + _PARTIAL, table + _GRAD_MASK, samples.grad_mask.array, task, True)
        else:
            _move_channel(like, table + _PARTIAL, table + _GRAD_OFFSET, samples.grad_offset.array, task * samples.axes + by, True)
