"""The deformed sampler: fills a block of a tile with bilinear samples.

For one tap of one offset group, `_resolve` works out every pixel's four corners and weights in a loop
that vectorises over pixels. `blend_pixels` then blends them in vectors over channels.
"""

from typing import NamedTuple

import numpy as np
from numba import int32, int64

from numbadcn._geometry import SIDE_LIMIT
from numbadcn.cpu.forward.product import BLOCK_DEPTH, PITCH
from numbadcn.cpu.runtime.memory import Strided, fill, read_run
from numbadcn.cpu.runtime.vectors import (
    TILE,
    Value,
    blender,
    bytes_of,
    convert,
    helper,
    pointer,
    prefetch,
    vectorise_freely,
)
from numbadcn.cpu.samplers.layout import Image
from numbadcn.cpu.samplers.runs import COUNT, ITEM, X, Y, count_runs, run_at

# A thread's table: rows of TILE entries of up to 8 bytes. Corners outside the image read the zeros.
_ROW_BYTES = 8 * TILE
_ITEM, _Y, _X, _DY, _DX, _MASK, _ENDS, _OFFSETS, _MASKS = (row * _ROW_BYTES for row in range(9))
_CORNERS, _WEIGHTS, _ZEROS = 9 * _ROW_BYTES, 13 * _ROW_BYTES, 17 * _ROW_BYTES

_blend64, _blend16, _blend8, _blend4, _blend1 = map(blender, (64, 16, 8, 4, 1))


class Source(NamedTuple):
    image: Image
    offset: Strided
    mask: Strided
    logits: bool  # the mask needs a sigmoid
    channels: int
    group_channels: int
    size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def cost(self) -> int:
        return 20


@helper
def begin_tile(like: Value, table: Value, runs: Value, source: Value, first: Value, pixels: Value) -> None:
    """Note where each pixel's window lies, and list the stretches of pixels whose offsets are evenly spaced."""
    offset, mask = source.offset, source.mask
    ends, offsets, masks = pointer(runs, table + _ENDS), pointer(runs, table + _OFFSETS), pointer(runs, table + _MASKS)
    done = began = 0
    last = -1
    for number in range(count_runs(runs)):
        run = run_at(runs, number)
        item, y, x = run[ITEM], run[Y], run[X]
        offset_at = offset.start + item * offset.item + y * offset.y + x * offset.x
        mask_at = mask.start + item * mask.item + y * mask.y + x * mask.x
        passed = done - began
        if last < 0 or offset_at != offsets[last] + passed * offset.x or mask_at != masks[last] + passed * mask.x:
            last, began = last + 1, done
            offsets[last], masks[last] = offset_at, mask_at
        for step in range(run[COUNT]):
            pointer(runs, table + _ITEM)[done + step] = source.image.start + item * source.image.item
            pointer(int32(0), table + _Y)[done + step] = y * source.stride[0] - source.padding[0]
            pointer(int32(0), table + _X)[done + step] = (x + step) * source.stride[1] - source.padding[1]
        ends[last] = done = done + run[COUNT]
    fill(like, table + _MASK, pixels, convert(like, 1))
    fill(like, table + _ZEROS, BLOCK_DEPTH, convert(like, 0))


@helper
def _read_moves(like: Value, table: Value, source: Value, channel: Value, pixels: Value) -> None:
    offset, mask = source.offset, source.mask
    done = run = 0
    while done < pixels:
        count, target = pointer(pixels, table + _ENDS)[run] - done, table + done * bytes_of(like)
        dy_at = pointer(pixels, table + _OFFSETS)[run] + 2 * channel * offset.channel
        read_run(like, target + _DY, dy_at, offset.x, count, offset.kind)
        read_run(like, target + _DX, dy_at + offset.channel, offset.x, count, offset.kind)
        mask_at = pointer(pixels, table + _MASKS)[run] + channel * mask.channel
        for pixel in range(0, count, 16):  # the next tap's: there are too many streams for the hardware
            prefetch(dy_at + 2 * offset.channel + pixel * offset.x)
            prefetch(dy_at + 3 * offset.channel + pixel * offset.x)
            prefetch(mask_at + mask.channel + pixel * mask.x)
        if mask.kind:
            read_run(like, target + _MASK, mask_at, mask.x, count, mask.kind)
        done, run = done + count, run + 1
    if source.logits:
        masks, one = pointer(like, table + _MASK), convert(like, 1)
        for pixel in range(pixels):
            masks[pixel] = one / (one + np.exp(-masks[pixel]))


