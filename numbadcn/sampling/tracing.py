"""Traces an elementwise NumPy function into a `Graph`, by calling it on symbols that record what is done to them."""

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from numbadcn.sampling.graph import (
    BOOL,
    COMPARISONS,
    INT32,
    INT64,
    KINDS,
    MATH,
    OPERATIONS,
    REAL,
    Graph,
    Step,
    Tree,
    leaves,
    tree_map,
)
from numbadcn.sampling.integers import ranges_of
from numbadcn.sampling.intervals import Affine, Interval, combined

_PYTHON_TYPES: dict[str, Any] = dict(zip(KINDS, (bool, int, int, float), strict=True))

Traced = Any  # a `Symbol` or a constant. A type checker takes what NumPy's functions make of one for an array


class Untraceable(TypeError):
    """A function cannot be traced. The message says what to write instead."""


class Tape:
    """Numbers the steps of one trace, and keeps each once."""

    def __init__(self) -> None:
        self.steps: dict[Step, int] = {}

    def number(self, step: Step) -> int:
        return self.steps.setdefault(step, len(self.steps))


def _refusing(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Untraceable(message)

    return refuse


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """A symbol stands for a step's value while a function is traced."""

    def __init__(self, tape: Tape, step: Step) -> None:
        self.tape, self.number, self.kind = tape, tape.number(step), step.kind
        self.affine: tuple[Symbol, Interval, Affine] | None = None  # in a symbol whose range is known

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        if isinstance(options.get("out", [None])[0], Symbol) and options["out"][0] is operands[0]:
            del options["out"]  # `x *= 2` rebinds, as it does for a number
        return self.__array_function__(
            function if method == "__call__" else getattr(function, method), (), operands, options
        )

    def __array_function__(self, function: Any, types: Any, operands: tuple[Any, ...], options: Any) -> Any:
        if function not in _NUMPY or (options and function is not np.clip):
            raise Untraceable(refusal(function.__name__, bool(options)))
        return _NUMPY[function](*operands, **options)

    __bool__ = _refusing(
        "the argument stands for all values at once, so it cannot choose a branch; expected np.where(test, a, b) for "
        "`if`, & | ~ for `and`, `or` and `not`, (a < t) & (t < b) for a chain, and np.minimum or np.maximum"
    )
    __float__ = __int__ = __index__ = __round__ = __array__ = _refusing(
        "the argument stands for all values at once, so it is no Python number or stored array; "
        "expected NumPy's elementwise functions, such as np.sin for math.sin and np.floor for int"
    )
    __getitem__ = __setitem__ = __len__ = __iter__ = _refusing(
        "a rule works on one element, so nothing can be indexed or assigned; expected np.where(test, a, b)"
    )


def kind_of(value: Any) -> str:
    if isinstance(value, Symbol):
        return value.kind
    number = value[()] if isinstance(value, np.ndarray) else value
    if isinstance(number, bool | np.bool_):
        return BOOL
    if isinstance(number, numbers.Integral) and -(2**63) <= int(number) < 2**63:
        return INT32 if abs(int(number)) < 2**31 else INT64
    if isinstance(number, numbers.Real):
        return REAL
    shown = f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
    raise Untraceable(f"{shown} cannot be traced; expected single real numbers, and np.where in place of a table")


def cast(value: Any, kind: str) -> Any:
    """Return a symbol or a number as another kind. A real becomes an integer by truncation."""
    if not isinstance(value, Symbol):
        return _PYTHON_TYPES[kind](value)
    if value.kind == kind:
        return value
    return value != 0 if kind == BOOL else Symbol(value.tape, Step("cast", (value.number,), kind))


def _as_symbol(tape: Tape, value: Any, kind: str) -> Symbol:
    value = cast(value, kind)
    if isinstance(value, Symbol) and value.tape is not tape:
        raise Untraceable("a value was kept from an earlier call; expected a function that stores nothing")
    return value if isinstance(value, Symbol) else Symbol(tape, Step("constant", (value,), kind))


def _record(operation: str, *operands: Any) -> Symbol:
    """Record an operation as a step. Its operands are first cast to the widest kind among them, as in NumPy."""
    tape, tests = next(each.tape for each in operands if isinstance(each, Symbol)), int(operation == "where")
    kind = max(map(kind_of, operands[tests:]), key=KINDS.index)
    if operation in (*MATH, "truediv", "pow"):
        kind = REAL
    elif operation in ("and_", "or_", "invert") and kind == REAL:
        raise Untraceable(
            "& | and ~ cannot take real numbers; expected each comparison in brackets, as in (t > 0) & (t < 1)"
        )
    elif operation == "invert" and kind != BOOL:
        return -1 - operands[0]
    elif kind == BOOL and operation in ("add", "mul"):
        operation = "or_" if operation == "add" else "and_"
    elif kind == BOOL and operation == "abs":
        return operands[0]
    elif kind == BOOL and operation not in ("where", "and_", "or_", "invert"):
        kind = INT32
    kinds = [BOOL] * tests + [kind] * (len(operands) - tests)
    numbers = tuple(_as_symbol(tape, *each).number for each in zip(operands, kinds, strict=True))
    return Symbol(tape, Step(operation, numbers, BOOL if operation in (*COMPARISONS, "is_below") else kind))


def within(value: Symbol, interval: Interval) -> Symbol:
    """Promise where a symbol lies. Affine functions of it are then simplified, and so are comparisons of those.

    So `1 - abs(fraction - 1)` is exactly `fraction`, and each pixel of a piecewise rule evaluates just its own piece.
    """
    value.affine = value, interval, Affine(1.0, 0.0)
    return value


def _simplified(operation: str, operands: tuple[Any, ...]) -> Any:
    """Return an operation's result straight from a symbol of known range, if it is affine in that; or else `None`."""
    known = [each.affine for each in operands if isinstance(each, Symbol)]
    if len(operands) > 2 or not all(known) or len({each[0].number for each in known if each}) > 1:
        return None
    assert known[0]
    forms = [each.affine[2] if isinstance(each, Symbol) else Affine(0.0, float(each)) for each in operands]  # type: ignore[index]
    variable, interval, _ = known[0]
    if not isinstance(affine := combined(operation, interval, *forms), Affine):
        return affine
    slope, intercept = affine
    if not slope:
        return intercept
    if slope == -1:
        result = _record("sub", intercept, variable)
    elif (2 * intercept / slope).is_integer():  # a root stays exact
        result = _record("add", variable, intercept / slope) if intercept else variable
        result = result if slope == 1 else _record("mul", slope, result)
    else:
        result = _record("add", _record("mul", slope, variable), intercept)
    result.affine = variable, interval, affine
    return result


def apply(operation: str, *operands: Any) -> Any:
    """Apply one of `OPERATIONS` to symbols and numbers."""
    kinds, constants = list(map(kind_of, operands)), [each for each in operands if not isinstance(each, Symbol)]
    if len(constants) == len(operands):
        with np.errstate(all="ignore"):
            return np.asarray(OPERATIONS[operation](np, *map(np.asarray, operands))).item()
    if operation == "where" and not isinstance(operands[0], Symbol):
        return cast(operands[1 if operands[0] else 2], max(kinds[1:], key=KINDS.index))
    if operation in ("and_", "or_") and constants and kinds == [BOOL, BOOL]:
        settles = bool(constants[0]) == (operation == "or_")
        return bool(constants[0]) if settles else next(each for each in operands if isinstance(each, Symbol))
    simple = _simplified(operation, operands)
    return _record(operation, *operands) if simple is None else simple


def _floor_divide(a: Any, b: Any) -> Any:
    return np.floor(a / b) if REAL in map(kind_of, (a, b)) else apply("floordiv", a, b)


def _remainder(a: Any, b: Any) -> Any:
    rest = a - _floor_divide(a, b) * b
    return rest if rest.kind == REAL else apply("where", b == 0, 0, rest)


def _whole_power(base: Any, exponent: Any, largest: int) -> Any:
    """Return a power of whole numbers by squaring, so that it wraps around as NumPy's does."""
    product, square = 1, cast(base, max(kind_of(base), INT32, key=KINDS.index))
    for bit in range(largest.bit_length()):
        product = apply("mul", product, apply("where", exponent & 2**bit, square, 1))
        square = apply("mul", square, square)
    return product


def _power(base: Any, exponent: Any) -> Any:
    if REAL not in map(kind_of, (base, exponent)):
        varies = isinstance(exponent, Symbol)
        least, largest = ranges_of(list(exponent.tape.steps))[exponent.number] if varies else (int(exponent),) * 2
        if least < 0:  # NumPy refuses these
            base = cast(base, REAL)
        elif varies or largest > 16:
            return _whole_power(base, exponent if varies else largest, largest)
    if isinstance(exponent, Symbol) or exponent not in (0.5, *range(-16, 17)):
        return apply("pow", base, exponent)
    if exponent == 0.5:
        return np.sqrt(base)
    base = cast(base, max(kind_of(base), kind_of(exponent), key=KINDS.index))
    product = functools.reduce(operator.mul, [base] * abs(int(exponent))) if exponent else cast(1, base.kind)
    return 1 / product if exponent < 0 else product


def polynomial(x: Any, coefficients: list[float]) -> Any:
    """Return a polynomial's value at `x`. The coefficients run from the constant one up."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _sinc(t: Any) -> Any:
    """Return `np.sinc(t)`. Near 0 it is a series, as the quotient's slope would be all rounding error."""
    x = np.pi * t
    series = polynomial(x * x, [(-1) ** power / math.factorial(2 * power + 1) for power in range(8)])
    return apply("where", np.abs(t) < 0.25, series, np.sin(x) / x)


def _extreme(a: Any, b: Any, is_greatest: bool) -> Any:
    """Return `np.maximum` or `np.minimum`, which are NaN if either operand is."""
    kept, other = (a, b) if is_greatest else (b, a)  # a comparison with NaN is false, and so chooses `kept`
    if kind_of(other) != REAL or (not isinstance(other, Symbol) and other == other):
        return apply("where", a < b, other, kept)
    if kind_of(kept) != REAL or (not isinstance(kept, Symbol) and kept == kept):
        return apply("where", b <= a, kept, other)
    return apply("where", apply("or_", a < b, other != other), other, kept)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for bound, limit in ((np.maximum, a_min), (np.maximum, min), (np.minimum, a_max), (np.minimum, max)):
        a = a if limit is None else bound(a, limit)
    return a


_RENAMED = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "negative": "neg", "absolute": "abs",
    "less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne",
    "bitwise_and": "and_", "bitwise_or": "or_", "invert": "invert", **dict(zip(MATH, MATH, strict=True)),
}  # fmt: skip
_NUMPY: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): functools.partial(apply, operation) for name, operation in _RENAMED.items()},
    np.where: lambda test, a, b: apply("where", test, a, b),
    np.greater: lambda a, b: apply("lt", b, a),
    np.greater_equal: lambda a, b: apply("le", b, a),
    np.logical_and: lambda a, b: apply("and_", cast(a, BOOL), cast(b, BOOL)),
    np.logical_or: lambda a, b: apply("or_", cast(a, BOOL), cast(b, BOOL)),
    np.logical_not: lambda a: apply("invert", cast(a, BOOL)),
    np.minimum: lambda a, b: _extreme(a, b, is_greatest=False),
    np.maximum: lambda a, b: _extreme(a, b, is_greatest=True),
    np.clip: _clip,
    np.floor: lambda a: apply("floor", a) if a.kind == REAL else a,
    np.ceil: lambda a: -np.floor(-a) if a.kind == REAL else a,
    np.fabs: lambda a: np.abs(cast(a, REAL)),
    np.sign: lambda a: apply("where", a < 0, -1, apply("where", a > 0, 1, a)),
    np.floor_divide: _floor_divide,
    np.remainder: _remainder,
    np.power: _power,
    np.square: lambda a: _power(a, 2),
    np.positive: lambda a: a,
    np.sinc: _sinc,
    np.isnan: lambda a: a != a,
    np.ones_like: lambda a: cast(1, a.kind),
    np.zeros_like: lambda a: cast(0, a.kind),
}
EXPECTED = (
    "expected arithmetic, powers, comparisons, & | ~, and NumPy's "
    "where, abs, sign, minimum, maximum, clip, floor, ceil, sqrt, exp, log, sin, cos, tanh and sinc"
)
MEANT = {  # for a function of NumPy's that is a common slip, what to write
    "bitwise_xor": "** for a power, since ^ is an exclusive or",
    **dict.fromkeys(("max", "amax"), "np.maximum(a, b), since np.max reduces one array along an axis"),
    **dict.fromkeys(("min", "amin"), "np.minimum(a, b), since np.min reduces one array along an axis"),
}


