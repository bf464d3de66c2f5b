"""Adds one dense array to another of the same type and layout."""

import numba
from numba import cuda

from numbadcn.core.specs import ITEM_BYTES, sum_type
from numbadcn.cuda.kernels.instructions import adjacent
from numbadcn.cuda.kernels.lowering import Function, Value


def build(dtype: str, width: int) -> Function:
    """Return the `add_array` kernel, in which a thread takes `width` adjacent values at a time."""
    (fetch, unpack), write = adjacent.reader(dtype, width), adjacent.writer(dtype, width)
    real, run_bytes = getattr(numba, sum_type(dtype)), width * ITEM_BYTES[dtype]

    def add_array(source: Value, target: Value, nbytes: Value) -> None:
        terms, sums = cuda.local.array(width, real), cuda.local.array(width, real)
        for at in range(cuda.grid(1) * run_bytes, nbytes, cuda.gridsize(1) * run_bytes):
            unpack(terms, fetch(source + at, True))
            unpack(sums, fetch(target + at, True))
            for index in range(width):
                sums[index] += terms[index]
            write(target + at, sums)

    return add_array
