"""Finishes sums that lie in memory: cuBLAS's, or the parts of a sum that fused blocks shared."""

import numba
from numba import cuda, int32, uint32

from numbadcn.core.specs import sum_type
from numbadcn.cuda.kernels.forward import finish
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS
from numbadcn.cuda.records.forward import FRAGMENT, Finish
from numbadcn.cuda.records.indexing import VECTOR_BYTES


def build(config: Finish, layout: str) -> Function:
    """Return the `finish_sums` kernel.

    The sums' `layout` is "strided"; float32 in whole fragments, as "rows" or as "fused"; or "rounded" rows. Of each
    four fragments, the fused kernel stores the first vectors and then the second. Rounded sums are in one part, and
    have the output's type.
    """
    strided, rounded, read = layout == "strided", layout == "rounded", adjacent.fragment_reader(config.dtype)
    skew_bytes, apart_bytes = (VECTOR_BYTES, 4 * VECTOR_BYTES) if layout == "fused" else (0, VECTOR_BYTES)
    kind = sum_type(config.dtype)
    real, load = getattr(numba, kind), elements.load(kind, kind)
    (locate, place, _, _), (bias_of, finish_fragment) = PLACEMENTS[config.placement], finish.build(config)

    @device
    def add_strided(values: Value, sums: Value, address: Value, count: Value) -> None:
        for part in range(sums.parts):
            for index in range(FRAGMENT):
                values[index] += load(address + part * sums.part + index * sums.filter) if index < count else real(0)

    @device
    def add_vectors(values: Value, sums: Value, address: Value, fragment: Value) -> None:
        address -= (fragment & 3) * skew_bytes
        words = cuda.local.array(FRAGMENT, uint32)
        for part in range(sums.parts):
            at = address + part * sums.part
            put(words, 0, ptx.load_vector(at) + ptx.load_vector(at + apart_bytes))
            for index in range(FRAGMENT):
                values[index] += ptx.bits_float(words[index])

    def finish_sums(
        sums: Value, pixels: Value, output: Value, columns: Value, group_fragments: Value, fragments: Value
    ) -> None:
        """Finish `sums` into `output`. A thread takes one fragment of one pixel, and adds its parts in a fixed order.

        A block is `blockDim.x` fragments by `blockDim.y` pixels; `columns` of them span a pixel's fragments.
        """
        row, column = divide(cuda.blockIdx.x, columns)
        number = int32(row * cuda.blockDim.y + cuda.threadIdx.y)
        fragment = int32(column * cuda.blockDim.x + cuda.threadIdx.x)
        if number >= pixels.total or fragment >= fragments:
            return
        group, own = divide(fragment, group_fragments)
        first = int32(own * FRAGMENT)
        values, bias = cuda.local.array(FRAGMENT, real), cuda.local.array((2, FRAGMENT), real)
        address = sums.start + number * sums.pixel + fragment * FRAGMENT * sums.filter
        for index in range(FRAGMENT):
            bias[0, index], bias[1, index] = bias_of(output, group, first + index)
            values[index] = 0
        if strided:
            add_strided(values, sums, address, output.group_filters - first)
        elif rounded:
            read(values, address)
        else:
            add_vectors(values, sums, address, fragment)
        finish_fragment(output, place(output.array, locate(pixels, number)), group, first, values, bias)

    return finish_sums
