"""Draws maps with a value for each output. Each output lies over the centre of its plain window."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb
from matplotlib.image import AxesImage
from matplotlib.quiver import Quiver

from numbadcn.core.geometry import ceil_div, whole_number
from numbadcn.viz._backgrounds import fitted_to
from numbadcn.viz._grid import rescale
from numbadcn.viz._layer import Layer, Layers, checked_layer
from numbadcn.viz._pictures import Picture, Scene
from numbadcn.viz._style import UNIT_COLOUR, Keywords, Style, fading
from numbadcn.viz._tracing import Groups, reading_layers, respond

_OVER_IMAGE = 0.7  # the opacity of a map that lies over an image
_CROSS: Keywords = {"marker": "+", "mec": UNIT_COLOUR, "mew": 2}


class _Map(Scene):
    """This scene shows a value for each output of one layer, over the image if there is one."""

    def __init__(
        self, layer: Layer, title: str, image: Picture | None, item: int, ax: Axes | None, style: Style, dim: float = 1
    ) -> None:
        backgrounds, (fitted,) = fitted_to(image, layer)
        under, title = backgrounds.under(fitted, item), f"{layer.name}: {title}" if layer.name else title
        super().__init__(under.picture, under.titled(title), ax, style, dim)
        self.layer, self.opacity = checked_layer(fitted), 1 if image is None else _OVER_IMAGE

    def draw(self, values: np.ndarray, cmap: str, low: float, high: float) -> AxesImage:
        """Draw a map of numbers and its colour bar. The style may replace the colour map and the range."""
        drawn = self.lay_outputs(self.layer, values, alpha=self.opacity, **self.scale(cmap, low, high))
        self.add_bar(drawn, is_cut=bool((values > drawn.get_clim()[1]).any()))
        return drawn


def typical_peak(maps: Iterable[np.ndarray]) -> float:
    """Return a top for the colour scale of some maps, which a few wild values do not set."""
    finite = (values[np.isfinite(values)] for values in maps)
    peaks = [np.quantile(values, 0.995) or values.max() for values in finite if values.size]
    return float(max(peaks, default=0)) or 1.0


def mask_range(masks: np.ndarray) -> tuple[float, float]:
    """Return the range from 0 to 1, widened to hold every finite mask."""
    finite = np.isfinite(masks)
    return float(masks.min(initial=0, where=finite)), float(masks.max(initial=1, where=finite))


def group_maps(of: Callable[..., np.ndarray], groups: int, item: int, tap: int | None = None) -> Iterator[np.ndarray]:
    """Return the lengths in each group's `size_map` or `direction_map`, as groups share a colour scale."""
    maps = (of(item=item, group=group, tap=tap) for group in range(groups))
    return (each if each.ndim == 2 else np.hypot(each[..., 0], each[..., 1]) for each in maps)


def plot_size(
    layer: Layer,
    *,
    image: Picture | None = None,
    item: int = 0,
    group: int | None = None,
    tap: int | None = None,
    ax: Axes | None = None,
    **style: Unpack[Style],
) -> AxesImage:
    """Draw the length of the offsets at each output, which is `layer.size_map()`, and return the map's `AxesImage`.

    Args:
        layer: A `Layer`.
        image: A picture to draw the map over, as in `plot_taps`.
        item: The item of the batch.
        group: One offset group. None is the mean of them all.
        tap: One tap. None is the mean of them all.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        style: `title`, `key`, `cmap`, `vmin` and `vmax`.

    Examples:
        >>> layer = nd.viz.Layer(nd.viz.fields.swirl((56, 56), 3, padding=1), kernel_size=3, padding=1)
        >>> drawn = nd.viz.plot_size(layer, image=nd.viz.read_image())
    """
    values = checked_layer(layer).size_map(item=item, group=group, tap=tap)
    peak = typical_peak(group_maps(layer.size_map, layer.groups, item, tap))
    return _Map(layer, "offset size, px", image, item, ax, style).draw(values, "magma", 0, peak)


def plot_mask(
    layer: Layer,
    *,
    image: Picture | None = None,
    item: int = 0,
    group: int | None = None,
    tap: int | None = None,
    ax: Axes | None = None,
    **style: Unpack[Style],
) -> AxesImage:
    """Draw the mask at each output, which is `layer.mask_map()`, and return the map's `AxesImage`.

    The arguments are those of `plot_size`.

    Examples:
        >>> layer = nd.viz.Layer(np.zeros((1, 18, 8, 8)), kernel_size=3, padding=1, mask=np.random.rand(1, 9, 8, 8))
        >>> drawn = nd.viz.plot_mask(layer, tap=4, title="the middle tap")
    """
    values = checked_layer(layer).mask_map(item=item, group=group, tap=tap)
    return _Map(layer, "mask", image, item, ax, style).draw(values, "cividis", *mask_range(values))


