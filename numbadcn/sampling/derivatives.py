"""Differentiates a graph by one of its arguments, by the chain rule in forward mode, and from the right at a kink.

Slopes settle most ties. Where they cannot, as for `sqrt(t * t)` at 0, the derivative has a constant from `limits`.
That needs the kink's place, so it is only for graphs of one argument.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbadcn.sampling.graph import REAL, Graph, Step, Tree, leaves, tree_map
from numbadcn.sampling.limits import kinks_of, slopes_beside
from numbadcn.sampling.tracing import Symbol, apply, cast, inline, replay, trace

# For an operation's result y and its operands: the derivative by each operand. Other operations have none.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "truediv": lambda y, a, b: (np.divide(1, b), np.divide(-y, b)),
    "pow": lambda y, a, b: (b * np.power(a, b - 1), y * np.log(a)),
    "neg": lambda y, a: (-1,),
    "sqrt": lambda y, a: (0.5 / y,),
    "exp": lambda y, a: (y,),
    "log": lambda y, a: (1 / a,),
    "sin": lambda y, a: (np.cos(a),),
    "cos": lambda y, a: (-np.sin(a),),
    "tanh": lambda y, a: (1 - y * y,),
}
_LINEAR = "add", "sub", "mul", "neg"


@dataclass(frozen=True)
class _Dual:
    value: Any
    slope: Any = None  # `None` for a constant, as zero times an infinite partial derivative would be NaN

    @property
    def slope_or_zero(self) -> Any:
        return 0.0 if self.slope is None else self.slope


def _is_less(a: _Dual, b: _Dual, or_equal: bool) -> Any:
    """Return whether `a` is less than `b` just to the right of the argument, where their slopes settle a tie."""
    slopes = a.slope_or_zero, b.slope_or_zero
    return np.where(operator.le(*slopes) if or_equal else operator.lt(*slopes), a.value <= b.value, a.value < b.value)


def _chain(is_singular: bool, step: Step, *operands: _Dual) -> _Dual:
    values, moves = [each.value for each in operands], any(each.slope is not None for each in operands)
    result = replay(step, *values)
    if moves and step.operation in ("lt", "le"):
        return _Dual(_is_less(operands[0], operands[1], step.operation == "le"))
    if moves and step.operation in ("eq", "ne") and operands[0] is not operands[1]:
        alike = replay(step, *(each.slope_or_zero for each in operands))
        return _Dual(apply("and_" if step.operation == "eq" else "or_", result, alike))
    if moves and step.operation == "floor":
        return _Dual(result - _is_less(operands[0], _Dual(result), False))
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
    if is_singular and step.operation not in _LINEAR:  # zero times infinity, as in a root of what is clipped to zero
        terms = [np.where(np.isnan(term), 0.0, term) for term in terms]
    return _Dual(result, functools.reduce(operator.add, terms))


def _by_the_chain_rule(graph: Graph, by: int) -> Graph:
    def settled(dual: _Dual) -> Any:
        slope = cast(dual.slope_or_zero, REAL)
        return cast(np.where(np.abs(slope) < np.inf, slope, 0.0), REAL) if graph.is_singular else slope

    def slopes(*arguments: Symbol) -> Tree:
        duals = (_Dual(each, 1.0 if number == by else None) for number, each in enumerate(arguments))
        return tree_map(settled, graph.interpret(functools.partial(_chain, graph.is_singular), *duals))

    return trace(f"{graph.name}_slope", slopes, *graph.arguments)


@np.errstate(all="ignore")
def derivative(graph: Graph, low: float = -8, high: float = 8, by: int = 0) -> Graph:
    """Return a graph's derivative `by` one argument, which is from `low` to `high` and reaches that from the left.

    Where it would be infinite or undefined, it is 0: offsets start on whole pixels, which is where that happens.
    """
    chained = _by_the_chain_rule(graph, by)
    if len(graph.arguments) > 1:
        return chained
    mended: dict[int, dict[float, float]] = {}  # for a result's number, the slope at each place where that is wrong
    for place, is_blurred in kinks_of(graph, low, high).items():
        slopes = slopes_beside(graph, place, -1 if place == high else 1)
        found = (leaves(chained(place, bits=bits)) for bits in (64, 32))
        for number, (slope, wide, narrow) in enumerate(zip(slopes, *found, strict=True)):
            agrees = np.isclose(wide, slope, 1e-7, 1e-7) and np.isclose(narrow, slope, 1e-4, 1e-4)
            if np.isfinite(slope) and (is_blurred or not agrees):
                mended.setdefault(number, {})[place] = slope

    def with_limits(x: Symbol) -> Any:
        numbers = itertools.count()

        def mend(slope: Any) -> Any:
            for place, limit in mended.get(next(numbers), {}).items():
                slope = np.where(x == place, limit, slope)
            return slope

        return tree_map(mend, inline(chained, x))

    return trace(chained.name, with_limits, REAL) if mended else chained
