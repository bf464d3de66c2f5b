"""Samples an image of any strides, into columns that have a plane for each channel and tap."""

from numba import cuda, int32

from numbadcn.cuda.kernels.instructions import elements
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers import planar
from numbadcn.cuda.kernels.samplers.indexing import divide, pixel_address
from numbadcn.cuda.kernels.samplers.placement import locate_strided
from numbadcn.cuda.kernels.samplers.planar import origin_of
from numbadcn.cuda.records.forward import Deforming


def build(dtype: str, config: Deforming, known_channels: int) -> Function:
    """Return the `planar_im2col` kernel.

    An offset group has `known_channels`, if that is not 0: with so few, placing the samples is most of the work.
    """
    store = elements.store(dtype)
    store_channel = device(lambda target, channel, value: store(target[0] + channel * target[1], value))
    request, fill = planar.build(dtype, config, store_channel)

    def planar_im2col(source: Value, shares: Value, depth: Value, pixels: Value, columns: Value) -> None:
        """Fill `columns`.

        A thread takes one pixel, a run of each offset group's channels, and a share of the groups' taps. Adjacent
        threads take adjacent pixels. The channel axis of `columns` steps from one tap to the next.
        """
        block, run = divide(cuda.blockIdx.x, shares.runs)
        number = int32(block * cuda.blockDim.x + cuda.threadIdx.x)
        if number >= pixels.total:
            return
        pixel, sample = locate_strided(pixels, number), int32(cuda.blockIdx.y * shares.share)
        left, (group, tap) = min(shares.share, int32(depth.slots - sample)), divide(sample, depth.taps)
        skipped = int32(run * shares.run_channels)
        count = known_channels or min(shares.run_channels, int32(shares.group_channels - skipped))
        channel, group_bytes = group * shares.group_channels + skipped, shares.group_channels * source.image.channel
        channels_at = source.image.start + pixel.item * source.image.item + channel * source.image.channel
        target = pixel_address(columns, pixel) + channel * shares.column_channel_bytes + tap * columns.channel
        offset_at, mask_at = pixel_address(source.offset.array, pixel), pixel_address(source.mask.array, pixel)

        following = request(source, pixel, offset_at, mask_at, group, tap)
        while left:
            requested, left, origin = following, int32(left - 1), origin_of(source, depth, pixel, tap)
            is_last = int32(tap + 1) == depth.taps.value
            group, tap = int32(group + is_last), int32(0) if is_last else int32(tap + 1)
            if left:
                following = request(source, pixel, offset_at, mask_at, group, tap)
            fill(source, channels_at, count, origin, requested, (target, shares.column_channel_bytes))
            target += columns.channel
            if is_last:
                channels_at += group_bytes
                target += (shares.group_channels - 1) * shares.column_channel_bytes

    return planar_im2col
