"""Computes DCNv3 and DCNv4 as a depthwise deformable convolution whose weights are all 1."""

import math
from typing import Any

import numpy as np
from scipy import special

from numbadcn.problems import Backward, Forward, Operands, Operation, Product
from numbadcn.reference import attention, backward, deform
from numbadcn.sampling.taps import Taps


def _kernel_places(taps: Taps) -> tuple[np.ndarray, np.ndarray]:
    """Return each tap's number in row order, and its (y, x) from the kernel's centre."""
    kernel, dilation = np.array(taps.window.kernel), taps.window.dilation
    numbers = np.arange(kernel.prod()).reshape(kernel).T.ravel()
    numbers = numbers[numbers != len(numbers) // 2] if taps.skips_centre else numbers
    return numbers, np.column_stack(np.unravel_index(numbers, tuple(kernel))) * dilation - (kernel - 1) * dilation // 2


def unpacked(taps: Taps, offset: np.ndarray, mask: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets as (N, Ho, Wo, G, P, 2), and the mask as (N, Ho, Wo, G, P) after any softmax."""
    shape = *offset.shape[:3], taps.groups, taps.total
    if mask is None:
        by_group = offset[..., : 3 * shape[3] * shape[4]].reshape(*shape[:4], 3 * taps.total)
        offset, mask = np.split(by_group, [2 * taps.total], axis=-1)
    masks = mask.astype(np.float64).reshape(shape)
    masks = special.softmax(masks, axis=-1) if taps.mask_activation and masks.size else masks
    return offset.astype(np.float64).reshape(*shape, 2), masks


def in_row_order(taps: Taps, moves: np.ndarray, masks: np.ndarray, removed: float = np.inf) -> list[np.ndarray]:
    """Return the offset and mask of a `deform_conv2d` that reads the same places. A `removed` tap moves that far."""
    (numbers, places), shape = _kernel_places(taps), (*masks.shape[:4], taps.window.taps)
    offset, mask = np.full((*shape, 2), removed, np.float64), np.zeros(shape)
    offset[..., numbers, :], mask[..., numbers] = (places + moves[..., ::-1]) * taps.scale - places, masks
    return [np.moveaxis(each.reshape(*shape[:3], math.prod(each.shape[3:])), 3, 1) for each in (offset, mask)]


def parameter_in_row_order(taps: Taps, parameter: np.ndarray) -> np.ndarray:
    """Return a parameter (N, G, P, Ho, Wo, 2) for the taps of that `deform_conv2d`. A removed tap takes another's."""
    places = np.zeros(taps.window.taps, int)
    places[_kernel_places(taps)[0]] = range(taps.total)
    return parameter[:, :, places]


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Forward | Backward, result: Any, given: Operands[np.ndarray]) -> None:
    (taps, channels), image = problem.operation[:2], given.input
    if taps.levels:
        return attention.run(problem, result, given)
    moves, masks = unpacked(taps, given.offset, given.mask)
    arrays = [np.moveaxis(image, 3, 1), *in_row_order(taps, moves, masks), np.ones((channels, 1, *taps.window.kernel))]
    by_rows = Taps(taps.rule, taps.items, taps.window, (1, 2), taps.groups)
    depthwise = problem._replace(operation=Operation(by_rows, channels, Product(channels, channels, None, None)))
    numbers, operands = _kernel_places(taps)[0], Operands(*arrays)
    if given.parameter is not None:
        operands = operands._replace(parameter=parameter_in_row_order(taps, given.parameter))
    if isinstance(depthwise, Forward):
        deform.run(depthwise, np.moveaxis(result, 3, 1), operands)
        return

    found = Operands(*(np.empty(each.shape) for each in arrays[:3]))
    found = found if result.parameter is None else found._replace(parameter=np.empty(operands.parameter.shape))
    backward.run(depthwise, found, operands._replace(grad=np.moveaxis(given.grad, 3, 1)))
    if result.parameter is not None:
        result.parameter[...] = found.parameter[:, :, numbers]
    shape = *masks.shape[:4], taps.window.taps
    grad_moves = np.moveaxis(found.offset, 1, 3).reshape(*shape, 2)[..., numbers, ::-1] * taps.scale
    grad_masks = np.moveaxis(found.mask, 1, 3).reshape(shape)[..., numbers]
    if taps.mask_activation:
        grad_masks = masks * (grad_masks - (masks * grad_masks).sum(axis=-1, keepdims=True))
    if taps.packed:
        grad_moves = np.concatenate([grad_moves.reshape(*shape[:4], 2 * taps.total), grad_masks], axis=-1)
    for output, values in zip(result, (np.moveaxis(found.input, 1, 3), grad_moves, grad_masks), strict=False):
        if output is not None:
            count = np.prod(values.shape[3:])
            output[..., :count], output[..., count:] = values.reshape(*output.shape[:3], count), 0
