"""The general sampler: which input pixels a sample blends, for any operation.

Input pixels are numbered in row order through a slice of the batch, and a corner outside its image is -1.
A task is one tap of one offset group. Every loop runs over a tile's pixels, so that it vectorises.
"""

from typing import NamedTuple

import numpy as np
from numba import int32

from numbadcn._geometry import SIDE_LIMIT
from numbadcn.cpu.runtime.memory import fill, read_run, write_run
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, convert, helper, pointer, prefetch, vectorise_freely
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
    list_runs,
    run_at,
)

# A thread's table: rows of TILE entries of up to 8 bytes, one for each axis or corner where there are several.
ROW_BYTES = 8 * TILE
_FIRST, _STATE, _SCALE, _LOW, _HIGH, _ORIGINS, _SIZES, _STEPS, _FRACTIONS, DOTS, _PARTIAL, _RUNS = (
    row * ROW_BYTES for row in (0, 1, 2, 3, 4, 5, 8, 11, 14, 17, 25, 33)
)
_OFFSET, _MASK, _GRAD_OFFSET, _GRAD_MASK = (_RUNS + number * RUNS_BYTES for number in range(1, 5))
TABLE_BYTES = _RUNS + 5 * RUNS_BYTES

_OUTSIDE, _NAN, _CORNERLESS = 1, 2, 4  # of a sample's state; at exactly -1 it is outside, but has a slope


class Samples(NamedTuple):
    image: Target
    output: Target
    offset: Target
    mask: Target
    grad_offset: Target
    grad_mask: Target
    skipped: int  # input pixels before the slice
    first_axis: int  # 1 if there is nothing to do along z
    moved: int  # a bit for each of z, y and x that has offsets
    axes: int  # how many do
    taps: int
    group_steps: tuple[int, int]  # the channels from one group's offsets to the next, and its mask's
    spread: bool  # if so, the next three apply
    skipped_tap: int
    centre: tuple[int, ...]
    scale: float
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


@helper
def _words(address: Value) -> Value:
    return pointer(int32(0), address)


@helper
def begin_tile(like: Value, table: Value, samples: Value, first: Value, pixels: Value) -> None:
    """Note where each pixel's item and window lie, and the runs of each array."""
    list_runs(table + _RUNS, samples.output, first, pixels)
    list_runs(table + _OFFSET, samples.offset, first, pixels)
    list_runs(table + _MASK, samples.mask, first, pixels)
    list_runs(table + _GRAD_OFFSET, samples.grad_offset, first, pixels)
    list_runs(table + _GRAD_MASK, samples.grad_mask, first, pixels)
    (depth, height, width), pixel = samples.image.size, 0
    origins, sizes, steps = _words(table + _ORIGINS), _words(table + _SIZES), _words(table + _STEPS)
    for number in range(count_runs(table + _RUNS)):
        run = run_at(table + _RUNS, number)
        start = run[ITEM] * depth * height * width
        if samples.image.table:
            start, height, width = item_row(samples.image.table, run[ITEM])
        for x in range(run[X], run[X] + run[COUNT]):
            _words(table + _FIRST)[pixel] = start - samples.skipped
            origins[pixel] = run[Z] * samples.stride[0] - samples.padding[0]
            origins[TILE + pixel] = run[Y] * samples.stride[1] - samples.padding[1]
            origins[2 * TILE + pixel] = x * samples.stride[2] - samples.padding[2]
            sizes[pixel], sizes[TILE + pixel], sizes[2 * TILE + pixel] = depth, height, width
            steps[pixel], steps[TILE + pixel], steps[2 * TILE + pixel] = height * width, width, 1
            pixel += 1
    fill(like, table + _SCALE, pixels, convert(like, 1))


