"""Turns a task's points into samples, and its corners' dot products into derivatives: by the mask, the points and
any parameter.
"""

import functools
import math
import operator
from typing import NamedTuple

import numba
import numpy as np
from numba import cuda, int32

from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.rule import traced
from numbadcn.cuda.kernels.warping.arrays import address, mask_reader, reader, writer
from numbadcn.cuda.records.warping import Access, Sampling
from numbadcn.sampling.corners import contracted, over_corners
from numbadcn.sampling.frames import OUTSIDE, UNDEFINED, line, state_of
from numbadcn.sampling.graph import BOOL, INT32, REAL
from numbadcn.sampling.tracing import Traced, apply, cast

_ZYX = (INT32,) * 3


class Point(NamedTuple):
    """A point has its coordinates in the given order. One in float64 may have had its whole pixels taken out."""

    coordinates: Value
    wholes: Value
    parameters: Value  # in the same order; or none, if the rule has none


class Sample(NamedTuple):
    """A sample has the corners of one cell. The first three fields have a member for each corner."""

    places: Value
    exist: Value  # whether each is read
    weights: Value
    factors: Value  # of the weights, along each axis
    slopes: Value  # of the factors
    state: Value
    parameter_slopes: Value  # of the factors


def _locating_type(config: Sampling) -> str:
    return "float64" if config.frame and config.points.dtype == "float64" else config.real


def _parameter_reader(config: Sampling) -> Function:
    """Return `read_parameter(work, task, tap)`, which gives a point's `parameters`."""
    axes, real, take = config.axes, getattr(numba, config.real), table_row(config.axes)
    read = reader(Access(config.real), axes)

    @device
    def read_parameter(work: Value, task: Value, tap: Value) -> Value:
        parameter, values = work.parameter[0], cuda.local.array(axes, real)
        read(values, address(parameter, task, tap), parameter.axis, True)
        return take(values, 0)

    return read_parameter if config.rule.has_parameter else device(lambda work, task, tap: ())


def _parameter_writer(config: Sampling) -> Function:
    """Return `write(work, task, tap, slopes)`, which stores the `slopes` that follow those by the point, if any."""
    axes, write = config.axes, writer(config.parameter_slopes, config.axes)

    @device
    def write_slopes(work: Value, task: Value, tap: Value, slopes: Value) -> None:
        write(address(work.parameter[1], task, tap), work.parameter[1].axis, slopes[axes:])

    return write_slopes if config.parameter_slopes else device(lambda work, task, tap, slopes: None)


def point_reader(config: Sampling) -> Function:
    """Return `read_point(work, task, tap)`, which gives a `Point`."""
    axes, real, read = config.axes, getattr(numba, _locating_type(config)), reader(config.points, config.axes)
    splits = config.points.dtype == "float64" != _locating_type(config)
    read_parameter = _parameter_reader(config)

    @device
    def read_point(work: Value, task: Value, tap: Value) -> Value:
        at, values, wholes = address(work.points, task, tap), cuda.local.array(3, real), cuda.local.array(3, int32)
        put(values, 0, (real(0), real(0), real(0)))
        put(wholes, 0, (0, 0, 0))
        if splits:
            for axis in range(axes):
                whole, rest = elements.load_point(at + axis * work.points.axis)
                wholes[axis], values[axis] = int32(whole), ptx.bits_float(rest)
        else:
            read(values, at, work.points.axis, True)
        return Point(
            (values[0], values[1], values[2]), (wholes[0], wholes[1], wholes[2]), read_parameter(work, task, tap)
        )

    return read_point


def locator(config: Sampling) -> Function:
    """Return `locate(work, point, displacement, cell)`, which gives a `Sample`."""
    cells, real, displaces = config.cells, _locating_type(config), config.displaces
    order = config.moved[::-1] if config.frame else config.moved

    def sample(point: tuple[tuple[Traced, ...], ...], along: tuple[tuple[Traced, ...], ...], cell: Traced) -> Sample:
        """A sample at exactly -1 is outside, but its slope has corners."""
        (coordinates, wholes, parameters), (shifts, sizes, steps), lines = point, along, {}
        for axis in config.moved:
            own = coordinates[order.index(axis)], shifts[axis] + wholes[order.index(axis)], sizes[axis]
            parameter = parameters[order.index(axis)] if parameters else None
            lines[axis] = line(config.rule, config.frame, axis, int(real[-2:]), *own, parameter)
        state = state_of([*lines.values()])
        indices, inside, factors, slopes = (
            tuple(cells.pick(cell, axis, own[field], filler) for axis, own in lines.items())
            for field, filler in enumerate((0, False, 0.0, 0.0))
        )
        terms = [[index * steps[axis] for index in own] for axis, own in zip(lines, indices, strict=True)]
        places = over_corners(operator.add, 0, [*terms[:-1], indices[-1]])
        exist = over_corners(functools.partial(apply, "and_"), True if config.has_slopes else state != OUTSIDE, inside)
        by_parameter = tuple(
            cells.pick(cell, axis, own.parameter_slopes, 0.0) for axis, own in lines.items() if config.parameter_slopes
        )
        return Sample(places, exist, over_corners(operator.mul, 1.0, factors), factors, slopes, state, by_parameter)

    point = (REAL,) * 3, _ZYX, (REAL,) * (config.axes * config.rule.has_parameter)
    find = traced(sample, real, point, (_ZYX,) * 3, INT32)

    @device
    def locate(work: Value, point: Value, displacement: Value, cell: Value) -> Value:
        z, y, x, radius, gaps = int32(0), int32(0), int32(0), work.radius, work.dilation
        if displaces:
            row, x = divide(displacement, work.across)
            z, y = divide(row, work.down)
            z, y, x = int32((z - radius.z) * gaps.z), int32((y - radius.y) * gaps.y), int32((x - radius.x) * gaps.x)
        return find(point, ((z, y, x), work.size, work.steps), cell)

    return locate


