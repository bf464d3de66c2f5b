"""Turns a given point into the pixels that it reads along one axis, whether it is in pixels or in a grid's frame.

A grid runs from -1 to 1. PyTorch turns it into pixels in the grid's own precision, and that rounding settles each tie:
which side of a whole pixel a slope is taken on, which way a half goes, and whether a point is on the edge. So the whole
pixel is chosen in the same way here. The fraction is then worked out again with one rounding, which keeps its bits.
"""

import functools
import operator
from typing import NamedTuple

import numpy as np

from numbadcn.core.geometry import SIDE_LIMIT
from numbadcn.sampling import rules
from numbadcn.sampling.corners import FAR, around_pixel, neighbours
from numbadcn.sampling.graph import INT32, REAL, Graph
from numbadcn.sampling.rules import Borders, Interpolations, Rule
from numbadcn.sampling.traced import BY_PARAMETER, BY_POINT
from numbadcn.sampling.tracing import Traced, apply, cast, trace

MODES = "bilinear", "nearest", "bicubic"  # PyTorch's names
_ALMOST_ONE = 1 - 2.0**-24
OUTSIDE, TOUCHES, UNDEFINED = 0, 1, 2  # a sample's state is the product of those along its axes; or more, if undefined


class Convention(NamedTuple):
    """A convention holds what PyTorch's names ask of one axis of a grid, beyond an interpolation and a border."""

    to_even: bool = False  # the point is rounded, with halves to even
    padding: str | None = None  # "border" or "reflection", which bring any finite point to the image
    folds: bool = False  # the padding moves the point itself into the image, and not each of its pixels


class Frame(NamedTuple):
    """A frame says that points are a grid: (x, y, z), from -1 to 1 between the edges or the `aligned` end pixels."""

    aligned: bool
    conventions: tuple[Convention, ...]  # along (z, y, x)


def border_named(padding_mode: object, aligned: bool) -> object:
    """Return what a `padding_mode` is called as a border."""
    return ("reflect" if aligned else "symmetric") if padding_mode == "reflection" else padding_mode


def checked_frame(mode: Interpolations, padding_mode: Borders, aligned: bool, axes: int) -> tuple[Rule, Frame]:
    """Return the rule and the frame that the arguments of `grid_sample` stand for."""
    modes, paddings = _on_each_axis("mode", mode, axes), _on_each_axis("padding_mode", padding_mode, axes)
    interpolations, borders, conventions = [], [], [Convention()] * (3 - axes)
    for own, padding in zip(modes, paddings, strict=True):
        is_theirs = own in MODES and padding in ("border", "reflection")
        conventions.append(Convention(own == "nearest", *((padding, own != "bicubic") if is_theirs else ())))
        interpolations.append(rules.chosen("interpolation", own, "mode"))
        border = border_named(padding, aligned)
        borders.append(rules.zeros if conventions[-1].folds else rules.chosen("border", border, "padding_mode"))
    return rules.checked_rule(interpolations, borders, axes), Frame(aligned, tuple(conventions))


