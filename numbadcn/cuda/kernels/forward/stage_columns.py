"""Writes the column matrix with a fused kernel's sampler, 16 bytes at a time."""

from numba import cuda, int32

from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.kernels.samplers.indexing import divide, pixel_address
from numbadcn.cuda.kernels.samplers.placement import locate_strided
from numbadcn.cuda.kernels.samplers.protocol import sampler_code
from numbadcn.cuda.records.forward import STAGED_SLOT_BYTES, Sampler
from numbadcn.cuda.records.indexing import VECTOR_BYTES


def build(dtype: str, sampler: Sampler) -> Function:
    _, anchor, request, resolve, fetch, blend = sampler_code(dtype, sampler)

    def stage_columns(source: Value, depth: Value, pixels: Value, columns: Value, iterations: Value) -> None:
        """Fill `columns`: a row for each pixel, in which slots are ordered by tap and then by piece.

        A block takes one piece of the channels and `iterations` runs of samples, which share lines in L1.
        Eight threads share a sample, two vectors each.
        """
        piece, near = cuda.blockIdx.y, cuda.threadIdx.x * VECTOR_BYTES
        far = near + STAGED_SLOT_BYTES // 2
        for iteration in range(iterations):
            number, tap = divide(
                int32((cuda.blockIdx.x * iterations + iteration) * cuda.blockDim.y + cuda.threadIdx.y), depth.taps
            )
            if number >= pixels.total:
                return
            pixel, slot = locate_strided(pixels, number), int32(tap * depth.group_pieces + piece)
            anchored = anchor(source, pixel)
            sample = resolve(source, depth, anchored, 0, slot, request(source, depth, anchored, 0, slot))
            first, second = fetch(source, sample, near), fetch(source, sample, far)
            target = pixel_address(columns, pixel) + slot * STAGED_SLOT_BYTES
            ptx.store_vector(target + near, blend(first))
            ptx.store_vector(target + far, blend(second))

    return stage_columns
