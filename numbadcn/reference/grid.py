"""Computes plain and transposed convolution. im2col is a sparse matrix of ones, and col2im is its transpose."""

import math

import numpy as np
from scipy import sparse

from numbadcn.core.geometry import Window
from numbadcn.problems import Grid, Operands
from numbadcn.reference.product import finish, multiply


def plain_grid(window: Window) -> np.ndarray:
    """Return the coordinates that each tap of each output pixel reads, as (axes, taps * pixels)."""
    axes, samples = len(window.kernel), window.taps * math.prod(window.out_size)
    places = np.indices(window.kernel + window.out_size).reshape(2, axes, samples)
    stride, padding, dilation = np.array([window.stride, window.padding, window.dilation])[..., None]
    return places[1] * stride - padding + places[0] * dilation


def sampling_matrix(window: Window) -> sparse.csr_array:
    """Return the matrix (taps * output pixels, input pixels) of im2col. A tap that reads padding has an empty row."""
    grid = plain_grid(window)
    rows = np.flatnonzero(((grid >= 0) & (grid < np.array(window.size)[:, None])).all(axis=0))
    pixels = np.ravel_multi_index(tuple(grid[:, rows]), np.maximum(window.size, 1))
    return sparse.csr_array((np.ones(len(rows)), (rows, pixels)), shape=(grid.shape[1], math.prod(window.size)))


def im2col(window: Window, image: np.ndarray) -> np.ndarray:
    """Return one item's column matrix, (C * taps, output pixels)."""
    planes = image.astype(np.float64).reshape(len(image), math.prod(window.size))
    return (planes @ sampling_matrix(window).T).reshape(len(image) * window.taps, math.prod(window.out_size))


def col2im(window: Window, columns: np.ndarray) -> np.ndarray:
    """Sum one item's columns into an image (C, input pixels)."""
    rows = columns.astype(np.float64).reshape(len(columns) // window.taps, window.taps * columns.shape[1])
    return rows @ sampling_matrix(window)


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Grid, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    image, weight, bias = given.input, given.weight, given.bias
    window, product = problem.window, problem.product
    for item in range(len(output)):
        if not product or weight is None:
            values = (col2im if problem.transposed else im2col)(window, image[item])
        elif problem.transposed:
            split = product.groups, len(weight) // product.groups
            filters = weight.astype(np.float64).reshape(*split, weight[0].size)
            pixels = image[item].astype(np.float64).reshape(*split, image[item, 0].size)
            values = finish(col2im(window, np.concatenate(filters.swapaxes(1, 2) @ pixels)), bias, product)
        else:
            values = multiply(im2col(window, image[item]), weight, bias, product)
        output[item] = values.reshape(output.shape[1:])
