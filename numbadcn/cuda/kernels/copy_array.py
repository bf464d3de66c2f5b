"""A copy between six-axis arrays of any strides and float types."""

from numba import cuda

from numbadcn.cuda.kernels.floats import narrow, widen
from numbadcn.cuda.kernels.lowering import Value


@cuda.jit
def copy_array(source: Value, target: Value) -> None:
    for element in range(cuda.grid(1), source.size, cuda.gridsize(1)):
        rest, f = divmod(element, source.shape[5])
        rest, e = divmod(rest, source.shape[4])
        rest, d = divmod(rest, source.shape[3])
        rest, c = divmod(rest, source.shape[2])
        a, b = divmod(rest, source.shape[1])
        target[a, b, c, d, e, f] = narrow(widen(source[a, b, c, d, e, f]), target)
