"""Translates activations and arithmetic into elementwise layers, with any single number written into the function."""

import functools
import math
from collections.abc import Callable

import numpy as np

from numbadcn.layers._activations import ACTIVATIONS, Function, elu, erf, gelu, hardsigmoid, leaky_relu, sigmoid, traced
from numbadcn.layers._compiler.values import Value
from numbadcn.layers._elementwise import Affine, mapped
from numbadcn.layers._onnx.folding import BINARY, UNARY
from numbadcn.layers._onnx.site import Site
from numbadcn.sampling.tracing import Symbol, apply

# Each takes the operands, and then the attributes by their names in ONNX and with its defaults.
_FUNCTIONS: dict[str, Function] = {
    **UNARY,
    **BINARY,
    **{name: ACTIVATIONS[name.lower()] for name in ("Relu", "Sigmoid", "Softplus", "Mish", "HardSwish")},
    "LeakyRelu": lambda x, alpha=0.01: leaky_relu(x, alpha),
    "PRelu": leaky_relu,
    "Elu": elu,
    "Selu": lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * elu(x, alpha),
    "Celu": lambda x, alpha=1.0: alpha * elu(x / alpha),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: hardsigmoid(x, alpha, beta),
    "Swish": lambda x, alpha=1.0: x * sigmoid(alpha * x),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Gelu": gelu,
    "Erf": erf,
    "Reciprocal": lambda x: 1 / x,
    "Div": np.divide,
    "Pow": np.power,
    "Clip": lambda x, low=None, high=None: np.clip(x, low, high),
    "Where": lambda test, a, b: apply("where", test, a, b),
}


def _as_affine(operator: str, constant: np.ndarray, comes_first: bool) -> Affine:
    """Return a sum, a difference, a product or a quotient with one constant for each channel."""
    terms = constant.astype(np.float64).ravel()
    if operator in ("Mul", "Div"):
        return Affine(terms if operator == "Mul" else 1 / terms, np.zeros(len(terms)))
    sign = -1.0 if operator == "Sub" else 1.0
    return Affine(np.full(len(terms), sign if comes_first else 1.0), terms if comes_first else sign * terms)


def _by_channel(site: Site) -> Value | None:
    """Return the node as a scale and shift of each channel, which a convolution can absorb, if it is that."""
    operator, comes_first = site.node.operator, isinstance(site[0], np.ndarray)
    value, constant = (site[1], site[0]) if comes_first else (site[0], site[1])
    if operator not in ("Add", "Sub", "Mul", *["Div"] * (not comes_first)) or not isinstance(constant, np.ndarray):
        return None
    wanted = 1, *value.shape[1:2], *[1] * (len(value.shape) - 2)
    if constant.size == 1 or (1,) * (len(value.shape) - constant.ndim) + constant.shape != wanted:
        return None
    return site.apply(site.make(_as_affine, operator, constant, comes_first), value)


def _number(operand: np.ndarray | None) -> float | None:
    return None if operand is None else float(operand.item())


def _elementwise(site: Site) -> Value:
    if affine := _by_channel(site):
        return affine
    function = functools.partial(_FUNCTIONS[site.node.operator], **site.node.attributes)
    if site.node.operator in BINARY and len(site.operands) != 2:  # Sum, Max and Min take any number
        return functools.reduce(lambda *pair: mapped(traced(function, 2), site.name, *pair), site.values())
    rank = max(len(each.shape) for each in site.operands if each is not None)
    like = site.value(first := next(each for each in site.operands if isinstance(each, Value)), first, rank)
    is_array = [isinstance(each, Value) or (each is not None and math.prod(each.shape) != 1) for each in site.operands]
    values = [site.value(site[at], like, rank) for at, own in enumerate(is_array) if own]

    def with_numbers(*symbols: Symbol) -> Symbol:
        left = iter(symbols)
        return function(*(next(left) if own else _number(site[at]) for at, own in enumerate(is_array)))

    return mapped(traced(with_numbers, len(values)), site.name, *values)


TRANSLATIONS: dict[str, Callable[[Site], Value]] = dict.fromkeys(_FUNCTIONS, _elementwise)
