"""Fills a thread's tables for one tap of a tile: where the entries of each point's patch lie, and what they weigh.

A patch has the pixels that all of a point's displaced samples read. With no displacements, those are its corners.
Every table has rows of TILE. An axis that the input lacks has one entry, of weight 1.
"""

import functools
import itertools
import math
import operator
from typing import NamedTuple

import numpy as np
from numba import float64, int32

from numbadcn.core.geometry import round_up
from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.machine import Code
from numbadcn.cpu.runtime.memory import FLOAT64, fill, read_run
from numbadcn.cpu.runtime.rowwise import compile_rowwise
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, call, convert, pointer, vectorise_freely
from numbadcn.cpu.warping.loops import TOGETHER
from numbadcn.cpu.warping.strips import outcome
from numbadcn.problems.warping import Warp
from numbadcn.sampling.corners import over_corners
from numbadcn.sampling.frames import OUTSIDE, TOUCHES, Frame, line
from numbadcn.sampling.graph import INT32, REAL
from numbadcn.sampling.rules import Rule
from numbadcn.sampling.tracing import Traced, trace

INDEX_ROW, WIDE_ROW = 4 * TILE, 8 * TILE  # in bytes
_MOST_DIRECT = 64  # corners for which code is written out


class Axis(NamedTuple):
    """An axis says how a patch lies along z, y or x. Its last four fields are tables, as bytes into the scratch."""

    code: int  # the address of the compiled line, or 0 if the input lacks the axis or the patch has code of its own
    size: int
    step: int  # in places
    origin: int  # the place of index 0
    radius: int
    dilation: int
    width: int
    gap: int  # in entries, from one displacement to the next
    entries: int
    places: int
    states: int  # a row for each displacement
    weights: int
    slopes: int  # of the weights by the point, and then by any parameter


class Patch(NamedTuple):
    """A patch has its three axes. Its last fields are tables, as bytes into the scratch."""

    z: Axis
    y: Axis
    x: Axis
    code: int  # the address of code that finds the places and the weights in one pass; or 0 if there is none
    entries: int
    corners: int  # of one sample
    displacements: int
    is_split: bool  # the points are float64, and the sums are narrower
    variables: int  # 2 if the rule has a parameter, and else 1
    axes: int  # that the input has
    coordinates: int  # a row for each variable of each axis
    wide: int  # the weights and the slopes in float64, if the points are split
    places: int
    values: int  # of each entry: its weight, or its dot product
    factors: int  # of each corner: its weight, or that weight's slope
    rows: int  # six, for a kernel's own use
    end: int


@functools.lru_cache(maxsize=256)
def _line_code(rule: Rule, frame: Frame | None, axis: int, item_bytes: int, slopes: bool) -> Code:
    def along(shared: tuple[Traced, ...], variables: tuple[Traced, ...]) -> tuple[tuple[Traced, ...], ...]:
        """A sample at exactly -1 is outside, but its slope has corners."""
        shift, size, step, origin = shared
        own = line(rule, frame, axis, 8 * item_bytes, variables[0], shift, size, *variables[1:])
        is_read = True if slopes else own.state != OUTSIDE
        places = tuple(np.where(has & is_read, origin + at * step, -1) for at, has in zip(*own[:2], strict=True))
        return places, (own.state,), own.weights, own.slopes + own.parameter_slopes if slopes else ()

    return compile_rowwise(trace("line", along, (INT32,) * 4, (REAL,) * len(rule.variables)), item_bytes)


@functools.lru_cache(maxsize=128)
def _weights_code(rule: Rule, frame: Frame | None, moved: tuple[int, ...], item_bytes: int) -> Code:
    def weigh(shared: Traced, variables: Traced, mask: Traced) -> tuple[tuple[Traced, ...], ...]:
        """The `variables` have a coordinate and any parameter for each axis, from x outward."""
        lines, places = [], []
        for axis in moved:
            (size, step, origin), (point, *rest) = shared[axis], variables[2 - axis]
            lines.append(line(rule, frame, axis, 8 * item_bytes, point, 0, size, *rest))
            places.append([origin + index * step for index in lines[-1].indices])
        touches, is_nan = outcome(lines)
        exist = over_corners(operator.and_, touches, [each.inside for each in lines])
        found = tuple(np.where(*each, -1) for each in zip(exist, over_corners(operator.add, 0, places), strict=True))
        weights = over_corners(operator.mul, mask, [each.weights for each in lines])
        return found, weights, (np.where(is_nan, np.nan, 0 * mask),)

    variables = ((REAL,) * len(rule.variables),) * len(moved)
    return compile_rowwise(trace("weigh", weigh, ((INT32,) * 3,) * 3, variables, REAL), item_bytes)


