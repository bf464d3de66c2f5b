"""Multiplies a tile of columns by packed filters and finishes the sums, for every convolution on the CPU.

A tile holds up to TILE pixels. Its depth comes in blocks, some channels at some taps, and a block's
entry (tap, channel) lies at `tap * channels + channel` in a pixel's row of PITCH values.
"""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

import numpy as np

from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.cpu.forward.functions import LANES, function_code
from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.memory import Strided, aligned, fill, read_matrix, read_run
from numbadcn.cpu.runtime.threads import Kernel
from numbadcn.cpu.runtime.vectors import (
    AHEAD_BYTES,
    PANEL_BYTES,
    ROWS,
    TRANSPOSED,
    VECTORS,
    WIDE_PANEL_BYTES,
    WIDE_VECTORS,
    Loop,
    Value,
    bytes_of,
    call,
    convert,
    finish_vector,
    multiplier,
    rows_beside,
    weigh_taps,
)
from numbadcn.cpu.samplers.runs import ADDRESS, CHANNEL_BYTES, COUNT, count_runs, run_at, store
from numbadcn.problems import CLAMPS, Product
from numbadcn.problems.parts import Ranges, slices

BLOCK_DEPTH = 576  # a tile this deep stays in L2 beside a panel of filters
PITCH = BLOCK_DEPTH + 16  # an odd number of cache lines, so that rows fall in different sets
_PIECE = 128  # of a row of sums that a function takes at once
WIDE_ROWS = rows_beside(WIDE_VECTORS)

_multiply_wide, _multiply_pair, _multiply_one = (multiplier(vectors, PITCH) for vectors in (WIDE_VECTORS, VECTORS, 1))


class Block(NamedTuple):
    """A block is part of the columns' depth: some channels at some taps."""

    first_channel: int
    channels: int
    first_tap: int
    taps: int


class Panels(NamedTuple):
    """`Panels` marks part of a group's filters, in bytes of a row."""

    start: int
    stop: int


class Filters(NamedTuple):
    """`Filters` locates packed weights: each group has panels (depth, filters), all but the last WIDE_PANEL_BYTES wide.

    A depthwise layer is packed as one group of one channel, and each filter meets its own channel.
    """

    start: int
    groups: int
    group_channels: int
    group_filters: int
    row_bytes: int  # of a group's filters, padded to whole vectors
    depth: int
    channel_rows: int  # from one channel to the next in a panel
    tap_rows: int
    bias: int  # a row of shifts, then one of scales
    low: float
    high: float
    depthwise: bool
    function: int = 0  # the address of the product's, which keeps its code alive
    residual: int = 0  # the bytes from each output to its residual

    @property
    def sums_pitch(self) -> int:
        return self.groups * self.row_bytes | 64


