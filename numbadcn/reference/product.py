"""Multiplies columns by weights and applies the bias and activation, as every convolution does."""

import numpy as np

from numbadcn.problems import CLAMPS, Product


def multiply(columns: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, product: Product) -> np.ndarray:
    """Return one item's output (O, pixels), from its columns (C * taps, pixels)."""
    depth, pixels = len(columns) // product.groups, columns.shape[1]
    filters = weight.astype(np.float64).reshape(product.groups, product.filters // product.groups, depth)
    sums = (filters @ columns.reshape(product.groups, depth, pixels)).reshape(product.filters, pixels)
    return finish(sums, bias, product)


def finish(sums: np.ndarray, bias: np.ndarray | None, product: Product) -> np.ndarray:
    if bias is not None:
        shift, scale = bias[..., None] if product.scaled else (bias[:, None], 1)
        sums = sums * scale + shift.astype(np.float64)
    return np.clip(sums, *CLAMPS[product.activation])
