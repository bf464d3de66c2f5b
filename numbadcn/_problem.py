"""Checked descriptions of work: what `ops` hands to a backend. They hold no data and key the caches."""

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


class Deformation(NamedTuple):
    """A deformable convolution or, with no `product`, its columns alone."""

    batch: int
    channels: int
    offset_groups: int
    window: Window
    product: Product | None
    output: Spec
    logits: bool = False  # the mask still needs its sigmoid, and may be overwritten


class Wanted(NamedTuple):
    """A convolution's gradients, in the order of its operands. Those not asked for are `None`."""

    input: Any = None
    offset: Any = None
    mask: Any = None
    weight: Any = None
    bias: Any = None


class Backward(NamedTuple):
    """The gradients of any convolution or, with no `product`, the adjoint of taking its columns.

    A backend gets the operands in the order of `Wanted`, the output's gradient, and a ragged batch's two tables.
    """

    items: int
    channels: int
    window: Window  # in 3D; over a ragged batch it has no sizes
    product: Product | None
    outputs: Wanted  # of specs
    deterministic: bool
    moved: tuple[int, ...] = ()  # the axes, of z, y and x, that have offsets
    offset_groups: int = 1
    ragged: tuple[int, ...] = ()  # the pixels of a ragged input and of its output

    @property
    def filters(self) -> int:
        return self.product.filters if self.product else self.channels * self.window.taps

    def bundles(self, most_channels: int) -> int:
        """How many products make the columns' gradient, each with its own run of a column.

        Small weight groups are bundled into one with zeros between them. Bare columns have a run for each channel.
        """
        if not self.product:
            return self.channels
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
