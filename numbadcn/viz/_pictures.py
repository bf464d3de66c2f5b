"""Takes in the image under a view, and prepares axes to draw on."""

import numpy as np
from matplotlib.axes import Axes
from PIL import Image

from numbadcn.core.arrays import Array, to_host
from numbadcn.viz._grid import Size, checked_index
from numbadcn.viz._layer import AnyLayer, Layers, chain
from numbadcn.viz._photographs import as_rgba, deep_values, is_deep, load
from numbadcn.viz._style import Style, new_figure

Picture = Array | Image.Image

_COLOUR_CHANNELS = (1, 3, 4)


def _values_of(image: Image.Image) -> np.ndarray:
    """Return a Pillow image as (1, 1, H, W) if it is deep, and else as (H, W, 4)."""
    load(image)
    return deep_values(image)[None, None] if is_deep(image) else np.asarray(as_rgba(image))


def pictures(image: Picture, items: int | None) -> np.ndarray:
    """Return an image for each item, as (N, H, W, 3 or 4) in [0, 1]. One image may stand for all the `items`."""
    values = to_host("image", _values_of(image) if isinstance(image, Image.Image) else image)
    shape = values.shape
    if len(shape) not in (2, 3, 4) or not values.size:
        raise ValueError(f"image has shape {shape}; expected (H, W), (H, W, 3), (C, H, W) or (N, C, H, W)")
    values = values.reshape((1,) * (4 - len(shape)) + shape)
    last = len(shape) > 2 and shape[-1] in _COLOUR_CHANNELS and shape[-3] not in _COLOUR_CHANNELS
    last = not is_deep(image) if isinstance(image, Image.Image) else last  # whose layout is known, however small it is
    values = values if last else np.moveaxis(values, 1, -1)
    if len(values) not in (1, items or len(values)):
        raise ValueError(f"image has shape {shape}; expected one image, or {items} as the offsets have")
    if values.shape[-1] != 3 and not (last and values.shape[-1] == 4):  # a feature map is shown as its mean
        values = values.mean(axis=-1, keepdims=True).repeat(3, axis=-1)

    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if low >= 0 and high <= 1:
        low, high = 0, 1
    elif low >= 0 and high <= 255 and (finite == np.round(finite)).all():
        low, high = 0, 255
    return np.clip(np.nan_to_num((values - low) / ((high - low) or 1)), 0, 1)


def fitted_to(image: Picture | None, layers: Layers, item: int) -> tuple[np.ndarray | None, list[AnyLayer], Size]:
    """Return an item's picture if there is an image, the layers fitted to it, and the size of what is drawn on."""
    listed = chain(layers)
    items = len(listed[0].offset)
    item = checked_index("item", item, items)
    if image is None:
        return None, listed, listed[0].input_size
    found = pictures(image, items)
    return found[item % len(found)], chain(listed, found.shape[1:3]), found.shape[1:3]


def backdrop(
    ax: Axes | None, picture: np.ndarray | None, size: Size, style: Style, title: str, brightness: float = 1
) -> Axes:
    """Return axes in the pixels of `picture`, or of a dark field of `size`. Later drawing does not move them."""
    ax = ax or new_figure(5.5, 5).add_subplot()
    picture = np.full((*size, 3), 0.13) if picture is None else picture
    ax.imshow(picture * [brightness, brightness, brightness, 1][: picture.shape[-1]], origin="upper")
    ax.set_facecolor("#4a4f58")
    style.set_title(ax, title)
    ax.autoscale(False)
    return ax
