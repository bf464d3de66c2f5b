"""Lets a check show the kernels a call's arrays in other shapes, without touching the arrays."""

from typing import NamedTuple

from numbadcn.core.specs import Shape, Spec
from numbadcn.problems import Operands, Solvable


class Viewed(NamedTuple):
    """A check returns this when it states its problem in other shapes than the caller's."""

    problem: Solvable
    given: Operands[Spec]  # as the kernels see them. The first two axes may be broadcast
    shape: Shape  # of the result, as the caller gets it


class NeedsCopy(Exception):
    """The strides of the operand that this names allow no view of the shape that the kernels need."""


def viewed(given: Operands[Spec], **shapes: Shape) -> Operands[Spec]:
    """Return the operands with some in other `shapes`. One that needs a copy for that gets it before the next try."""
    views = {}
    for name, shape in shapes.items():
        if spec := getattr(given, name):
            views[name] = spec.viewed(shape)
            if views[name] is None:
                raise NeedsCopy(name)
    return given._replace(**views)
