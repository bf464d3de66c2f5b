"""Differentiates the sum of a `Warp`, as `sample` with a tap for each displacement and with its points in pixels."""

import numpy as np

from numbadcn.problems import Backward, Forward, Operands
from numbadcn.problems.warping import Warp
from numbadcn.reference import backward, deform
from numbadcn.sampling.frames import Convention


def _mirrored(points: np.ndarray, size: int, aligned: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return points reflected into the image, and the slope of that."""
    low, span = (0, size - 1) if aligned else (-0.5, size)
    within = abs(points - low) % (period := max(2 * span, 1))
    return low + np.minimum(within, period - within), np.where((within <= span) == (points >= low), 1.0, -1.0)


def _in_pixels(grid: np.ndarray, size: int, aligned: bool, convention: Convention, kind: type) -> list[np.ndarray]:
    """Return one coordinate of a grid in pixels, and the slope of that. Ties are settled as PyTorch's `kind` does."""
    scale, half = np.longdouble((size - 1) / 2 if aligned else size / 2), 0 if aligned else 0.5
    points, slopes = (grid.astype(np.longdouble) + 1) * scale - half, np.full(grid.shape, float(scale))
    rounded: np.ndarray = ((grid.astype(kind) + 1) * scale - half).astype(kind)
    points = points.astype(np.float64)
    if convention.padding == "reflection":
        (points, _), (rounded, signs) = _mirrored(points, size, aligned), _mirrored(rounded, size, aligned)
        slopes *= signs
    if convention.padding:
        ends = (0, size - 1) if convention.folds else (-2, size + 1)
        is_free, rounded = (
            (ends[0] < rounded) & (rounded < ends[1]),
            np.clip(np.nan_to_num(rounded, nan=ends[0]), *ends),
        )
        points, slopes = np.where(is_free, points, rounded), slopes * is_free
    whole = np.floor(rounded := rounded.astype(np.float64))
    points = np.rint(rounded) if convention.to_even else np.clip(points, whole, np.nextafter(whole + 1, -np.inf))
    return [np.where(np.isfinite(grid), points, grid), slopes]


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Warp, outputs: Operands[np.ndarray], given: Operands[np.ndarray]) -> None:
    taps, axes, scales = problem.operation.taps, given.offset.shape[-1], np.ones(())
    points = given.offset.astype(np.float64)
    if frame := problem.frame:
        kind = np.float64 if 8 in (given.offset.itemsize, np.dtype(problem.output.dtype).itemsize) else np.float32
        along = zip(np.moveaxis(points, -1, 0)[::-1], taps.window.size[-axes:], frame.conventions[-axes:], strict=True)
        found = [_in_pixels(grid, size, frame.aligned, convention, kind) for grid, size, convention in along]
        points, scales = (np.stack(each, axis=-1) for each in zip(*found, strict=True))

    steps = np.reshape(problem.displacements.steps(axes), (-1, *[1] * len(taps.window.out_size), axes))
    displaced, count = points[:, :, :, None] + steps, taps.total * len(steps)
    window = taps.window._replace(kernel=(*taps.window.kernel[:-1], count))
    operation = problem.operation._replace(taps=taps._replace(window=window))
    arrays = Operands(given.input, displaced.reshape(*points.shape[:2], count, *points.shape[3:]), given.mask)
    order = slice(None, None, -1 if frame else 1)  # of a point's coordinates
    if given.parameter is not None:
        arrays = arrays._replace(parameter=given.parameter[..., order].repeat(len(steps), axis=2))
    if outputs.query is not None and outputs.query.size:
        deform.run(Forward(operation, problem.output), outputs.query, arrays)
    by_tap, by_parameter = (
        None if each is None else np.empty(arrays.offset.shape) for each in (outputs.offset, outputs.parameter)
    )
    if any(wanted := problem.outputs._replace(query=None)):  # type: ignore[arg-type]
        written = Operands(outputs.input, by_tap, outputs.mask, parameter=by_parameter)
        backward.run(Backward(operation, wanted, True), written, arrays._replace(grad=given.query))
    for output, slopes, scale in ((outputs.offset, by_tap, scales), (outputs.parameter, by_parameter, 1)):
        if slopes is not None:
            output[...] = (slopes.reshape(displaced.shape).sum(axis=3) * scale)[..., order]
