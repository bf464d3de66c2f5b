"""Finds a graph's kinks, and its slope just beside each one, where the chain rule may give 0 / 0 or the wrong side.

The slope is a difference quotient over a tiny step, in decimals of several hundred digits. It is worked out once, when
a rule is differentiated, so a kernel only has to compare its argument with the kink's place.
"""

import decimal
import functools
import math
import operator
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

import numpy as np

from numbadcn.sampling.graph import BOOL, COMPARISONS, OPERATIONS, REAL, Graph, Step, leaves

_CONTEXT = decimal.Context(prec=300, traps=[])  # with no traps it has infinities and NaN, as floats do
_STEPS = Decimal("1e-30"), Decimal("1e-60")
_PLACES_PER_PIXEL = 240  # which has sixteenths, thirds and tenths
_ROUNDING = 1e-13
_ASIDE = 0.0271  # is no simple fraction, and its eighth power is over `_ROUNDING`
_VANISHING = {"abs": 0, "sqrt": 0, "log": 0, "pow": 0, "truediv": 1}  # each has a kink where this operand is zero


def _sine_series(angle: Decimal) -> Decimal:
    total = term = angle
    for power in range(3, 250, 2):
        term *= -angle * angle / (power * (power - 1))
        total += term
    return total


@functools.cache
def _pi() -> Decimal:
    """Return pi as the root of the sine. Each round triples its digits."""
    return functools.reduce(lambda guess, _: guess + _sine_series(guess), range(3), Decimal(math.pi))


def _sin(angle: Decimal) -> Decimal:
    return _sine_series(angle.remainder_near(2 * _pi()))


def _as_meant(number: float) -> Decimal:
    """Return the simple fraction, or fraction of pi, that a float is the rounding of; or else the float itself."""
    for unit in (Decimal(1), _pi()) if math.isfinite(number) else ():
        ratio = Fraction(number / float(unit)).limit_denominator(1000)
        if abs(ratio * float(unit) - number) <= 4 * math.ulp(number):
            return unit * ratio.numerator / ratio.denominator
    return Decimal(number)


_IN_DECIMALS: dict[str, Callable[..., Decimal]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg", "abs", *COMPARISONS)},
    "pow": lambda a, b: a**b if b else Decimal(1),
    "where": lambda test, a, b: a if test else b,
    "cast": Decimal,
    "floor": lambda a: a.to_integral_value(decimal.ROUND_FLOOR),
    "sqrt": Decimal.sqrt,
    "exp": Decimal.exp,
    "log": Decimal.ln,
    "sin": _sin,
    "cos": lambda a: _sin(a + _pi() / 2),
    "tanh": lambda a: 1 - 2 / ((2 * a).exp() + 1),
}


@np.errstate(all="ignore")
def slopes_beside(graph: Graph, place: float, side: int) -> list[float]:
    """Return each result's slope on the right of `place`, or for a `side` of -1 on its left. NaN stands for none."""
    as_meant = functools.cache(_as_meant)

    def apply(step: Step, *operands: Decimal) -> Decimal | int:
        if step.operation == "constant":
            return as_meant(step.operands[0]) if step.kind == REAL else step.operands[0]
        if step.kind == REAL or step.operation in COMPARISONS:
            return _IN_DECIMALS[step.operation](*operands)
        if step.operation == "cast":
            return int(operands[0]) if math.isfinite(operands[0]) else 0
        return np.asarray(OPERATIONS[step.operation](np, *map(np.asarray, operands))).item()

    def quotients(step: Decimal) -> list[float]:
        near, far = (leaves(graph.interpret(apply, as_meant(place) + count * step)) for count in (1, 2))
        return [float((b - a) / step) for a, b in zip(near, far, strict=True)]

    with decimal.localcontext(_CONTEXT):
        coarse, fine = (np.array(quotients(side * step)) for step in _STEPS)
    return np.where(np.abs(coarse - fine) < 1e-4 * (1 + np.abs(fine)), fine, np.nan).tolist()


@np.errstate(all="ignore")
def kinks_of(graph: Graph, low: float, high: float) -> dict[float, bool]:
    """Return the places from `low` to `high` where a graph may have a kink, each with whether rounding blurs it.

    The places that are tried are simple fractions, and the graph's constants as moved by whole pixels.
    """
    grid = np.arange(low * _PLACES_PER_PIXEL, high * _PLACES_PER_PIXEL + 1) / _PLACES_PER_PIXEL
    constants = [step.operands[0] for step in graph.steps if step.operation == "constant" and step.kind == REAL]
    moved = np.add.outer(np.outer(constants, (1, -1)), np.arange(-4, 5))
    places = np.union1d(grid, moved[(moved > low) & (moved < high) & (np.abs(moved) > 1e-6)])
    found: dict[float, bool] = {}

    def apply(step: Step, *operands: np.ndarray) -> np.ndarray:
        if step.operation not in OPERATIONS:
            kind = {BOOL: bool, REAL: float}.get(step.kind, np.int64)
            return np.asarray((operands or step.operands)[0]).astype(kind)
        result, gaps = OPERATIONS[step.operation](np, *operands), np.ones(())
        if step.operation in COMPARISONS:
            gaps = operands[0] - operands[1]
        elif step.operation == "floor":
            gaps = operands[0] - np.rint(operands[0])
        elif step.operation in _VANISHING:
            gaps = operands[_VANISHING[step.operation]]
        if gaps.ndim:  # a gap that stays closed on both sides of a place makes no kink there
            at, before, after = np.abs(gaps)
            for index in np.flatnonzero((at < _ROUNDING) & ~(np.maximum(before, after) < _ROUNDING)):
                found[places[index].item()] = found.get(places[index].item(), False) or bool(at[index])
        return result

    graph.interpret(apply, places + np.array([[0], [-_ASIDE], [_ASIDE]]))
    return found
