"""Runs DCNv3, DCNv4 and attention as the sum over a deformable layer's taps, in their layout and with any softmax."""

from typing import Any

import numpy as np
from scipy import special

from numbadcn.core.specs import sum_type
from numbadcn.cpu import backward, deform
from numbadcn.problems import Backward, Forward, Operands
from numbadcn.sampling.taps import Taps

_SLICE_BYTES = 16 * 2**20  # of the copies of a slice's mask and gradients


def _channels_first(
    taps: Taps, image: np.ndarray | None, offset: Any, mask: Any, parameter: np.ndarray | None
) -> Operands:
    """Return channels-first views of the operands. A packed mask starts after the first group's offsets."""
    if offset is not None and taps.packed:
        mask = offset[..., 2 * taps.total :]
    views = [None if array is None else np.moveaxis(array, 3, 1) for array in (image, offset, mask)]
    if parameter is not None and taps.levels:  # attention's is (x, y), as its locations are
        parameter = parameter[..., ::-1]
    return Operands(*views)._replace(parameter=parameter)


def _masks(taps: Taps, offset: Any, mask: Any) -> Any:
    """Return the mask as a view (N, Ho, Wo, groups, taps), or `None` if there is none."""
    holder, step = offset if taps.packed else mask, taps.group_steps[1]
    if holder is None:
        return None
    return holder[..., : taps.groups * step].reshape(*holder.shape[:3], taps.groups, step)[..., -taps.total :]


def _normalised(taps: Taps, image: np.ndarray, *moves: Any) -> list[Any]:
    """Return the operands, with a copy of the mask after any softmax."""
    given, at = [image, *moves], 1 if taps.packed else 2
    if taps.mask_activation and given[at].size:
        given[at] = given[at].astype(np.result_type(*(sum_type(each.dtype.name) for each in (image, given[at]))))
        masks = _masks(taps, *given[1:])
        masks[...] = special.softmax(masks, axis=-1)
    return given


def _forward(problem: Forward, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    taps = problem.operation.taps
    image, offset, mask = _normalised(taps, *given[:3])
    deform.run(problem, np.moveaxis(output, 3, 1), _channels_first(taps, image, offset, mask, given.parameter))


def _backward(problem: Backward, outputs: Operands, given: Operands[np.ndarray]) -> None:
    """Run one slice backward. Gradients that are packed or pass a softmax stay in the sums' type until the end."""
    taps = problem.operation.taps._replace(items=len(grad := given.grad))
    image, offset, mask = _normalised(taps, *given[:3])
    problem = problem._replace(operation=problem.operation._replace(taps=taps))
    copies, kind = taps.packed or taps.mask_activation, sum_type(grad.dtype.name)
    slopes = [np.zeros(each.shape, kind) if copies and each is not None else each for each in outputs[1:3]]
    found = _channels_first(taps, outputs.input, slopes[0], slopes[1], outputs.parameter)
    operands = _channels_first(taps, image, offset, mask, given.parameter)
    backward.run(problem, found, operands._replace(grad=np.moveaxis(grad, 3, 1)))
    if taps.mask_activation and (grad_masks := _masks(taps, *slopes)) is not None:
        masks = _masks(taps, offset, mask)
        grad_masks[...] = masks * (grad_masks - (masks * grad_masks).sum(axis=-1, keepdims=True))
    for output, values in zip(outputs[1:3], slopes, strict=True):
        if output is not values:
            output[...] = values


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Forward | Backward, result: Any, given: Operands[np.ndarray]) -> None:
    def cut(arrays: Operands[np.ndarray], items: slice) -> Operands[np.ndarray]:
        return Operands._make(None if each is None else each[items] for each in arrays)

    step = max(_SLICE_BYTES // max(4 * given.offset[:1].size, 1), 1)
    for first in range(0, len(given.input), step):
        own = cut(given, items := slice(first, first + step))
        if isinstance(problem, Backward):
            _backward(problem, cut(result, items), own)
        else:
            _forward(problem, result[items], own)
