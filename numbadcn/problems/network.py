"""Describes layers to backends: a list of calls on places in a few buffers, and constants that outlive the call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from numbadcn.core.specs import ITEM_BYTES, Shape, Spec, numpy_dtype
from numbadcn.problems import Forward, Grid, Operands, Pooling
from numbadcn.problems.elementwise import Elementwise
from numbadcn.problems.warping import Warp

RESULT, ARENA, FIRST_INPUT = 0, 1, 2  # the buffers; the arena holds what passes between layers
INPUT_BUFFERS = Operands[int]._make(range(FIRST_INPUT, FIRST_INPUT + len(Operands._fields)))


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

    @np.errstate(over="ignore")
    def on_host(self) -> np.ndarray:
        constant, dtype = self.constant, self.spec.dtype
        if dtype not in constant.derived:
            constant.derived[dtype] = constant.values.astype(numpy_dtype(dtype), copy=False)
        return constant.derived[dtype]


class Place(NamedTuple):
    """A place says where an array lies in a buffer, or in a constant."""

    buffer: int | Stored
    offset_bytes: int
    spec: Spec

    def laid_out(self, shape: Shape, strides: Shape) -> "Place":
        return self._replace(spec=self.spec._replace(shape=shape, strides=strides))

    def cut(self, axis: int, indices: range) -> "Place":
        """Return the part of this place that has some `indices` along an axis."""
        (shape, strides), skipped = map(list, self.spec[:2]), indices.start * self.spec.byte_strides[axis]
        shape[axis], strides[axis] = len(indices), strides[axis] * indices.step
        aligned = self.spec.aligned and skipped % 16 == 0
        spec = self.spec._replace(shape=tuple(shape), strides=tuple(strides), aligned=aligned)
        return Place(self.buffer, self.offset_bytes + skipped, spec)

    def as_pixels(self) -> "Place":
        """Return this place with a shape (N, C) viewed as (N, C, 1, 1). Any other shape stays."""
        shape, strides = self.spec[:2]
        return self.laid_out((*shape, 1, 1), (*strides, 0, 0)) if len(shape) == 2 else self


class Call(NamedTuple):
    """Describes one problem of a network, and where its operands lie. A table is given as the number of its buffer."""

    problem: Forward | Grid | Pooling | Elementwise | Warp  # which writes only its derivative by the query
    output: Place
    operands: Operands[Place | Stored | int]
    name: str = ""  # of the layer that it comes from


class Fork(NamedTuple):
    """Holds lists of steps that do not depend on one another, and so may run side by side."""

    branches: Sequence[Sequence[Any]]


def in_order(steps: Sequence[Any], direction: int = 1) -> Iterator[Any]:
    """Yield the steps in an order in which they can run. A `direction` of -1 takes each fork's last branch first."""
    for step in steps:
        if isinstance(step, Fork):
            for branch in step.branches[::direction]:
                yield from in_order(branch, direction)
        else:
            yield step


def _as_bytes(array: np.ndarray, spec: Spec) -> tuple[np.ndarray, int]:
    """Return the bytes that an array spans, and where its first element is. It is copied if it lacks those strides."""
    reaches = [(side - 1) * step for side, step in zip(spec.shape, spec.byte_strides, strict=True)]
    first, nbytes = -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + ITEM_BYTES[spec.dtype]
    if reaches == [(side - 1) * step for side, step in zip(array.shape, array.strides, strict=True)]:
        lowest = array[tuple(slice(-1, None) if reach < 0 else slice(1) for reach in reaches)]
        return as_strided(lowest.reshape(1).view(np.uint8), (nbytes,), (1,)), first
    memory = np.empty(nbytes, np.uint8)
    np.ndarray(spec.shape, array.dtype, memory, first, spec.byte_strides)[...] = array
    return memory, first


@dataclass(eq=False)
class Network:
    steps: Sequence[Call | Fork]
    output: Spec
    arena_bytes: int
    inputs: Sequence[Spec] = ()
    results: Sequence[Place] = ()  # where each of several results lies in a flat `output`
    family: ClassVar[str] = "network"

    def on_host(
        self,
        output: np.ndarray,
        inputs: Operands[np.ndarray],
        arena: np.ndarray | None = None,
        calls: Sequence[Call] | None = None,
    ) -> Iterator[tuple[Call, np.ndarray, Operands[np.ndarray]]]:
        """Yield each call, or each of some `calls`, with the array that it writes and those that it reads."""
        raw = np.empty(self.arena_bytes + 64, np.uint8) if arena is None else arena
        given = {RESULT: (output, self.output)} | dict(enumerate(zip(inputs, self.inputs, strict=False), FIRST_INPUT))
        buffers: dict[int | Stored, tuple[np.ndarray, int]] = {ARENA: (raw, -raw.ctypes.data % 64)}

        def array(operand: Place | Stored | int | None) -> Any:
            if isinstance(operand, int):
                return inputs[operand - FIRST_INPUT]
            if not isinstance(operand, Place):
                return operand and operand.constant.values
            buffer, offset_bytes, spec = operand
            if 0 in spec.shape:
                return np.empty(spec.shape, spec.dtype)
            if buffer not in buffers:
                whole = (buffer.on_host(), buffer.spec) if isinstance(buffer, Stored) else given[buffer]
                buffers[buffer] = _as_bytes(*whole)
            memory, first = buffers[buffer]
            return np.ndarray(spec.shape, numpy_dtype(spec.dtype), memory, first + offset_bytes, spec.byte_strides)

        for call in in_order(self.steps) if calls is None else calls:
            written: Any = Operands(query=array(call.output)) if isinstance(call.problem, Warp) else array(call.output)
            yield call, written, Operands._make([each and array(each) for each in call.operands])
