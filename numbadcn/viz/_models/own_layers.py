"""Finds the sampling steps of one of `numbadcn.layers` in its trace, and runs the part that gives their offsets."""

import collections
import math
import uuid
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special

from numbadcn import layers as inference
from numbadcn.core.arrays import Array, library_of, to_host
from numbadcn.core.geometry import make_window
from numbadcn.core.specs import sum_type
from numbadcn.layers._base import Wiring
from numbadcn.layers._compiler.kernels import Convolve, Deform, Kernel, Sample
from numbadcn.layers._compiler.values import Cut, Join, Turn, Value, as_tuple, in_order, inputs_of
from numbadcn.ops.declaration import Option
from numbadcn.viz._family import over_all_channels, points_layer
from numbadcn.viz._layer import AnyLayer, layer_over
from numbadcn.viz._paths import INPUT, Link, Origin, ancestors_of

Links = dict[int, Link]  # by their sources


def _values(model: inference.Layer, inputs: Sequence[Value]) -> list[Value]:
    return in_order(as_tuple(model._trace(type(model).__name__, *inputs)))


def _is_shown(value: Value) -> bool:
    step = value.step
    return isinstance(step, Deform) or (isinstance(step, Sample) and step.is_learned and len(value.shape) == 4)


class _Moves(Wiring):
    """This layer gives the offsets, masks and points of another's sampling steps, in order."""

    def __init__(self, model: inference.Layer, count: int) -> None:
        super().__init__(len(model._INPUTS), count)
        self._model = model

    def _trace(self, name: str, *inputs: Value) -> tuple[Value, ...]:
        return tuple(each for value in filter(_is_shown, _values(self._model, inputs)) for each in value.inputs[1:])

    def _settings(self) -> list[str]:
        return [repr(self._model)]


def _layer_of(value: Value, name: str, moves: Iterator[np.ndarray]) -> AnyLayer:
    """Return the layer that shows a sampling step. It takes its operands from the `moves`."""
    step, (_, channels, *size) = value.step, value.inputs[0].shape
    if isinstance(step, Sample):
        points = next(moves)[:, None, None]
        return points_layer(points, size, name=name, interpolation=step.interpolation, border=step.border)
    assert isinstance(step, Deform)
    offset, mask = next(moves), next(moves) if len(value.inputs) == 3 else None
    mask = step.filters.scale * special.expit(mask) if step.sigmoid else mask
    weight = over_all_channels(step.filters.weight.values, channels)
    return layer_over(make_window(tuple(size), weight.shape[2:], *step.geometry), step.rule, offset, mask, weight, name)


def _keeps_places(value: Value, source: Value) -> bool:
    """Return whether each pixel of a value lies over the same place of one of its inputs. Pixels are the last axes."""
    step, rank = value.step, len(value.shape)
    if min(rank, len(source.shape)) < 4 or value.rows != source.rows:
        return False
    if isinstance(step, Cut | Join):
        return step.axis < rank - 2
    if isinstance(step, Turn):
        return step.order[-2:] == (rank - 2, rank - 1)
    return isinstance(step, Kernel) or value.shape[-2:] == source.shape[-2:]


def _links_after(value: Value, known: dict[Value, Links]) -> Links:
    """Return the links to a value that is no sampling step. One way that keeps the pixels' places is enough."""
    step, found = value.step, Links()
    is_pointwise = isinstance(step, Convolve) and math.prod(step.filters.weight.values.shape[2:]) == 1
    reaches = (value.name,) * (isinstance(step, Kernel) and not is_pointwise)
    for source in value.inputs:
        for number, link in known[source].items():
            lost_at = link.lost_at or (None if _keeps_places(value, source) else value.name)
            other = found.get(number, link._replace(lost_at=lost_at))
            plain = tuple(dict.fromkeys(other.plain + link.plain + reaches))
            found[number] = Link(number, None, plain, lost_at and other.lost_at)
    return found


def record_layers(model: inference.Layer, arrays: Sequence[Array], **options: Option) -> list[AnyLayer]:
    """Return a layer for each of a model's sampling steps, with its place among the others."""
    inputs = inputs_of([tuple(each.shape) for each in arrays])
    values = _values(model, inputs)
    if not (count := sum(len(value.inputs) - 1 for value in filter(_is_shown, values))):
        return []
    library = library_of("input", arrays[0])
    precise = library.cast(arrays[0], sum_type(library.describe("input", arrays[0]).dtype))  # the results have its type
    moves = (to_host("offset", each) for each in _Moves(model, count)(precise, *arrays[1:], **options))

    found, earlier, run = list[AnyLayer](), list[frozenset[int]](), uuid.uuid4().hex
    known, calls = {inputs[0]: {INPUT: Link(INPUT)}}, collections.Counter[str]()
    for value in values:
        if not _is_shown(value):
            known.setdefault(value, _links_after(value, known))
            continue
        links, number = tuple(known[value.inputs[0]].values()), len(found)
        calls[value.name] += 1
        earlier.append(ancestors_of(links, earlier))
        found.append(_layer_of(value, value.name + f" (call {calls[value.name]})" * (calls[value.name] > 1), moves))
        found[-1]._origin, known[value] = Origin(run, number, 0, links, earlier[-1]), {number: Link(number)}
    return found
