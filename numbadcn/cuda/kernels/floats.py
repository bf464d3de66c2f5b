"""Lets a plain kernel read and write arrays of all four float types. bfloat16 arrives as uint16 bits."""

from typing import Any

import numpy as np
from numba import float32, float64, types, uint16, uint32
from numba.extending import overload


def widen(element: Any) -> Any:
    """Return an array's element as float32, or as float64 if it is one."""
    if element.dtype == np.uint16:
        element = element.view("bfloat16")
    return element if element.dtype == np.float64 else np.float32(element)


def narrow(value: Any, array: Any) -> Any:
    """Return `value` rounded to an element of `array`."""
    return np.array(value, "bfloat16").view(np.uint16)[()] if array.dtype == np.uint16 else array.dtype.type(value)


def unity(array: Any) -> Any:
    """Return 1 in the type that `widen` gives. A bare 1 would turn float32 arithmetic into float64."""
    return np.float64(1) if array.dtype == np.float64 else np.float32(1)


@overload(widen, strict=False, target="cuda")
def _widen(element: Any) -> Any:
    if element == types.uint16:
        return lambda element: uint32(uint32(element) << 16).view(float32)
    return (lambda element: element) if element == types.float64 else (lambda element: float32(element))


@overload(narrow, strict=False, target="cuda")
def _narrow(value: Any, array: Any) -> Any:
    def to_nearest_even(value: Any, array: Any) -> Any:
        bits = float32(value).view(uint32)
        return uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FFF)

    element = array.dtype
    return to_nearest_even if element == types.uint16 else lambda value, array: element(value)


@overload(unity, strict=False, target="cuda")
def _unity(array: Any) -> Any:
    return (lambda array: float64(1)) if array.dtype == types.float64 else (lambda array: float32(1))
