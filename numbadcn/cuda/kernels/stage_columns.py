"""Writes the column matrix with a fused kernel's sampler, 16 bytes at a time."""

from numba import cuda, int32

from numbadcn.cuda.kernels import gather, ptx
from numbadcn.cuda.kernels.indexing import divide, locate_pixel
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.records import CHUNK_BYTES, STAGED_SLOT_BYTES, Sampler


def build(dtype: str, sampler: Sampler) -> Function:
    _, request, resolve, fetch, blend = gather.sampler_functions(dtype, sampler)

    def stage_columns(
        source: Value, depth: Value, pixels: Value, columns: Value, height: Value, width: Value, turns: Value
    ) -> None:
        """Fill `columns`: a row for each pixel, in which slots are ordered by tap and then by piece.

        A block takes one piece of the channels and `turns` runs of samples, which share lines in L1.
        Eight threads share a sample, two chunks each.
        """
        piece, near = cuda.blockIdx.y, cuda.threadIdx.x * CHUNK_BYTES
        far = near + STAGED_SLOT_BYTES // 2
        for turn in range(turns):
            number, tap = divide(
                int32((cuda.blockIdx.x * turns + turn) * cuda.blockDim.y + cuda.threadIdx.y), depth.taps
            )
            if number >= pixels.total:
                return
            pixel, slot = locate_pixel(pixels, number), int32(tap * depth.group_pieces + piece)
            sample = resolve(source, depth, pixel, 0, slot, request(source, depth, pixel, 0, slot))
            first, second = fetch(source, sample, near), fetch(source, sample, far)
            row = int32((pixel[0] * height + pixel[1]) * width + pixel[2])
            target = columns + (row * depth.slots + slot) * STAGED_SLOT_BYTES
            ptx.store_chunk(target + near, blend(first))
            ptx.store_chunk(target + far, blend(second))

    return stage_columns
