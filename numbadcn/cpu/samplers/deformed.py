"""The deformed sampler: fills a block of a tile's columns with interpolated samples.

For each tap of each offset group, `corners.locate` works in vectors over the pixels. The corners are then blended
in vectors over the channels.
"""

from typing import NamedTuple

from numbadcn.cpu.forward.product import BLOCK_DEPTH, PITCH
from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.memory import fill
from numbadcn.cpu.runtime.vectors import TILE, Value, blender, bytes_of, convert, pointer
from numbadcn.cpu.samplers import corners
from numbadcn.cpu.samplers.corners import ROW_BYTES, Locator

# After the table of `corners`: a row for each corner, and the zeros that an absent corner reads.
_ADDRESSES, _WEIGHTS, _ZEROS = (corners.TABLE_BYTES + row * ROW_BYTES for row in (0, 8, 16))

_blend64, _blend16, _blend8, _blend4, _blend1 = (blender(lanes, PITCH) for lanes in (64, 16, 8, 4, 1))


class Source(NamedTuple):
    locator: Locator
    channels: int
    group_channels: int

    @property
    def taps(self) -> int:
        return self.locator.taps

    @property
    def cost(self) -> int:
        return 20 if self.locator.axes < 3 else 40


@helper
def begin_tile(like: Value, table: Value, runs: Value, source: Value, first: Value, pixels: Value) -> None:
    corners.begin_tile(like, table, runs, source.locator, first, pixels)
    fill(like, table + _ZEROS, BLOCK_DEPTH, convert(like, 0))


@helper
def _blend_pixels(like: Value, columns: Value, table: Value, first: Value, channels: Value, pixels: Value) -> None:
    """Blend four corners, from the `first` on. Later ones are added to the columns."""
    size, done, adds = bytes_of(like), 0, first > 0
    at, weights = (
        pointer(table, table + _ADDRESSES + first * ROW_BYTES),
        pointer(like, table + _WEIGHTS + first * TILE * size),
    )
    while done < channels:
        left = channels - done
        lanes = 64 if left >= 64 else 16 if left >= 16 else 8 if left >= 8 else 4 if left >= 4 else 1
        if lanes == 64:
            _blend64(columns, at, done * size, weights, adds, pixels)
        elif lanes == 16:
            _blend16(columns, at, done * size, weights, adds, pixels)
        elif lanes == 8:
            _blend8(columns, at, done * size, weights, adds, pixels)
        elif lanes == 4:
            _blend4(columns, at, done * size, weights, adds, pixels)
        else:
            _blend1(columns, at, done * size, weights, adds, pixels)
        done += lanes


@helper
@never_inlined
def gather(like: Value, table: Value, runs: Value, source: Value, pixels: Value, columns: Value, block: Value) -> None:
    """Fill a block of the tile that `begin_tile` began."""
    (first_channel, channels, first_tap, taps), locator, size, done = block, source.locator, bytes_of(like), 0
    while done < channels:
        span, skipped = divmod(first_channel + done, locator.image.span_channels)
        group, own = divmod(first_channel + done, source.group_channels)
        count = min(channels - done, locator.image.span_channels - skipped, source.group_channels - own)
        start = span * locator.image.span + skipped * size
        for tap in range(taps):
            task, addresses, weights = group * locator.taps + first_tap + tap, table + _ADDRESSES, table + _WEIGHTS
            corners.locate(like, table, locator, task, start, table + _ZEROS, addresses, weights, pixels)
            for first in range(0, 1 << locator.axes, 4):
                _blend_pixels(like, columns + (tap * channels + done) * size, table, first, count, pixels)
        done += count
