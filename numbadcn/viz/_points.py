"""Draws sampling points over an image: a few outputs' taps, a trace, and taps as they change."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack, cast

import numpy as np
from matplotlib import colormaps
from matplotlib.animation import FuncAnimation
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.quiver import Quiver
from numpy.typing import ArrayLike

from numbadcn.core.arrays import Array
from numbadcn.viz._backgrounds import fitted_to
from numbadcn.viz._bins import Bins
from numbadcn.viz._grid import Size, rescale
from numbadcn.viz._layer import AnyLayer, Layer, Layers, checked_any
from numbadcn.viz._pictures import Picture, Scene
from numbadcn.viz._queries import Queries
from numbadcn.viz._receptive import checked_field, lay_field
from numbadcn.viz._style import FIELD_COLOUR, OUTSIDE_COLOUR, UNIT_COLOUR, Key, Keywords, Style, colour_key
from numbadcn.viz._tracing import End, Groups, follow, reading_layers

_DOT_AREA = 60  # of a tap with a mask of 1, in square points
_TRACE_AREA = 400  # of a trace's dots, times the square root of their number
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


def _draw_taps(
    scene: Scene, layer: AnyLayer, outputs: np.ndarray, marks: list[np.ndarray], more: Key
) -> tuple[Taps, np.ndarray]:
    """Draw a layer's `marks` for some `outputs`, and a key with `more`. Return the artists, and the points covered."""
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
    start = "plain bin" if isinstance(layer, Bins) else start
    moved_word = "where it writes" if layer.writes else "moved bin" if isinstance(layer, Bins) else "moved tap"
    key: Key = [(start, {"marker": "s", "mfc": "none"})]
    key += [(moved_word if layer.mask is None else f"area: {meaning}", {"marker": "o", "color": "0.7"})]
    key += [(f"{meaning} < 0", {"marker": "o", "mfc": "none"})] * bool((masks < 0).any())
    key += [("outside", {"marker": "X", "color": OUTSIDE_COLOUR})] * bool(outside.any())
    key += [("NaN", {"marker": "$?$", "color": OUTSIDE_COLOUR, "mew": 0})] * bool(undefined.any())
    if by_group:
        key += colour_key(layer._words[1], range(len(masks)), palette)
    elif len(outputs) > 1:
        labels = [tuple(each) if isinstance(layer, Layer) else each[1] for each in outputs.tolist()]
        key += colour_key(layer._words[0], labels, palette)
    scene.add_legend(key + more)
    return taps, np.concatenate([starts, ends]).reshape(-1, 2)


def _draw_boxes(scene: Scene, boxes: np.ndarray, width: float) -> np.ndarray:
    corners, line = boxes.reshape(-1, 2, 2) * scene.size - 0.5, max(width * scene.mark_size, width / 2)
    for (top, left), (bottom, right) in corners[np.isfinite(corners).all(axis=(1, 2))]:
        scene.ax.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, ec="white", lw=line))
    return np.clip(corners.reshape(-1, 2), -0.1 * max(scene.size), np.multiply(scene.size, 1.1))


