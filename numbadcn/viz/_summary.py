"""Makes a table of what each layer's offsets do, and warns of those that have gone wrong."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numbadcn.viz._bins import Bins
from numbadcn.viz._layer import AnyLayer, Layer, Layers, chain
from numbadcn.viz._sampler import outputs_in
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


class Problem(NamedTuple):
    """Says what is wrong with a layer's offsets or masks, and where to see it."""

    words: str
    item: int
    output: tuple[int, ...] | None = None  # the first that has it, if it lies in single outputs


def longest_offset(layer: AnyLayer) -> float:
    """Return the largest magnitude among a layer's offsets that are not NaN, with no copy of them."""
    ends = (each.reduce(layer.offset, axis=None, initial=0) for each in (np.fmin, np.fmax))
    return float(max(map(abs, ends)))


def _finding(
    layer: AnyLayer, values: np.ndarray, test: Callable[[np.ndarray], np.ndarray], words: str
) -> list[Problem]:
    """Return a problem if any of `values` (N, G, taps, Ho, Wo, ...) passes a `test`. `words` is given their count."""
    count, first = 0, None
    for item, own in enumerate(values):
        for tile in layer._tiles():
            count += (hits := int(np.count_nonzero(passed := test(own[:, :, *tile]))))
            if hits and not first:
                place = np.unravel_index(passed.argmax(), passed.shape)[2:4]
                first = item, tuple(int(side.start + at) for side, at in zip(tile, place, strict=True))
    return [Problem(words.format(count, values.size), *first)] if first else []


def _problems_of_offsets(layer: AnyLayer) -> list[Problem]:
    if undefined := _finding(layer, layer._moves(), np.isnan, "{:,} of {:,} offsets are NaN"):
        return undefined
    if (longest := longest_offset(layer)) > _LONGEST_SIDES * max(layer.input_size):
        words = "offsets have run away: one is {:.3g} px on a {}x{} map".format(longest, *layer.input_size)
        return _finding(layer, layer._moves(), lambda moves: np.abs(moves) == longest, words)
    if not isinstance(layer, Layer):  # a healthy query leaves the small levels of a pyramid
        return []
    lost, total = np.zeros(len(layer.offset)), 0
    for tile in layer._tiles():
        began_inside, outputs = layer._began_inside(tile), outputs_in(tile)
        lost += [np.count_nonzero(layer._outside(outputs, item) & began_inside) for item in range(len(lost))]
        total += layer.groups * int(np.count_nonzero(began_inside))
    share = lost.mean() / (total or 1)
    words = f"offsets have run away: {share:.0%} of the taps have left the map"
    return [Problem(words, int(lost.argmax()))] if share > _MOST_LOST else []


def problem_of(layer: AnyLayer) -> Problem | None:
    """Return what is wrong with a layer's offsets and masks, or `None` if nothing is."""
    problems = _problems_of_offsets(layer)
    for test, kind in () if layer.mask is None else ((np.isnan, "NaN"), (np.isinf, "infinite")):
        problems += _finding(layer, layer._masks(), test, "{:,} of {:,} masks are " + kind)
    if not problems:
        return None
    first = problems[0]
    if isinstance(layer, Bins) and first.output:  # every item holds the offsets of all the boxes
        first = first._replace(item=max(layer._owners[first.output[1]], 0))
    return first._replace(words="; ".join(each.words for each in problems))


def warn_of(name: str, problem: Problem | None) -> None:
    if problem:
        warnings.warn(f"{name}: {problem.words}", OffsetWarning, stacklevel=3)


class _Mean:
    """Keeps the mean of the values that are not NaN, for each group, as they come in parts (G, ...)."""

    def __init__(self, groups: int) -> None:
        self._sums, self._counts = np.zeros(groups), np.zeros(groups)

    def add(self, values: np.ndarray) -> None:
        rows = values.reshape(len(values), -1)
        self._sums += np.nansum(rows, axis=1, dtype=np.float64)
        self._counts += np.count_nonzero(~np.isnan(rows), axis=1)

    def of_groups(self) -> tuple[float, ...]:
        return tuple((self._sums / self._counts).tolist())

    def __float__(self) -> float:
        return float(self._sums.sum() / self._counts.sum())


@np.errstate(invalid="ignore", over="ignore")
def _row(layer: AnyLayer, problem: Problem | None) -> LayerSummary:
    (sizes, masks, outside), dilations, largest = (_Mean(layer.groups) for _ in range(3)), _Mean(1), np.nan
    for item in range(len(layer.offset)):
        if isinstance(layer, Layer):
            dilations.add(layer.dilation_map(item=item)[None])
        for tile in layer._tiles():
            sizes.add(lengths := np.hypot(*np.moveaxis(layer._moves()[item, :, :, *tile], -1, 0), dtype=np.float64))
            masks.add(layer._masks()[item, :, :, *tile])
            outside.add(layer._outside(outputs_in(tile), item))
            largest = np.fmax.reduce(lengths, axis=None, initial=largest)
    figures = float(sizes), float(largest), sizes.of_groups(), float(dilations), float(masks), float(outside)
    return LayerSummary(layer.name, *figures, problem.words if problem else None)


def summary(layers: Layers) -> Summary:
    """Return figures for each of `layers`, over all its items. They are one `Layer` or `Queries`, or a list of them.

    The result shows itself as a table. An `OffsetWarning` is given for each layer that has a problem.

    Examples:
        >>> layer = nd.viz.Layer(np.tile([3.0, 4.0], 9)[None, :, None, None] * np.ones((64, 64)), 3, padding=1)
        >>> nd.viz.summary([layer])[0].mean_size
        5.0
    """
    rows = []
    for layer in chain(layers):
        warn_of(layer.name, problem := problem_of(layer))
        rows.append(_row(layer, problem))
    return Summary(rows)
