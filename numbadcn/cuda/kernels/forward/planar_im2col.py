"""Samples an image of any strides, into columns that have a plane for each channel and tap."""

import math

import numba
from numba import cuda, int32, int64

from numbadcn.core.specs import sum_type
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.samplers import rule
from numbadcn.cuda.kernels.samplers.indexing import channel_of, divide, pixel_address
from numbadcn.cuda.kernels.samplers.placement import locate_strided
from numbadcn.cuda.records.forward import Deforming


def build(dtype: str, config: Deforming, known_channels: int) -> Function:
    """Return the `planar_im2col` kernel.

    An offset group has `known_channels`, if that is not 0: with so few, placing the samples is most of the work.
    """
    kind, masked = sum_type(dtype), config.mask_dtype is not None
    real, load, store = getattr(numba, kind), elements.load(dtype, kind), elements.store(dtype)
    load_offset, widen_offset = elements.split_load(config.offset_dtype, kind)
    load_mask, widen_mask = elements.split_load(config.mask_dtype or dtype, kind)
    reach, activate = rule.reacher(config.rule, config.moved, 2, kind), elements.mask_activation(config.sigmoid, kind)
    (_, down, across), splits = config.rule.widths(config.moved), config.splits

    @device
    def request(source: Value, offset_at: Value, mask_at: Value, group: Value, tap: Value) -> Value:
        """Start loading dy, dx and the mask."""
        offset, mask = source.offset, source.mask
        offset_at += channel_of(offset, group, tap) * offset.array.channel
        dy, dx = load_move(offset_at), load_move(offset_at + offset.axis * offset.array.channel)
        return dy, dx, load_mask(mask_at + channel_of(mask, group, tap) * mask.array.channel) if masked else dy[1]

    load_move = elements.load_point if splits else device(lambda address: (0, load_offset(address)))

    @device
    def fill(
        source: Value, channels_at: Value, count: Value, y: Value, x: Value, requested: Value, target: Value
    ) -> None:
        """Store one sample of each of `count` channels, for the tap at (y, x)."""
        ((whole_y, dy), (whole_x, dx), mask), image = requested, source.image
        found = reach((0, int32(y + whole_y), int32(x + whole_x)), (widen_offset(dy), widen_offset(dx)), source.size)
        rows, columns = cuda.local.array(down, int64), cuda.local.array(across, int64)
        row_weights, column_weights = cuda.local.array(down, real), cuda.local.array(across, real)
        put(rows, 0, found.indices[1])
        put(columns, 0, found.indices[2])
        put(row_weights, 0, found.weights[1])
        put(column_weights, 0, found.weights[2])
        scale = real(math.nan) if found.is_nan else activate(widen_mask(mask)) if masked else real(1)
        plane, step = (channels_at, image.channel) if found.inside else (ptx.zeros(), 0)
        for _ in range(count):
            total = real(0)
            for i in range(down):
                row = real(0)
                for j in range(across):
                    row += column_weights[j] * load(plane + (rows[i] * image.y + columns[j] * image.x))
                total += row_weights[i] * row
            store(target, total * scale)
            plane, target = plane + step, target + source.column_channel_bytes

    def planar_im2col(source: Value, depth: Value, pixels: Value, columns: Value) -> None:
        """Fill `columns`.

        A thread takes one pixel, a run of each offset group's channels, and a share of the groups' taps. Adjacent
        threads take adjacent pixels. The channel axis of `columns` steps from one tap to the next.
        """
        block, run = divide(cuda.blockIdx.x, source.runs)
        number = int32(block * cuda.blockDim.x + cuda.threadIdx.x)
        if number >= pixels.total:
            return
        pixel, sample = locate_strided(pixels, number), int32(cuda.blockIdx.y * source.share)
        left, (group, tap) = min(source.share, int32(depth.slots - sample)), divide(sample, depth.taps)
        top = int32(pixel.y * source.stride.y - source.padding.y)
        side = int32(pixel.x * source.stride.x - source.padding.x)
        skipped = int32(run * source.run_channels)
        count = known_channels or min(source.run_channels, int32(source.group_channels - skipped))
        channel, group_bytes = group * source.group_channels + skipped, source.group_channels * source.image.channel
        channels_at = source.image.start + pixel.item * source.image.item + channel * source.image.channel
        target = pixel_address(columns, pixel) + channel * source.column_channel_bytes + tap * columns.channel
        offset_at, mask_at = pixel_address(source.offset.array, pixel), pixel_address(source.mask.array, pixel)

        following = request(source, offset_at, mask_at, group, tap)
        while left:
            requested, left, (i, j) = following, int32(left - 1), divide(tap, depth.kernel_width)
            is_last = int32(tap + 1) == depth.taps.value
            group, tap = int32(group + is_last), int32(0) if is_last else int32(tap + 1)
            if left:
                following = request(source, offset_at, mask_at, group, tap)
            fill(
                source, channels_at, count, top + i * source.dilation.y, side + j * source.dilation.x, requested, target
            )
            target += columns.channel
            if is_last:
                channels_at += group_bytes
                target += (source.group_channels - 1) * source.column_channel_bytes

    return planar_im2col
