"""Sums a matrix's rows in a fixed order, for the bias's gradient."""

import numba
from numba import cuda, uint32

from numbadcn._problem import ITEM_BYTES, sum_type
from numbadcn.cuda.kernels.instructions import elements
from numbadcn.cuda.kernels.lowering import Function, Value

COLUMNS, ROWS = 32, 16  # of a block


def build(dtype: str, target_dtype: str) -> Function:
    kind, size, target_size = sum_type(dtype), ITEM_BYTES[dtype], ITEM_BYTES[target_dtype]
    real, load, store = getattr(numba, kind), elements.load(dtype, kind), elements.store(target_dtype)
    load_target = elements.load(target_dtype, kind)

    def sum_rows(source: Value, rows: Value, columns: Value, target: Value, adds: Value) -> None:
        """Each row of blocks takes a share of the rows, and stores or `adds` one row of the dense `target`."""
        sums = cuda.shared.array((ROWS, COLUMNS), real)
        x, y, total = uint32(cuda.threadIdx.x), uint32(cuda.threadIdx.y), real(0)
        column, step = cuda.blockIdx.x * COLUMNS + cuda.threadIdx.x, cuda.gridDim.y * ROWS
        for first in range(cuda.blockIdx.y * ROWS + cuda.threadIdx.y, rows if column < columns else 0, 8 * step):
            for iteration in range(8):  # loads that overlap
                row = first + iteration * step
                value = load(source.start + min(row, rows - 1) * source.pixel_bytes + column * size)
                total += value if row < rows else real(0)
        sums[y, x] = total
        cuda.syncthreads()  # every thread's sum is there
        if y == 0 and column < columns:
            address = target + (cuda.blockIdx.y * columns + column) * target_size
            total = real(load_target(address)) if adds else real(0)
            for row in range(ROWS):
                total += sums[row, x]
            store(address, total)

    return sum_rows
