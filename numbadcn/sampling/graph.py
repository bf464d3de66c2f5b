"""Holds an elementwise function as plain data: a list of steps, each an operation on earlier ones."""

import functools
import hashlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# The kinds of value, from narrowest to widest. A backend chooses the float type that REAL stands for.
KINDS = BOOL, INT32, INT64, REAL = "bool", "int32", "int64", "real"

Tree = Any  # a value, or nested tuples of values


class Step(NamedTuple):
    operation: str  # "argument", "constant", "cast", or one of OPERATIONS
    operands: tuple[Any, ...]  # the numbers of earlier steps; or a constant's value
    kind: str


def _named(name: str) -> Callable[..., Any]:
    return lambda xp, *operands: getattr(xp, name)(*operands)


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda xp, *operands: function(*operands)


def _floor_divide(a: Any, b: Any) -> Any:
    """Divide and round down. A tensor's `//` would be exported to ONNX as a division that rounds toward zero."""
    return a.div(b, rounding_mode="floor") if hasattr(a, "div") else a // b


MATH = "floor", "sqrt", "exp", "log", "sin", "cos", "tanh"
COMPARISONS = "lt", "le", "eq", "ne"
_OPERATORS = "add", "sub", "mul", "truediv", "pow", "neg", "abs", "and_", "or_", "invert", *COMPARISONS

# What each operation means, for arrays of the library `xp`. Integers divide as in NumPy: down, and by zero to zero.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _operator(getattr(operator, name)) for name in _OPERATORS},
    **{name: _named(name) for name in (*MATH, "where")},
    "floordiv": lambda xp, a, b: _floor_divide(a, xp.where(b == 0, 1, b)) * (b != 0),
    "is_below": lambda xp, index, size: (index >= 0) & (index < size),
    "fma": lambda xp, a, b, c: a * b + c,  # which kernels round once. It is for `frames`
    "round": _named("round"),  # halves go to even. It is for `frames` too
    "exponent": lambda xp, x: xp.frexp(x)[1] - 1.0,  # this and the next are for `elementary`
    "power_of_two": lambda xp, whole: 2.0**whole,
}


def leaves(tree: Tree) -> Iterator[Any]:
    if isinstance(tree, tuple):
        for member in tree:
            yield from leaves(member)
    else:
        yield tree


def tree_map(function: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(tree_map(function, member) for member in tree)
    return function(tree)


@dataclass(frozen=True, repr=False, eq=False)
class Graph:
    """A graph is an elementwise function as a list of steps, of which the first are its arguments.

    `arguments` has each argument's kind, and `result` has the number of each result's step.
    """

    name: str
    arguments: tuple[Tree, ...]
    steps: tuple[Step, ...]
    result: Tree

    def interpret(self, apply: Callable[..., Any], *arguments: Tree) -> Tree:
        """Return the result when each step's value is `apply(step, *operands)`. A constant has no operands."""
        values = list(leaves(arguments))
        for step in self.steps[len(values) :]:
            values.append(apply(step, *(values[at] for at in step.operands if step.operation != "constant")))
        return tree_map(values.__getitem__, self.result)

    def on_arrays(self, xp: Any, cast: Callable[[Any, str], Any], *arguments: Tree) -> Tree:
        """Evaluate the graph in NumPy or PyTorch. `cast(value, kind)` makes an array of a number or another array."""

        def apply(step: Step, *operands: Any) -> Any:
            if step.operation in OPERATIONS:
                return OPERATIONS[step.operation](xp, *operands)
            return cast((operands or step.operands)[0], step.kind)

        return self.interpret(apply, *arguments)

    @np.errstate(all="ignore")
    def __call__(self, *arguments: Tree, bits: int = 64) -> Tree:
        """Evaluate the graph in NumPy, with reals and narrow integers of so many `bits`."""
        types = {BOOL: "bool", INT32: f"int{bits}", INT64: "int64", REAL: f"float{bits}"}

        def cast(value: Any, kind: str) -> np.ndarray:
            return np.asarray(value).astype(types[kind])

        return self.on_arrays(np, cast, *map(cast, leaves(arguments), leaves(self.arguments)))

    @property
    def is_singular(self) -> bool:
        """Return whether the function or its slope may be infinite or undefined somewhere."""
        return any(step.operation in ("truediv", "pow", "sqrt", "log") for step in self.steps)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.arguments, self.steps, self.result)).encode()).hexdigest()[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        """Return a text that changes whenever the function does, since it keys the kernel caches."""
        return f"<{self.name} {self.digest}>"