def _blender(config: Sampling) -> Function:
    """Return `blend(sample, dots, mask)`, which gives a cell's term of the dot product, and those of its slopes."""

    def blend(sample: tuple[Value, ...], dots: tuple[Traced, ...], mask: Traced) -> tuple[Value, ...]:
        """A far point's slope stays 0, whatever its mask is."""
        _, exist, _, factors, slopes, state, parameter_slopes = sample
        own = [np.where(*each, 0.0) for each in zip(exist, dots, strict=True)]
        by_point, by_parameter = (
            [contracted(own, (*factors[:at], each[at], *factors[at + 1 :])) for at in range(len(each))]
            for each in (slopes, parameter_slopes)
        )
        along = [
            [np.where(each != 0, each * mask, 0.0) if config.mask else each for each in kind][
                :: -1 if config.frame else 1
            ]
            for kind in (by_point, by_parameter)
        ]
        found = np.where(state == OUTSIDE, 0.0, contracted(own, factors)), *along[0], *along[1]
        value, *rest = (cast(np.where(state >= UNDEFINED, math.nan, each), REAL) for each in found)
        return value, tuple(rest)

    corners, by_axis = config.cells.corners, tuple((REAL,) * side for side in config.cells.sides[-config.axes :])
    sample = (INT32,) * corners, (BOOL,) * corners, (REAL,) * corners, by_axis, by_axis, INT32
    return traced(blend, config.real, (*sample, by_axis if config.parameter_slopes else ()), (REAL,) * corners, REAL)


def tap_taker(config: Sampling, find_dots: Function, shares_channels: bool) -> Function:
    """Return `take_tap(work, task, tap, point, first, step, own)`, which writes a tap's dots and slopes.

    It takes every `step`-th displacement from the `first`. `find_dots(dots, work, task, sample, mask, turn, own)` gives
    the dot products of a cell's corners, where `turn` numbers the cell. A team `shares_channels`, or displacements.
    """
    real, axes, cells, corners = getattr(numba, config.real), config.axes, config.cells.total, config.cells.corners
    read_mask, locate, blend = mask_reader(config), locator(config), _blender(config)
    has_dots, has_slopes, displaces = bool(config.dots), bool(config.slopes), config.displaces
    has_any_slopes, count = config.has_slopes, axes * (1 + bool(config.parameter_slopes))
    write_parameter_slopes = _parameter_writer(config)
    write_dot, write_slopes = writer(config.dots, 1), writer(config.slopes, axes)
    butterfly, slope_bits, dot_bits = ptx.butterfly(config.real), config.lane_bits, config.lane_bits * shares_channels

    @device
    def summed(values: Value, count: Value, bits: Value) -> Value:
        """Add some values over a team's lanes, and return whether this lane is the one to store them."""
        for bit in range(bits):
            for index in range(count):
                values[index] += butterfly(values[index], 1 << bit)
        return cuda.threadIdx.x & (1 << bits) - 1 == 0

    @device
    def take_tap(work: Value, task: Value, tap: Value, point: Value, first: Value, step: Value, own: Value) -> None:
        displacement = int32(first)
        dots, value = cuda.local.array(corners, real), cuda.local.array(1, real)
        slopes = cuda.local.array(count, real)
        terms = cuda.local.array(count, real)
        for axis in range(count):
            slopes[axis] = 0
        while displacement < (work.displacements if displaces else 1):
            mask, row = read_mask(work, task, tap, displacement), int32(tap * work.displacements + displacement)
            value[0] = 0
            for cell in range(cells):
                sample = locate(work, point, displacement, cell)
                find_dots(dots, work, task, sample, mask, row * cells + cell, own)
                term, by_axis = blend(sample, dots, mask)
                put(terms, 0, by_axis)
                value[0] += term
                for axis in range(count):
                    slopes[axis] += terms[axis]
            if has_dots and summed(value, 1, dot_bits) and task.exists:
                write_dot(address(work.dots, task, row), 0, value)
            displacement = int32(displacement + step)
        if has_any_slopes and summed(slopes, count, slope_bits) and task.exists:
            if has_slopes:
                write_slopes(address(work.slopes, task, tap), work.slopes.axis, slopes)
            write_parameter_slopes(work, task, tap, slopes)

    return take_tap
