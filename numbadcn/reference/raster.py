"""Strided copies, by listing every index."""

import numpy as np

from numbadcn._problem import DESTINATION, SIZE, SOURCE, Raster


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Raster, output: np.ndarray, source: np.ndarray, regions: np.ndarray) -> None:
    result = np.zeros(output.size)
    for region in regions[regions[:, SIZE].all(axis=1)]:
        counts = np.indices((1, *region[SIZE])).reshape(4, -1)
        counts[0] = 1  # of the offset
        values = source[region[SOURCE] @ counts].astype(np.float64)
        (np.add.at if problem.accumulate else np.put)(result, region[DESTINATION] @ counts, values)
    output[...] = result.reshape(output.shape)
