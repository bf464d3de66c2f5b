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

_TOGETHER = 4  # parts whose loads overlap. Many parts mean few threads, which would otherwise wait for each
_TERMS = _TOGETHER * FRAGMENT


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
    def load_part(terms: Value, first: Value, sums: Value, address: Value, count: Value) -> None:
        """Load a fragment of one part into `terms`, from the index `first` on. It has `count` filters, or all."""
        if strided:
            for index in range(FRAGMENT):
                terms[first + index] = load(address + index * sums.filter) if index < count else real(0)
        else:
            words = cuda.local.array(FRAGMENT, uint32)
            put(words, 0, ptx.load_vector(address) + ptx.load_vector(address + apart_bytes))
            for index in range(FRAGMENT):
                terms[first + index] = ptx.bits_float(words[index])

    @device
    def add_parts(values: Value, sums: Value, address: Value, count: Value) -> None:
        terms, left = cuda.local.array(_TERMS, real), int32(sums.parts)
        while left >= _TOGETHER:
            for part in range(_TOGETHER):
                load_part(terms, part * FRAGMENT, sums, address + part * sums.part, count)
            for index in range(_TERMS):
                values[index % FRAGMENT] += terms[index]
            address, left = address + _TOGETHER * sums.part, int32(left - _TOGETHER)
        while left:
            load_part(terms, 0, sums, address, count)
            for index in range(FRAGMENT):
                values[index] += terms[index]
            address, left = address + sums.part, int32(left - 1)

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
        if rounded:
            read(values, address)
        else:
            add_parts(values, sums, address - (fragment & 3) * skew_bytes, output.group_filters - first)
        finish_fragment(output, place(output.array, locate(pixels, number)), group, first, values, bias)

    return finish_sums
