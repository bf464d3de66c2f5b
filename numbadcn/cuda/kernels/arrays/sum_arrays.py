"""Adds the parts of the weight's gradient in a fixed order, and stores it in its own type and layout."""

import numba
from numba import cuda, int32

from numbadcn.cuda.kernels.instructions import adjacent, elements
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.kernels.samplers.indexing import walker

_TOGETHER = 8  # parts whose loads overlap
_RUN = 64  # parts that have a sum of their own, so that thousands keep their accuracy


def build(dtype: str, target_dtype: str, terms: int, width: int, rank: int, wide: bool) -> Function:
    """Return the `sum_arrays` kernel. An element of a part is `width` sums side by side, each of so many `terms`."""
    real, walk, count = getattr(numba, dtype), walker(rank, wide), width * terms
    (fetch, unpack), store = adjacent.reader(dtype, count), elements.store(target_dtype)

    def sum_arrays(source: Value, target: Value, axes: Value, total: Value, parts: Value, apart: Value) -> None:
        """Sum the `parts`. `apart` has the bytes between them, and those between an element's sums in the target."""
        values, runs, sums = cuda.local.array(count, real), cuda.local.array(width, real), cuda.local.array(width, real)
        for element in range(cuda.grid(1), total, cuda.gridsize(1)):
            (source_bytes, target_bytes), part = walk(axes, element), int32(0)
            for index in range(width):
                runs[index] = sums[index] = 0
            while part < parts:
                for _ in range(_TOGETHER):
                    unpack(values, fetch(source + source_bytes, part < parts))
                    for index in range(count):
                        runs[index // terms] += values[index]
                    source_bytes, part = source_bytes + apart[0], int32(part + 1)
                if part % _RUN == 0:
                    for index in range(width):
                        sums[index], runs[index] = sums[index] + runs[index], real(0)
            for index in range(width):
                store(target + target_bytes + index * apart[1], sums[index] + runs[index])

    return sum_arrays
