"""Replaces a four-axis array with its sigmoid."""

import math

from numba import cuda

from numbadcn.cuda.kernels.floats import narrow, unity, widen
from numbadcn.cuda.kernels.lowering import Value


@cuda.jit
def sigmoid_array(array: Value) -> None:
    one = unity(array)
    for element in range(cuda.grid(1), array.size, cuda.gridsize(1)):
        rest, x = divmod(element, array.shape[3])
        rest, y = divmod(rest, array.shape[2])
        item, channel = divmod(rest, array.shape[1])
        array[item, channel, y, x] = narrow(one / (one + math.exp(-widen(array[item, channel, y, x]))), array)
