"""DCNv3 and DCNv4: forward, a depthwise deformable convolution whose weights are all 1; backward, with no weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from numbadcn._problem import Backward, Deformation, Operands, Product, sum_type
from numbadcn.cpu import backward, deform

_SLICE_BYTES = 16 * 2**20  # of the copies of a slice's mask and gradients


def _arranged(problem: Backward, image: Any, offset: Any, mask: Any) -> list[Any]:
    """Channels first. A packed mask starts after the first group's offsets."""
    if offset is not None and problem.spread and problem.spread.packed:
        mask = offset[..., 2 * problem.taps :]
    return [None if array is None else np.moveaxis(array, 3, 1) for array in (image, offset, mask)]


def _masks(problem: Backward, offset: Any, mask: Any) -> Any:
    """A view (N, Ho, Wo, groups, taps), or `None`."""
    holder, step = offset if problem.spread and problem.spread.packed else mask, problem.group_steps[1]
    if holder is None:
        return None
    return holder[..., : problem.offset_groups * step].reshape(*holder.shape[:3], problem.offset_groups, step)[
        ..., -problem.taps :
    ]


def _normalised(problem: Backward, image: np.ndarray, *moves: Any) -> list[Any]:
    """The operands, with a copy of the mask after any softmax."""
    assert problem.spread
    given, at = [image, *moves], 1 if problem.spread.packed else 2
    if problem.spread.softmax and given[at].size:
        given[at] = given[at].astype(np.result_type(*(sum_type(each.dtype.name) for each in (image, given[at]))))
        masks = _masks(problem, *given[1:])
        masks[...] = special.softmax(masks, axis=-1)
    return given


def _forward(problem: Deformation, output: np.ndarray, given: Sequence[Any]) -> None:
    sampled, depthwise = problem.backward(Operands()), Product(problem.channels, problem.channels, None, None)
    operands = *_arranged(sampled, *_normalised(sampled, *given)), np.ones((problem.channels, 1, sampled.taps, 1))
    deform.run(problem._replace(product=depthwise, batch=len(output)), np.moveaxis(output, 3, 1), *operands)


def _backward(problem: Backward, outputs: Operands, given: Sequence[Any], grad: np.ndarray) -> None:
    """A packed gradient is written through two views, so the kernels get one of their own type."""
    given = _normalised(problem, *given)
    slopes = [None if each is None else np.zeros(each.shape, sum_type(grad.dtype.name)) for each in outputs[1:3]]
    found, operands = Operands(*_arranged(problem, outputs.input, *slopes)), _arranged(problem, *given)
    backward.run(problem._replace(items=len(grad)), found, *operands, None, None, np.moveaxis(grad, 3, 1))
    if problem.spread and problem.spread.softmax and (grad_masks := _masks(problem, *slopes)) is not None:
        masks = _masks(problem, *given[1:])
        grad_masks[...] = masks * (grad_masks - (masks * grad_masks).sum(axis=-1, keepdims=True))
    for output, values in zip(outputs[1:3], slopes, strict=True):
        if output is not None:
            output[...] = values


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Deformation | Backward, result: Any, *arrays: Any) -> None:
    """`arrays` are the input, the offset and any mask; or the operands of a `Backward`."""
    step = max(_SLICE_BYTES // max(4 * arrays[1][:1].size, 1), 1)
    for first in range(0, len(arrays[0]), step):
        given, outputs = (
            [None if each is None else each[first : first + step] for each in group]
            for group in ((*arrays, None), result if isinstance(problem, Backward) else [result])
        )
        if isinstance(problem, Backward):
            _backward(problem, Operands(*outputs), given[:3], np.asarray(given[5]))
        else:
            _forward(problem, np.asarray(outputs[0]), given[:3])
