"""Provides the layers that only move elements. They copy nothing where strides, or a place for a result, will do."""

import math
from collections.abc import Sequence
from typing import cast

from numbadcn.core.geometry import frozen, whole_number
from numbadcn.layers._base import Layer, Wiring
from numbadcn.layers._compiler.values import Join, Value
from numbadcn.layers._nodes import Node


def _checked_axis(axis: int) -> int:
    if not isinstance(axis := frozen("axis", axis), int) or not axis:
        raise ValueError(f"axis is {axis!r}; expected any but 0, as no layer mixes the items of a batch")
    return axis


def _axis_of(value: Value, axis: int) -> int:
    if abs(axis) >= len(value.shape):
        raise ValueError(f"input has shape {value.shape}; expected it to have an axis {axis} that is not the batch")
    return axis % len(value.shape)


def joined(values: Sequence[Value], axis: int, name: str) -> Value:
    axis, shapes = _axis_of(values[0], axis), [each.shape for each in values]
    if len({(len(each), *each[1:axis], *each[axis + 1 :]) for each in shapes}) > 1:
        raise ValueError(f"the arrays to join along axis {axis} have shapes {shapes}; expected one size")
    shape = *shapes[0][:axis], sum(each[axis] for each in shapes), *shapes[0][axis + 1 :]
    return values[0].then(Join(axis), shape, name, *values[1:])


def concatenate(nodes: Sequence[Node], axis: int = 1) -> Node:
    """Return the node that joins some `nodes` along an `axis`, which is by default that of the channels.

    The layers that produce the nodes write straight into their parts of the result.

    Examples:
        >>> image = nd.layers.Input()
        >>> model = nd.layers.Model(image, nd.layers.concatenate([image, -image]))
        >>> model(np.array([[1.0, 2.0]]), backend="reference")
        array([[ 1.,  2., -1., -2.]])
    """
    if not nodes or not all(isinstance(each, Node) for each in nodes):
        raise TypeError(f"nodes is {nodes!r:.200}; expected a list of one or more numbadcn.layers.Node")
    return _Concatenate(len(nodes), axis)(*nodes)


class _Concatenate(Layer):
    def __init__(self, count: int, axis: int) -> None:
        self._INPUTS, self._axis = ("input",) * count, _checked_axis(axis)

    def _trace(self, name: str, *inputs: Value) -> Value:
        return joined(inputs, self._axis, name)

    def _settings(self) -> list[str]:
        return [f"axis={self._axis}"]


class Slice(Layer):
    """Takes the elements from `start` to `stop`, `step` apart, along an `axis`, as a Python slice does.

    The axis is by default that of the channels, and cannot be that of the batch.

    Examples:
        >>> nd.layers.Slice(1, None, 2)(np.array([[0.0, 1.0, 2.0, 3.0]]), backend="reference")
        array([[1., 3.]])
    """

    def __init__(self, start: int | None, stop: int | None, step: int | None = None, *, axis: int = 1) -> None:
        ends = {"start": start, "stop": stop, "step": step}
        self._ends = tuple(None if end is None else frozen(name, end) for name, end in ends.items())
        self._axis = _checked_axis(axis)
        slice(*self._ends).indices(0)

    def _trace(self, name: str, *inputs: Value) -> Value:
        axis = _axis_of(inputs[0], self._axis)
        return inputs[0].cut(axis, range(inputs[0].shape[axis])[slice(*self._ends)], name)

    def _settings(self) -> list[str]:
        return [*map(str, self._ends), f"axis={self._axis}"]


class Split(Wiring):
    """Returns a tuple of consecutive parts of these `sizes` along an `axis`, which is by default the channels'.

    Examples:
        >>> offset, mask = nd.layers.Split([18, 9])(np.ones((1, 27, 4, 4)), backend="reference")
        >>> offset.shape, mask.shape
        ((1, 18, 4, 4), (1, 9, 4, 4))
    """

    def __init__(self, sizes: Sequence[int], axis: int = 1) -> None:
        self._sizes, self._axis = tuple(whole_number("sizes", each, least=0) for each in sizes), _checked_axis(axis)
        if not self._sizes:
            raise ValueError("sizes is empty; expected at least one")
        super().__init__(1, len(self._sizes))

    def _trace(self, name: str, *inputs: Value) -> tuple[Value, ...]:
        axis, parts, start = _axis_of(inputs[0], self._axis), [], 0
        if inputs[0].shape[axis] != sum(self._sizes):
            raise ValueError(f"input has shape {inputs[0].shape}; expected {sum(self._sizes)} along axis {axis}")
        for size in self._sizes:
            parts.append(inputs[0].cut(axis, range(start, start := start + size), name))
        return tuple(parts)

    def _settings(self) -> list[str]:
        return [str(self._sizes), f"axis={self._axis}"]


class Permute(Layer):
    """Puts the axes in this `order`. The order begins with 0, as the batch stays first.

    Examples:
        >>> nd.layers.Permute(0, 2, 3, 1)(np.ones((1, 3, 4, 5)), backend="reference").shape
        (1, 4, 5, 3)
    """

    def __init__(self, *order: int) -> None:
        self._order = cast(tuple[int, ...], frozen("order", order))
        if self._order[:1] != (0,) or set(self._order) != set(range(len(order))):
            raise ValueError(f"order is {self._order}; expected each axis once, and the batch's first")

    def _trace(self, name: str, *inputs: Value) -> Value:
        if len(inputs[0].shape) != len(self._order):
            raise ValueError(f"input has shape {inputs[0].shape}; expected {len(self._order)} axes")
        return inputs[0].turned(self._order, name)

    def _settings(self) -> list[str]:
        return list(map(str, self._order))


class Reshape(Layer):
    """Gives each item these `sides`, in row order. One may be -1: `Reshape(-1)` flattens.

    With no -1, an item may fill several rows of the first axis, which a later `Reshape` can join again.

    Examples:
        >>> nd.layers.Reshape(3, -1)(np.ones((2, 3, 4, 5)), backend="reference").shape
        (2, 3, 20)
    """

    def __init__(self, *sides: int) -> None:
        self._sides = tuple(whole_number("sides", each, least=-1) for each in sides)
        if self._sides.count(-1) > 1 or 0 in self._sides:
            raise ValueError(f"sides is {self._sides}; expected positive numbers, and at most one -1")

    def _trace(self, name: str, *inputs: Value) -> Value:
        count, known = inputs[0].rows * math.prod(inputs[0].shape[1:]), abs(math.prod(self._sides))
        if -1 in self._sides and count % known:
            raise ValueError(f"input has shape {inputs[0].shape}; expected each item to fit the shape {self._sides}")
        return inputs[0].refolded(tuple(count // known if each < 0 else each for each in self._sides), name)

    def _settings(self) -> list[str]:
        return list(map(str, self._sides))
