"""Plans the products between columns in rows and the weights.

A large float32 product is split for the tensor cores: each value is a high and a low bfloat16 part, good to
17 bits. The output's gradient is stored as (high, low, high) and the weights as (high, high, low), so one product
of three times the depth gives the columns' gradient. The weight's gradient has all four products of the parts.
"""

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


class Products(Filters):
    """Plans the products with the weights, held as a matrix (filters, depth) a bundle, in the columns' order."""

    has_columns = True

    def __init__(self, chunks: Chunks, most_own: int = 0) -> None:
        """Plan for `multiply_matrices` on Hopper up to `most_own` multiply-adds, and for cuBLAS otherwise."""
        super().__init__(chunks)
        operation, card, pixels, self._dtype = chunks.operation, chunks.card, chunks.output.pixels, chunks.output.dtype
        assert operation.product
        depth = operation.channels // chunks.bundles * operation.taps.total
        self._shape = chunks.bundles, operation.filters // chunks.bundles, depth
        self._groups, self._tf32 = operation.product.groups, operation.product.precision == "tf32"
        weights, is_single = operation.filters * depth, self._dtype == "float32"
        can_split = is_single and card.capability >= 80 and chunks.bundles == 1 and operation.filters % 8 == 0
        can_split = can_split and 16 * weights <= _PARTS_BYTES
        can_own = can_split or not is_single
        self._is_own = can_own and multiplying.suits(card, self._dtype, self._shape, pixels, most_own)
        self.is_split = can_split and (
            self._is_own or (not self._tf32 and card.select("split product", pixels * weights >= _LEAST_SPLIT))
        )
        self.pixel_bytes = 2 * round_up(4 * operation.filters, VECTOR_BYTES) * self.is_split
        self._sums: View | None = None
        self._split_rows: Pointer | None = None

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
        self._workspace = self.chunks.scratch.workspace(min(self.chunks.operation.filters * self._shape[2], 2**17))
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

    def _take(self, grad: Rows, pixels: int) -> list[Step]:
        """Start on a chunk, given its rows of the output's gradient. The first chunk is the largest."""
        (bundles, filters, _), item = self._shape, ITEM_BYTES[self._dtype]
        self._grad = rows = View(
            grad.start, (bundles, pixels, filters), (filters * item, grad.pixel_bytes, item), self._dtype
        )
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
        parts = self._sums.shape[0] // self._shape[0] * terms, bundle * self._shape[0] // terms
        return [launches.over_arrays("arrays.sum_arrays", (source.dtype, target.dtype, terms), source, target, *parts)]
