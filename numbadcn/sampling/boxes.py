"""Places the samples of RoI pooling. A box is cut into bins, and a bin is the mean of a grid of samples.

The functions run on symbols, as those of `corners` do, and their graphs are always evaluated in float64.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from numbadcn.sampling.graph import REAL, Graph
from numbadcn.sampling.tracing import trace

_ROUNDING = 1e-9  # in pixels: a sample this near a whole pixel or a limit is on it
_LARGEST = 1e300


class Boxes(NamedTuple):
    """Describes how RoI pooling cuts its boxes. `sensitive` chooses DCNv2's position-sensitive formulas over mmcv's."""

    sensitive: bool
    bins: tuple[int, ...]  # of a box, as (rows, columns)
    parts: tuple[int, ...]  # likewise: the bins of a part share their offset
    maps: tuple[int, ...]  # likewise: an output channel has so many input channels, in row order. A bin reads one
    samples: int  # along each side of a bin; or 0, for about one to a pixel
    spatial_scale: float
    offset_scale: float  # of a box's side, for an offset of 1


class BinSamples(NamedTuple):
    """Describes, along one axis, the samples of a bin that are near enough to the image to count."""

    first: Any  # in pixels
    step: Any
    total: Any
    share: Any  # each one's weight in the mean. NaN if the box is not finite, or the offset is NaN
    by_offset: Any  # their derivative by the offset


def _rounded(value: Any) -> Any:
    """Round to a whole number, with halves going away from zero."""
    return np.sign(value) * np.floor(np.abs(value) + 0.5)


@functools.cache
def bin_graph(sensitive: bool) -> Graph:
    """Return the graph that gives a bin's `BinSamples` along one axis.

    Its arguments are the box's low and high edges, the offset, the bin's index, the number of bins, the image's size,
    and the last three fields of `Boxes`.
    """

    def along(low: Any, high: Any, offset: Any, index: Any, bins: Any, size: Any, *options: Any) -> BinSamples:
        samples, spatial_scale, offset_scale = options
        if sensitive:
            edge = _rounded(low) * spatial_scale - 0.5
            side = np.maximum((_rounded(high) + 1) * spatial_scale - 0.5 - edge, 0.1)
            least, most, centring = -0.5, size - 0.5, 0.0
        else:
            edge, side = low * spatial_scale - 0.5, (high - low) * spatial_scale
            least, most, centring = -1.0, size, 0.5
        count = np.where(samples > 0, samples, np.maximum(np.ceil(side / bins), 0))
        step = side / bins / np.maximum(count, 1)
        start = edge + offset_scale * side * offset + index * side / bins + centring * step
        start, step = np.where(step < 0, start + (count - 1) * step, start), np.abs(step)

        # Only samples near the image are visited, which bounds the work however large the box is.
        apart = np.maximum(step, 1e-30)
        skipped = np.maximum(np.ceil((least - _ROUNDING - start) / apart), 0)
        stop = np.minimum(np.floor((most + _ROUNDING - start) / apart) + 1, count)
        is_defined = (np.abs(edge) < _LARGEST) & (np.abs(side) < _LARGEST) & ~np.isnan(offset)
        is_near = is_defined & (np.abs(start) < _LARGEST) & (skipped < stop) & (size > 0)
        total = np.where(is_near, np.minimum(stop - skipped, np.maximum(samples, 2 * size + 4)), 0)
        share = np.where(is_defined, 1 / np.maximum(total if sensitive else count, 1), math.nan)
        first = np.where(is_near, start + skipped * step, 0)
        return BinSamples(first, np.where(is_near, step, 0), total, share, offset_scale * side)

    return trace("bin_samples", along, *[REAL] * 9)


@functools.cache
def sample_graph() -> Graph:
    """Return the graph from (first, step, number, image's size) to a sample's nearest pixel and its move from there."""

    def place(first: Any, step: Any, number: Any, size: Any) -> tuple[Any, Any]:
        point = np.clip(first + number * step, -2, size + 1)
        whole = np.floor(point + 0.5)
        return whole, np.where(np.abs(point - whole) < _ROUNDING, 0, point - whole)

    return trace("place_sample", place, *[REAL] * 4)
