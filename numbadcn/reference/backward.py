"""Computes gradients. Columns are a sparse matrix times the image, so the image's gradient takes its transpose."""

import math

import numpy as np

from numbadcn.core.geometry import Window
from numbadcn.problems import Backward, Operands, Operation
from numbadcn.reference import deform, ragged


def item_gradients(operation: Operation, window: Window, given: Operands, grad: np.ndarray) -> Operands:
    """Return the gradients of one item's operands, from float64 arrays."""
    (image, offset, mask, weight), pixels = given[:4], math.prod(window.out_size)
    taps, groups, samples = operation.taps, operation.taps.groups, window.taps * pixels
    grad = grad_columns = grad.reshape(operation.filters, pixels)
    if operation.product:
        split = operation.product.groups, operation.filters // operation.product.groups
        grad_columns = weight.reshape(*split, -1).swapaxes(1, 2) @ grad.reshape(*split, pixels)
    elif operation.sums_taps:
        grad_columns = np.repeat(grad, window.taps, axis=0)
    planes = image.reshape(groups, operation.channels // groups, math.prod(window.size))
    grad_columns = grad_columns.reshape(*planes.shape[:2], samples)
    scales = np.ones((groups, samples)) if mask is None else mask.reshape(groups, samples)

    axes = len(taps.moved)
    moves = deform.group_moves(taps, window, np.empty(0) if offset is None else offset, given.parameter)
    columns, grad_image, by_sample = [], [], []
    for group, (own, grad_own, scale) in enumerate(zip(planes, grad_columns, scales, strict=True)):
        matrix, undefined = deform.sampling_matrix(taps, window, moves[group])
        matrices = [
            matrix,
            *(deform.sampling_matrix(taps, window, moves[group], by)[0] for by in range(moves.shape[1])),
        ]
        values = np.where(undefined, np.nan, [own @ matrix.T for matrix in matrices])
        columns.append(values[0] * scale)
        grad_image.append(grad_own * scale @ matrices[0])
        sums = (values * grad_own).sum(axis=1)
        sums[1:] *= scale
        by_sample.append(np.where(undefined | np.any([np.diff(each.indptr) for each in matrices], axis=0), sums, 0))
    by_tap = np.reshape(by_sample, (groups, len(by_sample[0]), window.taps, pixels)).swapaxes(1, 2)

    by_move, by_parameter = by_tap[:, :, 1 : 1 + axes], np.moveaxis(by_tap[:, :, 1 + axes :], 2, -1)
    by_move = np.moveaxis(by_move, 2, -1) if taps.points else by_move
    found = Operands(np.array(grad_image), by_move, by_tap[:, :, 0], None, grad.sum(axis=1), parameter=by_parameter)
    if operation.product:
        by_group = np.reshape(columns, (split[0], weight[0].size, pixels))
        found = found._replace(weight=grad.reshape(*split, pixels) @ by_group.swapaxes(1, 2))
    return found


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Backward, outputs: Operands, arrays: Operands[np.ndarray]) -> None:
    operation, taps = problem.operation, problem.operation.taps
    image, offset, mask, weight, grad = (
        None if each is None else each.astype("f8") for each in (*arrays[:4], arrays.grad)
    )
    if problem.is_adjoint:
        image = np.zeros(outputs.input.shape)
    windows, samples = ragged.item_windows(taps.window, arrays.ragged_tables, taps.items), taps.groups * taps.total
    operands = (
        ragged.items(image, operation.channels, windows, inputs=True),
        ragged.items(offset, 2 * samples, windows),
        ragged.items(mask, samples, windows),
    )
    grads = ragged.items(grad, operation.filters, windows)
    parameters = deform.item_parameters(taps, arrays.parameter, windows)

    found = []
    if operation.filters:
        for item, window in enumerate(windows):
            given = Operands(*(each[item] for each in operands))._replace(weight=weight, parameter=parameters[item])
            if all(output is None for output in (*outputs.before_columns, outputs.weight)):
                found.append(Operands(bias=grads[item].reshape(operation.filters, -1).sum(axis=1)))
            else:
                found.append(item_gradients(operation, window, given, grads[item]))
    for number, (name, output) in enumerate(zip(Operands._fields, outputs, strict=True)):
        if output is not None:
            parts = [each[number].ravel() for each in found]
            if name == "parameter" and taps.ragged and found:
                parts = [np.concatenate([each.parameter for each in found], axis=2)]
            whole = sum(parts) if name in ("weight", "bias") or not parts else np.concatenate(parts)
            output[...] = np.reshape(whole, output.shape) if parts else 0
