"""Derives from a rule a sample's corners, their weights and their slopes, and what wild offsets do.

These functions run on symbols. A backend calls them in a function that it traces, and compiles the graph.
A corner is one of the pixels that a sample reads. Over several axes, corners are numbered in row order.

Where a rule has a parameter, its values travel with the offsets. A sample's offsets, its fractions and its slopes are
each followed by one more number for each moved axis, in the array's order: the parameter, or the slope by it.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numbadcn.core.geometry import SIDE_LIMIT, ceil_div
from numbadcn.sampling.graph import INT32, REAL, Graph
from numbadcn.sampling.rules import Rule
from numbadcn.sampling.traced import BY_PARAMETER, BY_POINT
from numbadcn.sampling.tracing import Traced, apply, cast, inline, is_below, trace

FAR = -(2.0**31)  # outside any image when added to a tap's position, even if the sum wraps around


class Neighbours(NamedTuple):
    """Describes the pixels that a sample reads along one axis."""

    indices: Any  # after the border
    inside: Any  # whether each is in the image
    weights: Any
    fraction: Any  # what the weights are a function of
    touches: Any  # whether the sample's value depends on the image. At exactly -1 only a linear one's slope does
    is_nan: Any


def neighbours(rule: Rule, axis: int, position: Any, move: Any, size: Any, parameter: Traced = None) -> Neighbours:
    """Return the pixels read at a whole `position` plus a `move`. A move that is NaN or 2**30 or more reads none."""
    bounded = np.where(near := np.abs(move) < SIDE_LIMIT, move, FAR)
    whole = np.floor(bounded)  # the fraction keeps its bits at any position
    centre = position + cast(whole, INT32)
    return around_pixel(rule, axis, centre, bounded - whole, size, near, np.isnan(move), parameter)


def around_pixel(
    rule: Rule,
    axis: int,
    centre: Traced,
    fraction: Traced,
    size: Traced,
    near: Traced,
    is_nan: Traced,
    parameter: Traced,
) -> Neighbours:
    """Return the pixels read a `fraction` past a whole pixel, which has had `FAR` added to it unless it is `near`."""
    interpolation, read = rule.interpolations[axis], rule.borders[axis]._read
    if interpolation.width % 2:
        fraction, centre = fraction - (fraction >= 0.5), centre + (fraction >= 0.5)
    indices = tuple(inline(read, centre - shift if shift else centre, size) for shift in interpolation._shifts)
    # Unless the border moves it, a far index is outside already.
    inside = tuple(is_below(index, size) & (near if read.result else True) for index in indices)
    weights = rule.weights(axis, fraction, parameter)
    later = (apply("and_", has, weight != 0) for has, weight in zip(inside[1:], weights[1:], strict=True))
    return Neighbours(indices, inside, weights, fraction, functools.reduce(operator.or_, later, inside[0]), is_nan)


def unmoved(rule: Rule, axis: int, position: Any, size: Any) -> Neighbours:
    """Return the one pixel that a sample reads along an axis that has no offsets."""
    index = inline(rule.borders[axis]._read, position, size)
    inside = is_below(index, size)
    return Neighbours((index,), (inside,), (1.0,), 0.0, inside, False)


def parameter_along(axis: int, moved: Sequence[int], numbers: Sequence[Traced]) -> Traced:
    """Return an axis's parameter from among a sample's offsets or fractions, or `None` if they have none."""
    return numbers[len(moved) + sorted(moved).index(axis)] if len(numbers) > len(moved) else None


def fractions_of(moved: Sequence[int], axes: dict[int, Neighbours], offsets: Sequence[Traced]) -> tuple[Traced, ...]:
    """Return all that a located sample's weights depend on: its fractions in the array's order, and any parameters."""
    return *(axes[axis].fraction for axis in sorted(moved)), *offsets[len(moved) :]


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
    """Return a tap's neighbours along each of the last `axes` of (z, y, x), by the formula of `Taps`.

    `digits` is the tap's index along each axis in their `order`, and `origins` is where the output's window starts.
    """
    found = {}
    for axis in range(3 - axes, 3):
        shift = digits[order.index(axis)] * dilation[axis]
        if axis in moved:
            move = offsets[moved.index(axis)]
            if scale is not None:  # at a scale of 1, the move is still exactly the offset
                move = scale * move + (scale - 1) * (shift - centre[axis])
            parameter = parameter_along(axis, moved, offsets)
            found[axis] = neighbours(rule, axis, origins[axis] + shift, move, sizes[axis], parameter)
        else:
            found[axis] = unmoved(rule, axis, origins[axis] + shift, sizes[axis])
    return found


@functools.lru_cache(maxsize=256)
def neighbours_graph(rule: Rule, axis: int, is_moved: bool = True) -> Graph:
    """Return the graph from (position, move, size) to a sample's `Neighbours` along one axis.

    If the rule has a parameter, that is a fourth argument.
    """

    def along(position: Any, move: Any, size: Any, *own: Traced) -> Neighbours:
        return neighbours(rule, axis, position, move, size, *own) if is_moved else unmoved(rule, axis, position, size)

    return trace("neighbours", along, INT32, REAL, INT32, *[REAL] * rule.has_parameter)


def is_outside(axes: Sequence[Neighbours]) -> Any:
    """Return whether a sample is zero, whatever the image holds."""
    return ~functools.reduce(operator.and_, (axis.touches | axis.is_nan for axis in axes))


def is_nan(axes: Sequence[Neighbours]) -> Any:
    """Return whether a sample is NaN, as it is for a NaN move unless it is outside along another axis."""
    return functools.reduce(operator.or_, (axis.is_nan for axis in axes)) & ~is_outside(axes)


def over_corners(combine: Any, first: Any, choices: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """Return a value for each corner, which combines `first` with the corner's entry in each axis's `choices`."""
    values = [first]
    for own in choices:
        values = [combine(value, each) for value in values for each in own]
    return tuple(values)


def contracted(corners: Sequence[Traced], factors: Sequence[Sequence[Traced]]) -> Traced:
    """Return the sum of the values at some `corners`, each times its entry in each axis's `factors`."""
    values = list(corners)
    for own in reversed(factors):
        rows = (values[at : at + len(own)] for at in range(0, len(values), len(own)))
        values = [functools.reduce(operator.add, map(operator.mul, row, own)) for row in rows]
    return values[0]


