"""The deformed sampler fills a block of a tile's columns with interpolated samples.

For each tap of each offset group, `corners.locate` works in vectors over the pixels. The corners are then blended
in vectors over the channels.
"""

from typing import NamedTuple

from numbadcn.cpu.forward.product import BLOCK_DEPTH, PITCH
from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.memory import fill
from numbadcn.cpu.runtime.vectors import TILE, Value, blender, bytes_of, call, convert, pointer
from numbadcn.cpu.samplers import corners
from numbadcn.cpu.samplers.corners import ROW_BYTES, Locator
from numbadcn.cpu.samplers.rule import cells_of, is_separable
from numbadcn.cpu.samplers.separable import MOST_STRIPS, blend_code
from numbadcn.sampling.taps import Taps
from numbadcn.sampling.traced import MOST_WIDTH

# After the table of `corners`: a row for each corner, or strip and column; and the zeros that an absent corner reads.
_ADDRESSES, _WEIGHTS, _ZEROS = (corners.TABLE_BYTES + at * (MOST_STRIPS + MOST_WIDTH) * ROW_BYTES for at in range(3))

_blend64, _blend16, _blend8, _blend4, _blend1 = (blender(lanes, PITCH) for lanes in (64, 16, 8, 4, 1))


class Source(NamedTuple):
    locator: Locator
    channels: int
    group_channels: int
    sums: bool  # all the taps of a block are added into the first one's columns
    blend: int  # the address of the code that blends a wide rule's cell, or 0

    @property
    def taps(self) -> int:
        return self.locator.taps

    @property
    def lists_addresses(self) -> bool:
        return False

    @property
    def cost(self) -> int:
        return 5 * self.locator.cells * self.locator.corners


def blend_of(taps: Taps, item_bytes: int) -> int:
    """Return the `blend` of a `Source`."""
    if not is_separable(taps, False):
        return 0
    depth, height, width = cells_of(taps, False).sides
    return blend_code(depth * height, width, item_bytes, PITCH)


@helper
def begin_tile(like: Value, table: Value, runs: Value, source: Value, first: Value, pixels: Value) -> None:
    corners.begin_tile(like, table, runs, source.locator, first, pixels)
    fill(like, table + _ZEROS, BLOCK_DEPTH, convert(like, 0))


@helper
def _blend_pixels(
    like: Value, columns: Value, table: Value, first: Value, adds: Value, channels: Value, pixels: Value
) -> None:
    """Blend four corners, from the `first` on, into the columns."""
    size, done = bytes_of(like), 0
    at = pointer(table, table + _ADDRESSES + first * ROW_BYTES)
    weights = pointer(like, table + _WEIGHTS + first * TILE * size)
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
        for tap in range(first_tap, first_tap + taps):
            target = columns + ((0 if source.sums else tap - first_tap) * channels + done) * size
            addresses, adds = table + _ADDRESSES, source.sums and tap > first_tap
            corners.read_task(like, table, locator, group, tap)
            for cell in range(locator.cells):
                corners.locate(
                    like, table, locator, tap, cell, start, table + _ZEROS, addresses, table + _WEIGHTS, pixels
                )
                if source.blend:
                    call(source.blend, (target, addresses, table + _WEIGHTS, cell + adds, count, pixels))
                for first in range(0, 0 if source.blend else locator.corners, 4):
                    _blend_pixels(like, target, table, first, adds or first > 0, count, pixels)
        done += count
