"""Strided copies, by listing every index."""

import math

import numpy as np

from numbadcn._problem import DESTINATION, SIZE, SOURCE, Raster


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Raster, source: np.ndarray, regions: np.ndarray) -> np.ndarray:
    result = np.zeros(math.prod(problem.output.shape))
    for region in regions[regions[:, SIZE].all(axis=1)]:
        counts = np.indices((1, *region[SIZE])).reshape(4, -1)
        counts[0] = 1  # of the offset
        values = source[region[SOURCE] @ counts].astype(np.float64)
        (np.add.at if problem.accumulate else np.put)(result, region[DESTINATION] @ counts, values)
    return result.astype(problem.output.dtype).reshape(problem.output.shape)
