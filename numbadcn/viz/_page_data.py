"""Fits images and offsets into the explorer's page."""

import base64
import io
import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from numbadcn.core.geometry import ceil_div
from numbadcn.viz._backgrounds import Gallery
from numbadcn.viz._bins import Bins
from numbadcn.viz._grid import as_offset, plain_points, rescale
from numbadcn.viz._layer import AnyLayer, Layer
from numbadcn.viz._maps import group_maps, mask_range, typical_peak
from numbadcn.viz._paths import Link, Paths
from numbadcn.viz._photographs import on_white
from numbadcn.viz._pictures import as_bytes
from numbadcn.viz._receptive import FAINTEST, extent_of, shares_of_peak
from numbadcn.viz._style import FIELD_COLOUR, GROUP_COLOURS, OUTSIDE_COLOUR, UNIT_COLOUR
from numbadcn.viz._summary import Problem, longest_offset

Json = dict[str, Any]

_LONGEST_SIDE = 1024  # of an embedded image; the page shows less
_CRISP_SIDE = 128  # up to this, single pixels are seen, so they are stored exactly
_MOST_HALF = 65504


class Field(NamedTuple):
    """Holds the receptive field of one output of item 0 of the layer of some name."""

    name: str
    output: list[int]
    values: np.ndarray


class _Tables:
    """Keeps each table of the links once, as the links from one stage of a network mostly share theirs."""

    def __init__(self) -> None:
        self.listed: list[Json] = []
        self._numbers: dict[tuple[tuple[int, ...], bytes], int] = {}

    def numbers(self, link: Link) -> list[int] | None:
        """Return where a link's tables are among the `listed`."""
        return None if link.pixels is None else list(map(self._number, link.pixels))

    def _number(self, table: np.ndarray) -> int:
        number = self._numbers.setdefault((table.shape, table.tobytes()), len(self.listed))
        if number == len(self.listed):
            self.listed.append({"shape": table.shape, **_packed(table.astype("<f4"))})
        return number


def _packed(array: np.ndarray) -> Json:
    return {"width": array.itemsize, "text": base64.b64encode(np.ascontiguousarray(array).data).decode()}


