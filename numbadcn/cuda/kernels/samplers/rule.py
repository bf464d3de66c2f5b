"""Traces the sampling rule of `numbadcn.sampling` into device functions, which take and give scalars."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbadcn.core.specs import sum_type
from numbadcn.cuda.kernels.graphs import as_device_function
from numbadcn.cuda.kernels.lowering import Function
from numbadcn.cuda.records.backward import Corners
from numbadcn.sampling import boxes, corners
from numbadcn.sampling.corners import Cells
from numbadcn.sampling.elementary import with_series
from numbadcn.sampling.graph import BOOL, INT32, REAL, Graph, Tree
from numbadcn.sampling.rules import Rule
from numbadcn.sampling.tracing import Traced, cast, trace

_ZYX = (INT32,) * 3
_AS_SERIES = "sin", "cos", "pow"  # CUDA's own branch to slow paths, which take registers and a stack


def traced(function: Callable[..., Tree], real: str, *kinds: Tree) -> Function:
    """Return a function of symbols as a device function, whose arguments have these `kinds`."""
    return _of_graph(trace(function.__name__, function, *kinds), real)


def _of_graph(graph: Graph, real: str) -> Function:
    return as_device_function(with_series(graph, _AS_SERIES if real == "float32" else ()), real, is_quick=True)


def _variables(rule: Rule, moved: tuple[int, ...]) -> tuple[str, ...]:
    """Return the kinds of a sample's offsets or fractions, with any parameters."""
    return (REAL,) * Cells.of_pairs(rule, moved).variables


def _either(values: Any) -> Any:
    return functools.reduce(operator.or_, values)


def _if_inside(around: corners.Neighbours, values: Any, otherwise: Any) -> tuple[Any, ...]:
    return tuple(np.where(*each, otherwise) for each in zip(around.inside, values, strict=False))


class Span(NamedTuple):
    """A span is two pixels along one axis that can be loaded without a test.

    If one is outside the image, the other stands in for it, at a weight of zero. No pixel is read that is not a corner,
    as it could be infinite.
    """

    first: Any  # the low pixel's index
    apart: Any  # the high one's minus that: 0 or 1, unless the border remaps them
    low_weight: Any
    high_weight: Any
    touches: Any  # if not, neither pixel may be loaded
    is_nan: Any


def moved_span(rule: Rule, moved: tuple[int, ...], axis: int) -> Function:
    """Return `span(position, moves, size)`. The `moves` are all of a sample's offsets, and then any parameters."""

    def span(position: Any, moves: Sequence[Traced], size: Any) -> Span:
        move, parameter = moves[moved.index(axis)], corners.parameter_along(axis, moved, moves)
        whole = corners.neighbours(rule, axis, position, move, size, parameter)
        around = Cells.of_pairs(rule, (axis,)).part(0, axis, whole)
        (low, high), (has_low, has_high) = around.indices, around.inside
        first, apart = np.where(has_low, low, high), np.where(has_low & has_high, high - low, 0)
        low_weight, high_weight = _if_inside(around, around.weights, 0.0)
        return Span(first, apart, low_weight, high_weight, around.touches, around.is_nan)

    return traced(span, "float32", INT32, _variables(rule, moved), INT32)


def unmoved_span(rule: Rule, axis: int) -> Function:
    def span(position: Any, size: Any) -> Span:
        around = corners.unmoved(rule, axis, position, size)
        return Span(around.indices[0], 0, 1.0, 0.0, around.touches, False)

    return traced(span, "float32", INT32, INT32)


@functools.cache
def nan_test() -> Function:
    """Return `is_nan(z, y, x)`, which says whether the sample with those three spans is NaN."""

    def is_nan(*spans: Any) -> Any:
        return corners.is_nan([Span(*each) for each in spans])  # type: ignore[misc]

    return traced(is_nan, "float32", *[(INT32, INT32, REAL, REAL, BOOL, BOOL)] * 3)


class Reach(NamedTuple):
    """A reach is a sample's spans, of any width. The first two fields have a tuple for each of (z, y, x)."""

    indices: Any  # all 0 unless the sample is `inside`
    weights: Any
    inside: Any
    is_nan: Any


def reacher(rule: Rule, moved: tuple[int, ...], axes: int, real: str) -> Function:
    """Return `reach(positions, moves, sizes)`, which gives a sample's `Reach` along the last `axes` of (z, y, x)."""

    def reach(positions: Any, moves: Any, sizes: Any) -> Reach:
        still = (0, 0, 0)
        by_axis = list(
            corners.locate(rule, moved, (0, 1, 2), axes, still, still, still, None, positions, sizes, moves).values()
        )
        inside = functools.reduce(operator.and_, (around.touches for around in by_axis))
        indices: list[Any] = [(0,)] * (3 - axes)
        for around in by_axis:
            stand_in: Any = 0
            for has, index in zip(around.inside, around.indices, strict=True):
                stand_in = np.where(has, index, stand_in)
            indices.append(tuple(np.where(inside, each, 0) for each in _if_inside(around, around.indices, stand_in)))
        weights = [(1.0,)] * (3 - axes) + [_if_inside(around, around.weights, 0.0) for around in by_axis]
        return Reach(tuple(indices), tuple(weights), inside, corners.is_nan(by_axis))

    return traced(reach, real, _ZYX, _variables(rule, moved), _ZYX)


class Cell(NamedTuple):
    """A cell is two corners along each moved axis, as numbers of input pixels."""

    first: Any  # corner 0
    present: Any  # a bit for each corner that is inside the image
    steps: Any  # from a low corner to a high one along z, y and x; or along y alone, if corners are always adjacent


