"""Joins layers in a chain or side by side. Either runs as one program, whose intermediate arrays are channels-last."""

import functools
import itertools
import textwrap
from collections.abc import Iterator

from numbadcn.core.specs import Spec
from numbadcn.layers._base import Layer, Shape
from numbadcn.layers._convolutions import VarConv2d
from numbadcn.layers._tracer import Tracer
from numbadcn.problems.network import Place


class _Container(Layer):
    def __init__(self, *layers: Layer) -> None:
        if not layers:
            raise ValueError(f"{type(self).__name__} has no layers; expected at least one")
        for number, layer in enumerate(layers):
            if not isinstance(layer, Layer) or isinstance(layer, VarConv2d) or len(layer._INPUTS) > 1:
                raise TypeError(f"layer {number} is a {type(layer).__name__}; expected a numbadcn layer of one array")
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
    """Runs `layers` in a chain, each on the output of the one before. An index gives a layer, and a slice a chain."""

    def __getitem__(self, index: int | slice) -> Layer:
        return Sequential(*self._layers[index]) if isinstance(index, slice) else self._layers[index]

    def _shapes(self, shape: Shape) -> list[Shape]:
        return list(itertools.accumulate(self, lambda shape, layer: layer._shape(shape), initial=shape))[1:]

    def _shape(self, shape: Shape) -> Shape:
        return self._shapes(shape)[-1]

    def _trace(self, tracer: Tracer, output: Place, input: Place) -> None:
        specs = [Spec.dense(shape, input.spec.dtype, True) for shape in self._shapes(input.spec.shape)[:-1]]
        even_bytes, odd_bytes = (max((spec.nbytes for spec in specs[first::2]), default=0) for first in (0, 1))
        with tracer.room(even_bytes) as even, tracer.room(odd_bytes) as odd:
            between = [put(spec) for spec, put in zip(specs, itertools.cycle((even, odd)))]
            for layer, (source, target) in zip(self, itertools.pairwise([input, *between, output]), strict=True):
                layer._trace(tracer, target, source)


class Concat(_Container):
    """Runs `layers` side by side on one input. Each writes straight into its own channels of the output."""

    def __getitem__(self, index: int) -> Layer:
        return self._layers[index]

    def _shape(self, shape: Shape) -> Shape:
        shapes = [layer._shape(shape) for layer in self]
        if len({each[2:] for each in shapes}) > 1:
            raise ValueError(f"input has shape {shape}, for which the branches give {shapes}; expected one size")
        return shape[0], sum(each[1] for each in shapes), *shapes[0][2:]

    def _trace(self, tracer: Tracer, output: Place, input: Place) -> None:
        ends = itertools.accumulate((layer._shape(input.spec.shape)[1] for layer in self), initial=0)
        parts = zip(self, itertools.pairwise(ends), strict=True)
        tracer.fork([functools.partial(layer._trace, tracer, output.channels(*cut), input) for layer, cut in parts])
