"""Stores the input's summed gradient in its own type and layout."""

import numba
from numba import cuda, int32

from numbadcn.cuda.kernels.backward import totals
from numbadcn.cuda.kernels.forward import finish
from numbadcn.cuda.kernels.instructions import adjacent
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS
from numbadcn.cuda.records.backward import Accumulation
from numbadcn.cuda.records.forward import FRAGMENT, Finish


def build(config: Finish, accumulation: Accumulation) -> Function:
    real, (locate, place, _, _) = getattr(numba, accumulation.dtype), PLACEMENTS[config.placement]
    (_, finish_fragment), read = finish.build(config), totals.build(accumulation).read
    (fetch, unpack), vectorised = adjacent.reader("float32", 4), accumulation.whole and accumulation.width == 4

    def finish_totals(gradient: Value, pixels: Value, output: Value, columns: Value) -> None:
        """Fill `output`. A thread takes one fragment of one pixel, and `columns` of blocks span a pixel."""
        row, column = divide(cuda.blockIdx.x, columns)
        number = int32(row * cuda.blockDim.y + cuda.threadIdx.y)
        first = int32((column * cuda.blockDim.x + cuda.threadIdx.x) * FRAGMENT)
        if number >= pixels.total:
            return
        values, bias = cuda.local.array(FRAGMENT, real), cuda.local.array((2, FRAGMENT), real)
        for index in range(FRAGMENT):
            bias[0, index] = values[index] = 0
        for index in range(0, FRAGMENT, 4 if vectorised else 1):
            if first + index < output.group_filters:
                if vectorised:
                    address = gradient.start + number * gradient.pixel_bytes + 4 * (first + index)
                    unpack(values[index:], fetch(address, True))
                else:
                    values[index] = read(gradient, number, first + index)
        finish_fragment(output, place(output.array, locate(pixels, number)), 0, first, values, bias)

    return finish_totals
