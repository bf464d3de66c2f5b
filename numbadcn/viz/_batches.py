"""Draws a ragged batch at its true sizes, a volume's slices, and MNN's regions."""

import math
from collections.abc import Iterable, Sequence
from typing import Unpack

import numpy as np
from matplotlib import colormaps, colors, patches
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from numbadcn.core.arrays import Array, library_of, to_host
from numbadcn.core.geometry import checked_shape, whole_number
from numbadcn.core.ragged import Ragged
from numbadcn.core.regions import Region, Regions
from numbadcn.viz._grid import checked_index
from numbadcn.viz._photographs import finite_range, stretched
from numbadcn.viz._style import Panel, Style, colour_key, new_figure

Drawn = list[AxesImage | None]  # with `None` for an empty picture

_MOST_ITEMS = 100
_MOST_ELEMENTS = 4_000_000  # that regions are drawn over, or move
_WIDTH = 10  # of a new figure, in inches


def _shelves(sizes: Sequence[Sequence[int]]) -> tuple[list[tuple[float, float]], float, float]:
    """Set boxes in rows, with room for a label over each. Return their top left corners, and the height and width."""
    longest = max((max(size) for size in sizes), default=0) or 1
    tallest = max((size[0] for size in sizes), default=0) or 1
    gap, least = min(0.1 * longest, 0.3 * tallest), 0.35 * longest
    widths = [max(width, least) + gap for _, width in sizes]
    area = sum(width * (height + 2 * gap) for (height, _), width in zip(sizes, widths, strict=True))
    limit, corners = math.sqrt((6 if len(sizes) <= 8 else 2.5) * area), []
    top = left = bottom = right = 0.0
    for (height, _), width in zip(sizes, widths, strict=True):
        if left and left + width / 2 > limit:
            top, left = bottom, 0
        corners.append((top + 1.6 * gap, left + gap / 2))
        left, bottom = left + width, max(bottom, top + height + 2 * gap)
        right = max(right, left)
    return corners, bottom or 1, right or 1


def _gallery(
    ax: Axes | None, stacks: list[np.ndarray], labels: Iterable[str], title: str, style: Style, box: Sequence[int] = ()
) -> Drawn:
    """Draw (C, h, w) stacks at one size of pixel and on one colour scale, each in a hatched `box` if there is one.

    Three channels are shown as colours, and any other number as their mean.
    """
    with np.errstate(invalid="ignore"):
        pictures = [np.moveaxis(stack, 0, -1) if len(stack) == 3 else stack.mean(axis=0) for stack in stacks]
    low, high = finite_range(np.concatenate([np.zeros(0), *(picture.ravel() for picture in pictures)]))
    corners, height, width = _shelves([box or picture.shape[:2] for picture in pictures])
    panel, drawn = Panel(ax, style, (_WIDTH, min(_WIDTH * height / width, 8) + 0.5)), []
    colours, ax = panel.scale("viridis", low, high), panel.ax
    if pictures and pictures[0].ndim == 3:
        (low, high), colours = (0, 1) if low >= 0 and high <= 1 else (low, high), {}
        pictures = [stretched(picture, low, high) for picture in pictures]
    for picture, corner, label in zip(pictures, corners, labels, strict=True):
        if box:
            ax.add_patch(patches.Rectangle(corner[::-1], box[1], box[0], fc="0.93", ec="0.75", hatch="///", zorder=0))
        edges = np.add(corner, [(0, 0), picture.shape[:2]])
        drawn.append(panel.lay(picture, edges, **colours) if picture.size else None)
        ax.annotate(label, corner[::-1], (0, 2), textcoords="offset points", fontsize=7)
    ax.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
    panel.set_title(title)
    ax.set_axis_off()
    panel.add_legend([("hatched: padding", {"marker": "s", "color": "0.9"})] * bool(box))
    if colours and (first := next(filter(None, drawn), None)):
        panel.add_bar(first)
    return drawn


def _chosen(channel: int | None, count: int) -> slice:
    """Return the slice of one `channel` out of `count`, or of all."""
    return slice(None) if channel is None else slice(checked_index("channel", channel, count), channel + 1)


def plot_ragged(
    batch: Ragged, *, channel: int | None = None, padded: bool = False, ax: Axes | None = None, **style: Unpack[Style]
) -> Drawn:
    """Draw a batch's first 100 items at their true sizes, and return their `AxesImage`s; `None` for an empty one.

    Args:
        batch: A `Ragged` of images (C, h, w).
        channel: The one channel to show. By default, three channels are colours, and any other number is their mean.
        padded: Whether hatching shows what a padded batch would add.
        ax: As in `plot_size`, as is `style`.

    Examples:
        >>> batch = nd.Ragged.from_list([np.random.rand(3, 20, 31), np.random.rand(3, 9, 5)])
        >>> len(nd.viz.plot_ragged(batch, padded=True))
        2
    """
    if not isinstance(batch, Ragged):
        raise TypeError(f"batch is a {type(batch).__name__}; expected a numbadcn.Ragged")
    channels = _chosen(channel, batch.channels)
    shown, sizes = batch[:_MOST_ITEMS], np.array(batch.sizes, np.int64).reshape(-1, 2)
    stacks = [stack[channels] for stack in shown.with_data(to_host("batch", shown.data)).to_list()]
    labels = (f"{number}: {h}x{w}" for number, (h, w) in enumerate(shown.sizes))
    title = f"the first {len(shown)} of {len(batch)} items" if len(shown) < len(batch) else f"{len(batch)} items"
    box = sizes.max(axis=0, initial=0).tolist() if padded else ()
    if box and all(box):
        title += f"; a padded batch is {1 - sizes.prod(axis=1).mean() / math.prod(box):.0%} padding"
    return _gallery(ax, stacks, labels, title, style, box)


