"""Adds the parts of the weight's gradient in a fixed order, and stores it in its own type and layout."""

import numba
from numba import cuda, int32

from numbadcn.cuda.kernels.instructions import adjacent, elements
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.kernels.samplers.indexing import walker

_TOGETHER = 4  # parts whose loads overlap
_RUN = 64  # parts that have a sum of their own, so that thousands keep their accuracy


def build(dtype: str, target_dtype: str, adjacent_terms: int, rank: int, wide: bool) -> Function:
    """Return the `sum_arrays` kernel, for parts that each have `adjacent_terms` terms of a sum side by side."""
    real, walk = getattr(numba, dtype), walker(rank, wide)
    (fetch, unpack), store = adjacent.reader(dtype, adjacent_terms), elements.store(target_dtype)

    def sum_arrays(source: Value, target: Value, axes: Value, total: Value, parts: Value, part_bytes: Value) -> None:
        terms = cuda.local.array(adjacent_terms, real)
        for element in range(cuda.grid(1), total, cuda.gridsize(1)):
            (source_bytes, target_bytes), value, run, part = walk(axes, element), real(0), real(0), int32(0)
            while part < parts:
                for _ in range(_TOGETHER):
                    unpack(terms, fetch(source + source_bytes, part < parts))
                    for term in range(adjacent_terms):
                        run += terms[term]
                    source_bytes, part = source_bytes + part_bytes, int32(part + 1)
                if part % _RUN == 0:
                    value, run = value + run, real(0)
            store(target + target_bytes, value + run)

    return sum_arrays
