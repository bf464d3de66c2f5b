"""Draws sampling points over an image: a few outputs' taps, a trace, and taps as they change."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack, cast

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.quiver import Quiver
from numpy.typing import ArrayLike

from numbadcn.core.arrays import Array
from numbadcn.viz._grid import Size, rescale
from numbadcn.viz._layer import AnyLayer, Layer, Layers, checked_any, checked_layer
from numbadcn.viz._pictures import Picture, Scene, fitted_to
from numbadcn.viz._queries import Queries
from numbadcn.viz._receptive import checked_field, lay_field
from numbadcn.viz._style import FIELD_COLOUR, OUTSIDE_COLOUR, UNIT_COLOUR, Key, Keywords, Style, colour_key
from numbadcn.viz._tracing import Groups, follow

_DOT_AREA = 60  # of a tap with a mask of 1, in square points
_UNIT: Keywords = {"marker": "o", "color": UNIT_COLOUR, "mec": "black"}
_ARROW: Keywords = {"edgecolor": "black", "minlength": 0, "zorder": 4}


class Taps(NamedTuple):
    """Holds the artists that `plot_taps` draws. Their offsets are (x, y) in the image's pixels."""

    grid: PathCollection  # the plain taps
    arrows: Quiver  # from those to the moved taps
    moved: PathCollection  # the moved taps that read the image
    outside: PathCollection  # the moved taps that do not
    undefined: PathCollection  # the plain taps whose offset is NaN


def _within_reach(plain: np.ndarray, moved: np.ndarray, size: Size) -> np.ndarray:
    """Shorten arrows that end far outside the map, so that they end in a margin around it."""
    margin = max(1.5, 0.06 * max(size))
    low, high = np.minimum(plain, -margin), np.maximum(plain, np.add(size, margin - 1))
    moves = np.clip(moved - plain, -1e30, 1e30)
    with np.errstate(divide="ignore", invalid="ignore"):
        share = np.where(moves == 0, 1, (np.where(moves < 0, low, high) - plain) / moves)
    return plain + np.nan_to_num(moves) * np.clip(np.nan_to_num(share, nan=1).min(axis=-1, keepdims=True), 0, 1)


def _frame(scene: Scene, points: np.ndarray, layer: AnyLayer, zoom: bool) -> None:
    """Show the points alone, or the whole image and any points beyond it."""
    if not len(points := points[np.isfinite(points).all(axis=1)]):
        return
    pitch = max(np.divide(scene.size, layer.input_size))
    low, high = points.min(axis=0) - pitch, points.max(axis=0) + pitch
    if zoom:
        middle, reach = (low + high) / 2, 0.6 * (high - low).max()
        low, high = middle - reach, middle + reach
    else:
        low, high = np.minimum(low + pitch / 2, scene.edges[0]), np.maximum(high - pitch / 2, scene.edges[1])
    scene.ax.set(xlim=(low[1], high[1]), ylim=(high[0], low[0]))