def plot_slices(
    volume: Array,
    *,
    axis: int = 0,
    item: int = 0,
    channel: int | None = None,
    slices: int = 16,
    ax: Axes | None = None,
    **style: Unpack[Style],
) -> Drawn:
    """Draw evenly spaced slices of a volume, and return their `AxesImage`s.

    Args:
        volume: (D, H, W), (C, D, H, W) or (N, C, D, H, W).
        axis: The axis to cut across: 0 is z, 1 is y and 2 is x.
        item: The item of the batch.
        channel: The one channel to show. By default, three channels are colours, and any other number is their mean.
        slices: The most slices to draw.
        ax: As in `plot_size`, as is `style`.

    Examples:
        >>> len(nd.viz.plot_slices(np.random.rand(12, 8, 8), slices=4))
        4
    """
    library = library_of("volume", volume)
    shape = library.describe("volume", volume).shape
    if len(shape) not in (3, 4, 5) or 0 in shape:
        raise ValueError(f"volume has shape {shape}; expected (D, H, W), (C, D, H, W) or (N, C, D, H, W), not empty")
    shape = (1,) * (5 - len(shape)) + shape
    axis, item = checked_index("axis", axis, 3), checked_index("item", item, shape[0])
    channels = _chosen(channel, shape[1])
    count = min(whole_number("slices", slices, least=1), shape[2 + axis])
    places = [(2 * number + 1) * shape[2 + axis] // (2 * count) for number in range(count)]

    def cut(place: int) -> np.ndarray:
        index = item, channels, *[slice(None)] * axis, place
        return to_host("volume", library.compute(lambda _, whole: whole.reshape(shape)[index], volume))

    labels = (f"{'zyx'[axis]} = {place}" for place in places)
    return _gallery(ax, list(map(cut, places)), labels, f"{'x'.join(map(str, shape[2:]))} voxels", style)


def plot_regions(
    regions: Iterable[Region],
    source_shape: Sequence[int],
    destination_shape: Sequence[int],
    *,
    axes: Iterable[Axes] | None = None,
) -> tuple[Drawn, Drawn]:
    """Colour what each region reads and what it writes. Where regions overlap, the last one shows.

    Each array is drawn as up to 100 planes of its last two axes.

    Args:
        regions: The strided copies, as `numbadcn.raster` takes them.
        source_shape: The shape of the array that they read.
        destination_shape: The shape of the array that they write.
        axes: A pair of matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The `AxesImage`s of the source and those of the destination. Their values are the regions' numbers.

    Examples:
        >>> transpose = nd.Region((1, 2, 3), 0, (0, 3, 1), 0, (0, 1, 2))
        >>> read, written = nd.viz.plot_regions([transpose], source_shape=(2, 3), destination_shape=(3, 2))
        >>> written[0].get_array().shape
        (3, 2)
    """
    regions = regions if isinstance(regions, Regions) else Regions(regions)
    shapes = {"source": checked_shape("source_shape", source_shape)}
    shapes["destination"] = checked_shape("destination_shape", destination_shape)
    for end, shape in shapes.items():
        regions._check_inside(end, math.prod(shape))
        elements = max(math.prod(shape), len(regions) * regions._largest)
        if elements > _MOST_ELEMENTS or math.prod(shape[:-2]) > _MOST_ITEMS:
            raise ValueError(
                f"{end}_shape is {shape}, with {regions!r}; expected at most {_MOST_ITEMS} planes "
                f"and {_MOST_ELEMENTS} elements to draw"
            )
    axes = new_figure(_WIDTH, 4).subplots(1, 2) if axes is None else axes
    palette = colors.ListedColormap(colormaps["tab10"](np.arange(len(regions) or 1) % 10))
    style = Style(key=False, cmap=palette.with_extremes(bad="0.92"), vmin=-0.5, vmax=palette.N - 0.5)
    drawn = []
    for ax, (end, shape) in zip(axes, shapes.items(), strict=True):
        owners = np.full(math.prod(shape), np.nan)
        for number, region in enumerate(regions):
            offset, strides = region[1:3] if end == "source" else region[3:]
            owners[offset + np.tensordot(strides, np.indices(region.size), 1)] = number
        planes = owners.reshape(math.prod(shape[:-2]), 1, *(1, *shape)[-2:])
        labels = (", ".join(map(str, index)) for index in np.ndindex(shape[:-2]))
        drawn.append(_gallery(ax, list(planes), labels, f"{end} {shape}", style))
    Panel(ax, {}).add_legend(colour_key("region", range(len(regions)), palette(np.arange(min(palette.N, 10)))))
    return drawn[0], drawn[1]
