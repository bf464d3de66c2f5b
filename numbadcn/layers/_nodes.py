"""Provides the nodes from which a `Model` is composed. A layer that is called on nodes returns nodes."""

import itertools
import numbers
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from numbadcn.core.arrays import Array
from numbadcn.core.waiting import imported

if TYPE_CHECKING:
    from numbadcn.layers._base import Layer

Operand: TypeAlias = "Node | float | Array"
_numbers = itertools.count()


class Application:
    """An application is one call of a layer on nodes."""

    def __init__(self, layer: "Layer", inputs: tuple["Node", ...], name: str | None) -> None:
        self.layer, self.inputs, self.name, self.number = layer, inputs, name, next(_numbers)


def _arithmetic(function: Callable[..., object], swaps: bool = False) -> Callable[["Node", Operand], "Node"]:
    def method(self: "Node", other: Operand) -> "Node":
        layers = imported("numbadcn.layers")
        ordered = (lambda a, b: function(b, a)) if swaps else (lambda a, b: function(a, b))
        if isinstance(other, numbers.Real):
            return layers.Elementwise(lambda a: ordered(a, float(other)))(self)
        return layers.Elementwise(ordered)(self, other if isinstance(other, Node) else layers.Constant(other)(self))

    return method


class Node:
    """A node stands for an array in a `Model` that is being composed.

    It takes `+`, `-`, `*` and `/` with another node, a number or a constant array, and slices, as in `node[:, :18]`.
    """

    __array_ufunc__ = None  # so that `array * node` comes here

    def __init__(self, source: Application | None, index: int = 0) -> None:
        self._source, self._index = source, index

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)

    def __neg__(self) -> "Node":
        return self * -1

    def __getitem__(self, index: tuple[slice, ...]) -> "Node":
        if not isinstance(index, tuple) or {type(each) for each in index} != {slice} or index[0] != slice(None):
            raise TypeError(f"the index is {index!r}; expected slices that keep the whole batch, as in node[:, :18]")
        node = self
        for axis, part in enumerate(index):
            if part != slice(None):
                node = imported("numbadcn.layers").Slice(part.start, part.stop, part.step, axis=axis)(node)
        return node

    def __repr__(self) -> str:
        return f"<Node: a result of {type(self._source.layer).__name__}>" if self._source else "Input()"


class Input(Node):
    """This node stands for an input of a `Model`. Call layers on it, and then make the model from it and their results.

    Examples:
        >>> image = nd.layers.Input()
        >>> nd.layers.Model(image, 2 * image + 1)(np.array([[1.0, 2.0]]), backend="reference")
        array([[3., 5.]])
    """

    def __init__(self) -> None:
        super().__init__(None)
