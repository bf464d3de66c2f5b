"""Convolves a deformable layer whose weight groups have few channels, on the ordinary cores and with no columns."""

from numba import cuda, float32, int32

from numbadcn.cuda.kernels.forward import finish
from numbadcn.cuda.kernels.instructions.adjacent import fragment_reader
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, unrolled
from numbadcn.cuda.kernels.samplers import planar
from numbadcn.cuda.kernels.samplers.indexing import divide, pixel_address
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS
from numbadcn.cuda.kernels.samplers.planar import origin_of
from numbadcn.cuda.records.forward import FRAGMENT, Deforming, Finish


def build(dtype: str, config: Deforming, finishing: Finish, unit: int, fragments: int) -> Function:
    """Return the narrow kernel. A `unit` of channels shares each sample, and a thread sums `fragments` of filters."""
    request, sample = planar.build(dtype, config, device(lambda values, channel, value: put(values, channel, (value,))))
    (locate, place, _, _), (bias_of, finish_fragment) = PLACEMENTS[finishing.placement], finish.build(finishing)
    read_weights, fragment_bytes = fragment_reader("float32"), 4 * FRAGMENT

    @device
    def add_fragment(number: Value, sums: Value, values: Value, weights_at: Value) -> None:
        factors = cuda.local.array(FRAGMENT, float32)
        read_weights(factors, weights_at + number * fragment_bytes)
        for index in range(FRAGMENT):
            sums[number % fragments, index] += values[number // fragments] * factors[index]

    @device
    def store_fragment(number: Value, sums: Value, output: Value, at: Value, group: Value) -> None:
        first, bias = int32(FRAGMENT * number), cuda.local.array((2, FRAGMENT), float32)
        for index in range(FRAGMENT):
            bias[0, index], bias[1, index] = bias_of(output, group, first + index)
        finish_fragment(output, at, group, first, sums[number], bias)

    add_sample, store = unrolled(unit * fragments, add_fragment), unrolled(fragments, store_fragment)

    def convolve_narrow(
        source: Value, depth: Value, weights: Value, pixels: Value, output: Value, divisors: Value
    ) -> None:
        """Convolve into `output`. Adjacent threads take adjacent pixels, and a block takes one weight group.

        `weights` has a row for each group, with each unit's taps, each tap's channels and each channel's filters.
        `divisors` are the weight groups, and the channels of an offset group.
        """
        block, group = divide(cuda.blockIdx.x, divisors[0])
        number = int32(block * cuda.blockDim.x + cuda.threadIdx.x)
        if number >= pixels.total:
            return
        pixel, image, weights_at = locate(pixels, number), source.image, weights.start + group * weights.pixel_bytes
        offset_at, mask_at = pixel_address(source.offset.array, pixel), pixel_address(source.mask.array, pixel)
        sums, values = cuda.local.array((fragments, FRAGMENT), float32), cuda.local.array(unit, float32)
        for fragment in range(fragments):
            for index in range(FRAGMENT):
                sums[fragment, index] = 0

        for own_unit in range(depth.group_pieces):
            channel, tap = int32((group * depth.group_pieces + own_unit) * unit), int32(0)
            offset_group = divide(channel, divisors[1])[0]
            channels_at = image.start + pixel.item * image.item + channel * image.channel
            following = request(source, pixel, offset_at, mask_at, offset_group, tap)
            while tap < depth.taps.value:
                requested, origin, tap = following, origin_of(source, depth, pixel, tap), int32(tap + 1)
                following = request(
                    source, pixel, offset_at, mask_at, offset_group, min(tap, int32(depth.taps.value - 1))
                )
                sample(source, channels_at, unit, origin, requested, values)
                add_sample(0, sums, values, weights_at)
                weights_at += unit * fragments * fragment_bytes
        store(0, sums, output, place(output.array, pixel), group)

    return convolve_narrow
