"""Blends the samples of a wide rule along x and then along the other axes, with the sums in registers.

A strip is one row of a cell's corners along x. The tables have a row for each strip and then for each column, where a
narrow rule's have one for each corner. A corner's address is its strip's plus its column's, and its weight is theirs
multiplied.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from numbadcn.cpu.runtime import machine
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.rowwise import compile_module, entry_function
from numbadcn.cpu.runtime.vectors import TILE, Emitter, Value
from numbadcn.sampling.corners import Neighbours, over_corners
from numbadcn.sampling.tracing import Traced

MOST_STRIPS = 16  # of a cell

_long = cgutils.intp_t


def _substituted(own: Neighbours, step: Traced) -> tuple[list[Traced], list[Traced]]:
    """Return the places and the weights along one axis. A pixel that is absent has a present one's place, and weighs 0.

    The sample depends on that pixel anyway, so a value that is not finite reaches nothing more.
    """
    present = own.indices[0]
    for has, index in zip(own.inside[1:], own.indices[1:], strict=True):
        present = np.where(has, index, present)
    places = [np.where(has, index, present) * step for has, index in zip(own.inside, own.indices, strict=True)]
    return places, [np.where(has, weight, 0.0) for has, weight in zip(own.inside, own.weights, strict=True)]


def strips_and_columns(
    axes: Sequence[tuple[Neighbours, Traced]], start: Traced, scale: Traced, exists: Traced, zeros: Traced
) -> tuple[tuple[Traced, ...], tuple[Traced, ...]]:
    """Trace a cell's places and weights, from its neighbours and its step along each of its `axes`.

    Places count from `start`, and weights have a `scale`. Unless the sample `exists`, every corner lies at `zeros`.
    """
    exists = functools.reduce(operator.and_, (functools.reduce(operator.or_, own.inside) for own, _ in axes), exists)
    places, weights = zip(*(_substituted(*each) for each in axes), strict=True)
    strips = (np.where(exists, each, zeros) for each in over_corners(operator.add, start, places[:-1]))
    columns = (np.where(exists, each, 0) for each in places[-1])
    return (*strips, *columns), (*over_corners(operator.mul, scale, weights[:-1]), *weights[-1])


def _blend_pixels(v: Emitter, strips: int, width: int, column_pitch: int, skips: list[Value]) -> None:
    """Emit the loop over the pixels, for the vectors of channels that lie at these `skips` in bytes."""
    builder = v.builder
    columns, places, weights, adds, _, pixels = builder.function.args
    for pixel in v.over(pixels):

        def entry(row: Value, pixel: Value = pixel) -> tuple[Value, Value]:
            at = builder.add(v.times(row, TILE), pixel)
            weight = v.load(weights, v.times(at, v.item_bytes), kind=v.scalar)
            return v.load(places, v.times(at, 8), kind=_long), v.splat(weight)

        along_x, totals = [entry(_long(strips + at)) for at in range(width)], [v.vector(None)] * len(skips)
        for number in range(strips):
            strip, factor = entry(_long(number))
            for at, skip in enumerate(skips):
                (value, weight), *later = ((v.load(strip, skip, place), weight) for place, weight in along_x)
                part = functools.reduce(lambda part, term: v.fma(*term, part), later, builder.fmul(value, weight))
                totals[at] = v.fma(part, factor, totals[at])
        target = v.at(columns, v.times(pixel, column_pitch * v.item_bytes))
        with builder.if_else(builder.icmp_signed("!=", adds, _long(0)), likely=False) as branches:
            for branch, is_later in zip(branches, (True, False), strict=True):
                with branch:
                    for total, skip in zip(totals, skips, strict=True):
                        v.store(builder.fadd(v.load(target, skip), total) if is_later else total, target, skip)


@functools.cache
def blend_code(strips: int, width: int, item_bytes: int, column_pitch: int) -> machine.Code:
    """Return `f(columns, places, weights, adds, channels, pixels)` for `vectors.call`, which blends one cell.

    It writes or `adds` to a row of the columns for each pixel. Those rows are `column_pitch` values apart.
    """
    builder, scalar = entry_function([_long] * 6), ir.DoubleType() if item_bytes == 8 else ir.FloatType()
    channels, done, lanes = builder.function.args[4], _long(0), VECTOR_BYTES // item_bytes
    for count, own in [(4, lanes), *((1, each) for each in (16, 8, 4, 1) if each <= lanes)]:
        v, stop = Emitter(builder, scalar, own), builder.and_(channels, _long(-count * own))
        for first in v.over(stop, count * own, done):
            skips = [v.times(builder.add(first, _long(at * own)), item_bytes) for at in range(count)]
            _blend_pixels(v, strips, width, column_pitch, skips)
        done = stop
    builder.ret_void()
    return compile_module(builder.module, optimise=True)
