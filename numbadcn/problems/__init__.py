"""Defines the problems, which are checked descriptions of work that `ops` hands to a backend. They hold no data.

Each names its `family`: the module of a backend that runs it, as `run(problem, result, given)` on the host, or that
plans it for a GPU, as `plan(problem, specs, card, path)`. Both `given` and `specs` are `Operands`.
"""

import math
from typing import Generic, NamedTuple, Protocol, TypeVar

from numbadcn.core.geometry import Window
from numbadcn.core.specs import Spec
from numbadcn.sampling.graph import Graph
from numbadcn.sampling.taps import Taps

# Each activation is a clamp that lets NaN through.
CLAMPS = {None: (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


class Product(NamedTuple):
    """A product says what a convolution does with its columns."""

    filters: int
    groups: int
    activation: str | None
    precision: str | None
    scaled: bool = False  # the bias is (2, filters): what is added, then what the sum is first multiplied by
    stored: bool = False  # the weights are packed only once
    function: Graph | None = None  # follows the activation. A second argument is the `residual`; only layers have one


class Operation(NamedTuple):
    """An operation locates taps, samples them and combines the samples. Its forward and backward passes share it.

    The samples meet a `product`'s weights, or are summed over the taps, or else are the result, as columns.
    """

    taps: Taps
    channels: int
    product: Product | None = None
    sums_taps: bool = False

    @property
    def filters(self) -> int:
        """Return the number of the result's channels."""
        return self.product.filters if self.product else self.channels * (1 if self.sums_taps else self.taps.total)

    @property
    def group_channels(self) -> int:
        """Return the number of channels that share their offsets."""
        return self.channels // self.taps.groups

    @property
    def special_family(self) -> str | None:
        """Return the family that runs both passes, where the taps lie in boxes or the operands have DCNv3's layout."""
        return "roi" if self.taps.boxes else "mixing" if self.taps.moved == (2, 1) else None

    def bundles(self, most_channels: int) -> int:
        """Return how many matrix products lie between the columns and the result, each on its own run of a column.

        Small weight groups are bundled into one block-diagonal matrix. Bare columns have a run for each channel.
        """
        if not self.product:
            return 1 if self.sums_taps else self.channels
        groups = self.product.groups
        most = min(most_channels * groups // self.channels, 4 * most_channels * groups // max(self.filters, 1))
        return groups // max(count for count in range(1, max(most, 1) + 1) if groups % count == 0)


Member = TypeVar("Member")


class Operands(NamedTuple, Generic[Member]):
    """Operands have a member, such as a spec or an address, for each array that a problem reads or writes.

    That of an absent array is `None`.
    """

    input: Member = None  # type: ignore[assignment]
    offset: Member = None  # type: ignore[assignment]  # or points, or locations
    mask: Member = None  # type: ignore[assignment]
    weight: Member = None  # type: ignore[assignment]
    bias: Member = None  # type: ignore[assignment]
    boxes: Member = None  # type: ignore[assignment]  # of RoI pooling
    sizes: Member = None  # type: ignore[assignment]  # of a pyramid's levels, where they stay on the GPU
    query: Member = None  # type: ignore[assignment]  # of a correlation
    parameter: Member = None  # type: ignore[assignment]  # the rule's: (N, G, T, *out, A), in the type of the sums
    predictor_weight: Member = None  # type: ignore[assignment]
    predictor_bias: Member = None  # type: ignore[assignment]
    predicted: Member = None  # type: ignore[assignment]  # the predictor's result
    result: Member = None  # type: ignore[assignment]
    grad: Member = None  # type: ignore[assignment]  # of the result
    residual: Member = None  # type: ignore[assignment]  # has the result's type and strides, and may be the result
    table: Member = None  # type: ignore[assignment]  # of a ragged input's items, or of regions
    output_table: Member = None  # type: ignore[assignment]  # of a ragged output's items

    @property
    def of_samples(self) -> tuple[Member, Member, Member]:
        """Return the operands that have values for each sample, which are the offset, the mask and the parameter."""
        return self.offset, self.mask, self.parameter

    @property
    def before_columns(self) -> tuple[Member, ...]:
        """Return the operands that the columns are made of, whose gradients follow from that of the columns."""
        return self.input, *self.of_samples

    @property
    def ragged_tables(self) -> tuple[Member, ...]:
        """Return the tables of a ragged input and of its output, or nothing for a dense batch."""
        return () if self.output_table is None else (self.table, self.output_table)


class Problem(Protocol):
    @property
    def family(self) -> str: ...


class Solvable(Problem, Protocol):
    """The check of an operation returns a forward problem, which has the spec of its result."""

    @property
    def output(self) -> Spec: ...


class Forward(NamedTuple):
    """This problem is the forward pass of an `Operation`."""

    operation: Operation
    output: Spec

    @property
    def family(self) -> str:
        return self.operation.special_family or ("deform" if self.operation.taps.moved else "ragged")

    @property
    def product(self) -> Product | None:
        return self.operation.product

    def with_product(self, product: Product | None) -> "Forward":
        return self._replace(operation=self.operation._replace(product=product))


class Backward(NamedTuple):
    """This problem gives an `Operation`'s gradients, from its operands and the `grad` before any activation."""

    operation: Operation
    outputs: Operands[Spec]  # of each gradient that is asked for
    deterministic: bool

    @property
    def family(self) -> str:
        return self.operation.special_family or "backward"

    @property
    def is_adjoint(self) -> bool:
        """Return whether only the input's gradient is asked for. The input itself may then be absent."""
        return bool(self.outputs.input) and not any(self.outputs[1:])


class Transposed(NamedTuple):
    """This problem is an `Operation`'s adjoint, and then its bias and activation. `ops` runs it as other problems."""

    operation: Operation  # from this problem's output to its input
    output: Spec
    deterministic: bool = False

    @property
    def family(self) -> str:
        return "backward"

    @property
    def linear_part(self) -> Operation:
        """Return the operation without its activation."""
        product = self.operation.product
        return self.operation._replace(product=product and product._replace(activation=None))


class Pooling(NamedTuple):
    """Pooling gives the largest value of each window, or else their sum over a count."""

    window: Window
    largest: bool
    counted: tuple[range, ...]  # the rows and columns that count, which may include padding
    divisor: int  # takes the count's place, unless it is 0
    output: Spec

    @property
    def family(self) -> str:
        return "pool"


class Grid(NamedTuple):
    """This problem is a plain convolution or, with no `product`, its columns; or if `transposed`, their adjoint."""

    window: Window  # over the output, if transposed
    transposed: bool
    product: Product | None
    output: Spec

    @property
    def family(self) -> str:
        return "grid"

    def with_product(self, product: Product) -> "Grid":
        return self._replace(product=product)


class Predicted(NamedTuple):
    """This problem is a pass of a deformable layer, with the plain convolution that predicts its offsets and any mask.

    The forward pass writes `result` and `predicted`. The backward pass reads `predicted` and `grad` too.
    """

    layer: Forward
    predictor: Grid
    outputs: Operands[Spec]
    deterministic: bool = False

    @property
    def family(self) -> str:
        return "predicted"

    @property
    def output(self) -> Spec:
        return self.layer.output


class Raster(NamedTuple):
    """This problem runs strided copies, which come in a table."""

    regions: int
    largest: int  # of the regions, in elements
    accumulate: bool
    output: Spec

    @property
    def family(self) -> str:
        return "raster"
