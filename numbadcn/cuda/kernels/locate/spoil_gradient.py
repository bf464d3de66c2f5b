"""Fills the value's gradient with NaN if `index_levels` found that the levels do not fit the value."""

import math

from numba import cuda, float32

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value


def build(dtype: str) -> Function:
    store, size = elements.store(dtype), ITEM_BYTES[dtype]

    def spoil_gradient(table: Value, gradient: Value, total: Value) -> None:
        for index in range(cuda.grid(1), total if ptx.load_word(table + 12) else 0, cuda.gridsize(1)):
            store(gradient + index * size, float32(math.nan))

    return spoil_gradient
