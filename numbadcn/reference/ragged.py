"""Variable-size convolution: the plain one, item by item."""

import numpy as np

from numbadcn._problem import RaggedGrid
from numbadcn.reference.grid import im2col
from numbadcn.reference.product import multiply


@np.errstate(invalid="ignore", over="ignore")
def run(problem: RaggedGrid, output: np.ndarray, data: np.ndarray, *rest: np.ndarray) -> None:
    """`rest` is any weight and bias, then the two tables."""
    *filters, table, _ = rest
    results = []
    for _, *size in table[: 3 * problem.items].reshape(-1, 3).tolist():
        image, data = np.split(data, [problem.channels * size[0] * size[1]])
        out_size = tuple(len(range(0, side, step)) for side, step in zip(size, problem.window.stride, strict=True))
        window = problem.window._replace(size=tuple(size), out_size=out_size)
        values = im2col(window, image.reshape(problem.channels, *size))
        results.append(
            (multiply(values, filters[0], filters[1], problem.product) if problem.product else values).ravel()
        )
    output[...] = np.concatenate(results)
