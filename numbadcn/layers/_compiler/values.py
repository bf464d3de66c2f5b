"""Defines what a layer traces itself into: values of known shapes, each made from earlier ones by one step."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from numbadcn.core.specs import Shape
from numbadcn.layers._compiler.kernels import Kernel
from numbadcn.layers._filters import Finish
from numbadcn.problems.network import Constant
from numbadcn.sampling.graph import Graph

_numbers = itertools.count()


class Fixed(NamedTuple):
    """This step gives a constant, which is broadcast to the value's shape."""

    constant: Constant


class Cut(NamedTuple):
    """This step gives a view of some indices along one axis."""

    axis: int
    indices: range


class Turn(NamedTuple):
    """This step gives a view with the axes in another order."""

    order: Shape


class Refold(NamedTuple):
    """This step gives the same elements in the value's shape: as a view, or if the strides forbid that as a copy."""


class Join(NamedTuple):
    """This step concatenates along an axis."""

    axis: int


class Map(NamedTuple):
    """This step applies a function to each element of its inputs, which are broadcast."""

    function: Graph


class Scale(NamedTuple):
    """This step scales and shifts each channel. Its `terms` are the shifts and then the scales, as a `Product`'s."""

    terms: Constant


Step = Fixed | Cut | Turn | Refold | Join | Map | Scale | Kernel


@dataclass(eq=False, repr=False)
class Value:
    """A value is an array inside a network. No step mixes items, so its first axis has some `rows` for each item.

    An input has no `step`. A convolution gains a `finish` and a `residual` as later steps are fused into it.
    """

    step: Step | None
    inputs: list["Value"]
    shape: Shape
    name: str = ""
    rows: int = 1
    finish: Finish = field(default_factory=Finish)
    residual: "Value | None" = None
    number: int = field(default_factory=_numbers.__next__)  # later than those of its inputs

    @property
    def reads(self) -> list["Value"]:
        return [*self.inputs, self.residual] if self.residual else self.inputs

    def then(self, step: Step, shape: Shape, name: str, *others: "Value") -> "Value":
        """Return the value that a step makes of this one and any `others`."""
        if any((each.rows, each.shape[0]) != (self.rows, self.shape[0]) for each in others):
            raise ValueError(f"the inputs have shapes {[each.shape for each in (self, *others)]}; expected one batch")
        return Value(step, [self, *others], shape, name, self.rows)

    def cut(self, axis: int, indices: range, name: str) -> "Value":
        shape = *self.shape[:axis], len(indices), *self.shape[axis + 1 :]
        return self.then(Cut(axis, indices or range(0)), shape, name)

    def turned(self, order: Sequence[int], name: str) -> "Value":
        return self.then(Turn(tuple(order)), tuple(self.shape[axis] for axis in order), name)

    def refolded(self, sides: Shape, name: str) -> "Value":
        """Return the value with these `sides` after its first axis, which takes up the difference."""
        count, each = self.rows * math.prod(self.shape[1:]), math.prod(sides)
        if not (count and each) or count % each:
            raise ValueError(f"input has shape {self.shape}; expected each item to fill rows of shape {sides}")
        return Value(Refold(), [self], (self.shape[0] // self.rows * (count // each), *sides), name, count // each)

    def beside(self, constant: Constant, name: str) -> "Value":
        """Return a constant, whose first axis has length 1, repeated for each row of this value."""
        return Value(Fixed(constant), [], (self.shape[0], *constant.values.shape[1:]), name, self.rows)


Traced = Value | tuple[Value, ...]


def as_tuple(traced: Traced) -> tuple[Value, ...]:
    return traced if isinstance(traced, tuple) else (traced,)


def inputs_of(shapes: Sequence[Shape]) -> list[Value]:
    if not all(shapes):
        raise ValueError("input has shape (); expected a batch")
    if len({shape[0] for shape in shapes}) > 1:
        raise ValueError(f"the inputs have shapes {list(shapes)}; expected one batch")
    return [Value(None, [], shape, "input") for shape in shapes]


def in_order(ends: Sequence[Value]) -> list[Value]:
    """Return some values and all that they are made from, each after those that it reads."""
    found, queue = set(ends), list(ends)
    for value in queue:  # which grows
        queue += (new := set(value.reads) - found)
        found |= new
    return sorted(found, key=lambda value: value.number)


def readers_of(order: Sequence[Value], ends: Sequence[Value]) -> dict[Value, list[Value | None]]:
    """Return each value's readers, once for each time that they read it. The network's caller is `None`."""
    readers: dict[Value, list[Value | None]] = {value: [] for value in order}
    for value in order:
        for each in value.reads:
            readers[each].append(value)
    for value in ends:
        readers[value].append(None)
    return readers
