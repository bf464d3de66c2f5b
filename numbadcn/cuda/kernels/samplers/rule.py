"""The sampling rule as device functions. Each is traced from `numbadcn.sampling`, and takes and gives scalars."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from numbadcn._problem import sum_type
from numbadcn.cuda.kernels.lowering import Function, device
from numbadcn.cuda.records.backward import Corners
from numbadcn.sampling import corners
from numbadcn.sampling.graph import INT32, REAL, Tree
from numbadcn.sampling.rules import Rule
from numbadcn.sampling.source import as_python
from numbadcn.sampling.tracing import trace

_ZYX = (INT32,) * 3


def _device(function: Callable[..., Tree], real: str, *kinds: Tree) -> Function:
    casts = {"real": getattr(numba, real), "int32": numba.int32, "uint32": numba.uint32, "int64": numba.int64}
    return device(as_python(trace(function.__name__, function, *kinds), casts))


class Span(NamedTuple):
    """Along one axis, two pixels that can be loaded without a test: if one is outside the image, the other stands in
    for it, at a weight of zero. No pixel is read that is not a corner, as it could be infinite."""

    first: Any  # the low pixel's index
    apart: Any  # the high one's minus that: 0 or 1, unless the border remaps them
    low_weight: Any
    high_weight: Any
    touches: Any  # if not, neither pixel may be loaded
    is_nan: Any


def _span(around: corners.Neighbours) -> Span:
    first = np.where(around.has_low, around.low, around.high)
    apart = np.where(around.has_low & around.has_high, around.high - around.low, 0)
    low, high = np.where(around.has_low, around.low_weight, 0.0), np.where(around.has_high, around.high_weight, 0.0)
    return Span(first, apart, low, high, around.touches, around.is_nan)


@functools.cache
def moved_span(rule: Rule, real: str = "float32") -> Function:
    def span(position: Any, move: Any, size: Any) -> Span:
        return _span(corners.neighbours(rule, position, move, size))

    return _device(span, real, INT32, REAL, INT32)


@functools.cache
def unmoved_span(rule: Rule) -> Function:
    def span(position: Any, size: Any) -> Span:
        around = corners.unmoved(rule, position, size)
        return Span(around.low, 0, 1.0, 0.0, around.touches, False)

    return _device(span, "float32", INT32, INT32)


@functools.cache
def nan_test(axes: int) -> Function:
    """`is_nan(*spans)`: whether the sample is NaN."""

    def is_nan(*spans: Any) -> Any:
        return corners.is_nan([Span(*each) for each in spans])  # type: ignore[misc]

    return _device(is_nan, "float32", *[(INT32, INT32, REAL, REAL, "bool", "bool")] * axes)


class Cell(NamedTuple):
    """A sample's corners, as numbers of input pixels."""

    first: Any  # corner 0
    present: Any  # a bit for each corner that is inside the image
    steps: Any  # from a low corner to a high one along z, y and x; or along y alone, if corners are always adjacent


class Located(NamedTuple):
    cell: Any
    low: Any  # corner 0's (z, y, x) in its item
    fractions: Any  # along each moved axis
    is_outside: Any  # a sample at exactly -1 is, though its slope has corners
    is_nan: Any


def locator(config: Corners) -> Function:
    """`locate(item's first pixel, digits, dilation, centre, scale, origins, sizes, offsets)`, as `corners.locate`."""
    moved = sorted(config.moved)

    def locate(item_first: Any, *arguments: Any) -> Located:
        axes, (_, height, width) = (
            corners.locate(config.rule, config.moved, config.order, config.axes, *arguments),
            arguments[5],
        )
        present = []
        for axis, around in axes.items():
            bit = 1 << moved[::-1].index(axis) if axis in moved else 0
            lows = sum(1 << corner for corner in range(config.total) if not corner & bit)
            present.append(np.where(around.has_low, lows, 0) | np.where(around.has_high, 2**config.total - 1 - lows, 0))

        ends = {0: (0, 0)} | {axis: (around.low, around.high) for axis, around in axes.items()}
        if config.rule.remaps:  # to anything at all, for a pixel that is outside
            for axis, around in axes.items():
                ends[axis] = np.where(around.has_low, around.low, 0), np.where(around.has_high, around.high, 0)
        (z, y, x), (dz, dy, dx) = (low for low, _ in ends.values()), (high - low for low, high in ends.values())
        steps = (dz * height * width, dy * width, dx) if config.rule.remaps else (width,)
        cell = Cell(item_first + (z * height + y) * width + x, functools.reduce(operator.and_, present), steps)
        fractions, spans = tuple(axes[axis].fraction for axis in moved) or (0.0,), list(axes.values())
        return Located(cell, (z, y, x), fractions, corners.is_outside(spans), corners.is_nan(spans))

    offsets = (REAL,) * len(moved)
    return _device(locate, sum_type(config.dtype), INT32, _ZYX, _ZYX, _ZYX, REAL, _ZYX, _ZYX, offsets)


def weigher(config: Corners) -> Function:
    """`weights(scale, fractions)`: each corner's."""

    def weights(scale: Any, fractions: Any) -> Any:
        return corners.weights(config.rule, scale, fractions)

    return _device(weights, sum_type(config.dtype), REAL, (REAL,) * len(config.moved))


def differentiator(config: Corners) -> Function:
    """`slopes(fractions, dots)`: the interpolation of each corner's dot, then its slope by each offset in turn."""

    def slopes(fractions: Any, dots: Any) -> Any:
        value, by_axis = corners.value_and_slopes(config.rule, fractions, dots)
        return value, *(by_axis[sorted(config.moved).index(axis)] for axis in config.moved)

    return _device(slopes, sum_type(config.dtype), (REAL,) * len(config.moved), (REAL,) * config.total)
