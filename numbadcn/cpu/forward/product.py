"""Multiply and finish: what every convolution on the CPU does with a tile of columns.

A tile holds up to TILE pixels. Its depth comes in blocks, some channels at some taps, and a block's
entry (tap, channel) lies at `tap * channels + channel` in a pixel's row of PITCH values.
"""

import math
from typing import NamedTuple

import numpy as np

from numbadcn._geometry import ceil_div, round_up
from numbadcn._parts import Ranges, slices
from numbadcn._problem import CLAMPS, Product
from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.memory import Strided, aligned, fill, read_matrix
from numbadcn.cpu.runtime.threads import Kernel
from numbadcn.cpu.runtime.vectors import (
    AHEAD_BYTES,
    ROWS,
    VECTORS,
    Loop,
    Value,
    bytes_of,
    convert,
    multiplier,
    pointer,
    weigh_taps,
)
from numbadcn.cpu.samplers.runs import store

BLOCK_DEPTH = 576  # a tile this deep stays in L2 beside a panel of filters
PITCH = BLOCK_DEPTH + 16  # an odd number of cache lines, so that rows fall in different sets
PANEL_BYTES = VECTORS * VECTOR_BYTES

_multiply_panel, _multiply_vector = multiplier(VECTORS, PITCH), multiplier(1, PITCH)


class Block(NamedTuple):
    """Part of the columns' depth."""

    first_channel: int
    channels: int
    first_tap: int
    taps: int


class Panels(NamedTuple):
    """Part of a group's filters, in bytes of a row."""

    start: int
    stop: int


class Filters(NamedTuple):
    """Packed weights: for each group, panels (depth, filters) that are one or VECTORS vectors wide.

    A depthwise layer is packed as one group of one channel, and each filter meets its own channel.
    """

    start: int
    groups: int
    group_channels: int
    group_filters: int
    row_bytes: int  # of a group's filters, padded to whole vectors
    depth: int
    channel_rows: int  # from one channel to the next in a panel, which keeps the weights' own order
    tap_rows: int
    bias: int  # a row of shifts, then one of scales
    low: float
    high: float
    depthwise: bool

    @property
    def sums_pitch(self) -> int:
        return self.groups * self.row_bytes | 64


