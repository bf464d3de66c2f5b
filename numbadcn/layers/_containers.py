"""Joins layers in a chain or side by side. Either runs as one program, whose intermediate arrays are channels-last."""

import textwrap
from collections.abc import Iterator
from typing import cast

from numbadcn.layers._base import Layer, check_part
from numbadcn.layers._compiler.values import Value
from numbadcn.layers._shapes import joined


class _Container(Layer):
    def __init__(self, *layers: Layer) -> None:
        if not layers:
            raise ValueError(f"{type(self).__name__} has no layers; expected at least one")
        for number, layer in enumerate(layers):
            check_part(f"layer {number}", layer, is_simple=True)
        self._layers = layers

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers)

    def _settings(self) -> list[str]:
        return [repr(layer) for layer in self]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(\n" + textwrap.indent(",\n".join(self._settings()), "    ") + ",\n)"


class Sequential(_Container):
    """Runs `layers` in a chain, each on the output of the one before. An index gives a layer, and a slice a chain.

    Examples:
        >>> chain = nd.layers.Sequential(nd.layers.GlobalAvgPool2d(), nd.layers.Linear(np.ones((10, 3))))
        >>> chain(np.ones((2, 3, 8, 8))).shape
        (2, 10)
    """

    def __getitem__(self, index: int | slice) -> Layer:
        return Sequential(*self._layers[index]) if isinstance(index, slice) else self._layers[index]

    def _trace(self, name: str, *inputs: Value) -> Value:
        value = inputs[0]
        for number, layer in enumerate(self):
            value = cast(Value, layer._trace(f"{name}[{number}]", value))
        return value


class Concat(_Container):
    """Runs `layers` side by side on one input. Each writes straight into its own channels of the output.

    Examples:
        >>> nd.layers.Concat(nd.layers.MaxPool2d(2), nd.layers.AvgPool2d(2))(np.ones((1, 3, 8, 8))).shape
        (1, 6, 4, 4)
    """

    def __getitem__(self, index: int) -> Layer:
        return self._layers[index]

    def _trace(self, name: str, *inputs: Value) -> Value:
        ends = [cast(Value, layer._trace(f"{name}[{number}]", *inputs)) for number, layer in enumerate(self)]
        return joined(ends, 1, name)
