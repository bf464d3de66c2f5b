"""Deformable convolution. Sampling is linear in the image, so it is a sparse matrix."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse, special

from numbadcn._geometry import Window
from numbadcn._problem import Forward, Operation
from numbadcn.reference import ragged
from numbadcn.reference.grid import plain_grid
from numbadcn.reference.product import multiply


def sampling_matrix(
    window: Window, moves: np.ndarray, by: int | None = None, moved: Sequence[int] = (-2, -1)
) -> tuple[sparse.csr_array, np.ndarray]:
    """The matrix (samples, pixels) that samples a flat image at the plain grid plus `moves` (moved axes, samples).

    A row holds the bilinear or trilinear weights of its sample's corners; corners outside the image are left out.
    With `by`, it holds their derivatives by that move, from the right, so that -1 is inside too.
    Also returns which samples are NaN: those with a NaN move and no coordinate outside the image.
    """
    grid, size, along = plain_grid(window), np.array(window.size)[:, None], list(moved)
    shifts = np.zeros(grid.shape)
    shifts[along] = moves
    before = shifts <= -1 - grid if by is None else shifts < -1 - grid
    inside = ~(before | (shifts >= size - grid)).any(axis=0)
    samples = np.flatnonzero(inside)
    # Splitting the move, not the sum, keeps the fraction's bits however large the grid's coordinate is.
    whole = np.floor(shifts[:, inside])
    fraction, first = (shifts[:, inside] - whole)[along], grid[:, inside] + whole
    entries = []
    for step in itertools.product((0, 1), repeat=len(along)):
        corner, far = first.copy(), np.array(step, int)[:, None]
        corner[along] += far
        factors = np.where(far, fraction, 1 - fraction)
        if by is not None:
            factors[by] = 1 if step[by] else -1
        exists = ((corner >= 0) & (corner < size)).all(axis=0)
        pixels = np.ravel_multi_index(tuple(corner[:, exists].astype(np.intp)), np.maximum(window.size, 1))
        entries.append((factors.prod(axis=0)[exists], samples[exists], pixels))
    weights, rows, pixels = map(np.concatenate, zip(*entries, strict=True))
    matrix = sparse.csr_array((weights, (rows, pixels)), shape=(len(inside), size.prod()))
    return matrix, inside & np.isnan(moves).any(axis=0)


def group_moves(offset: np.ndarray, groups: int, window: Window, axes: int) -> np.ndarray:
    """An item's offsets as (groups, axes, samples)."""
    pixels = math.prod(window.out_size)
    by_tap = offset.astype(np.float64).reshape(groups, window.taps, axes, pixels)
    return by_tap.swapaxes(1, 2).reshape(groups, axes, window.taps * pixels)


def item_columns(
    operation: Operation, window: Window, image: np.ndarray, offset: np.ndarray, mask: np.ndarray | None
) -> np.ndarray:
    """One item's column matrix, (C * taps, pixels)."""
    groups, moved, columns = operation.taps.groups, operation.taps.moved, []
    moves = group_moves(offset, groups, window, len(moved))
    for group, planes in enumerate(np.split(image.astype(np.float64), groups)):
        matrix, undefined = sampling_matrix(window, moves[group], moved=moved)
        samples = planes.reshape(len(planes), -1) @ matrix.T
        samples[:, undefined] = np.nan
        if mask is not None:
            samples *= np.split(mask, groups)[group].astype(np.float64).ravel()
        columns.append(samples)
    return np.concatenate(columns).reshape(operation.channels * window.taps, math.prod(window.out_size))


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Forward, output: np.ndarray, image: np.ndarray, offset: np.ndarray, mask: Any, *rest: Any) -> None:
    """`rest` is any weight and bias, then a ragged batch's tables."""
    operation, taps = problem.operation, problem.operation.taps
    if taps.mask_activation == "sigmoid" and mask is not None:
        mask = special.expit(mask.astype(np.float64))
    windows, results = ragged.item_windows(taps.window, rest[2:], taps.items), []
    images, samples = ragged.items(image, operation.channels, windows, inputs=True), taps.groups * taps.total
    offsets, masks = ragged.items(offset, 2 * samples, windows), ragged.items(mask, samples, windows)
    for item in zip(windows, images, offsets, masks, strict=True):
        values = item_columns(operation, *item)
        results.append((multiply(values, rest[0], rest[1], problem.product) if problem.product else values).ravel())
    output[...] = np.concatenate(results).reshape(output.shape)
