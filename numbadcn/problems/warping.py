"""Defines the problem that sampling, splatting and correlating share. It is to differentiate one sum:

    the sum of  query[n, c, i] * mask[n, g, t * K + k, i] * sample(input[n, c], points[n, g, t, i] + displacement[k])

| Its derivative by | Is |
|---|---|
| `query` | `sample`, and `grid_sample` |
| `input` | `splat` |
| `mask` | `correlate` |
| `offset`, the points | Their slopes |
| `parameter`, the rule's | The slopes by that |

An operation's result is one derivative. In its backward pass, the result's gradient stands for that operand.
"""

import itertools
import math
from typing import NamedTuple

from numbadcn.core.specs import Spec
from numbadcn.problems import Operands, Operation
from numbadcn.sampling.frames import Frame


class Displacements(NamedTuple):
    """Displacements are the whole steps around each point, in row order. Both fields are along (z, y, x)."""

    radius: tuple[int, ...] = (0, 0, 0)
    dilation: tuple[int, ...] = (1, 1, 1)

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple(2 * each + 1 for each in self.radius)

    @property
    def total(self) -> int:
        return math.prod(self.sides)

    def steps(self, axes: int) -> list[tuple[int, ...]]:
        """Return each displacement along the last `axes`."""
        along = [range(-each * gap, each * gap + 1, gap) for each, gap in zip(*self, strict=True)]
        return list(itertools.product(*along[3 - axes :]))

    def patch(self, widths: tuple[int, ...]) -> tuple[int, ...]:
        """Return how many pixels a point's samples read along each axis, if one sample reads these `widths`."""
        return tuple(2 * each * min(gap, width) + width for each, gap, width in zip(*self, widths, strict=True))


class Warp(NamedTuple):
    """This problem writes some derivatives of the sum, each under the name of the operand that it is taken by.

    An operand may be absent if it is the only one in `outputs`, and an absent mask is all ones.
    """

    operation: Operation  # of `sample`, with no displacements
    output: Spec
    derivative: str = "query"  # that is the operation's result
    displacements: Displacements = Displacements()
    frame: Frame | None = None
    deterministic: bool = False
    outputs: Operands[Spec] = Operands()

    @property
    def family(self) -> str:
        return "warping"

    @property
    def widths(self) -> tuple[int, ...]:
        """Return how many pixels a sample reads along (z, y, x)."""
        return self.operation.taps.rule.widths(self.operation.taps.moved)

    @property
    def patch(self) -> tuple[int, ...]:
        """Return how many pixels all of a point's samples read along (z, y, x)."""
        return self.displacements.patch(self.widths)

    @property
    def multiply_adds(self) -> int:
        """Return the number of the sum's terms."""
        taps = self.operation.taps
        return taps.items * self.operation.channels * taps.item_pixels[1] * taps.total * self.displacements.total
