"""Plans the products between columns in rows and the weights.

A large float32 product is split for the tensor cores: each value is a high and a low bfloat16 part, good to
17 bits. The output's gradient is stored as (high, low, high) and the weights as (high, high, low), so one product
of three times the depth gives the columns' gradient. The weight's gradient has all four products of the parts.
"""

import functools
import math

from numbadcn.core.formulas import larger, recomputed, smaller, span, upto
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.core.specs import ITEM_BYTES, Spec, sum_type
from numbadcn.cuda.plans import launches
from numbadcn.cuda.plans.backward import multiplying
from numbadcn.cuda.plans.backward.filters import Chunk, Filters, Opened
from numbadcn.cuda.plans.chunks import Chunks
from numbadcn.cuda.plans.layout import diagonal_blocks
from numbadcn.cuda.records.backward import Rows
from numbadcn.cuda.records.indexing import VECTOR_BYTES, GroupRuns
from numbadcn.cuda.runtime.program import Clear, Matmul, Pointer, Step, View
from numbadcn.problems import Operands

_LEAST_SPLIT = 2 * 10**8  # multiply-adds; fewer do not repay the launches
_PARTS_BYTES = 48 * 2**20  # of the weight's gradient
_LEAST_PART = 256  # pixels
_MOST_FLOAT32_PART, _MOST_SPLIT_PART = 1024, 4096  # as the error of cuBLAS's running sum grows with its length
_TILE_SUMS = 96 * 128  # that a block of cuBLAS takes, roughly


