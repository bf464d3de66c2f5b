"""Traces an elementwise NumPy function into a `Graph`, by calling it on symbols that record what is done to them."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbadcn.sampling.graph import (
    BOOL,
    COMPARISONS,
    INT32,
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

_PYTHON_TYPES: dict[str, Any] = dict(zip(KINDS, (bool, int, int, float), strict=True))


class _Affine(NamedTuple):
    """`slope * fraction + intercept`, for a `fraction` from 0 to 1."""

    slope: float
    intercept: float


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """A step's value while a function is traced. `steps` numbers all the steps so far, each of which is kept once."""

    def __init__(self, steps: dict[Step, int], step: Step) -> None:
        self.steps, self.number, self.kind = steps, steps.setdefault(step, len(steps)), step.kind
        self.affine: tuple[Symbol, _Affine] | None = None

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        return self.__array_function__(function, (), operands, options)

    def __array_function__(self, function: Any, types: Any, operands: tuple[Any, ...], options: Any) -> Any:
        if function not in _NUMPY or options:
            known = ", ".join(sorted(each.__name__ for each in _NUMPY))
            raise TypeError(f"np.{function.__name__} cannot be traced so; expected one of {known}, without keywords")
        return _NUMPY[function](*operands)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value; expected np.where in place of `if`, and & or | for logic")


def _kind_of(value: Any) -> str:
    if isinstance(value, Symbol):
        return value.kind
    return {"b": BOOL, "i": INT32, "u": INT32}.get(np.asarray(value).dtype.kind, REAL)


def cast(value: Any, kind: str) -> Any:
    """A symbol or a number as another kind. A real becomes an integer by truncation."""
    if not isinstance(value, Symbol):
        return _PYTHON_TYPES[kind](value)
    return value if value.kind == kind else Symbol(value.steps, Step("cast", (value.number,), kind))


def _as_symbol(steps: dict[Step, int], value: Any, kind: str) -> Symbol:
    value = cast(value, kind)
    return value if isinstance(value, Symbol) else Symbol(steps, Step("constant", (value,), kind))


def _record(operation: str, *operands: Any) -> Symbol:
    """Operands are first cast to the widest kind among them, as in NumPy."""
    steps, tests = next(each.steps for each in operands if isinstance(each, Symbol)), int(operation == "where")
    kind = max(map(_kind_of, operands[tests:]), key=KINDS.index)
    if operation in (*MATH, "truediv", "pow"):
        kind = REAL
    elif kind == BOOL and operation not in ("where", "and_", "or_", "invert"):
        kind = INT32
    kinds = [BOOL] * tests + [kind] * (len(operands) - tests)
    numbers = tuple(_as_symbol(steps, *each).number for each in zip(operands, kinds, strict=True))
    return Symbol(steps, Step(operation, numbers, BOOL if operation in (*COMPARISONS, "is_below") else kind))


def as_fraction(value: Symbol) -> Symbol:
    """Promise that a symbol lies from 0 to 1. Affine functions of it are then simplified, and have a known sign.

    So `1 - abs(fraction - 1)` is exactly `fraction`, and its slope is 1 even where the fraction has rounded to 1.
    """
    value.affine = value, _Affine(1.0, 0.0)
    return value


def _combined(operation: str, a: _Affine, b: _Affine | None = None) -> _Affine | None:
    if b is None:
        ends = a.intercept, a.intercept + a.slope
        if operation == "neg" or (operation == "abs" and max(ends) <= 0):
            return _Affine(-a.slope, -a.intercept)
        return a if operation == "abs" and min(ends) >= 0 else None
    if operation in ("add", "sub"):
        return _Affine(*map(getattr(operator, operation), a, b))
    if operation == "mul" and not (a.slope and b.slope):
        return _Affine(a.slope * b.intercept + b.slope * a.intercept, a.intercept * b.intercept)
    return None