def _draw_taps(scene: Scene, layer: AnyLayer, outputs: np.ndarray, marks: list[np.ndarray]) -> tuple[Taps, np.ndarray]:
    """Draw a layer's `marks` for some `outputs`. Return the artists, and every point that they cover."""
    plain, moved, masks, outside = marks
    undefined = np.isnan(moved).any(axis=-1) & ~outside
    inside, ends = ~outside & ~undefined, _within_reach(plain, moved, layer.input_size)
    starts, ends = (rescale(points, layer.input_size, scene.size) for points in (plain, ends))
    by_group, palette, line = len(masks) > 1, scene.palette, max(scene.mark_size, 0.5)
    colours = palette[np.indices(masks.shape)[0 if by_group else 2] % len(palette)]

    def dots(points: np.ndarray, area: float | np.ndarray, **look: Any) -> PathCollection:
        return scene.dots(points, area * scene.mark_size**2, zorder=3, **look)

    sizes = np.where(np.isfinite(masks), np.abs(masks), 0)
    full = (sizes.max(initial=0) or 1) if isinstance(layer, Queries) else max(sizes.max(initial=0), 1)
    fills = np.where(masks[..., None] < 0, 0, colours)
    edges = np.where(masks[..., None] < 0, colours, (0, 0, 0, 1))
    areas, shades = _DOT_AREA * np.maximum(sizes / full, 0.03), colours.reshape(-1, 4)
    taps = Taps(
        dots(starts[0], 16, marker="s", facecolors="none", edgecolors="white", linewidths=0.8 * line, alpha=0.8),
        scene.arrows(starts, ends - starts, color=shades, width=0.02 * line, linewidth=0.15 * line, **_ARROW),
        dots(ends[inside], areas[inside], c=fills[inside], edgecolors=edges[inside], linewidths=0.6 * line),
        dots(ends[outside], 45, marker="X", c=OUTSIDE_COLOUR, edgecolors="white", linewidths=0.5 * line, clip_on=False),
        dots(starts[undefined], 90, marker="$?$", c=OUTSIDE_COLOUR),
    )

    start, meaning = ("reference", "weight") if isinstance(layer, Queries) else ("plain tap", "mask")
    key: Key = [(start, {"marker": "s", "mfc": "none"})]
    key += [("moved tap" if layer.mask is None else f"area: {meaning}", {"marker": "o", "color": "0.7"})]
    key += [(f"{meaning} < 0", {"marker": "o", "mfc": "none"})] * bool((masks < 0).any())
    key += [("outside", {"marker": "X", "color": OUTSIDE_COLOUR})] * bool(outside.any())
    key += [("NaN", {"marker": "$?$", "color": OUTSIDE_COLOUR, "mew": 0})] * bool(undefined.any())
    if by_group:
        key += colour_key(layer._words[1], range(len(masks)), palette)
    elif len(outputs) > 1:
        labels = [tuple(each) if isinstance(layer, Layer) else each for each in outputs.tolist()]
        key += colour_key(layer._words[0], labels, palette)
    scene.add_legend(key)
    return taps, np.concatenate([starts, ends]).reshape(-1, 2)


def _draw_boxes(scene: Scene, boxes: np.ndarray) -> np.ndarray:
    corners, line = boxes.reshape(-1, 2, 2) * scene.size - 0.5, max(1.2 * scene.mark_size, 0.6)
    for (top, left), (bottom, right) in corners[np.isfinite(corners).all(axis=(1, 2))]:
        scene.ax.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, ec="white", lw=line))
    return np.clip(corners.reshape(-1, 2), -0.1 * max(scene.size), np.multiply(scene.size, 1.1))


def plot_taps(
    image: Picture | None,
    layer: AnyLayer,
    pixels: ArrayLike,
    *,
    item: int = 0,
    group: int | None = None,
    level: int | None = None,
    zoom: bool = False,
    footprint: bool = False,
    ax: Axes | None = None,
    **style: Unpack[Style],
) -> Taps:
    """Draw where some outputs read: the plain grid, arrows to the moved taps, and the mask as their area.

    Args:
        image: What the layer's input covers, at any resolution; or None.
        pixels: (y, x) in the layer's output, or several. For `Queries`, their numbers.
        group: One offset group. None draws all, each in its own colour.
        level: One level of attention's pyramid. None draws all.
        zoom: Show only the surroundings of the taps.
        footprint: Also shade the pixels that the layer's rule reads: red for a positive weight, blue for a negative.
        style: `title`, `key`, `colors` and `dot_size`, and for other plots `cmap`, `vmin` and `vmax`.
    """
    picture, (fitted,) = fitted_to(image, checked_layer(layer) if footprint else checked_any(layer), item)
    outputs = fitted._checked_outputs(pixels, item)
    marks = fitted._marks(outputs, item, group, level)
    chosen = {fitted._words[0]: outputs[0] if len(outputs) == 1 else None, fitted._words[1]: group, "level": level}
    words = [f"{word} {at}" for word, at in chosen.items() if at is not None and isinstance(fitted, Queries)]
    scene = Scene(picture, ", ".join(filter(None, [layer.name, *words])) or "taps", ax, style)
    if footprint and isinstance(fitted, Layer):
        weights = np.nan_to_num(np.sum([fitted.footprint(each, item=item, group=group) for each in outputs], axis=0))
        shades = np.sign(weights) * np.sqrt(np.abs(weights) / (np.abs(weights).max() or 1))  # so that faint ones show
        scene.lay(np.ma.masked_equal(shades, 0), scene.edges, alpha=0.8, **scene.scale("bwr", -1, 1))
    taps, covered = _draw_taps(scene, fitted, outputs, marks)
    if isinstance(fitted, Queries) and fitted.boxes is not None:
        covered = np.vstack([covered, _draw_boxes(scene, fitted.boxes[item, outputs])])
    _frame(scene, covered, fitted, zoom)
    return taps


