"""Says what lies under a recorded layer's input, after the model has padded, resized, cropped or regrouped it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from numbadcn.viz._charts import SLACK, chart_at, covers, is_folded_flat, slopes_of, whole_chart
from numbadcn.viz._grid import Size, nearest_pixel, own_places

_LONGEST_SIDE = 1536  # of a picture that is drawn from a chart, unless the map itself is larger
_BAND_PIXELS = 2**16
_PROBES = 24  # places along each axis, at which two charts are compared


@dataclass(frozen=True, eq=False)
class Probe:
    """Holds a few entries of one item's chart, which are enough to tell it from another."""

    entries: np.ndarray
    pitch: float  # the side of a pixel, from 0 to 1

    def is_near(self, other: "Probe", pitch: float) -> bool:
        """Return whether two charts differ by less than about half of `pitch`, wherever neither has padding."""
        errors = np.abs(self.entries - other.entries)[..., 1:]
        return not np.isnan(errors).all() and not (errors > SLACK * pitch).any()


@dataclass(frozen=True, eq=False)
class Inputs:
    """Holds a model's pictures, in the order of its arguments."""

    pictures: tuple[np.ndarray, ...] = ()  # each (H, W, 3 or 4), from 0 to 255
    batches: tuple[int, ...] = ()  # how many of them each argument has
    are_features: bool = True  # whether none of them has the channels of a photograph


@dataclass(frozen=True, eq=False)
class Backdrop:
    """Says which of the model's `inputs` each item of a layer lies on, and where."""

    inputs: Inputs
    numbers: tuple[int, ...]  # of each item's picture
    charts: np.ndarray | None = None  # (N, H, W, 3); or `None` if each item covers its picture
    own: tuple[np.ndarray, ...] = ()  # if its pixels could not be followed: the layer's own input, as pictures

    @classmethod
    def of_charts(cls, inputs: Inputs, charts: np.ndarray) -> "Backdrop | None":
        """Return the backdrop of a layer whose items have these `charts`, if each of them shows a picture."""
        if not charts.size or any(map(is_folded_flat, charts)):
            return None
        seen = (chart[..., 0][~np.isnan(chart[..., 0])].astype(np.intp) for chart in charts)
        numbers = tuple(int(np.bincount(each).argmax()) for each in seen)
        return cls(inputs, numbers, None if all(map(covers, charts)) else charts)

    def probe(self, item: int, size: Size) -> Probe:
        """Return the `Probe` of an item of a layer whose input has this `size`."""
        if self.charts is None:
            return Probe(whole_chart((_PROBES, _PROBES), 0), 1 / min(size))
        chart = self.charts[item]
        entries = chart_at(chart, own_places((_PROBES, _PROBES), chart.shape[:2]))
        return Probe(entries, float(np.abs(slopes_of(chart)).max()) or 1.0)

    def extent(self) -> Size:
        """Return how many of its picture's pixels the first item spans, along each of its own axes."""
        sides = (self.own or self.inputs.pictures)[self.numbers[0]].shape[:2]
        if self.charts is None:
            return sides
        steps = np.abs(slopes_of(self.charts[0])[:, 1:] * sides).max(axis=1)
        return tuple(round(each) for each in steps * self.charts.shape[1:3])

    def shown_in(self, item: int) -> list[int]:
        """Return the numbers of all the pictures of which an item has a part."""
        if self.charts is None:
            return [self.numbers[item]]
        return [int(each) for each in np.unique(self.charts[item, ..., 0]) if not np.isnan(each)]

    def drawn(self, item: int, pictures: Mapping[int, np.ndarray], padding: float) -> np.ndarray:
        """Return an item's picture as the layer saw it. `pictures`, each (H, W, C), stand for those that it shows."""
        picture = pictures[self.numbers[item]]
        if self.charts is None:
            return picture
        size, slopes = self.charts.shape[1:3], slopes_of(chart := self.charts[item])
        scale = math.ceil(np.abs(slopes[:, 1:] * picture.shape[:2]).max() - 0.01)
        height, width = np.multiply(size, max(min(scale, _LONGEST_SIDE // max(size)), 1))
        result = np.full((height, width, picture.shape[2]), padding, picture.dtype)
        result[..., 3:] = 1
        for top in range(0, height, rows := max(_BAND_PIXELS // width, 1)):
            band = result[top : top + rows]
            points = (np.moveaxis(np.mgrid[top : top + len(band), :width], 0, -1) + 0.5) * (size[0] / height) - 0.5
            entries = chart_at(chart, points, slopes)
            is_shown = ((entries[..., 1:] >= 0) & (entries[..., 1:] < 1)).all(axis=-1)
            is_shown &= ~np.isnan(chart[*np.moveaxis(nearest_pixel(points, size), -1, 0), 0])
            for number in np.unique(entries[is_shown, 0]):
                own, source = is_shown & (entries[..., 0] == number), pictures[int(number)]
                y, x = nearest_pixel(entries[own, 1:] * source.shape[:2] - 0.5, source.shape[:2]).T
                band[own, : source.shape[2]] = source[y, x, : picture.shape[2]]
        return result
