"""Plans `resample_fused`, which on Hopper takes the place of `resample` and both of cuBLAS's products."""

from typing import Any

from numbadcn._geometry import ceil_div, round_up
from numbadcn._problem import Operands
from numbadcn.cuda.plans.backward.filters import Filters, most_parts
from numbadcn.cuda.plans.chunks import Chunks
from numbadcn.cuda.plans.layout import moves_of
from numbadcn.cuda.records.backward import SLOPE_RUN, THREADS, TILE_PIXELS, Fusion, Products, Rows, Samples, Slopes
from numbadcn.cuda.records.indexing import Divisor
from numbadcn.cuda.runtime.program import Kernel, Launch

_MOST_FILTERS = 256  # whose sums fit a warpgroup's registers
_PIXELS_A_FILTER = 8  # of a wide tile; with fewer, its many sums cost more than the columns do
_BLOCK_TILES = 3  # that take as long as a block's start and end


def fusion_of(chunks: Chunks, grads: Operands) -> Fusion | None:
    """The tile, if the kernel suits these gradients."""
    operation, corners, grad = chunks.operation, chunks.corners, chunks.output
    if not (grads.weight and chunks.card.capability == 90 and grad.item_bytes == 2 and chunks.bundles == 1):
        return None
    blends = corners.cells.total == 1 and (corners.total >= 4 or not (corners.moved or corners.mask_dtype))
    whole = operation.filters % 8 == 0 == operation.group_channels % 32 and operation.filters <= _MOST_FILTERS
    tile = Fusion(round_up(operation.filters, 64), 2 if operation.group_channels % 64 else 1, any(grads[:3]))
    pays = tile.warpgroups == 1 or grad.pixels >= _PIXELS_A_FILTER * tile.filters
    return tile if blends and whole and pays else None


def pixel_bytes(chunks: Chunks, tile: Fusion) -> int:
    """Of the dots. They count even where there are none, as that keeps each sum of the tensor cores short."""
    return (
        chunks.operation.channels * chunks.operation.taps.total * tile.slots // 64 * max(4 * chunks.corners.total, 16)
    )


class FusedFilters(Filters):
    def __init__(self, chunks: Chunks, tile: Fusion) -> None:
        super().__init__(chunks.operation, 1, chunks.output.dtype, False, chunks.columns, chunks.scratch)
        self._chunks, self._tile, (_, filters, depth) = chunks, tile, self._shape
        self._dots = chunks.scratch.take(chunks.chunk_pixels * pixel_bytes(chunks, tile) * tile.reads)
        self._step_sets, self._adds = ceil_div(depth, 64 * tile.warpgroups), False

        # The pixels are cut in parts, whose blocks fill one wave or a few.
        tiles, wave = ceil_div(chunks.chunk_pixels, TILE_PIXELS), chunks.card.multiprocessors * tile.bounds[1]
        most = min(most_parts(filters * depth, "float32"), ceil_div(tiles, _BLOCK_TILES))
        parts = min(
            (min(max(waves * wave // self._step_sets, 1), most) for waves in (1, 2, 3)),
            key=lambda count: ceil_div(count * self._step_sets, wave) * (ceil_div(tiles, count) + _BLOCK_TILES),
        )
        self._part_pixels = ceil_div(tiles, parts) * TILE_PIXELS
        parts = ceil_div(chunks.chunk_pixels, self._part_pixels)
        self._sums = chunks.scratch.array((parts, filters, depth), "float32")

    def resample(self, samples: Samples, pixels: Any, grad: Rows, image: Rows, grads: Operands) -> list[Launch]:
        """Add a chunk to the weight's gradient, and store its other `grads`: for the input's, that of the columns."""
        assert self._sums
        tile, corners, (parts, filters, depth) = self._tile, self._chunks.corners, self._sums.shape
        part_pixels = round_up(ceil_div(pixels.total, parts), TILE_PIXELS) if self._adds else self._part_pixels
        arrays = grad, self._weights.start if tile.reads else 0, self._sums.start, self._dots
        products = Products(*arrays, filters, depth, Divisor.of(self._step_sets), part_pixels, int(self._adds))
        kernel, self._adds = Kernel("backward.resample_fused", (corners, tile), tile.bounds, tile.shared_bytes), True
        grid, common = (ceil_div(pixels.total, part_pixels) * self._step_sets, 1), (samples, pixels, self._columns)
        steps = [Launch(kernel, grid, (tile.bounds[0], 1), (*common, image, products))]
        if grads.offset or grads.mask:
            threads = round_up(pixels.total, SLOPE_RUN) * samples.taps.value * samples.groups.value
            slopes = Slopes(*moves_of(self._chunks.operation.taps, grads.offset, grads.mask))
            arguments = *common, self._dots, samples.group_channels * tile.slots // 64, slopes
            kernel = Kernel("backward.finish_slopes", (corners,))
            steps.append(Launch(kernel, (ceil_div(threads, THREADS), 1), (THREADS, 1), arguments))
        return steps
