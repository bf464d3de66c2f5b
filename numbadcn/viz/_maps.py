"""Draws maps with a value for each output. Each output lies over the centre of its plain window."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb
from matplotlib.image import AxesImage
from matplotlib.quiver import Quiver

from numbadcn.core.geometry import ceil_div, whole_number
from numbadcn.viz._grid import Size, rescale
from numbadcn.viz._layer import Layer, Layers, checked_layer
from numbadcn.viz._pictures import Picture, backdrop, fitted_to
from numbadcn.viz._style import CRISP, UNIT_COLOUR, Keywords, Style
from numbadcn.viz._tracing import Groups, readers

_OVER_IMAGE = 0.7  # the opacity of a map that lies over an image


def _lay(ax: Axes, layer: Layer, values: np.ndarray, size: Size, colours: Keywords) -> AxesImage:
    height, width = layer.output_size
    (top, left), (bottom, right) = layer._centres([-0.5, height - 0.5], [-0.5, width - 0.5], size)
    return ax.imshow(values, extent=(left, right, bottom, top), **CRISP, **colours)


def _draw(
    values: np.ndarray,
    layer: Layer,
    title: str,
    image: Picture | None,
    item: int,
    ax: Axes | None,
    style: Style,
    *scale: Any,
) -> AxesImage:
    """Draw a layer's map of `values`. For a map of numbers, `scale` is the default colour map and range."""
    picture, (fitted,), size = fitted_to(image, layer, item)
    ax = backdrop(ax, picture, size, style, f"{layer.name}: {title}" if layer.name else title)
    colours = style.scale(*scale) if scale else {}
    drawn = _lay(ax, checked_layer(fitted), values, size, colours | {"alpha": 1 if picture is None else _OVER_IMAGE})
    if scale:
        style.add_bar(ax, drawn)
    return drawn


def typical_peak(maps: Iterable[np.ndarray]) -> float:
    """Return a top for the colour scale of some maps, which a few wild values do not set."""
    finite = (values[np.isfinite(values)] for values in maps)
    peaks = [np.quantile(values, 0.995) or values.max() for values in finite if values.size]
    return float(max(peaks, default=0)) or 1.0


def mask_range(masks: np.ndarray) -> tuple[float, float]:
    """Return the range from 0 to 1, widened to hold every finite mask."""
    finite = masks[np.isfinite(masks)]
    return float(finite.min(initial=0)), float(finite.max(initial=1))


def group_maps(of: Callable[..., np.ndarray], groups: int, item: int, tap: int | None = None) -> list[np.ndarray]:
    """Return the lengths in each group's `size_map` or `direction_map`, as groups share a colour scale."""
    maps = (of(item=item, group=group, tap=tap) for group in range(groups))
    return [each if each.ndim == 2 else np.hypot(each[..., 0], each[..., 1]) for each in maps]


