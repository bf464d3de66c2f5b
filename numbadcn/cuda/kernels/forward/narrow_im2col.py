"""`deform_im2col` for offset groups of a few channels, where placing the samples is nearly all the work."""

import math

from numba import cuda, float32, int32

from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers.deformed import straddle
from numbadcn.cuda.kernels.samplers.indexing import divide, pixel_address
from numbadcn.cuda.kernels.samplers.placement import locate_strided


def build(dtype: str, offset_dtype: str, mask_dtype: str | None, group_channels: int) -> Function:
    load, store, masked = elements.load(dtype), elements.store(dtype), mask_dtype is not None
    load_offset, widen_offset = elements.load_bits(offset_dtype), elements.widen(offset_dtype)
    load_mask, widen_mask = elements.load_bits(mask_dtype or dtype), elements.widen(mask_dtype or dtype)

    @device
    def request(source: Value, offset_at: Value, mask_at: Value) -> Value:
        dy = load_offset(offset_at)
        return dy, load_offset(offset_at + source.offset.channel), load_mask(mask_at) if masked else dy

    @device
    def fill(source: Value, shape: Value, group_at: Value, tap: Value, requested: Value, target: Value) -> None:
        """Store one sample of each of a group's channels. A missing corner repeats one that exists."""
        dy, dx, steps = widen_offset(requested[0]), widen_offset(requested[1]), source.step_bytes
        down, across = straddle(tap[0], dy, source.size.y), straddle(tap[1], dx, source.size.x)
        scale = widen_mask(requested[2]) if masked else float32(1)
        corner, step = ptx.mad_wide(down[1] * steps.y + across[1] * steps.x, 1, group_at), shape.channel_bytes
        right, below = int32(across[2] * steps.x), int32(down[2] * steps.y)
        if not down[0] & across[0]:
            corner, step, right, below = ptx.zeros(), int32(0), int32(0), int32(0)
            if (down[0] | math.isnan(dy)) & (across[0] | math.isnan(dx)):
                scale = float32(math.nan)
        for channel in range(group_channels):
            upper = across[3] * load(corner) + across[4] * load(corner + right)
            lower = across[3] * load(corner + below) + across[4] * load(corner + below + right)
            store(target + channel * shape.entries_bytes, (down[3] * upper + down[4] * lower) * scale)
            corner += step

    def narrow_im2col(source: Value, depth: Value, pixels: Value, columns: Value, shape: Value) -> None:
        """A thread takes one pixel, and a `share` of its samples, which are each offset group's taps.

        `columns` has a channel for each tap of each of the image's.
        """
        if cuda.grid(1) >= pixels.total:
            return
        pixel, sample = locate_strided(pixels, cuda.grid(1)), int32(cuda.blockIdx.y * shape.share)
        left, (group, tap) = min(shape.share, int32(depth.slots - sample)), divide(sample, depth.taps)
        top = int32(pixel[2] * source.stride.y - source.padding.y)
        side = int32(pixel[3] * source.stride.x - source.padding.x)
        group_bytes = group_channels * shape.channel_bytes
        group_at = source.image + pixel[0] * source.item_bytes + group * group_bytes
        target = pixel_address(columns, pixel) + group * group_channels * shape.entries_bytes + tap * columns.channel
        offset_at = pixel_address(source.offset, pixel) + 2 * sample * source.offset.channel
        mask_at = pixel_address(source.mask, pixel) + sample * source.mask.channel

        following = request(source, offset_at, mask_at)
        while left:
            requested, left, (i, j) = following, int32(left - 1), divide(tap, depth.kernel_width)
            offset_at, mask_at = offset_at + 2 * source.offset.channel, mask_at + source.mask.channel
            if left:
                following = request(source, offset_at, mask_at)
            plain = int32(top + i * source.dilation.y), int32(side + j * source.dilation.x)
            fill(source, shape, group_at, plain, requested, target)
            tap, target = int32(tap + 1), target + columns.channel
            if tap == depth.taps.value:
                tap, group_at = int32(0), group_at + group_bytes
                target += (group_channels - 1) * shape.entries_bytes

    return narrow_im2col