@helper
def _move_channel(
    like: Value, row: Value, runs: Value, array: Value, channel: Value, ahead: Value, writes: Value
) -> None:
    """Read or write one channel of the tile's pixels, and prefetch one `ahead`: the hardware cannot follow so many."""
    for number in range(count_runs(runs) if array.kind else 0):
        run = run_at(runs, number)
        address = run[ADDRESS] + channel * run[CHANNEL_BYTES]
        for pixel in range(0, run[COUNT] + 15, 16):
            prefetch(address + ahead * run[CHANNEL_BYTES] + pixel * array.x)
        if writes:
            write_run(like, address, array.x, array.kind, row, run[COUNT])
        else:
            read_run(like, row, address, array.x, run[COUNT], array.kind)
        row += run[COUNT] * bytes_of(like)


@helper
def _straddle(
    origins: Value,
    sizes: Value,
    steps: Value,
    shift: Value,
    fractions: Value,
    low: Value,
    high: Value,
    state: Value,
    pixels: Value,
) -> None:
    """Along one axis: what the `low` and the `high` corner add to a number, or -1. Moves become their fractions."""
    vectorise_freely()
    for pixel in range(pixels):
        given, size, step = fractions[pixel], sizes[pixel], steps[pixel]
        move = given if abs(given) < convert(given, SIDE_LIMIT) else convert(given, -SIDE_LIMIT)  # NaN too
        whole = np.floor(move)
        fractions[pixel] = move - whole  # from the move alone, so it keeps its bits at any coordinate
        place = int32(origins[pixel] + shift + int32(whole))
        has_low, has_high = (place >= 0) & (place < size), (place >= -1) & (place < int32(size - 1))
        low[pixel] = place * step if has_low else -1
        high[pixel] = place * step + step if has_high else -1
        found = _NAN if given != given else 0 if has_low | (has_high & (move > whole)) else _OUTSIDE
        state[pixel] |= found | (0 if has_low | has_high else _CORNERLESS)


@helper
def _double(
    numbers: Value,
    weights: Value,
    others: Value,
    other_weights: Value,
    low: Value,
    high: Value,
    fractions: Value,
    pixels: Value,
) -> None:
    """A corner becomes the low one along an axis, and the other the high one."""
    vectorise_freely()
    for pixel in range(pixels):
        number, weight, fraction = numbers[pixel], weights[pixel], fractions[pixel]
        numbers[pixel] = number + low[pixel] if (number >= 0) & (low[pixel] >= 0) else -1
        others[pixel] = number + high[pixel] if (number >= 0) & (high[pixel] >= 0) else -1
        weights[pixel], other_weights[pixel] = weight * (convert(weight, 1) - fraction), weight * fraction


@helper
def _channels(samples: Value, task: Value) -> Value:
    """A task's first offset, and its mask."""
    group, tap = divmod(task, samples.taps)
    return group * samples.group_steps[0] + tap * samples.axes, group * samples.group_steps[1] + tap


@helper
def _tap_of(samples: Value, number: Value) -> Value:
    if samples.spread:
        x, y = divmod(number + (number >= samples.skipped_tap), samples.kernel[1])
        return 0, y, x
    row, x = divmod(number, samples.kernel[2])
    return row // samples.kernel[1], row % samples.kernel[1], x


