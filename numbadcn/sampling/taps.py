"""Records where an operation's taps lie. The forward and the backward pass of every backend read this record."""

import math
from typing import NamedTuple

from numbadcn.core.geometry import Window
from numbadcn.sampling.boxes import Boxes
from numbadcn.sampling.rules import Rule


class Steps(NamedTuple):
    """Counts the channels from one group, one tap and one axis to the next, in an array of offsets or mask values."""

    group: int
    tap: int
    axis: int


class Levels(NamedTuple):
    """Describes a pyramid, whose levels lie end to end as one row of pixels. A tap reads its own level, at

    location * size - shift
    """

    counts: tuple[int, ...]  # of each level's taps
    sizes: tuple[tuple[int, ...], ...] | None  # each (H, W); or `None` if they are on the GPU, as the last operand
    shift: float


class Taps(NamedTuple):
    """Says where an operation's taps lie. Along each axis, tap k of output i samples its item at

        i * stride - padding  +  centre  +  scale * (k * dilation - centre + offset)

    which is an origin for the output, plus a displacement that the offset moves and `scale` stretches.

    | Operation | Its taps |
    |---|---|
    | A plain convolution | No axis is `moved` |
    | A deformable one | Some are, at a `scale` of 1 |
    | DCNv3, DCNv4 | `moved` is (x, y), the `order` is by columns, and any `scale` |
    | Given `points` | A window with no stride, padding or dilation, so that the offsets are the coordinates |
    | Attention | DCNv3's layout, with that window. The offsets are locations in `levels` |
    | RoI pooling | They lie in the bins of `boxes`. The window's kernel bounds those of a bin that meet on a pixel |
    """

    rule: Rule
    items: int
    window: Window  # over a ragged batch it has no sizes: each item's come from a table
    moved: tuple[int, ...] = ()  # the axes (0 for z, 1 for y, 2 for x) that have offsets, in the offsets' order
    groups: int = 1  # of channels, each with its own offsets and mask
    ragged: tuple[int, ...] = ()  # the pixels of a ragged input, and of its output
    order: tuple[int, ...] = (0, 1, 2)  # the axes from the slowest to the fastest, as taps are numbered
    skips_centre: bool = False  # the kernel's middle tap is left out
    scale: float = 1.0
    packed: bool = False  # one operand has each group's offsets and then its mask
    mask_activation: str | None = None  # "sigmoid" in a convolution; or "softmax", over a sum's taps
    points: bool = False  # the offsets are (N, G, T, *out, axes), and the mask is (N, G, T, *out)
    levels: Levels | None = None
    boxes: Boxes | None = None
    joined: bool = False  # one operand has all the offsets and then the mask

    @property
    def in_boxes(self) -> Boxes:
        assert self.boxes
        return self.boxes

    @property
    def total(self) -> int:
        return self.window.taps - self.skips_centre

    @property
    def skipped(self) -> int:
        """Return the first tap's number that stands for the kernel's next tap, because the centre is left out."""
        return self.total // 2 if self.skips_centre else self.total

    @property
    def centre(self) -> tuple[int, ...]:
        """Return the kernel's centre as (z, y, x), counted from the window's first tap."""
        window = self.window.in_3d()
        return tuple(gap * (side - 1) // 2 for side, gap in zip(window.kernel, window.dilation, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the kernel's sides, in the taps' `order`."""
        kernel = self.window.in_3d().kernel
        return tuple(kernel[axis] for axis in self.order)

    @property
    def group_steps(self) -> tuple[int, int]:
        """Return the number of channels from one group to the next, in the offsets and in the mask."""
        offsets = len(self.moved) * self.total
        return (offsets + self.total,) * 2 if self.packed else (offsets, self.total)

    @property
    def move_steps(self) -> tuple[Steps, Steps]:
        """Return the `Steps` of the offsets and of the mask. Those of `points` follow from their strides instead."""
        offsets, masks = self.group_steps
        return Steps(offsets, len(self.moved), 1), Steps(masks, 1, 0)

    @property
    def corners(self) -> int:
        """Return the number of pixels that a sample blends."""
        return math.prod(self.rule.widths(self.moved))

    @property
    def on_images(self) -> bool:
        """Return whether the input is a dense batch with two axes."""
        return len(self.window.size) == 2

    @property
    def item_pixels(self) -> tuple[int, ...]:
        """Return the pixel counts of one input and one output item, where a whole ragged batch counts as one."""
        return self.ragged or (math.prod(self.window.size), math.prod(self.window.out_size))