def _draw_footprints(scene: Scene, footprints: list[np.ndarray], verb: str) -> tuple[np.ndarray, Key]:
    """Shade the pixels of each level's footprint. Return their corners, and their entries of the key."""
    footprints, corners = [np.nan_to_num(each) for each in footprints], []
    peak, look = max(np.abs(each).max() for each in footprints) or 1, scene.scale("bwr", -1, 1)
    for weights in footprints[::-1]:
        shades = np.sign(weights) * np.sqrt(np.abs(weights) / peak)  # so that faint ones show
        scene.lay(np.ma.masked_equal(shades, 0), scene.edges, alpha=0.6, **look)
        corners += [rescale(np.argwhere(weights) + edge, weights.shape, scene.size) for edge in (-0.5, 0.5)]
    signs = {f"pixels {verb}": 0.85, "subtracted": 0.15 * any((each < 0).any() for each in footprints)}
    shade = colormaps.get_cmap(look["cmap"])
    return np.vstack(corners), [(words, {"marker": "s", "color": shade(at)}) for words, at in signs.items() if at]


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
        image: What the layer's input covers, at any resolution; for a recorded layer, the model's input; or None.
            It is (H, W), (H, W, 3 or 4), (C, H, W), a batch of the last two, a Pillow image, or a list of these.
        layer: A `Layer` or `Queries`.
        pixels: (y, x) in the layer's output, or several. For `Queries`, their numbers.
        item: The item of the batch.
        group: One offset group. None draws all, each in its own colour.
        level: One level of attention's pyramid. None draws all.
        zoom: Show only the surroundings of the taps.
        footprint: Also shade the pixels that the layer's rule reads: red for a positive weight, blue for a negative.
            They are always shaded for RoI pooling, and where a border leads a tap to pixels that lie elsewhere.
        ax: The matplotlib axes to draw on. By default a new figure is made.
        style: `title`, `key`, `colors` and `dot_size`, and for other plots `cmap`, `vmin` and `vmax`.

    Examples:
        >>> layer = nd.viz.Layer(nd.viz.fields.swirl((56, 56), 3, padding=1), kernel_size=3, padding=1)
        >>> drawn = nd.viz.plot_taps(nd.viz.read_image(), layer, (20, 28))
        >>> len(drawn.moved.get_offsets())
        9
    """
    backgrounds, (fitted,) = fitted_to(image, checked_any(layer))
    under, outputs = backgrounds.under(fitted, item), fitted._checked_outputs(pixels, item)
    marks = fitted._marks(outputs, item, group, level)
    chosen = {fitted._words[0]: outputs[0, 1] if len(outputs) == 1 else None, fitted._words[1]: group, "level": level}
    words = [f"{word} {at}" for word, at in chosen.items() if at is not None and isinstance(fitted, Queries)]
    scene = Scene(under.picture, under.titled(", ".join(filter(None, [layer.name, *words])) or "taps"), ax, style)
    shaded, key = np.empty((0, 2)), Key()
    is_folded = any(each.reads.is_folded() for each in fitted._samples(outputs, item, group, level))
    if footprint or is_folded or isinstance(fitted, Bins):
        footprints = fitted._footprints(outputs, item, group, level)
        shaded, key = _draw_footprints(scene, footprints, "written" if fitted.writes else "read")
    taps, points = _draw_taps(scene, fitted, outputs, marks, key)
    covered = [points, shaded] if zoom and is_folded else [points]
    if isinstance(fitted, Queries) and fitted.boxes is not None:
        covered.append(_draw_boxes(scene, fitted.boxes[item, outputs[:, 1]], 1.2))
    if isinstance(fitted, Bins):
        covered.append(_draw_boxes(scene, fitted._outlines(outputs, item, group), 0.5))
    _frame(scene, np.vstack(covered), fitted, zoom)
    return taps


def plot_attention(
    image: Picture | None, layer: Queries, query: ArrayLike, *, head: int | None = None, **options: Any
) -> Taps:
    """Draw where one `query` or several read: the reference point or box, and each head's points in its colour.

    A dot's area is its weight, relative to the largest that is drawn. `layer` is `Queries`, and a query is given by
    its number. `head` and `level` choose one of each. The other arguments are those of `plot_taps`.

    Examples:
        >>> locations, logits = np.random.rand(1, 5, 2, 2, 4, 2), np.zeros((1, 5, 2, 2, 4))
        >>> layer = nd.viz.attention_layer([(8, 8), (4, 4)], locations, logits, softmax=True)
        >>> drawn = nd.viz.plot_attention(nd.viz.read_image(), layer, query=3, head=0)
        >>> len(drawn.moved.get_offsets())
        8
    """
    if not isinstance(layer, Queries):
        raise TypeError(f"layer is a {type(layer).__name__}; expected viz.Queries, from record or attention_layer")
    return plot_taps(image, layer, query, group=head, **options)


def _centre_of(layer: AnyLayer, output: int | Sequence[int], item: int, size: Size) -> np.ndarray:
    """Return where an output or a query lies in a picture of `size`."""
    y, x = layer._checked_outputs(output, item)[0]
    return layer._centres(y, x, size) if isinstance(layer, Layer) else layer.centres[item, x] * size - 0.5


def plot_trace(
    image: Picture | None,
    layers: Layers,
    pixel: int | Sequence[int],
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

    The unit itself is green. Points that read nothing of the image, or that end on another picture, are counted and
    not drawn. `field`, that output's `receptive_field`, is drawn beneath.

    `layers`, `pixel`, `group` and `exact` are as in `trace`. The other arguments are those of `plot_taps`.

    Examples:
        >>> layer = nd.viz.Layer(nd.viz.fields.swirl((56, 56), 3, padding=1), kernel_size=3, padding=1)
        >>> len(nd.viz.plot_trace(nd.viz.read_image(), [layer, layer], (20, 28)).get_offsets())
        81
    """
    (backgrounds, given), beneath = fitted_to(image, layers), None if field is None else checked_field(field)
    ends, left_out = follow(given, pixel, item, group, exact)
    stack, total = reading_layers(given), sum(len(end.points) for end in ends)
    first, last = next((end.layer for end in ends[::-1] if len(end.points)), stack[-1]), stack[-1]
    under, here = (
        backgrounds.under(first, item),
        [end for end in ends if not backgrounds.are_apart(end.layer, first, item)],
    )
    _, *parts = zip(End(first, np.empty((0, 2)), np.empty(0), np.empty(0)), *here, strict=True)
    (places, weights, shares), size = map(np.concatenate, parts), under.picture.shape[:2]
    points = rescale(places[shares > 0], stack[0].input_size, size)
    weights = np.nan_to_num(np.abs(weights) * shares)[shares > 0]
    order = np.argsort(weights)
    strength = weights[order] / (weights.max(initial=0) or 1)

    counts = {"points": total, "outside": len(shares) - len(points), "on another picture": total - len(shares)}
    title = ", ".join(f"{count:,} {words}" for words, count in counts.items() if count or words == "points")
    scene, key, covered = (
        Scene(under.picture, under.titled(f"{last.name}: {title}"), ax, style, dim=0.7),
        Key(),
        [points],
    )
    if not backgrounds.are_apart(last, first, item):
        covered.append(unit := _centre_of(last, pixel, item, size))
        scene.ax.plot(*unit[::-1], **_UNIT, markersize=7 * scene.mark_size)
        key.append((f"traced {last._words[0]}", _UNIT))
    if beneath is not None and (beneath := backgrounds.carried(beneath, first, item)) is not None:
        lay_field(scene, beneath)
        key.append(("receptive field", {"marker": "s", "color": FIELD_COLOUR}))
        covered.append(rescale(np.argwhere(beneath), beneath.shape, size))
    key += [("deformable layers only", {"marker": "o", "color": "darkorange"})] * bool(left_out)
    areas = np.clip(_TRACE_AREA / np.sqrt(max(len(points), 1)), 5, 24) * (0.6 + 0.8 * strength) * scene.mark_size
    look = {"edgecolors": "black", "linewidths": 0.25, **scene.scale("autumn", 0, 1)}
    scene.add_bar(scatter := scene.dots(points[order], areas, c=strength, **look), "share of the strongest")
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
    """Return a matplotlib animation of `plot_taps`, with a frame for each of `steps`.

    `steps` is a list that has the same layer at different times, and each frame lasts `interval_ms` milliseconds.
    The other arguments are those of `plot_taps`.

    Examples:
        >>> offsets = [nd.viz.fields.swirl((16, 16), 3, padding=1, angle=angle) for angle in (0, 60)]
        >>> steps = [nd.viz.Layer(offset, kernel_size=3, padding=1) for offset in offsets]
        >>> nd.viz.animate(None, steps, (6, 8)).save("taps.gif", writer="pillow")
    """
    steps = [checked_any(step, "a step") for step in steps]
    backgrounds, (first,) = fitted_to(image, steps[:1])
    frames = [step._after(backgrounds.size or first.input_size) for step in steps]
    outputs = [frame._checked_outputs(pixels, item) for frame in frames]
    marks = [frame._marks(own, item, group, None) for frame, own in zip(frames, outputs, strict=True)]
    scene, shown = Scene(backgrounds.under(frames[0], item).picture, "", ax, style), list[Artist]()

    def show(number: int) -> np.ndarray:
        while shown:
            shown.pop().remove()
        taps, covered = _draw_taps(scene, frames[number], outputs[number], marks[number], [])
        shown.extend(taps)
        under = backgrounds.under(frames[number], item)
        scene.shown.set_data(under.picture)  # a model may warp or crop its input anew at each step
        scene.set_title(under.titled(frames[number].name or f"step {number}"))
        return covered

    covered = np.concatenate([show(number) for number in reversed(range(len(frames)))])
    _frame(scene, covered, frames[0], zoom)
    return FuncAnimation(cast(Figure, scene.ax.figure), show, frames=len(frames), interval=interval_ms)
