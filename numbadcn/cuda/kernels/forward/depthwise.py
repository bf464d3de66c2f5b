"""Convolves a deformable depthwise layer: it runs the fused kernel's sampler into the ordinary cores."""

from numba import cuda, float32, int32

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.kernels.forward import finish
from numbadcn.cuda.kernels.instructions import adjacent
from numbadcn.cuda.kernels.instructions.adjacent import fragment_reader
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS
from numbadcn.cuda.kernels.samplers.protocol import sampler_code
from numbadcn.cuda.records.forward import FRAGMENT, Finish, Sampler
from numbadcn.cuda.records.indexing import VECTOR_BYTES


def build(dtype: str, sampler: Sampler, finishing: Finish) -> Function:
    """Return the depthwise kernel, for a `sampler` whose slot is a fragment of channels."""
    _, anchor, request, resolve, fetch, blend = sampler_code(dtype, sampler)
    (locate, place, _, _), (bias_of, finish_fragment) = PLACEMENTS[finishing.placement], finish.build(finishing)
    vector_channels, read_weights = VECTOR_BYTES // ITEM_BYTES[dtype], fragment_reader("float32")
    unpack = adjacent.reader(dtype, vector_channels)[1]

    def convolve_depthwise(
        source: Value, depth: Value, weights: Value, pixels: Value, output: Value, columns: Value, unit_fragments: Value
    ) -> None:
        """Convolve each channel with its own filter.

        A thread takes one fragment of one pixel. `columns` of blocks span a pixel's fragments. To the sampler, each
        fragment is a weight group. To the finish, each unit of channels is.
        """
        row, column = divide(cuda.blockIdx.x, columns)
        number = int32(row * cuda.blockDim.y + cuda.threadIdx.y)
        fragment = int32(column * cuda.blockDim.x + cuda.threadIdx.x)
        if number >= pixels.total or 4 * FRAGMENT * fragment >= weights.pixel_bytes:
            return
        pixel = locate(pixels, number)
        anchored, weights_at = anchor(source, pixel), weights.start + 4 * FRAGMENT * fragment
        sums = cuda.local.array(FRAGMENT, float32)
        values = cuda.local.array(FRAGMENT, float32)
        factors = cuda.local.array(FRAGMENT, float32)
        for index in range(FRAGMENT):
            sums[index] = 0

        tap, requested = int32(0), request(source, depth, anchored, fragment, 0)
        while tap < depth.slots:
            sample = resolve(source, depth, anchored, fragment, tap, requested)
            requested = request(source, depth, anchored, fragment, tap + 1)
            read_weights(factors, weights_at)
            unpack(values, blend(fetch(source, sample, 0)))
            if vector_channels < FRAGMENT:
                unpack(values[vector_channels:], blend(fetch(source, sample, VECTOR_BYTES)))
            for index in range(FRAGMENT):
                sums[index] += values[index] * factors[index]
            tap, weights_at = int32(tap + 1), weights_at + weights.pixel_bytes

        (unit, own), bias = divide(fragment, unit_fragments), cuda.local.array((2, FRAGMENT), float32)
        for index in range(FRAGMENT):
            bias[0, index], bias[1, index] = bias_of(output, unit, FRAGMENT * own + index)
        finish_fragment(output, place(output.array, pixel), unit, int32(FRAGMENT * own), sums, bias)

    return convolve_depthwise
