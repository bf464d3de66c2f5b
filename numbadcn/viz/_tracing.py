"""Follows samples through layers, backward from a unit and forward from a pixel."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numbadcn.viz._backgrounds import RECORDED, Backgrounds
from numbadcn.viz._grid import Reads, checked_pixel, nearest_pixel, own_places, rescale
from numbadcn.viz._layer import AnyLayer, Layer, Layers, chain, checked_layer
from numbadcn.viz._paths import Paths, with_passages
from numbadcn.viz._sampler import outputs_in

Groups = int | Sequence[int | None] | None

_MOST_POINTS = 4_000_000


class _Points(NamedTuple):
    points: np.ndarray  # (M, 2), in the first layer's input pixels; outside the map, where its border leads
    weights: np.ndarray  # (M,): each point's contribution, the product of masks and tap sizes on its way


class Trace(_Points):
    """This is a pair of `points` and `weights`. After `record`, `left_out` says what else the output depends on."""

    left_out: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return super().__repr__() + f"\nLeft out: {'; '.join(self.left_out)}." * bool(self.left_out)


def _group_of_each(layers: list[AnyLayer], group: Groups) -> list[int | None]:
    if not isinstance(group, Sequence):
        some_have_groups = any(layer.groups > 1 for layer in layers)
        return [None if some_have_groups and layer.groups == 1 else group for layer in layers]
    if len(group) != len(layers):
        raise ValueError(f"group has {len(group)} entries; expected one, or one for each of {len(layers)} layers")
    return list(group)


class End(NamedTuple):
    """Holds the points of a trace that end in one layer's input."""

    layer: AnyLayer
    points: np.ndarray  # as in a `Trace`
    weights: np.ndarray
    shares: np.ndarray  # of each point, that falls on the map


class _Way(NamedTuple):
    """Holds the layers of a trace, each with the group that is followed, and the paths through them."""

    stack: list[AnyLayer]
    groups: list[int | None]
    paths: Paths


def reading_layers(given: list[AnyLayer]) -> list[AnyLayer]:
    """Return the layers that a trace can follow, which are those whose taps say where they read."""
    if not (found := [layer for layer in given if not layer.writes]):
        raise ValueError(f"the taps of {given[-1].name} say where it writes; expected a layer that reads, to trace")
    return found


def _way_through(given: list[AnyLayer], group: Groups) -> _Way:
    """Return the way back from the last layer that reads. It warns of any layers that are not on it."""
    chosen = dict(zip(map(id, given), _group_of_each(given, group), strict=True))
    paths = Paths(stack := with_passages(reading_layers(given)))
    notes = paths.layers_left_out()
    if writing := ", ".join(layer.name for layer in given if layer.writes):
        notes.append(f"{writing}, whose taps say where it writes")
    if notes:
        warnings.warn(f"the trace leaves out {'; and '.join(notes)}", stacklevel=4)
    return _Way(stack, [chosen.get(id(layer)) for layer in stack], paths)