class Cells(NamedTuple):
    """Cuts a sample's corners into cells, which a kernel takes one at a time. A bilinear sample is one cell of 2x2.

    Cells are numbered in row order. The last along an axis is filled up with corners that are never inside.
    """

    rule: Rule
    moved: tuple[int, ...]
    sides: tuple[int, ...]  # of a cell, along (z, y, x)

    @classmethod
    def of_pairs(cls, rule: Rule, moved: tuple[int, ...]) -> "Cells":
        return cls(rule, moved, tuple(1 + (axis in moved) for axis in range(3)))

    @classmethod
    def of_at_most(cls, corners: int, rule: Rule, moved: tuple[int, ...]) -> "Cells":
        sides = list(rule.widths(moved))
        while math.prod(sides) > corners:
            outermost = next(axis for axis, side in enumerate(sides) if side > 1)
            sides[outermost] = ceil_div(sides[outermost], 2)
        return cls(rule, moved, tuple(sides))

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.rule.widths(self.moved), self.sides))

    @property
    def total(self) -> int:
        return math.prod(self.counts)

    @property
    def corners(self) -> int:
        """Return the number of corners in one cell."""
        return math.prod(self.sides)

    def pick(self, cell: Any, axis: int, values: Sequence[Any], filler: Any) -> tuple[Any, ...]:
        """Return the part of an axis's `values` that belongs to a cell."""
        side, count = self.sides[axis], self.counts[axis]
        padded, digit = [*values, *[filler] * (side - 1)], cell // math.prod(self.counts[axis + 1 :]) % count
        picked = padded[:side]
        for later in range(1, count):
            picked = [np.where(digit == later, *pair) for pair in zip(padded[later * side :], picked, strict=False)]
        return tuple(picked)

    def part(self, cell: Any, axis: int, around: Neighbours) -> Neighbours:
        fields = zip(around, (0, False, 0.0), strict=False)
        return Neighbours(*(self.pick(cell, axis, *field) for field in fields), *around[3:])  # type: ignore[call-arg]

    @property
    def variables(self) -> int:
        """Return the length of a sample's offsets or fractions, with any parameters."""
        return len(self.moved) * len(self.rule.variables)

    @property
    def slopes(self) -> list[tuple[int, int]]:
        """Return each of a sample's slopes as its axis and what it is by: the offsets, and then any parameters."""
        by_parameter = [(axis, BY_PARAMETER) for axis in sorted(self.moved) if self.rule.has_parameter]
        return [(axis, BY_POINT) for axis in self.moved] + by_parameter

    def along(self, axis: int, fractions: Sequence[Traced], by: int | None = None) -> tuple[Traced, ...]:
        """Return all of a sample's weights along a moved axis, or their derivatives `by` the point or the parameter."""
        own = fractions[sorted(self.moved).index(axis)], parameter_along(axis, self.moved, fractions)
        return self.rule.weights(axis, *own, by)

    def _factors(self, cell: Any, fractions: Sequence[Any], slope: tuple[int, int] | None = None) -> list[Any]:
        """Return a cell's weights along each moved axis. A `slope` is one axis, and what to differentiate it by."""
        return [
            self.pick(cell, axis, self.along(axis, fractions, slope[1] if slope and slope[0] == axis else None), 0.0)
            for axis in sorted(self.moved)
        ]

    def weights(self, cell: Any, scale: Any, fractions: Sequence[Any]) -> tuple[Any, ...]:
        """Return the weight of each of a cell's corners, times `scale`."""
        return over_corners(operator.mul, scale, self._factors(cell, fractions))

    def value_and_slopes(self, cell: Any, fractions: Sequence[Any], corners: Sequence[Any]) -> tuple[Any, ...]:
        """Return the interpolation of the values at a cell's `corners`, then its slope by each offset and parameter."""
        return tuple(contracted(corners, self._factors(cell, fractions, each)) for each in (None, *self.slopes))
