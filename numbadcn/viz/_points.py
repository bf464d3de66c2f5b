"""Draws sampling points over an image: a few outputs' taps, a trace, and taps as they change."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numbadcn._geometry import frozen
from numbadcn.viz._grid import checked_index, checked_pixel, rescale
from numbadcn.viz._layer import Layer, checked_layer
from numbadcn.viz._pictures import GROUP_COLOURS, OUTSIDE_COLOUR, backdrop, fitted_to
from numbadcn.viz._tracing import Groups, Layers, trace

_DOT_AREA = 60  # of a tap with a mask of 1, in square points


class Taps(NamedTuple):
    """The artists of `plot_taps`. Their offsets are (x, y) in the image's pixels."""

    grid: Any  # the plain taps
    arrows: Any  # from those to the moved taps
    moved: Any  # the moved taps that read the image
    outside: Any  # the moved taps that do not
    undefined: Any  # the plain taps whose offset is NaN


def _checked_pixels(layer: Layer, pixels: Any) -> np.ndarray:
    given = frozen("pixels", pixels)
    several = isinstance(given, tuple) and given and isinstance(given[0], tuple)
    return np.array([checked_pixel(each, layer.output_size, "the output") for each in (given if several else [given])])


def _within_reach(plain: np.ndarray, moved: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Shorten arrows that end far outside the map, so that they end in a margin around it."""
    margin = max(1.5, 0.06 * max(size))
    low, high = np.minimum(plain, -margin), np.maximum(plain, np.add(size, margin - 1))
    moves = np.clip(moved - plain, -1e30, 1e30)
    with np.errstate(divide="ignore", invalid="ignore"):
        share = np.where(moves == 0, 1, (np.where(moves < 0, low, high) - plain) / moves)
    return plain + np.nan_to_num(moves) * np.clip(np.nan_to_num(share, nan=1).min(axis=-1, keepdims=True), 0, 1)


def _frame(ax: Any, points: np.ndarray, size: tuple[int, ...], pitch: float, zoom: bool) -> None:
    """Show the points alone, or the whole image and any points beyond it."""
    low, high = points.min(axis=0) - pitch, points.max(axis=0) + pitch
    if zoom:
        middle, reach = (low + high) / 2, 0.6 * (high - low).max()
        low, high = middle - reach, middle + reach
    else:
        low, high = np.minimum(low + pitch / 2, -0.5), np.maximum(high - pitch / 2, np.subtract(size, 0.5))
    ax.set(xlim=(low[1], high[1]), ylim=(high[0], low[0]))


def _draw_taps(
    ax: Any, layer: Layer, pixels: np.ndarray, size: tuple[int, ...], item: int, group: int | None
) -> tuple[Taps, np.ndarray]:
    """The artists, and every point that they cover."""
    plain, moved, masks = layer._taps_at(pixels, item, group)
    outside = layer._reads(moved).is_outside()
    undefined = np.isnan(moved).any(axis=-1) & ~outside
    inside, ends = ~outside & ~undefined, _within_reach(plain, moved, layer.input_size)
    starts, ends = (rescale(np.broadcast_to(points, moved.shape), layer.input_size, size) for points in (plain, ends))
    shade = np.indices(masks.shape)[0 if len(masks) > 1 else 2]  # by group where there are several, else by pixel
    colours = np.take(GROUP_COLOURS, shade, mode="wrap")

    def dots(points: np.ndarray, **style: Any) -> Any:
        return ax.scatter(*points.reshape(-1, 2).T[::-1], zorder=3, **style)

    (y, x), (dy, dx) = starts.reshape(-1, 2).T, (ends - starts).reshape(-1, 2).T
    true_length = {"angles": "xy", "scale_units": "xy", "scale": 1, "minlength": 0}
    areas = _DOT_AREA * np.clip(np.nan_to_num(np.abs(masks)), 0.03, 4)
    taps = Taps(
        dots(starts[0], s=16, marker="s", facecolors="none", edgecolors="white", linewidths=0.8, alpha=0.8),
        ax.quiver(x, y, dx, dy, color=colours.ravel(), width=0.004, alpha=0.85, zorder=2, **true_length),
        dots(ends[inside], s=areas[inside], c=colours[inside], edgecolors="black", linewidths=0.6),
        dots(ends[outside], s=45, marker="X", c=OUTSIDE_COLOUR, edgecolors="white", linewidths=0.5, clip_on=False),
        dots(starts[undefined], s=90, marker="$?$", c=OUTSIDE_COLOUR),
    )
    return taps, np.concatenate([starts, ends]).reshape(-1, 2)


def plot_taps(
    image: Any,
    layer: Layer,
    pixels: Any,
    *,
    item: int = 0,
    group: int | None = None,
    zoom: bool = False,
    footprint: bool = False,
    ax: Any = None,
) -> Taps:
    """Draw where some outputs read: the plain grid, arrows to the moved taps, and the mask as their area.

    Args:
        image: What the layer's input covers, at any resolution; or None.
        pixels: (y, x) in the layer's output, or several.
        group: One offset group. None draws all, each in its own colour.
        zoom: Show only the surroundings of the taps.
        footprint: Also shade the pixels that the layer's rule reads: red for a positive weight, blue for a negative.
    """
    picture, (fitted,), size = fitted_to(image, checked_layer(layer), item)
    outputs = _checked_pixels(fitted, pixels)
    if group is not None:  # now, or a bad one would leave an empty figure behind
        checked_index("group", group, fitted.groups)
    ax = backdrop(ax, picture, size, layer.name)
    if footprint:
        weights = np.nan_to_num(sum(fitted.footprint(each, item=item, group=group) for each in outputs))
        shades = np.sign(weights) * np.sqrt(np.abs(weights) / (np.abs(weights).max() or 1))  # so that faint ones show
        style = {"cmap": "bwr", "vmin": -1, "vmax": 1, "alpha": 0.8, "interpolation": "nearest"}
        ax.imshow(np.ma.masked_equal(shades, 0), extent=(-0.5, size[1] - 0.5, size[0] - 0.5, -0.5), **style)
    taps, covered = _draw_taps(ax, fitted, outputs, size, item, group)
    _frame(ax, covered, size, max(np.divide(size, fitted.input_size)), zoom)
    return taps


def plot_trace(
    image: Any,
    layers: Layers,
    pixel: Sequence[int],
    *,
    item: int = 0,
    group: Groups = None,
    exact: bool = False,
    zoom: bool = False,
    ax: Any = None,
) -> Any:
    """Draw `trace(layers, pixel)`, stronger points larger and brighter, and return their scatter.

    The unit itself is green. Points that read nothing of the image are left out.
    """
    picture, stack, size = fitted_to(image, layers, item)
    points, weights = trace(stack, pixel, item=item, group=group, exact=exact)
    share = stack[0]._reads(points).coverage()
    points, weights = (
        rescale(points[share > 0], stack[0].input_size, size),
        np.nan_to_num(np.abs(weights) * share)[share > 0],
    )
    order = np.argsort(weights)
    strength = weights[order] / (weights.max(initial=0) or 1)
    unit = stack[-1]._centres(pixel[0], pixel[1], size)

    ax = backdrop(ax, picture, size, f"{stack[-1].name}: {len(points):,} points", brightness=0.7)
    style = {"cmap": "autumn", "vmin": 0, "vmax": 1, "alpha": 0.85, "linewidths": 0}
    scatter = ax.scatter(*points[order].T[::-1], s=3 + 11 * strength, c=strength, **style)
    ax.plot(*unit[::-1], "o", color="#39ff6a", markeredgecolor="black", markersize=7)
    _frame(ax, np.vstack([points, unit]), size, max(np.divide(size, stack[0].input_size)), zoom)
    return scatter


def animate(
    image: Any,
    steps: Sequence[Layer],
    pixels: Any,
    *,
    item: int = 0,
    group: int | None = None,
    zoom: bool = False,
    interval_ms: int = 120,
    ax: Any = None,
) -> Any:
    """`plot_taps` for each of `steps` in turn, as a matplotlib animation: `.save("taps.gif")` or `.to_jshtml()`."""
    from matplotlib.animation import FuncAnimation

    steps = [checked_layer(step, "a step") for step in steps]
    picture, _, size = fitted_to(image, steps[:1], item)
    frames = [step._after(size) for step in steps]
    outputs = [_checked_pixels(frame, pixels) for frame in frames]
    ax = backdrop(ax, picture, size, "")
    shown: list[Any] = []

    def show(number: int) -> np.ndarray:
        while shown:
            shown.pop().remove()
        taps, covered = _draw_taps(ax, frames[number], outputs[number], size, item, group)
        shown.extend(taps)
        ax.set_title(frames[number].name or f"step {number}", parse_math=False)
        return covered

    covered = np.concatenate([show(number) for number in reversed(range(len(frames)))])
    _frame(ax, covered, size, max(np.divide(size, frames[0].input_size)), zoom)
    return FuncAnimation(ax.figure, show, frames=len(frames), interval=interval_ms)
