"""Finishes sums that lie in memory: cuBLAS's, or the parts of a sum that fused blocks shared."""

import numba
from numba import cuda, int32, uint32

from numbadcn._problem import sum_type
from numbadcn.cuda.kernels.forward import finish
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS
from numbadcn.cuda.records.forward import OCTET, Finish
from numbadcn.cuda.records.indexing import CHUNK_BYTES


def build(config: Finish, layout: str) -> Function:
    """The sums' `layout` is "strided", or float32 in whole octets, as "rows" or as "fused".

    Of each four octets, the fused kernel stores the first chunks and then the second.
    """
    strided = layout == "strided"
    skew_bytes, apart_bytes = (CHUNK_BYTES, 4 * CHUNK_BYTES) if layout == "fused" else (0, CHUNK_BYTES)
    kind = sum_type(config.dtype)
    real, load = getattr(numba, kind), elements.load(kind, kind)
    (locate, place, _, _), (bias_of, finish_octet) = PLACEMENTS[config.placement], finish.build(config)

    @device
    def add_strided(values: Value, sums: Value, address: Value, count: Value) -> None:
        for part in range(sums.parts):
            for index in range(OCTET):
                values[index] += load(address + part * sums.part + index * sums.filter) if index < count else real(0)

    @device
    def add_chunks(values: Value, sums: Value, address: Value, octet: Value) -> None:
        address -= (octet & 3) * skew_bytes
        words = cuda.local.array(OCTET, uint32)
        for part in range(sums.parts):
            at = address + part * sums.part
            put(words, 0, ptx.load_chunk(at) + ptx.load_chunk(at + apart_bytes))
            for index in range(OCTET):
                values[index] += ptx.bits_float(words[index])

    def finish_sums(
        sums: Value, pixels: Value, output: Value, columns: Value, group_octets: Value, octets: Value
    ) -> None:
        """A thread takes one octet of one pixel, and adds its parts in a fixed order.

        A block is `blockDim.x` octets by `blockDim.y` pixels; `columns` of them span a pixel's octets.
        """
        row, column = divide(cuda.blockIdx.x, columns)
        number = int32(row * cuda.blockDim.y + cuda.threadIdx.y)
        octet = int32(column * cuda.blockDim.x + cuda.threadIdx.x)
        if number >= pixels.total or octet >= octets:
            return
        group, own = divide(octet, group_octets)
        first = int32(own * OCTET)
        values, bias = cuda.local.array(OCTET, real), cuda.local.array((2, OCTET), real)
        address = sums.start + number * sums.pixel + octet * OCTET * sums.filter
        for index in range(OCTET):
            bias[0, index], bias[1, index] = bias_of(output, group, first + index)
            values[index] = 0
        if strided:
            add_strided(values, sums, address, output.group_filters - first)
        else:
            add_chunks(values, sums, address, octet)
        finish_octet(output, place(output.array, locate(pixels, number)), group, first, values, bias)

    return finish_sums
