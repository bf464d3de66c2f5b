"""Plans `resample_fused`, which on Hopper takes the place of `resample` and both of cuBLAS's products."""

from numbadcn.core.formulas import recomputed, smaller
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.cuda.plans.backward import products
from numbadcn.cuda.plans.backward.filters import Chunk, Filters, Opened
from numbadcn.cuda.plans.chunks import Chunks, Numbering
from numbadcn.cuda.plans.layout import moves_of
from numbadcn.cuda.records.backward import THREADS, TILE_PIXELS, Fusion, Products, Samples, Slopes
from numbadcn.cuda.records.indexing import Divisor
from numbadcn.cuda.runtime.program import Kernel, Launch, Step, View
from numbadcn.problems import Operands

_MOST_FILTERS = 128  # with more, their sums leave too few registers to gather, and cuBLAS is as fast
_BLOCK_TILES = 3  # that take as long as a block's start and end


def fusion_of(chunks: Chunks, grads: Operands) -> Fusion | None:
    """Return the tile of `resample_fused`, or `None` if that kernel does not suit these gradients."""
    operation, corners, grad = chunks.operation, chunks.corners, chunks.output
    is_one_matrix = operation.product and operation.product.groups == 1  # it cannot keep a bundle's groups apart
    if not (is_one_matrix and grads.weight and chunks.card.capability == 90 and grad.item_bytes == 2):
        return None
    blends = corners.cells.total == 1 and (corners.total >= 4 or not (corners.moved or corners.mask_dtype))
    whole = operation.filters % 8 == 0 == operation.group_channels % 32 and operation.filters <= _MOST_FILTERS
    tile = Fusion(round_up(operation.filters, 64), 2 if operation.group_channels % 64 else 1, any(grads.before_columns))
    return tile if blends and whole else None


def _dot_bytes(chunks: Chunks, tile: Fusion) -> int:
    """Return a pixel's bytes of dots. They count even where there are none, to keep the tensor cores' sums short."""
    slots = chunks.operation.channels * chunks.operation.taps.total * tile.slots // 64
    return 4 * slots * max(chunks.corners.total, 4)


@recomputed
def _parts(tiles: int, steps: int, wave: int, most: int) -> int:
    """Return the number of parts into which to cut the tiles of pixels, so that their blocks fill a wave or a few."""
    parts = min(
        (min(max(waves * wave // steps, 1), most, ceil_div(tiles, _BLOCK_TILES)) for waves in (1, 2, 3)),
        key=lambda count: ceil_div(count * steps, wave) * (ceil_div(tiles, count) + _BLOCK_TILES),
    )
    return ceil_div(tiles, ceil_div(tiles, parts))  # so that none is empty


class FusedFilters(products.Products):
    """Plans `resample_fused`. A huge item's further passes, for the input's gradient alone, take cuBLAS."""

    def __init__(self, chunks: Chunks, tile: Fusion, grads: Operands[View]) -> None:
        super().__init__(chunks)
        self.route, self.has_columns, self.pixel_bytes = ("fused", "wgmma"), bool(grads.input), _dot_bytes(chunks, tile)
        self._tile, self._steps, self._adds = tile, ceil_div(self._shape[2], 64), False
        # A block is one warpgroup. With three on a multiprocessor, four corners would spill and be no faster.
        self._bounds = 128, 2 if tile.reads or chunks.corners.moved else 4 if tile.filters == 64 else 3

    def repeatable(self) -> Filters:
        return products.Products(self.chunks)

    def begin(self, grads: Operands[View]) -> list[Step]:
        chunks, (_, filters, depth) = self.chunks, self._shape
        self._dots = chunks.scratch.take(chunks.chunk_pixels * self.pixel_bytes * self._tile.reads)
        tiles, wave = ceil_div(chunks.chunk_pixels, TILE_PIXELS), chunks.card.multiprocessors * self._bounds[1]
        parts = _parts(tiles, self._steps, wave, products.most_parts(filters * depth, "float32"))
        self._sums = chunks.scratch.array((parts, filters, depth), "float32")
        return super().begin(grads)

    def open(self, chunk: Chunk, grads: Operands[View]) -> Opened:
        if not grads.weight:
            return super().open(chunk, grads)
        assert self._sums
        samples, pixels, grad, image = chunk
        tile, corners, (parts, filters, depth) = self._tile, self.chunks.corners, self._sums.shape
        part_pixels = round_up(ceil_div(pixels.total, parts), TILE_PIXELS)
        arrays = grad, self._weights.start if tile.reads else 0, self._sums.start, self._dots
        sharing = Products(*arrays, filters, depth, Divisor.of(self._steps), part_pixels, int(self._adds))
        kernel, self._adds = Kernel("backward.resample_fused", (corners, tile), self._bounds, tile.shared_bytes), True
        grid, common = (ceil_div(pixels.total, part_pixels) * self._steps, 1), (samples, pixels, self.chunks.columns)
        steps: list[Step] = [Launch(kernel, grid, (self._bounds[0], 1), (*common, image, sharing))]
        if any(grads.of_samples):
            steps.append(self._finish_slopes(samples, pixels, grads))
        return Opened(steps, self.chunks.columns, Operands(grads.input))

    def _finish_slopes(self, samples: Samples, pixels: Numbering, grads: Operands) -> Launch:
        """Return the launch of `finish_slopes`, in which a warp stores along the axis that is adjacent in memory."""
        chunks, some = self.chunks, grads.offset or grads.mask or grads.parameter
        task_bits, tasks = 2 * (some.byte_strides[1] == some.item_bytes), samples.taps.value * samples.groups.value
        blocks = ceil_div(pixels.total << task_bits, THREADS)
        grid = blocks, smaller(ceil_div(4 * chunks.card.multiprocessors, blocks), ceil_div(tasks, 1 << task_bits))
        shares = samples.group_channels * self._tile.slots // 64, task_bits
        slopes = Slopes(*moves_of(chunks.operation.taps, grads))
        arguments = samples, pixels, self.chunks.columns, self._dots, shares, slopes
        return Launch(Kernel("backward.finish_slopes", (chunks.corners,)), grid, (THREADS, 1), arguments)