@Kernel
def _pack_panels(like: Value, filters: Value, weight: Value, _: Value, first: Value, stop: Value) -> None:
    size, panels = bytes_of(like), -(-filters.row_bytes // WIDE_PANEL_BYTES)
    for index in range(first, stop):
        group, panel = divmod(index, panels)
        skipped = panel * WIDE_PANEL_BYTES // size
        width_bytes = min(WIDE_PANEL_BYTES, filters.row_bytes - skipped * size)
        count = min(WIDE_PANEL_BYTES // size, filters.group_filters - skipped)
        target = filters.start + (group * filters.row_bytes + skipped * size) * filters.depth
        if count * size < width_bytes:
            fill(like, target, filters.depth * width_bytes // size, like - like)
        source = weight.start + (group * filters.group_filters + skipped) * weight.item
        channels, taps = filters.group_channels, filters.depth // filters.group_channels
        outer = Loop(channels, weight.channel, filters.channel_rows * width_bytes)
        inner = Loop(taps, weight.x, filters.tap_rows * width_bytes)
        if taps < TRANSPOSED or weight.x != size:  # the inner loop is along the weights' memory, if it can be
            outer, inner = inner, outer
        rows, source_bytes, target_bytes = inner
        if outer[1:] == (rows * source_bytes, rows * target_bytes):  # one loop
            outer, rows = Loop(1, 0, 0), rows * outer.iterations
        for at in range(outer.iterations):
            to, steps = target + at * outer[2], (source_bytes, weight.item)
            read_matrix(like, to, target_bytes, source + at * outer[1], steps, (rows, count), weight.kind)


def _pack(
    weight: np.ndarray, bias: np.ndarray | None, product: Product, like: np.floating, by_tap: bool
) -> tuple[Filters, object]:
    """Return the packed weights, and what keeps their memory alive."""
    depthwise = product.groups == product.filters > 1 and weight.shape[1] == 1
    groups = 1 if depthwise else product.groups
    group_filters = product.filters // groups
    channels, taps = weight.shape[1], math.prod(weight.shape[2:])
    by_tap = by_tap or taps == 1 or (channels > 1 and weight.strides[1] == weight.itemsize)
    flat = weight.reshape(product.filters, channels, 1, taps)
    row_bytes = round_up(group_filters * like.itemsize, VECTOR_BYTES)
    memory = aligned(groups * row_bytes * channels * taps)
    shift = np.zeros((2, groups, row_bytes // like.itemsize), like.dtype)
    shift[1] = 1
    if bias is not None:
        shift[: bias.ndim, :, :group_filters] = bias.reshape(-1, groups, group_filters)
    channel_rows, tap_rows = (1, channels) if by_tap else (taps, 1)
    sizes = groups, channels, group_filters, row_bytes, channels * taps, channel_rows, tap_rows
    filters = Filters(memory.ctypes.data, *sizes, shift.ctypes.data, *CLAMPS[product.activation], depthwise)
    panels = groups * ceil_div(row_bytes, WIDE_PANEL_BYTES)
    _pack_panels.parallel_for((like, filters, Strided.of(flat)), panels, 8 * WIDE_PANEL_BYTES * filters.depth)
    return filters, (memory, shift)


class Packed:
    """Packs one weight and bias, once for each type, phase and order, into what is `kept`.

    One call's `residual` is the bytes from each of its outputs to its residual.
    """

    def __init__(self, kept: dict[Hashable, tuple[Filters, object] | bool] | None = None, residual: int = 0) -> None:
        self._kept, self._residual = {} if kept is None else kept, residual

    def passes(self, test: Callable[[np.ndarray], bool], weight: np.ndarray) -> bool:
        """Return the result of a test of the weight, which is made once."""
        if test not in self._kept:
            self._kept[test] = test(weight)
        return bool(self._kept[test])

    def filters(
        self,
        weight: np.ndarray,
        bias: np.ndarray | None,
        product: Product,
        like: np.floating,
        phase: Ranges | None = None,
        by_tap: bool = False,
        transform: Callable[[np.ndarray, np.floating], np.ndarray] | None = None,
    ) -> Filters:
        """Return the packed weights, and pack them if that has not been done.

        A `phase` is some taps of a transposed convolution, whose weight is (C, O / groups, ...).
        Unless `by_tap` puts each tap's channels together, the depth keeps the weights' own order.
        A `transform` gives the weight to pack in its place.
        """
        if (key := (like.dtype, phase, by_tap, transform)) not in self._kept:
            weight = transform(weight, like) if transform else weight
            if phase:
                taps = weight[slices(*map(range, weight.shape[:2]), *phase)].copy("K")
                grouped = taps.reshape(product.groups, -1, *taps.shape[1:]).swapaxes(1, 2)
                weight = grouped.reshape(product.filters, *grouped.shape[2:])
            self._kept.setdefault(key, _pack(weight, bias, product, like, by_tap))
        filters = cast(tuple[Filters, object], self._kept[key])[0]
        if not product.function:
            return filters
        return filters._replace(function=function_code(product.function, 2, like.itemsize), residual=self._residual)


@helper
def clear_spare_rows(like: Value, columns: Value, pixels: Value) -> None:
    """Zero the columns up to a multiple of ROWS pixels, as stray subnormal values there would slow `multiply`."""
    fill(like, columns + pixels * PITCH * bytes_of(like), -pixels % ROWS * PITCH, like - like)


@helper
def next_vectors(left_bytes: Value) -> Value:
    """Return how many of the bytes left in a panel's row to take at once, and for how many pixels."""
    if left_bytes >= WIDE_PANEL_BYTES:
        return WIDE_PANEL_BYTES, WIDE_ROWS
    return PANEL_BYTES if left_bytes >= PANEL_BYTES else VECTOR_BYTES, ROWS


@helper
def weights_at(filters: Value, group: Value, place: Value, row: Value) -> Value:
    """Return the address of `place` bytes into a row of a group's filters, and the width of the panel there."""
    panel = place & -WIDE_PANEL_BYTES
    width_bytes = min(WIDE_PANEL_BYTES, filters.row_bytes - panel)
    panel_at = filters.start + (group * filters.row_bytes + panel) * filters.depth
    return panel_at + row * width_bytes + place - panel, width_bytes


@helper
def groups_in(filters: Value, block: Value) -> Value:
    """Return the first weight group that has channels in a block, and the one after the last."""
    last_channel = block.first_channel + block.channels - 1
    return block.first_channel // filters.group_channels, last_channel // filters.group_channels + 1


@helper
def share_of(filters: Value, block: Value, group: Value) -> Value:
    """Return how many of a block's channels precede a group's, how many are its own, and its first row of weights."""
    start, stop = group * filters.group_channels, block.first_channel + block.channels
    low, high = max(start, block.first_channel), min(start + filters.group_channels, stop)
    first_row = (low - start) * filters.channel_rows + block.first_tap * filters.tap_rows
    return low - block.first_channel, high - low, first_row


@helper
def _weigh_channels(
    like: Value, sums: Value, pitch: Value, columns: Value, pixels: Value, filters: Value, block: Value
) -> None:
    """Add a block to depthwise sums. It starts on a vector, and its spare lanes land in the padding of the sums."""
    (first_channel, channels, first_tap, taps), size = block, bytes_of(like)
    for skipped in range(0, channels * size, VECTOR_BYTES):
        place = first_channel * size + skipped
        weights, width_bytes = weights_at(filters, 0, place, first_tap)
        for pixel in range(pixels):
            total, at = sums + pixel * pitch + place, columns + pixel * PITCH * size + skipped
            weigh_taps(like, total, first_tap == 0, at, weights, (taps, channels * size, width_bytes))


@helper
@never_inlined
def multiply(
    like: Value, sums: Value, pitch: Value, columns: Value, pixels: Value, filters: Value, block: Value, part: Value
) -> None:
    """Add a `Block` to each weight group that has channels in it: to the `Panels` that are a `part` of its sums."""
    if filters.depthwise:
        _weigh_channels(like, sums, pitch, columns, pixels, filters, block)
        return
    (first_group, stop_group), taps, size = groups_in(filters, block), block.taps, bytes_of(like)
    for group in range(first_group, stop_group):
        earlier, channels, first_row = share_of(filters, block, group)
        fresh = first_row == 0
        for skipped in range(part.start, part.stop, WIDE_PANEL_BYTES):
            panel, width_bytes = weights_at(filters, group, skipped, first_row)
            # The weights to prefetch: the next panel's, or after the last, the first panel's next block.
            last = skipped + width_bytes == part.stop
            following = (
                filters.start + part.start * filters.depth + (first_row + taps * channels) * WIDE_PANEL_BYTES
                if last
                else panel + width_bytes * filters.depth
            )
            outer = Loop(channels, size, filters.channel_rows * width_bytes)
            inner = Loop(taps, block.channels * size, filters.tap_rows * width_bytes)
            if filters.channel_rows < filters.tap_rows:
                outer, inner = inner, outer
            count, column_bytes, filter_bytes = inner
            if outer.column_bytes == count * column_bytes and outer.filter_bytes == count * filter_bytes:  # one loop
                outer, inner = Loop(1, 0, 0), Loop(outer.iterations * count, column_bytes, filter_bytes)
            done = 0
            while done < width_bytes:
                taken, step = next_vectors(width_bytes - done)
                for pixel in range(0, pixels, step):
                    at = sums + pixel * pitch + group * filters.row_bytes + skipped + done
                    rows = columns + (pixel * PITCH + earlier) * size
                    ahead = following + pixel // step * taps * channels * AHEAD_BYTES
                    if taken == WIDE_PANEL_BYTES:
                        _multiply_wide(like, at, pitch, fresh, rows, panel, ahead, outer, inner)
                    elif taken == VECTOR_BYTES:
                        _multiply_one(like, at, pitch, fresh, rows, panel + done, ahead, outer, inner)
                    else:
                        _multiply_pair(like, at, pitch, fresh, rows, panel + done, ahead, outer, inner)
                done += taken


@helper
def _apply_in_pieces(like: Value, row: Value, count: Value, filters: Value, residual: Value, spare: Value) -> None:
    """Apply the function to a row of sums, by way of `spare` memory. The `residual` is (address, step, kind)."""
    (at, step, kind), size = residual, bytes_of(like)
    for done in range(0, count, _PIECE):
        piece = min(count - done, _PIECE)
        read_run(like, spare, at + done * step, step, piece, kind)
        call(filters.function, (row + done * size, spare, spare, piece))
        read_run(like, row + done * size, spare, size, piece, size)


@helper
@never_inlined
def finish(
    like: Value, sums: Value, pitch: Value, filters: Value, part: Value, runs: Value, output: Value, spare: Value
) -> None:
    """Scale a tile's sums, add the bias, apply the activation and any function, and store them in the output."""
    size, limits = bytes_of(like), (convert(like, filters.low), convert(like, filters.high))
    first, count = part.start // size, (part.stop - part.start) // size
    count, scales = min(count, filters.group_filters - first), filters.groups * filters.row_bytes
    # Whole vectors of adjacent channels go straight to the output.
    is_direct = output.kind == size and count % (LANES if filters.function else VECTOR_BYTES // size) == 0
    for number in range(count_runs(runs)):
        is_direct &= run_at(runs, number)[CHANNEL_BYTES] == size
    for group in range(filters.groups):
        place, channel = group * filters.row_bytes + part.start, group * filters.group_filters + first
        row, bias = sums + place, filters.bias + place
        for number in range(count_runs(runs)):
            run = run_at(runs, number)
            for pixel in range(run[COUNT]):
                address = run[ADDRESS] + pixel * output.x + channel * run[CHANNEL_BYTES]
                target = address if is_direct and not filters.function else row
                for at in range(0, count * size, VECTOR_BYTES):
                    finish_vector(like, target + at, row + at, bias + scales + at, bias + at, limits)
                if filters.function and is_direct:
                    call(filters.function, (row, address + filters.residual, address, count))
                elif filters.function:
                    residual = address + filters.residual, run[CHANNEL_BYTES], output.kind
                    _apply_in_pieces(like, row, count, filters, residual, spare)
                row += pitch
        if not is_direct:
            store(like, runs, output, (channel, 1, count), sums + place, pitch)
