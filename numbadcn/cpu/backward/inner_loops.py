"""The backward pass's two inner loops in vector instructions: over a tile's pixels, and a piece of their channels.

A tile's columns are panels of (TILE, PANEL_BYTES). A `piece` is (the tile's address, the bytes into a row, the
values in a vector, the vectors). `corners` is (their pixels' numbers, their weights, how many, the tile's pixels),
with a row of TILE for each corner. `rows` is (the piece's address in pixel 0, the bytes from one pixel to the next).
"""

import functools
from collections.abc import Iterator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbadcn.cpu.forward.product import PANEL_BYTES
from numbadcn.cpu.runtime.vectors import TILE, VECTOR_BYTES, Emitter, Value, bytes_of, helper

_QUAD, _PAIR = types.UniTuple(types.int64, 4), types.UniTuple(types.int64, 2)
_long = cgutils.intp_t


@helper
def widest(like: Value, place_bytes: Value, count: Value) -> Value:
    """The values in the widest vector that fits `count`, and that is aligned to a place in a row."""
    lanes = VECTOR_BYTES // bytes_of(like)
    while lanes > 1 and (lanes == 2 or lanes > count or place_bytes % (lanes * bytes_of(like))):
        lanes //= 2
    return lanes


class _Sample:
    """Emits the loops' bodies, for one width of vector and a number of corners."""

    def __init__(self, v: Emitter, piece: list[Any], corners: list[Any], count: int, pixel: Any) -> None:
        self.v, self._piece, self.pixel, builder = v, piece, pixel, v.builder
        self.places = [builder.add(pixel, _long(corner * TILE)) for corner in range(count)]
        numbers = (v.load(corners[0], builder.mul(at, _long(4)), kind=cgutils.int32_t) for at in self.places)
        self.numbers = [builder.sext(number, _long) for number in numbers]
        weights = (v.load(corners[1], builder.mul(at, _long(v.item_bytes)), kind=v.scalar) for at in self.places)
        self.weights = list(map(v.splat, weights))

    def pixels(self, rows: list[Any], exists: list[Any], otherwise: Any) -> list[Any]:
        builder = self.v.builder
        found = (builder.add(rows[0], builder.mul(number, rows[1])) for number in self.numbers)
        return [builder.select(*each, otherwise) for each in zip(exists, found, strict=True)]

    def vectors(self) -> Iterator[tuple[Any, Any]]:
        """The bytes into a pixel's piece, and into the tile."""
        builder = self.v.builder
        with cgutils.for_range(builder, self._piece[3]) as step:
            skip = builder.mul(step.index, _long(self.v.vector.count * self.v.item_bytes))
            place = builder.add(self._piece[1], skip)
            panel = builder.mul(builder.and_(place, _long(-PANEL_BYTES)), _long(TILE - 1))
            yield skip, builder.add(builder.add(panel, place), builder.mul(self.pixel, _long(PANEL_BYTES)))


def _samples(builder: Any, scalar: Any, piece: Any, corners: Any) -> Iterator[_Sample]:
    """Emit the caller's loop body for each width of vector and for 1 and 4 corners, and run the one that fits."""
    piece, corners = (cgutils.unpack_tuple(builder, each) for each in (piece, corners))
    end, most = builder.append_basic_block(), VECTOR_BYTES // Emitter(builder, scalar, 1).item_bytes
    switch = builder.switch(builder.add(builder.mul(piece[2], _long(8)), corners[2]), end)
    for lanes in (lanes for lanes in (16, 8, 4, 1) if lanes <= most):
        for count in (1, 4):
            switch.add_case(_long(8 * lanes + count), block := builder.append_basic_block())
            builder.position_at_end(block)
            with cgutils.for_range(builder, corners[3]) as pixel:
                yield _Sample(Emitter(builder, scalar, lanes), piece, corners, count, pixel.index)
            builder.branch(end)
    builder.position_at_end(end)


@intrinsic
def blend_and_dot(
    typing_context: Any, like: Any, piece: Any, corners: Any, rows: Any, zeros: Any, columns: Any, fresh: Any, dots: Any
) -> Any:
    """Add the corners' blend to `columns`, or to zero if `fresh`; and add each corner times the piece to its `dots`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        like_value, piece, corners, rows, zeros, columns, fresh, dots = values
        rows, grads = cgutils.unpack_tuple(builder, rows), builder.extract_value(piece, 0)
        for sample in _samples(builder, like_value.type, piece, corners):
            v, exists = sample.v, [builder.icmp_signed(">=", number, _long(0)) for number in sample.numbers]
            sources = sample.pixels(rows, exists, zeros)
            sums = [cgutils.alloca_once_value(builder, v.vector(None)) for _ in sources]
            for skip, place in sample.vectors():
                grad, blend = v.load(grads, place), cgutils.alloca_once_value(builder, v.vector(None))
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

    return types.void(like, _QUAD, _QUAD, _PAIR, types.int64, types.int64, types.boolean, types.int64), emit


@intrinsic
def scatter_add(
    typing_context: Any, like: Any, piece: Any, corners: Any, rows: Any, input_chunk: Any, spare: Any
) -> Any:
    """Add the piece, times their weights, to the corners in a `input_chunk` of (first pixel, count). Others go to `spare`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        like_value, piece, corners, rows, input_chunk, spare = values
        rows, input_chunk, grads = (
            *(cgutils.unpack_tuple(builder, each) for each in (rows, input_chunk)),
            builder.extract_value(piece, 0),
        )
        for sample in _samples(builder, like_value.type, piece, corners):
            v, inside = (
                sample.v,
                [
                    builder.icmp_unsigned("<", builder.sub(each, input_chunk[0]), input_chunk[1])
                    for each in sample.numbers
                ],
            )
            with builder.if_then(functools.reduce(builder.or_, inside)):
                targets = sample.pixels(rows, inside, spare)
                for skip, place in sample.vectors():
                    grad = v.load(grads, place)
                    for target, weight in zip(targets, sample.weights, strict=True):
                        v.store(v.fma(grad, weight, v.load(target, skip)), target, skip)

    return types.void(like, _QUAD, _QUAD, _PAIR, _PAIR, types.int64), emit