def _simplified(operation: str, operands: tuple[Any, ...]) -> Any:
    """The result straight from a fraction, if it is affine in one; or else `None`."""
    forms = [each.affine if isinstance(each, Symbol) else (None, _Affine(0.0, float(each))) for each in operands]
    fractions = {form[0].number: form[0] for form in forms if form and form[0] is not None}
    if len(fractions) != 1 or len(forms) > 2 or not all(forms):
        return None
    if not (affine := _combined(operation, *(form[1] for form in forms if form))):
        return None
    (fraction,), (slope, intercept) = fractions.values(), affine
    if not slope:
        return intercept
    if slope == -1:
        result = _record("sub", intercept, fraction)
    else:
        result = fraction if slope == 1 else _record("mul", slope, fraction)
        result = _record("add", result, intercept) if intercept else result
    result.affine = fraction, affine
    return result


def apply(operation: str, *operands: Any) -> Any:
    """One of OPERATIONS, on symbols and numbers."""
    if not any(isinstance(each, Symbol) for each in operands):
        with np.errstate(all="ignore"):
            return np.asarray(OPERATIONS[operation](np, *map(np.asarray, operands))).item()
    simple = _simplified(operation, operands)
    return _record(operation, *operands) if simple is None else simple


def _floor_divide(a: Any, b: Any) -> Any:
    return np.floor(a / b) if REAL in map(_kind_of, (a, b)) else apply("floordiv", a, b)


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, Symbol) or exponent not in range(1, 9):
        return apply("pow", base, exponent)
    return functools.reduce(operator.mul, [base] * int(exponent))


_RENAMED = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "negative": "neg", "absolute": "abs",
    "less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne", "where": "where",
    "bitwise_and": "and_", "bitwise_or": "or_", "invert": "invert", **dict(zip(MATH, MATH, strict=True)),
}  # fmt: skip
_NUMPY: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): functools.partial(apply, operation) for name, operation in _RENAMED.items()},
    np.greater: lambda a, b: apply("lt", b, a),
    np.greater_equal: lambda a, b: apply("le", b, a),
    np.minimum: lambda a, b: np.where(a < b, a, b),
    np.maximum: lambda a, b: np.where(a < b, b, a),
    np.clip: lambda a, low, high: np.minimum(np.maximum(a, low), high),
    np.floor_divide: _floor_divide,
    np.remainder: lambda a, b: a - _floor_divide(a, b) * b,
    np.power: _power,
    np.isnan: lambda a: a != a,
}


def is_below(index: Any, size: Any) -> Any:
    """`0 <= index < size`, which kernels test with one unsigned comparison."""
    return apply("is_below", index, size)


def replay(step: Step, *operands: Any) -> Any:
    """A step of a graph, on symbols and numbers."""
    if step.operation in OPERATIONS:
        return apply(step.operation, *operands)
    return cast((operands or step.operands)[0], step.kind)


def inline(graph: Graph, *arguments: Tree) -> Tree:
    """Call a graph from a function that is being traced."""
    return graph.interpret(replay, *arguments)


def trace(name: str, function: Callable[..., Tree], *kinds: Tree) -> Graph:
    """`function`, for arguments of these `kinds`. Steps that the result does not need are dropped."""
    steps: dict[Step, int] = {}
    arguments = tree_map(lambda kind: Symbol(steps, Step("argument", (len(steps),), kind)), kinds)
    result = tree_map(lambda value: _as_symbol(steps, value, _kind_of(value)).number, function(*arguments))

    needed = {each.number for each in leaves(arguments)} | set(leaves(result))
    reads = {step: () if step.operation in ("argument", "constant") else step.operands for step in steps}
    for step, number in reversed(steps.items()):
        needed.update(reads[step] if number in needed else ())
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    kept = tuple(
        step._replace(operands=tuple(map(numbers.get, reads[step])) or step.operands)
        for step, number in steps.items()
        if number in needed
    )
    return Graph(name, kinds, kept, tree_map(numbers.get, result))
