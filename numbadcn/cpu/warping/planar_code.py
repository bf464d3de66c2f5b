"""Emits, for one rule, the code that takes a tile from its points to its samples, or to their slopes.

A vector runs along the tile's pixels. A first loop fills tables with each point's `Sample`, and a second one reads
its strips and blends them. So the channels share the first loop's work, and no load waits for its arithmetic.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir
from numba.core import cgutils

from numbadcn.cpu.runtime import machine
from numbadcn.cpu.runtime.rowwise import LANES, Steps, compile_module, entry_function, in_precision
from numbadcn.cpu.runtime.vectors import Emitter, Masked, Value, emit_call
from numbadcn.cpu.warping.strips import PIECE_BYTES, Geometry, Layouts, Sample, Strip, Variant, sample_graph
from numbadcn.sampling.graph import REAL, Graph, Tree, leaves, tree_map

_long, _int = cgutils.intp_t, cgutils.int32_t
_MOST_UNROLLED = 4  # strips
_AHEAD_ROWS = 6  # of the input, from a strip to the place that is prefetched
_AHEAD_PIXELS = 512  # of the other operands, which are read in bursts too short for the processor to foresee

_Branch = Callable[[], list[Value]]


def _either(builder: ir.IRBuilder, test: Value, likely: _Branch, unlikely: _Branch) -> list[Value]:
    """Return the values that the `likely` function emits if the `test` holds, and otherwise those of the other."""
    found = []
    with builder.if_else(test, likely=True) as branches:
        for branch, emit in zip(branches, (likely, unlikely), strict=True):
            with branch:
                found.append([(value, builder.block) for value in emit()])
    merged = [builder.phi(value.type) for value, _ in found[0]]
    for phi, *incoming in zip(merged, *found, strict=True):
        for each in incoming:
            phi.add_incoming(*each)
    return merged


def _joined(v: Emitter, parts: Sequence[Value]) -> Value:
    """Return vectors of one length as one vector. The last is repeated until their number is a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [v.shuffle(a, b, [*range(2 * a.type.count)]) for a, b in pairs]
    return parts[0]


def _parted(v: Emitter, whole: Value, count: int) -> list[Value]:
    """Return the `count` vectors that are interleaved in one."""
    return [v.shuffle(whole, whole, [*range(at, count * LANES, count)]) for at in range(count)]


