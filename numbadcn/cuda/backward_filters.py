"""Plans the backward pass's two products with the weights, and the bias's gradient."""

from dataclasses import replace
from typing import Any

from numbadcn._geometry import ceil_div
from numbadcn._problem import ITEM_BYTES, Backward, Spec, sum_type
from numbadcn.cuda import launches
from numbadcn.cuda.backward_records import Columns, Rows
from numbadcn.cuda.program import Card, Clear, Kernel, Launch, Matmul, Pointer, Scratch, View


class Filters:
    """The weights and their gradient as a matrix (filters, depth) for each bundle, in the columns' order."""

    def __init__(self, problem: Backward, bundles: int, dtype: str, columns: Columns, scratch: Scratch) -> None:
        self._problem, self._dtype, self._columns, self._scratch = problem, dtype, columns, scratch
        self._shape = bundles, problem.filters // bundles, columns.bundle_depth
        self._groups, self._tf32 = (problem.product.groups, problem.product.precision == "tf32") if problem.product else (0, False)
        self._workspace = scratch.workspace(4 * problem.filters * columns.bundle_depth)
        self._sums: View | None = None

    def _blocks(self, matrices: View) -> View:
        """The diagonal blocks, with the axes of `_grouped` weights."""
        (bundles, filters, _), (bundle, row, item) = matrices.shape, matrices.byte_strides
        count, kernel = self._groups // bundles, self._problem.window.kernel
        channels = self._problem.channels // self._groups
        shape = bundles, count, filters // count, channels, self._problem.window.taps
        strides = bundle, filters // count * row + channels * item, row, item, count * channels * item
        return replace(matrices, shape=shape, byte_strides=strides).split(4, kernel)

    def _grouped(self, weight: View) -> View:
        bundles = self._shape[0]
        return weight.with_axes(5, 2).split(0, (bundles, self._groups // bundles, weight.shape[0] // self._groups))

    def _as_matrices(self, weight: View) -> View | None:
        """A weight that is laid out as its matrices already."""
        dense = weight.is_laid_out_as(Spec.dense(weight.shape, weight.dtype, True)) and weight.aligned
        return View.of(weight.start, Spec.dense(self._shape, weight.dtype)) if dense and self._shape[0] == self._groups else None

    def read(self, weight: View) -> list[Any]:
        if weight.dtype == self._dtype and (matrices := self._as_matrices(weight)):
            self._weights = matrices
            return []
        self._weights = self._scratch.array(self._shape, self._dtype)
        zeros = [Clear(self._weights.start, self._weights.nbytes)] * (self._shape[0] < self._groups)
        return [*zeros, launches.copy(self._grouped(weight), self._blocks(self._weights))]

    def _operands(self, grad: Rows, pixels: int) -> tuple[View, View]:
        (bundles, filters, depth), item = self._shape, ITEM_BYTES[self._dtype]
        left = View(grad.start, (bundles, pixels, filters), (filters * item, grad.pixel_bytes, item), self._dtype)
        strides = depth * item, self._columns.pitch * item, item
        return left, View(self._columns.start, (bundles, pixels, depth), strides, self._dtype)

    def spread(self, grad: Rows, pixels: int) -> Matmul:
        """The columns' gradient."""
        left, columns = self._operands(grad, pixels)
        return Matmul(left, self._weights, columns, self._tf32, self._workspace)

    def gather(self, grad: Rows, pixels: int, target: View, boxes: int) -> Matmul:
        """Add a box to the weight's gradient. It is summed in place if that rounds it only once."""
        left, columns = self._operands(grad, pixels)
        adds, kind = self._sums is not None, sum_type(self._dtype)
        in_place = target.dtype == kind or (target.dtype == self._dtype and boxes == 1)
        self._sums = self._sums or (in_place and self._as_matrices(target)) or self._scratch.array(self._shape, kind)
        return Matmul(left.swapped(1, 2), columns, self._sums, self._tf32, self._workspace, adds)

    def store(self, target: View) -> list[Launch]:
        assert self._sums
        return [] if self._sums.start == target.start else [launches.copy(self._blocks(self._sums), self._grouped(target))]


class BiasGradient:
    """Blocks keep partial sums from box to box, and one more launch adds those."""

    def __init__(self, card: Card, filters: int, dtype: str, pixels: int, scratch: Scratch) -> None:
        self._dtype, self._adds, self._tiles = dtype, False, ceil_div(filters, 32)
        parts = min(ceil_div(4 * card.multiprocessors, self._tiles), ceil_div(pixels, 128))
        self._parts = scratch.array((parts, filters), sum_type(dtype))

    def _launch(self, config: tuple[str, str], source: Rows, rows: int, target: Pointer, parts: int, adds: bool) -> Launch:
        arguments = source, rows, self._parts.shape[1], target, int(adds)
        return Launch(Kernel("sum_rows", config, (512, 1)), (self._tiles, parts), (32, 16), arguments)

    def add(self, grad: Rows, pixels: int) -> Launch:
        parts, adds, self._adds = self._parts, self._adds, True
        return self._launch((self._dtype, parts.dtype), grad, pixels, parts.start, parts.shape[0], adds)

    def store(self, target: View) -> Launch:
        parts = self._parts
        rows = Rows(parts.start, parts.byte_strides[0])
        return self._launch((parts.dtype, target.dtype), rows, parts.shape[0], target.start, 1, False)
