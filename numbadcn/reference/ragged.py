"""Variable-size convolution: the plain one, item by item."""

import math

import numpy as np

from numbadcn._geometry import Window
from numbadcn._problem import RaggedGrid
from numbadcn.reference.grid import im2col
from numbadcn.reference.product import multiply


def item_windows(window: Window, table: np.ndarray, items: int) -> list[Window]:
    """The window over each item, in 3D."""
    window, sizes = window.in_3d(), [(1, *row[1:]) for row in table[: 3 * items].reshape(-1, 3).tolist()]
    return [
        window._replace(size=size, out_size=tuple(map(len, map(range, (0, 0, 0), size, window.stride))))
        for size in sizes
    ]


def split(data: np.ndarray, channels: int, sizes: list[tuple[int, ...]]) -> list[np.ndarray]:
    ends = np.cumsum([channels * math.prod(size) for size in sizes], dtype=int)
    return [item.reshape(channels, *size) for item, size in zip(np.split(data, ends), sizes, strict=False)]


@np.errstate(invalid="ignore", over="ignore")
def run(problem: RaggedGrid, output: np.ndarray, data: np.ndarray, *rest: np.ndarray) -> None:
    """`rest` is any weight and bias, then the two tables."""
    *filters, table, _ = rest
    windows = item_windows(problem.window, table, problem.items)
    results = map(im2col, windows, split(data, problem.channels, [window.size for window in windows]))
    output[...] = np.concatenate(
        [
            (multiply(each, filters[0], filters[1], problem.product) if problem.product else each).ravel()
            for each in results
        ]
    )