class _Tables:
    """The tables have a block for each vector of pixels, with a slot for each value of its `Sample`.

    A loop over the strips needs all of their values, evenly spaced. Otherwise equal values share a slot, and
    constants have none.
    """

    def __init__(self, graph: Graph, steps: Steps, v: Emitter, address: Value) -> None:
        self._graph, self._steps, self._v, self._address, sample = graph, steps, v, address, graph.result
        self._is_looped = len(sample.strips) > _MOST_UNROLLED
        looped = [*leaves(sample.strips)] if self._is_looped else []
        rest = dict.fromkeys(leaves(sample._replace(strips=()) if looped else sample))
        self._kept = looped + [number for number in rest if graph.steps[number].operation != "constant"]
        self.block_bytes = len(self._kept) * LANES * v.item_bytes

    def _slot(self, pixel: Value, slot: int, *skips: Value) -> Value:
        v = self._v
        return v.at(self._address, v.times(pixel, self.block_bytes // LANES), slot * LANES * v.item_bytes, *skips)

    def _kind(self, number: int) -> ir.VectorType:
        """Return the type in which a step is kept. Reals have that of the sums."""
        kind = self._graph.steps[number].kind
        return self._v.vector if kind == REAL else self._steps.vectors(kind).vector

    def _found(self, pixel: Value, number: int) -> Value:
        step, kind = self._graph.steps[number], self._kind(number)
        if step.operation == "constant":
            return kind([kind.element(step.operands[0])] * LANES)
        return self._v.load(self._slot(pixel, self._kept.index(number)), kind=kind)

    def fill(self, pixel: Value, *arguments: Tree) -> None:
        """Emit the graph for its `arguments`, and keep the result."""
        result = self._graph.interpret(self._steps, *arguments)
        values = dict(zip(leaves(self._graph.result), leaves(result), strict=True))
        for slot, number in enumerate(self._kept):
            self._v.store(self._v.builder.fptrunc(values[number], self._kind(number)), self._slot(pixel, slot))

    def sample(self, pixel: Value) -> Sample:
        """Return a sample without its strips."""
        return tree_map(functools.partial(self._found, pixel), self._graph.result._replace(strips=()))

    def strips(self, pixel: Value) -> Iterator[Strip]:
        """Emit a loop over a sample's strips, or write it out. Yield each, with the address of its start."""
        v, strips = self._v, self._graph.result.strips
        for strip in () if self._is_looped else strips:
            own = tree_map(functools.partial(self._found, pixel), strip)
            yield own._replace(start=self._slot(pixel, self._kept.index(strip.start)))
        for number in v.over(_long(len(strips))) if self._is_looped else ():
            kinds = [*map(self._kind, leaves(strips[0]))]
            skip = v.times(number, len(kinds) * LANES * v.item_bytes)
            _, exists, *factors = (v.load(self._slot(pixel, at, skip), kind=kind) for at, kind in enumerate(kinds))
            yield Strip(self._slot(pixel, 0, skip), exists, tuple(factors))


class _Function:
    """Emits the function that `planar_code` describes."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.builder = variant, (builder := entry_function([_long] * 31))
        self.v = Emitter(builder, ir.DoubleType() if variant.item_bytes == 8 else ir.FloatType(), LANES)
        self.words, given = Emitter(builder, _int, LANES), builder.function.args
        self.shifts, self.plane = given[:3], Geometry(given[3:6], given[6:9], *given[9:11])
        self.image, self.channel_bytes, self.channels = given[11:14]
        self.rows = dict(zip(Layouts._fields, zip(given[14:28:2], given[15:28:2], strict=True), strict=True))
        tables, self.earlier, self.pixels = given[28:]
        graph, self.real = in_precision(sample_graph(variant), variant.real_bytes)
        self.tables = _Tables(graph, Steps(builder, self.real), self.v, tables)

    def move(
        self, name: str, pixel: Value, scalar: ir.Type, rows: Sequence[Value], values: Sequence[Value] = ()
    ) -> list[Value]:
        """Return some rows of an operand at a vector of pixels, or store `values` there. Neither passes the tile."""
        builder, (address, pitch), order = self.builder, self.rows[name], getattr(self.variant.layouts, name)
        together, left = len(rows) if order else 1, builder.sub(self.pixels, pixel)
        v = Emitter(builder, scalar, together * LANES)
        skips = [min(order, 0) * (together - 1) * v.item_bytes] if order else [v.times(pitch, row) for row in rows]
        places = [v.at(address, skip, v.times(pixel, together * v.item_bytes)) for skip in skips]
        for place, line in itertools.product(places, range(0, v.vector.count * v.item_bytes, 64)):
            v.prefetch(place, _AHEAD_PIXELS * together * v.item_bytes + line)
        if order and values:
            whole = _joined(v, values[::order])
            values = [v.shuffle(whole, whole, [at % together * LANES + at // together for at in range(v.vector.count)])]

        def emit(own: Emitter) -> list[Value]:
            for value, place in zip(values, places, strict=False):
                own.store(value, place)
            return [] if values else [*map(own.load, places)]

        is_whole = builder.icmp_signed(">=", left, _long(LANES))
        loaded = _either(builder, is_whole, lambda: emit(v), lambda: emit(Masked(v, v.times(left, together))))
        return _parted(v, loaded[0], together)[::order] if order and loaded else loaded

    def put(self, name: str, pixel: Value, rows: Sequence[Value], values: list[Value]) -> None:
        """Store rows of an operand, or add them to those of earlier samples."""
        builder, move = self.builder, functools.partial(self.move, name, pixel, self.v.scalar, rows)
        is_first = builder.icmp_signed("==", self.earlier, _long(0))
        move(_either(builder, is_first, lambda: values, lambda: [*map(builder.fadd, move(), values)]))

    def locate(self) -> None:
        """Emit the loop that fills the tables."""
        layouts, axes = self.variant.layouts, self.variant.axes
        shared = tree_map(lambda each: self.words.splat(self.builder.trunc(each, _int)), (self.shifts, self.plane))
        for pixel in self.v.over(self.pixels, LANES):
            given = [
                tuple(self.move(name, pixel, self.real, range(count)))
                for name, count in (("points", axes), ("mask", 1), ("parameter", axes))
                if getattr(layouts, name) is not None
            ]
            self.tables.fill(pixel, *shared, *given)

    def _in_pieces(self, plane: Value, strip: Strip) -> list[Value]:
        """Load each pixel's strip by itself. That is faster than gathers, each of which takes one column."""
        builder, v, variant, piece = self.builder, self.v, self.variant, self.variant.piece
        places = (builder.zext(v.load(strip.start, 4 * lane, kind=_int), _long) for lane in range(LANES))
        addresses, columns = [v.at(plane, v.times(place, v.item_bytes)) for place in places], []
        for first in range(0, variant.width, piece):
            skip = v.times(_long(1) if variant.is_dense else self.plane.steps[2], first * v.item_bytes)
            if piece * v.item_bytes == PIECE_BYTES:
                whole = _joined(v, [v.load(each, skip, kind=ir.VectorType(v.scalar, piece)) for each in addresses])
            else:
                whole = ir.VectorType(ir.DoubleType() if piece * v.item_bytes == 8 else ir.FloatType(), LANES)(None)
                for lane, address in enumerate(addresses):
                    whole = builder.insert_element(whole, v.load(address, skip, kind=whole.type.element), _int(lane))
            columns += _parted(v, builder.bitcast(whole, ir.VectorType(v.scalar, piece * LANES)), piece)
        return columns[: variant.width]

    def _gathered(self, plane: Value, sample: Sample, strip: Strip) -> list[Value]:
        """Gather the corners that are in the image, and touch no other memory."""
        builder, v, words, columns = self.builder, self.v, self.words, []
        steps = (builder.trunc(v.times(self.plane.steps[2], at), _int) for at in range(1, self.variant.width))
        gaps, first = [words.vector(None), *(sample.gaps or map(words.splat, steps))], words.load(strip.start)
        for gap, inside in zip(gaps, sample.inside, strict=True):
            addresses = builder.gep(plane, [builder.add(first, gap)], source_etype=v.scalar)
            addresses.type = ir.VectorType(ir.PointerType(), LANES)  # which llvmlite does not work out
            name, exists = (
                f"llvm.masked.gather.v{LANES}f{8 * v.item_bytes}.v{LANES}p0",
                builder.and_(strip.exists, inside),
            )
            columns.append(emit_call(builder, name, v.vector, addresses, _int(4), exists, v.vector(None)))
        return columns

    def corners(self, channel: Value, sample: Sample, strip: Strip) -> list[Value]:
        """Return the values in each column of a strip. One that is not in the image may be anything."""
        builder, v = self.builder, self.v
        plane, bits = (
            v.at(self.image, v.times(channel, self.channel_bytes)),
            builder.bitcast(sample.is_regular, ir.IntType(LANES)),
        )
        # Under a smooth flow, the outputs of a later row will read below this strip.
        below = builder.add(
            builder.zext(v.load(strip.start, kind=_int), _long), v.times(self.plane.steps[1], _AHEAD_ROWS)
        )
        v.prefetch(plane, v.times(below, v.item_bytes))
        branches = lambda: self._in_pieces(plane, strip), lambda: self._gathered(plane, sample, strip)
        return _either(builder, builder.icmp_signed("==", bits, bits.type(-1)), *branches)

    def blend(self, totals: list[Value], sample: Sample, strip: Strip, corners: list[Value]) -> None:
        """Add a strip's part to each sum."""
        builder = self.builder
        corners = [builder.select(*each, self.v.vector(None)) for each in zip(sample.inside, corners, strict=True)]
        for total, factors, factor in zip(totals, sample.factors, strip.factors, strict=True):
            part, earlier = functools.reduce(builder.fadd, map(builder.fmul, corners, factors)), builder.load(total)
            builder.store(builder.select(strip.exists, self.v.fma(part, factor, earlier), earlier), total)

    def gather(self) -> None:
        """Emit the loop that writes the samples."""
        for channel in self.v.over(self.channels):
            for pixel in self.v.over(self.pixels, LANES):
                sample = self.tables.sample(pixel)
                total = cgutils.alloca_once_value(self.builder, sample.start)
                for strip in self.tables.strips(pixel):
                    self.blend([total], sample, strip, self.corners(channel, sample, strip))
                self.put("query", pixel, [channel], [self.builder.load(total)])

    def multiply(self) -> None:
        """Emit the loop that blends the corners' dot products with the query, and writes the derivatives."""
        builder, v = self.builder, self.v
        for pixel in v.over(self.pixels, LANES):
            sample = self.tables.sample(pixel)
            totals = [cgutils.alloca_once_value(builder, sample.start) for _ in sample.factors]
            for strip in self.tables.strips(pixel):
                dots = [cgutils.alloca_once_value(builder, v.vector(None)) for _ in sample.inside]
                for channel in v.over(self.channels):
                    (query,) = self.move("query", pixel, v.scalar, [channel])
                    for dot, value in zip(dots, self.corners(channel, sample, strip), strict=True):
                        builder.store(v.fma(value, query, builder.load(dot)), dot)
                self.blend(totals, sample, strip, [*map(builder.load, dots)])
            self._write_derivatives(pixel, sample, map(builder.load, totals))

    def _write_derivatives(self, pixel: Value, sample: Sample, sums: Iterator[Value]) -> None:
        builder, layouts, axes, zero = self.builder, self.variant.layouts, self.variant.axes, self.v.vector(None)

        def masked(slope: Value) -> Value:
            """A far point's slope stays 0, whatever its mask is."""
            return builder.select(builder.fcmp_ordered("==", slope, zero), slope, builder.fmul(slope, sample.mask))

        if layouts.dots is not None:
            self.move("dots", pixel, self.v.scalar, [0], [builder.select(sample.touches, next(sums), zero)])
        for name in ("slopes", "parameter_slopes"):
            if getattr(layouts, name) is not None:
                self.put(name, pixel, range(axes), [*map(masked, itertools.islice(sums, axes))])


@functools.lru_cache(maxsize=128)
def planar_code(variant: Variant) -> tuple[machine.Code, int]:
    """Return the code for a variant, and the bytes that its tables take for each vector of pixels.

    It is `f(shifts, geometry, (image, channel bytes, channels), rows, tables, earlier, pixels)`, for `vectors.call`.
    `rows` has an address and a pitch for each operand of `Layouts`. If `earlier` is not 0, sums add to what is there.
    """
    function = _Function(variant)
    function.locate()
    function.multiply() if variant.multiplies else function.gather()
    function.builder.ret_void()
    return compile_module(function.builder.module, optimise=True), function.tables.block_bytes
