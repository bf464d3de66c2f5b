"""Makes strided copies by listing every index."""

import numpy as np

from numbadcn.core.tables import DESTINATION, SIZE, SOURCE
from numbadcn.problems import Operands, Raster


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Raster, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    source, regions = given.input, given.table
    result = np.zeros(output.size)
    for region in regions[regions[:, SIZE].all(axis=1)]:
        counts = np.indices((1, *region[SIZE])).reshape(4, -1)
        counts[0] = 1  # of the offset
        values = source[region[SOURCE] @ counts].astype(np.float64)
        (np.add.at if problem.accumulate else np.put)(result, region[DESTINATION] @ counts, values)
    output[...] = result.reshape(output.shape)
