"""Plans `resample_window`, which takes the place of `scatter` and `resample` for narrow groups in half precision."""

from numbadcn.core.formulas import recomputed, smaller
from numbadcn.core.geometry import ceil_div
from numbadcn.cuda.plans.backward.scatter import Scatter
from numbadcn.cuda.plans.chunks import Chunks, Numbering
from numbadcn.cuda.plans.layout import moves_of
from numbadcn.cuda.records.backward import WINDOW_BYTES, WINDOW_THREADS, Columns, Rows, Samples, Slopes, Tiles
from numbadcn.cuda.records.indexing import STRIP_WIDTH, Divisor
from numbadcn.cuda.runtime.program import Clear, Kernel, Launch
from numbadcn.problems import Operands

_MOST_TAPS = 32  # more would leave a term too few bits
_MOST_TERM_BITS = 22  # of those that the kernel can round
_LEAST_L1_BYTES = 32 * 2**10  # of shared memory that the window leaves
# Nanoseconds on an H200: a block's start and end; a tap at all its threads; and, by a group's channels, a sample
# in the two kernels on one multiprocessor.
_BLOCK_NS, _TAP_NS, _SAMPLE_NS = 7000, 1470, {8: 6.3, 16: 9.2}


def _suits(chunks: Chunks, scatter: Scatter) -> bool:
    corners, operation = chunks.corners, chunks.operation
    narrow = chunks.output.item_bytes == 2 and chunks.width == 8 and operation.group_channels in _SAMPLE_NS
    fits = operation.taps.total <= _MOST_TAPS and chunks.card.shared_bytes >= WINDOW_BYTES + _LEAST_L1_BYTES
    return narrow and fits and corners.is_image and corners.cells.total == 1 and not scatter.accumulation.limbs


@recomputed
def _fastest_cut(height: int, width: float, part_blocks: int, taps: int, multiprocessors: int) -> tuple[float, int]:
    """Return the kernel's least nanoseconds for strips of this size, and into how many parts they are then cut."""

    def nanoseconds(parts: int) -> float:
        turns = max(height * width / parts / (WINDOW_THREADS // 4), 1)
        return ceil_div(parts * part_blocks, multiprocessors) * (_BLOCK_NS + turns * taps * _TAP_NS)

    parts = min(ceil_div(height, STRIP_WIDTH), ceil_div(height, STRIP_WIDTH // 2), key=nanoseconds)
    return nanoseconds(parts), parts


def launch(
    chunks: Chunks,
    scatter: Scatter,
    samples: Samples,
    pixels: Numbering,
    columns: Columns,
    image: Rows,
    grads: Operands,
) -> list[Launch | Clear]:
    """Return the steps for one chunk, or none unless the kernel suits it and should be faster."""
    if not _suits(chunks, scatter):
        return []
    (_, height, width), taps, multiprocessors = samples.out_size, samples.taps.value, chunks.card.multiprocessors
    strips, sets = ceil_div(width, STRIP_WIDTH), ceil_div(chunks.operation.channels, 32)
    part_blocks = pixels.total // (height * width) * strips * sets

    nanoseconds, parts = _fastest_cut(height, width / strips, part_blocks, taps, multiprocessors)
    apart_ns = pixels.total * taps * samples.groups.value * _SAMPLE_NS[samples.group_channels] / multiprocessors
    if not chunks.card.select("window", nanoseconds <= apart_ns):
        return []
    rows, slopes = ceil_div(height, parts), grads.of_samples
    limit_bits = smaller(31 - (rows * STRIP_WIDTH * taps).bit_length(), _MOST_TERM_BITS)
    tiles = Tiles(rows, Divisor.of(parts), Divisor.of(strips), Divisor.of(sets), limit_bits)
    config = chunks.corners, scatter.accumulation, samples.group_channels // 16, any(slopes), bool(grads.weight)
    kernel = Kernel("backward.resample_window", config, (WINDOW_THREADS, 1), WINDOW_BYTES)
    arguments, rest = (samples, pixels, columns, image), (tiles, Slopes(*moves_of(chunks.operation.taps, grads)))
    shape = (parts * part_blocks, 1), (WINDOW_THREADS, 1)
    return scatter.summing(lambda totals: Launch(kernel, *shape, (*arguments, totals, *rest)))
