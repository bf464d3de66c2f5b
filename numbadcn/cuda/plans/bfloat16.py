"""Rewrites bfloat16 products as float32 ones, for cards before sm_80, where cuBLAS may refuse them."""

import functools
import itertools
import math
from typing import TypeGuard

from numbadcn.core.geometry import ceil_div
from numbadcn.core.specs import Spec
from numbadcn.cuda.plans import launches
from numbadcn.cuda.runtime.program import Card, Matmul, Pointer, Scratch, Step, View

_MOST_ELEMENTS = 2**20  # of the copy of each of a product's three arrays
_AXES = (0, 1, 3), (0, 3, 2), (0, 1, 2)  # of left, right and sums, among (stack, rows, columns, depth)
_copy = functools.partial(launches.copy, least_axes=3)


def _in_float32(product: Matmul, starts: list[Pointer]) -> list[Step]:
    whole = *product.sums.shape, product.left.shape[2]
    sides, steps = [max(side, 1) for side in whole], list[Step]()
    while max(math.prod(sides[axis] for axis in axes) for axes in _AXES) > _MOST_ELEMENTS:
        longest = sides.index(max(sides))
        sides[longest] = ceil_div(sides[longest], 2)
    cuts = (
        [range(at, min(at + side, size)) for at in range(0, size, side)]
        for size, side in zip(whole, sides, strict=True)
    )
    for block in itertools.product(*cuts):
        parts = [view[tuple(block[axis] for axis in axes)] for view, axes in zip(product[:3], _AXES, strict=True)]
        left, right, sums = (
            View.of(at, Spec.dense(each.shape, "float32")) for at, each in zip(starts, parts, strict=True)
        )
        first, last = block[3].start == 0, block[3].stop == whole[3]
        steps += map(_copy, parts, (left, right, sums)[: 2 + (first and product.adds)])
        steps.append(Matmul(left, right, sums, False, product.workspace, product.adds or not first))
        steps += [_copy(sums, parts[2])] * last
    return steps


def for_card(card: Card, steps: list[Step], scratch: Scratch) -> list[Step]:
    """Return the steps with any bfloat16 product that the card might refuse done in float32, a block at a time."""
    if card.capability >= 80 or not any(map(_is_refused, steps)):
        return steps
    starts = [scratch.take(4 * _MOST_ELEMENTS) for _ in _AXES]
    return [each for step in steps for each in (_in_float32(step, starts) if _is_refused(step) else [step])]


def _is_refused(step: Step) -> TypeGuard[Matmul]:
    return isinstance(step, Matmul) and step.left.dtype == "bfloat16"
