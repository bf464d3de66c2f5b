"""Checked descriptions of work: what `ops` hands to a backend. They hold no data and key the caches."""

import math
from typing import Any, NamedTuple

import numpy as np

from numbadcn._geometry import Window
from numbadcn._waiting import imported
from numbadcn.sampling.taps import Taps

ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}

# Each activation is a clamp that lets NaN through.
CLAMPS = {None: (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}

# A ragged batch's table names the item of one pixel in 2**INDEX_SHIFT, so that a search for a pixel is short.
INDEX_SHIFT = 7

# A row of a table of regions. Each end is an offset and three strides.
SIZE, SOURCE, DESTINATION, REGION_FIELDS = slice(0, 3), slice(3, 7), slice(7, 11), 11


def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        imported("ml_dtypes")  # teaches NumPy the name, and can take a second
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


class Operation(NamedTuple):
    """Locate, sample and combine, for the forward and the backward pass alike.

    The samples meet a `product`'s weights, or are summed over the taps, or else are the result, as columns.
    """

    taps: Taps
    channels: int
    product: Product | None = None
    sums_taps: bool = False

    @property
    def filters(self) -> int:
        """The result's channels."""
        return self.product.filters if self.product else self.channels * (1 if self.sums_taps else self.taps.total)

    @property
    def group_channels(self) -> int:
        """That share their offsets."""
        return self.channels // self.taps.groups

    def bundles(self, most_channels: int) -> int:
        """How many matrix products lie between the columns and the result, each on its own run of a column.

        Small weight groups are bundled into one block-diagonal matrix. Bare columns have a run for each channel.
        """
        if not self.product:
            return 1 if self.sums_taps else self.channels
        groups = self.product.groups
        most = min(most_channels * groups // self.channels, 4 * most_channels * groups // max(self.filters, 1))
        return groups // max(count for count in range(1, max(most, 1) + 1) if groups % count == 0)


class Forward(NamedTuple):
    """A backend gets the input, any offset and mask, any weight and bias, then a ragged batch's two tables."""

    operation: Operation
    output: Spec

    @property
    def product(self) -> Product | None:
        return self.operation.product

    def with_product(self, product: Product | None) -> "Forward":
        return self._replace(operation=self.operation._replace(product=product))


class Operands(NamedTuple):
    """Something for each operand of an `Operation`, such as its array or its gradient; or `None`."""

    input: Any = None
    offset: Any = None
    mask: Any = None
    weight: Any = None
    bias: Any = None


class Backward(NamedTuple):
    """A backend gets all five `Operands`, the result's gradient, then a ragged batch's two tables."""

    operation: Operation
    outputs: Operands  # the spec of each gradient that is asked for
    deterministic: bool

    @property
    def is_adjoint(self) -> bool:
        """Whether only the input's gradient is asked for. The input may then be a stand-in."""
        return bool(self.outputs.input) and not any(self.outputs[1:])


def box_operands(problem: Forward | Backward, operands: Any) -> list[Any]:
    """Of RoI pooling: the input, the boxes and the offset. In a `Backward`, the boxes have the mask's place."""
    return [operands[0], operands[2], operands[1]] if isinstance(problem, Backward) else [*operands, None][:3]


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

    def with_product(self, product: Product) -> "Grid":
        return self._replace(product=product)


PREDICTOR_UNIT = 32  # a backward pass pads the predictor's filters to a multiple of this, for whole slots and tiles


class Predicted(NamedTuple):
    """A pass of a deformable layer with the plain convolution that predicts its `joined` offsets and mask.

    A backend gets five `Operands`, with the predictor's weight and bias in the place of the offset and the mask.
    The forward pass gives the result and the predictor's. The backward pass also gets the latter and the former's
    gradient, and gives the gradients of the five.
    """

    layer: Forward
    predictor: Grid
    outputs: Operands


class Raster(NamedTuple):
    """Strided copies, which come in a table."""

    regions: int
    largest: int  # of the regions, in elements
    accumulate: bool
    output: Spec
