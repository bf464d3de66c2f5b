"""Defines the problem that applies a traced function to each element of a few arrays."""

from collections.abc import Sequence
from typing import NamedTuple

from numbadcn.core.specs import Shape, Spec
from numbadcn.sampling.graph import REAL, Graph
from numbadcn.sampling.tracing import trace

MOST_OPERANDS = 4
IDENTITY = trace("copy", lambda value: value, REAL)


class Elementwise(NamedTuple):
    """This problem applies `function` to the first few operands, which have the result's shape and any float types."""

    function: Graph
    output: Spec

    @property
    def family(self) -> str:
        return "elementwise"


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """Return the axes of some arrays of one shape, each as its length and every array's stride. There is at least one.

    They run from the inside out in the first array's memory, and are merged where all the arrays allow.
    """
    axes: list[tuple[int, Shape]] = []
    given = [(side, steps) for side, steps in zip(shape, zip(*strides, strict=True), strict=True) if side > 1]
    for side, steps in sorted(given, key=lambda axis: abs(axis[1][0])):
        if axes and tuple(axes[-1][0] * step for step in axes[-1][1]) == steps:
            side, steps = side * axes[-1][0], axes.pop()[1]
        axes.append((side, steps))
    return axes or [(1, (0,) * len(strides))]
