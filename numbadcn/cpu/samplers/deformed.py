"""Joins the general sampler to the tiles, for deformed volumes and ragged batches, and for DCNv3 and DCNv4."""

from typing import NamedTuple

from numba import int32

from numbadcn.cpu.forward.product import BLOCK_DEPTH
from numbadcn.cpu.runtime.memory import fill
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, convert, helper, pointer
from numbadcn.cpu.samplers import corners
from numbadcn.cpu.samplers.batch import Rows
from numbadcn.cpu.samplers.corners import ROW_BYTES, Samples
from numbadcn.cpu.samplers.deform_sampler import blend_pixels

_NUMBERS, _WEIGHTS, _ADDRESSES, _ZEROS = (corners.TABLE_BYTES + row * ROW_BYTES for row in (0, 4, 12, 16))


class Source(NamedTuple):
    samples: Samples
    image: Rows
    channels: int
    group_channels: int
    kernel: tuple[int]  # the taps

    @property
    def cost(self) -> int:
        return 20 if self.samples.axes < 3 else 40


@helper
def begin_tile(like: Value, table: Value, runs: Value, source: Value, first: Value, pixels: Value) -> None:
    corners.begin_tile(like, table, source.samples, first, pixels)
    fill(like, table + _ZEROS, BLOCK_DEPTH, convert(like, 0))


@helper
def _blend_quad(
    like: Value, table: Value, rows: Value, first: Value, target: Value, count: Value, pixels: Value
) -> None:
    """Blend `count` channels of four corners, from the `first` on."""
    addresses, numbers = pointer(table, table + _ADDRESSES), pointer(int32(0), table + _NUMBERS + 4 * first * TILE)
    for row in range(0, 4 * TILE, TILE):
        for at in range(row, row + pixels):
            addresses[at] = rows[0] + numbers[at] * rows[1] if numbers[at] >= 0 else table + _ZEROS
    blend_pixels(
        like,
        target,
        addresses,
        pointer(like, table + _WEIGHTS + first * TILE * bytes_of(like)),
        count,
        pixels,
        first > 0,
    )


@helper
def gather(like: Value, table: Value, runs: Value, source: Value, pixels: Value, columns: Value, block: Value) -> None:
    (first_channel, channels, first_tap, taps), samples, size, done = block, source.samples, bytes_of(like), 0
    while done < channels:
        group, skipped = divmod(first_channel + done, source.group_channels)
        count = min(channels - done, source.group_channels - skipped)
        rows = source.image.start + (first_channel + done) * size, source.image.pixel_bytes
        for tap in range(taps):
            task = group * samples.taps + first_tap + tap
            corners.resolve(like, table, samples, task, table + _NUMBERS, table + _WEIGHTS, pixels, False)
            for first in range(0, 1 << samples.axes, 4):
                _blend_quad(like, table, rows, first, columns + (tap * channels + done) * size, count, pixels)
        done += count