def plot_attention(
    image: Picture | None, layer: Queries, query: ArrayLike, *, head: int | None = None, **options: Any
) -> Taps:
    """Draw where one `query` or several read: the reference point or box, and each head's points in its colour.

    A dot's area is its weight, relative to the largest that is drawn. `head` and `level` choose one of each.
    The other arguments are those of `plot_taps`.
    """
    if not isinstance(layer, Queries):
        raise TypeError(f"layer is a {type(layer).__name__}; expected viz.Queries, from record or attention_layer")
    return plot_taps(image, layer, query, group=head, **options)


def plot_trace(
    image: Picture | None,
    layers: Layers,
    pixel: Sequence[int],
    *,
    item: int = 0,
    group: Groups = None,
    exact: bool = False,
    zoom: bool = False,
    field: Array | None = None,
    ax: Axes | None = None,
    **style: Unpack[Style],
) -> PathCollection:
    """Draw `trace(layers, pixel)`, stronger points larger and brighter, and return their scatter.

    The unit itself is green. Points that read nothing of the image are counted and not drawn. `field`, that
    output's `receptive_field`, is drawn beneath.
    """
    picture, stack = fitted_to(image, layers, item)
    size, beneath = picture.shape[:2], None if field is None else checked_field(field)
    traced, share = follow(stack, pixel, item, group, exact)
    points = rescale(traced.points[share > 0], stack[0].input_size, size)
    weights = np.nan_to_num(np.abs(traced.weights) * share)[share > 0]
    order = np.argsort(weights)
    strength = weights[order] / (weights.max(initial=0) or 1)
    unit = checked_layer(stack[-1])._centres(pixel[0], pixel[1], size)

    outside = len(share) - len(points)
    title = f"{stack[-1].name}: {len(share):,} points" + f", {outside:,} outside" * bool(outside)
    scene = Scene(picture, title, ax, style, dim=0.7)
    key: Key = [("traced output", _UNIT)]
    covered, areas = [points, unit], (3 + 11 * strength) * scene.mark_size
    if beneath is not None:
        lay_field(scene, beneath)
        key.append(("receptive field", {"marker": "s", "color": FIELD_COLOUR}))
        covered.append(rescale(np.argwhere(beneath), beneath.shape, size))
    key += [("deformable layers only", {"marker": "o", "color": "darkorange"})] * bool(traced.left_out)
    scatter = scene.dots(points[order], areas, c=strength, alpha=0.85, linewidths=0, **scene.scale("autumn", 0, 1))
    scene.ax.plot(*unit[::-1], **_UNIT, markersize=7 * scene.mark_size)
    scene.add_bar(scatter, "share of the strongest")
    scene.add_legend(key, under_bar=True)
    _frame(scene, np.vstack(covered), stack[0], zoom)
    return scatter


def animate(
    image: Picture | None,
    steps: Sequence[AnyLayer],
    pixels: ArrayLike,
    *,
    item: int = 0,
    group: int | None = None,
    zoom: bool = False,
    interval_ms: int = 120,
    ax: Axes | None = None,
    **style: Unpack[Style],
) -> FuncAnimation:
    """Return a matplotlib animation of `plot_taps` for each of `steps`, to show or to `.save("taps.gif")`."""
    steps = [checked_any(step, "a step") for step in steps]
    picture, _ = fitted_to(image, steps[:1], item)
    frames = [step._after(picture.shape[:2]) for step in steps]
    outputs = [frame._checked_outputs(pixels, item) for frame in frames]
    marks = [frame._marks(own, item, group, None) for frame, own in zip(frames, outputs, strict=True)]
    scene, shown = Scene(picture, "", ax, style), list[Artist]()

    def show(number: int) -> np.ndarray:
        while shown:
            shown.pop().remove()
        taps, covered = _draw_taps(scene, frames[number], outputs[number], marks[number])
        shown.extend(taps)
        scene.set_title(frames[number].name or f"step {number}")
        return covered

    covered = np.concatenate([show(number) for number in reversed(range(len(frames)))])
    _frame(scene, covered, frames[0], zoom)
    return FuncAnimation(cast(Figure, scene.ax.figure), show, frames=len(frames), interval=interval_ms)
