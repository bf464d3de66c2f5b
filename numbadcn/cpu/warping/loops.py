"""Emits the loops that meet the input's channels, in vectors: gathering, taking dot products, and scattering.

Each goes through a tile's pixels and the entries of their patches. A vector runs along the channels, and the tile has a
row of them for each pixel.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.vectors import TILE, Emitter, Masked, Value

TOGETHER = 4  # the vectors, or the entries, that a loop has in hand. A table of places has whole sets of so many rows
NARROW = 4  # the lanes of a vector that adds to a few channels

_long, _int = cgutils.intp_t, cgutils.int32_t
_AHEAD = 8  # pixels, from one that is in hand to one whose entries are prefetched


class Work(NamedTuple):
    """`Work` locates all that a loop takes. The first two fields have a row of TILE for each entry of a patch."""

    places: int  # in int32, and -1 for an entry that reads zero
    values: int  # the entries' weights, or else their dot products
    entries: int
    pixels: int
    tile: int
    pitch: int  # the bytes of a row of the tile
    image: int  # its first channel, at place 0
    place_bytes: int
    channels: int


class _Loops:
    """Emits the parts that the loops share."""

    def __init__(self, builder: ir.IRBuilder, scalar: Value, work: Work, lanes: int = 0) -> None:
        self.builder, self.work, size = builder, work, Emitter(builder, scalar, 1).item_bytes
        self.v = Emitter(builder, scalar, lanes or VECTOR_BYTES // size)
        self.over, self.times = self.v.over, self.v.times

    def place_at(self, entry: Value, pixel: Value) -> Value:
        return self.v.at(self.work.places, self.times(entry, 4 * TILE), self.times(pixel, 4))

    def value_at(self, entry: Value, pixel: Value) -> Value:
        size = self.v.item_bytes
        return self.v.at(self.work.values, self.times(entry, size * TILE), self.times(pixel, size))

    def pixel_of(self, entry: Value, pixel: Value) -> tuple[Value, Value]:
        """Return whether an entry exists, and the address of its channels, or else that of place 0."""
        place = self.builder.sext(self.v.load(self.place_at(entry, pixel), kind=_int), _long)
        exists = self.builder.icmp_signed(">=", place, _long(0))
        skipped = self.times(self.builder.select(exists, place, _long(0)), self.work.place_bytes)
        return exists, self.v.at(self.work.image, skipped)

    def prefetch(self, pixel: Value) -> None:
        """Prefetch two cache lines at each entry of a later pixel, unless a patch is so large that it shares most."""
        builder, later = self.builder, self.builder.add(pixel, _long(_AHEAD))
        is_small = builder.icmp_signed("<=", self.work.entries, _long(8))
        with builder.if_then(builder.and_(is_small, builder.icmp_signed("<", later, self.work.pixels))):
            for entry in self.over(self.work.entries):
                self.v.prefetch(address := self.pixel_of(entry, later)[1])
                self.v.prefetch(address, 64)

    def channel_vectors(self, masks: bool = True) -> Iterator[tuple[Emitter, list[Value]]]:
        """Emit loops over the channels, and yield an emitter and the bytes to each of the vectors that are in hand."""
        builder, v, lanes, channels = self.builder, self.v, self.v.vector.count, self.work.channels
        done = _long(0)
        for count in (TOGETHER, 2, 1):
            stop = builder.and_(channels, _long(-count * lanes))
            for first in self.over(stop, count * lanes, done):
                yield v, [self.times(builder.add(first, _long(at * lanes)), v.item_bytes) for at in range(count)]
            done = stop
        if masks:
            with builder.if_then(builder.icmp_signed("<", done, channels)):
                yield Masked(v, builder.sub(channels, done)), [self.times(done, v.item_bytes)]

    def sums(self, count: int, first: Value = None) -> list[Value]:
        return [cgutils.alloca_once_value(self.builder, first or self.v.vector(None)) for _ in range(count)]

    def add_product(self, total: Value, a: Value, b: Value) -> None:
        self.builder.store(self.v.fma(a, b, self.builder.load(total)), total)


def _loop(emit: Callable[..., None], lanes: int = 0) -> Value:
    """Return `emit(loops, address)` as the intrinsic `f(like, work, address)`."""

    def lower(context: Value, builder: ir.IRBuilder, signature: Value, values: Value) -> None:
        emit(_Loops(builder, values[0].type, Work(*cgutils.unpack_tuple(builder, values[1])), lanes), values[2])

    return intrinsic(lambda typing_context, like, work, address: (types.void(like, work, types.int64), lower))


@_loop
def gather_rows(loops: _Loops, starts: Value) -> None:
    """Add the weighted entries to the tile, each sum from its pixel's value in the row of `starts`."""
    builder, v, work = loops.builder, loops.v, loops.work
    for pixel in loops.over(work.pixels):
        loops.prefetch(pixel)
        start = v.splat(v.load(starts, loops.times(pixel, v.item_bytes), kind=v.scalar))
        row = v.at(work.tile, loops.times(pixel, work.pitch))
        for own, skips in loops.channel_vectors():
            totals = loops.sums(len(skips), start)
            for entry in loops.over(work.entries):
                exists, source = loops.pixel_of(entry, pixel)
                with builder.if_then(exists, likely=True):
                    weight = v.splat(v.load(loops.value_at(entry, pixel), kind=v.scalar))
                    for total, skip in zip(totals, skips, strict=True):
                        loops.add_product(total, own.load(source, skip), weight)
            for total, skip in zip(totals, skips, strict=True):
                v.store(builder.fadd(v.load(row, skip), builder.load(total)), row, skip)


