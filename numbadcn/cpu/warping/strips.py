"""Writes, as a graph, how a point reads a plane: as strips, which are the rows of its corners along x.

`planar_code` compiles the graph. A strip's pixels are adjacent in most inputs, so one load can take several corners.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numbadcn.core.geometry import round_up
from numbadcn.sampling.corners import over_corners
from numbadcn.sampling.frames import OUTSIDE, UNDEFINED, Frame, Line, line
from numbadcn.sampling.graph import INT32, REAL, Graph
from numbadcn.sampling.rules import Rule
from numbadcn.sampling.traced import MOST_WIDTH
from numbadcn.sampling.tracing import Traced, is_below, trace

PIECE_BYTES = 16  # the most of a strip that is loaded at once


class Layouts(NamedTuple):
    """`Layouts` says how each operand lies, or has `None` if it is absent.

    0 is a dense row for each axis or channel. 1 is axes that are interleaved from x on, and -1 those that end with x.
    """

    points: int | None
    mask: int | None
    parameter: int | None
    query: int | None
    slopes: int | None
    dots: int | None
    parameter_slopes: int | None


class Variant(NamedTuple):
    """A variant has all that the emitted code depends on."""

    rule: Rule
    frame: Frame | None
    axes: int
    real_bytes: int  # of the points, the mask and the parameter
    item_bytes: int  # of the input, the query and the derivatives
    is_dense: bool  # the input's pixels are adjacent along x
    multiplies: bool  # the query is read, and not written
    layouts: Layouts

    @property
    def width(self) -> int:
        """Return how many corners a strip has."""
        return self.rule.interpolations[2].width

    @property
    def piece(self) -> int:
        """Return how many of a strip's pixels one load reads. The last load may pass the strip's end."""
        return min(2 ** (self.width - 1).bit_length(), PIECE_BYTES // self.item_bytes) if self.is_dense else 1


class Geometry(NamedTuple):
    """A geometry says where the pixels of a plane lie, in places, which count elements from the lowest address."""

    sizes: tuple[int, ...]  # along (z, y, x)
    steps: tuple[int, ...]
    origin: int  # the place of the first pixel
    places: int  # one more than the highest

    @classmethod
    def of(cls, sizes: tuple[int, ...], steps: tuple[int, ...]) -> "Geometry":
        """Describe a plane whose pixels are `steps` apart along each axis."""
        spans = [step * (size - 1) for step, size in zip(steps, sizes, strict=True)]
        return cls(sizes, steps, -sum(min(each, 0) for each in spans), sum(map(abs, spans)) + (0 not in sizes))


class Strip(NamedTuple):
    """A strip is one row of a sample's corners."""

    start: Traced  # the place of its first corner, or 0 if it does not exist
    exists: Traced
    factors: tuple[Traced, ...]  # one for each of the sample's sums


class Sample(NamedTuple):
    """A located sample has one or more sums over its corners. A corner's factor is its strip's times its column's."""

    strips: tuple[Strip, ...]
    factors: tuple[tuple[Traced, ...], ...]  # for each sum, of each column
    inside: tuple[Traced, ...]  # for each column
    gaps: tuple[Traced, ...]  # in places, from the first column to each later one, if a border can move them
    is_regular: Traced  # each strip is evenly spaced, and can be loaded whole without leaving the plane
    start: Traced  # of each sum: NaN or 0
    touches: Traced  # the derivative by the mask need not be 0. It is False if that derivative is not wanted
    mask: Traced  # that the slopes are multiplied by. It is 1 for the samples, whose strips' factors have it


def outcome(lines: list[Line]) -> tuple[Traced, Traced]:
    """Return whether a sample depends on the image or is NaN, and whether it is NaN."""
    touches = functools.reduce(operator.and_, (each.state != OUTSIDE for each in lines))
    return touches, touches & functools.reduce(operator.or_, (each.state == UNDEFINED for each in lines))


def _sums(variant: Variant, lines: list[Line]) -> Iterator[list[tuple[Traced, ...]]]:
    """Yield each sum's factors along every axis: for any value, and then for any slopes, which go from x outward."""
    weights, layouts = [each.weights for each in lines], variant.layouts
    if not variant.multiplies or layouts.dots is not None:
        yield weights
    for name in ("slopes", "parameter_slopes"):
        for axis in reversed(range(variant.axes)) if getattr(layouts, name) is not None else ():
            yield [*weights[:axis], getattr(lines[axis], name), *weights[axis + 1 :]]


def _places(own: Line, step: Traced, rule: Rule) -> list[Traced]:
    """Return the places of a line's pixels. Unless a border moves them, they are adjacent."""
    if rule.remaps:
        return [index * step for index in own.indices]
    return [*itertools.accumulate([step] * (len(own.indices) - 1), initial=own.indices[0] * step)]


def _sample(variant: Variant, plane: Geometry, lines: list[Line], mask: Traced) -> Sample:
    (*outer, columns), rule, (touches, is_nan) = lines, variant.rule, outcome(lines)
    # A sample at exactly -1 is outside, but its slope has corners.
    is_read = functools.reduce(operator.or_, columns.inside) if variant.multiplies else touches
    exist = over_corners(operator.and_, is_read, [each.inside for each in outer])

    step = 1 if variant.is_dense else plane.steps[2]
    first, *later = _places(columns, step, rule)
    places = [_places(*each, rule) for each in zip(outer, plane.steps[-variant.axes :], strict=False)]
    starts = over_corners(operator.add, first + plane.origin, places)
    starts = tuple(np.where(*each, 0) for each in zip(exist, starts, strict=True))
    gaps = tuple(each - first for each in later) if rule.remaps else ()

    room: Traced = plane.places - (round_up(variant.width, variant.piece) - 1) * step
    room = np.where((room > 0) & is_below(step, 2**31 // MOST_WIDTH), room, 0)  # so that it did not wrap around
    are_even = (~columns.inside[at] | (gap == at * step) for at, gap in enumerate(gaps, 1))
    is_regular = functools.reduce(operator.and_, [*(is_below(each, room) for each in starts), *are_even])

    sums, (scale, mask) = [*_sums(variant, lines)], (1.0, mask) if variant.multiplies else (mask, 1.0)
    factors = [over_corners(operator.mul, scale, each[:-1]) for each in sums]
    strips = tuple(Strip(at, has, tuple(own)) for at, has, *own in zip(starts, exist, *factors, strict=True))
    start, touches = np.where(is_nan, np.nan, 0.0 * scale), variant.layouts.dots is not None and touches
    return Sample(strips, tuple(each[-1] for each in sums), columns.inside, gaps, is_regular, start, touches, mask)


def sample_graph(variant: Variant) -> Graph:
    """Return the graph from (shifts, geometry, point, mask, parameter) to a `Sample`.

    The last three are tuples, which are empty if the operand is absent. Their axes go from x outward.
    """
    rule, bits = variant.rule, 8 * variant.real_bytes

    def locate(shifts: Traced, geometry: Traced, point: Traced, masks: Traced, parameter: Traced) -> Sample:
        plane, lines = Geometry(*geometry), []
        for axis in range(3 - variant.axes, 3):
            given = point[2 - axis], shifts[axis], plane.sizes[axis], parameter[2 - axis] if parameter else None
            lines.append(line(rule, variant.frame, axis, bits, *given))
        return _sample(variant, plane, lines, masks[0] if masks else 1.0)

    point, zyx = (REAL,) * variant.axes, (INT32,) * 3
    optional = (REAL,) * (variant.layouts.mask is not None), point * rule.has_parameter
    return trace("sample", locate, zyx, (zyx, zyx, INT32, INT32), point, *optional)
