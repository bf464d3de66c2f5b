"""Gives each value a type and a place, and writes down the calls that fill them.

A slice or a transpose is a view. A concatenation lends its parts to those who make them, and a convolution whose
residual nothing else reads lends its own place to that. A concatenation of some adjacent parts of a later one, as in
DenseNet, is a view of that. All else is channels-last, in a block of its own.
"""

import itertools
from collections.abc import Sequence

from numbadcn.core.specs import Spec, sum_type
from numbadcn.layers._compiler.kernels import Convolve, Deform, Kernel
from numbadcn.layers._compiler.values import Cut, Fixed, Join, Map, Refold, Turn, Value, readers_of
from numbadcn.problems import Operands
from numbadcn.problems.elementwise import IDENTITY, Elementwise
from numbadcn.problems.network import Call, Place, Stored
from numbadcn.sampling.graph import Graph


def _is_laid_out_as(place: Place, model: Place) -> bool:
    own, other = place.spec, model.spec
    steps = zip(own.shape, own.strides, other.strides, strict=True)
    is_alike = own.dtype == other.dtype and own.aligned >= other.aligned
    return is_alike and all(side == 1 or has == needs for side, has, needs in steps)


def _broadcast(place: Place, shape: tuple[int, ...]) -> Place:
    steps = zip(place.spec.shape, place.spec.strides, shape, strict=True)
    return place.laid_out(shape, tuple(step if side == whole else 0 for side, step, whole in steps))


def _parts(value: Value, place: Place) -> list[Place]:
    """Return where each input of a concatenation lies in its `place`."""
    assert isinstance(value.step, Join)
    ends = itertools.accumulate((each.shape[value.step.axis] for each in value.inputs), initial=0)
    return [place.cut(value.step.axis, range(*pair)) for pair in itertools.pairwise(ends)]