def patch_of(problem: Warp, like: np.floating, is_wide: bool, steps: tuple[int, ...], slopes: bool) -> Patch:
    """Describe the patches in an input whose places are `steps` apart. The points may be float64, and so `is_wide`."""
    taps, ends, axes = problem.operation.taps, itertools.count(0, WIDE_ROW), []

    def take(rows: int, item_bytes: int = like.itemsize) -> int:
        return min(itertools.islice(ends, math.ceil(rows * item_bytes / 8)))

    variables, is_split = len(taps.rule.variables), is_wide and like.itemsize < 8
    is_direct = not (slopes or is_split) and problem.displacements.total == 1 and taps.corners <= _MOST_DIRECT
    sides = zip(taps.window.in_3d().size, steps, *problem.displacements, problem.widths, problem.patch, strict=True)
    for axis, (size, step, radius, dilation, width, entries) in enumerate(sides):
        has_line = axis in taps.moved and not is_direct
        code = has_line and _line_code(taps.rule, problem.frame, axis, 8 if is_wide else like.itemsize, slopes)
        geometry = size, step, max(-step * (size - 1), 0), radius, dilation, width, min(dilation, width), entries
        own = take(entries, 4), take(2 * radius + 1, 4), take(width), take(variables * width)
        axes.append(Axis(code or 0, *geometry, *own))
    entries, corners, padded = math.prod(problem.patch), taps.corners, round_up(math.prod(problem.patch), TOGETHER)
    lines = take(3 * variables, 8), take((1 + variables) * max(problem.widths), 8)
    tables = *lines, take(padded, 4), take(padded), take(corners), take(6)
    counts = entries, corners, problem.displacements.total, is_split, variables, len(taps.moved)
    code = is_direct and _weights_code(taps.rule, problem.frame, taps.moved, like.itemsize)
    return Patch(axes[0], axes[1], axes[2], code or 0, *counts, *tables, next(ends))


@helper
def row(like: Value, table: Value, number: Value) -> Value:
    return pointer(like, table + number * TILE * bytes_of(like))


