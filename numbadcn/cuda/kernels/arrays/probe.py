"""Stores one number, which is enough to show whether the compiler and the linker work."""

from numba import float32

from numbadcn.cuda.kernels.instructions import elements
from numbadcn.cuda.kernels.lowering import Value

_store = elements.store("float32")


def probe(address: Value) -> None:
    _store(address, float32(1))
