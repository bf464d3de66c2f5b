"""Runs MNN's raster operation, a list of strided copies, in plain Numba."""

from numba import cuda

from numbadcn.cuda.kernels.floats import widen
from numbadcn.cuda.kernels.lowering import Function, Value, device


@device
def _copy(destination: Value, index: Value, value: Value) -> None:
    destination[index] = value


@device
def _add(destination: Value, index: Value, value: Value) -> None:
    cuda.atomic.add(destination, index, widen(value))


def build(accumulate: bool) -> Function:
    """Return the raster kernel. To `accumulate`, the destination must be float64."""
    move = _add if accumulate else _copy

    def raster(source: Value, destination: Value, regions: Value) -> None:
        """Copy or add each region of `source` to `destination`.

        A row of `regions` is a size, then an offset and three strides for the source, and for the destination. Along
        the grid's y axis blocks take regions, and along x, threads share a region's elements.
        """
        for number in range(cuda.blockIdx.y, len(regions), cuda.gridDim.y):
            size, start, to = regions[number, :3], regions[number, 3:7], regions[number, 7:]
            for element in range(cuda.grid(1), size[0] * size[1] * size[2], cuda.gridsize(1)):
                rest, c = divmod(element, size[2])
                a, b = divmod(rest, size[1])
                value = source[start[0] + a * start[1] + b * start[2] + c * start[3]]
                move(destination, to[0] + a * to[1] + b * to[2] + c * to[3], value)

    return raster
