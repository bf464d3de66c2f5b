"""Copies a kernel's function with Python stand-ins for `cuda`, `math`, the casts and the instructions."""

import math
import sys
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numba
import numpy as np
from greenlet import getcurrent
from numba import cuda

from numbadcn.sampling.graph import MATH


class _Words(np.ndarray):
    """Stands for a local array of integers, whose elements are Python's so that arithmetic on them widens."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return found if isinstance(found, np.ndarray) else int(found)


def _local_array(shape: Any, kind: Any) -> np.ndarray:
    if kind in (np.float32, np.float64):
        return np.full(shape, np.nan, kind)
    return np.full(shape, 2**32 - 1, np.int64).view(_Words)


def _shared_array(shape: Any, kind: Any, alignment: int = 0) -> np.ndarray:
    """Return the block's static shared array for the line of the kernel that calls this."""
    arrays, place = _thread().block.arrays, sys._getframe(1).f_lasti
    if place not in arrays:
        arrays[place] = _local_array(shape, kind)
    return arrays[place]


def _atomic_add(array: np.ndarray, index: Any, term: Any) -> Any:
    before = array[index]
    array[index] = before + term
    return before


class _Cuda:
    threadIdx = property(lambda self: _thread().index)
    blockIdx = property(lambda self: _thread().block.index)
    blockDim = property(lambda self: _thread().block.size)
    gridDim = property(lambda self: _thread().block.grid)
    local = SimpleNamespace(array=_local_array)
    atomic = SimpleNamespace(add=_atomic_add)
    shared = SimpleNamespace(array=_shared_array)
    popc = staticmethod(int.bit_count)

    def syncwarp(self) -> None:
        _thread().meet_warp(None, len)

    def syncthreads(self) -> None:
        _thread().meet_block()

    def grid(self, axes: int) -> Any:
        x, y = (getattr(self.blockIdx, a) * getattr(self.blockDim, a) + getattr(self.threadIdx, a) for a in "xy")
        return x if axes == 1 else (x, y)

    def gridsize(self, axes: int) -> Any:
        x, y = (getattr(self.gridDim, a) * getattr(self.blockDim, a) for a in "xy")
        return x if axes == 1 else (x, y)


def _thread() -> Any:
    return getcurrent()


def _wrapping(bits: int, signed: bool) -> Callable[[Any], int]:
    half = signed << bits - 1
    return lambda value: (int(value) + half) % (1 << bits) - half


_STAND_INS = {
    id(cuda): _Cuda(),
    id(math): SimpleNamespace(**vars(math) | {name: getattr(np, name) for name in MATH}),  # they keep a float's type
    id(numba.float32): np.float32,
    id(numba.float64): np.float64,
    id(numba.int32): _wrapping(32, True),
    id(numba.uint16): _wrapping(16, False),
    id(numba.uint32): _wrapping(32, False),
    id(numba.uint64): _wrapping(64, False),
    id(numba.int64): _wrapping(64, True),
}


class _Module:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, _stand_in(getattr(self._module, name)))
        return vars(self)[name]


def _stand_in(value: Any) -> Any:
    if isinstance(value, ModuleType) and value.__name__.startswith("numbadcn."):
        return _Module(value)
    if hasattr(value, "twin"):
        twin = value.twin
        return lambda *arguments: twin(getcurrent(), *arguments)
    return rebind(value) if hasattr(value, "py_func") else _STAND_INS.get(id(value), value)


def rebind(kernel: Any) -> Callable[..., Any]:
    """Return a copy of a kernel or device function, with everything that it names replaced by its stand-in."""
    function = getattr(kernel, "py_func", kernel)
    scope = function.__globals__
    names = {name: _stand_in(scope[name]) for name in function.__code__.co_names if name in scope}
    cells = tuple(CellType(_stand_in(cell.cell_contents)) for cell in function.__closure__ or ())
    return FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
