"""Provides vector instructions for Numba's CPU target.

They are written with LLVM's vector types, which it maps to AVX-512, AVX2, SSE or NEON. The first
argument of each is any value of the type to compute in.
"""

import platform
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbadcn.cpu.runtime.machine import VECTOR_BYTES

Value = Any  # anything inside a kernel; Numba infers its type

_REGISTERS = 32 if VECTOR_BYTES == 64 or platform.machine().lower() in ("arm64", "aarch64") else 16

TILE = 96  # the pixels whose columns are gathered together
# The sums held in registers: ROWS pixels by up to VECTORS vectors of filters.
ROWS, VECTORS = (12, 2) if _REGISTERS == 32 else (6, 2)
# Where there are filters enough, twice the vectors by half the pixels take fewer loads.
WIDE_VECTORS = 4 if _REGISTERS == 32 else VECTORS
PANEL_BYTES, WIDE_PANEL_BYTES = VECTORS * VECTOR_BYTES, WIDE_VECTORS * VECTOR_BYTES
AHEAD_BYTES = ROWS * VECTORS * VECTOR_BYTES // TILE  # a tile's blocks prefetch one panel between them
ADDRESSES = VECTOR_BYTES // 8  # in one vector
TRANSPOSED = 8  # the side of `transpose_block`


def emit_call(builder: ir.IRBuilder, name: str, result: Any, *arguments: Any) -> Any:
    """Call a function of LLVM's or of C's by its `name`. `result` is the type that it returns."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


class Emitter:
    """Emits operations on vectors of `lanes` values at byte addresses."""

    def __init__(self, builder: ir.IRBuilder, scalar: Any, lanes: int) -> None:
        self.builder, self.scalar, self.vector = builder, scalar, ir.VectorType(scalar, lanes)
        self.item_bytes = 8 if scalar in (ir.DoubleType(), ir.IntType(64)) else 4

    def at(self, address: Any, *steps: Any) -> Any:
        if not address.type.is_pointer:
            address = self.builder.inttoptr(address, cgutils.voidptr_t)
        for step in steps:
            address = self.builder.gep(address, [cgutils.intp_t(step) if isinstance(step, int) else step])
        return address

    def over(self, stop: Value, step: int = 1, start: Value = None) -> Iterator[Value]:
        """Emit a loop, and yield its index while the body is emitted."""
        long = cgutils.intp_t
        with cgutils.for_range_slice(self.builder, start or long(0), stop, long(step)) as (index, _):
            yield index

    def times(self, index: Value, count: Value) -> Value:
        """Return an int64 times another, which may be a constant."""
        return self.builder.mul(index, cgutils.intp_t(count) if isinstance(count, int) else count)

    def load(self, *where: Any, kind: Any = None) -> Any:
        return self.builder.load(self.builder.bitcast(self.at(*where), (kind or self.vector).as_pointer()), align=1)

    def store(self, value: Any, *where: Any) -> None:
        self.builder.store(value, self.builder.bitcast(self.at(*where), value.type.as_pointer()), align=1)

    def shuffle(self, a: Any, b: Any, order: list[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(cgutils.int32_t, len(order)), order))

    def splat(self, value: Any) -> Any:
        first = self.builder.insert_element(self.vector(None), value, cgutils.int32_t(0))
        return self.shuffle(first, first, [0] * self.vector.count)

    def fma(self, *operands: Any) -> Any:
        name = f"llvm.fmuladd.v{self.vector.count}f{8 * self.item_bytes}"
        return emit_call(self.builder, name, self.vector, *operands)

    def totals(self, vectors: list[Any]) -> list[Any]:
        """Return the sum of each vector. Each step halves the vectors, or else their length."""
        count = len(vectors)
        while (lanes := vectors[0].type.count) * len(vectors) > count:
            pairs = zip(vectors[::2], vectors[1::2], strict=True) if len(vectors) > 1 else [(vectors[0], vectors[0])]
            both = 2 * lanes if len(vectors) > 1 else lanes
            vectors = [
                self.builder.fadd(*(self.shuffle(*pair, [*range(odd, both, 2)]) for odd in (0, 1))) for pair in pairs
            ]
        return [
            self.builder.extract_element(each, cgutils.int32_t(at)) for each in vectors for at in range(each.type.count)
        ]

    def prefetch(self, *where: Any) -> None:
        _prefetch(self.builder, self.at(*where))


class Masked(Emitter):
    """This emitter loads and stores only the first `count` lanes of each vector, and touches no other memory."""

    def __init__(self, v: Emitter, count: Value) -> None:
        super().__init__(v.builder, v.scalar, lanes := v.vector.count)
        words = Emitter(v.builder, cgutils.int32_t, lanes)
        self._mask = v.builder.icmp_signed(
            "<", words.vector([*range(lanes)]), words.splat(v.builder.trunc(count, cgutils.int32_t))
        )
        self._suffix = f"v{lanes}f{8 * v.item_bytes}.p0"

    def load(self, *where: Value, kind: Value = None) -> Value:
        arguments = self.at(*where), cgutils.int32_t(1), self._mask, self.vector(None)
        return emit_call(self.builder, f"llvm.masked.load.{self._suffix}", self.vector, *arguments)

    def store(self, value: Value, *where: Value) -> None:
        arguments = value, self.at(*where), cgutils.int32_t(1), self._mask
        emit_call(self.builder, f"llvm.masked.store.{self._suffix}", ir.VoidType(), *arguments)


@intrinsic
def pointer(typing_context: Any, like: Any, address: Any) -> Any:
    """Return an address as a pointer to values of the type of `like`."""
    result = types.CPointer(types.unliteral(like))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[1], context.get_value_type(result))

    return result(like, types.int64), emit


@intrinsic
def bytes_of(typing_context: Any, like: Any) -> Any:
    return types.int64(like), lambda context, builder, signature, values: cgutils.intp_t(like.bitwidth // 8)


@intrinsic
def convert(typing_context: Any, like: Any, value: Any) -> Any:
    """Return a value in the type of `like`."""
    return like(like, like), lambda context, builder, signature, values: values[1]


@intrinsic
def call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address. Nested tuples are flattened, and integers must be int64."""

    def flattened(builder: ir.IRBuilder, value: Any) -> list[Any]:
        if not isinstance(value.type, ir.Aggregate):
            return [value]
        return [each for member in cgutils.unpack_tuple(builder, value) for each in flattened(builder, member)]

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        flat = flattened(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in flat])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), flat)

    return types.void(types.int64, arguments), emit