def _address(picture: np.ndarray, side: int, see_through: bool = False) -> str:
    image, file = Image.fromarray(picture), io.BytesIO()
    image.thumbnail((side, side))
    kind = "png" if see_through or max(image.size) <= _CRISP_SIDE else "jpeg"
    (image if see_through else on_white(image)).save(file, kind, quality=88)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _field_picture(field: np.ndarray) -> Json:
    """Return a receptive field as the page's data, in one colour whose opacity is a log scale."""
    strength = np.log(np.maximum(shares_of_peak(field), FAINTEST)) / -math.log(FAINTEST) + 1
    opacity = np.where(field > 0, 0.15 + np.round(strength * 12) / 16, 0)
    picture = as_bytes(np.dstack([np.full((*field.shape, 3), FIELD_COLOUR), opacity]))
    size = np.array(field.shape)
    box = [each(np.argwhere(field) if field.any() else [size // 2], axis=0) / size for each in (np.min, np.max)]
    image = _address(picture, _LONGEST_SIDE // 2, see_through=True)
    return {"box": [box[0].tolist(), (box[1] + 1 / size).tolist()], "image": image}


def _described_field(field: Field, layers: list[AnyLayer], gallery: Gallery) -> Json:
    """Return a field, with its picture over each frame of item 0 that lies on the same image as its layer."""
    at, over = [each.name for each in layers].index(field.name), {}
    numbers = [each._backdrop and each._backdrop.numbers[0] for each in layers]
    for layer, frame, number in zip(layers[: at + 1], _frames(layers, gallery, 0), numbers, strict=False):
        if frame not in over and number == numbers[at]:
            carried = gallery.carried(field.values, layer, 0)
            over[frame] = None if carried is None else _field_picture(carried)
    return {"layer": at, "output": field.output, "extent": extent_of(field.values), "over": over}


def _frames(layers: list[AnyLayer], gallery: Gallery, item: int) -> list[int]:
    """Return, for each layer, the first layer in which an item lies on the same part of the same picture."""
    firsts, found = list[int](), []
    for at, layer in enumerate(layers):
        found.append(next((each for each in firsts if not gallery.are_apart(layers[each], layer, item)), at))
        firsts += [at] * (found[-1] == at)
    return found


def _backgrounds(layers: list[AnyLayer], gallery: Gallery) -> list[Json]:
    """Return, for each layer of a step, the picture and the frame of each of its items."""
    frames = [_frames(layers, gallery, item) for item in range(max(len(each.offset) for each in layers))]
    return [
        {"pictures": [gallery.number_of(layer, item) for item in items], "frames": [frames[item][at] for item in items]}
        for at, (layer, items) in enumerate((each, range(len(each.offset))) for each in layers)
    ]


def _bounds(steps: list[AnyLayer]) -> list[list[float]]:
    """Return the part of the plane to show, where the image is 0 to 1. It holds the padding and the taps near it."""
    layer, size = steps[0], np.array(steps[0].input_size)
    if not isinstance(layer, Layer):
        return [[-0.04, -0.04], [1.04, 1.04]]
    corners = plain_points(layer._window, *np.array([(0, 0), np.subtract(layer.output_size, 1)]).T).reshape(-1, 2)
    longest = max(map(longest_offset, steps))
    margin = min(longest, max(3, 0.04 * size.max()))
    edges = np.minimum(corners.min(axis=0) - margin, -0.5), np.maximum(corners.max(axis=0) + margin, size - 0.5)
    return (rescale(np.array(edges), size, (1, 1)) + 0.5).tolist()


def _describe(steps: list[AnyLayer], paths: Paths, tables: _Tables) -> Json:
    """Return the page's data on a layer that no step changes, with the `paths` back from it. Queries are one row."""
    layer = steps[0]
    known = {"name": layer.name, "items": len(layer.offset), "groups": layer.groups, "words": layer._words}
    known |= {"inputSize": layer.input_size, "bounds": _bounds(steps), "isMap": isinstance(layer, Layer)}
    known |= {"outputSize": layer._outputs, "wholeSize": layer._inputs, "writes": layer.writes}
    known["links"] = [{"source": source, "tables": tables.numbers(link)} for source, link in paths.feeds[-1]]
    known["leftOut"] = paths.left_out()
    if isinstance(layer, Layer):
        window = layer._window
        return known | {"kernel": window.kernel, "stride": window.stride, "taps": plain_points(window, 0, 0).tolist()}
    known |= {"bins": layer._bins} if isinstance(layer, Bins) else {}
    taps = {"levels": layer.levels.tolist(), "referenceOf": layer._reference_of.tolist(), "shift": layer._shift}
    return known | taps | {"sizes": layer.sizes}


def _planes(layer: AnyLayer) -> dict[str, np.ndarray]:
    """Return views of a layer's arrays as (N, channels, rows, columns). The bins' samples are one for all items."""
    parameter = layer._parameter
    if isinstance(layer, Layer):
        arrays = {
            "offset": layer.offset,
            "mask": layer.mask,
            "parameter": None if parameter is None else as_offset(parameter),
        }
        return {name: array for name, array in arrays.items() if array is not None}
    arrays = {"offset": layer.offset, "mask": layer.mask, "references": layer._references, "boxes": layer.boxes}
    arrays["parameter"] = None if parameter is None else np.moveaxis(parameter[:, :, :, 0], 3, 1)
    arrays["runs"] = layer._runs[None] if isinstance(layer, Bins) else None
    rows = {name: array.reshape(*array.shape[:2], 1, -1) for name, array in arrays.items() if array is not None}
    return {name: array.transpose(0, 3, 2, 1) for name, array in rows.items()}


def _width(name: str, array: np.ndarray, rounds: bool) -> int:
    """Return the bytes that the page gives each value. If it `rounds`, offsets and masks that fit float16 take two."""
    if not rounds or name not in ("offset", "mask"):
        return 8 if name == "runs" else 4
    return 2 if max(map(abs, mask_range(array))) <= _MOST_HALF else 4


def _small_print(layer: AnyLayer, problem: Problem | None) -> Json:
    """Return the page's data on a layer in one step, but for its arrays. Colours' ranges span its items and groups."""
    items, ranges = range(len(layer.offset)), {"mask": mask_range(layer._masks())}
    known = {"problem": problem and problem._asdict(), "ranges": ranges}
    if not isinstance(layer, Layer):
        return known | {"strengths": None, "owners": layer._owners if isinstance(layer, Bins) else None}
    for name, of in {"size": layer.size_map, "direction": layer.direction_map}.items():
        ranges[name] = 0, typical_peak(values for item in items for values in group_maps(of, layer.groups, item))
    ranges["dilation"] = 0, typical_peak(layer.dilation_map(item=item) for item in items)
    return known | {"strengths": np.nan_to_num(layer._strengths).round(4).tolist()}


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
    gallery: Gallery,
    history: dict[str, list[AnyLayer]],
    problems: list[list[Problem | None]],
    fields: list[Field],
    room: int,
) -> Json:
    """Return everything that the page's script reads, in about `room` bytes of JSON at most."""
    steps, tables = list(history.values()), _Tables()
    first, backgrounds = steps[0], [_backgrounds(step, gallery) for step in steps]
    notes, side, pictures = [], _LONGEST_SIDE, gallery.pictures
    while sum(map(len, images := [_address(picture, side) for picture in pictures])) > room / 3 and side > 16:
        side //= 2
    if side < min(_LONGEST_SIDE, max(max(each.shape[:2]) for each in pictures)):
        notes.append(f"To fit the page, images are reduced to {side} pixels a side.")

    layers = [_describe([step[at] for step in steps], Paths(first[: at + 1]), tables) for at in range(len(first))]
    details = [
        [_small_print(layer, problem) | under for layer, problem, under in zip(*each, strict=True)]
        for each in zip(steps, problems, backgrounds, strict=True)
    ]
    shared: Json = {"tables": tables.listed, "fields": [_described_field(each, first, gallery) for each in fields]}
    shared |= {"imageSizes": [each.shape[:2] for each in pictures], "ownInputs": gallery.own_inputs}
    words = json.dumps([list(history), layers, details, shared])
    small_print = len(words) + 5 * sum(map(words.count, "\"'<>&")) + 200 * len(steps) * len(first)
    left, every = room - sum(map(len, images)) - small_print, [1] * len(first)
    planes = [[_planes(layer) for layer in step] for step in steps]

    def widths_if(rounds: bool) -> list[list[dict[str, int]]]:
        return [[{name: _width(name, each, rounds) for name, each in own.items()} for own in step] for step in planes]

    def kept(step: int, at: int) -> Iterator[tuple[str, np.ndarray, int]]:
        for name, array in planes[step][at].items():
            yield name, array[..., :: every[at], :: every[at]], widths[step][at][name]

    def size(at: int) -> int:
        return sum(each.size * width * 4 // 3 + 50 for step in range(len(steps)) for _, each, width in kept(step, at))

    widths = widths_if(rounds=False)
    if sum(map(size, range(len(first)))) > left:
        widths = widths_if(rounds=True)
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
        details[step][at]["arrays"] = {name: _packed(each.astype(f"<f{width}")) for name, each, width in kept(step, at)}

    return shared | {
        "images": images,
        "layers": [layer | {"every": step} for layer, step in zip(layers, every, strict=True)],
        "steps": [{"label": label, "layers": own} for label, own in zip(history, details, strict=True)],
        "colours": GROUP_COLOURS,
        "outsideColour": OUTSIDE_COLOUR,
        "unitColour": UNIT_COLOUR,
        "notes": notes + _thinning_notes(first, every),
    }
