"""Fits images and offsets into the explorer's page."""

import base64
import io
import json
import math
from typing import Any

import numpy as np
from PIL import Image

from numbadcn.core.geometry import ceil_div
from numbadcn.viz._grid import plain_points, rescale
from numbadcn.viz._layer import AnyLayer, Layer
from numbadcn.viz._maps import group_maps, mask_range, typical_peak
from numbadcn.viz._paths import Paths
from numbadcn.viz._photographs import on_white
from numbadcn.viz._receptive import FAINTEST, extent_of, shares_of_peak
from numbadcn.viz._style import FIELD_COLOUR, GROUP_COLOURS, OUTSIDE_COLOUR, UNIT_COLOUR

Json = dict[str, Any]

_LONGEST_SIDE = 1024  # of an embedded image; the page shows less
_CRISP_SIDE = 128  # up to this, single pixels are seen, so they are stored exactly
_MOST_HALF = 65504


def _packed(array: np.ndarray) -> Json:
    return {"width": array.itemsize, "text": base64.b64encode(array.tobytes()).decode()}


def _address(picture: np.ndarray, side: int, see_through: bool = False) -> str:
    image, file = Image.fromarray(np.round(255 * picture).astype(np.uint8)), io.BytesIO()
    image.thumbnail((side, side))
    kind = "png" if see_through or max(image.size) <= _CRISP_SIDE else "jpeg"
    (image if see_through else on_white(image)).save(file, kind, quality=88)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def described_field(layer: int, output: list[int], field: np.ndarray) -> Json:
    """Return a receptive field of item 0 as the page's data, in one colour whose opacity is a log scale."""
    strength = np.log(np.maximum(shares_of_peak(field), FAINTEST)) / -math.log(FAINTEST) + 1
    opacity = np.where(field > 0, 0.15 + np.round(strength * 12) / 16, 0)
    picture = np.dstack([np.full((*field.shape, 3), FIELD_COLOUR), opacity])
    size = np.array(field.shape)
    box = [each(np.argwhere(field) if field.any() else [size // 2], axis=0) / size for each in (np.min, np.max)]
    words = {"image": _address(picture, _LONGEST_SIDE // 2, see_through=True), "extent": extent_of(field)}
    return {"layer": layer, "output": output, "box": [box[0].tolist(), (box[1] + 1 / size).tolist()], **words}


def _frame(steps: list[AnyLayer]) -> list[list[float]]:
    """Return the part of the plane to show, where the image is 0 to 1. It holds the padding and the taps near it."""
    layer, size = steps[0], np.array(steps[0].input_size)
    if not isinstance(layer, Layer):
        return [[-0.04, -0.04], [1.04, 1.04]]
    corners = plain_points(layer._window, *np.array([(0, 0), np.subtract(layer.output_size, 1)]).T).reshape(-1, 2)
    longest = max(float(np.abs(np.nan_to_num(each.offset)).max()) for each in steps)
    margin = min(longest, max(3, 0.04 * size.max()))
    edges = np.minimum(corners.min(axis=0) - margin, -0.5), np.maximum(corners.max(axis=0) + margin, size - 0.5)
    return (rescale(np.array(edges), size, (1, 1)) + 0.5).tolist()


def _describe(steps: list[AnyLayer], paths: Paths) -> Json:
    """Return the page's data on a layer that no step changes, with the `paths` back from it. Queries are one row."""
    layer = steps[0]
    known = {"name": layer.name, "items": len(layer.offset), "groups": layer.groups, "words": layer._words}
    known |= {"inputSize": layer.input_size, "frame": _frame(steps), "isMap": isinstance(layer, Layer)}
    if not isinstance(layer, Layer):
        taps = {"levels": layer.levels.tolist(), "referenceOf": layer._reference_of.tolist(), "shift": layer._shift}
        return known | taps | {"sizes": layer.sizes, "outputSize": (1, layer.offset.shape[1]), "links": []}
    window = layer._window
    known |= {"kernel": window.kernel, "stride": window.stride, "taps": plain_points(window, 0, 0).tolist()}
    followed = [
        {"source": source, "pixels": link.pixels and [each.tolist() for each in link.pixels]}
        for source, link in paths.feeds[-1]
    ]
    return known | {"outputSize": window.out_size, "links": followed, "leftOut": paths.left_out()}


def _planes(layer: AnyLayer, rounds: bool) -> dict[str, np.ndarray]:
    """Return a layer's arrays as (N, channels, rows, columns). If it `rounds`, those that fit float16 are in that."""
    more = {} if isinstance(layer, Layer) else {"references": layer._references, "boxes": layer.boxes}
    planes = {}
    for name, array in {"offset": layer.offset, "mask": layer.mask, **more}.items():
        if array is not None:
            array = array.reshape(*array.shape[:2], 1, -1).transpose(0, 3, 2, 1) if more else array
            fits = rounds and name not in more and np.abs(array).max(initial=0, where=np.isfinite(array)) <= _MOST_HALF
            planes[name] = array.astype("<f2" if fits else "<f4", copy=False)
    return planes


def _small_print(layer: AnyLayer, problem: str | None) -> Json:
    """Return the page's data on a layer in one step, but for its arrays. Colours' ranges span its items and groups."""
    items, ranges = range(len(layer.offset)), {"mask": mask_range(layer._masks())}
    if not isinstance(layer, Layer):
        return {"strengths": None, "problem": problem, "ranges": ranges}
    for name, of in {"size": layer.size_map, "direction": layer.direction_map}.items():
        ranges[name] = 0, typical_peak(values for item in items for values in group_maps(of, layer.groups, item))
    ranges["dilation"] = 0, typical_peak(layer.dilation_map(item=item) for item in items)
    return {"strengths": np.nan_to_num(layer._strengths).round(4).tolist(), "problem": problem, "ranges": ranges}


def _thinning_notes(layers: list[AnyLayer], every: list[int]) -> list[str]:
    notes = []
    for is_map, what in ((True, "row and column of outputs"), (False, "query")):
        pairs = zip(layers, every, strict=True)
        own = [f"{step} in {each.name}" for each, step in pairs if step > 1 and isinstance(each, Layer) == is_map]
        more = f", and likewise in {len(own) - 3} more layers" * (len(own) > 3)
        notes += [f"To fit the page, one {what} is kept of every {', '.join(own[:3])}{more}."] * bool(own)
    return notes


@np.errstate(over="ignore", invalid="ignore")
def page_data(
    pictures: np.ndarray, history: dict[str, list[AnyLayer]], problems: list[list[str | None]], room: int
) -> Json:
    """Return everything that the page's script reads, in about `room` bytes of JSON at most."""
    notes, side = [], _LONGEST_SIDE
    while sum(map(len, images := [_address(picture, side) for picture in pictures])) > room / 3 and side > 16:
        side //= 2
    if side < min(_LONGEST_SIDE, max(pictures.shape[1:3])):
        notes.append(f"To fit the page, images are reduced to {side} pixels a side.")

    steps = list(history.values())
    first = steps[0]
    layers = [_describe([step[at] for step in steps], Paths(first[: at + 1])) for at in range(len(first))]
    details = [list(map(_small_print, step, own)) for step, own in zip(steps, problems, strict=True)]
    words = json.dumps([list(history), layers, [each for step in details for each in step]])
    small_print = len(words) + 5 * sum(map(words.count, "\"'<>&")) + 200 * len(steps) * len(first)
    left, every = room - sum(map(len, images)) - small_print, [1] * len(first)
    planes = [[_planes(layer, rounds=False) for layer in step] for step in steps]

    def kept(step: int, at: int) -> dict[str, np.ndarray]:
        return {name: array[..., :: every[at], :: every[at]] for name, array in planes[step][at].items()}

    def size(at: int) -> int:
        return sum(array.nbytes * 4 // 3 + 50 for step in range(len(steps)) for array in kept(step, at).values())

    if sum(map(size, range(len(first)))) > left:
        planes = [[_planes(layer, rounds=True) for layer in step] for step in steps]
        notes.append("To fit the page, offsets and masks are rounded to float16 where they fit it.")
    sizes = list(map(size, range(len(first))))
    while sum(sizes) > left:
        thinnable = [at for at, layer in enumerate(layers) if every[at] < max(layer["outputSize"])]
        if not thinnable:
            raise ValueError(
                "max_bytes leaves no room for even one pixel a layer; raise it, or give fewer steps or items"
            )
        largest = max(thinnable, key=sizes.__getitem__)
        every[largest] += ceil_div(every[largest], 16)
        sizes[largest] = size(largest)
    for step, at in np.ndindex(len(steps), len(first)):
        details[step][at]["arrays"] = {name: _packed(array) for name, array in kept(step, at).items()}

    return {
        "images": images,
        "imageSize": pictures.shape[1:3],
        "layers": [layer | {"every": step} for layer, step in zip(layers, every, strict=True)],
        "steps": [{"label": label, "layers": own} for label, own in zip(history, details, strict=True)],
        "colours": GROUP_COLOURS,
        "outsideColour": OUTSIDE_COLOUR,
        "unitColour": UNIT_COLOUR,
        "notes": notes + _thinning_notes(first, every),
    }
