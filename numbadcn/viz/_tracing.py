"""Follows samples through layers, backward from a unit and forward from a pixel."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numbadcn.viz._grid import checked_pixel, nearest_pixel, own_places, plain_grid, rescale
from numbadcn.viz._layer import AnyLayer, Layer, Layers, chain, checked_layer
from numbadcn.viz._paths import Paths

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


def _strengths(layer: Layer, group: int | None) -> np.ndarray:
    return layer._pick(layer._strengths[None], 0, group, None)


def _pixels_read(traced: _Points, layer: Layer, exact: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels that samples read, with their weights: every corner, or the strongest for them all."""
    reads = layer._reads(traced.points)
    if not exact:
        shares = reads.coverage()
        return reads.strongest()[shares > 0], (traced.weights * shares)[shares > 0]
    pixels, shares = reads.corners()
    return pixels[shares != 0], (traced.weights[:, None] * shares)[shares != 0]


def _checked_paths(stack: list[AnyLayer]) -> tuple[Paths, dict[int, Layer]]:
    """Return the paths back from the last layer, and the layers on them by index. It warns of any others."""
    checked_layer(stack[-1], f"the last layer, {stack[-1].name},")
    paths = Paths(stack)
    if notes := paths.layers_left_out():
        warnings.warn(f"the trace leaves out {'; and '.join(notes)}", stacklevel=4)
    return paths, {at: checked_layer(stack[at]) for at in paths.reached}


def follow(
    stack: list[AnyLayer], pixel: Sequence[int], item: int, group: Groups, exact: bool
) -> tuple[Trace, np.ndarray]:
    """Return a trace, and the share of each of its points that falls on the map."""
    (paths, layers), groups, ends = _checked_paths(stack), _group_of_each(stack, group), []
    start = np.array([checked_pixel(pixel, layers[len(stack) - 1].output_size, f"the output of {stack[-1].name}")])
    units = {len(stack) - 1: [(start, np.ones(1))]}
    for depth, layer in reversed(layers.items()):
        strengths, arrived = _strengths(layer, groups[depth]), units.pop(depth)
        corners = math.prod(layer._rule.widths((1, 2))) if exact and paths.feeds[depth] else 4
        count = sum(len(weights) for _, weights in arrived) * strengths.size
        if count * max(corners // 4, 1) > _MOST_POINTS:
            raise ValueError(
                f"the trace reaches {count:,} points at {layer.name}; expected at most {_MOST_POINTS:,}: "
                "give fewer layers, or one group, or see viz.receptive_field"
            )
        pixels, weights = map(np.concatenate, zip(*arrived, strict=True))
        _, points, masks = layer._taps_at(pixels, item, groups[depth])
        traced = _Points(points.reshape(-1, 2), (np.abs(masks) * strengths[..., None] * weights).ravel())
        if not paths.feeds[depth]:
            reads, sizes = layer._reads(traced.points), (layer.input_size, stack[0].input_size)
            points = reads.folded() if sizes[0] == sizes[1] else rescale(reads.folded(), *sizes)
            ends.append((points, traced.weights, reads.coverage()))
            continue
        pixels, weights = _pixels_read(traced, layer, exact)
        for source, link in paths.feeds[depth]:
            behind, exists = link.behind(pixels, item, layer.input_size, layers[source].output_size)
            units.setdefault(source, []).append((behind[exists], weights[exists]))
    points, weights, shares = map(np.concatenate, zip(*ends, strict=True))
    found = Trace(points, weights)
    found.left_out = paths.left_out()
    return found, shares


def trace(layers: Layers, pixel: Sequence[int], *, item: int = 0, group: Groups = None, exact: bool = False) -> Trace:
    """Return the points in the first layer's input that one output of the last layer reads, through the given layers.

    Args:
        layers: In the order that they run. Those of one `record` are joined as the model joins them, with a warning
            for any that lead elsewhere. Others are taken to feed each the next, at the same place in its map.
        pixel: (y, x) in the last layer's output.
        group: The offset group to follow, or one for each layer. None follows them all.
        exact: A sample between layers reads several pixels. By default the trace follows the strongest, so three
            3x3 layers give 729 points; `exact` follows all, with their signs. Zero padding leads nowhere.
    """
    return follow(chain(layers), pixel, item, group, exact)[0]


def _response(layer: Layer, image: np.ndarray, item: int, group: int | None) -> np.ndarray:
    moves, masks = (layer._pick(values, item, group, None) for values in (layer._moves(), layer._masks()))
    plain, response = plain_grid(layer._window), np.zeros(layer.output_size)
    for (own, tap), strength in np.ndenumerate(_strengths(layer, group)):
        pixels, shares = layer._reads(plain[tap] + moves[own, tap]).corners()
        samples = (image[pixels[..., 0], pixels[..., 1]] * shares).sum(axis=-1)
        response += strength * np.nan_to_num(np.abs(masks[own, tap])) * samples
    return response


def readers(layers: Layers, pixel: Sequence[int], *, item: int = 0, group: Groups = None) -> np.ndarray:
    """Return how much each output (Ho, Wo) of the last layer reads one `pixel` of the first layer's input.

    It is the operation's own response to that pixel, along the paths and with the sizes of masks and taps of `trace`.
    """
    stack = chain(layers)
    (paths, reached), groups = _checked_paths(stack), _group_of_each(stack, group)
    impulse, responses = np.zeros(stack[0].input_size), dict[int, np.ndarray]()
    impulse[checked_pixel(pixel, impulse.shape, f"the input of {stack[0].name}")] = 1
    for depth, layer in reached.items():
        size = layer.input_size
        places, image = np.moveaxis(np.indices(size), 0, -1), np.zeros(size)
        for source, link in paths.feeds[depth]:
            behind, exists = link.behind(places, item, size, responses[source].shape)
            image += exists * responses[source][behind[..., 0], behind[..., 1]]
        if not paths.feeds[depth]:
            image = impulse[*np.moveaxis(nearest_pixel(own_places(size, impulse.shape), impulse.shape), -1, 0)]
        responses[depth] = _response(layer, image, item, groups[depth])
    return responses[len(stack) - 1]
