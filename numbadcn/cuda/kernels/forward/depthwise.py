"""Deformable depthwise convolution: a fused kernel's sampler, run into the ordinary cores."""

from numba import cuda, float32, int32

from numbadcn._problem import ITEM_BYTES
from numbadcn.cuda.kernels.forward import finish
from numbadcn.cuda.kernels.instructions import adjacent
from numbadcn.cuda.kernels.instructions.octets import octet_reader
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS
from numbadcn.cuda.kernels.samplers.protocol import sampler_code
from numbadcn.cuda.records.forward import OCTET, Finish, Sampler
from numbadcn.cuda.records.indexing import CHUNK_BYTES


def build(dtype: str, sampler: Sampler, ending: Finish) -> Function:
    """A slot is an octet of channels."""
    _, anchor, request, resolve, fetch, blend = sampler_code(dtype, sampler)
    (locate, place, _, _), (bias_of, finish_octet) = PLACEMENTS[ending.placement], finish.build(ending)
    chunk_channels, read_weights = CHUNK_BYTES // ITEM_BYTES[dtype], octet_reader("float32")
    unpack = adjacent.reader(dtype, chunk_channels)[1]

    def convolve_depthwise(
        source: Value, depth: Value, weights: Value, pixels: Value, output: Value, columns: Value, unit_octets: Value
    ) -> None:
        """A thread takes one octet of one pixel. `columns` of blocks span a pixel's octets.

        To the sampler, each octet is a weight group. To the finish, each unit of channels is.
        """
        row, column = divide(cuda.blockIdx.x, columns)
        number = int32(row * cuda.blockDim.y + cuda.threadIdx.y)
        octet = int32(column * cuda.blockDim.x + cuda.threadIdx.x)
        if number >= pixels.total or 4 * OCTET * octet >= weights.pixel_bytes:
            return
        pixel = locate(pixels, number)
        anchored, weights_at = anchor(source, pixel), weights.start + 4 * OCTET * octet
        sums, values, factors = (
            cuda.local.array(OCTET, float32),
            cuda.local.array(OCTET, float32),
            cuda.local.array(OCTET, float32),
        )
        for index in range(OCTET):
            sums[index] = 0

        tap, requested = int32(0), request(source, depth, anchored, octet, 0)
        while tap < depth.slots:
            sample = resolve(source, depth, anchored, octet, tap, requested)
            requested = request(source, depth, anchored, octet, tap + 1)
            read_weights(factors, weights_at)
            unpack(values, blend(fetch(source, sample, 0)))
            if chunk_channels < OCTET:
                unpack(values[chunk_channels:], blend(fetch(source, sample, CHUNK_BYTES)))
            for index in range(OCTET):
                sums[index] += values[index] * factors[index]
            tap, weights_at = int32(tap + 1), weights_at + weights.pixel_bytes

        (unit, own), bias = divide(octet, unit_octets), cuda.local.array((2, OCTET), float32)
        for index in range(OCTET):
            bias[0, index], bias[1, index] = bias_of(output, unit, OCTET * own + index)
        finish_octet(output, place(output.array, pixel), unit, int32(OCTET * own), sums, bias)

    return convolve_depthwise
