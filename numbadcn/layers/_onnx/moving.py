"""Translates the nodes that only move elements, into views and concatenations."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from numbadcn.layers._compiler.values import Traced, Value
from numbadcn.layers._elementwise import Constant, Elementwise
from numbadcn.layers._onnx.folding import RESHAPING, slices_of, split_sizes, target_shape
from numbadcn.layers._onnx.site import Refused, Site, check_size
from numbadcn.layers._shapes import Split, joined

_MOST_PARTS = 64  # of a concatenation that stands for a Gather or a Tile


class Padded(Value):
    """This value is a `source` with zeros around its maps, so a convolution can read that with more `padding`."""

    source: Value
    padding: tuple[tuple[int, int], ...]


def _transpose(site: Site) -> Value:
    order = site.option("perm", range(len(site[0].shape))[::-1])
    if sorted(order) != list(range(len(site[0].shape))):
        raise ValueError(f"perm is {order}; expected each axis of {site.shape(site[0])} once")
    if order[0]:
        raise Refused("that moves the batch")
    return site[0].turned(order, site.name)


def _slice(site: Site) -> Value:
    value = site[0]
    for axis, part in slices_of(site):
        if (indices := (whole := range(site.shape(value)[axis]))[part]) != whole:
            value = value.cut(site.axis(axis, value), indices, site.name)
    return value


def _split(site: Site) -> Traced:
    return Split(split_sizes(site), site.axis(site.option("axis", 0), site[0]))._trace(site.name, site[0])


def _concat(site: Site) -> Value:
    values = site.values()
    return joined(values, site.axis(site.option("axis"), values[0]), site.name)


def _in_parts(site: Site, value: Value, axis: int, runs: Sequence[range]) -> Value:
    """Return some runs of indices along an axis, one after another."""
    if len(runs) > _MOST_PARTS:
        raise Refused(f"of over {_MOST_PARTS} uneven parts")
    parts = [value.cut(axis, run, site.name) for run in runs]
    return joined(parts, axis, site.name) if len(parts) > 1 else parts[0]


def _gather(site: Site) -> Value:
    axis, shape = site.axis(site.option("axis", 0), site[0]), site.shape(site[0])
    indices = [range(shape[axis])[each] for each in site[1].ravel().tolist()]
    step = indices[1] - indices[0] if len(indices) > 1 and indices[1] != indices[0] else 1
    even = range(indices[0], indices[0] + step * len(indices), step)
    value = _in_parts(site, site[0], axis, [even] if list(even) == indices else [range(at, at + 1) for at in indices])
    return site.reshaped(value, (*shape[:axis], *site[1].shape, *shape[axis + 1 :]))


def _tile(site: Site) -> Value:
    value = site[0]
    for axis, count in enumerate(site.option("repeats", (), 1)):
        if count != 1:
            runs = [range(value.shape[axis])] * min(count, _MOST_PARTS + 1)
            value = _in_parts(site, value, site.axis(axis, value), runs)
    return value


def _expand(site: Site) -> Value:
    shape = np.broadcast_shapes(site.shape(site[0]), site.option("shape", (), 1))
    value = site.value(site[0], site[0], len(shape))
    if shape[0] != site.shape(value)[0]:
        raise Refused("along the batch")
    check_size(more := [1 if has == needs else needs for has, needs in zip(site.shape(value), shape, strict=True)])
    zeros = site.apply(Constant(np.zeros(more, np.float32)), value)
    return site.apply(Elementwise(lambda own, _: own), value, zeros)


def _margins(site: Site, value: Value, axis: int, counts: Sequence[int]) -> list[Value]:
    """Return what a Pad puts before and after one axis."""
    mode, side, (before, after) = site.option("mode", "constant"), value.shape[axis], counts
    if mode == "constant":
        shapes = [(1, *value.shape[1:axis], count, *value.shape[axis + 1 :]) for count in counts]
        check_size(max(shapes))
        filled = (np.full(shape, np.ravel(site.option("constant_value", 0.0, 2))[0], float) for shape in shapes)
        return [site.apply(Constant(each), value) for each in filled]
    if mode == "edge":
        ends = zip((range(1), range(side - 1, side)), counts, strict=True)
        return [_in_parts(site, value, axis, [end] * min(count, _MOST_PARTS + 1) or [range(0)]) for end, count in ends]
    if max(counts) > side - (mode == "reflect"):
        raise Refused("that is wider than its input")
    mirrored = range(before, 0, -1), range(side - 2, side - 2 - after, -1)
    runs = mirrored if mode == "reflect" else (range(side - before, side), range(after))
    return [value.cut(axis, run, site.name) for run in runs]


def _pad(site: Site) -> Value:
    value, pairs = site[0], np.zeros((len(site[0].shape), 2), int)
    axes = list(site.option("axes", range(len(pairs)), 3))
    pairs[axes] = np.reshape(site.option("pads", (), 1), (2, len(axes))).T
    for axis, (before, after) in enumerate(pairs.tolist()):
        if before or after:
            inside = range(max(-before, 0), value.shape[site.axis(axis, value)] - max(-after, 0))
            value = value.cut(axis, inside, site.name) if min(before, after) < 0 else value
            first, last = _margins(site, value, axis, (max(before, 0), max(after, 0)))
            value = joined([first, value, last], axis, site.name)
    has_zeros = site.option("mode", "constant") == "constant" and not np.any(site.option("constant_value", 0, 2))
    if value is site[0] or not has_zeros or pairs[:2].any() or pairs.min() < 0:
        return value
    padded = Padded(**{field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    padded.source, padded.padding = site[0], tuple(map(tuple, pairs[2:].tolist()))
    return padded


def _shuffle(site: Site, to_space: bool) -> Value:
    (items, channels, height, width), size = site.shape(site[0]), site.option("blocksize")
    if not to_space:
        height, width = height // size, width // size
        parts, order = (channels, height, size, width, size), (0, 3, 5, 1, 2, 4)
        shape = items, channels * size * size, height, width
    else:
        channels, is_by_channel = channels // size**2, site.option("mode", "DCR") == "CRD"
        parts = (*((channels, size, size) if is_by_channel else (size, size, channels)), height, width)
        order = (0, 1, 4, 2, 5, 3) if is_by_channel else (0, 3, 4, 1, 5, 2)
        shape = items, channels, height * size, width * size
    return site.reshaped(site.reshaped(site[0], (items, *parts)).turned(order, site.name), shape)


TRANSLATIONS: dict[str, Callable[[Site], Traced]] = {
    **dict.fromkeys(("Identity", "Dropout", "Cast", "CastLike"), lambda site: site[0]),
    **dict.fromkeys(RESHAPING, lambda site: site.reshaped(site[0], target_shape(site))),
    "Transpose": _transpose,
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Gather": _gather,
    "Tile": _tile,
    "Expand": _expand,
    "Pad": _pad,
    "DepthToSpace": functools.partial(_shuffle, to_space=True),
    "SpaceToDepth": functools.partial(_shuffle, to_space=False),
}
