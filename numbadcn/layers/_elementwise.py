"""Provides the layers that work on each element alone. They fuse with one another, and into a convolution's store."""

import inspect

import numpy as np

from numbadcn.core.arrays import Array, to_host
from numbadcn.core.settings import one_of
from numbadcn.layers._activations import ACTIVATIONS, Function, traced
from numbadcn.layers._base import Layer, Wiring
from numbadcn.layers._compiler.values import Map, Scale, Value
from numbadcn.problems import network
from numbadcn.problems.elementwise import MOST_OPERANDS
from numbadcn.sampling.graph import Graph


def mapped(function: Graph, name: str, *inputs: Value) -> Value:
    """Check that some values can be broadcast, and return a traced function of them."""
    shapes = [each.shape for each in inputs]
    sides = [set(each) - {1} or {1} for each in zip(*shapes, strict=False)]
    if len(set(map(len, shapes))) > 1 or max(map(len, sides)) > 1:
        raise ValueError(f"the inputs have shapes {shapes}; expected one rank, and sides that are equal or 1")
    return inputs[0].then(Map(function), tuple(each.pop() for each in sides), name, *inputs[1:])


class Elementwise(Wiring):
    """Applies an elementwise NumPy `function` to one to four arrays of one rank and batch, which are broadcast.

    The function is traced at once, and may use what a sampling rule may.

    Examples:
        >>> gate = nd.layers.Elementwise(lambda value, logit: value / (1 + np.exp(-logit)))
        >>> gate(np.array([[4.0, 6.0]]), np.zeros((1, 1)))
        array([[2., 3.]])
    """

    def __init__(self, function: Function) -> None:
        if not callable(function):
            raise TypeError(f"function is a {type(function).__name__}; expected an elementwise NumPy function")
        if isinstance(function, np.ufunc):
            count = function.nin
        else:
            parameters = inspect.signature(function).parameters.values()
            count = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
        if not 1 <= count <= MOST_OPERANDS:
            raise TypeError(f"function takes {count} arrays; expected 1 to {MOST_OPERANDS}")
        super().__init__(count, None)
        self._function, self._words = traced(function, count), [f"inputs={count}"]

    def _trace(self, name: str, *inputs: Value) -> Value:
        return mapped(self._function, name, *inputs)

    def _settings(self) -> list[str]:
        return self._words


class Activation(Elementwise):
    """Applies the activation of this `name`, as in `torch.nn.functional`.

    The names are relu, relu6, leaky_relu, elu, sigmoid, tanh, silu, gelu, softplus, mish, hardsigmoid and hardswish.
    The `options` are leaky_relu's `negative_slope`, elu's `alpha` and gelu's `approximate`.

    Examples:
        >>> nd.layers.Activation("leaky_relu", negative_slope=0.5)(np.array([[-2.0, 3.0]]))
        array([[-1.,  3.]])
    """

    def __init__(self, name: str, **options: float | str) -> None:
        function = ACTIVATIONS[str(one_of("name", name, tuple(ACTIVATIONS)))]
        if unknown := options.keys() - (known := list(inspect.signature(function).parameters)[1:]):
            raise TypeError(f"{name} has no option {min(unknown)!r}; expected {' or '.join(known) or 'none'}")
        super().__init__(lambda x: function(x, **options))
        self._words = [repr(name), *(f"{key}={value!r}" for key, value in options.items())]


class Affine(Layer):
    """Computes `input * scale + shift` for each channel of an input (N, C, ...). `scale` and `shift` are both (C,).

    `Affine(*norm.folded())` applies a `BatchNorm` as a layer of its own.

    Examples:
        >>> nd.layers.Affine(np.array([2.0, 3.0]), np.array([0.0, 1.0]))(np.ones((1, 2)), backend="reference")
        array([[2., 4.]])
    """

    def __init__(self, scale: Array, shift: Array) -> None:
        scales, shifts = to_host("scale", scale), to_host("shift", shift)
        if scales.ndim != 1 or shifts.shape != scales.shape:
            raise ValueError(f"scale has shape {scales.shape}, and shift {shifts.shape}; expected (C,) for both")
        self._terms = network.Constant(np.stack([shifts, scales]))

    def _trace(self, name: str, *inputs: Value) -> Value:
        if (shape := inputs[0].shape)[1:2] != (channels := self._terms.values.shape[1],):
            raise ValueError(f"input has shape {shape}; expected (N, {channels}, ...)")
        return inputs[0].then(Scale(self._terms), shape, name)

    def _settings(self) -> list[str]:
        return [str(self._terms.values.shape[1])]


class Constant(Layer):
    """Gives the same `values` for each item of its input, which it does not read.

    The values gain leading axes until they have the input's rank. Their first axis must then have length 1.

    Examples:
        >>> nd.layers.Constant(np.array([5.0, 7.0]))(np.zeros((2, 3)), backend="reference")
        array([[5., 7.],
               [5., 7.]])
    """

    def __init__(self, values: Array) -> None:
        self._constant = network.Constant(to_host("values", values))

    def _trace(self, name: str, *inputs: Value) -> Value:
        values, derived = self._constant.values, self._constant.derived
        shape = (1,) * (len(inputs[0].shape) - values.ndim) + values.shape
        if shape[0] != 1:
            raise ValueError(f"values has shape {values.shape}, beside {inputs[0].shape}; expected a batch of 1")
        if shape not in derived:
            derived[shape] = self._constant if shape == values.shape else network.Constant(values.reshape(shape))
        return inputs[0].beside(derived[shape], name)

    def _settings(self) -> list[str]:
        return [f"shape={self._constant.values.shape}"]