@_loop
def dot_rows(loops: _Loops, _: Value) -> None:
    """Set each entry's value to its dot product with the tile, or to 0 if it does not exist."""
    builder, v, work = loops.builder, loops.v, loops.work
    for pixel in loops.over(work.pixels):
        loops.prefetch(pixel)
        row = v.at(work.tile, loops.times(pixel, work.pitch))
        for first in loops.over(work.entries, TOGETHER):
            entries = [builder.add(first, _long(at)) for at in range(TOGETHER)]
            exist, sources = zip(*(loops.pixel_of(entry, pixel) for entry in entries), strict=True)
            totals = loops.sums(TOGETHER)
            with builder.if_then(builder.or_(builder.or_(*exist[:2]), builder.or_(*exist[2:])), likely=True):
                for own, skips in loops.channel_vectors():
                    for skip in skips:
                        query = own.load(row, skip)
                        for total, source in zip(totals, sources, strict=True):
                            loops.add_product(total, own.load(source, skip), query)
            for entry, exists, total in zip(entries, exist, v.totals([*map(builder.load, totals)]), strict=True):
                v.store(builder.select(exists, total, v.scalar(0)), loops.value_at(entry, pixel))


def _scatter(is_wide: bool, loops: _Loops, _: Value) -> None:
    """Add the tile's rows, times the entries' weights, to the image. Unless it `is_wide`, a pixel is one vector."""
    builder, v, work = loops.builder, loops.v, loops.work
    if not is_wide:  # a constant pitch is part of an address
        pitch = v.vector.count * v.item_bytes
        work = loops.work = work._replace(pitch=pitch, place_bytes=pitch)
    for pixel in loops.over(work.pixels):
        row = v.at(work.tile, loops.times(pixel, work.pitch))
        if is_wide:
            loops.prefetch(pixel)
        for _, skips in loops.channel_vectors(masks=False) if is_wide else [(v, [_long(0)])]:
            values = [v.load(row, skip) for skip in skips]
            for first in loops.over(work.entries, TOGETHER):
                for entry in (builder.add(first, _long(at)) for at in range(TOGETHER)):
                    exists, target = loops.pixel_of(entry, pixel)
                    with builder.if_then(exists, likely=True):
                        weight = v.splat(v.load(loops.value_at(entry, pixel), kind=v.scalar))
                        for value, skip in zip(values, skips, strict=True):
                            v.store(v.fma(value, weight, v.load(target, skip)), target, skip)


scatter_one, scatter_narrow, scatter_wide = (
    _loop(functools.partial(_scatter, not lanes), lanes) for lanes in (1, NARROW, 0)
)
