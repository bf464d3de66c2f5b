"""Holds a convolution layer's weight, and its bias and batch norm as one scale and shift."""

import math
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from numbadcn import migrations
from numbadcn.core.arrays import Array, to_host
from numbadcn.core.specs import Spec, sum_type
from numbadcn.layers._activations import ACTIVATIONS, traced
from numbadcn.ops.checks import finish_options
from numbadcn.problems import CLAMPS, Forward, Grid, Operands, Product
from numbadcn.problems.network import Call, Constant, Place, Stored
from numbadcn.sampling.graph import Graph

_STATISTICS = "weight", "bias", "running_mean", "running_var"
_CLAMPING = {traced(ACTIVATIONS[name], 1): name for name in CLAMPS if name}


def vector(name: str, array: Array, count: int) -> np.ndarray:
    values = to_host(name, array)
    values.flags.writeable = False
    if values.shape != (count,):
        raise ValueError(f"{name} has shape {values.shape}; expected ({count},), one value for each filter")
    return values


@dataclass(frozen=True, eq=False, repr=False)
class BatchNorm:
    """Holds a batch norm, which a layer takes as `batch_norm` and applies as it stores each sum `z`.

    The norm stands for `weight * (z - running_mean) / sqrt(running_var + eps) + bias`. The arrays `weight`, `bias`,
    `running_mean` and `running_var` are each (O,), with one value for each filter. `eps` is a number.

    Examples:
        >>> norm = nd.layers.BatchNorm(np.ones(1), np.zeros(1), np.array([3.0]), np.array([4.0]), eps=0)
        >>> nd.layers.Linear(np.ones((1, 1)), batch_norm=norm)(np.array([[7.0]]))
        array([[2.]])
    """

    weight: Array
    bias: Array
    running_mean: Array
    running_var: Array
    eps: float = 1e-5

    def __post_init__(self) -> None:
        count = to_host("weight", self.weight).size
        for name in _STATISTICS:
            object.__setattr__(self, name, vector(name, getattr(self, name), count))
        if not 0 <= self.eps < math.inf:
            raise ValueError(f"eps is {self.eps}; expected a small number, not negative")
        variance = np.asarray(self.running_var)
        if (wrong := np.flatnonzero(~(variance.astype(np.float64) + self.eps > 0))).size:
            raise ValueError(f"running_var has {variance[wrong[0]]} at {wrong[0]}; expected a variance")

    def folded(self, bias: Array | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return, in float64, the scale and shift that do to a sum what adding `bias` and then this norm would."""
        gamma, beta, mean, variance = (getattr(self, name).astype(np.float64) for name in _STATISTICS)
        scale = gamma / np.sqrt(variance + self.eps)
        return scale, beta + scale * ((0 if bias is None else vector("bias", bias, len(mean))) - mean)

    def __repr__(self) -> str:
        return f"BatchNorm({self.weight.shape[0]}, eps={self.eps:g})"


class Finish(NamedTuple):
    """A finish holds what a convolution's store does beyond its own layer's part, and the precision of its product."""

    gain: float = 1.0  # of each sum, before the bias
    scales: tuple[Constant, ...] = ()  # each has a row of shifts and one of scales, which follow the layer's own
    function: Graph | None = None  # as in `Product`
    precision: str | None = None


class Filters:
    __setstate__ = migrations.with_unit_scale

    def __init__(
        self,
        weight: np.ndarray,
        count: int,
        bias: Array | None,
        batch_norm: BatchNorm | None,
        activation: str | None,
        scale: float = 1.0,
    ) -> None:
        self.scale = scale  # of each sum, before the bias
        self.bias = None if bias is None else vector("bias", bias, count)
        self.batch_norm, self.activation = batch_norm, finish_options(activation, None)[0]
        if not isinstance(batch_norm, BatchNorm | None):
            raise TypeError(f"batch_norm is a {type(batch_norm).__name__}; expected a numbadcn.layers.BatchNorm")
        if batch_norm and batch_norm.weight.shape[0] != count:
            raise ValueError(
                f"batch_norm has {batch_norm.weight.shape[0]} channels; expected {count}, one for each filter"
            )
        shift = self.bias
        if batch_norm or scale != 1:
            plain = np.ones(count), np.zeros(count) if self.bias is None else self.bias
            factors, added = batch_norm.folded(self.bias) if batch_norm else plain
            shift = np.stack([added, scale * factors])
        self.weight = Constant(weight, channels_last=True)
        self._shift = None if shift is None else Constant(shift)

    def spec(self, dtype: str) -> Spec:
        """Return the spec of the weight as it is stored for an input of `dtype`."""
        return self.weight.stored(dtype).spec

    def _terms(self, count: int, finish: Finish) -> Constant | None:
        """Return the bias, or the shifts and the scales. A function needs some, so that no path skips the finish."""
        if finish.gain == 1 and not finish.scales and (self._shift or not finish.function):
            return self._shift
        if (key := (finish.gain, finish.scales)) not in self.weight.derived:
            terms, own = np.array([[0.0], [1.0]]).repeat(count, axis=1), self._shift
            if own:
                terms[: own.values.ndim] = own.values
            terms[1] *= finish.gain
            for shift, scale in (each.values for each in finish.scales):
                terms *= scale
                terms[0] += shift
            self.weight.derived.setdefault(key, Constant(terms))
        return self.weight.derived[key]

    def call(self, problem: Forward | Grid, finish: Finish, output: Place, **operands: Place | int) -> Call:
        """Return the call of a convolution that was checked without a bias, with all that its store does."""
        (filters, groups), dtype = cast(Product, problem.product)[:2], problem.output.dtype
        activation, function = self.activation, finish.function
        if not activation and function in _CLAMPING:
            activation, function = _CLAMPING[function], None
        terms = self._terms(filters, finish._replace(function=function))
        is_scaled = bool(terms and terms.values.ndim == 2)
        product = Product(filters, groups, activation, finish.precision, is_scaled, True, function)
        stored = {"weight": self.weight.stored(dtype)} | ({"bias": terms.stored(sum_type(dtype))} if terms else {})
        given = Operands[Place | Stored | int](**stored, **operands)
        return Call(problem.with_product(product)._replace(output=output.spec), output, given)

    def settings(self, channels: int, filters: int, **geometry: object) -> list[str]:
        """Return the words of a layer's repr. Geometry that is at its default is left out."""
        shown = {"kernel_size": self.weight.values.shape[2:], **geometry}
        words = [f"{name}={value!r}" for name, value in shown.items() if value != (0 if "padding" in name else 1)]
        words += ["bias=True"] * (self.bias is not None) + ["batch_norm=True"] * bool(self.batch_norm)
        return [str(channels), str(filters), *words, *[f"activation={self.activation!r}"] * bool(self.activation)]
