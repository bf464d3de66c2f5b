"""Deformable convolution. Bilinear sampling is linear in the image, so it is a sparse matrix."""

import itertools

import numpy as np
from scipy import sparse, special

from numbadcn._geometry import Window
from numbadcn._problem import Deformation
from numbadcn.reference.grid import plain_grid
from numbadcn.reference.product import multiply


def sampling_matrix(window: Window, moves: np.ndarray, by: int | None = None) -> tuple[sparse.csr_array, np.ndarray]:
    """The matrix (samples, H * W) that samples a flat image at the plain grid plus `moves` (2, samples).

    A row holds the bilinear weights of its sample's corners; corners outside the image are left out.
    With `by`, it holds their derivatives along that axis, from the right, so that -1 is inside too.
    Also returns which samples are NaN: those with a NaN move and no coordinate outside the image.
    """
    grid, size = plain_grid(window), np.array(window.size)[:, None]
    before = moves <= -1 - grid if by is None else moves < -1 - grid
    inside = ~(before | (moves >= size - grid)).any(axis=0)
    samples = np.flatnonzero(inside)
    # Splitting the move, not the sum, keeps the fraction's bits however large the grid's coordinate is.
    whole = np.floor(moves[:, inside])
    fraction, top_left = moves[:, inside] - whole, grid[:, inside] + whole
    entries = []
    for step in itertools.product((0, 1), repeat=2):
        far = np.array(step)[:, None]
        corner = top_left + far
        factors = np.where(far, fraction, 1 - fraction)
        if by is not None:
            factors[by] = 1 if step[by] else -1
        weight = factors.prod(axis=0)
        exists = ((corner >= 0) & (corner < size)).all(axis=0)
        entries.append((weight[exists], samples[exists], corner[0, exists] * size[1] + corner[1, exists]))
    weights, rows, pixels = map(np.concatenate, zip(*entries, strict=True))
    matrix = sparse.csr_array((weights, (rows, pixels.astype(np.intp))), shape=(len(inside), size.prod()))
    return matrix, inside & np.isnan(moves).any(axis=0)


def item_columns(problem: Deformation, image: np.ndarray, offset: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """One item's column matrix, (C * taps, pixels)."""
    window, groups = problem.window, problem.offset_groups
    pixels = int(np.prod(window.out_size))
    moves = offset.astype(np.float64).reshape(groups, window.taps, 2, pixels)
    columns = []
    for group, planes in enumerate(np.split(image.astype(np.float64), groups)):
        matrix, undefined = sampling_matrix(window, moves[group].swapaxes(0, 1).reshape(2, -1))
        samples = planes.reshape(len(planes), -1) @ matrix.T
        samples[:, undefined] = np.nan
        if mask is not None:
            samples *= np.split(mask, groups)[group].astype(np.float64).ravel()
        columns.append(samples)
    return np.concatenate(columns).reshape(problem.channels * window.taps, pixels)


@np.errstate(invalid="ignore", over="ignore")
def run(
    problem: Deformation,
    output: np.ndarray,
    image: np.ndarray,
    offset: np.ndarray,
    mask: np.ndarray | None,
    weight: np.ndarray | None = None,
    bias: np.ndarray | None = None,
) -> None:
    if problem.logits and mask is not None:
        mask = special.expit(mask.astype(np.float64))
    for item in range(problem.batch):
        values = item_columns(problem, image[item], offset[item], None if mask is None else mask[item])
        if problem.product and weight is not None:
            values = multiply(values, weight, bias, problem.product)
        output[item] = values.reshape(output.shape[1:])
