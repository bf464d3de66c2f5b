"""Computes RoI pooling. A bin's mean is the image weighted by one vector for its rows and one for its columns."""

import math
from typing import Any

import numpy as np

from numbadcn.problems import Backward, Forward, Operands
from numbadcn.sampling.boxes import Boxes

Arrays = tuple[np.ndarray, ...]


def weights_along(boxes: Boxes, low: float, high: float, offset: float, index: int, bins: int, size: int) -> Arrays:
    """Return the pixels that a bin reads along one axis, their weights, and those weights' slopes by the offset."""
    if boxes.sensitive:
        low, high = (math.copysign(math.floor(abs(edge) + 0.5), edge) for edge in (low, high))
        side, centring, margin = max((high + 1 - low) * boxes.spatial_scale, 0.1), 0.0, 0.5
    else:
        side, centring, margin = (high - low) * boxes.spatial_scale, 0.5, 1
    count = boxes.samples or max(math.ceil(side / bins), 0)
    start = low * boxes.spatial_scale - 0.5 + (boxes.offset_scale * offset + index / bins) * side
    step, first, most = side / bins / max(count, 1), 0.0, max(boxes.samples, 2 * size + 16)
    if count > most:  # the others are far outside
        first = np.clip(np.floor((-2 - start) / step), 0, float(count - most))
    points = start + (first + np.arange(min(count, most)) + centring) * step
    points = np.where(abs(points * 2 - np.round(points * 2)) < 2e-9, np.round(points * 2) / 2, points)
    points = points[(points >= -margin) & (points <= size - 1 + margin) & (size > 0)]

    lows = np.floor(points)
    pixels, fractions = np.clip([lows, lows + 1], 0, max(size - 1, 0)).astype(int), points - lows
    slopes = np.outer([-1, 1], fractions > 0 if boxes.sensitive else np.ones_like(points)) * boxes.offset_scale * side
    read, places = np.unique(pixels.ravel(), return_inverse=True)
    divisor = float(max(len(points) if boxes.sensitive else count, 1))
    return read, *(np.bincount(places, np.ravel(each)) / divisor for each in ([1 - fractions, fractions], slopes))


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Forward | Backward, result: Any, given: Operands[np.ndarray]) -> None:
    taps, is_backward = problem.operation.taps, isinstance(problem, Backward)
    boxes = taps.in_boxes
    image, rois, offset = given.input, given.boxes, given.offset
    shape, classes = (len(rois), taps.groups, 2, *boxes.parts), taps.groups
    moves = np.zeros(shape) if offset is None else offset.astype("f8").reshape(shape)
    channels = image.shape[1] // classes // math.prod(boxes.maps)
    maps = image.astype("f8").reshape(len(image), classes, channels, *boxes.maps, *image.shape[2:])
    pooled = given.grad.astype("f8") if is_backward else np.zeros(result.shape)
    pooled = pooled.reshape(*shape[:2], channels, *boxes.bins)
    grad_maps, grad_moves = np.zeros_like(maps), np.zeros(shape)

    for box, own, i, j in np.ndindex(*shape[:2], *boxes.bins):
        item, x1, y1, x2, y2 = rois[box].astype("f8")
        part = box, own, slice(None), i * boxes.parts[0] // boxes.bins[0], j * boxes.parts[1] // boxes.bins[1]
        dx, dy = moves[part]
        if not (np.isfinite([x1, y1, x2, y2]).all() and 0 <= item < len(image)) or np.isnan([dx, dy]).any():
            pooled[box, own, :, i, j] = grad_moves[part] = np.nan
        else:
            rows, down, by_dy = weights_along(boxes, y1, y2, dy, i, boxes.bins[0], image.shape[2])
            columns, across, by_dx = weights_along(boxes, x1, x2, dx, j, boxes.bins[1], image.shape[3])
            chosen = int(item), own, slice(None), i * boxes.maps[0] // boxes.bins[0], j * boxes.maps[1] // boxes.bins[1]
            patch = maps[chosen][:, rows[:, None], columns]
            if is_backward:
                grad = pooled[box, own, :, i, j]
                grad_maps[chosen][:, rows[:, None], columns] += grad[:, None, None] * np.outer(down, across)
                grad_moves[part] += [down @ patch @ by_dx @ grad, by_dy @ patch @ across @ grad] if patch.size else 0
            else:
                pooled[box, own, :, i, j] = down @ patch @ across

    pairs = [(result.input, grad_maps), (result.offset, grad_moves)] if is_backward else [(result, pooled)]
    for output, values in pairs:
        if output is not None:
            output[...] = values.reshape(output.shape)
