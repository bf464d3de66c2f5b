"""Gives a node's translation its operands and attributes, and sees that it treats each item of a batch alike."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, cast

import numpy as np

from numbadcn.core.specs import Shape
from numbadcn.formats._onnx import Node
from numbadcn.layers._base import Layer
from numbadcn.layers._compiler.values import Value
from numbadcn.layers._elementwise import Constant
from numbadcn.ops.declaration import Option

Operand = Value | np.ndarray  # an array that depends on the input's values, or a constant
Made = TypeVar("Made", bound=Layer)
MOST_ELEMENTS = 2**28  # of a constant that is worked out


class Refused(ValueError):
    """A node is sound, but no layer does what it asks. The message completes a sentence that names the operator."""


def check_size(shape: Sequence[int]) -> None:
    if math.prod(map(int, shape)) > MOST_ELEMENTS:
        raise Refused("that makes a constant of over 2**28 elements")


class Site:
    """A site is one node with its operands, of which an absent one is `None`.

    The file's arithmetic on shapes sees a `batch` that it allows, which need not be the one that the layer was given.
    Layers whose arrays are all `fixed`, whatever the input's shape, are `kept` for other shapes.
    """

    def __init__(
        self,
        node: Node,
        operands: Sequence[Operand | None],
        batch: int = 1,
        fixed: frozenset[int] = frozenset(),
        kept: dict[Hashable, Layer] | None = None,
    ) -> None:
        self.node, self.operands, self._batch = node, operands, batch
        self._fixed, self._kept = fixed, {} if kept is None else kept
        weight = "".join(node.inputs[1:2])
        self.name = weight.removesuffix(".weight") if weight.endswith(".weight") else node.name

    def __getitem__(self, index: int) -> Option:
        return self.operands[index] if index < len(self.operands) else None

    def option(self, name: str, default: Option = None, index: int | None = None) -> Option:
        """Return an attribute, or as plain numbers the operand at an `index` that took its place in later opsets."""
        if index is None or (array := self[index]) is None:
            return self.node.attributes.get(name, default)
        return tuple(array.tolist()) or default if array.ndim else array.item()

    def shape(self, operand: Operand) -> Shape:
        """Return an operand's shape as the file sees it."""
        return (operand.rows * self._batch, *operand.shape[1:]) if isinstance(operand, Value) else operand.shape

    def axis(self, axis: int, value: Value) -> int:
        """Return an axis along which the node works, counted from the first."""
        if not (found := range(len(value.shape))[axis]):
            raise Refused("along the batch")
        return found

    def make(self, kind: Callable[..., Made], *arguments: Option, **keywords: Hashable) -> Made:
        """Return `kind(*arguments, **keywords)`, which is made once if it can be, as it copies and packs its arrays."""
        arrays = [id(each) for each in arguments if isinstance(each, np.ndarray)]
        if not self._fixed.issuperset(arrays):
            return kind(*arguments, **keywords)
        others = [None if isinstance(each, np.ndarray) else each for each in arguments]
        if (key := (kind, *arrays, *others, *keywords.items())) not in self._kept:
            self._kept.setdefault(key, kind(*arguments, **keywords))
        return cast(Made, self._kept[key])

    def apply(self, layer: Layer, *values: Value) -> Value:
        return cast(Value, layer._trace(self.name, *values))

    def reshaped(self, value: Value, shape: Sequence[int]) -> Value:
        """Return a value in a shape that is given as the file sees it."""
        if math.prod(shape) != math.prod(own := self.shape(value)):
            raise ValueError(f"input has shape {own}; expected it to fit the shape {tuple(shape)}")
        if not shape or shape[0] % self._batch:
            raise Refused("that mixes the items of a batch")
        return value if tuple(shape) == own else value.refolded(tuple(shape[1:]), self.name)

    def value(self, operand: Operand, like: Value, rank: int = 0) -> Value:
        """Return an operand with at least `rank` axes. A constant becomes a value that has the batch of `like`."""
        if isinstance(operand, Value):
            return self.reshaped(operand, (1,) * (rank - len(operand.shape)) + self.shape(operand))
        has_items = operand.ndim >= max(rank, 1) and len(operand) != 1
        if has_items and (len(operand) != self.shape(like)[0] or (operand != operand[:1]).any()):
            raise Refused("with a constant that differs along the batch")
        return self.apply(self.make(_for_one_item, operand, max(rank, operand.ndim, 1)), like)

    def values(self) -> list[Value]:
        """Return all the operands that are present as values of one rank."""
        operands = [each for each in self.operands if each is not None]
        rank, like = max(len(each.shape) for each in operands), next(x for x in operands if isinstance(x, Value))
        like = self.value(like, like, rank)
        return [self.value(each, like, rank) for each in operands]


def _for_one_item(array: np.ndarray, rank: int) -> Constant:
    return Constant(array.reshape((1,) * (rank - array.ndim) + array.shape)[:1])
