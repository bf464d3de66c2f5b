"""DCNv3 and DCNv4, as a depthwise deformable convolution whose weights are all 1."""

import math
from typing import Any

import numpy as np
from scipy import special

from numbadcn._problem import Backward, Deformation, Operands, Product
from numbadcn.reference import backward, deform


def _kernel_places(problem: Backward) -> tuple[np.ndarray, np.ndarray]:
    """Each tap's number in row order, and its (y, x) from the kernel's centre."""
    kernel, dilation = problem.window.kernel[1:], problem.window.dilation[1:]
    taps = np.arange(problem.window.taps).reshape(kernel).T.ravel()
    taps = taps[taps != len(taps) // 2] if problem.taps < len(taps) else taps
    return taps, np.column_stack(np.unravel_index(taps, kernel)) * dilation - problem.centre[1:]


def unpacked(problem: Backward, offset: np.ndarray, mask: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """(N, Ho, Wo, G, P, 2) and (N, Ho, Wo, G, P)."""
    shape = *offset.shape[:3], problem.offset_groups, problem.taps
    if mask is None:
        by_group = offset[..., : 3 * shape[3] * shape[4]].reshape(*shape[:4], 3 * problem.taps)
        offset, mask = np.split(by_group, [2 * problem.taps], axis=-1)
    return offset.astype(np.float64).reshape(*shape, 2), mask.astype(np.float64).reshape(shape)


def in_row_order(problem: Backward, moves: np.ndarray, masks: np.ndarray, removed: float = np.inf) -> list[np.ndarray]:
    """The offset and mask of `deform_conv2d` that read the same places. A `removed` tap is moved that far."""
    assert problem.spread
    (taps, places), shape = _kernel_places(problem), (*masks.shape[:4], problem.window.taps)
    offset, mask = np.full((*shape, 2), removed, np.float64), np.zeros(shape)
    offset[..., taps, :], mask[..., taps] = (places + moves[..., ::-1]) * problem.spread.scale - places, masks
    return [np.moveaxis(each.reshape(*shape[:3], math.prod(each.shape[3:])), 3, 1) for each in (offset, mask)]


@np.errstate(invalid="ignore", over="ignore")
def run(
    problem: Deformation | Backward,
    result: Any,
    image: np.ndarray,
    offset: np.ndarray,
    *rest: np.ndarray,
) -> None:
    """`rest` is any mask and, for gradients, the other operands of a `Backward`."""
    spread, sampled = problem.spread, problem if isinstance(problem, Backward) else problem.backward(Operands())
    assert spread
    moves, masks = unpacked(sampled, offset, rest[0] if rest else None)
    masks = special.softmax(masks, axis=-1) if spread.softmax and masks.size else masks
    arrays = [
        np.moveaxis(image, 3, 1),
        *in_row_order(sampled, moves, masks),
        np.ones((problem.channels, 1, *sampled.window.kernel)),
    ]
    depthwise = problem._replace(product=Product(problem.channels, problem.channels, None, None), spread=None)
    if isinstance(depthwise, Deformation):
        deform.run(depthwise, np.moveaxis(result, 3, 1), *arrays, None)
        return

    found = Operands(*(np.empty(each.shape) for each in arrays[:3]))
    backward.run(depthwise, found, *arrays, None, np.moveaxis(rest[3], 3, 1))
    taps, shape = _kernel_places(sampled)[0], (*masks.shape[:4], problem.window.taps)
    grad_moves = np.moveaxis(found.offset, 1, 3).reshape(*shape, 2)[..., taps, ::-1] * spread.scale
    grad_masks = np.moveaxis(found.mask, 1, 3).reshape(shape)[..., taps]
    if spread.softmax:
        grad_masks = masks * (grad_masks - (masks * grad_masks).sum(axis=-1, keepdims=True))
    if spread.packed:
        grad_moves = np.concatenate([grad_moves.reshape(*shape[:4], 2 * len(taps)), grad_masks], axis=-1)
    for output, values in zip(result, (np.moveaxis(found.input, 1, 3), grad_moves, grad_masks), strict=False):
        if output is not None:
            count = np.prod(values.shape[3:])
            output[..., :count], output[..., count:] = values.reshape(*output.shape[:3], count), 0