def _on_each_axis(name: str, value: Interpolations | Borders, axes: int) -> list[object]:
    values: list[object] = [*value] if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, axes):
        raise ValueError(f"{name} has {len(values)} values; expected one, or one for each of {axes} axes")
    return values * (axes // len(values))


class Placed(NamedTuple):
    """A placed point lies at `whole + fraction` pixels, and goes `scale` pixels for each unit of its coordinate."""

    whole: Traced  # `FAR`, unless it is near
    fraction: Traced
    scale: Traced
    is_near: Traced


def _reflected(point: Traced, size: Traced, aligned: bool) -> tuple[Traced, Traced, Traced]:
    """Return a point's mirror image, and the sign and the shift that make it `sign * point + shift`."""
    low, span = (0.0, size - 1) if aligned else (-0.5, size)
    period = np.maximum(2 * span, 1.0)
    turns = np.floor((point - low) / period + 0.5) * period
    within = point - low - turns
    return np.abs(within) + low, np.where(within < 0, -1.0, 1.0), np.where(within < 0, turns + 2 * low, -turns)


def placed(aligned: bool, convention: Convention, bits: int, coordinate: Traced, pixels: Traced) -> Placed:
    """Return where a grid's coordinate lies along an axis of so many `pixels`. Reals have 32 or 64 `bits`."""
    size = cast(pixels, REAL)
    scale, half = ((size - 1) * 0.5, 0.0) if aligned else (size * 0.5, 0.5)
    point = apply("fma", coordinate + 1, scale, -half)
    middle = scale - half  # where a coordinate of 0 lies
    if convention.padding == "reflection":
        point, sign, shift = _reflected(point, size, aligned)
        scale, middle = sign * scale, sign * middle + shift
    if convention.padding:  # two pixels out, a bicubic sample reads the edge alone
        low, high = (0.0, size - 1) if convention.folds else (-2.0, size + 1)
        is_free, edge = (low < point) & (point < high), np.where(point > low, high, low)
        point, scale, middle = (np.where(is_free, *pair) for pair in ((point, edge), (scale, 0.0), (middle, edge)))
    is_near = np.abs(coordinate) < np.inf if convention.padding else np.abs(point) < SIDE_LIMIT
    whole = np.floor(point := np.where(is_near, point, FAR))
    fraction: Traced = point - whole
    if convention.to_even:
        whole, fraction = apply("round", point), 0.0
    elif bits == 32:
        fraction = apply("fma", coordinate, scale, middle - whole)
        fraction = np.where(fraction > 0, np.where(fraction < _ALMOST_ONE, fraction, _ALMOST_ONE), 0.0)
    return Placed(whole, fraction, scale, is_near)


class Line(NamedTuple):
    """A line has the pixels that a sample reads along one axis."""

    indices: tuple[Traced, ...]  # after the border
    inside: tuple[Traced, ...]  # a pixel that is not reads zero
    weights: tuple[Traced, ...]
    slopes: tuple[Traced, ...]  # of the weights, by the given coordinate
    state: Traced
    parameter_slopes: tuple[Traced, ...]  # of the weights, if the rule has a parameter


def line(
    rule: Rule,
    frame: Frame | None,
    axis: int,
    bits: int,
    coordinate: Traced,
    shift: Traced,
    size: Traced,
    parameter: Traced = None,
) -> Line:
    """Return the line of a point that is displaced by a whole `shift`."""
    if frame:
        whole, fraction, scale, is_near = placed(frame.aligned, frame.conventions[axis], bits, coordinate, size)
        centre = shift + cast(whole, INT32)
        around = around_pixel(rule, axis, centre, fraction, size, is_near, np.isnan(coordinate), parameter)
    else:
        around, scale = neighbours(rule, axis, shift, coordinate, size, parameter), None
    slopes = rule.weights(axis, around.fraction, parameter, BY_POINT)
    by_parameter = rule.weights(axis, around.fraction, parameter, BY_PARAMETER) if rule.has_parameter else ()
    return Line(
        around.indices,
        around.inside,
        tuple(cast(each, REAL) for each in around.weights),
        tuple(cast(each if scale is None else each * scale, REAL) for each in slopes),
        np.where(around.is_nan, UNDEFINED, np.where(around.touches, TOUCHES, OUTSIDE)),
        tuple(cast(each, REAL) for each in by_parameter),
    )


def state_of(lines: list[Line]) -> Traced:
    """Return a sample's state, which is `UNDEFINED` or more if it is NaN."""
    return functools.reduce(operator.mul, (each.state for each in lines))


@functools.lru_cache(maxsize=64)
def placing_graph(aligned: bool, convention: Convention) -> Graph:
    """Return the graph from a grid's (coordinate, size) to where it is `Placed`, for arrays, which round twice."""
    return trace("placed", functools.partial(placed, aligned, convention, 64), REAL, REAL)
