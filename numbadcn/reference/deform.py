"""Computes deformable convolution. Sampling is linear in the image, so it is a sparse matrix."""

import itertools
import math

import numpy as np
from scipy import sparse, special

from numbadcn.core.geometry import Window
from numbadcn.problems import Forward, Operands, Operation
from numbadcn.reference import ragged
from numbadcn.reference.grid import plain_grid
from numbadcn.reference.product import multiply
from numbadcn.reference.rules import pixels_along, weights_along
from numbadcn.sampling.taps import Taps
from numbadcn.sampling.traced import BY_PARAMETER, BY_POINT


def sampling_matrix(
    taps: Taps, window: Window, moves: np.ndarray, by: int | None = None
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the matrix (samples, pixels) that samples a flat image at the plain grid plus `moves` (axes, samples).

    If the rule has a parameter, `moves` has one more row of it for each moved axis, in the array's order.
    A row holds the weights of the pixels that its sample reads; those outside the image are left out.
    With `by`, it holds their derivatives by that row of `moves`, from the right, so that -1 is inside too.
    Also returns which samples are NaN: those with a NaN move and no coordinate outside the image.
    """
    grid, by_axis = plain_grid(window), []
    inside, undefined = np.ones(grid.shape[1], bool), np.isnan(moves[: len(taps.moved)]).any(axis=0)
    for axis, (position, size) in enumerate(zip(grid, window.size, strict=True)):
        move, steps, weights = np.zeros(len(position)), np.zeros((1, 1), int), np.ones((1, len(position)))
        if axis in taps.moved:
            ways = {taps.moved.index(axis): BY_POINT, len(taps.moved) + sorted(taps.moved).index(axis): BY_PARAMETER}
            move, *parameter = (moves[row] for row in ways if row < len(moves))
            near, own = np.where(abs(move) < 2**30, move, 0), None if by is None else ways.get(by)
            steps, weights = weights_along(taps.rule.interpolations[axis], near, own, *parameter)
        pixels = np.where(abs(move) < 2**30, pixels_along(taps.rule.borders[axis], position + steps, size), -1)
        counts = (pixels >= 0) & ((weights != 0) | (by is not None) | (np.arange(len(pixels)) == 0)[:, None])
        inside &= counts.any(axis=0) | np.isnan(move)
        by_axis.append(zip(pixels, weights, strict=True))
    entries = []
    for corner in itertools.product(*by_axis):
        pixels, weights = np.array([each[0] for each in corner]), np.prod([each[1] for each in corner], axis=0)
        rows = np.flatnonzero(inside & (pixels >= 0).all(axis=0))
        entries.append((weights[rows], rows, np.ravel_multi_index(tuple(pixels[:, rows]), np.maximum(window.size, 1))))
    weights, rows, pixels = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((weights, (rows, pixels)), shape=(len(inside), math.prod(window.size))), inside & undefined


def group_moves(taps: Taps, window: Window, offset: np.ndarray, parameter: np.ndarray | None = None) -> np.ndarray:
    """Return one item's offsets, and then any of its parameters (G, T, *out, A), as (groups, axes, samples)."""
    pixels, axes = math.prod(window.out_size), len(taps.moved)
    arrays = [np.moveaxis(offset, -1, 2) if taps.points else offset]
    arrays += [] if parameter is None else [np.moveaxis(parameter, -1, 2)]
    by_tap = np.concatenate([each.astype("f8").reshape(taps.groups, window.taps, axes, pixels) for each in arrays], 2)
    return by_tap.swapaxes(1, 2).reshape(taps.groups, by_tap.shape[2], window.taps * pixels)


def item_parameters(taps: Taps, parameter: np.ndarray | None, windows: list[Window]) -> list[np.ndarray | None]:
    """Return each item's part of the parameter. A ragged batch has its items end to end, in one row."""
    if parameter is None or not taps.ragged:
        return [None] * len(windows) if parameter is None else list(parameter)
    return [*np.split(parameter[0], np.cumsum([math.prod(each.out_size) for each in windows])[:-1], axis=-2)]


def item_columns(
    operation: Operation,
    window: Window,
    image: np.ndarray,
    offset: np.ndarray,
    mask: np.ndarray | None,
    parameter: np.ndarray | None = None,
) -> np.ndarray:
    """Return one item's column matrix, (C * taps, pixels)."""
    groups, moves, columns = operation.taps.groups, group_moves(operation.taps, window, offset, parameter), []
    for group, planes in enumerate(np.split(image.astype(np.float64), groups)):
        matrix, undefined = sampling_matrix(operation.taps, window, moves[group])
        samples = planes.reshape(len(planes), -1) @ matrix.T
        samples[:, undefined] = np.nan
        if mask is not None:
            samples *= np.split(mask, groups)[group].astype(np.float64).ravel()
        columns.append(samples)
    return np.concatenate(columns).reshape(operation.channels * window.taps, math.prod(window.out_size))


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Forward, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    image, offset, mask, weight, bias = given[:5]
    operation, taps = problem.operation, problem.operation.taps
    if taps.mask_activation == "sigmoid" and mask is not None:
        mask = special.expit(mask.astype(np.float64))
    windows, results = ragged.item_windows(taps.window, given.ragged_tables, taps.items), []
    images, samples = ragged.items(image, operation.channels, windows, inputs=True), taps.groups * taps.total
    offsets, masks = ragged.items(offset, 2 * samples, windows), ragged.items(mask, samples, windows)
    for item in zip(windows, images, offsets, masks, item_parameters(taps, given.parameter, windows), strict=True):
        values = item_columns(operation, *item)
        values = values.reshape(operation.channels, taps.total, -1).sum(axis=1) if operation.sums_taps else values
        results.append((multiply(values, weight, bias, problem.product) if problem.product else values).ravel())
    output[...] = np.concatenate(results).reshape(output.shape)
