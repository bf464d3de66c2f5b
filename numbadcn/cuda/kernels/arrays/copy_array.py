"""Copies between arrays of any strides and float types."""

from numba import cuda

from numbadcn.core.specs import sum_type
from numbadcn.cuda.kernels.instructions import elements
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.kernels.samplers.indexing import walker


def build(source_dtype: str, target_dtype: str, rank: int, wide: bool) -> Function:
    load, store = elements.load(source_dtype, sum_type(target_dtype)), elements.store(target_dtype)
    walk = walker(rank, wide)

    def copy_array(source: Value, target: Value, axes: Value, total: Value) -> None:
        for element in range(cuda.grid(1), total, cuda.gridsize(1)):
            source_bytes, target_bytes = walk(axes, element)
            store(target + target_bytes, load(source + source_bytes))

    return copy_array
