"""Defines what the plans and the kernels of a `Warp` share: configuration, and then run-time arguments."""

import math
from typing import NamedTuple

from numbadcn.cuda.records.indexing import Divisor, Pixels, Triple
from numbadcn.cuda.runtime.program import Address, Int32, View
from numbadcn.sampling.corners import Cells
from numbadcn.sampling.frames import Frame
from numbadcn.sampling.rules import Rule

QUERIES = 16  # that a warp multiplies together on the tensor cores
MOST_CORNERS = 16  # that a thread has in hand


class Access(NamedTuple):
    """An access says how a thread moves a few values of an array: its channels, or a point's coordinates."""

    dtype: str
    adjacent: bool = False  # one instruction moves them all


class Sampling(NamedTuple):
    """A sampling says how a kernel places its samples, and how it takes each array. An absent array has `None`."""

    rule: Rule
    frame: Frame | None
    axes: int
    real: str  # the type of the sums
    displaces: bool
    has_depth: bool  # the outputs have more than one plane
    width: int  # the channels that a thread takes at once
    lane_bits: int  # a team of 2**lane_bits lanes shares an output
    run: int  # the outputs that a team takes in turn, one below another
    points: Access
    mask: Access | None
    image: Access | None
    query: Access | None  # or its derivative
    dots: Access | None = None  # the derivative by the mask
    slopes: Access | None = None  # the derivative by the points
    parameter_slopes: Access | None = None  # the derivative by the rule's parameter

    @property
    def has_slopes(self) -> bool:
        return bool(self.slopes or self.parameter_slopes)

    @property
    def moved(self) -> tuple[int, ...]:
        return tuple(range(3 - self.axes, 3))

    @property
    def cells(self) -> Cells:
        return Cells.of_at_most(MOST_CORNERS, self.rule, self.moved)


class Patching(NamedTuple):
    """A patching has the shape of the pixels that all of a point's samples read, and says how a block takes them."""

    height: int
    width: int
    slab: int  # the channels that a warp has in hand
    warps: int

    @property
    def pitch(self) -> int:
        """Return the floats of a query's row in shared memory: its patch, and one more. It is odd, to spread banks."""
        return self.height * self.width + 1 | 1

    @property
    def shared_bytes(self) -> int:
        return math.prod((self.warps, QUERIES, self.pitch + 3, 4))


class Operand(NamedTuple):
    """An operand is an array (N, G, rows, *out), where a row is a channel or a tap. Its strides are in bytes."""

    start: Address = 0
    item: int = 0
    group: int = 0
    row: int = 0
    z: int = 0
    y: int = 0
    x: int = 0
    axis: int = 0  # of points: to the next coordinate

    @classmethod
    def of(cls, view: View | None) -> "Operand":
        return cls(view.start, *view.byte_strides) if view else cls()


class Image(NamedTuple):
    """An image is the input, with its pixels evenly spaced. Its strides are in bytes."""

    start: Address = 0
    item: int = 0
    channel: int = 0
    pixel: Int32 = 0


class Walk(NamedTuple):
    """A walk says which outputs each team takes: a run of them, one below another, in a tile that is its block's."""

    runs: Pixels
    height: Int32  # of the output
    columns: Divisor  # consecutive blocks take a tile from each of so many columns of tiles
    column_tiles: Int32


class Work(NamedTuple):
    """`Work` has the sizes of a slice of the batch, and its arrays."""

    walk: Walk
    groups: Divisor
    channels: Int32  # of a group
    taps: Int32
    displacements: Int32
    across: Divisor  # the displacements along x
    down: Divisor
    radius: Triple
    dilation: Triple
    size: Triple  # of the input
    steps: Triple  # from a pixel's place to the next one's, along each axis
    image: Image
    points: Operand
    mask: Operand
    query: Operand
    dots: Operand
    slopes: Operand
    parameter: tuple[Operand, ...]  # the rule's, and the derivative by it; or nothing, if it has none
