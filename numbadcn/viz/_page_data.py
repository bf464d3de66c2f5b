"""Fits images and offsets into the explorer's page."""

import base64
import io
import json
import math
from typing import Any

import numpy as np
from PIL import Image

from numbadcn.core.geometry import ceil_div
from numbadcn.viz import _paths
from numbadcn.viz._grid import plain_points, rescale
from numbadcn.viz._layer import AnyLayer, Layer
from numbadcn.viz._maps import mask_range, size_maps, speed_maps, typical_peak
from numbadcn.viz._receptive import FAINTEST, extent_of, shares_of_peak
from numbadcn.viz._style import FIELD_COLOUR, GROUP_COLOURS, OUTSIDE_COLOUR, UNIT_COLOUR

_LONGEST_SIDE = 1024  # of an embedded image; the page shows less
_CRISP_SIDE = 128  # up to this, single pixels are seen, so they are stored exactly
_LARGEST_HALF = 65504


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _address(picture: np.ndarray, side: int, see_through: bool = False) -> str:
    image, file = Image.fromarray(np.round(255 * picture).astype(np.uint8)), io.BytesIO()
    image.thumbnail((side, side))
    kind = "png" if see_through or max(image.size) <= _CRISP_SIDE else "jpeg"
    if not see_through:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    image.save(file, kind, quality=88)
    return f"data:image/{kind};base64,{_text(file.getvalue())}"


def described_field(layer: int, output: list[int], field: np.ndarray) -> dict[str, Any]:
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


def _describe(steps: list[AnyLayer], earlier: list[AnyLayer], links: list[tuple[int, _paths.Link]]) -> dict[str, Any]:
    """Return the page's data on a layer that no step changes. The page takes queries as a map of one row."""
    layer = steps[0]
    known = {"name": layer.name, "items": len(layer.offset), "groups": layer.groups, "words": layer._words}
    known |= {"inputSize": layer.input_size, "frame": _frame(steps), "isMap": layer._is_map}
    if not isinstance(layer, Layer):
        taps = {"levels": layer.levels.tolist(), "referenceOf": layer._reference_of.tolist(), "shift": layer._shift}
        return known | taps | {"sizes": layer.sizes, "outputSize": (1, layer.offset.shape[1]), "links": []}
    window = layer._window
    known |= {"kernel": window.kernel, "stride": window.stride, "taps": plain_points(window, 0, 0).tolist()}
    followed = [
        {"source": source, "pixels": link.pixels and [each.tolist() for each in link.pixels]} for source, link in links
    ]
    return known | {"outputSize": window.out_size, "links": followed, "leftOut": _paths.left_out([*earlier, layer])}


def _planes(layer: AnyLayer) -> dict[str, np.ndarray]:
    """Return a layer's arrays as (N, channels, rows, columns)."""
    more = {} if isinstance(layer, Layer) else {"references": layer._references, "boxes": layer.boxes}
    named = {"offset": layer.offset, "mask": layer.mask, **more}
    arrays = {name: each for name, each in named.items() if each is not None}
    if isinstance(layer, Layer):
        return arrays
    return {name: each.reshape(*each.shape[:2], 1, -1).transpose(0, 3, 2, 1) for name, each in arrays.items()}


def _fits_half(name: str, array: np.ndarray) -> bool:
    return name in ("offset", "mask") and np.abs(array).max(initial=0, where=np.isfinite(array)) <= _LARGEST_HALF


def _ranges(layer: AnyLayer) -> dict[str, tuple[float, float]]:
    """Return the range of each map's colours in one step, over all the layer's items and groups."""
    items, ranges = range(len(layer.offset)), {"mask": mask_range(layer._masks())}
    if isinstance(layer, Layer):
        for name, maps in {"size": size_maps, "direction": speed_maps}.items():
            ranges[name] = 0, typical_peak(*(values for item in items for values in maps(layer, item, None)))
        ranges["dilation"] = 0, typical_peak(*(layer.dilation_map(item=item) for item in items))
    return ranges


class _Packed:
    """Packs the arrays of one layer in one step as text for the page."""

    def __init__(self, layer: AnyLayer, problem: str | None) -> None:
        self._planes = _planes(layer)
        self._halves = {name for name, array in self._planes.items() if _fits_half(name, array)}
        strengths = np.nan_to_num(layer._strengths).round(4).tolist() if isinstance(layer, Layer) else None
        self.small_print = {"strengths": strengths, "problem": problem, "ranges": _ranges(layer)}

    def _kept(self, every: int, rounds: bool) -> list[tuple[str, np.ndarray, int]]:
        return [
            (name, array[..., ::every, ::every], 2 if rounds and name in self._halves else 4)
            for name, array in self._planes.items()
        ]

    def text_bytes(self, every: int, rounds: bool) -> int:
        return sum(array.size * width * 4 // 3 + 50 for _, array, width in self._kept(every, rounds))

    def described(self, every: int, rounds: bool) -> dict[str, Any]:
        arrays = {
            name: {"width": width, "text": _text(array.astype(f"<f{width}").tobytes())}
            for name, array, width in self._kept(every, rounds)
        }
        return self.small_print | {"arrays": arrays}


def _thinning_notes(layers: list[AnyLayer], every: list[int]) -> list[str]:
    notes = []
    for is_map, what in ((True, "row and column of outputs"), (False, "query")):
        pairs = zip(layers, every, strict=True)
        own = [f"{step} in {each.name}" for each, step in pairs if step > 1 and each._is_map == is_map]
        more = f", and likewise in {len(own) - 3} more layers" * (len(own) > 3)
        notes += [f"To fit the page, one {what} is kept of every {', '.join(own[:3])}{more}."] * bool(own)
    return notes


@np.errstate(over="ignore", invalid="ignore")
def page_data(
    pictures: np.ndarray, history: dict[str, list[AnyLayer]], problems: list[list[str | None]], room: int
) -> dict[str, Any]:
    """Return everything that the page's script reads, in about `room` bytes of JSON at most."""
    notes, side = [], _LONGEST_SIDE
    while sum(map(len, images := [_address(picture, side) for picture in pictures])) > room / 3 and side > 16:
        side //= 2
    if side < min(_LONGEST_SIDE, max(pictures.shape[1:3])):
        notes.append(f"To fit the page, images are reduced to {side} pixels a side.")

    steps = list(history.values())
    first, links = steps[0], _paths.feeds(steps[0])
    layers = [_describe([step[at] for step in steps], first[:at], links[at]) for at in range(len(first))]
    packed = [
        [_Packed(*each) for each in zip(step, own, strict=True)] for step, own in zip(steps, problems, strict=True)
    ]
    words = json.dumps([list(history), layers, [each.small_print for step in packed for each in step]])
    small_print = len(words) + 5 * sum(map(words.count, "\"'<>&")) + 200 * len(steps) * len(first)
    left, rounds, every = room - sum(map(len, images)) - small_print, False, [1] * len(first)

    def size(at: int) -> int:
        return sum(step[at].text_bytes(every[at], rounds) for step in packed)

    if sum(map(size, range(len(first)))) > left:
        rounds = True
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

    return {
        "images": images,
        "imageSize": pictures.shape[1:3],
        "layers": [layer | {"every": step} for layer, step in zip(layers, every, strict=True)],
        "steps": [
            {"label": label, "layers": [each.described(step, rounds) for each, step in zip(own, every, strict=True)]}
            for label, own in zip(history, packed, strict=True)
        ],
        "colours": GROUP_COLOURS,
        "outsideColour": OUTSIDE_COLOUR,
        "unitColour": UNIT_COLOUR,
        "notes": notes + _thinning_notes(first, every),
    }
