"""Computes deformable attention as the sum, over its levels, of samples at given points."""

from typing import Any

import numpy as np
from scipy import special

from numbadcn.core.geometry import Window
from numbadcn.problems import Backward, Forward, Operands, Operation
from numbadcn.reference import backward, deform
from numbadcn.sampling.taps import Taps


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Forward | Backward, result: Any, arrays: Operands[np.ndarray]) -> None:
    """Run either pass. Each operand is (N, 1, pixels or queries, the rest), as DCNv3's are for an image of one row."""
    (taps, channels), (value, locations, weights) = problem.operation[:2], (each.astype("f8") for each in arrays[:3])
    assert taps.levels and taps.levels.sizes
    batch, queries, heads = len(weights), weights.shape[2], taps.groups
    value = value.reshape(batch, value.shape[2], heads, channels // heads)
    locations, weights = (
        each.reshape(batch, queries, heads, taps.total, *end) for each, end in ((locations, [2]), (weights, []))
    )
    weights = special.softmax(weights, axis=-1) if taps.mask_activation and weights.size else weights
    total, grads = np.zeros((batch, queries, channels)), [np.zeros(each.shape) for each in (value, locations, weights)]
    # The parameter and its gradient are (N, heads, taps, 1, queries, 2), as (x, y).
    parameter, by_parameter = arrays.parameter, None if isinstance(problem, Forward) else result.parameter

    pixels = own = slice(0, 0)
    for size, count in zip(taps.levels.sizes, taps.levels.counts, strict=True):
        pixels, own = slice(pixels.stop, pixels.stop + size[0] * size[1]), slice(own.stop, own.stop + count)
        window = Window(size, (1, count), (0, 0), (0, 0), (0, 0), (1, queries)).in_3d()
        level = Operation(Taps(taps.rule, 1, window, (1, 2), heads, points=True), channels, sums_taps=True)
        for item in range(batch if count and queries else 0):
            image = np.moveaxis(value[item, pixels], 0, -1).reshape(channels, *size)
            points = np.moveaxis(locations[item, :, :, own, ::-1] * size - taps.levels.shift, 0, 2)
            given = image, points, np.moveaxis(weights[item, :, :, own], 0, 2)
            values = None if parameter is None else parameter[item, :, own, ..., ::-1]
            if isinstance(problem, Forward):
                columns = deform.item_columns(level, window, *given, values)
                total[item] += columns.reshape(channels, count, queries).sum(1).T
                continue
            operands = Operands(*given)._replace(parameter=values)
            found = backward.item_gradients(level, window, operands, arrays.grad[item, 0].astype("f8").T)
            grads[0][item, pixels] = np.moveaxis(found.input, 2, 0)
            grads[1][item, :, :, own] = (np.moveaxis(found.offset, 2, 0) * size)[..., ::-1]
            grads[2][item, :, :, own] = np.moveaxis(found.mask, 2, 0)
            if by_parameter is not None:
                by_parameter[item, :, own, 0] = found.parameter[..., ::-1]

    if taps.mask_activation:
        grads[2] = weights * (grads[2] - (weights * grads[2]).sum(axis=-1, keepdims=True))
    for output, values in [(result, total)] if isinstance(problem, Forward) else zip(result, grads, strict=False):
        if output is not None:
            output[...] = values.reshape(output.shape)
