"""Holds the options that every plot takes, and draws titles, keys and colour bars that suit their panel's size."""

import textwrap
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from matplotlib import colormaps, colors, font_manager, lines, rcParams, transforms
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

GROUP_COLOURS = ("#ffd60a", "#00e5ff", "#ff5ca8", "#7cfc6a", "#ff9f43", "#b18cff", "#4d9fff", "#f5f5f5")
OUTSIDE_COLOUR, UNIT_COLOUR, FIELD_COLOUR = "#ff3b30", "#39ff6a", (0.1, 0.7, 1)

Keywords = dict[str, Any]  # of one of matplotlib's calls
Key = list[tuple[str, Keywords]]  # a legend's labels, each with the keywords of its `Line2D`

_ROOMY, _NARROW = 230, 130  # widths of a panel, in points: for marks at full size, and for ticks and a side bar
_LETTER = 0.57  # the width of a letter, with room to spare, in the font's size


def new_figure(width: float, height: float) -> Figure:
    """Return a figure of this size in inches, which pyplot will show."""
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout="constrained")


def fading(cmap: str | colors.Colormap, least: float, most: float) -> colors.Colormap:
    """Return a colour map whose opacity rises from `least` to `most`, so that a bar shows what the picture does."""
    shades = colormaps.get_cmap(cmap)(shares := np.linspace(0, 1, 256))
    shades[:, 3] *= least + (most - least) * np.sqrt(shares)
    return colors.ListedColormap(shades)


def colour_key(word: str, numbers: Sequence[object], palette: np.ndarray) -> Key:
    """Return a legend's entries for some `numbers`. Those that share a colour share an entry."""
    shared = [numbers[start :: len(palette)] for start in range(min(len(numbers), len(palette)))]
    labels = [f"{word} {', '.join(map(str, own[:3]))}{', ...' * (len(own) > 3)}" for own in shared]
    return [(label, {"marker": "o", "color": colour}) for label, colour in zip(labels, palette, strict=False)]


class Style(TypedDict, total=False):
    """These are the options of every plot. Each ignores those that it has no use for, so panels can share one set."""

    title: str | None
    key: bool  # the legend, and any colour bar or wheel
    cmap: str | colors.Colormap | None
    vmin: float | None
    vmax: float | None
    colors: ColorType | Sequence[ColorType]
    dot_size: float  # a factor on the width of dots


