"""Finds the sampling steps of one of `numbadcn.layers` in its trace, and runs the part that gives their offsets."""

import collections
import math
import uuid
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
from scipy import special

from numbadcn import layers as inference
from numbadcn.core.arrays import Array, library_of, to_host
from numbadcn.core.geometry import Window, make_window
from numbadcn.core.specs import Spec, sum_type
from numbadcn.layers._base import Wiring
from numbadcn.layers._compiler.kernels import Convolve, Deform, Kernel, Pool, Sample
from numbadcn.layers._compiler.values import Cut, Join, Turn, Value, as_tuple, in_order, inputs_of
from numbadcn.ops.declaration import Option
from numbadcn.problems import Grid
from numbadcn.sampling.frames import border_named
from numbadcn.sampling.rules import Borders
from numbadcn.viz._backdrop import Backdrop, Inputs
from numbadcn.viz._charts import chart_at, stretching, whole_chart, window_places
from numbadcn.viz._family import over_all_channels, points_layer
from numbadcn.viz._layer import AnyLayer, layer_over
from numbadcn.viz._models import images
from numbadcn.viz._models.images import Images
from numbadcn.viz._paths import INPUT, Link, Origin, ancestors_of

Links = dict[int, Link]  # by their sources


def _values(model: inference.Layer, inputs: Sequence[Value]) -> list[Value]:
    return in_order(as_tuple(model._trace(type(model).__name__, *inputs)))


def _is_shown(value: Value) -> bool:
    step = value.step
    return isinstance(step, Deform) or (isinstance(step, Sample) and step.is_learned and len(value.shape) == 4)


class _Moves(Wiring):
    """This layer gives the offsets, masks and points of another's sampling steps, or `with_input` their inputs too."""

    def __init__(self, model: inference.Layer, count: int, with_input: Sequence[bool]) -> None:
        super().__init__(len(model._INPUTS), count)
        self._model, self._with_input = model, with_input

    def _trace(self, name: str, *inputs: Value) -> tuple[Value, ...]:
        pairs = zip(filter(_is_shown, _values(self._model, inputs)), self._with_input, strict=True)
        return tuple(each for value, with_input in pairs for each in value.inputs[not with_input :])

    def _settings(self) -> list[str]:
        return [repr(self._model), repr(self._with_input)]


def _layer_of(value: Value, name: str, moves: Iterator[np.ndarray]) -> AnyLayer:
    """Return the layer that shows a sampling step. It takes its operands from the `moves`."""
    step, (_, channels, *size) = value.step, value.inputs[0].shape
    if isinstance(step, Sample):
        aligned, sides = bool(step.align_corners), np.array(size)
        points = next(moves)[:, None, None, ..., ::-1] * (sides - aligned) / 2 + (sides - 1) / 2
        border = cast(Borders, border_named(step.border, aligned))
        return points_layer(points, size, name=name, interpolation=step.interpolation, border=border)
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


def _window_of(value: Value) -> tuple[Window, bool]:
    """Return the window of a step on images, and whether it is transposed."""
    step, shape = value.step, value.inputs[0].shape
    if isinstance(step, Deform):
        return make_window(shape[2:], step.filters.weight.values.shape[2:], *step.geometry), False
    if isinstance(step, Convolve | Pool):
        problem = step.problem(Spec.dense(shape, "float32"))
        return problem.window, isinstance(problem, Grid) and problem.transposed
    return stretching(shape[2:], value.shape[2:]), False


def _chart_after(value: Value, charts: dict[Value, np.ndarray]) -> np.ndarray | None:
    """Return where the first item of a value lies on the model's pictures, if that follows from the `charts`."""
    step, known = value.step, [each for each in value.inputs if each in charts]
    if len(value.shape) != 4 or value.rows != 1 or not known or (isinstance(step, Sample) and step.is_learned):
        return None
    if isinstance(step, Kernel):
        if known[0] is not value.inputs[0] or known[0].shape[2:] == (1, 1):
            return None
        return chart_at(charts[known[0]], window_places(*_window_of(value)))
    if isinstance(step, Cut) and step.axis > 1:
        return charts[known[0]].take(step.indices, axis=step.axis - 2)
    if isinstance(step, Join) and step.axis > 1:
        parts = [charts.get(each, np.full((*each.shape[2:], 3), np.nan, np.float32)) for each in value.inputs]
        return np.concatenate(parts, axis=step.axis - 2)
    if isinstance(step, Turn) and step.order[2:] != (2, 3):
        return charts[known[0]].swapaxes(0, 1) if step.order[2:] == (3, 2) else None
    return next((charts[each] for each in known if each.shape[2:] == value.shape[2:]), None)


def _backdrops(values: Sequence[Value], arrays: Sequence[Array]) -> tuple[Inputs, list[Backdrop | None]]:
    """Return the pictures among the `arrays`, and the backdrop of each sampling step whose pixels can be followed."""
    maps = [(value, Images(array, 1)) for value, array in zip(values, arrays, strict=False) if len(array.shape) == 4]
    inputs, items = images.inputs_of([each for _, each in maps]), arrays[0].shape[0]
    charts = {value: whole_chart(value.shape[2:], at * items) for at, (value, _) in enumerate(maps)}
    for value in values:
        if (chart := _chart_after(value, charts)) is not None:
            charts[value] = chart
    steps = np.arange(items, dtype=np.float32)[:, None, None, None] * np.array([1, 0, 0], np.float32)
    seen = (charts.get(value.inputs[0]) for value in filter(_is_shown, values))
    return inputs, [None if each is None else Backdrop.of_charts(inputs, each + steps) for each in seen]


def record_layers(model: inference.Layer, arrays: Sequence[Array], **options: Option) -> list[AnyLayer]:
    """Return a layer for each of a model's sampling steps, with its place among the others."""
    inputs = inputs_of([tuple(each.shape) for each in arrays])
    values = _values(model, inputs)
    if not (count := sum(len(value.inputs) - 1 for value in filter(_is_shown, values))):
        return []
    library = library_of("input", arrays[0])
    precise = library.cast(arrays[0], sum_type(library.describe("input", arrays[0]).dtype))  # the results have its type
    pictures, backdrops = _backdrops([*inputs, *(each for each in values if each not in inputs)], arrays)
    with_input = [each is None for each in backdrops]
    results = _Moves(model, count + sum(with_input), with_input)(precise, *arrays[1:], **options)
    moves = (to_host("offset", each) for each in results)

    found, earlier, run = list[AnyLayer](), list[frozenset[int]](), uuid.uuid4().hex
    known, calls = {inputs[0]: {INPUT: Link(INPUT)}}, collections.Counter[str]()
    for value in values:
        if not _is_shown(value):
            known.setdefault(value, _links_after(value, known))
            continue
        links, number = tuple(known[value.inputs[0]].values()), len(found)
        calls[value.name] += 1
        earlier.append(ancestors_of(links, earlier))
        backdrop = backdrops[number] or images.own_backdrop(pictures, Images(next(moves), 1))
        found.append(_layer_of(value, value.name + f" (call {calls[value.name]})" * (calls[value.name] > 1), moves))
        found[-1]._origin = Origin(run, number, 0, links, earlier[-1], backdrop.charts is not None)
        found[-1]._backdrop, known[value] = backdrop, {number: Link(number)}
    return found
