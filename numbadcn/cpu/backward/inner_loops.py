"""Emits the backward pass's two inner loops, over a tile's pixels and a piece of their channels, in vectors.

A tile's columns are panels of (TILE, PANEL_BYTES). `rows` are the piece's channels in each of the input's pixels.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbadcn.cpu.runtime.compiler import helper
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.vectors import PANEL_BYTES, TILE, Emitter, Value, bytes_of
from numbadcn.cpu.samplers.batch import Rows

_long = cgutils.intp_t
_AHEAD = 6  # samples, from one that is in hand to one that is prefetched


class Piece(NamedTuple):
    """A piece is some adjacent channels in the columns' gradient."""

    tile: int  # its address
    place: int  # the bytes into a row
    lanes: int  # of a vector
    vectors: int


class Corners(NamedTuple):
    """`Corners` locates the corners of a tile's samples. Each has a row of TILE `numbers` and one of `weights`."""

    numbers: int  # of the input's pixels
    weights: int
    used: int  # 1 or 4
    pixels: int
    prefetches: bool  # it pays where taps are summed; a convolution's find their pixels in cache


class Span(NamedTuple):
    """A span is a range of the input's pixels, by number."""

    start: int
    stop: int


@helper
def widest(like: Value, place_bytes: Value, count: Value) -> Value:
    """Return the lanes of the widest vector that fits `count` values, and that is aligned to a place in a row."""
    lanes = VECTOR_BYTES // bytes_of(like)
    while lanes > 1 and (lanes == 2 or lanes > count or place_bytes % (lanes * bytes_of(like))):
        lanes //= 2
    return lanes


def _members(builder: ir.IRBuilder, *records: tuple[Any, Any]) -> list[Any]:
    """Return, for each (class, LLVM tuple), an instance of that class with LLVM values in its fields."""
    return [kind(*cgutils.unpack_tuple(builder, value)) for kind, value in records]


class _Sample:
    """Emits the loops' bodies, for one width of vector and a number of corners."""

    def __init__(self, v: Emitter, piece: Piece, corners: Corners, count: int, pixel: Any) -> None:
        self.v, self._piece, self._corners, self.pixel, builder = v, piece, corners, pixel, v.builder
        self.places = [builder.add(pixel, _long(corner * TILE)) for corner in range(count)]
        numbers = (v.load(corners.numbers, builder.mul(at, _long(4)), kind=cgutils.int32_t) for at in self.places)
        self.numbers = [builder.sext(number, _long) for number in numbers]
        weights = (v.load(corners.weights, builder.mul(at, _long(v.item_bytes)), kind=v.scalar) for at in self.places)
        self.weights = list(map(v.splat, weights))

    def pixels(self, rows: Rows, exists: list[Any], otherwise: Any) -> list[Any]:
        builder = self.v.builder
        found = (builder.add(rows.start, builder.mul(number, rows.pixel_bytes)) for number in self.numbers)
        return [builder.select(*each, otherwise) for each in zip(exists, found, strict=True)]

    def prefetch(self, rows: Rows) -> None:
        """Prefetch the first two cache lines of a later sample's corners."""
        v, builder = self.v, self.v.builder
        with builder.if_then(self._corners.prefetches):
            later = builder.mul(builder.urem(builder.add(self.pixel, _long(_AHEAD)), _long(TILE)), _long(4))
            for corner in range(len(self.places)):
                number = v.load(self._corners.numbers, later, 4 * corner * TILE, kind=cgutils.int32_t)
                start = builder.add(rows.start, builder.mul(builder.sext(number, _long), rows.pixel_bytes))
                v.prefetch(start)
                v.prefetch(start, 64)

    def vectors(self) -> Iterator[tuple[Any, Any]]:
        """Emit a loop over the piece's vectors, and yield the bytes into a pixel's piece and into the tile."""
        builder = self.v.builder
        with cgutils.for_range(builder, self._piece.vectors) as step:
            skip = builder.mul(step.index, _long(self.v.vector.count * self.v.item_bytes))
            place = builder.add(self._piece.place, skip)
            panel = builder.mul(builder.and_(place, _long(-PANEL_BYTES)), _long(TILE - 1))
            yield skip, builder.add(builder.add(panel, place), builder.mul(self.pixel, _long(PANEL_BYTES)))


