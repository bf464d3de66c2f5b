"""Describes an array without its data, and the four float types."""

import math
from typing import NamedTuple

import numpy as np

from numbadcn.core.waiting import imported

Shape = tuple[int, ...]

ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        imported("ml_dtypes")  # teaches NumPy the name, and can take a second
    return np.dtype(name)


def sum_type(dtype: str) -> str:
    """Return the type in which values of `dtype` are summed."""
    return "float64" if dtype == "float64" else "float32"


class Spec(NamedTuple):
    """A spec describes an array without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    device: int | None = None  # the GPU's number; None on the host
    aligned: bool = True  # whether it starts on a 16-byte boundary

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: str, channels_last: bool = False) -> "Spec":
        """Return the spec of a new array with no gaps."""
        order = (0, *range(2, len(shape)), 1) if channels_last else range(len(shape))
        strides, step = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return cls(shape, tuple(strides), dtype)

    def like(self) -> "Spec":
        """Return the spec of a new array of the same shape, type and layout."""
        return Spec.dense(self.shape, self.dtype, len(self.shape) > 2 and self.channels_last)

    def viewed(self, shape: Shape) -> "Spec | None":
        """Return the same elements in another `shape`, in row order; or `None` if that would take a copy."""
        if shape == self.shape or 0 in shape:
            return self if shape == self.shape else self._replace(shape=shape, strides=Spec.dense(shape, "").strides)
        runs: list[list[int]] = []  # of evenly spaced elements, from the inside out, each as its length and its stride
        for side, step in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if runs and side > 1 and runs[-1][0] * runs[-1][1] == step:
                runs[-1][0] *= side
            elif side > 1:
                runs.append([side, step])
        strides, left, step = [], 1, 1
        for side in shape[::-1]:
            left, step = runs.pop(0) if left == 1 < side else (left, step)
            if left % side:
                return None
            strides.append(step)
            left, step = left // side, step * side
        return self._replace(shape=shape, strides=tuple(strides[::-1]))

    def empty(self) -> np.ndarray:
        """Allocate a host array for a `dense` spec."""
        return np.ndarray(self.shape, numpy_dtype(self.dtype), strides=self.byte_strides)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * ITEM_BYTES[self.dtype] for stride in self.strides)

    @property
    def channels_last(self) -> bool:
        """Return whether a pixel's channels lie closer together in memory than its neighbours do."""
        steps = [abs(step) for size, step in zip(self.shape[2:], self.strides[2:], strict=True) if size > 1]
        return self.shape[1] > 1 and 0 < abs(self.strides[1]) < min(filter(None, steps), default=0)