@intrinsic
def float_bits(typing_context: Any, value: Any) -> Any:
    return types.uint32(types.float32), lambda context, builder, _, values: builder.bitcast(values[0], cgutils.int32_t)


@intrinsic
def bits_float(typing_context: Any, bits: Any) -> Any:
    return types.float32(types.uint32), lambda context, builder, _, values: builder.bitcast(values[0], ir.FloatType())


def _prefetch(builder: ir.IRBuilder, place: Any) -> None:
    reading, into_l2, data = map(cgutils.int32_t, (0, 2, 1))
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), place, reading, into_l2, data)


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Ask for a cache line. Any address is safe."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        _prefetch(builder, builder.inttoptr(values[0], cgutils.voidptr_t))

    return types.void(types.int64), emit


@intrinsic
def vectorise_freely(typing_context: Any) -> Any:
    """Promise that the calling function's pointer arguments do not overlap."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        for argument in builder.function.args:
            if argument.type.is_pointer:
                argument.add_attribute("noalias")

    return types.void(), emit


class Loop(NamedTuple):
    """A loop runs over part of a product's depth."""

    iterations: int
    column_bytes: int  # from one iteration to the next
    filter_bytes: int


def rows_beside(vectors: int) -> int:
    return ROWS * VECTORS // max(vectors, VECTORS)


def _rows(v: Emitter, columns: Any, skip_bytes: Any, column_pitch: int | None, count: int) -> list[Any]:
    if column_pitch:
        return [v.at(columns, skip_bytes, row * column_pitch * v.item_bytes) for row in range(count)]
    table, within = cgutils.unpack_tuple(v.builder, columns)
    return [v.at(v.load(table, skip_bytes, 8 * row, kind=cgutils.intp_t), within) for row in range(count)]