class Terms(NamedTuple):
    """Terms describe all of a sample's corners: each one's number is the sum of a term for z, for y and for x."""

    terms: Any  # in that order, and -1 outside the image
    present: Any  # whether any corner is inside


class Located(NamedTuple):
    corners: Any  # a `Cell` or `Terms`
    low: Any  # a cell's corner 0, as (z, y, x) in its item
    fractions: Any  # along each moved axis, and then any parameters
    is_outside: Any  # a linear sample at exactly -1 is, though its slope has corners
    is_nan: Any


def _cell(config: Corners, number: Any, item_first: Any, size: Any, whole: dict[int, Any]) -> tuple[Cell, Any]:
    axes = {axis: config.cells.part(number, axis, around) for axis, around in whole.items()}
    moved = sorted(config.moved)
    present, ends, (_, height, width) = [], {0: (0, 0)}, size
    for axis, around in axes.items():
        bit = 1 << moved[::-1].index(axis) if axis in moved else 0
        lows = sum(1 << corner for corner in range(config.total) if not corner & bit)
        present.append(_either(_if_inside(around, (lows, 2**config.total - 1 - lows), 0)))
        own = around.indices
        if config.rule.remaps:  # to anything at all, for a pixel that is outside
            own = _if_inside(around, own, 0)
        ends[axis] = own[0], own[-1]
    (z, y, x), (dz, dy, dx) = (low for low, _ in ends.values()), (high - low for low, high in ends.values())
    steps = (dz * height * width, dy * width, dx) if config.rule.remaps else (width,)
    return Cell(item_first + (z * height + y) * width + x, functools.reduce(operator.and_, present), steps), (z, y, x)


def _terms(item_first: Any, size: Any, axes: dict[int, Any]) -> Terms:
    terms, steps = [] if 0 in axes else [item_first], (size[1] * size[2], size[2], 1)
    for axis, around in axes.items():
        numbers = (index * steps[axis] + (0 if axis else item_first) for index in around.indices)
        terms += _if_inside(around, numbers, -1)
    return Terms(tuple(terms), functools.reduce(operator.and_, (_either(around.inside) for around in axes.values())))


def locator(config: Corners, by_cell: bool) -> Function:
    """Return a function that gives a sample's `Located`, whose corners are a `Cell` if `by_cell` and else `Terms`.

    Its arguments are the cell's number, the item's first pixel, digits, dilation, centre, scale, origins, sizes and
    offsets.
    """

    def locate(number: Any, item_first: Any, *arguments: Any) -> Located:
        axes, size = corners.locate(config.rule, config.moved, config.order, config.axes, *arguments), arguments[5]
        found, low = _cell(config, number, item_first, size, axes) if by_cell else (_terms(item_first, size, axes), 0)
        fractions, spans = corners.fractions_of(config.moved, axes, arguments[6]) or (0.0,), list(axes.values())
        return Located(found, low, fractions, corners.is_outside(spans), corners.is_nan(spans))

    offsets = _variables(config.rule, config.moved)
    return traced(locate, sum_type(config.dtype), INT32, INT32, _ZYX, _ZYX, _ZYX, REAL, _ZYX, _ZYX, offsets)


def bin_finders(sensitive: bool) -> tuple[Function, Function]:
    """Return device functions for the graphs of `sampling.boxes`: one places a bin, and one a sample in it."""
    return _of_graph(boxes.bin_graph(sensitive), "float64"), _of_graph(boxes.sample_graph(), "float64")


def weigher(config: Corners) -> Function:
    """Return `weights(cell's number, scale, fractions)`, which gives the weight of each of a cell's corners."""
    return traced(config.cells.weights, sum_type(config.dtype), INT32, REAL, _variables(config.rule, config.moved))


def differentiator(config: Corners) -> Function:
    """Return `slopes(fractions, dots)`, which gives one cell's interpolated dot, then its slope by each variable."""

    def slopes(fractions: Any, dots: Any) -> Any:
        return config.cells.value_and_slopes(0, fractions, dots)

    return traced(slopes, sum_type(config.dtype), _variables(config.rule, config.moved), (REAL,) * config.total)


def factor_finder(config: Corners) -> Function:
    """Return `factors(fractions)`, which gives each of a sample's `Terms` its weight."""

    def factors(fractions: Sequence[Traced]) -> tuple[Traced, ...]:
        along = (config.cells.along(axis, fractions) if axis in config.moved else [1.0] for axis in range(3))
        return tuple(cast(each, REAL) for each in itertools.chain(*along))

    return traced(factors, sum_type(config.dtype), _variables(config.rule, config.moved))


def factor_differentiator(config: Corners) -> Function:
    """Return `slopes(fractions, by_factor)`: what `differentiator` gives, from the gradients of a sample's weights."""
    widths, cells = config.rule.widths(config.moved), config.cells

    def slopes(fractions: Sequence[Traced], by_factor: Sequence[Traced]) -> tuple[Traced, ...]:
        def chained(axis: int, by: int | None) -> Traced:
            first = sum(widths[:axis])
            return corners.contracted(by_factor[first : first + widths[axis]], [cells.along(axis, fractions, by)])

        return chained(config.moved[-1], None), *itertools.starmap(chained, cells.slopes)

    return traced(slopes, sum_type(config.dtype), _variables(config.rule, config.moved), (REAL,) * sum(widths))