def _pixels_read(reads: Reads, weights: np.ndarray, exact: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels that samples read, with their weights: every corner, or the strongest for them all."""
    if not exact:
        shares = reads.coverage()
        return reads.strongest()[shares > 0], (weights * shares)[shares > 0]
    pixels, shares = reads.corners()
    return pixels[shares != 0], (weights[..., None] * shares)[shares != 0]


def _gathered(layer: AnyLayer, arrived: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the outputs that a trace has reached, and their weights. A query comes once, however often it is read."""
    outputs, weights = map(np.concatenate, zip(*arrived, strict=True))
    if isinstance(layer, Layer):
        return outputs, weights
    queries, places = np.unique(outputs[:, 1], return_inverse=True)
    return np.stack([np.zeros_like(queries), queries], axis=-1), np.bincount(places, weights, len(queries))


def follow(
    given: list[AnyLayer], pixel: int | Sequence[int], item: int, group: Groups, exact: bool
) -> tuple[list[End], tuple[str, ...]]:
    """Return a trace's ends, from the last layer to the first, and what it leaves out."""
    (stack, groups, paths), ends = _way_through(given, group), []
    if isinstance(last := stack[-1], Layer):
        start = np.array([checked_pixel(pixel, last.output_size, f"the output of {last.name}")])
    elif len(start := last._checked_outputs(pixel, item)) > 1:
        raise TypeError(f"pixel is {pixel!r}; expected the number of one {last._words[0]}, as {last.name} has no map")
    units = {len(stack) - 1: [(start, np.ones(1))]}
    for depth in reversed(paths.reached):
        layer, feeds = stack[depth], paths.feeds[depth]
        outputs, weights = _gathered(layer, units.pop(depth))
        corners = math.prod(layer._rule.widths((1, 2))) if exact and feeds else 4
        count = len(outputs) * math.prod(layer._pick(layer._masks(), 0, groups[depth]).shape[:2])
        if count * max(corners // 4, 1) > _MOST_POINTS:
            raise ValueError(
                f"the trace reaches {count:,} points at {layer.name}; expected at most {_MOST_POINTS:,}: "
                "give fewer layers, or one group, or see viz.receptive_field"
            )
        for samples in layer._samples(outputs, item if len(outputs) else 0, groups[depth]):
            reads, own = samples.reads, np.abs(samples.masks) * samples.strengths * weights
            if not feeds:
                points, sizes = reads.folded().reshape(-1, 2), (reads.size, stack[0].input_size)
                points = points if sizes[0] == sizes[1] else rescale(points, *sizes)
                ends.append(End(layer, points, own.ravel(), reads.coverage().ravel()))
                continue
            pixels, own = _pixels_read(reads, own, exact)
            for source, link in feeds:
                behind, exists = link.behind(samples.in_input(pixels), item, layer._inputs, stack[source]._outputs)
                units.setdefault(source, []).append((behind[exists], own[exists]))
    return ends, paths.left_out()


def trace(
    layers: Layers, pixel: int | Sequence[int], *, item: int = 0, group: Groups = None, exact: bool = False
) -> Trace:
    """Return the points in the first layer's input that one output of the last layer reads, through the given layers.

    Args:
        layers: In the order that they run. Those of one `record` are joined as the model joins them, with a warning
            for any that lead elsewhere. Others are taken to feed each the next, at the same place in its map.
        pixel: (y, x) in the last layer's output, or the number of its query.
        item: The item of the batch.
        group: The offset group to follow, or one for each layer. None follows them all.
        exact: A sample between layers reads several pixels. By default the trace follows the strongest, so three
            3x3 layers give 729 points; `exact` follows all, with their signs. Zero padding leads nowhere.

    Examples:
        >>> layer = nd.viz.Layer(np.zeros((1, 18, 16, 16)), kernel_size=3, padding=1)
        >>> nd.viz.trace([layer] * 3, (8, 8)).points.shape
        (729, 2)
    """
    ends, left_out = follow(chain(layers), pixel, item, group, exact)
    found = Trace(np.concatenate([end.points for end in ends]), np.concatenate([end.weights for end in ends]))
    found.left_out = left_out
    return found


def _response(layer: AnyLayer, image: np.ndarray, item: int, group: int | None) -> np.ndarray:
    response = np.zeros(layer._outputs)
    for tile in layer._tiles():
        for samples in layer._samples(outputs_in(tile), item, group):
            pixels, shares = samples.reads.corners()
            values = (image[*np.moveaxis(samples.in_input(pixels), -1, 0)] * shares).sum(axis=-1)
            terms = samples.strengths * np.nan_to_num(np.abs(samples.masks)) * values
            response[tile] += terms.sum(axis=(0, 1)).reshape(response[tile].shape)
    return response


def _stretched_over(layer: AnyLayer, image: np.ndarray) -> np.ndarray:
    """Return a layer's whole input, each of whose maps covers an `image`."""
    sizes = [layer.input_size] if isinstance(layer, Layer) else layer.sizes
    places = (nearest_pixel(own_places(size, image.shape), image.shape) for size in sizes)
    return np.concatenate([image[each[..., 0], each[..., 1]].ravel() for each in places]).reshape(layer._inputs)


def readers(layers: Layers, pixel: Sequence[int], *, item: int = 0, group: Groups = None) -> np.ndarray:
    """Return how much each output (Ho, Wo) of the last layer reads one `pixel` of the first layer's input.

    It is the operation's own response to that pixel, along the paths and with the sizes of masks and taps of `trace`.

    `pixel` is (y, x). The other arguments are those of `trace`.

    Examples:
        >>> layer = nd.viz.Layer(np.zeros((1, 18, 16, 16)), kernel_size=3, padding=1)
        >>> int((nd.viz.readers([layer, layer], (8, 8)) > 0).sum())  # a square of 5 by 5 outputs
        25
    """
    return respond(chain(layers), pixel, item, group)


def respond(given: list[AnyLayer], pixel: Sequence[int], item: int, group: Groups) -> np.ndarray:
    """Return the `readers` of a pixel. A layer that lies on another picture than the first does not read it."""
    (stack, groups, paths), responses = _way_through(given, group), dict[int, np.ndarray]()
    checked_layer(stack[-1], f"the last layer, {stack[-1].name},")
    impulse, pictures = np.zeros(stack[0].input_size), Backgrounds(RECORDED)
    impulse[checked_pixel(pixel, impulse.shape, f"the input of {stack[0].name}")] = 1
    for depth in paths.reached:
        layer = stack[depth]
        places, image = np.moveaxis(np.indices(layer._inputs), 0, -1), np.zeros(layer._inputs)
        for source, link in paths.feeds[depth]:
            behind, exists = link.behind(places, item, layer._inputs, responses[source].shape)
            image += exists * responses[source][behind[..., 0], behind[..., 1]]
        if not paths.feeds[depth] and not pictures.are_apart(layer, stack[0], item):
            image = _stretched_over(layer, impulse)
        responses[depth] = _response(layer, image, item, groups[depth])
    return responses[len(stack) - 1]