class Panel:
    """Draws in a `Style` on `ax`, or on a new figure of so many `inches`. Marks and text suit the panel's width."""

    ground: np.ndarray | None = None  # the mean colour of what lies under a map, which shows through its bar too

    def __init__(self, ax: Axes | None, style: Style, inches: tuple[float, float] = (5.5, 5)) -> None:
        if unknown := style.keys() - Style.__optional_keys__:
            raise TypeError(f"the plot got {min(unknown)}; expected only its arguments and {[*Style.__annotations__]}")
        self._style, self._has_key, dot_size = style, style.get("key", True), style.get("dot_size", 1)
        self.palette = colors.to_rgba_array(style.get("colors", GROUP_COLOURS))
        if not (isinstance(dot_size, int | float | np.number) and 0 <= dot_size < np.inf):
            raise ValueError(f"dot_size is {dot_size!r}; expected a factor, such as 0.5 or 2")
        if not len(self.palette):
            raise ValueError("colors is empty; expected a colour, or one for each group")
        if (low := style.get("vmin")) is not None and (high := style.get("vmax")) is not None and not low < high:
            raise ValueError(f"vmin and vmax are {low} and {high}; expected the first to be less")
        colormaps.get_cmap(style.get("cmap") or "gray")  # refuses an unknown name before a figure is made
        self.ax: Axes = ax or new_figure(*inches).add_subplot()
        figure = self.ax.figure
        self._width: float = 72 * self.ax.get_position(original=True).width * figure.bbox.width / figure.dpi  # points
        self._is_narrow, self._inches = self._width < _NARROW, figure.dpi_scale_trans
        self.mark_size: float = dot_size * float(np.clip(self._width / _ROOMY, 0.4, 1))  # a factor on their width

    def scale(self, cmap: str | colors.Colormap, low: float, high: float) -> Keywords:
        """Return matplotlib's keywords for a colour scale, with these values where the style has none."""
        usual = {"cmap": cmap, "vmin": low, "vmax": high}
        return usual | {name: value for name, value in self._style.items() if name in usual and value is not None}

    def lay(self, values: np.ndarray, corners: ArrayLike, **look: Any) -> AxesImage:
        """Draw a map between its top left and bottom right `corners`, as (y, x), so that single pixels show."""
        (top, left), (bottom, right) = np.asarray(corners)
        extent = left, right, bottom, top
        return self.ax.imshow(values, extent=extent, origin="upper", interpolation="nearest", **look)

    def set_title(self, default: str) -> None:
        title, size = self._style.get("title"), self._font_size(rcParams["axes.titlesize"])
        text, letters = default if title is None else str(title), max(int(self._width / (size * _LETTER)), 8)
        wrapped = "\n".join(textwrap.fill(line, letters) for line in text.splitlines())
        shown = text if "$" in (title or "") else wrapped
        self.ax.set_title(shown, fontsize=size, pad=size / 2, parse_math=title is not None)
        if self._is_narrow:
            self.ax.set(xticks=[], yticks=[])

    def add_bar(self, drawn: ScalarMappable, label: str = "", is_cut: bool = False) -> None:
        """Add a colour bar. If some values lie above its range, it `is_cut`, and ends in a point."""
        if self._has_key:
            place, size = self._inset((1.03, 0, 0.04, 1), 5), self._font_size(rcParams["xtick.labelsize"])
            lie, end = "horizontal" if self._is_narrow else "vertical", "max" if is_cut else "neither"
            bar = self.ax.figure.colorbar(drawn, cax=place, orientation=lie, extend=end)
            bar.set_label("" if self._is_narrow else label, fontsize=size, labelpad=2)
            if self.ground is not None:
                place.set_facecolor(tuple(self.ground.clip(0, 1).tolist()))
            place.tick_params(labelsize=size, length=2, pad=1)

    def add_wheel(self, wheel: np.ndarray, label: str) -> None:
        if self._has_key:
            place = self._inset((1.02, 0.12, 0.18, 0.18), 20)
            place.imshow(wheel, origin="upper")
            place.set(xticks=[], yticks=[], frame_on=False)
            place.set_xlabel(label, fontsize=0.85 * self._font_size(rcParams["xtick.labelsize"]), labelpad=1)

    def add_legend(self, entries: Key, under_bar: bool = False) -> None:
        """Add a legend below the panel."""
        if not (self._has_key and entries):
            return
        size = 0.85 * self._font_size(rcParams["legend.fontsize"])
        usual: Keywords = {"linestyle": "", "markersize": 0.7 * size, "mec": "0.2", "mew": 0.5}
        column = size * (2 + _LETTER * max(len(label) for label, _ in entries))
        drop = (20 if under_bar else 1) if self._is_narrow else 18 * bool(self.ax.axison)
        self.ax.legend(
            handles=[lines.Line2D([], [], label=label, **usual | own) for label, own in entries],
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            bbox_transform=self.ax.transAxes + transforms.ScaledTranslation(0, -drop / 72, self._inches),
            ncols=max(int(self._width / column), 1),
            fontsize=size,
            frameon=False,
            **{"borderpad": 0, "columnspacing": 0.7, "handlelength": 1, "handletextpad": 0.3, "labelspacing": 0.2},
        )

    def _font_size(self, usual: float | str) -> float:
        return min(font_manager.FontProperties(size=usual).get_size_in_points(), max(self._width / 16, 6.5))

    def _inset(self, beside: tuple[float, float, float, float], height: float) -> Axes:
        """Return new axes at the bounds `beside`; or below a narrow panel, with a `height` in points."""
        if not self._is_narrow:
            return self.ax.inset_axes(beside)
        points = transforms.Affine2D().scale(1 / 72) + self._inches
        from_bottom = points + transforms.ScaledTranslation(0, 0, self.ax.transAxes)  # type: ignore[arg-type]
        transform = transforms.blended_transform_factory(self.ax.transAxes, from_bottom)
        return self.ax.inset_axes((0.1, -3 - height, 0.8, height), transform=transform)