def multiplier(vectors: int, column_pitch: int | None, depthwise: bool = False, partial: bool = False) -> Any:
    """Return `multiply(like, sums, sums_pitch, fresh, columns, filters, ahead, outer, inner)`, for one block of sums.

    It adds `rows_beside(vectors)` columns, `column_pitch` values apart, times `vectors` vectors of filters to the sums,
    or to zero if they are `fresh`. The depth is an `outer` and an `inner` `Loop`.
    Each iteration prefetches AHEAD_BYTES more from `ahead`.

    With no `column_pitch`, `columns` is a table and some bytes to skip: each outer iteration finds their addresses
    there. If `depthwise`, a lane of the filters meets its own lane of those, and not all the same value.
    If also `partial`, only the inner loop's `column_bytes` of the columns' one vector are read.
    """

    @intrinsic
    def multiply(
        typing_context: Any,
        like: Any,
        sums: Any,
        pitch: Any,
        fresh: Any,
        columns: Any,
        filters: Any,
        ahead: Any,
        outer: Any,
        inner: Any,
    ) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            like_value, sums, pitch, fresh, columns, filters, ahead = values[:7]
            outer, inner = (Loop(*cgutils.unpack_tuple(builder, loop)) for loop in values[7:])
            v = Emitter(builder, like_value.type, VECTOR_BYTES * 8 // like.bitwidth)
            totals = [cgutils.alloca_once_value(builder, v.vector(None)) for _ in range(rows_beside(vectors) * vectors)]
            with cgutils.for_range(builder, outer.iterations) as i:
                rows = _rows(v, columns, builder.mul(i.index, outer.column_bytes), column_pitch, rows_beside(vectors))
                with cgutils.for_range(builder, inner.iterations) as j:
                    weight = v.at(
                        filters, builder.mul(i.index, outer.filter_bytes), builder.mul(j.index, inner.filter_bytes)
                    )
                    weights = [v.load(weight, index * VECTOR_BYTES) for index in range(vectors)]
                    if column_pitch:  # addresses leave no register for it
                        done = builder.add(builder.mul(i.index, inner.iterations), j.index)
                        v.prefetch(ahead, builder.mul(done, cgutils.intp_t(AHEAD_BYTES)))
                    for number, row in enumerate(rows):
                        column = v.at(
                            row,
                            builder.mul(j.index, inner.column_bytes)
                            if column_pitch
                            else builder.mul(j.index, cgutils.intp_t(v.item_bytes)),
                        )
                        for index, (factor, total) in enumerate(zip(weights, totals[number * vectors :], strict=False)):
                            if not depthwise:
                                sample = v.splat(v.load(column, kind=v.scalar))
                            elif partial:
                                sample = Masked(v, builder.sdiv(inner.column_bytes, cgutils.intp_t(v.item_bytes))).load(
                                    column
                                )
                            else:
                                sample = v.load(column, index * VECTOR_BYTES)
                            builder.store(v.fma(sample, factor, builder.load(total)), total)
            for index, total in enumerate(totals):
                place = v.at(sums, builder.mul(pitch, cgutils.intp_t(index // vectors)), index % vectors * VECTOR_BYTES)
                earlier = builder.select(fresh, v.vector(None), v.load(place))
                v.store(builder.fadd(earlier, builder.load(total)), place)

        address = types.int64
        return types.void(
            like, address, address, types.boolean, address if column_pitch else columns, address, address, outer, inner
        ), emit

    return multiply


@intrinsic
def weigh_taps(typing_context: Any, like: Any, sums: Any, fresh: Any, columns: Any, weights: Any, loop: Any) -> Any:
    """Add one vector of channels, each times its own weight, over a `loop` of (taps, column step, weight step)."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        like_value, sums, fresh, columns, weights = values[:5]
        taps, column_step, weight_step = cgutils.unpack_tuple(builder, values[5])
        v = Emitter(builder, like_value.type, VECTOR_BYTES * 8 // like.bitwidth)
        total = cgutils.alloca_once_value(builder, v.vector(None))  # from zero, so a huge kernel keeps its accuracy
        with cgutils.for_range(builder, taps) as tap:
            sample = v.load(columns, builder.mul(tap.index, column_step))
            builder.store(
                v.fma(sample, v.load(weights, builder.mul(tap.index, weight_step)), builder.load(total)), total
            )
        v.store(builder.fadd(builder.load(total), builder.select(fresh, v.vector(None), v.load(sums))), sums)

    address = types.int64
    return types.void(like, address, types.boolean, address, address, types.UniTuple(address, 3)), emit


@intrinsic
def list_addresses(typing_context: Any, target: Any, count: Any, line: Any, x: Any, stride: Any, absent: Any) -> Any:
    """Write the addresses of pixels `x`, `x + stride`... of a `line` (start, step, width), in whole vectors."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        v, (target, count, line, x, stride, absent) = Emitter(builder, cgutils.intp_t, ADDRESSES), values
        (start, step, width), lanes = cgutils.unpack_tuple(builder, line), v.vector(list(range(ADDRESSES)))
        places, moves = (builder.mul(lanes, v.splat(each)) for each in (stride, builder.mul(stride, step)))
        with cgutils.for_range_slice(builder, cgutils.intp_t(0), count, cgutils.intp_t(ADDRESSES)) as (done, _):
            first = builder.add(x, builder.mul(done, stride))
            inside = builder.icmp_unsigned("<", builder.add(v.splat(first), places), v.splat(width))
            found = builder.add(v.splat(builder.add(start, builder.mul(first, step))), moves)
            v.store(builder.select(inside, found, v.splat(absent)), target, builder.mul(done, cgutils.intp_t(8)))

    word = types.int64
    return types.void(word, word, types.UniTuple(word, 3), word, word, word), emit


@intrinsic
def finish_vector(typing_context: Any, like: Any, target: Any, sums: Any, scale: Any, bias: Any, limits: Any) -> Any:
    """Store one vector of sums times their scales plus their biases, within two `limits`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        v = Emitter(builder, values[0].type, VECTOR_BYTES * 8 // like.bitwidth)
        sums, scale, bias = map(v.load, values[2:5])
        value = builder.fadd(builder.fmul(sums, scale), bias)
        for passes, limit in zip("<>", map(v.splat, cgutils.unpack_tuple(builder, values[5])), strict=True):
            value = builder.select(builder.fcmp_ordered(passes, value, limit), limit, value)
        v.store(value, values[1])

    return types.void(like, *[types.int64] * 4, types.UniTuple(like, 2)), emit


def mover(nbytes: int) -> Any:
    """Return `move(target, source, skip_bytes)`, which copies `nbytes`."""

    @intrinsic
    def move(typing_context: Any, target: Any, source: Any, skip_bytes: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            v = Emitter(builder, cgutils.int32_t, nbytes // 4)
            v.store(v.load(*values[1:]), values[0], values[2])

        return types.void(*[types.int64] * 3), emit

    return move


def picker(gap: int) -> Value:
    """Return `pick(like, target, source)`, which copies a vector of values that lie `gap` values apart."""

    def emit(context: Value, builder: ir.IRBuilder, signature: Value, values: Value) -> None:
        v = Emitter(builder, values[0].type, lanes := VECTOR_BYTES * 8 // signature.args[0].bitwidth)
        picked = v.vector(None)
        for first in (*range(0, (gap - 1) * lanes, lanes), (gap - 1) * (lanes - 1)):  # the last ends at the last value
            order = [lanes + at * gap - first if 0 <= at * gap - first < lanes else at for at in range(lanes)]
            picked = v.shuffle(picked, v.load(values[2], first * v.item_bytes), order)
        v.store(picked, values[1])

    return intrinsic(lambda typing_context, like, target, source: (types.void(like, types.int64, types.int64), emit))


def blender(lanes: int, column_pitch: int) -> Any:
    """Return `blend(columns, corners, skip_bytes, weights, adds, pixels)`, which writes or adds `lanes` channels.

    They are the weighted sum of four corners, each of which has a row of TILE addresses and one of weights.
    """

    @intrinsic
    def blend(
        typing_context: Any, columns: Any, corners: Any, skip_bytes: Any, weights: Any, adds: Any, pixels: Any
    ) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            columns, corners, skip_bytes, factors, adds, pixels = values
            v = Emitter(builder, context.get_value_type(weights.dtype), lanes)
            with cgutils.for_range(builder, pixels) as pixel:
                total = None
                target = v.at(columns, builder.mul(pixel.index, cgutils.intp_t(column_pitch * v.item_bytes)))
                for corner in range(4):
                    entry = [builder.add(pixel.index, cgutils.intp_t(corner * TILE))]
                    address, weight = (builder.load(builder.gep(rows, entry)) for rows in (corners, factors))
                    term = v.load(address, skip_bytes), v.splat(weight)
                    total = builder.fmul(*term) if total is None else v.fma(*term, total)
                total = cgutils.alloca_once_value(builder, total)
                with builder.if_then(adds, likely=False):
                    builder.store(builder.fadd(builder.load(total), v.load(target, skip_bytes)), total)
                v.store(builder.load(total), target, skip_bytes)

        return types.void(types.int64, corners, types.int64, weights, types.boolean, types.int64), emit

    return blend


@intrinsic
def transpose_block(
    typing_context: Any, like: Any, target: Any, target_pitch: Any, source: Any, source_pitch: Any
) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        like_value, target, target_pitch, source, source_pitch = values
        v, lanes = Emitter(builder, like_value.type, TRANSPOSED), range(TRANSPOSED)
        rows = [v.load(source, *[source_pitch] * row) for row in lanes]
        for side in (1, 2, 4):  # swap the squares of this side across the diagonals
            firsts = [(lane & ~side) + (TRANSPOSED if lane & side else 0) for lane in lanes]
            orders = [[first + (row & side) for first in firsts] for row in lanes]
            rows = [v.shuffle(rows[row & ~side], rows[row | side], orders[row]) for row in lanes]
        for row, value in enumerate(rows):
            v.store(value, target, *[target_pitch] * row)

    return types.void(like, *[types.int64] * 4), emit
