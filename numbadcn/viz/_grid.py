"""Coordinates. A pixel's centre is at its index, so a map of n pixels spans -0.5 to n - 0.5."""

from typing import Any

import numpy as np

from numbadcn._geometry import Window, frozen
from numbadcn.sampling import rules
from numbadcn.sampling.corners import Neighbours, neighbours_graph


def frozen_geometry(*geometry: Any) -> tuple[Any, ...]:
    """Kernel size, stride, padding and dilation, as `make_window` takes them."""
    return tuple(map(frozen, ("kernel_size", "stride", "padding", "dilation"), geometry))


def plain_points(window: Window, y: Any, x: Any) -> np.ndarray:
    """Where the taps of outputs (y, x) read before they are moved: (taps, *shape of y and x, 2)."""
    corners = np.stack(np.broadcast_arrays(y, x), axis=-1) * window.stride - window.padding
    taps = np.indices(window.kernel).reshape(2, -1).T * window.dilation
    return corners + taps.reshape(-1, *[1] * (corners.ndim - 1), 2)


def plain_grid(window: Window) -> np.ndarray:
    """`plain_points` of every output: (taps, Ho, Wo, 2)."""
    return plain_points(window, *np.indices(window.out_size))


def rescale(points: Any, size: Any, new_size: Any) -> np.ndarray:
    """Carry points from a map to another that covers the same area."""
    return (np.asarray(points) + 0.5) * np.divide(new_size, size) - 0.5


def nearest_pixel(points: np.ndarray, size: Any) -> np.ndarray:
    return np.clip(np.floor(points + 0.5), 0, np.subtract(size, 1)).astype(np.intp)


def _neighbours(points: np.ndarray, size: Any) -> Neighbours:
    """Under the operations' own rule. Each field has the shape of `points`."""
    found = neighbours_graph(rules.DEFAULT)(0, np.asarray(points, np.float64), np.asarray(size))
    return Neighbours(*np.broadcast_arrays(*found))


def is_outside(points: np.ndarray, size: Any) -> np.ndarray:
    """Whether a sample is zero. One with a NaN coordinate is not, unless the other is outside."""
    around = _neighbours(points, size)
    return ~(around.touches | around.is_nan).all(axis=-1)


def corners(points: np.ndarray, size: Any) -> tuple[np.ndarray, np.ndarray]:
    """The four pixels (..., 4, 2) that each sample reads, and their weights. One that is not read is (0, 0), at 0."""
    around, is_high = _neighbours(points[..., None, :], size), np.indices((2, 2), bool).reshape(2, 4).T
    inside = np.where(is_high, around.has_high, around.has_low).all(axis=-1, keepdims=True)
    weights = np.where(inside, np.where(is_high, around.high_weight, around.low_weight), 0).prod(axis=-1)
    return np.where(inside, np.where(is_high, around.high, around.low), 0), weights


def nearest_read(points: np.ndarray, size: Any) -> np.ndarray:
    """Of the pixels that each sample reads, the nearest."""
    around = _neighbours(points, size)
    return np.where(around.has_high & ((around.fraction >= 0.5) | ~around.has_low), around.high, around.low)


def coverage(points: np.ndarray, size: Any) -> np.ndarray:
    """The share of a sample's weight that falls on the map; none for NaN."""
    around = _neighbours(points, size)
    return (around.has_low * around.low_weight + around.has_high * around.high_weight).prod(axis=-1)


def checked_index(name: str, value: Any, count: int) -> int:
    number = frozen(name, value)
    if not isinstance(number, int):
        raise TypeError(f"{name} is {value!r}; expected a whole number")
    if not 0 <= number < count:
        raise ValueError(f"{name} is {number}; expected at least 0 and less than {count}")
    return number


def checked_pixel(value: Any, size: tuple[int, ...], of: str) -> tuple[int, int]:
    pixel = frozen("pixel", value)
    if not (isinstance(pixel, tuple) and len(pixel) == 2 and all(isinstance(each, int) for each in pixel)):
        raise TypeError(f"pixel is {value!r}; expected (y, x)")
    if not all(0 <= at < side for at, side in zip(pixel, size, strict=True)):
        raise ValueError(f"pixel is {pixel}; expected (y, x) inside {of}, which is {size[0]}x{size[1]}")
    return pixel
