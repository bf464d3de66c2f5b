"""Plans `resample_depthwise`, which takes the place of `resample` and both of cuBLAS's products."""

import math

from numbadcn.core.formulas import larger, smaller
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.cuda.plans import launches, sums
from numbadcn.cuda.plans.backward.bias import sum_rows
from numbadcn.cuda.plans.backward.filters import Chunk, Filters, Opened
from numbadcn.cuda.plans.chunks import Chunks
from numbadcn.cuda.plans.layout import moves_of
from numbadcn.cuda.records.backward import THREADS, Filtering, Rows, Slopes
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Divisor
from numbadcn.cuda.runtime.program import Kernel, Launch, Step, View
from numbadcn.problems import Operands

_BEST_HELD, _MOST_HELD = 2, 4  # vectors of a thread. With more, the work that a team shares counts for less
_BLOCKS = 2  # on a multiprocessor. The widest groups spill registers for that, and are faster than with one
_LINE_LANES = 8  # whose vectors fill a cache line
_WARPS_WANTED = 48  # on a multiprocessor


def suits(chunks: Chunks, grads: Operands) -> bool:
    """Return whether a layer is depthwise, and a warp can hold all the channels of one of its offset groups."""
    operation, size = chunks.operation, chunks.output.item_bytes
    is_depthwise = operation.product and operation.product.groups == operation.channels == operation.filters
    if not (is_depthwise and grads.weight and chunks.corners.is_one_quad):
        return False
    nbytes, is_narrow = operation.group_channels * size, size <= 4 and chunks.card.computes_in(chunks.output.dtype)
    return is_narrow and nbytes % VECTOR_BYTES == 0 and nbytes <= 32 * _MOST_HELD * VECTOR_BYTES


class DepthwiseFilters(Filters):
    """Plans the work with a depthwise layer's weights, which are held as a row of channels for each tap."""

    has_columns = True

    def __init__(self, chunks: Chunks) -> None:
        super().__init__(chunks, "direct")
        chunks.bundle(1)  # it has no matrices to keep apart

    def begin(self, grads: Operands[View]) -> list[Step]:
        chunks, self._adds, operation, taps = self.chunks, False, self.chunks.operation, self.chunks.operation.taps
        self._tasks, shape = taps.total * taps.groups, (*taps.window.kernel, operation.channels)
        wanted = larger(_WARPS_WANTED * chunks.card.multiprocessors // self._tasks, 1)
        self._parts = chunks.scratch.array((smaller(wanted, ceil_div(chunks.chunk_pixels, 32)), *shape), "float32")
        self._weights, self._total = (chunks.scratch.array(shape, each) for each in (chunks.output.dtype, "float32"))
        return [launches.copy(self._by_tap(chunks.given.weight), self._weights)]

    def _kernel(self) -> Kernel:
        chunks = self.chunks
        vectors = chunks.operation.group_channels // chunks.width
        lane_bits = min((max(min(vectors, _LINE_LANES), ceil_div(vectors, _BEST_HELD)) - 1).bit_length(), 5)
        held = ceil_div(vectors, 1 << lane_bits)
        config = chunks.corners, lane_bits, held, sums.dots_by_mma(chunks, lane_bits)
        return Kernel("backward.resample_depthwise", config, (THREADS, _BLOCKS))

    @staticmethod
    def _by_tap(weight: View) -> View:
        return weight.swapped(0, 1).first().moved(0, len(weight.shape) - 2)

    def open(self, chunk: Chunk, grads: Operands[View]) -> Opened:
        (samples, pixels, grad, image), chunks, parts = chunk, self.chunks, self._parts.shape[0]
        arrays = grad, self._weights.start, self._parts.start if grads.weight else 0
        shares = Divisor.of(self._tasks), parts, round_up(ceil_div(pixels.total, parts), 32)
        filtering = Filtering(*arrays, *shares, int(self._adds), int(bool(grads.input)))
        self._adds |= bool(grads.weight)
        arguments = samples, pixels, chunks.columns, image, filtering, Slopes(*moves_of(chunks.operation.taps, grads))
        launch = Launch(self._kernel(), (ceil_div(parts * self._tasks, THREADS // 32), 1), (THREADS, 1), arguments)
        return Opened([launch], chunks.columns, Operands(grads.input))

    def store(self, target: View) -> list[Step]:
        parts, count = self._parts, math.prod(self._total.shape)
        rows = Rows(parts.start, parts.byte_strides[0])
        adding = sum_rows(("float32", "float32", 4), rows, parts.shape[0], count, self._total.start)
        return [adding, launches.copy(self._total, self._by_tap(target))]
