"""Adds one dense array to another of the same type and layout."""

from numba import cuda

from numbadcn._problem import ITEM_BYTES
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.records.indexing import VECTOR_BYTES


def build(dtype: str, packs: bool) -> Function:
    """A thread takes 16 bytes at a time if the card `packs` pairs of that type, and otherwise one value."""
    add, fetch = elements.add(dtype), adjacent.reader("float32", 4)[0]

    def add_array(source: Value, target: Value, nbytes: Value) -> None:
        for at in range(cuda.grid(1) * VECTOR_BYTES, nbytes, cuda.gridsize(1) * VECTOR_BYTES):
            a, b = fetch(source + at, True), fetch(target + at, True)
            ptx.store_vector(target + at, (add(a[0], b[0]), add(a[1], b[1]), add(a[2], b[2]), add(a[3], b[3])))

    load, store, size = elements.load(dtype), elements.store(dtype), ITEM_BYTES[dtype]

    def add_values(source: Value, target: Value, nbytes: Value) -> None:
        for at in range(cuda.grid(1) * size, nbytes, cuda.gridsize(1) * size):
            store(target + at, load(source + at) + load(target + at))

    return add_array if packs else add_values