class Placement:
    """A placement holds the calls of each value. Blocks, which have yet to be put in the arena, are negative buffers.

    Attributes:
        calls: Those that make each value, in the values' order.
        block_bytes: The size of each block, by its buffer.
    """

    def __init__(
        self,
        order: Sequence[Value],
        inputs: dict[Value, Place],
        outputs: Sequence[tuple[Value, Place]],
        precision: str | None,
    ) -> None:
        self._dtype, self._precision, self._places = outputs[0][1].spec.dtype, precision, dict(inputs)
        self._readers = readers_of(order, [value for value, _ in outputs])
        self._joined_in: dict[Value, Value] = {}  # the concatenation that each value was first offered a part of
        self._positions = self._find_positions(order)
        self.calls: dict[Value, list[Call]] = {value: [] for value in order}
        self.block_bytes: dict[int, int] = {}
        for value, place in outputs:
            self._offer(value, place)
        for value in reversed(order):
            self._lend(value)
        for value in order:
            self._places[value] = self._make(value)
        for value, place in outputs:
            self._copy(value, self._places[value], place)

    def _find_positions(self, order: Sequence[Value]) -> set[Value]:
        """Return the values that only lead to offsets, masks or points. They are never rounded below float32."""
        found: set[Value] = set()

        def wants_positions(reader: Value | None, value: Value) -> bool:
            if reader and isinstance(reader.step, Kernel):
                return value is not reader.inputs[0] and (value is not reader.residual or reader in found)
            return reader in found

        for value in reversed(order):
            can = not isinstance(value.step, Kernel) or isinstance(value.step, Convolve | Deform)
            if can and all(wants_positions(reader, value) for reader in self._readers[value]):
                found.add(value)
        return found

    def _type_of(self, value: Value) -> str:
        return sum_type(self._dtype) if value in self._positions else self._dtype

    def _block(self, spec: Spec) -> Place:
        self.block_bytes[buffer := -1 - len(self.block_bytes)] = spec.nbytes
        return Place(buffer, 0, spec)

    def _offer(self, value: Value, place: Place) -> None:
        """Have a value written straight into a place, if it is written at all and has no other."""
        if isinstance(value.step, Kernel | Map | Join) and place.spec.dtype == self._type_of(value):
            self._places.setdefault(value, place)

    def _within_a_later_one(self, value: Value) -> Place | None:
        """Return where a later concatenation has all the inputs of this one, in the same order."""
        later = self._joined_in.get(value.inputs[0])
        if not (later and isinstance(value.step, Join) and isinstance(later.step, Join) and later.step == value.step):
            return None
        first, axis = later.inputs.index(value.inputs[0]), value.step.axis
        if later.inputs[first : first + len(value.inputs)] != value.inputs:
            return None
        start = sum(each.shape[axis] for each in later.inputs[:first])
        return self._places[later].cut(axis, range(start, start + value.shape[axis]))

    def _lend(self, value: Value) -> None:
        """Settle the place of a value that is written, and offer it to those before it that can share it."""
        if not isinstance(value.step, Kernel | Map | Join):
            return
        if value not in self._places and (shared := self._within_a_later_one(value)):
            self._offer(value, shared)
        if value not in self._places:  # samplers read a tap's offsets at adjacent pixels
            is_last = len(value.shape) > 2 and value not in self._positions
            self._places[value] = self._block(Spec.dense(value.shape, self._type_of(value), is_last))
        place, residual = self._places[value], value.residual
        if isinstance(value.step, Join):
            for part in zip(value.inputs, _parts(value, place), strict=True):
                self._offer(*part)
                self._joined_in.setdefault(part[0], value)
        elif residual and len(self._readers[residual]) == 1 and not isinstance(residual.step, Join):
            self._offer(residual, place)

    def _add(self, value: Value, call: Call) -> None:
        if call.output.spec.nbytes:
            self.calls[value].append(call._replace(name=value.name))

    def _map(self, value: Value, function: Graph, output: Place, *inputs: Place) -> None:
        operands = Operands[Place | Stored | int](*(_broadcast(each, output.spec.shape) for each in inputs))
        self._add(value, Call(Elementwise(function, output.spec), output, operands))

    def _copy(self, value: Value, source: Place, target: Place) -> Place:
        if source != target:
            self._map(value, IDENTITY, target, source)
        return target

    def _refold(self, value: Value, source: Place) -> Place:
        if spec := source.spec.viewed(value.shape):
            return source._replace(spec=spec)
        spec = Spec.dense(value.shape, source.spec.dtype, len(value.shape) > 2)
        place = self._block(spec if spec.viewed(source.spec.shape) else Spec.dense(value.shape, spec.dtype))
        self._copy(value, source, place._replace(spec=place.spec.viewed(source.spec.shape) or spec))
        return place

    def _run(self, value: Value, kernel: Kernel, output: Place, image: Place, *others: Place) -> None:
        if image.spec.dtype != self._dtype:  # a constant, or another input
            image = self._copy(value, image, self._block(Spec.dense(image.spec.shape, self._dtype, True)))
        call = kernel.call(value.finish._replace(precision=self._precision), output, image, *others)
        if value.residual:
            residual = self._places[value.residual]
            residual = residual if _is_laid_out_as(residual, output) else self._copy(value, residual, output)
            call = call._replace(operands=call.operands._replace(residual=residual._replace(spec=call.output.spec)))
        self._add(value, call)

    def _make(self, value: Value) -> Place:
        """Write down the calls that make a value, and return its place."""
        step, inputs = value.step, [self._places[each] for each in value.inputs]
        if isinstance(step, Fixed):
            is_fine = value in self._positions and step.constant.values.dtype.name == "float64"
            stored = step.constant.stored("float64" if is_fine else sum_type(self._dtype))
            return _broadcast(Place(stored, 0, stored.spec), value.shape)
        if isinstance(step, Cut):
            return inputs[0].cut(*step)
        if isinstance(step, Turn):
            return inputs[0].laid_out(value.shape, tuple(inputs[0].spec.strides[axis] for axis in step.order))
        if isinstance(step, Refold):
            return self._refold(value, inputs[0])
        place = self._places[value]
        if isinstance(step, Join):
            for pair in zip(inputs, _parts(value, place), strict=True):
                self._copy(value, *pair)
        elif isinstance(step, Map):
            self._map(value, step.function, place, *inputs)
        elif isinstance(step, Kernel):
            self._run(value, step, place, *inputs)
        return place
