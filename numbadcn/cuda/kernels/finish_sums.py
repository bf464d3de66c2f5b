"""Finishes sums that lie in memory: cuBLAS's, or the parts of a sum that fused blocks shared."""

import numba
from numba import cuda, int32

from numbadcn._problem import sum_type
from numbadcn.cuda.kernels import elements, finish, ptx
from numbadcn.cuda.kernels.indexing import divide, locate_pixel, pixel_address
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.records import CHUNK_BYTES, OCTET, Finish


def build(config: Finish, padded: bool) -> Function:
    """`padded` sums are float32 in whole, contiguous octets."""
    kind = sum_type(config.dtype)
    real, load, finish_octet = getattr(numba, kind), elements.load(kind, kind), finish.build(config)

    @device
    def add_part(values: Value, address: Value, stride: Value, left: Value) -> None:
        if padded:
            words = ptx.load_chunk(address) + ptx.load_chunk(address + CHUNK_BYTES)
            for index in range(OCTET):
                values[index] += ptx.bits_float(words[index])
        else:
            for index in range(OCTET):
                if index < left:
                    values[index] += load(address + index * stride)

    def finish_sums(sums: Value, pixels: Value, output: Value, columns: Value, group_octets: Value, octets: Value) -> None:
        """A thread takes one octet of one pixel, and adds its parts in a fixed order.

        A block is `blockDim.x` octets by `blockDim.y` pixels; `columns` of them span a pixel's octets.
        """
        row, column = divide(cuda.blockIdx.x, columns)
        number = int32(row * cuda.blockDim.y + cuda.threadIdx.y)
        octet = int32(column * cuda.blockDim.x + cuda.threadIdx.x)
        if number >= pixels.total or octet >= octets:
            return
        group, own = divide(octet, group_octets)
        values = cuda.local.array(OCTET, real)
        for index in range(OCTET):
            values[index] = 0
        address = sums.start + number * sums.pixel + octet * OCTET * sums.filter
        for part in range(sums.parts):
            add_part(values, address + part * sums.part, sums.filter, output.group_filters - own * OCTET)
        finish_octet(output, pixel_address(output.array, locate_pixel(pixels, number)), group, own * OCTET, values)

    return finish_sums
