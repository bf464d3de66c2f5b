"""Puts back the partial sums that `totals` has moved out of the input's gradient."""

from numba import cuda

from numbadcn.cuda.kernels.backward.totals import add_floats
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.records.backward import CARRY_BYTES, COUNT_BYTES


def build(dtype: str) -> Function:
    add, load = add_floats(dtype, 1), elements.load(dtype, dtype)

    def add_carries(carries: Value) -> None:
        """Each row of blocks takes one of the lists."""
        count = min(ptx.load_word(carries.counts + cuda.blockIdx.y * COUNT_BYTES), carries.capacity)
        for number in range(cuda.grid(1), count, cuda.gridsize(1)):
            at = carries.start + (cuda.blockIdx.y * carries.capacity + number) * CARRY_BYTES
            add(ptx.load_long(at), load(at + 8))

    return add_carries
