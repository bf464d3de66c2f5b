"""The derivative of a graph of one argument, by the chain rule in forward mode. At a kink it is from the right."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbadcn.sampling.graph import REAL, Graph, Step, tree_map
from numbadcn.sampling.tracing import cast, replay, trace

# For an operation's result y and its operands: the derivative by each operand. Other operations have none.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "truediv": lambda y, a, b: (1 / b, -y / b),
    "pow": lambda y, a, b: (b * a ** (b - 1), y * np.log(a)),
    "neg": lambda y, a: (-1,),
    "sqrt": lambda y, a: (0.5 / y,),
    "exp": lambda y, a: (y,),
    "log": lambda y, a: (1 / a,),
    "sin": lambda y, a: (np.cos(a),),
    "cos": lambda y, a: (-np.sin(a),),
    "tanh": lambda y, a: (1 - y * y,),
}


@dataclass(frozen=True)
class _Dual:
    value: Any
    slope: Any = None  # `None` for a constant, as zero times an infinite partial derivative would be NaN

    @property
    def slope_or_zero(self) -> Any:
        return 0.0 if self.slope is None else self.slope


def _is_less(a: _Dual, b: _Dual, or_equal: bool) -> Any:
    """Just to the right of the argument, where the slopes settle a tie."""
    slopes = a.slope_or_zero, b.slope_or_zero
    return np.where(operator.le(*slopes) if or_equal else operator.lt(*slopes), a.value <= b.value, a.value < b.value)


def _chain(step: Step, *operands: _Dual) -> _Dual:
    values, moves = [each.value for each in operands], any(each.slope is not None for each in operands)
    result = replay(step, *values)
    if moves and step.operation in ("lt", "le"):
        return _Dual(_is_less(operands[0], operands[1], step.operation == "le"))
    if moves and step.operation == "abs":
        return _Dual(result, np.where(_is_less(operands[0], _Dual(0.0), False), -operands[0].slope, operands[0].slope))
    if step.kind != REAL or not moves:
        return _Dual(result)
    if step.operation == "where":
        return _Dual(result, replay(step, values[0], *(each.slope_or_zero for each in operands[1:])))
    if step.operation not in _PARTIALS:
        return _Dual(result)
    partials = zip(_PARTIALS[step.operation](result, *values), operands, strict=True)
    terms = [partial * each.slope for partial, each in partials if each.slope is not None]
    return _Dual(result, functools.reduce(operator.add, terms))


def derivative(graph: Graph) -> Graph:
    """Where it would be infinite or undefined, it is 0: offsets start on whole pixels, which is where that happens."""

    def settled(dual: _Dual) -> Any:
        slope = cast(dual.slope_or_zero, REAL)
        return cast(np.where(np.abs(slope) < np.inf, slope, 0.0), REAL) if graph.is_singular else slope

    return trace(f"{graph.name}_slope", lambda x: tree_map(settled, graph.interpret(_chain, _Dual(x, 1.0))), REAL)