def _samples(builder: ir.IRBuilder, scalar: Any, piece: Piece, corners: Corners) -> Iterator[_Sample]:
    """Emit the caller's loop body for each width of vector and for 1 and 4 corners, and run the one that fits."""
    end, most = builder.append_basic_block(), VECTOR_BYTES // Emitter(builder, scalar, 1).item_bytes
    switch = builder.switch(builder.add(builder.mul(piece.lanes, _long(8)), corners.used), end)
    for lanes in (lanes for lanes in (16, 8, 4, 1) if lanes <= most):
        for count in (1, 4):
            switch.add_case(_long(8 * lanes + count), block := builder.append_basic_block())
            builder.position_at_end(block)
            with cgutils.for_range(builder, corners.pixels) as pixel:
                yield _Sample(Emitter(builder, scalar, lanes), piece, corners, count, pixel.index)
            builder.branch(end)
    builder.position_at_end(end)


@intrinsic
def blend_and_dot(
    typing_context: Any, like: Any, piece: Any, corners: Any, rows: Any, zeros: Any, columns: Any, fresh: Any, dots: Any
) -> Any:
    """Add the corners' blend to `columns`, or to zero if `fresh`; and add each corner times the piece to its `dots`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        like_value, piece, corners, rows, zeros, columns, fresh, dots = values
        piece, corners, rows = _members(builder, (Piece, piece), (Corners, corners), (Rows, rows))
        for sample in _samples(builder, like_value.type, piece, corners):
            v, exists = sample.v, [builder.icmp_signed(">=", number, _long(0)) for number in sample.numbers]
            sample.prefetch(rows)
            sources = sample.pixels(rows, exists, zeros)
            sums = [cgutils.alloca_once_value(builder, v.vector(None)) for _ in sources]
            for skip, place in sample.vectors():
                grad, blend = v.load(piece.tile, place), cgutils.alloca_once_value(builder, v.vector(None))
                with builder.if_then(builder.not_(fresh), likely=False):
                    builder.store(v.load(columns, place), blend)
                blend = builder.load(blend)
                for source, weight, total in zip(sources, sample.weights, sums, strict=True):
                    blend = v.fma(corner := v.load(source, skip), weight, blend)
                    builder.store(v.fma(corner, grad, builder.load(total)), total)
                v.store(blend, columns, place)
            for total, at in zip(v.totals(list(map(builder.load, sums))), sample.places, strict=True):
                dot_at = v.at(dots, builder.mul(at, _long(v.item_bytes)))
                v.store(builder.fadd(total, v.load(dot_at, kind=v.scalar)), dot_at)

    return types.void(like, piece, corners, rows, types.int64, types.int64, types.boolean, types.int64), emit


@intrinsic
def scatter_add(typing_context: Any, like: Any, piece: Any, corners: Any, rows: Any, owned: Any, spare: Any) -> Any:
    """Add the piece, times their weights, to the corners in the `owned` span. For the others it goes to `spare`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        like_value, *records, spare = values
        piece, corners, rows, owned = _members(builder, *zip((Piece, Corners, Rows, Span), records, strict=True))
        length = builder.sub(owned.stop, owned.start)
        for sample in _samples(builder, like_value.type, piece, corners):
            v = sample.v
            inside = [builder.icmp_unsigned("<", builder.sub(each, owned.start), length) for each in sample.numbers]
            with builder.if_then(functools.reduce(builder.or_, inside)):
                sample.prefetch(rows)
                targets = sample.pixels(rows, inside, spare)
                for skip, place in sample.vectors():
                    grad = v.load(piece.tile, place)
                    for target, weight in zip(targets, sample.weights, strict=True):
                        v.store(v.fma(grad, weight, v.load(target, skip)), target, skip)

    return types.void(like, piece, corners, rows, owned, types.int64), emit
