"""Defines how a kernel finds its way in an array: strides, numbered pixels, and division by a constant."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from numbadcn.core.formulas import larger, recomputed, smaller
from numbadcn.cuda.runtime.program import Address, Int32, RaggedView, View
from numbadcn.sampling.taps import Steps

VECTOR_BYTES = 16  # what a thread loads at once
STRIP_WIDTH = 16  # pixels are numbered down strips this wide, so a block's pixels form a patch


class Divisor(NamedTuple):
    """Divides any number under 2**31 with a multiplication and a shift."""

    value: Int32
    multiplier: Int32
    shift: Int32

    @classmethod
    @recomputed
    @functools.lru_cache(4096)
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        return cls(value, -(-(2 ** (31 + shift)) // value) - 2**32, shift)  # the bits of a uint32


class Axis(NamedTuple):
    """Describes an axis of two arrays that are walked together."""

    side: Divisor
    source_bytes: int
    target_bytes: int


class Triple(NamedTuple):
    z: Int32
    y: Int32
    x: Int32

    @classmethod
    def of(cls, values: Sequence[int], missing: int = 0) -> "Triple":
        return tuple.__new__(cls, (missing, missing, missing, *values)[-3:])


class Strided(NamedTuple):
    """Describes an array of images or volumes by its address and the bytes from one index to the next."""

    start: Address
    item: int
    channel: int
    z: int
    y: int
    x: int

    @classmethod
    def of(cls, view: View) -> "Strided":
        steps = view.byte_strides
        return cls(view.start, *steps[:2], *(0, 0, 0, *steps[2:])[-3:])


class Matrices(NamedTuple):
    """Describes a stack of matrices by its address and its strides."""

    start: Address
    stack_bytes: int
    row_bytes: int
    column_bytes: int


class GroupRuns(NamedTuple):
    """Describes an axis of a bundle's matrix. In each `period` of its indices, every weight group has a `run`."""

    total: Int32
    period: Int32
    run: Int32


class Moves(NamedTuple):
    """Describes offsets or a mask, or a gradient of either, with its `Steps`."""

    array: Strided
    group: Int32
    tap: Int32
    axis: Int32

    @classmethod
    def of(cls, view: View | None, steps: Steps) -> "Moves":
        """Return the record for a view. An array that is absent gets the address 0."""
        return cls(Strided.of(view) if view else Strided(0, 0, 0, 0, 0, 0), *getattr(view, "steps", steps))


Parameter = Moves | tuple[()]  # the rule's, or its gradient. A rule that has none adds nothing to a kernel's arguments


class Pixels(NamedTuple):
    """Numbers the pixels of a batch plane by plane, in strips. The last strip may be narrower."""

    total: Int32
    item_planes: Divisor
    plane: Divisor
    strip: Divisor
    strip_width: Divisor
    last_width: Divisor
    whole_strips: Int32

    def in_rows(self, width: int) -> "Pixels":
        """Return the same pixels numbered row by row, as one strip of this `width`."""
        return self._replace(strip=self.plane, strip_width=Divisor.of(width), whole_strips=1)


class RaggedPixels(NamedTuple):
    """Numbers some pixels of a ragged batch item by item, in rows."""

    total: Int32
    skipped: int
    table: Address
    marks: Address  # the items of evenly spaced pixels


def number_pixels(view: View, in_strips: bool = False, widest: int = STRIP_WIDTH) -> Pixels | RaggedPixels:
    if isinstance(view, RaggedView):
        return RaggedPixels(view.pixels, view.skipped, view.table.start, view.table.start + view.table.nbytes)
    planes, height, width = (1, 1, *view.shape[2:])[-3:]
    strip_width = smaller(widest, width) if in_strips else width
    sizes = planes, height * width, height * strip_width, strip_width, larger(width % strip_width, 1)
    return Pixels(view.pixels, *map(Divisor.of, sizes), width // strip_width)  # type: ignore[call-arg, arg-type]