@Kernel
def _pack_panels(like: Value, filters: Value, weight: Value, _: Value, first: Value, stop: Value) -> None:
    size, panels = bytes_of(like), -(-filters.row_bytes // PANEL_BYTES)
    for index in range(first, stop):
        group, panel = divmod(index, panels)
        skipped = panel * PANEL_BYTES // size
        width_bytes = min(PANEL_BYTES, filters.row_bytes - skipped * size)
        count = min(PANEL_BYTES // size, filters.group_filters - skipped)
        target = filters.start + (group * filters.row_bytes + skipped * size) * filters.depth
        if count * size < width_bytes:
            fill(like, target, filters.depth * width_bytes // size, like - like)
        source = weight.start + (group * filters.group_filters + skipped) * weight.item
        read_matrix(
            like, target, width_bytes, source, (weight.channel, weight.item), (filters.depth, count), weight.kind
        )


def _pack(weight: np.ndarray, bias: np.ndarray | None, product: Product, like: np.floating) -> tuple[Filters, object]:
    """The packed weights, and what keeps their memory alive."""
    depthwise = product.groups == product.filters > 1 and weight.shape[1] == 1
    groups = 1 if depthwise else product.groups
    group_filters = product.filters // groups
    channels, taps = weight.shape[1], math.prod(weight.shape[2:])
    by_tap = taps == 1 or (channels > 1 and weight.strides[1] == weight.itemsize)
    flat = (np.moveaxis(weight, 1, -1) if by_tap else weight).reshape(product.filters, -1, 1, 1)
    row_bytes = round_up(group_filters * like.itemsize, VECTOR_BYTES)
    memory = aligned(groups * row_bytes * channels * taps)
    shift = np.zeros((2, groups, row_bytes // like.itemsize), like.dtype)
    shift[1] = 1
    if bias is not None:
        shift[: bias.ndim, :, :group_filters] = bias.reshape(-1, groups, group_filters)
    channel_rows, tap_rows = (1, channels) if by_tap else (taps, 1)
    sizes = groups, channels, group_filters, row_bytes, channels * taps, channel_rows, tap_rows
    filters = Filters(memory.ctypes.data, *sizes, shift.ctypes.data, *CLAMPS[product.activation], depthwise)
    panels = groups * ceil_div(row_bytes, PANEL_BYTES)
    _pack_panels.parallel_for((like, filters, Strided.of(flat)), panels, 8 * PANEL_BYTES * filters.depth)
    return filters, (memory, shift)


class Packed:
    """Packs one weight and bias, once for each type and phase."""

    def __init__(self) -> None:
        self._kept: dict[tuple[np.dtype, Ranges | None], tuple[Filters, object]] = {}

    def filters(
        self,
        weight: np.ndarray,
        bias: np.ndarray | None,
        product: Product,
        like: np.floating,
        phase: Ranges | None = None,
    ) -> Filters:
        """A `phase` is some taps of a transposed convolution, whose weight is (C, O / groups, ...)."""
        if (like.dtype, phase) not in self._kept:
            if phase:
                taps = weight[slices(*map(range, weight.shape[:2]), *phase)]
                grouped = taps.reshape(product.groups, -1, *taps.shape[1:]).swapaxes(1, 2)
                weight = grouped.reshape(product.filters, *grouped.shape[2:])
            self._kept.setdefault((like.dtype, phase), _pack(weight, bias, product, like))
        return self._kept[like.dtype, phase][0]


@helper
def clear_spare_rows(like: Value, columns: Value, pixels: Value) -> None:
    """`multiply` takes ROWS pixels at a time. Stray subnormal values past the last would slow it."""
    fill(like, columns + pixels * PITCH * bytes_of(like), -pixels % ROWS * PITCH, like - like)


@helper
def weigh_channels(
    like: Value, sums: Value, pitch: Value, samples: Value, pixels: Value, filters: Value, block: Value, fresh: Value
) -> None:
    """Add a block to depthwise sums. `samples` is their address, and the bytes from pixel to pixel and tap to tap.

    Blocks start on a vector. The last vector's spare lanes land in the padding of the sums.
    """
    (first_channel, channels, first_tap, taps), (start, pixel_bytes, tap_bytes) = block, samples
    for skipped in range(0, channels * bytes_of(like), VECTOR_BYTES):
        place = first_channel * bytes_of(like) + skipped
        panel = place & -PANEL_BYTES
        width_bytes = min(PANEL_BYTES, filters.row_bytes - panel)
        weights = filters.start + panel * filters.depth + first_tap * width_bytes + place - panel
        for pixel in range(pixels):
            total, at = sums + pixel * pitch + place, start + pixel * pixel_bytes + skipped
            if taps == 3:  # the usual row of a kernel, which a constant unrolls
                weigh_taps(like, total, fresh, at, weights, (3, tap_bytes, width_bytes))
            else:
                weigh_taps(like, total, fresh, at, weights, (taps, tap_bytes, width_bytes))


@helper
@never_inlined
def multiply(
    like: Value, sums: Value, pitch: Value, columns: Value, pixels: Value, filters: Value, block: Value, part: Value
) -> None:
    """Add a `Block` to each weight group that has channels in it: to the `Panels` that are a `part` of its sums."""
    if filters.depthwise:
        samples = columns, PITCH * bytes_of(like), block.channels * bytes_of(like)
        weigh_channels(like, sums, pitch, samples, pixels, filters, block, block.first_tap == 0)
        return
    first_channel, channels, first_tap, taps = block
    size, stop = bytes_of(like), first_channel + channels
    for group in range(first_channel // filters.group_channels, (stop - 1) // filters.group_channels + 1):
        start = group * filters.group_channels
        low, high = max(start, first_channel), min(start + filters.group_channels, stop)
        fresh = low == start and first_tap == 0
        first_row = (low - start) * filters.channel_rows + first_tap * filters.tap_rows
        for skipped in range(part.start, part.stop, PANEL_BYTES):
            width_bytes, place = (min(PANEL_BYTES, filters.row_bytes - skipped), group * filters.row_bytes + skipped)
            panel = filters.start + place * filters.depth + first_row * width_bytes
            # The weights to prefetch: the next panel's, or after the last, the first panel's next block.
            last = skipped + width_bytes == part.stop
            following = (
                filters.start + part.start * filters.depth + (first_row + taps * (high - low)) * PANEL_BYTES
                if last
                else panel + width_bytes * filters.depth
            )
            outer = Loop(high - low, size, filters.channel_rows * width_bytes)
            inner = Loop(taps, channels * size, filters.tap_rows * width_bytes)
            if filters.channel_rows < filters.tap_rows:
                outer, inner = inner, outer
            count, column_bytes, filter_bytes = inner
            if outer.column_bytes == count * column_bytes and outer.filter_bytes == count * filter_bytes:  # one loop
                outer, inner = Loop(1, 0, 0), Loop(outer.iterations * count, column_bytes, filter_bytes)
            for pixel in range(0, pixels, ROWS):
                rows = columns + (pixel * PITCH + low - first_channel) * size
                ahead = following + pixel // ROWS * taps * (high - low) * AHEAD_BYTES
                if width_bytes == PANEL_BYTES:
                    _multiply_panel(like, sums + pixel * pitch + place, pitch, fresh, rows, panel, ahead, outer, inner)
                else:
                    _multiply_vector(like, sums + pixel * pitch + place, pitch, fresh, rows, panel, ahead, outer, inner)


@helper
@never_inlined
def finish(
    like: Value, sums: Value, pitch: Value, pixels: Value, filters: Value, part: Value, runs: Value, output: Value
) -> None:
    """Scale, add the bias, apply the activation and store."""
    size, low, high = bytes_of(like), convert(like, filters.low), convert(like, filters.high)
    first, count = part.start // size, (part.stop - part.start) // size
    for group in range(filters.groups):
        place = group * filters.row_bytes + part.start
        bias = pointer(like, filters.bias + place)
        scale = pointer(like, filters.bias + filters.groups * filters.row_bytes + place)
        for pixel in range(pixels):
            row = pointer(like, sums + pixel * pitch + place)
            for index in range(count):
                value = row[index] * scale[index] + bias[index]
                value = low if value < low else value
                row[index] = high if value > high else value
        channels = group * filters.group_filters + first, 1, min(count, filters.group_filters - first)
        store(like, runs, output, channels, sums + place, pitch)