@helper
@never_inlined
def begin(like: Value, scratch: Value, patch: Value) -> None:
    """Clear a thread's tables, as what lies past a tile's last pixel could be subnormal, and fill in what is fixed."""
    fill(int32(0), scratch, patch.end // 4, int32(0))
    fill(int32(0), scratch + patch.places + patch.entries * INDEX_ROW, -patch.entries % TOGETHER * TILE, int32(-1))
    for axis in (patch.z, patch.y):
        fill(int32(0), scratch + axis.states, TILE, int32(TOUCHES))
        fill(like, scratch + axis.weights, TILE, convert(like, 1))


@helper
@never_inlined
def _find_line(like: Value, scratch: Value, patch: Value, axis: Value, sources: Value, pixels: Value) -> None:
    coordinates, weights, slopes = scratch + patch.coordinates, scratch + axis.weights, scratch + axis.slopes
    for variable in range(patch.variables):
        source, step, kind = sources[1] if variable else sources[0]
        if patch.is_split:
            read_run(float64(0), coordinates + variable * WIDE_ROW, source, step, pixels, kind)
        else:
            read_run(like, coordinates + variable * TILE * bytes_of(like), source, step, pixels, kind)
    if patch.is_split:
        weights, slopes = scratch + patch.wide, scratch + patch.wide + axis.width * WIDE_ROW
    for number in range(2 * axis.radius + 1):
        places, states = axis.places + number * axis.gap * INDEX_ROW, axis.states + number * INDEX_ROW
        shared = (number - axis.radius) * axis.dilation, axis.size, axis.step, axis.origin
        call(axis.code, (shared, coordinates, scratch + places, scratch + states, weights, slopes, TILE))
    if patch.is_split:
        read_run(like, scratch + axis.weights, weights, 8, axis.width * TILE, FLOAT64)
        read_run(like, scratch + axis.slopes, slopes, 8, patch.variables * axis.width * TILE, FLOAT64)


@helper
def _join(places: Value, z: Value, y: Value, x: Value) -> None:
    vectorise_freely()
    for at in range(TILE):
        places[at] = int32(z[at] + y[at] + x[at]) | int32(z[at] | y[at] | x[at]) >> 31


@helper
@never_inlined
def find_places(like: Value, scratch: Value, patch: Value, points: Value, parameter: Value, pixels: Value) -> None:
    """Fill the axes' tables and the places, from a tile's `points` and any `parameter`.

    Each of those is the address of its x, its step, its kind, and the bytes from one axis to the next.
    """
    word, entry = int32(0), 0
    for back in range(3):
        axis = (patch.x, patch.y, patch.z)[back]
        if axis.code:
            own = parameter[0] - back * parameter[3], parameter[1], parameter[2]
            _find_line(like, scratch, patch, axis, ((points[0] - back * points[3], points[1], points[2]), own), pixels)
    for i in range(patch.z.entries):
        for j in range(patch.y.entries):
            z, y = row(word, scratch + patch.z.places, i), row(word, scratch + patch.y.places, j)
            for k in range(patch.x.entries):
                _join(row(word, scratch + patch.places, entry), z, y, row(word, scratch + patch.x.places, k))
                entry += 1


@helper
def find_weights(
    like: Value, scratch: Value, patch: Value, points: Value, parameter: Value, masks: Value, pixels: Value
) -> None:
    """Fill the places, the values and the first of the `rows` by the patch's own code, as `find_places` takes them."""
    target, (z, y, x) = scratch + patch.coordinates, patch[:3]
    for back in range(patch.axes):
        for variable in range(patch.variables):
            source, step, kind, axis = parameter if variable else points
            read_run(like, target, source - back * axis, step, pixels, kind)
            target += TILE * bytes_of(like)
    shared = (z.size, z.step, z.origin), (y.size, y.step, y.origin), (x.size, x.step, x.origin)
    tables = scratch + patch.places, scratch + patch.values, scratch + patch.rows
    call(patch.code, (shared, scratch + patch.coordinates, masks, tables, pixels))


@helper
def _multiply(product: Value, z: Value, y: Value, x: Value) -> None:
    vectorise_freely()
    for at in range(TILE):
        product[at] = z[at] * y[at] * x[at]


@helper
@never_inlined
def find_factors(like: Value, scratch: Value, patch: Value, differentiated: Value, by: Value) -> None:
    """Fill the factors with each corner's weight, or with its slope along an axis from 0 for z, if that is not -1.

    The slope is `by` the point or the parameter.
    """
    (z, y, x), skipped, corner = patch[:3], by * TILE * bytes_of(like), 0
    along_z = scratch + (z.slopes + z.width * skipped if differentiated == 0 else z.weights)
    along_y = scratch + (y.slopes + y.width * skipped if differentiated == 1 else y.weights)
    along_x = scratch + (x.slopes + x.width * skipped if differentiated == 2 else x.weights)
    for i in range(patch.z.width):
        for j in range(patch.y.width):
            for k in range(patch.x.width):
                product = row(like, scratch + patch.factors, corner)
                _multiply(product, row(like, along_z, i), row(like, along_y, j), row(like, along_x, k))
                corner += 1


@helper
@never_inlined
def find_states(scratch: Value, patch: Value, displacement: Value, states: Value) -> Value:
    """Fill a row with the `states` of one displacement's samples, and return the entry of their first corner."""
    (z, y, x), word, i, j, k = patch[:3], int32(0), 0, 0, 0
    if displacement:
        rest, k = divmod(displacement, 2 * x.radius + 1)
        i, j = divmod(rest, 2 * y.radius + 1)
    along = row(word, scratch + z.states, i), row(word, scratch + y.states, j), row(word, scratch + x.states, k)
    _multiply(states, along[0], along[1], along[2])
    return (i * z.gap * y.entries + j * y.gap) * x.entries + k * x.gap


@helper
def _add_products(sums: Value, a: Value, b: Value) -> None:
    vectorise_freely()
    for at in range(TILE):
        sums[at] += a[at] * b[at]


@helper
@never_inlined
def meet_corners(like: Value, scratch: Value, patch: Value, first: Value, own: Value, spreads: Value) -> None:
    """Add a sample's `own` row, times each corner's factor, to the corner's value if it `spreads`; or the reverse."""
    corner = 0
    for i in range(patch.z.width):
        for j in range(patch.y.width):
            for k in range(patch.x.width):
                value = row(like, scratch + patch.values, first + (i * patch.y.entries + j) * patch.x.entries + k)
                factor, corner = row(like, scratch + patch.factors, corner), corner + 1
                _add_products(value if spreads else own, own if spreads else value, factor)