def plot_size(
    layer: Layer,
    *,
    image: Picture | None = None,
    item: int = 0,
    group: int | None = None,
    tap: int | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> AxesImage:
    """Draw `layer.size_map()`, over `image` if there is one, and return the map's `AxesImage`.

    `style` takes `title`, `key`, `cmap`, `vmin` and `vmax`.
    """
    values = checked_layer(layer).size_map(item=item, group=group, tap=tap)
    peak = typical_peak(group_maps(layer.size_map, layer.groups, item, tap))
    return _draw(values, layer, "offset size, px", image, item, ax, Style(**style), "magma", 0, peak)


def plot_mask(
    layer: Layer,
    *,
    image: Picture | None = None,
    item: int = 0,
    group: int | None = None,
    tap: int | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> AxesImage:
    """Draw `layer.mask_map()`, and return the map's `AxesImage`. The arguments are those of `plot_size`."""
    values = checked_layer(layer).mask_map(item=item, group=group, tap=tap)
    return _draw(values, layer, "mask", image, item, ax, Style(**style), "cividis", *mask_range(values))


def plot_dilation(
    layer: Layer,
    *,
    image: Picture | None = None,
    item: int = 0,
    group: int | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> AxesImage:
    """Draw `layer.dilation_map()`, and return the map's `AxesImage`. The arguments are those of `plot_size`."""
    if checked_layer(layer)._window.taps == 1:
        raise ValueError("layer has a 1x1 kernel; expected two taps or more, to have a distance between them")
    values = layer.dilation_map(item=item, group=group)
    peak = typical_peak([values])
    return _draw(values, layer, "effective dilation, px", image, item, ax, Style(**style), "viridis", 0, peak)


def _wheel(moves: np.ndarray, longest: float) -> np.ndarray:
    """Return colours for `moves`, whose hue is the direction and whose saturation is the length. White is at rest."""
    dy, dx = np.moveaxis(np.clip(np.nan_to_num(moves), -1e30, 1e30), -1, 0)
    hue, saturation = np.arctan2(dy, dx) / (2 * np.pi) % 1, np.minimum(np.hypot(dy, dx) / longest, 1)
    return hsv_to_rgb(np.stack([hue, saturation, ~np.isnan(moves).any(axis=-1)], axis=-1))


def plot_direction(
    layer: Layer,
    *,
    image: Picture | None = None,
    item: int = 0,
    group: int | None = None,
    tap: int | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> AxesImage:
    """Draw `layer.direction_map()` as `plot_size` does, on a colour wheel whose rim is `vmax`. NaN is black."""
    moves, look = checked_layer(layer).direction_map(item=item, group=group, tap=tap), Style(**style)
    longest = look.vmax or typical_peak(group_maps(layer.direction_map, layer.groups, item, tap))
    drawn = _draw(_wheel(moves, longest), layer, "offset direction", image, item, ax, look)
    disc = np.moveaxis(np.indices((81, 81)) / 40 - 1, 0, -1)
    look.add_wheel(drawn.axes, np.dstack([_wheel(disc, 1), np.linalg.norm(disc, axis=-1) <= 1]), f"{longest:.3g} px")
    return drawn


def plot_quiver(
    layer: Layer,
    *,
    image: Picture | None = None,
    item: int = 0,
    group: int | None = None,
    tap: int | None = None,
    arrows: int = 20,
    ax: Axes | None = None,
    **style: Any,
) -> Quiver:
    """Draw `layer.direction_map()` as about `arrows` by `arrows` arrows of true length, and return the `Quiver`."""
    moves, look = checked_layer(layer).direction_map(item=item, group=group, tap=tap), Style(**style)
    picture, (fitted,), size = fitted_to(image, layer, item)
    step = ceil_div(max(layer.output_size), whole_number("arrows", arrows, least=1))
    y, x = np.meshgrid(*(np.arange((side - 1) % step // 2, side, step) for side in layer.output_size), indexing="ij")
    starts, shown = (
        checked_layer(fitted)._centres(y, x, size),
        np.ma.masked_invalid(moves[y, x] * np.divide(size, fitted.input_size)),
    )
    title = f"{layer.name}: mean offset" if layer.name else "mean offset"
    ax = backdrop(ax, picture, size, look, title, brightness=0.7)
    colour, width = look.palette()[0], 0.016 * max(look.mark_size(ax), 0.4)
    arrow = {"angles": "xy", "scale_units": "xy", "scale": 1, "units": "inches", "width": width, "color": colour}
    look.add_legend(ax, [("true length", {"marker": r"$\rightarrow$", "color": colour})])
    return ax.quiver(starts[..., 1], starts[..., 0], shown[..., 1], shown[..., 0], **arrow)


def plot_readers(
    image: Picture | None,
    layers: Layers,
    pixel: Sequence[int],
    *,
    item: int = 0,
    group: Groups = None,
    ax: Axes | None = None,
    **style: Any,
) -> AxesImage:
    """Draw `readers(layers, pixel)` over the image, with the pixel in green, and return the map's `AxesImage`."""
    picture, stack, size = fitted_to(image, layers, item)
    values, look = readers(stack, pixel, item=item, group=group), Style(**style)
    ax = backdrop(ax, picture, size, look, f"{stack[-1].name}: {np.count_nonzero(values):,} readers", brightness=0.7)
    top, cross = values.max() or 1, {"marker": "+", "mec": UNIT_COLOUR, "mew": 2}
    alpha = 0.3 + 0.65 * np.sqrt(np.abs(values) / np.abs(values).max(initial=top))
    colours = look.scale("autumn", 0, top) | {"alpha": alpha}
    drawn = _lay(ax, checked_layer(stack[-1]), np.ma.masked_equal(values, 0), size, colours)
    ax.plot(*rescale(pixel, stack[0].input_size, size)[::-1], **cross, markersize=11 * look.mark_size(ax))
    look.add_bar(ax, drawn, "how much it is read")
    look.add_legend(ax, [("the input pixel", cross)], under_bar=True)
    return drawn
