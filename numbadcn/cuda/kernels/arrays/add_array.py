"""Adds one dense array to another of the same type and layout, 16 bytes at a time."""

from numba import cuda

from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.records.indexing import VECTOR_BYTES


def build(dtype: str) -> Function:
    add, fetch = elements.add(dtype), adjacent.reader("float32", 4)[0]

    def add_array(source: Value, target: Value, nbytes: Value) -> None:
        for at in range(cuda.grid(1) * VECTOR_BYTES, nbytes, cuda.gridsize(1) * VECTOR_BYTES):
            a, b = fetch(source + at, True), fetch(target + at, True)
            ptx.store_vector(target + at, (add(a[0], b[0]), add(a[1], b[1]), add(a[2], b[2]), add(a[3], b[3])))

    return add_array
