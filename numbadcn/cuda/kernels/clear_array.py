"""Fills a flat array with zeros."""

from numba import cuda, float32

from numbadcn.cuda.kernels.floats import narrow
from numbadcn.cuda.kernels.lowering import Value


@cuda.jit
def clear_array(target: Value) -> None:
    for index in range(cuda.grid(1), len(target), cuda.gridsize(1)):
        target[index] = narrow(float32(0), target)
