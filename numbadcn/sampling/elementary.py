"""Writes float32's elementary functions as short series, which need no branch or call, and so run in vectors."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from numbadcn.sampling.graph import Graph, Step
from numbadcn.sampling.tracing import Symbol, apply, polynomial, replay, trace


def _remainder(x: Any, count: Any, period: float) -> Any:
    """Return `x - count * period`. The period goes in parts, whose products with a count under 2**12 are exact."""
    first = round(period * 2**8) / 2**8
    second = round((period - first) * 2**20) / 2**20
    return x - count * first - count * second - count * (period - first - second)


def _is_odd(x: Any) -> Any:
    return x - 2 * np.floor(x * 0.5) == 1


def _sin(x: Any, phase: float = 0.0) -> Any:
    """Return the sine of `x + phase * pi`."""
    turns = np.floor(x * (1 / np.pi) + (phase + 0.5))
    angle = np.clip(_remainder(x, turns - phase, np.pi), -1.6, 1.6)  # only a huge x is clipped
    value = angle * polynomial(angle * angle, [(-1) ** power / math.factorial(2 * power + 1) for power in range(7)])
    value = np.where(
        np.abs(angle) > np.pi / 2 - 2**-12, np.where(angle < 0, -1.0, 1.0), value
    )  # so cos(0) is exactly 1
    return np.where(np.abs(x) < np.inf, np.where(_is_odd(turns), -value, value), np.nan)


def _exp(x: Any) -> Any:
    """Return the exponential of `x`, or 0 where that would be subnormal."""
    bounded = np.where(x > -87.0, np.minimum(x, 89.0), -87.0)
    twos = np.minimum(np.floor(bounded * (1 / math.log(2)) + 0.5), 127.0)
    value = polynomial(_remainder(bounded, twos, math.log(2)), [1 / math.factorial(power) for power in range(9)])
    return np.where(x > -87.0, value * apply("power_of_two", twos), np.maximum(x, 0.0))


def _log(x: Any) -> Any:
    twos = np.minimum(apply("exponent", x * math.sqrt(2)), 126.0)
    near_one = x * apply("power_of_two", -twos)
    ratio = (near_one - 1) / (near_one + 1)
    value = twos * math.log(2) + ratio * polynomial(ratio * ratio, [2 / power for power in range(1, 12, 2)])
    return np.where((x > 0) & (x < np.inf), value, np.where(x == 0, -np.inf, np.where(x > 0, x, np.nan)))


def _tanh(x: Any) -> Any:
    decay = _exp(-2 * np.abs(x))
    series = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return np.where(np.abs(x) < 0.25, series, np.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


def _pow(base: Any, exponent: Any) -> Any:
    size = _exp(exponent * (_log(np.abs(base)) if isinstance(base, Symbol) else np.log(np.abs(base))))
    sign = apply(
        "where",
        (np.floor(exponent) == exponent) | (base == -np.inf),
        apply("where", _is_odd(exponent), -1.0, 1.0),
        np.nan,
    )
    return apply("where", exponent == 0, 1.0, size * apply("where", base < 0, sign, 1.0))


SERIES: dict[str, Callable[..., Any]] = {
    "sin": _sin,
    "cos": lambda x: _sin(x, 0.5),
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "pow": _pow,
}


@np.errstate(all="ignore")
def with_series(graph: Graph, operations: Collection[str]) -> Graph:
    """Return the graph with each of these `operations` written out as its entry in `SERIES`."""

    def written_out(step: Step, *operands: Any) -> Any:
        varies = any(isinstance(each, Symbol) for each in operands)
        return SERIES[step.operation](*operands) if varies and step.operation in operations else replay(step, *operands)

    if not any(step.operation in operations for step in graph.steps):
        return graph
    return trace(graph.name, lambda *arguments: graph.interpret(written_out, *arguments), *graph.arguments)
