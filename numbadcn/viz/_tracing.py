"""Follows samples through a stack of layers, backward from a unit and forward from a pixel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numbadcn.viz._grid import checked_pixel, nearest_pixel, plain_grid, rescale
from numbadcn.viz._layer import Layer, chain

Layers = Layer | Sequence[Layer]
Groups = int | Sequence[int | None] | None

_MOST_POINTS = 4_000_000


class Trace(NamedTuple):
    points: np.ndarray  # (M, 2), in the first layer's input pixels; outside the map, where its border leads
    weights: np.ndarray  # (M,): each point's contribution, the product of masks and tap sizes on its way


def _group_of_each(layers: list[Layer], group: Groups) -> list[Any]:
    if not isinstance(group, Sequence):
        some_have_groups = any(layer.groups > 1 for layer in layers)
        return [None if some_have_groups and layer.groups == 1 else group for layer in layers]
    if len(group) != len(layers):
        raise ValueError(f"group has {len(group)} entries; expected one, or one for each of {len(layers)} layers")
    return list(group)


def _strengths(layer: Layer, group: int | None) -> np.ndarray:
    return layer._pick(layer._strengths[None], 0, group, None)


def _pixels_behind(traced: Trace, layer: Layer, exact: bool) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that samples read, with their weights: every corner, or the strongest for them all."""
    reads = layer._reads(traced.points)
    if not exact:
        shares = reads.coverage()
        return reads.strongest()[shares > 0], (traced.weights * shares)[shares > 0]
    pixels, shares = reads.corners()
    return pixels[shares != 0], (traced.weights[:, None] * shares)[shares != 0]


def trace(layers: Layers, pixel: Sequence[int], *, item: int = 0, group: Groups = None, exact: bool = False) -> Trace:
    """The points in the first layer's input that one output of the last layer depends on.

    Args:
        layers: In the order that they run. Where one's output is not the next one's input, as
            across pooling, the trace steps to the same place in the other map.
        pixel: (y, x) in the last layer's output.
        group: The offset group to follow, or one for each layer. None follows them all.
        exact: A sample between layers reads several pixels. By default the trace follows the strongest, so three
            3x3 layers give 729 points; `exact` follows all, with their signs. Zero padding leads nowhere.
    """
    stack = chain(layers)
    pixels = np.array([checked_pixel(pixel, stack[-1].output_size, f"the output of {stack[-1].name}")])
    weights, groups = np.ones(1), _group_of_each(stack, group)
    for depth in reversed(range(len(stack))):
        layer, strengths = stack[depth], _strengths(stack[depth], groups[depth])
        corners = math.prod(layer._rule.widths((1, 2))) if exact and depth else 4
        if len(pixels) * strengths.size * max(corners // 4, 1) > _MOST_POINTS:
            raise ValueError(
                f"the trace reaches {len(pixels) * strengths.size:,} points at {layer.name}; "
                f"expected at most {_MOST_POINTS:,}: give fewer layers, or one group"
            )
        _, points, masks = layer._taps_at(pixels, item, groups[depth])
        traced = Trace(points.reshape(-1, 2), (np.abs(masks) * strengths[..., None] * weights).ravel())
        if depth:
            pixels, weights = _pixels_behind(traced, layer, exact)
            before = stack[depth - 1].output_size
            pixels = nearest_pixel(rescale(pixels, layer.input_size, before), before)
    return traced._replace(points=stack[0]._reads(traced.points).folded())


def readers(layers: Layers, pixel: Sequence[int], *, item: int = 0, group: Groups = None) -> np.ndarray:
    """How much each output of the last layer reads one pixel of the first layer's input: (Ho, Wo).

    It is the operation's own response to that pixel, with the sizes of masks and taps as in `trace`.
    """
    stack = chain(layers)
    response = np.zeros(stack[0].input_size)
    response[checked_pixel(pixel, stack[0].input_size, f"the input of {stack[0].name}")] = 1
    for layer, own_group in zip(stack, _group_of_each(stack, group), strict=True):
        places = np.moveaxis(np.indices(layer.input_size), 0, -1)
        y, x = np.moveaxis(nearest_pixel(rescale(places, layer.input_size, response.shape), response.shape), -1, 0)
        moves, masks = (layer._pick(values, item, own_group, None) for values in (layer._moves(), layer._masks()))
        image, plain, response = response[y, x], plain_grid(layer._window), np.zeros(layer.output_size)
        for (own, tap), strength in np.ndenumerate(_strengths(layer, own_group)):
            pixels, shares = layer._reads(plain[tap] + moves[own, tap]).corners()
            samples = (image[pixels[..., 0], pixels[..., 1]] * shares).sum(axis=-1)
            response += strength * np.nan_to_num(np.abs(masks[own, tap])) * samples
    return response