def plot_dilation(
    layer: Layer,
    *,
    image: Picture | None = None,
    item: int = 0,
    group: int | None = None,
    ax: Axes | None = None,
    **style: Unpack[Style],
) -> AxesImage:
    """Draw the mean distance between adjacent taps, which is `layer.dilation_map()`, and return the map's `AxesImage`.

    The arguments are those of `plot_size`, without `tap`.

    Examples:
        >>> offset = nd.viz.fields.rotate_and_scale((8, 8), 3, padding=1, scale=2)
        >>> float(nd.viz.plot_dilation(nd.viz.Layer(offset, kernel_size=3, padding=1)).get_array().max())
        2.0
    """
    if checked_layer(layer)._window.taps == 1:
        raise ValueError("layer has a 1x1 kernel; expected two taps or more, to have a distance between them")
    values = layer.dilation_map(item=item, group=group)
    scene = _Map(layer, "effective dilation, px", image, item, ax, style)
    return scene.draw(values, "viridis", 0, typical_peak([values]))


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
    **style: Unpack[Style],
) -> AxesImage:
    """Draw the mean offset at each output as a colour, and return the map's `AxesImage`.

    The hue is the direction of `layer.direction_map()`, and the saturation is its length, up to `vmax` at the rim of
    the colour wheel. NaN is black. The arguments are those of `plot_size`.

    Examples:
        >>> layer = nd.viz.Layer(nd.viz.fields.swirl((56, 56), 3, padding=1), kernel_size=3, padding=1)
        >>> drawn = nd.viz.plot_direction(layer, vmax=5)
    """
    moves = checked_layer(layer).direction_map(item=item, group=group, tap=tap)
    longest = style.get("vmax") or typical_peak(group_maps(layer.direction_map, layer.groups, item, tap))
    scene = _Map(layer, "offset direction", image, item, ax, style)
    disc = np.moveaxis(np.indices((81, 81)) / 40 - 1, 0, -1)
    shades = scene.opacity * _wheel(disc, 1) + (1 - scene.opacity) * scene.ground  # as they look over the image
    scene.add_wheel(np.dstack([shades, np.linalg.norm(disc, axis=-1) <= 1]), f"{longest:.3g} px")
    return scene.lay_outputs(scene.layer, _wheel(moves, longest), alpha=scene.opacity)


def plot_quiver(
    layer: Layer,
    *,
    image: Picture | None = None,
    item: int = 0,
    group: int | None = None,
    tap: int | None = None,
    arrows: int = 20,
    ax: Axes | None = None,
    **style: Unpack[Style],
) -> Quiver:
    """Draw the mean offsets, which are `layer.direction_map()`, as arrows of true length, and return the `Quiver`.

    There are at most `arrows` arrows along each side. The other arguments are those of `plot_size`.

    Examples:
        >>> layer = nd.viz.Layer(nd.viz.fields.swirl((56, 56), 3, padding=1), kernel_size=3, padding=1)
        >>> nd.viz.plot_quiver(layer, arrows=8).N
        64
    """
    moves = checked_layer(layer).direction_map(item=item, group=group, tap=tap)
    step = ceil_div(max(layer.output_size), whole_number("arrows", arrows, least=1))
    y, x = np.meshgrid(*(np.arange((side - 1) % step // 2, side, step) for side in layer.output_size), indexing="ij")
    scene = _Map(layer, "mean offset", image, item, ax, style, dim=0.7)
    shown = np.ma.masked_invalid(moves[y, x] * np.divide(scene.size, scene.layer.input_size))
    colour, width = scene.palette[0], 0.016 * max(scene.mark_size, 0.4)
    scene.add_legend([("true length", {"marker": r"$\rightarrow$", "color": colour})])
    return scene.arrows(scene.layer._centres(y, x, scene.size), shown, width=width, color=colour)


def plot_readers(
    image: Picture | None,
    layers: Layers,
    pixel: Sequence[int],
    *,
    item: int = 0,
    group: Groups = None,
    ax: Axes | None = None,
    **style: Unpack[Style],
) -> AxesImage:
    """Draw how much each output reads one input pixel, with that pixel in green, and return the map's `AxesImage`.

    `layers`, `pixel` and `group` are as in `readers`. The other arguments are those of `plot_taps`.

    Examples:
        >>> layer = nd.viz.Layer(nd.viz.fields.swirl((56, 56), 3, padding=1), kernel_size=3, padding=1)
        >>> drawn = nd.viz.plot_readers(nd.viz.read_image(), [layer, layer], (20, 28))
    """
    backgrounds, given = fitted_to(image, layers)
    values = np.ma.masked_equal(respond(given, pixel, item, group), 0)
    first, last = (reading_layers(given)[at] for at in (0, -1))
    under = backgrounds.under(last, item)
    scene = Scene(under.picture, under.titled(f"{last.name}: {values.count():,} readers"), ax, style, dim=0.7)
    look = scene.scale("autumn", 0, values.data.max() or 1)
    drawn = scene.lay_outputs(checked_layer(last), values, **look | {"cmap": fading(look["cmap"], 0.35, 0.95)})
    scene.add_bar(drawn, "how much it is read")
    if not backgrounds.are_apart(first, last, item):
        scene.ax.plot(*rescale(pixel, first.input_size, scene.size)[::-1], **_CROSS, markersize=11 * scene.mark_size)
        scene.add_legend([("the input pixel", _CROSS)], under_bar=True)
    return drawn
