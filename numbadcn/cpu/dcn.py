"""DCNv3 and DCNv4: forward, a depthwise deformable convolution whose weights are all 1; backward, with no weights."""

from typing import Any

import numpy as np
from scipy import special

from numbadcn._problem import Backward, Deformation, Product, Wanted, sum_type
from numbadcn.cpu import backward, deform

_SOFTMAX_BYTES = 16 * 2**20  # of a slice of the batch's masks


def _by_tap(problem: Backward, array: np.ndarray, first: int, count: int) -> np.ndarray:
    """A view (N, Ho, Wo, groups, count * taps) of offsets or masks, which in a packed array come after `first` others."""
    groups, taps, packed = problem.offset_groups, problem.taps, problem.spread and problem.spread.packed
    each, first = (3 * taps, first * taps) if packed else (count * taps, 0)
    return array[..., : groups * each].reshape(*array.shape[:3], groups, each)[..., first : first + count * taps]


def _arranged(problem: Backward, arrays: Any) -> list[Any]:
    """Channels first. A packed mask starts after the first group's offsets."""
    image, offset, mask = (None if array is None else np.moveaxis(array, 3, 1) for array in arrays)
    packed = offset is not None and problem.spread and problem.spread.packed
    return [image, offset, offset[:, 2 * problem.taps :] if packed else mask]


def _run(problem: Deformation | Backward, sampled: Backward, result: Any, given: Any, grad: Any) -> None:
    if isinstance(problem, Backward):
        outputs = problem.outputs._replace(mask=problem.outputs.mask or problem.outputs.offset)
        found = Wanted(*_arranged(sampled, result[:3]))
        backward.run(
            problem._replace(outputs=outputs), found, *_arranged(sampled, given), None, None, np.moveaxis(grad, 3, 1)
        )
    else:
        product, ones = (
            Product(problem.channels, problem.channels, None, None),
            np.ones((problem.channels, 1, sampled.taps, 1)),
        )
        deform.run(problem._replace(product=product), np.moveaxis(result, 3, 1), *_arranged(sampled, given), ones)


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Deformation | Backward, result: Any, image: np.ndarray, offset: np.ndarray, *rest: Any) -> None:
    """`rest` is any mask and, for gradients, the other operands of a `Backward`."""
    spread, sampled = problem.spread, problem if isinstance(problem, Backward) else problem.backward(Wanted())
    assert spread
    mask, grad, kind = rest[0] if rest else None, rest[3] if rest[3:] else None, sum_type(image.dtype.name)
    step = max(_SOFTMAX_BYTES // max(4 * offset[:1].size, 1), 1)
    for first in range(0, len(image), step):
        items = slice(first, first + step)
        own = Wanted(*(None if each is None else each[items] for each in result)) if grad is not None else result[items]
        given, count = [image[items], offset[items], None if mask is None else mask[items]], len(image[items])
        part = problem._replace(items=count) if isinstance(problem, Backward) else problem._replace(batch=count)
        at = 1 if spread.packed else 2  # the operand that has the mask
        if spread.softmax and given[at].size:
            given[at] = given[at].astype(np.promote_types(kind, sum_type(given[at].dtype.name)))
            masks = _by_tap(sampled, given[at], 2, 1)
            masks[...] = special.softmax(masks, axis=-1)
        if grad is None:
            _run(part, sampled, own, given, None)
            continue

        # The offsets and the mask are written through two views of a packed gradient, so it has the kernels' type.
        slopes = [None if each is None else np.zeros(each.shape, kind) for each in own[1:3]]
        _run(part, sampled, (own.input, *slopes), given, grad[items])
        if spread.softmax and given[at].size and (found := slopes[at - 1]) is not None:
            grad_masks = _by_tap(sampled, found, 2, 1)
            grad_masks[...] = masks * (grad_masks - (masks * grad_masks).sum(axis=-1, keepdims=True))
        for output, values in zip(own[1:3], slopes, strict=True):
            if output is not None:
                output[...] = values
