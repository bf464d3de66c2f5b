"""Adds the parts of the weight's gradient in a fixed order, and stores it in its own type and layout."""

import numba
from numba import cuda

from numbadcn._problem import ITEM_BYTES
from numbadcn.cuda.kernels.instructions import elements
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.kernels.samplers.indexing import walker

_RUN = 64  # parts that have a sum of their own, so that thousands keep their accuracy


def build(dtype: str, target_dtype: str, adjacent: int, rank: int, wide: bool) -> Function:
    """Each part has `adjacent` terms of a sum."""
    real, size, walk = getattr(numba, dtype), ITEM_BYTES[dtype], walker(rank, wide)
    load, store = elements.load(dtype, dtype), elements.store(target_dtype)

    def sum_arrays(source: Value, target: Value, axes: Value, total: Value, parts: Value, part_bytes: Value) -> None:
        for element in range(cuda.grid(1), total, cuda.gridsize(1)):
            (source_bytes, target_bytes), value = walk(axes, element), real(0)
            for first in range(0, parts, _RUN):
                run = real(0)
                for part in range(first, min(first + _RUN, parts)):
                    for term in range(adjacent):
                        run += load(source + source_bytes + part * part_bytes + term * size)
                value += run
            store(target + target_bytes, value)

    return sum_arrays
