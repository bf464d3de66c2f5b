"""Computes pooling as the largest value or the mean of each channel's columns."""

import numpy as np

from numbadcn.problems import Operands, Pooling
from numbadcn.reference.grid import im2col, plain_grid


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Pooling, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    image = given.input
    window, (rows, columns) = problem.window, problem.counted
    y, x = plain_grid(window).reshape(2, window.taps, -1)
    counts = np.isin(y, rows) & np.isin(x, columns)
    for item in range(len(output)):
        taps = im2col(window, image[item]).reshape(image.shape[1], window.taps, -1)
        if problem.largest:
            values = taps.max(axis=1, where=counts, initial=-np.inf)
        else:
            values = taps.sum(axis=1) / (problem.divisor or counts.sum(axis=0))
        output[item] = values.reshape(output.shape[1:])
