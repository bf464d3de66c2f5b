"""Fits images and offsets into the explorer's page."""

import base64
import io
import json
import math
from typing import Any

import numpy as np
from PIL import Image

from numbadcn._geometry import ceil_div
from numbadcn.viz._grid import plain_points
from numbadcn.viz._layer import Layer
from numbadcn.viz._maps import size_maps, speed_maps, typical_peak
from numbadcn.viz._pictures import GROUP_COLOURS, OUTSIDE_COLOUR

_LONGEST_SIDE = 1024  # of an embedded image; the page shows less
_CRISP_SIDE = 128  # up to this, single pixels are seen, so they are stored exactly


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _address(picture: np.ndarray, side: int) -> str:
    image, file = Image.fromarray(np.round(255 * picture).astype(np.uint8)), io.BytesIO()
    image.thumbnail((side, side))
    kind = "png" if max(image.size) <= _CRISP_SIDE else "jpeg"
    Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB").save(
        file, kind, quality=88
    )
    return f"data:image/{kind};base64,{_text(file.getvalue())}"


def _describe(layer: Layer, last: Layer, every: int) -> dict[str, Any]:
    window, items = layer._window, range(len(layer.offset))
    ends = [(each, item) for each in {layer, last} for item in items]  # colour scales span the first and last steps
    return {
        "name": layer.name,
        "items": len(items),
        "groups": layer.groups,
        "kernel": window.kernel,
        "stride": window.stride,
        "taps": plain_points(window, 0, 0).tolist(),
        "inputSize": window.size,
        "outputSize": window.out_size,
        "every": every,
        "mapTops": {
            "size": typical_peak(*(values for each, item in ends for values in size_maps(each, item, None))),
            "direction": typical_peak(*(values for each, item in ends for values in speed_maps(each, item, None))),
            "dilation": typical_peak(*(each.dilation_map(item=item) for each, item in ends)),
        },
    }


@np.errstate(over="ignore")
def _values(layer: Layer, problem: str | None, every: int, dtype: str) -> dict[str, Any]:
    def packed(array: np.ndarray) -> str:
        return _text(array[..., ::every, ::every].astype(dtype).tobytes())

    mask = None if layer.mask is None else packed(layer.mask)
    strengths = np.nan_to_num(layer._strengths).round(4).tolist()
    return {"offset": packed(layer.offset), "mask": mask, "strengths": strengths, "problem": problem}


def _text_bytes(layer: Layer, every: int, dtype: str) -> int:
    planes = sum(math.prod(array.shape[:2]) for array in (layer.offset, layer.mask) if array is not None)
    return planes * math.prod(ceil_div(side, every) for side in layer.output_size) * np.dtype(dtype).itemsize * 4 // 3


def page_data(
    pictures: np.ndarray, history: dict[str, list[Layer]], problems: list[list[str | None]], room: int
) -> dict[str, Any]:
    """Everything that the page's script reads, in about `room` bytes of JSON at most."""
    notes, side = [], _LONGEST_SIDE
    while sum(map(len, images := [_address(picture, side) for picture in pictures])) > room / 3 and side > 16:
        side //= 2
    if side < min(_LONGEST_SIDE, max(pictures.shape[1:3])):
        notes.append(f"To fit the page, images are reduced to {side} pixels a side.")

    steps = list(history.values())
    first, last = steps[0], steps[-1]
    words = json.dumps([list(history), problems, [layer.name for layer in first]])
    small_print = 6 * len(words) + sum(400 + 20 * layer._strengths.size for step in steps for layer in step)
    left, dtype, every = room - sum(map(len, images)) - small_print, "<f4", [1] * len(first)

    def sizes() -> list[int]:
        return [len(steps) * _text_bytes(layer, step, dtype) for layer, step in zip(first, every, strict=True)]

    if sum(sizes()) > left:
        dtype = "<f2"
        notes.append("To fit the page, offsets and masks are rounded to float16.")
    while sum(sizes()) > left:
        thinnable = [index for index, layer in enumerate(first) if every[index] < max(layer.output_size)]
        if not thinnable:
            raise ValueError(
                "max_bytes leaves no room for even one pixel a layer; raise it, or give fewer steps or items"
            )
        every[max(thinnable, key=sizes().__getitem__)] += 1
    if thinned := [f"{step} in {layer.name}" for layer, step in zip(first, every, strict=True) if step > 1]:
        notes.append(f"To fit the page, one row and column of outputs is kept of every {', '.join(thinned)}.")

    return {
        "images": images,
        "imageSize": pictures.shape[1:3],
        "layers": [_describe(*each) for each in zip(first, last, every, strict=True)],
        "steps": [
            {"label": label, "layers": [_values(*each, dtype) for each in zip(step, own, every, strict=True)]}
            for (label, step), own in zip(history.items(), problems, strict=True)
        ],
        "half": dtype == "<f2",
        "colours": GROUP_COLOURS,
        "outsideColour": OUTSIDE_COLOUR,
        "notes": notes,
    }