@helper
def _straddle(tap: Value, move: Value, size: Value) -> Value:
    """Along one axis: the pixel before `tap + move`, the fraction, and whether each neighbour is read."""
    far, zero = convert(move, SIDE_LIMIT), convert(move, 0)
    move = move if abs(move) < far else far  # NaN too
    whole = np.floor(move)
    fraction = move - whole  # from the move alone, so it keeps its bits at any coordinate
    low = int32(tap + int32(whole))
    has_low = (low >= 0) & (low < int32(size))
    has_high = ((low >= 0) | ((low == -1) & (fraction > zero))) & (low < int32(size - 1))
    return low, fraction, has_low, has_high


@helper
def _resolve(
    like: Value,
    table: Value,
    corners: Value,
    weights: Value,
    source: Value,
    tap: Value,
    skip_bytes: Value,
    pixels: Value,
) -> None:
    vectorise_freely()
    tap_y, tap_x = divmod(tap, source.kernel[1])
    down, across, zeros, one = source.image.y, source.image.x, table + _ZEROS, convert(like, 1)
    for pixel in range(pixels):
        dy, dx = pointer(like, table + _DY)[pixel], pointer(like, table + _DX)[pixel]
        plain_y = pointer(int32(0), table + _Y)[pixel] + tap_y * source.dilation[0]
        plain_x = pointer(int32(0), table + _X)[pixel] + tap_x * source.dilation[1]
        y, fy, has_top, has_bottom = _straddle(plain_y, dy, source.size[0])
        x, fx, has_left, has_right = _straddle(plain_x, dx, source.size[1])
        scale = pointer(like, table + _MASK)[pixel]
        undefined = ((dy != dy) & (has_left | has_right | (dx != dx))) | ((dx != dx) & (has_top | has_bottom))
        scale = convert(like, np.nan) if undefined else scale
        upper, lower = (one - fy) * scale, fy * scale
        weights[pixel], weights[TILE + pixel] = upper * (one - fx), upper * fx
        weights[2 * TILE + pixel], weights[3 * TILE + pixel] = lower * (one - fx), lower * fx
        corner = pointer(table, table + _ITEM)[pixel] + skip_bytes + int64(y) * down + int64(x) * across
        corners[pixel] = corner if has_top & has_left else zeros
        corners[TILE + pixel] = corner + across if has_top & has_right else zeros
        corners[2 * TILE + pixel] = corner + down if has_bottom & has_left else zeros
        corners[3 * TILE + pixel] = corner + down + across if has_bottom & has_right else zeros


@helper
def blend_pixels(
    like: Value, columns: Value, corners: Value, weights: Value, channels: Value, pixels: Value, adds: Value
) -> None:
    size, done = bytes_of(like), 0
    while done < channels:
        left = channels - done
        lanes = 64 if left >= 64 else 16 if left >= 16 else 8 if left >= 8 else 4 if left >= 4 else 1
        for pixel in range(pixels):
            places = (corners[pixel], corners[TILE + pixel], corners[2 * TILE + pixel], corners[3 * TILE + pixel])
            factors = (weights[pixel], weights[TILE + pixel], weights[2 * TILE + pixel], weights[3 * TILE + pixel])
            target = columns + pixel * PITCH * size
            if lanes == 64:
                _blend64(target, places, done * size, factors, adds)
            elif lanes == 16:
                _blend16(target, places, done * size, factors, adds)
            elif lanes == 8:
                _blend8(target, places, done * size, factors, adds)
            elif lanes == 4:
                _blend4(target, places, done * size, factors, adds)
            else:
                _blend1(target, places, done * size, factors, adds)
        done += lanes


@helper
def gather(like: Value, table: Value, runs: Value, source: Value, pixels: Value, columns: Value, block: Value) -> None:
    """Fill a block of the tile that `begin_tile` began."""
    first_channel, channels, first_tap, taps = block
    image, size, done = source.image, bytes_of(like), 0
    corners, weights = pointer(table, table + _CORNERS), pointer(like, table + _WEIGHTS)
    while done < channels:
        span, skipped = divmod(first_channel + done, image.span_channels)
        count = min(channels - done, image.span_channels - skipped)
        group_taps = (first_channel + done) // source.group_channels * source.kernel[0] * source.kernel[1]
        for tap in range(first_tap, first_tap + taps):
            _read_moves(like, table, source, group_taps + tap, pixels)
            _resolve(like, table, corners, weights, source, tap, span * image.span + skipped * size, pixels)
            blend_pixels(
                like, columns + ((tap - first_tap) * channels + done) * size, corners, weights, count, pixels, False
            )
        done += count
