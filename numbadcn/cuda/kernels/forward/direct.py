"""Convolves without tensor cores, for groups too small to fill them, such as depthwise layers."""

import numba
from numba import cuda, int32

from numbadcn.core.specs import sum_type
from numbadcn.cuda.kernels.forward import finish
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.instructions.adjacent import fragment_reader
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS
from numbadcn.cuda.kernels.samplers.protocol import sampler_module
from numbadcn.cuda.records.forward import FRAGMENT, Finish
from numbadcn.cuda.records.indexing import Triple


def build(sampler_name: str, dtype: str, finishing: Finish, dense: bool, long: bool) -> Function:
    """Return the direct kernel. `dense` is for a depthwise layer whose fragments of channels are adjacent and aligned.

    A `long` sum takes each row of the kernel apart, so that its error grows less.
    """
    sampler, kind = sampler_module(sampler_name), sum_type(dtype)
    anchor, reach, between_channels = sampler.anchor, sampler.reach, sampler.between_channels
    real, load = getattr(numba, kind), elements.load(dtype, kind)
    read_pixel, read_weights = fragment_reader(dtype), fragment_reader(kind)
    (locate, place, _, own_filter), (bias_of, finish_fragment) = (
        PLACEMENTS[finishing.placement],
        finish.build(finishing),
    )

    @device
    def add_tap(sums: Value, source: Value, anchored: Value, tap: Value, channels: Value, weights: Value) -> None:
        """Add one tap to `sums`. Padding reads zeros, as loads overlap only if no branch is between them."""
        inside, address = reach(source, anchored, tap)
        step = between_channels(source, anchored) if inside else int32(0)
        address = address if inside else ptx.zeros()
        values = cuda.local.array(FRAGMENT, real)
        if dense:
            read_pixel(values, ptx.mad_wide(channels[0], step, address))
        for index in range(FRAGMENT):
            value = values[index] if dense else load(ptx.mad_wide(channels[index], step, address))
            sums[index] += value * weights[index]

    @device
    def move(target: Value, source: Value) -> None:
        for index in range(FRAGMENT):
            for own in range(4):
                target[own, index], source[own, index] = target[own, index] + source[own, index], 0

    @device
    def store(sums: Value, output: Value, pixels: Value, number: Value, first: Value, bias: Value) -> None:
        if number < pixels.total:
            finish_fragment(output, place(output.array, locate(pixels, number)), 0, first, sums, bias)

    def convolve_directly(source: Value, filters: Value, pixels: Value, output: Value, columns: Value) -> None:
        """Convolve into `output`. A thread takes a fragment of filters at four pixels, which are `blockDim.y` apart.

        A block is `blockDim.x` fragments wide, and `columns` of them span a pixel's filters.
        """
        row, column = divide(cuda.blockIdx.x, columns)
        first, apart = int32(FRAGMENT * (column * cuda.blockDim.x + cuda.threadIdx.x)), cuda.blockDim.y
        number = int32(4 * row * apart + cuda.threadIdx.y)
        channel = own_filter(output.array, first)  # merged phases each have all the filters
        if channel >= output.group_filters or number >= pixels.total:
            return
        near = anchor(source, locate(pixels, number)), anchor(source, locate(pixels, number + apart))
        far = anchor(source, locate(pixels, number + 2 * apart)), anchor(source, locate(pixels, number + 3 * apart))
        sums, channels = cuda.local.array((4, FRAGMENT), real), cuda.local.array(FRAGMENT, int32)
        earlier = cuda.local.array((4, FRAGMENT), real)
        for index in range(FRAGMENT):
            for own in range(4):
                sums[own, index] = earlier[own, index] = 0
            group = divide(min(int32(channel + index), int32(output.group_filters - 1)), filters.group_filters)[0]
            channels[index] = group * filters.group_channels

        weights, weights_at = cuda.local.array(FRAGMENT, real), filters.start + first * filters.item_bytes
        for _ in range(filters.group_channels):
            tap = Triple(int32(0), int32(0), int32(0))
            while tap.z < filters.kernel.z:
                read_weights(weights, weights_at)
                add_tap(sums[0], source, near[0], tap, channels, weights)
                add_tap(sums[1], source, near[1], tap, channels, weights)
                add_tap(sums[2], source, far[0], tap, channels, weights)
                add_tap(sums[3], source, far[1], tap, channels, weights)
                tap, weights_at = _next_tap(tap, filters.kernel), weights_at + filters.row_bytes
                if long and not tap.x:
                    move(earlier, sums)
            for index in range(FRAGMENT):
                channels[index] += 1

        if long:
            move(sums, earlier)
        bias = cuda.local.array((2, FRAGMENT), real)
        for index in range(FRAGMENT):
            bias[0, index], bias[1, index] = bias_of(output, 0, first + index)
        store(sums[0], output, pixels, number, first, bias)
        store(sums[1], output, pixels, number + apart, first, bias)
        store(sums[2], output, pixels, number + 2 * apart, first, bias)
        store(sums[3], output, pixels, number + 3 * apart, first, bias)

    return convolve_directly


@device
def _next_tap(tap: Value, kernel: Value) -> Value:
    ends_row = int32(tap.x + 1) == kernel.x
    ends_plane = ends_row & (int32(tap.y + 1) == kernel.y)
    y = int32(0) if ends_plane else int32(tap.y + ends_row)
    return Triple(int32(tap.z + ends_plane), y, int32(0) if ends_row else int32(tap.x + 1))
