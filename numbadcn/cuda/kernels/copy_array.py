"""A copy between four-axis arrays of any strides and float types."""

from numba import cuda

from numbadcn.cuda.kernels.floats import narrow, widen
from numbadcn.cuda.kernels.lowering import Value


@cuda.jit
def copy_array(source: Value, target: Value) -> None:
    rest, d = divmod(cuda.grid(1), source.shape[3])
    rest, c = divmod(rest, source.shape[2])
    a, b = divmod(rest, source.shape[1])
    if a < source.shape[0]:
        target[a, b, c, d] = narrow(widen(source[a, b, c, d]), target)