@helper
def resolve(
    like: Value, table: Value, samples: Value, task: Value, numbers: Value, weights: Value, pixels: Value, slopes: Value
) -> None:
    """Fill a row of `numbers` and of `weights` for each corner. Each moved axis doubles the corners.

    A sample at exactly -1 has corners only for its `slopes`.
    """
    (offset_channel, mask_channel), size = _channels(samples, task), bytes_of(like)
    tap = _tap_of(samples, task % samples.taps)
    low, high, state = _words(table + _LOW), _words(table + _HIGH), _words(table + _STATE)
    _move_channel(like, table + _SCALE, table + _MASK, samples.mask.array, mask_channel, 1, False)
    read_run(like, weights, table + _SCALE, size, pixels, size)
    for pixel in range(pixels):
        _words(numbers)[pixel], state[pixel] = _words(table + _FIRST)[pixel], 0

    moved = 0
    for axis in range(samples.first_axis, 3):
        moves_at, moves, own = (
            table + _FRACTIONS + moved * ROW_BYTES,
            samples.moved >> axis & 1,
            table + 4 * axis * TILE,
        )
        if moves:
            _move_channel(
                like,
                moves_at,
                table + _OFFSET,
                samples.offset.array,
                offset_channel + (moved ^ samples.spread),
                samples.axes,
                False,
            )
        else:
            fill(like, moves_at, pixels, convert(like, 0))
        fractions, shift = pointer(like, moves_at), tap[axis] * samples.dilation[axis]
        if samples.spread:
            stretch, apart, shift = (
                convert(like, samples.scale),
                convert(like, shift - samples.centre[axis]),
                samples.centre[axis],
            )
            for pixel in range(pixels):
                fractions[pixel] = (fractions[pixel] + apart) * stretch
        _straddle(
            _words(own + _ORIGINS),
            _words(own + _SIZES),
            _words(own + _STEPS),
            shift,
            fractions,
            low,
            high,
            state,
            pixels,
        )
        for at in range(0, TILE << moved, TILE):
            other = at + (TILE << moved)
            others = (numbers + 4 * other, weights + size * other) if moves else (table + DOTS, table + _PARTIAL)
            first, second = pointer(like, weights + size * at), pointer(like, others[1])
            _double(_words(numbers + 4 * at), first, _words(others[0]), second, low, high, fractions, pixels)
        moved += moves
    for at in range(2 * TILE, 4 * TILE if moved == 1 else 0):  # corners come in fours
        _words(numbers)[at], pointer(like, weights)[at] = -1, 0
    for pixel in range(pixels):
        if state[pixel] & (_NAN | _OUTSIDE) == _NAN:
            pointer(like, weights)[pixel] = np.nan
    for at in range(0, 0 if slopes else TILE << moved, TILE):
        for pixel in range(pixels):
            _words(numbers)[at + pixel] = -1 if state[pixel] & _OUTSIDE else _words(numbers)[at + pixel]


@helper
def _halve(target: Value, high: Value, fractions: Value, slope: Value, pixels: Value) -> None:
    vectorise_freely()
    for pixel in range(pixels):
        low, fraction = target[pixel], fractions[pixel]
        target[pixel] = high[pixel] - low if slope else low * (convert(low, 1) - fraction) + high[pixel] * fraction


@helper
def _settle(target: Value, state: Value, scales: Value, stretch: Value, scaled: Value, pixels: Value) -> None:
    vectorise_freely()
    for pixel in range(pixels):
        value = target[pixel] * scales[pixel] * stretch if scaled else target[pixel]
        value = convert(value, 0) if state[pixel] & _CORNERLESS else value
        target[pixel] = convert(value, np.nan) if state[pixel] & (_NAN | _OUTSIDE) == _NAN else value


@helper
def store_slopes(like: Value, table: Value, samples: Value, task: Value, pixels: Value) -> None:
    """Store the mask's and the offsets' gradients, from the DOTS of each corner with the sample's gradient."""
    partial, size, (offset_channel, mask_channel) = table + _PARTIAL, bytes_of(like), _channels(samples, task)
    for by in range(-1, samples.axes):
        read_run(like, partial, table + DOTS, size, TILE << samples.axes, size)
        for axis in range(samples.axes - 1, -1, -1):
            fractions = pointer(like, table + _FRACTIONS + axis * ROW_BYTES)
            for at in range(partial, partial + (size * TILE << axis), size * TILE):
                _halve(pointer(like, at), pointer(like, at + (size * TILE << axis)), fractions, axis == by, pixels)
        _settle(
            pointer(like, partial),
            _words(table + _STATE),
            pointer(like, table + _SCALE),
            convert(like, samples.scale),
            by >= 0,
            pixels,
        )
        if by < 0:
            _move_channel(like, partial, table + _GRAD_MASK, samples.grad_mask.array, mask_channel, 1, True)
        else:
            _move_channel(
                like,
                partial,
                table + _GRAD_OFFSET,
                samples.grad_offset.array,
                offset_channel + (by ^ samples.spread),
                samples.axes,
                True,
            )
