"""Turns PTX text into functions that kernels can call. No other GPU module imports llvmlite."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import cuda, types
from numba.cuda.extending import intrinsic

Value = Any  # anything inside a kernel; Numba infers its type
Function = Callable[..., Any]

device = cuda.jit(device=True, forceinline=True)

_MOST_UNROLLED = 4
_TYPES = {"r": types.uint32, "l": types.int64, "f": types.float32, "d": types.float64}


def _scalars(context: Any, builder: Any, kind: Any, value: Any) -> list[tuple[Any, Any]]:
    """Return an argument as (value, type) pairs: a tuple gives its members and an array its address."""
    if isinstance(kind, types.BaseTuple):
        members = [builder.extract_value(value, index) for index in range(len(kind))]
        return [pair for member in zip(kind, members, strict=True) for pair in _scalars(context, builder, *member)]
    if isinstance(kind, types.Array):
        data = context.make_array(kind)(context, builder, value).data
        return [(builder.ptrtoint(data, ir.IntType(64)), types.int64)]
    return [(value, kind)]


def instruction(
    text: str, returns: str = "", takes: str = "", *, updates: int = 0, pure: bool = False
) -> Callable[[Function], Function]:
    """Decorate an instruction's twin, its meaning in Python, to get the instruction.

    `returns` and `takes` have a letter for each operand: r is 32 bits, l int64, f float32, d float64.
    `text` numbers them from $0, results first. An instruction that `updates` registers in place takes
    a float32 local array and a first index before its other arguments, and has no other result.
    A `pure` one may be moved or dropped, unless it is a load. The twin takes the emulated thread, then the arguments.
    """
    results = "f" * updates or returns
    constraints = [f"={letter}" for letter in results] + [*map(str, range(updates)), *takes]
    constraints += [] if pure else ["~{memory}"]
    is_pinned = not pure or "ld.global" in text  # NVVM would hoist a load out of a loop, past the test of its address
    result_type = types.void
    if returns:
        result_type = _TYPES[returns[0]] if len(returns) == 1 else types.UniTuple(_TYPES[returns[0]], len(returns))

    def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        kinds = list(signature.args[0])
        values = [builder.extract_value(packed[0], index) for index in range(len(kinds))]
        places = []
        if updates:
            data = context.make_array(kinds[0])(context, builder, values[0]).data
            first = builder.gep(data, [values[1]])
            places = [builder.gep(first, [ir.IntType(32)(index)]) for index in range(updates)]
            kinds, values = kinds[2:], values[2:]
        given = [pair for each in zip(kinds, values, strict=True) for pair in _scalars(context, builder, *each)]
        operands = [builder.load(place) for place in places]
        operands += [context.cast(builder, *pair, _TYPES[letter]) for pair, letter in zip(given, takes, strict=True)]

        outputs = [context.get_value_type(_TYPES[letter]) for letter in results]
        output = ir.LiteralStructType(outputs) if len(outputs) > 1 else outputs[0] if outputs else ir.VoidType()
        kind = ir.FunctionType(output, [operand.type for operand in operands])
        call = builder.asm(kind, text, ",".join(constraints), operands, side_effect=is_pinned)
        if len(outputs) <= 1:
            return call if outputs else context.get_dummy_value()
        members = [builder.extract_value(call, index) for index in range(len(outputs))]
        for member, place in zip(members, places, strict=False):
            builder.store(member, place)
        return context.make_tuple(builder, result_type, members) if returns else context.get_dummy_value()

    def decorate(twin: Function) -> Function:
        def typer(typing_context: Any, *arguments: Any) -> Any:
            return result_type(types.StarArgTuple.from_types([types.unliteral(kind) for kind in arguments])), emit

        typer.__name__, typer.__doc__ = twin.__name__, twin.__doc__
        function = intrinsic(typer)
        function.twin = twin
        return function

    return decorate


def unrolled(count: int, body: Function) -> Function:
    """Return `f(first, *rest)`, which calls `body(index, *rest)` for `count` indices from `first`.

    A local array stays in registers only if all its indices are constants. The compiler unrolls
    short `range` loops, but gives up on those with long bodies.
    """
    if count == 1:
        return body
    half = count // 2
    early = unrolled(half, body)
    late = early if count == 2 * half else unrolled(count - half, body)

    @device
    def both(first: Value, *rest: Value) -> None:
        early(first, *rest)
        late(first + half, *rest)

    return both


def repeated(count: int, body: Function) -> Function:
    """Return `unrolled(count, body)`, or for a large `count` a loop, whose local arrays then live in memory."""

    @device
    def loop(first: Value, *rest: Value) -> None:
        for index in range(count):
            body(first + index, *rest)

    return unrolled(count, body) if count <= _MOST_UNROLLED else loop


def registers(first: int, count: int) -> str:
    """Return the PTX text of a vector of operands, such as {$4,$5}."""
    return "{" + ",".join(f"${index}" for index in range(first, first + count)) + "}"


@intrinsic
def put(typing_context: Any, table: Any, first: Any, words: Any) -> Any:
    """Copy a tuple into a local array, from a flat index on. Indexing a tuple in a loop would branch."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = builder.gep(context.make_array(table)(context, builder, values[0]).data, [values[1]])
        for index, member in enumerate(_scalars(context, builder, words, values[2])):
            builder.store(context.cast(builder, *member, table.dtype), builder.gep(start, [ir.IntType(32)(index)]))

    return types.void(table, types.intp, words), emit


put.twin = lambda thread, table, first, words: table.put(range(first, first + len(words)), words)


def table_row(count: int) -> Function:
    """Return `take(table, index)`, which gives a row of `count` words from a flat local array, as a tuple."""

    @intrinsic
    def take(typing_context: Any, table: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            data = context.make_array(table)(context, builder, values[0]).data
            first = builder.gep(data, [builder.mul(values[1], values[1].type(count))])
            members = [builder.load(builder.gep(first, [ir.IntType(32)(at)])) for at in range(count)]
            return context.make_tuple(builder, signature.return_type, members)

        return types.UniTuple(table.dtype, count)(table, types.intp), emit

    take.twin = lambda thread, table, index: tuple(table[index * count :][:count].tolist())
    return take
