"""Deformable im2col for an image of any strides, into columns that have a plane for each channel and tap."""

import math

import numba
from numba import cuda, int32

from numbadcn._problem import sum_type
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers import rule
from numbadcn.cuda.kernels.samplers.indexing import divide, pixel_address
from numbadcn.cuda.kernels.samplers.placement import locate_strided
from numbadcn.cuda.records.forward import Deforming


def build(dtype: str, config: Deforming, known_channels: int) -> Function:
    """An offset group has `known_channels`, if that is not 0: with so few, placing the samples is most of the work."""
    kind, masked = sum_type(dtype), config.mask_dtype is not None
    real, load, store = getattr(numba, kind), elements.load(dtype, kind), elements.store(dtype)
    load_offset, widen_offset = elements.split_load(config.offset_dtype, kind)
    load_mask, widen_mask = elements.split_load(config.mask_dtype or dtype, kind)
    span, is_nan, activate = (
        rule.moved_span(config.rule, kind),
        rule.nan_test(2),
        elements.mask_activation(config.sigmoid, kind),
    )

    @device
    def request(source: Value, offset_at: Value, mask_at: Value) -> Value:
        """Start loading dy, dx and the mask."""
        dy = load_offset(offset_at)
        return dy, load_offset(offset_at + source.offset.channel), load_mask(mask_at) if masked else dy

    @device
    def fill(
        source: Value, channels_at: Value, count: Value, y: Value, x: Value, requested: Value, target: Value
    ) -> None:
        """Store one sample of each of `count` channels, for the tap at (y, x)."""
        (dy, dx, mask), image = requested, source.image
        down, across = span(y, widen_offset(dy), source.size.y), span(x, widen_offset(dx), source.size.x)
        scale = activate(widen_mask(mask)) if masked else real(1)
        corner, step = channels_at + down.first * image.y + across.first * image.x, image.channel
        right, below = across.apart * image.x, down.apart * image.y
        if not down.touches & across.touches:
            corner, step, right, below = ptx.zeros(), 0, 0, 0
            scale = real(math.nan) if is_nan(down, across) else scale
        for _ in range(count):
            upper = across.low_weight * load(corner) + across.high_weight * load(corner + right)
            lower = across.low_weight * load(corner + below) + across.high_weight * load(corner + below + right)
            store(target, (down.low_weight * upper + down.high_weight * lower) * scale)
            corner, target = corner + step, target + source.column_channel_bytes

    def planar_im2col(source: Value, depth: Value, pixels: Value, columns: Value) -> None:
        """A thread takes one pixel, a run of each offset group's channels, and a share of the groups' taps.

        Adjacent threads take adjacent pixels. The channel axis of `columns` steps from one tap to the next.
        """
        block, run = divide(cuda.blockIdx.x, source.runs)
        number = int32(block * cuda.blockDim.x + cuda.threadIdx.x)
        if number >= pixels.total:
            return
        pixel, sample = locate_strided(pixels, number), int32(cuda.blockIdx.y * source.share)
        left, (group, tap) = min(source.share, int32(depth.slots - sample)), divide(sample, depth.taps)
        top, side = (
            int32(pixel.y * source.stride.y - source.padding.y),
            int32(pixel.x * source.stride.x - source.padding.x),
        )
        skipped = int32(run * source.run_channels)
        count = known_channels or min(source.run_channels, int32(source.group_channels - skipped))
        channel, group_bytes = group * source.group_channels + skipped, source.group_channels * source.image.channel
        channels_at = source.image.start + pixel.item * source.image.item + channel * source.image.channel
        target = pixel_address(columns, pixel) + channel * source.column_channel_bytes + tap * columns.channel
        offset_at = pixel_address(source.offset, pixel) + 2 * sample * source.offset.channel
        mask_at = pixel_address(source.mask, pixel) + sample * source.mask.channel

        following = request(source, offset_at, mask_at)
        while left:
            requested, left, (i, j) = following, int32(left - 1), divide(tap, depth.kernel_width)
            offset_at, mask_at = offset_at + 2 * source.offset.channel, mask_at + source.mask.channel
            if left:
                following = request(source, offset_at, mask_at)
            fill(
                source, channels_at, count, top + i * source.dilation.y, side + j * source.dilation.x, requested, target
            )
            tap, target = int32(tap + 1), target + columns.channel
            if tap == depth.taps.value:
                tap, channels_at = int32(0), channels_at + group_bytes
                target += (source.group_channels - 1) * source.column_channel_bytes

    return planar_im2col
