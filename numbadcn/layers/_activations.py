"""Writes the usual activations as elementwise NumPy functions, which can be traced."""

import functools
import math
from collections.abc import Callable

import numpy as np

from numbadcn.core.waiting import imported
from numbadcn.sampling.graph import REAL, Graph
from numbadcn.sampling.tracing import Symbol, apply, cast, polynomial, trace

Function = Callable[..., Symbol]
_ERFC_DEGREE = 22  # which gives float64's accuracy


def traced(function: Function, count: int) -> Graph:
    """Return the graph of a function of so many reals."""
    return trace("elementwise", lambda *arguments: cast(function(*arguments), REAL), *[REAL] * count)


def sigmoid(x: Symbol) -> Symbol:
    return 1 / (1 + np.exp(-x))


def softplus(x: Symbol) -> Symbol:
    """Return log(1 + exp(x)). The quotient makes up for the rounding of a sum near 1."""
    decay = np.exp(-np.abs(x))
    total = 1 + decay
    return np.maximum(x, 0.0) + apply("where", total == 1, decay, np.log(total) * decay / (total - 1))


def elu(x: Symbol, alpha: float = 1.0) -> Symbol:
    half = np.tanh(x / 2)  # exp(x) - 1 would cancel near 0
    return apply("where", x > 0, x, 2 * alpha * half / (1 - half))


def leaky_relu(x: Symbol, negative_slope: float | Symbol = 0.01) -> Symbol:
    return apply("where", x < 0, x * negative_slope, x)


def hardsigmoid(x: Symbol, slope: float = 1 / 6, shift: float = 0.5) -> Symbol:
    return np.minimum(np.maximum(x * slope + shift, 0.0), 1.0)


@functools.cache
def _erfc_series() -> list[float]:
    """Return the polynomial in u = 2t - 1 that gives erfc(z) * exp(z * z) / t, where t = 2 / (2 + z)."""
    scaled = imported("scipy.special").erfcx
    series = np.polynomial.Chebyshev.interpolate(lambda u: scaled(4 / (u + 1) - 2) * 2 / (u + 1), _ERFC_DEGREE)
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef))


def _tail(x: Symbol) -> Symbol:
    """Return erfc(abs(x))."""
    t = 2 / (2 + np.abs(x))
    return t * polynomial(2 * t - 1, _erfc_series()) * np.exp(-(x * x))


def erf(x: Symbol) -> Symbol:
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
    return apply("where", np.abs(x) < 0.2, x * polynomial(x * x, terms), np.sign(x) * (1 - _tail(x)))


def gelu(x: Symbol, approximate: str = "none") -> Symbol:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; expected 'none' or 'tanh'")
    if approximate == "tanh":
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    tail = 0.5 * _tail(x * math.sqrt(0.5))
    return x * np.where(x < 0, tail, 1 - tail)


ACTIVATIONS: dict[str, Function] = {
    "relu": lambda x: np.maximum(x, 0.0),
    "relu6": lambda x: np.clip(x, 0.0, 6.0),
    "leaky_relu": leaky_relu,
    "elu": elu,
    "sigmoid": sigmoid,
    "tanh": lambda x: np.tanh(x),
    "silu": lambda x: x * sigmoid(x),
    "gelu": gelu,
    "softplus": softplus,
    "mish": lambda x: x * np.tanh(softplus(x)),
    "hardsigmoid": hardsigmoid,
    "hardswish": lambda x: x * hardsigmoid(x),
}
