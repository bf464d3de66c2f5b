"""Checked descriptions of work: what `ops` hands to a backend. They hold no data and key the caches."""

import functools
import importlib
import math
from typing import Any, NamedTuple

import numpy as np

from numbadcn._geometry import Window

ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}

# Each activation is a clamp that lets NaN through.
CLAMPS = {None: (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}

# A ragged batch's table names the item of one pixel in 2**INDEX_SHIFT, so that a search for a pixel is short.
INDEX_SHIFT = 7

# A row of a table of regions. Each end is an offset and three strides.
SIZE, SOURCE, DESTINATION, REGION_FIELDS = slice(0, 3), slice(3, 7), slice(7, 11), 11


def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # teaches NumPy the name, and can take a second
    return np.dtype(name)


def sum_type(dtype: str) -> str:
    """The type in which values of `dtype` are summed."""
    return "float64" if dtype == "float64" else "float32"


class Spec(NamedTuple):
    """An array without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    device: int | None = None  # the GPU's number; None on the host
    aligned: bool = True  # whether it starts on a 16-byte boundary

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: str, channels_last: bool = False) -> "Spec":
        """A new array with no gaps."""
        order = (0, *range(2, len(shape)), 1) if channels_last else range(len(shape))
        strides, step = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return cls(shape, tuple(strides), dtype)

    def like(self) -> "Spec":
        """A new array of the same shape, type and layout."""
        return Spec.dense(self.shape, self.dtype, len(self.shape) > 2 and self.channels_last)

    def empty(self) -> np.ndarray:
        """A host array for a `dense` spec."""
        return np.ndarray(self.shape, numpy_dtype(self.dtype), strides=self.byte_strides)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * ITEM_BYTES[self.dtype] for stride in self.strides)

    @property
    def channels_last(self) -> bool:
        """Whether a pixel's channels lie closer together in memory than its neighbours do."""
        steps = [abs(step) for size, step in zip(self.shape[2:], self.strides[2:], strict=True) if size > 1]
        return self.shape[1] > 1 and 0 < abs(self.strides[1]) < min(filter(None, steps), default=0)


class Product(NamedTuple):
    """What a convolution does with its columns."""

    filters: int
    groups: int
    activation: str | None
    precision: str | None
    scaled: bool = False  # the bias is (2, filters): what is added, then what the sum is first multiplied by
    stored: bool = False  # the weights are packed only once


class Spread(NamedTuple):
    """How DCNv3 and DCNv4 differ: shapes are channels-last, taps run down the kernel's columns, moves are (dx, dy),
    and each channel's samples are summed with no weights."""

    scale: float  # of the taps' places about the kernel's centre, and of their moves
    skips_centre: bool
    softmax: bool
    packed: bool  # one operand has each group's offsets and then its mask


class Deformation(NamedTuple):
    """A deformable convolution or, with no `product`, its columns alone or their `spread` sum.

    A backend gets the input, offset and mask, then any weight and bias, then a ragged batch's two tables.
    """

    batch: int
    channels: int
    offset_groups: int
    window: Window  # over a ragged batch it has no sizes
    product: Product | None
    output: Spec
    logits: bool = False  # the mask still needs its sigmoid, and may be overwritten
    moved: tuple[int, ...] = (1, 2)  # the axes, of z, y and x, that have offsets
    ragged: tuple[int, ...] = ()  # the pixels of a ragged input and of its output
    spread: Spread | None = None

    @property
    def on_images(self) -> bool:
        return len(self.window.size) == 2

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (a record is a value)
    def backward(self, outputs: "Operands", deterministic: bool = False) -> "Backward":
        """With no `outputs`, it still says where the samples lie."""
        moves = self.moved, self.offset_groups, self.ragged, self.spread
        return Backward(self.batch, self.channels, self.window.in_3d(), self.product, outputs, deterministic, *moves)


class Operands(NamedTuple):
    """A convolution's gradients, in the order of its operands. Those not asked for are `None`."""

    input: Any = None
    offset: Any = None
    mask: Any = None
    weight: Any = None
    bias: Any = None


class Backward(NamedTuple):
    """The gradients of any convolution or `spread` sum; or, with neither, the adjoint of taking the columns.

    A backend gets the operands in the order of `Operands`, the output's gradient, and a ragged batch's two tables.
    """

    items: int
    channels: int
    window: Window  # in 3D; over a ragged batch it has no sizes
    product: Product | None
    outputs: Operands  # of specs
    deterministic: bool
    moved: tuple[int, ...] = ()  # this and the rest are as in `Deformation`
    offset_groups: int = 1
    ragged: tuple[int, ...] = ()
    spread: Spread | None = None

    @property
    def filters(self) -> int:
        return self.product.filters if self.product else self.channels * (1 if self.spread else self.window.taps)

    @property
    def taps(self) -> int:
        return self.window.taps - bool(self.spread and self.spread.skips_centre)

    @property
    def skipped_tap(self) -> int:
        """From this number on, a tap is the kernel's next."""
        return self.taps // 2 if self.taps < self.window.taps else self.taps

    @property
    def centre(self) -> tuple[int, ...]:
        """From a window's first tap."""
        return tuple(gap * (side - 1) // 2 for side, gap in zip(self.window.kernel, self.window.dilation, strict=True))

    @property
    def group_steps(self) -> tuple[int, int]:
        """The channels from one offset group to the next, in the offsets and in the mask."""
        packed = self.spread and self.spread.packed
        return (3 * self.taps,) * 2 if packed else (len(self.moved) * self.taps, self.taps)

    def bundles(self, most_channels: int) -> int:
        """How many products make the columns' gradient, each with its own run of a column.

        Small weight groups are bundled into one with zeros between them. Bare columns have a run for each channel.
        """
        if not self.product:
            return 1 if self.spread else self.channels
        groups = self.product.groups
        most = min(most_channels * groups // self.channels, 4 * most_channels * groups // max(self.filters, 1))
        return groups // max(count for count in range(1, max(most, 1) + 1) if groups % count == 0)


class Pooling(NamedTuple):
    """The largest value of each window, or else their sum over a count."""

    window: Window
    largest: bool
    counted: tuple[range, ...]  # the rows and columns that count, which may include padding
    divisor: int  # takes the count's place, unless it is 0
    output: Spec


class Grid(NamedTuple):
    """A plain convolution or, with no `product`, its columns alone. If `transposed`, the adjoint of either."""

    window: Window  # over the output, if transposed
    transposed: bool
    product: Product | None
    output: Spec


class RaggedGrid(NamedTuple):
    """A variable-size convolution or its columns. The items' sizes come in two tables, the input's and the output's."""

    items: int
    channels: int
    pixels: int
    out_pixels: int
    window: Window  # with no sizes
    product: Product | None
    output: Spec


class Raster(NamedTuple):
    """Strided copies, which come in a table."""

    regions: int
    largest: int  # of the regions, in elements
    accumulate: bool
    output: Spec
