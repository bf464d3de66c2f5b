"""Holds the options that every plot takes, and draws titles, keys and colour bars that suit their panel's size."""

import numbers
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps, colors, font_manager, lines, rcParams, transforms
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

GROUP_COLOURS = ("#ffd60a", "#00e5ff", "#ff5ca8", "#7cfc6a", "#ff9f43", "#b18cff", "#4d9fff", "#f5f5f5")
OUTSIDE_COLOUR, UNIT_COLOUR, FIELD_COLOUR = "#ff3b30", "#39ff6a", (0.1, 0.7, 1)

Keywords = dict[str, Any]  # of one of matplotlib's calls
Key = list[tuple[str, Keywords]]  # a legend's labels, each with the keywords of its `Line2D`

CRISP: Keywords = {"origin": "upper", "interpolation": "nearest"}  # for `imshow`, so that single pixels show
_ROOMY, _NARROW = 230, 130  # widths of a panel, in points: for marks at full size, and for ticks and a side bar
_LETTER = 0.57  # the width of a letter, with room to spare, in the font's size


def new_figure(width: float, height: float) -> Figure:
    """Return a figure of this size in inches, which pyplot will show."""
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout="constrained")


def _width(ax: Axes) -> float:
    """Return the width of the place that the figure has for `ax`, in points."""
    return 72 * ax.get_position(original=True).width * ax.figure.bbox.width / ax.figure.dpi


def _font_size(ax: Axes, setting: Any) -> float:
    return min(font_manager.FontProperties(size=rcParams[setting]).get_size_in_points(), max(_width(ax) / 16, 6.5))


def _inset_below(ax: Axes, height: float) -> Axes:
    """Return new axes just below `ax`, whose `height` is in points."""
    points = transforms.Affine2D().scale(1 / 72) + ax.figure.dpi_scale_trans
    from_bottom = points + transforms.ScaledTranslation(0, 0, ax.transAxes)
    transform = transforms.blended_transform_factory(ax.transAxes, from_bottom)
    return ax.inset_axes((0.1, -3 - height, 0.8, height), transform=transform)


def colour_key(word: str, numbers: Sequence[object], palette: np.ndarray) -> Key:
    """Return a legend's entries for some `numbers`. Those that share a colour share an entry."""
    shared = [numbers[start :: len(palette)] for start in range(min(len(numbers), len(palette)))]
    labels = [f"{word} {', '.join(map(str, own[:3]))}{', ...' * (len(own) > 3)}" for own in shared]
    return [(label, {"marker": "o", "color": colour}) for label, colour in zip(labels, palette, strict=False)]


@dataclass(frozen=True)
class Style:
    """Holds a plot's options. A plot ignores those that it has no use for, so panels can share one set."""

    title: str | None = None
    key: bool = True  # the legend, and any colour bar or wheel
    cmap: str | colors.Colormap | None = None
    vmin: float | None = None
    vmax: float | None = None
    colors: ColorType | Sequence[ColorType] = GROUP_COLOURS
    dot_size: float = 1.0  # a factor on the width of dots

    def __post_init__(self) -> None:
        if not (isinstance(self.dot_size, numbers.Real) and 0 <= self.dot_size < np.inf):
            raise ValueError(f"dot_size is {self.dot_size!r}; expected a factor, such as 0.5 or 2")
        if not len(colors.to_rgba_array(self.colors)):
            raise ValueError("colors is empty; expected a colour, or one for each group")
        if self.vmin is not None and self.vmax is not None and not self.vmin < self.vmax:
            raise ValueError(f"vmin and vmax are {self.vmin} and {self.vmax}; expected the first to be less")
        colormaps.get_cmap(self.cmap)

    def limits(self, low: float, high: float) -> tuple[float, float]:
        return low if self.vmin is None else self.vmin, high if self.vmax is None else self.vmax

    def scale(self, cmap: str, low: float, high: float) -> Keywords:
        """Return matplotlib's keywords for a colour scale, with these defaults."""
        return dict(zip(("cmap", "vmin", "vmax"), (self.cmap or cmap, *self.limits(low, high)), strict=True))

    def palette(self) -> np.ndarray:
        return colors.to_rgba_array(self.colors)

    def mark_size(self, ax: Axes) -> float:
        """Return the factor on the width of marks in the panel `ax`."""
        return self.dot_size * float(np.clip(_width(ax) / _ROOMY, 0.4, 1))

    def set_title(self, ax: Axes, default: str) -> None:
        size, text = _font_size(ax, "axes.titlesize"), default if self.title is None else str(self.title)
        letters = max(int(_width(ax) / (size * _LETTER)), 8)
        wrapped = "\n".join(textwrap.fill(line, letters) for line in text.splitlines())
        shown = text if "$" in (self.title or "") else wrapped
        ax.set_title(shown, fontsize=size, pad=size / 2, parse_math=self.title is not None)
        if _width(ax) < _NARROW:
            ax.set(xticks=[], yticks=[])

    def add_bar(self, ax: Axes, drawn: ScalarMappable, label: str = "") -> None:
        if not self.key:
            return
        is_narrow, size = _width(ax) < _NARROW, _font_size(ax, "xtick.labelsize")
        place = _inset_below(ax, 5) if is_narrow else ax.inset_axes((1.03, 0, 0.04, 1))
        bar = ax.figure.colorbar(drawn, cax=place, orientation="horizontal" if is_narrow else "vertical")
        bar.set_label("" if is_narrow else label, fontsize=size, labelpad=2)
        place.tick_params(labelsize=size, length=2, pad=1)

    def add_wheel(self, ax: Axes, wheel: np.ndarray, label: str) -> None:
        if self.key:
            place = _inset_below(ax, 20) if _width(ax) < _NARROW else ax.inset_axes((1.02, 0.12, 0.18, 0.18))
            place.imshow(wheel, origin="upper")
            place.set(xticks=[], yticks=[], frame_on=False)
            place.set_xlabel(label, fontsize=0.85 * _font_size(ax, "xtick.labelsize"), labelpad=1)

    def add_legend(self, ax: Axes, entries: Key, under_bar: bool = False) -> None:
        """Add a legend below the panel."""
        if not (self.key and entries):
            return
        size, is_narrow = 0.85 * _font_size(ax, "legend.fontsize"), _width(ax) < _NARROW
        usual: Keywords = {"linestyle": "", "markersize": 0.7 * size, "mec": "0.2", "mew": 0.5}
        column = size * (2 + _LETTER * max(len(label) for label, _ in entries))
        drop = (20 if under_bar else 1) if is_narrow else 18 * bool(ax.axison)
        ax.legend(
            [lines.Line2D([], [], **usual | own) for _, own in entries],
            [label for label, _ in entries],
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            bbox_transform=ax.transAxes + transforms.ScaledTranslation(0, -drop / 72, ax.figure.dpi_scale_trans),
            ncols=max(int(_width(ax) / column), 1),
            fontsize=size,
            frameon=False,
            **{"borderpad": 0, "columnspacing": 0.7, "handlelength": 1, "handletextpad": 0.3, "labelspacing": 0.2},
        )