def most_parts(sums: int, dtype: str) -> int:
    return max(_PARTS_BYTES // (sums * ITEM_BYTES[dtype]), 1)


@recomputed
def _even_parts(pixels: int, parts: int, most: int) -> int:
    """Return a count near `parts`, and up to `most`, that leaves no pixels over. Those would take another product."""
    counts = *range(parts, parts * 2 // 3, -1), *range(parts + 1, min(2 * parts, most) + 1)
    return next((count for count in counts if pixels % count == 0), parts)


def _shape_of(chunks: Chunks) -> tuple[int, int, int]:
    """Return the shape of the weights as matrices: bundles, filters and depth."""
    operation, bundles = chunks.operation, chunks.bundles
    return bundles, operation.filters // bundles, operation.channels // bundles * operation.taps.total


def chosen(chunks: Chunks, most_own: int = 0) -> "Products":
    """Return the fastest products. `multiply_matrices` may take those of up to `most_own` multiply-adds."""
    (bundles, filters, depth), card, output = _shape_of(chunks), chunks.card, chunks.output
    is_single, weights = output.dtype == "float32", bundles * filters * depth
    can_split = card.capability >= 80 and bundles == 1 and filters % 8 == 0 and 16 * weights <= _PARTS_BYTES
    if is_single and not can_split:
        return Products(chunks)
    if multiplying.suits(card, output.dtype, _shape_of(chunks), output.pixels, most_own):
        return Products(chunks, is_split=is_single, is_own=True)
    assert chunks.operation.product
    needs_bits = is_single and chunks.operation.product.precision != "tf32"
    return Products(chunks, needs_bits and card.select("split product", output.pixels * weights >= _LEAST_SPLIT))


class Products(Filters):
    """Plans the products with the weights, held as a matrix (filters, depth) a bundle, in the columns' order."""

    has_columns = True

    def __init__(self, chunks: Chunks, is_split: bool = False, is_own: bool = False) -> None:
        """Plan for cuBLAS or, if the kernel is to be our own, for `multiply_matrices`."""
        super().__init__(chunks)
        operation, self._dtype, self._shape = chunks.operation, chunks.output.dtype, _shape_of(chunks)
        assert operation.product
        self._groups, self._tf32 = operation.product.groups, operation.product.precision == "tf32"
        self.is_split, self._is_own = is_split, is_own
        self.pixel_bytes = 2 * round_up(4 * operation.filters, VECTOR_BYTES) * is_split
        self._sums: View | None = None
        self._split_rows: Pointer | None = None

    @functools.cached_property
    def _workspace(self) -> View:
        return self.chunks.scratch.workspace(min(math.prod(self._shape), 2**17))

    def _multiply(self, left: View, right: View, sums: View, transposed: bool = False, adds: bool = False) -> Step:
        product = Matmul(left, right, sums, self._tf32, self._workspace, adds)
        return multiplying.step_for(self.chunks.card, product, transposed) if self._is_own else product

    def _blocks(self, weight: View, matrices: View) -> tuple[View, View]:
        return diagonal_blocks(weight.in_groups(self._groups), matrices.laid_out(self._shape, matrices.byte_strides))

    def _as_matrices(self, weight: View) -> View | None:
        """Return a `weight` as its matrices, or `None` if it is not laid out so already."""
        dense = weight.is_dense_channels_last and weight.aligned
        alone = self._shape[0] == self._groups and not self.is_split
        return View.of(weight.start, Spec.dense(self._shape, weight.dtype)) if dense and alone else None

    def begin(self, grads: Operands[View]) -> list[Step]:
        return self._read(self.chunks.given.weight) if any(grads.before_columns) else []

    def _read(self, weight: View) -> list[Step]:
        if weight.dtype == self._dtype and (matrices := self._as_matrices(weight)):
            self._weights = matrices
            return []
        bundles, filters, depth = self._shape
        self._weights = self.chunks.scratch.array(
            *(((1, 3 * filters, depth), "bfloat16") if self.is_split else (self._shape, self._dtype))
        )
        source, target = self._blocks(weight, self._weights)
        zeros = [Clear(self._weights.start, self._weights.nbytes)] * (bundles < self._groups)
        return [
            *zeros,
            launches.split(source, target, 2, 2 * filters * depth) if self.is_split else launches.copy(source, target),
        ]

    def open(self, chunk: Chunk, grads: Operands[View]) -> Opened:
        steps = self._take(chunk.grad, chunk.pixels.total)
        return Opened(steps + self._grad_columns() if any(grads.before_columns) else steps, self.chunks.columns, grads)

    def _rows_of(self, grad: Rows, pixels: int) -> View:
        (bundles, filters, _), item = self._shape, ITEM_BYTES[self._dtype]
        return View(grad.start, (bundles, pixels, filters), (filters * item, grad.pixel_bytes, item), self._dtype)

    def _take(self, grad: Rows, pixels: int) -> list[Step]:
        """Start on a chunk, given its rows of the output's gradient. The first chunk is the largest."""
        self._grad = rows = self._rows_of(grad, pixels)
        filters = self._shape[1]
        if not self.is_split:
            return []
        self._split_rows = self._split_rows or self.chunks.scratch.take(6 * pixels * filters)
        self._grad = View.of(self._split_rows, Spec.dense((1, pixels, 3 * filters), "bfloat16"))
        return [launches.split(rows, self._grad, 1, 2 * filters)]

    def _matrices(self, pixels: int) -> View:
        (bundles, _, depth), item = self._shape, ITEM_BYTES[self._dtype]
        strides = depth * item, self.chunks.columns.pitch * item, item
        return View(self.chunks.columns.start, (bundles, pixels, depth), strides, self._dtype)

    def _grad_columns(self) -> list[Step]:
        """Return the steps that work out the columns' gradient."""
        (bundles, filters, depth), channels = self._shape, self.chunks.columns.bundle_channels.value
        matrices, count = (self._grad, self._weights, self._matrices(self._grad.shape[1])), self._groups // bundles
        runs = GroupRuns(self._grad.shape[2], filters, filters // count), GroupRuns(depth, channels, channels // count)
        return [self._multiply(*matrices), *launches.separate_groups(matrices, *runs)]

    def add_columns(self, target: View) -> list[Step]:
        """Add the chunk to the weight's gradient. Few weights would make few blocks, so the pixels are cut in parts."""
        card, chunks, grad, pixels = self.chunks.card, len(self.chunks.cover), self._grad, self._grad.shape[1]
        columns, (bundles, filters, depth) = self._matrices(pixels), self._shape
        if self.is_split:
            filters, depth = 2 * filters, 2 * depth
            grad = grad[range(1), upto(pixels), range(filters)]
            columns = View(columns.start, (1, pixels, depth), (*columns.byte_strides[:2], 2), "bfloat16")
        adds, kind = self._sums is not None, sum_type(self._dtype)
        if not self._sums:
            held = multiplying.HELD_SUMS if self._is_own and not self.is_split else _TILE_SUMS
            wanted = smaller(card.multiprocessors * held // (max(filters, 64) * depth), pixels // _LEAST_PART)
            accurate = ceil_div(pixels, _MOST_SPLIT_PART if self.is_split else _MOST_FLOAT32_PART)
            wanted = larger(wanted * (bundles == 1), accurate * (self._dtype == "float32" and not self._tf32), 1)
            most = most_parts(bundles * filters * depth, kind)
            parts = _even_parts(pixels, smaller(wanted, most), most)
            rounds_once = parts == 1 and (target.dtype == kind or (target.dtype == self._dtype and chunks == 1))
            can_store = target.dtype == kind or not self._is_own  # halves would take one more kernel
            in_place = self._as_matrices(target) if can_store and card.select("rounds once", rounds_once) else None
            self._sums = in_place or self.chunks.scratch.array((bundles * parts, filters, depth), kind)

        # cuBLAS takes a stack along one axis: the parts or the bundles, whichever are more.
        steps, sums = list[Step](), self._sums.split(0, (self._sums.shape[0] // bundles, bundles)).swapped(0, 1)
        parts = sums.shape[1]
        for first, count, run in ((0, parts, pixels // parts), (pixels - pixels % parts, 1, pixels % parts)):
            if run:
                left, right = (
                    each[range(bundles), span(first, first + count * run)].split(1, (count, run))
                    for each in (grad, columns)
                )
                stacks = [left.swapped(2, 3), right, sums[range(bundles), upto(count)]]
                stacks = [each.swapped(0, 1) for each in stacks] if bundles > count else stacks
                for index in range(min(bundles, count)):
                    left, right, total = (each[range(index, index + 1),].first() for each in stacks)
                    steps.append(self._multiply(left, right, total, True, adds))
                adds = True
        return steps

    def store(self, target: View) -> list[Step]:
        assert self._sums
        if self._sums.start == target.start:
            return []
        (bundle, row, item), terms = self._sums.byte_strides, 2 if self.is_split else 1
        target, source = self._blocks(target, self._sums.laid_out(self._shape, (bundle, row, terms * item)))
        parts, part_bytes = self._sums.shape[0] // self._shape[0] * terms, bundle * self._shape[0] // terms
        channels, apart = target.shape[3], (part_bytes, target.byte_strides[3])
        width = math.gcd(channels, VECTOR_BYTES // (terms * item))  # channels that a thread takes
        arrays = (each.split(3, (channels // width, width)).moved(4, 0).first() for each in (source, target))
        config = source.dtype, target.dtype, terms, width
        return [launches.over_arrays("arrays.sum_arrays", config, *arrays, parts, apart)]
