"""Sums a matrix's rows in a fixed order, for the bias's gradient."""

import numba
from numba import cuda, uint32

from numbadcn.core.specs import ITEM_BYTES, sum_type
from numbadcn.cuda.kernels.instructions import adjacent, elements
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.records.backward import SUM_LANES, SUM_ROWS

_TOGETHER = 4  # rows whose loads overlap


def build(dtype: str, target_dtype: str, width: int) -> Function:
    """Return the `sum_rows` kernel, in which a thread takes `width` adjacent columns."""
    kind, size, target_size = sum_type(dtype), ITEM_BYTES[dtype], ITEM_BYTES[target_dtype]
    real, (fetch, unpack), store = getattr(numba, kind), adjacent.reader(dtype, width), elements.store(target_dtype)
    load_target, tile = elements.load(target_dtype, kind), SUM_LANES * width

    def sum_rows(source: Value, rows: Value, columns: Value, target: Value, adds: Value) -> None:
        """Sum `source`. Each row of blocks takes a share of its rows, and stores or `adds` one row of `target`."""
        sums, totals = cuda.shared.array((SUM_ROWS, tile), real), cuda.local.array(width, real)
        values, x, y = cuda.local.array(width, real), uint32(cuda.threadIdx.x), uint32(cuda.threadIdx.y)
        column, step = cuda.blockIdx.x * tile + x * width, cuda.gridDim.y * SUM_ROWS
        for index in range(width):
            totals[index] = 0
        for first in range(
            cuda.blockIdx.y * SUM_ROWS + cuda.threadIdx.y, rows if column < columns else 0, _TOGETHER * step
        ):
            for iteration in range(_TOGETHER):
                row = first + iteration * step
                unpack(values, fetch(source.start + row * source.pixel_bytes + column * size, row < rows))
                for index in range(width):
                    totals[index] += values[index]
        for index in range(width):
            sums[y, uint32(x * width + index)] = totals[index]
        cuda.syncthreads()  # every thread's sums are there
        own = uint32(y * SUM_LANES + x)
        if own < tile and cuda.blockIdx.x * tile + own < columns:
            address = target + (cuda.blockIdx.y * columns + cuda.blockIdx.x * tile + own) * target_size
            total = real(load_target(address)) if adds else real(0)
            for row in range(SUM_ROWS):
                total += sums[row, own]
            store(address, total)

    return sum_rows
