"""Mends a product with bundled weight groups, whose zeros spread a value that is not finite to the other groups.

Such a value spoils its whole row of the product. So a thread looks at one sum of its row, and the warp works out each
spoiled row again without the zeros.
"""

import math

import numba
from numba import cuda, int32

from numbadcn.core.specs import sum_type
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device


@device
def _address(matrices: Value, bundle: Value, row: Value, column: Value) -> Value:
    return matrices.start + bundle * matrices.stack_bytes + row * matrices.row_bytes + column * matrices.column_bytes


def build(dtype: str, sums_dtype: str) -> Function:
    kind = sum_type(dtype)
    real, load, load_sum = getattr(numba, kind), elements.load(dtype, kind), elements.load(sums_dtype, kind)
    store = elements.store(sums_dtype)

    @device
    def multiply(left: Value, right: Value, depth: Value, group: Value, place: Value) -> Value:
        (bundle, row, column), total = place, real(0)
        for first in range(group * depth.run, depth.total, depth.period):
            for at in range(first, first + depth.run):
                total += load(_address(left, bundle, row, at)) * load(_address(right, bundle, at, column))
        return total

    def separate_groups(left: Value, right: Value, sums: Value, rows: Value, depth: Value, columns: Value) -> None:
        row, lane, bundle = cuda.grid(2)[0], int32(cuda.threadIdx.x & 31), cuda.blockIdx.y
        is_spoiled = row < rows and not abs(load_sum(_address(sums, bundle, row, 0))) < real(math.inf)
        alike = ptx.match_any(int32(is_spoiled))
        spoiled = alike if is_spoiled else alike ^ 0xFFFFFFFF
        for owner in range(32 if spoiled else 0):
            for column in range(lane, columns.total if spoiled >> owner & 1 else 0, 32):
                group = ptx.quotient(column - ptx.quotient(column, columns.period) * columns.period, columns.run)
                place = bundle, row - lane + owner, column
                store(_address(sums, *place), multiply(left, right, depth, group, place))

    return separate_groups
