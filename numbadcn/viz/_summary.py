"""Makes a table of what each layer's offsets do, and warns of those that have gone wrong."""

import warnings
from dataclasses import dataclass

import numpy as np

from numbadcn.viz._grid import plain_grid
from numbadcn.viz._layer import AnyLayer, Layer, Layers, chain, mean_of
from numbadcn.viz._tables import Table

_MOST_LOST = 0.5  # of the taps that began inside the map
_LONGEST_SIDES = 10


class OffsetWarning(UserWarning):
    """A layer's offsets or masks are NaN or have run away."""


@dataclass(frozen=True)
class LayerSummary:
    """Holds the figures of one layer. Lengths are in the layer's input pixels, and means leave out NaN."""

    name: str
    mean_size: float
    largest_size: float
    group_sizes: tuple[float, ...]  # the mean of each offset group
    dilation: float
    mask: float
    outside: float  # the share of taps that read nothing
    problem: str | None


class Summary(Table, tuple[LayerSummary, ...]):
    """Holds a `LayerSummary` for each layer, and shows itself as a table."""

    def _cells(self) -> list[list[str]]:
        rows = [["layer", "mean px", "largest px", "dilation", "mask", "outside", "by group", ""]]
        for row in self:
            figures = (f"{value:.3g}" for value in (row.mean_size, row.largest_size, row.dilation, row.mask))
            groups = " ".join(f"{size:.2g}" for size in row.group_sizes) if len(row.group_sizes) > 1 else ""
            rows.append([row.name, *figures, f"{row.outside:.1%}", groups, row.problem or ""])
        return rows


@np.errstate(over="ignore")
def _problem_of_offsets(layer: AnyLayer) -> str | None:
    if undefined := np.count_nonzero(np.isnan(layer.offset)):
        return f"{undefined:,} of {layer.offset.size:,} offsets are NaN"
    longest = float(np.abs(layer.offset).max())
    if longest > _LONGEST_SIDES * max(layer.input_size):
        return "offsets have run away: one is {:.3g} px on a {}x{} map".format(longest, *layer.input_size)
    if not isinstance(layer, Layer):  # a healthy query leaves the small levels of a pyramid
        return None
    began_inside = ~layer._reads(plain_grid(layer._window)).is_outside()
    lost = mean_of(layer._reads(layer.points()).is_outside()[:, :, began_inside])
    return f"offsets have run away: {lost:.0%} of the taps have left the map" if lost > _MOST_LOST else None


def problem_of(layer: AnyLayer) -> str | None:
    """Return what is wrong with a layer's offsets and masks, or `None` if nothing is."""
    problems = [_problem_of_offsets(layer)]
    if layer.mask is not None:
        counts = {"NaN": np.isnan(layer.mask).sum(), "infinite": np.isinf(layer.mask).sum()}
        problems += [f"{count:,} of {layer.mask.size:,} masks are {kind}" for kind, count in counts.items() if count]
    return "; ".join(filter(None, problems)) or None


def warn_of(name: str, problem: str | None) -> None:
    if problem:
        warnings.warn(f"{name}: {problem}", OffsetWarning, stacklevel=3)


def summary(layers: Layers) -> Summary:
    """Return figures for each layer, over all its items. An `OffsetWarning` is given for each that has a problem."""
    rows = []
    for layer in chain(layers):
        sizes = np.hypot(*np.moveaxis(layer._moves(), -1, 0), dtype=np.float64)
        dilations = [layer.dilation_map(item=item) for item in range(len(sizes))] if isinstance(layer, Layer) else []
        row = LayerSummary(
            layer.name,
            float(mean_of(sizes)),
            float(np.fmax.reduce(sizes, axis=None)),
            tuple(mean_of(sizes, (0, *range(2, sizes.ndim))).tolist()),
            float(mean_of(np.array(dilations))),
            float(mean_of(layer._masks())),
            layer._share_outside(),
            problem_of(layer),
        )
        warn_of(row.name, row.problem)
        rows.append(row)
    return Summary(rows)
