"""The derivative of a graph of one argument, by the chain rule in forward mode."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbadcn.sampling.graph import REAL, Graph, Step, tree_map
from numbadcn.sampling.tracing import replay, trace

# For an operation's result y and its operands: the derivative by each operand. Other operations have none.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "truediv": lambda y, a, b: (1 / b, -y / b),
    "pow": lambda y, a, b: (b * a ** (b - 1), y * np.log(a)),
    "neg": lambda y, a: (-1,),
    "abs": lambda y, a: (np.where(a < 0, -1.0, 1.0),),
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


def _chain(step: Step, *operands: _Dual) -> _Dual:
    values = [each.value for each in operands]
    result = replay(step, *values)
    if step.kind != REAL or all(each.slope is None for each in operands):
        return _Dual(result)
    if step.operation == "where":
        return _Dual(result, replay(step, values[0], *(each.slope_or_zero for each in operands[1:])))
    if step.operation not in _PARTIALS:
        return _Dual(result)
    partials = zip(_PARTIALS[step.operation](result, *values), operands, strict=True)
    terms = [partial * each.slope for partial, each in partials if each.slope is not None]
    return _Dual(result, functools.reduce(operator.add, terms))


def derivative(graph: Graph) -> Graph:
    def slopes(argument: Any) -> Any:
        return tree_map(operator.attrgetter("slope_or_zero"), graph.interpret(_chain, _Dual(argument, 1.0)))

    return trace(f"{graph.name}_slope", slopes, REAL)
