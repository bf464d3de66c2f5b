"""Describes layers to backends: a list of calls on places in a few buffers, and constants that outlive the call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from numbadcn.core.specs import Spec
from numbadcn.problems import Forward, Grid, Operands, Pooling

RESULT, ARENA, FIRST_INPUT = 0, 1, 2  # the buffers; the arena holds what passes between layers
INPUT_BUFFERS = Operands[int]._make(range(FIRST_INPUT, FIRST_INPUT + len(Operands._fields)))


class Place(NamedTuple):
    """A place says where an array lies in a buffer."""

    buffer: int
    offset_bytes: int
    spec: Spec
    corner: tuple[int, int] = (0, 0)  # its first item and channel in the buffer's array

    def _cut(self, axis: int, start: int, stop: int) -> "Place":
        spec, skipped = self.spec, start * self.spec.byte_strides[axis]
        shape = *spec.shape[:axis], stop - start, *spec.shape[axis + 1 :]
        cut = spec._replace(shape=shape, aligned=spec.aligned and skipped % 16 == 0)
        corner = self.corner[0] + start * (axis == 0), self.corner[1] + start * (axis == 1)
        return Place(self.buffer, self.offset_bytes + skipped, cut, corner)

    def items(self, start: int, stop: int) -> "Place":
        return self._cut(0, start, stop)

    def channels(self, start: int, stop: int) -> "Place":
        return self._cut(1, start, stop)

    def as_pixels(self) -> "Place":
        """Return this place, of shape (N, C), viewed as (N, C, 1, 1)."""
        spec = self.spec
        return self._replace(spec=spec._replace(shape=(*spec.shape, 1, 1), strides=(*spec.strides, 0, 0)))


class Constant:
    """Holds an array that a layer owns. Backends keep what they make of it, such as packed copies, in `derived`."""

    def __init__(self, values: np.ndarray, channels_last: bool = False) -> None:
        self._channels_last = channels_last
        self.values = Spec.dense(values.shape, values.dtype.name, channels_last).empty()
        self.values[...] = values
        self.values.flags.writeable = False
        self.derived: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Constant, (self.values, self._channels_last)

    def stored(self, dtype: str) -> "Stored":
        return Stored(self, Spec.dense(self.values.shape, dtype, self._channels_last))


class Stored(NamedTuple):
    """Pairs a constant with the type and layout that it has on a GPU."""

    constant: Constant
    spec: Spec


class Call(NamedTuple):
    """Describes one problem of a network, and where its operands lie. A table is given as the number of its buffer."""

    problem: Forward | Grid | Pooling
    output: Place
    operands: Operands[Place | Stored | int]


class Fork(NamedTuple):
    """Holds lists of steps that do not depend on one another, and so may run side by side."""

    branches: Sequence[Sequence[Any]]


def in_order(steps: Sequence[Any]) -> Iterator[Any]:
    for step in steps:
        if isinstance(step, Fork):
            for branch in step.branches:
                yield from in_order(branch)
        else:
            yield step


@dataclass(eq=False)
class Network:
    steps: Sequence[Call | Fork]
    output: Spec
    arena_bytes: int
    family: ClassVar[str] = "network"

    def on_host(
        self, output: np.ndarray, inputs: Operands[np.ndarray]
    ) -> Iterator[tuple[Call, np.ndarray, Operands[np.ndarray]]]:
        """Yield each call with the array that it writes, and those that it reads."""
        raw = np.empty(self.arena_bytes + 64, np.uint8)
        buffers = [output, raw[-raw.ctypes.data % 64 :], *inputs]

        def array(operand: Place | Stored | int | None) -> Any:
            if isinstance(operand, int):
                return buffers[operand]
            if not isinstance(operand, Place):
                return operand and operand.constant.values
            spec, whole = operand.spec, buffers[operand.buffer]
            if 0 in spec.shape:
                return np.empty(spec.shape, spec.dtype)
            if operand.buffer == ARENA:
                return np.ndarray(spec.shape, spec.dtype, whole, operand.offset_bytes, spec.byte_strides)
            part = tuple(slice(first, first + count) for first, count in zip(operand.corner, spec.shape, strict=False))
            return whole[part].reshape(spec.shape)

        for call in in_order(self.steps):
            yield call, array(call.output), Operands._make(map(array, call.operands))
