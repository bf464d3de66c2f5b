"""Takes in the image under a view, and draws in its pixels."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.image import AxesImage
from matplotlib.quiver import Quiver
from PIL import Image

from numbadcn.core.arrays import Array, to_host
from numbadcn.viz._layer import Layer
from numbadcn.viz._photographs import as_rgba, deep_values, finite_range, is_deep, load, stretched
from numbadcn.viz._style import Panel, Style

Picture = Array | Image.Image | Sequence[Array | Image.Image]

DARK = 0.13  # what is drawn on where there is no image
COLOUR_CHANNELS = (1, 3, 4)


def _values_of(image: Image.Image) -> np.ndarray:
    """Return a Pillow image as (1, 1, H, W) if it is deep, and else as (H, W, 4)."""
    load(image)
    return deep_values(image)[None, None] if is_deep(image) else np.asarray(as_rgba(image))


def pictures(image: Array | Image.Image) -> np.ndarray:
    """Return an image or a batch as (N, H, W, 3 or 4), in [0, 1]."""
    values = to_host("image", _values_of(image) if isinstance(image, Image.Image) else image)
    shape = values.shape
    if len(shape) not in (2, 3, 4) or not values.size:
        raise ValueError(f"image has shape {shape}; expected (H, W), (H, W, 3), (C, H, W) or (N, C, H, W)")
    values = values.reshape((1,) * (4 - len(shape)) + shape)
    last = len(shape) > 2 and shape[-1] in COLOUR_CHANNELS and shape[-3] not in COLOUR_CHANNELS
    last = not is_deep(image) if isinstance(image, Image.Image) else last  # whose layout is known, however small it is
    return scaled(values if last else np.moveaxis(values, 1, -1), has_alpha=last)


def scaled(values: np.ndarray, has_alpha: bool) -> np.ndarray:
    """Return images (N, H, W, C) in [0, 1], with three channels, or with four if a fourth is their opacity."""
    if values.shape[-1] != 3 and not (has_alpha and values.shape[-1] == 4):  # a feature map is shown as its mean
        values = values.mean(axis=-1, keepdims=True).repeat(3, axis=-1)
    low, high = finite_range(values)
    if low >= 0 and high <= 1:
        low, high = 0, 1
    elif low >= 0 and high <= 255 and (values == np.round(values)).all(where=np.isfinite(values)):
        low, high = 0, 255
    return stretched(values, low, high)


def listed_pictures(image: Picture) -> list[np.ndarray]:
    """Return each picture of an image, a batch, or a list of those, as (H, W, 3 or 4) in [0, 1]."""
    if isinstance(image, str) or not isinstance(image, Sequence):
        return list(pictures(cast(Array, image)))
    if not image:
        raise ValueError("image is empty; expected an image, or a list of them")
    return [each for batch in image for each in pictures(batch)]


def as_bytes(picture: np.ndarray) -> np.ndarray:
    """Return a picture in [0, 1] as whole numbers from 0 to 255."""
    return (255 * picture + 0.5).astype(np.uint8)


class Scene(Panel):
    """This panel shows a picture times `dim`, and takes points as (y, x) in its pixels. Drawing keeps its limits."""

    def __init__(self, picture: np.ndarray, title: str, ax: Axes | None, style: Style, dim: float = 1) -> None:
        super().__init__(ax, style)
        self.size = picture.shape[:2]
        self.edges = np.array([(0, 0), self.size]) - 0.5
        self.shown = self.ax.imshow(picture * [dim, dim, dim, 1][: picture.shape[-1]], origin="upper")
        self.ax.set_facecolor("#4a4f58")
        self.ground: np.ndarray = dim * picture[:: max(len(picture) // 64, 1), :, :3].mean(axis=(0, 1))
        self.set_title(title)
        self.ax.autoscale(False)

    def lay_outputs(self, layer: Layer, values: np.ndarray, **look: Any) -> AxesImage:
        """Draw a map of a layer's outputs, each over the centre of its plain window."""
        height, width = layer.output_size
        return self.lay(values, layer._centres([-0.5, height - 0.5], [-0.5, width - 0.5], self.size), **look)

    def dots(self, points: np.ndarray, areas: float | np.ndarray, **look: Any) -> PathCollection:
        return self.ax.scatter(points[..., 1], points[..., 0], areas, **look)

    def arrows(self, starts: np.ndarray, moves: np.ndarray, **look: Any) -> Quiver:
        """Draw arrows of true length. Their `width` is in inches."""
        (y, x), (dy, dx) = starts.reshape(-1, 2).T, moves.reshape(-1, 2).T
        return self.ax.quiver(x, y, dx, dy, angles="xy", scale_units="xy", scale=1, units="inches", **look)
