"""Plans `resample_fused`, which on Hopper takes the place of `resample` and both of cuBLAS's products."""

import math

from numbadcn.core.formulas import recomputed, smaller
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.core.specs import Spec
from numbadcn.cuda.plans import launches
from numbadcn.cuda.plans.backward import products
from numbadcn.cuda.plans.backward.filters import Chunk, Filters, Opened
from numbadcn.cuda.plans.chunks import Chunks, Numbering
from numbadcn.cuda.plans.layout import moves_of
from numbadcn.cuda.records.backward import THREADS, TILE_PIXELS, Fusing, Fusion, Rows, Samples, Slopes
from numbadcn.cuda.records.forward import STEP_BYTES
from numbadcn.cuda.records.indexing import Divisor
from numbadcn.cuda.runtime.program import Kernel, Launch, Step, View
from numbadcn.problems import Operands

_BLOCK_TILES = 3  # that take as long as a block's start and end
_MOST_SPLIT_TILES = 32  # of a part in float32, as the tensor cores truncate their running sums


def _most_filters(chunks: Chunks) -> int:
    """Return the most filters at which the kernel is faster than the three apart, or 0 if the groups do not fit it."""
    size, corners, channels = chunks.output.item_bytes, chunks.corners.total, chunks.operation.group_channels
    if channels * size % (STEP_BYTES // 2):
        return 64 if size == 4 and channels == 8 and corners <= 4 else 0  # two samples take a lane's last registers
    # The sums of 256 filters take half of the registers, and in float32 their tiles leave room for only one block.
    # Their gain is small, and `finish_slopes` takes all of it unless a sample has many channels.
    return 256 if size == 2 and (corners == 1 or (corners == 4 and channels >= 128)) else 128


def fusion_of(chunks: Chunks, grads: Operands) -> Fusion | None:
    """Return the tile of `resample_fused`, or `None` if that kernel does not suit these gradients."""
    operation, corners, size = chunks.operation, chunks.corners, chunks.output.item_bytes
    is_one_matrix = operation.product and operation.product.groups == 1  # it cannot keep a bundle's groups apart
    if not (is_one_matrix and grads.weight and chunks.card.capability == 90 and size <= 4):
        return None
    blends = corners.cells.total == 1 and (corners.total >= 4 or not (corners.moved or corners.mask_dtype))
    if not (blends and operation.filters % 8 == 0 and operation.filters <= _most_filters(chunks)):
        return None
    filters, reads = round_up(operation.filters, 64), any(grads.before_columns)
    slots = STEP_BYTES // math.gcd(operation.group_channels * size, STEP_BYTES)
    # Where a third block just fits, it pays more than the registers of a second row.
    takes_third_block = (size, filters, slots) == (4, 64, 1) and corners.is_image and not corners.rule.remaps
    fetches_both = corners.total <= 4 and filters <= 128 and not takes_third_block
    return Fusion(filters, slots, reads, size == 4, fetches_both)


def _resident(chunks: Chunks, tile: Fusion) -> int:
    """Return the blocks on a multiprocessor, as the registers allow. A block is one warpgroup."""
    if not (tile.reads or chunks.corners.moved):
        return {64: 4, 128: 3}.get(tile.filters, 2)
    return 3 if tile.filters == 64 and chunks.corners.total == 4 and not tile.fetches_both else 2


@recomputed
def _parts(tiles: int, blocks: int, wave: int, most: int, longest: int) -> int:
    """Return the number of parts into which to cut the tiles of pixels, so that their blocks fill some whole waves."""
    least = ceil_div(tiles, longest) if longest else 1
    first, most = ceil_div(least * blocks, wave), min(most, ceil_div(tiles, _BLOCK_TILES))
    parts = min(
        (max(min(waves * wave // blocks, most), least) for waves in range(first, first + 3)),
        key=lambda count: ceil_div(count * blocks, wave) * (ceil_div(tiles, count) + _BLOCK_TILES),
    )
    return ceil_div(tiles, ceil_div(tiles, parts))  # so that none is empty


class FusedFilters(products.Products):
    """Plans `resample_fused`. A huge item's further passes, for the input's gradient alone, take cuBLAS."""

    def __init__(self, chunks: Chunks, tile: Fusion, grads: Operands[View]) -> None:
        super().__init__(chunks)
        (_, filters, depth), self._tile, self._adds = self._shape, tile, False
        self._steps = ceil_div(depth, tile.entries)
        self._bounds = 128, _resident(chunks, tile)
        self._longest = _MOST_SPLIT_TILES * tile.is_split
        # Dots count even where there are none, to keep the tensor cores' sums of halves short.
        self._dot_bytes = 0 if tile.is_narrow else 4 * depth * tile.slots // tile.entries * max(chunks.corners.total, 4)
        split_bytes = 4 * filters + ceil_div(4 * filters * depth, TILE_PIXELS * _MOST_SPLIT_TILES)  # and of the sums
        self.route, self.has_columns = ("fused", "wgmma"), bool(grads.input)
        self.pixel_bytes = self._dot_bytes + split_bytes * tile.is_split

    def repeatable(self) -> Filters:
        return products.chosen(self.chunks)

    def begin(self, grads: Operands[View]) -> list[Step]:
        chunks, (_, filters, depth) = self.chunks, self._shape
        self._dots = chunks.scratch.take(chunks.chunk_pixels * self._dot_bytes * self._tile.reads)
        self._grad_parts = chunks.scratch.take(chunks.chunk_pixels * 4 * filters * self._tile.is_split)
        tiles, wave = ceil_div(chunks.chunk_pixels, TILE_PIXELS), chunks.card.multiprocessors * self._bounds[1]
        most = products.most_parts(filters * depth, "float32")
        parts = _parts(tiles, self._steps, wave, most, self._longest)
        self._sums = chunks.scratch.array((parts, filters, depth), "float32")
        return super().begin(grads)

    def open(self, chunk: Chunk, grads: Operands[View]) -> Opened:
        if not grads.weight:
            return super().open(chunk, grads)
        assert self._sums
        (samples, pixels, grad, image), steps = chunk, list[Step]()
        tile, corners, (parts, filters, depth) = self._tile, self.chunks.corners, self._sums.shape
        if tile.is_split:
            rows = self._rows_of(grad, pixels.total)
            target = View.of(self._grad_parts, Spec.dense((1, pixels.total, 2 * filters), "bfloat16"))
            steps, grad = [launches.split(rows, target, 0, 2 * filters, 2)], Rows(self._grad_parts, 4 * filters)
        part_pixels = round_up(ceil_div(pixels.total, parts), TILE_PIXELS)
        arrays = grad, self._weights.start if tile.reads else 0, self._sums.start, self._dots
        sharing = Fusing(*arrays, filters, depth, Divisor.of(self._steps), part_pixels, int(self._adds))
        kernel, self._adds = Kernel("backward.resample_fused", (corners, tile), self._bounds, tile.shared_bytes), True
        grid = ceil_div(pixels.total, part_pixels) * self._steps, 1
        slopes = Slopes(*moves_of(self.chunks.operation.taps, grads))
        arguments = samples, pixels, self.chunks.columns, image, sharing, slopes if tile.is_narrow else 0
        steps.append(Launch(kernel, grid, (self._bounds[0], 1), arguments))
        if any(grads.of_samples) and not tile.is_narrow:
            steps.append(self._finish_slopes(samples, pixels, slopes, next(filter(None, grads.of_samples))))
        return Opened(steps, self.chunks.columns, Operands(grads.input))

    def _finish_slopes(self, samples: Samples, pixels: Numbering, slopes: Slopes, some: View) -> Launch:
        """Return the launch of `finish_slopes`. A warp stores along the axis that is adjacent in `some` gradient."""
        chunks = self.chunks
        task_bits, tasks = 2 * (some.byte_strides[1] == some.item_bytes), samples.taps.value * samples.groups.value
        blocks = ceil_div(pixels.total << task_bits, THREADS)
        grid = blocks, smaller(ceil_div(4 * chunks.card.multiprocessors, blocks), ceil_div(tasks, 1 << task_bits))
        shares = samples.group_channels * self._tile.slots // self._tile.entries, task_bits
        arguments = samples, pixels, chunks.columns, self._dots, shares, slopes
        return Launch(Kernel("backward.finish_slopes", (chunks.corners,)), grid, (THREADS, 1), arguments)
