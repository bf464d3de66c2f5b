"""The sampling rule: an interpolation and a border, each along one axis.

Every kernel, gradient and view is derived from what is written here. Only the reference backend, which checks them,
and the readable `deform_im2col` kernel have their own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbadcn.sampling.graph import INT32, REAL, Graph
from numbadcn.sampling.tracing import trace


def interpolation(weight: Callable[[Any], Any]) -> Graph:
    """Decorates `weight(t)`, where t is the sample's coordinate minus the index of one of the two pixels around it."""
    return trace(weight.__name__, weight, REAL)


def border(read: Callable[[Any, Any], Any]) -> Graph:
    """Decorates `read(index, size)`, the pixel that stands for `index`. One outside [0, size) reads zero."""
    return trace(read.__name__, read, INT32, INT32)


class Rule(NamedTuple):
    interpolation: Graph
    border: Graph

    @property
    def remaps(self) -> bool:
        """Whether the border changes any index. If not, a sample's corners are adjacent, which kernels make use of."""
        return self.border.result != 0


@interpolation
def linear(t: Any) -> Any:
    return 1 - np.abs(t)


@border
def zeros(index: Any, size: Any) -> Any:
    return index


DEFAULT = Rule(linear, zeros)  # of every operation that has offsets
PLAIN = Rule(linear, border(lambda index, size: index))  # of the others, which pad with zeros
