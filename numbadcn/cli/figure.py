"""Draws the demo's results."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure

from numbadcn.viz import Layer
from numbadcn.viz._style import GROUP_COLOURS

_PLACES = ((0.30, 0.40), (0.42, 0.68), (0.66, 0.55), (0.58, 0.27))  # of the shown pixels, as shares of (H, W)


def check_target(output: Path, photograph: Path | None) -> None:
    """Refuse, before any work, a figure that could not be saved or would replace the photograph."""
    if output.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--output is {output}; expected a name that ends in .png, .jpg, .pdf or .svg")
    if not output.parent.is_dir():
        raise ValueError(f"--output is {output}, but there is no folder {output.parent}")
    if photograph and output.exists() and photograph.exists() and output.samefile(photograph):
        raise ValueError(f"the figure would replace the image {photograph}; name another file with --output")


def _coloured(responses: np.ndarray, brightest: float) -> np.ndarray:
    """Return a picture whose hue shows the direction of an edge, and whose brightness shows its strength."""
    hue, strength = responses.argmax(axis=0) / len(responses), responses.max(axis=0) / brightest
    return hsv_to_rgb(np.stack([hue, np.full_like(hue, 0.6), np.clip(strength, 0, 1) ** 0.8], axis=-1))


def _show(axes: Axes, picture: np.ndarray, interpolation: str = "antialiased") -> None:
    axes.imshow(picture, cmap="gray", vmin=0, vmax=1, interpolation=interpolation)
    axes.set(xticks=[], yticks=[])


def draw(picture: np.ndarray, plain: np.ndarray, swirled: np.ndarray, layer: Layer) -> Figure:
    height, width = picture.shape[:2]
    figure = Figure(figsize=(12, 0.5 + 3.5 * float(np.clip(height / width, 0.75, 1.6))), dpi=110, layout="constrained")
    grid = figure.add_gridspec(len(_PLACES), 4, width_ratios=(1, 0.28, 1, 1))
    photo, left, right = (figure.add_subplot(grid[:, column]) for column in (0, 2, 3))
    brightest = float(np.quantile(plain.max(axis=0), 0.97)) or 1
    for axes, shown, title in (
        (photo, picture, "Where four outputs look"),
        (left, _coloured(plain, brightest), "Edge filters, plain"),
        (right, _coloured(swirled, brightest), "The same filters, through a swirl"),
    ):
        _show(axes, shown)
        axes.set_title(title)
        axes.autoscale(False)

    for row, (place, colour) in enumerate(zip(_PLACES, GROUP_COLOURS, strict=False)):
        y, x = int(place[0] * height), int(place[1] * width)
        grid_taps, moved = (points.reshape(-1, 2) for points in layer._taps_at(np.array([(y, x)]), 0, 0)[:2])
        (centre_y, centre_x), reach = moved[4], 1.3 * np.abs(moved - moved[4]).max() + 1
        arrow = {"arrowstyle": "->", "color": colour, "linewidth": 1.6, "shrinkA": 5, "shrinkB": 5}
        photo.annotate("", (centre_x, centre_y), (x, y), arrowprops=arrow)
        photo.plot(*grid_taps.T[::-1], ".", color="white", markersize=1.5)
        photo.plot(*moved.T[::-1], ".", color=colour, markersize=2.5)
        for axes in (photo, left, right):
            axes.plot(x, y, "s", markersize=9, markerfacecolor="none", markeredgecolor=colour, markeredgewidth=1.6)

        close = figure.add_subplot(grid[row, 1])
        _show(close, picture, "nearest")
        close.plot(*moved.T[::-1], "o", color=colour, markersize=5, markeredgecolor="black", markeredgewidth=0.6)
        close.set(xlim=(centre_x - reach, centre_x + reach), ylim=(centre_y + reach, centre_y - reach))
        close.set_title("Their taps" if row == 0 else "")
    return figure