def refusal(name: str, has_keywords: bool = False) -> str:
    """Return the message for a function of NumPy's that a rule cannot call."""
    advice = f"expected {MEANT[name]}" if name in MEANT else EXPECTED
    return f"{name} cannot be traced{' with keywords' * has_keywords}; {advice}"


def is_below(index: Any, size: Any) -> Any:
    """Return `0 <= index < size`, which kernels test with one unsigned comparison."""
    return apply("is_below", index, size)


def replay(step: Step, *operands: Any) -> Any:
    """Apply a step of a graph to symbols and numbers."""
    if step.operation in OPERATIONS:
        result = apply(step.operation, *operands)
        return cast(result, INT64) if step.kind == INT64 else result  # a choice of small constants would be narrow
    return cast((operands or step.operands)[0], step.kind)


def inline(graph: Graph, *arguments: Tree) -> Tree:
    """Call a graph from a function that is being traced."""
    return graph.interpret(replay, *arguments)


def trace(name: str, function: Callable[..., Tree], *kinds: Tree, tape: Tape | None = None) -> Graph:
    """Return the graph of `function` for arguments of these `kinds`, without steps that its result does not need."""
    own = tape or Tape()
    arguments = tree_map(lambda kind: Symbol(own, Step("argument", (len(own.steps),), kind)), kinds)
    result = tree_map(lambda value: _as_symbol(own, value, kind_of(value)).number, function(*arguments))

    needed = {each.number for each in leaves(arguments)} | set(leaves(result))
    reads = {step: () if step.operation in ("argument", "constant") else step.operands for step in own.steps}
    for step, number in reversed(own.steps.items()):
        needed.update(reads[step] if number in needed else ())
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    kept = tuple(
        step._replace(operands=tuple(map(numbers.get, reads[step])) or step.operands)
        for step, number in own.steps.items()
        if number in needed
    )
    return Graph(name, kinds, kept, tree_map(numbers.get, result))
