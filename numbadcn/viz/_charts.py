"""Says where each pixel of a map lies in a model's pictures.

A *chart* has (picture, y, x) for each pixel of a map, as (H, W, 3): the number of one of the model's pictures, and the
place in it, from 0 to 1. Padding is NaN.
"""

import itertools
import warnings

import numpy as np

from numbadcn.core.geometry import Window
from numbadcn.viz._grid import Size, nearest_pixel, rescale

SLACK = 0.55  # of a pixel: two charts that are this near show the same


def whole_chart(size: Size, number: int) -> np.ndarray:
    """Return the chart of a map that covers a picture."""
    chart = np.full((*size, 3), number, np.float32)
    chart[..., 1], chart[..., 2] = (np.arange(size[0])[:, None] + 0.5) / size[0], (np.arange(size[1]) + 0.5) / size[1]
    return chart


def slopes_of(chart: np.ndarray) -> np.ndarray:
    """Return a chart's usual change from one row to the next and from one column to the next, as (2, 3)."""
    slopes = np.zeros((2, 3), np.float32)
    for axis, lines in enumerate((chart, chart.swapaxes(0, 1))):
        every = [max(side // 64, 1) for side in lines.shape[:2]]
        steps = (lines[1 :: every[0], :: every[1]] - lines[: -1 : every[0], :: every[1]]).reshape(-1, 3)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            slopes[axis, 1:] = np.nan_to_num(np.median(steps[steps[:, 0] == 0, 1:], axis=0))
    return slopes


def chart_at(chart: np.ndarray, points: np.ndarray, slopes: np.ndarray | None = None) -> np.ndarray:
    """Return a chart's entries at `points` (..., 2). Each goes on from its nearest pixel, so seams stay sharp.

    A point that touches both the picture and the padding counts as on the picture.
    """
    slopes, size = slopes_of(chart) if slopes is None else slopes, chart.shape[:2]
    flat = np.nan_to_num(points, nan=-2).clip(-2, max(size) + 1).reshape(-1, 2).astype(np.float32)
    found, left = np.full((len(flat), 3), np.nan, np.float32), np.flatnonzero(((flat > -1) & (flat < size)).all(axis=1))
    for lean in [(0, 0), *itertools.product((-0.49, 0.49), repeat=2)]:
        pixels = nearest_pixel((own := flat[left]) + lean, size)
        found[left] = chart[pixels[:, 0], pixels[:, 1]] + (own - pixels) @ slopes
        left = left[np.isnan(found[left, 0])]
    return found.reshape(*points.shape[:-1], 3)


def is_folded_flat(chart: np.ndarray) -> bool:
    """Return whether a chart stays in one place along an axis, so that its map is no picture at all."""
    slopes = slopes_of(chart)[:, 1:]
    if min(chart.shape[:2]) > 1:
        return bool(slopes[0, 0] * slopes[1, 1] == slopes[0, 1] * slopes[1, 0])
    return bool(np.isnan(chart).all() or (chart.size > 3 and not slopes.any()))


def covers(chart: np.ndarray) -> bool:
    """Return whether a chart is, to within half a pixel, that of a map which covers one picture."""
    errors = np.abs(chart - whole_chart(chart.shape[:2], chart[0, 0, 0]))
    return bool((errors * (2, *chart.shape[:2]) <= SLACK).all())


def window_places(window: Window, transposed: bool = False) -> np.ndarray:
    """Return where each pixel of a window's result lies in its operand, as (H, W, 2).

    That is the centre of its window, unless every centre is within half a stride of its place in a stretched map.
    """
    lines = []
    for size, kernel, stride, padding, dilation, count in zip(*window, strict=True):
        first, outputs = dilation * (kernel - 1) / 2 - padding, np.arange(count)
        if np.abs(first + stride * outputs - rescale(outputs, count, size)).max(initial=0) <= stride / 2:
            first, stride = (size / count - 1) / 2, size / count
        lines.append((np.arange(size) - first) / stride if transposed else first + stride * outputs)
    return np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1)


def stretching(size: Size, new_size: Size) -> Window:
    """Return a window whose outputs, a map of `new_size`, cover a map of `size`."""
    stride = np.divide(size, new_size)
    return Window(size, (1, 1), tuple(stride.tolist()), tuple(((1 - stride) / 2).tolist()), (0, 0), new_size)
