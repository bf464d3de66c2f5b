"""Computes variable-size convolution as the plain one, item by item."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbadcn.core.geometry import Window
from numbadcn.problems import Forward, Operands
from numbadcn.reference.grid import im2col
from numbadcn.reference.product import multiply


def item_windows(window: Window, tables: Sequence[np.ndarray], count: int) -> list[Window]:
    """Return the window over each item, in 3D. A batch with no `tables` is not ragged."""
    window = window.in_3d()
    if not tables:
        return [window] * count
    sizes = [(1, *row[1:]) for row in tables[0][: 3 * count].reshape(-1, 3).tolist()]
    return [
        window._replace(size=size, out_size=tuple(map(len, map(range, (0, 0, 0), size, window.stride))))
        for size in sizes
    ]


def items(array: np.ndarray | None, channels: int, windows: list[Window], inputs: bool = False) -> list[Any]:
    """Return the items of a batch of outputs, or of `inputs`. A ragged batch is flat, and has `channels`."""
    if array is None or array.ndim > 1:
        return [None] * len(windows) if array is None else list(array)
    sizes = [window.size if inputs else window.out_size for window in windows]
    ends = np.cumsum([channels * math.prod(size) for size in sizes], dtype=int)
    return [item.reshape(channels, *size) for item, size in zip(np.split(array, ends), sizes, strict=False)]


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Forward, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    taps, channels = problem.operation[:2]
    windows = item_windows(taps.window, given.ragged_tables, taps.items)
    results = list(map(im2col, windows, items(given.input, channels, windows, inputs=True)))
    if problem.product:
        results = [multiply(columns, given.weight, given.bias, problem.product) for columns in results]
    output[...] = np.concatenate(results, axis=None)
