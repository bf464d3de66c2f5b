"""What follows from a rule: a sample's corners, their weights and their slopes, and what wild offsets do.

These functions run on symbols. A backend calls them in a function that it traces, and compiles the graph.
Over several axes, corners are numbered in row order: bit 0 of the number is set for the high one along the last axis.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numbadcn._geometry import SIDE_LIMIT
from numbadcn.sampling.derivatives import derivative
from numbadcn.sampling.graph import INT32, REAL, Graph
from numbadcn.sampling.rules import Rule
from numbadcn.sampling.tracing import as_fraction, cast, inline, is_below, trace

_FAR = -(2.0**31)  # outside any image when added to a tap's position, even if the sum wraps around


class Neighbours(NamedTuple):
    """Along one axis, the two pixels around a sample."""

    low: Any  # the indices to read, after the border
    high: Any
    has_low: Any  # whether those are inside the image
    has_high: Any
    low_weight: Any
    high_weight: Any
    fraction: Any  # from the low pixel to the sample
    touches: Any  # whether the sample's value depends on the image. At exactly -1 only its slope does
    is_nan: Any


@functools.cache
def _axis_weights(interpolation: Graph) -> Graph:
    def weights(fraction: Any) -> tuple[Any, ...]:
        return tuple(cast(inline(interpolation, as_fraction(fraction) - pixel), REAL) for pixel in (0, 1))

    return trace("weights", weights, REAL)


@functools.cache
def _axis_slopes(interpolation: Graph) -> Graph:
    return derivative(_axis_weights(interpolation))


def neighbours(rule: Rule, position: Any, move: Any, size: Any) -> Neighbours:
    """Of the sample at a whole `position` plus a `move`. A move that is NaN, or of 2**30 or more, reads nothing."""
    near = np.abs(move) < SIDE_LIMIT
    bounded = np.where(near, move, _FAR)
    whole = np.floor(bounded)
    fraction = bounded - whole  # from the move alone, so it keeps its bits at any position
    before = position + cast(whole, INT32)
    low, high = (inline(rule.border, index, size) for index in (before, before + 1))
    has_low, has_high = is_below(low, size), is_below(high, size)
    if rule.remaps:  # or else a far index is outside already
        has_low, has_high = has_low & near, has_high & near
    weights = inline(_axis_weights(rule.interpolation), fraction)
    touches = has_low | (has_high & (weights[1] != 0))
    return Neighbours(low, high, has_low, has_high, weights[0], weights[1], fraction, touches, np.isnan(move))


def unmoved(rule: Rule, position: Any, size: Any) -> Neighbours:
    """Along an axis that has no offsets, a sample reads its low pixel alone."""
    index = inline(rule.border, position, size)
    inside = is_below(index, size)
    return Neighbours(index, index, inside, False, 1.0, 0.0, 0.0, inside, False)


def locate(
    rule: Rule,
    moved: Sequence[int],
    order: Sequence[int],
    axes: int,
    digits: Any,
    dilation: Any,
    centre: Any,
    scale: Any,
    origins: Any,
    sizes: Any,
    offsets: Any,
) -> dict[int, Neighbours]:
    """A tap's neighbours along each of the last `axes` of (z, y, x), by the formula of `Taps`.

    `digits` is the tap's index along each axis in their `order`, and `origins` is where the output's window starts.
    """
    found = {}
    for axis in range(3 - axes, 3):
        shift = digits[order.index(axis)] * dilation[axis]
        if axis in moved:  # at a scale of 1, the move is exactly the offset
            move = scale * offsets[moved.index(axis)] + (scale - 1) * (shift - centre[axis])
            found[axis] = neighbours(rule, origins[axis] + shift, move, sizes[axis])
        else:
            found[axis] = unmoved(rule, origins[axis] + shift, sizes[axis])
    return found


@functools.cache
def neighbours_graph(rule: Rule) -> Graph:
    return trace("neighbours", functools.partial(neighbours, rule), INT32, REAL, INT32)


def is_outside(axes: Sequence[Neighbours]) -> Any:
    """Whether a sample is zero, whatever the image holds."""
    return ~functools.reduce(operator.and_, (axis.touches | axis.is_nan for axis in axes))


def is_nan(axes: Sequence[Neighbours]) -> Any:
    """A NaN move makes its sample NaN, unless the sample is outside along another axis."""
    return functools.reduce(operator.or_, (axis.is_nan for axis in axes)) & ~is_outside(axes)


def over_corners(combine: Any, first: Any, pairs: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """For each corner: `first`, combined with its choice from each axis's (low, high) pair, or from a lone value."""
    values = [first]
    for pair in pairs:
        values = [combine(value, each) for value in values for each in pair]
    return tuple(values)


def weights(rule: Rule, scale: Any, fractions: Sequence[Any]) -> tuple[Any, ...]:
    """Each corner's weight, times `scale`, for a fraction along each moved axis."""
    return over_corners(operator.mul, scale, [inline(_axis_weights(rule.interpolation), each) for each in fractions])


def value_and_slopes(rule: Rule, fractions: Sequence[Any], corners: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
    """The interpolation of a value at each corner, and its derivative along each moved axis."""

    def reduced(differentiated: int | None) -> Any:
        values = list(corners)
        for axis in reversed(range(len(fractions))):
            factors = (_axis_slopes if axis == differentiated else _axis_weights)(rule.interpolation)
            low, high = inline(factors, fractions[axis])
            values = [values[at] * low + values[at + 1] * high for at in range(0, len(values), 2)]
        return values[0]

    return reduced(None), tuple(map(reduced, range(len(fractions))))


@functools.cache
def gain(rule: Rule) -> float:
    """The largest sum of the sizes of a sample's weights along one axis, to within a fine grid of fractions."""
    low, high = _axis_weights(rule.interpolation)(np.linspace(0, 1, 257))
    return float(np.max(np.abs(low) + np.abs(high)))
