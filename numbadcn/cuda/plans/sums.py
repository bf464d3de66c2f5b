"""Plans an operation that sums its samples over the taps: its forward pass, and its offsets' and mask's gradients."""

from numbadcn.core.formulas import larger, smaller
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.cuda.plans.chunks import Chunks, Numbering
from numbadcn.cuda.plans.finishing import copy_from_rows
from numbadcn.cuda.plans.layout import cut, in_rows, moves_of
from numbadcn.cuda.records.backward import THREADS, Columns, GroupSets, Rows, Samples, Slopes
from numbadcn.cuda.records.forward import FRAGMENT
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Divisor
from numbadcn.cuda.runtime.program import Kernel, Launch, Program, Step
from numbadcn.problems import Operands

_LINE_BYTES = 128  # of a pixel's groups that a block takes together
_PATCH_PIXELS = 128  # that a block takes at most, so that their samples share lines in L1
_BLOCKS_WANTED = 8  # on a multiprocessor
_MOST_PIXEL_BITS = 2
_QUAD = 4  # lanes, whose channels the tensor cores sum
_SLOPE_BLOCKS = {1: 3, 2: 2}  # that fit a multiprocessor, by the vectors that a thread holds
_BLOCKS = {32: 3, 64: 2}  # that fit a multiprocessor where 4 do not, by the bytes of the output that a thread sums


def _groups_in_a_set(groups: int, line_groups: int, teams: int) -> int:
    """Return how many offset groups a block takes: about those of a cache line, and so that the last set is full."""
    counts = range(1, min(2 * line_groups - 1, groups, teams) + 1)
    return min(counts, key=lambda count: round_up(groups, count) * max(line_groups / count, 1))


def _line_groups(chunks: Chunks) -> int:
    return ceil_div(_LINE_BYTES, chunks.unit * chunks.output.item_bytes)


def _shares(chunks: Chunks, pixels: int, lane_bits: int, pixel_bits: int = 0, slices: int = 1) -> tuple[int, GroupSets]:
    """Return the blocks for each slice of the channels, and their work, for teams that take 2**pixel_bits pixels."""
    total, wanted = chunks.operation.taps.groups, _BLOCKS_WANTED * chunks.card.multiprocessors
    groups = _groups_in_a_set(total, _line_groups(chunks), THREADS >> lane_bits)
    sets, teams = ceil_div(total, groups), (THREADS >> lane_bits) // groups
    runs = ceil_div(pixels, together := teams << pixel_bits)
    iterations = larger(smaller(_PATCH_PIXELS // together, runs * sets * slices // wanted), 1)
    return ceil_div(runs, iterations) * sets, GroupSets(Divisor.of(groups), Divisor.of(sets), teams, iterations)


def dots_by_mma(chunks: Chunks, lane_bits: int) -> bool:
    """Return whether the tensor cores can take the dot products of a team of 2**lane_bits lanes."""
    has_halves = chunks.output.item_bytes == 2 and 2 * chunks.width == VECTOR_BYTES
    return has_halves and 1 << lane_bits >= _QUAD and chunks.card.capability >= 80


def slopes(
    chunks: Chunks, samples: Samples, pixels: Numbering, rows: Columns, image: Rows, grads: Operands
) -> Launch | None:
    """Return the launch of `dot_taps`, or `None` unless a team can hold a group and has a tap for most of its lanes."""
    width, taps = chunks.width, chunks.operation.taps
    vectors = chunks.unit // width
    held = 2 if vectors > _QUAD else 1
    lane_bits = (ceil_div(vectors, held) - 1).bit_length()
    if not (chunks.operation.sums_taps and chunks.corners.is_one_quad and 1 << lane_bits <= min(taps.total, 32)):
        return None
    uses_mma = 1 << lane_bits == _QUAD and dots_by_mma(chunks, lane_bits)
    bounds = chunks.bounds(_SLOPE_BLOCKS[held])
    kernel = Kernel("backward.dot_taps", (chunks.corners, width, lane_bits, held, uses_mma), bounds)
    blocks, sets = _shares(chunks, pixels.total, lane_bits)
    targets = Slopes(*moves_of(taps, grads))
    return Launch(kernel, (blocks, 1), (THREADS, 1), (samples, pixels, rows, image, sets, targets))


def plan(chunks: Chunks) -> Program:
    """Plan the sums as rows of channels. An output in another layout is copied from those, a chunk at a time."""
    (taps, channels), output, width = chunks.operation[:2], chunks.output, chunks.width
    if not output.nbytes:
        return Program("direct", None, [], 0)
    row_bytes = 0 if in_rows(output) else round_up(channels, FRAGMENT) * output.item_bytes
    spare_bytes = ceil_div(channels, 16)  # so that a chunk's elements are counted in 32 bits
    chunks.lay_out(has_columns=False, reads_image=True, output_bytes=row_bytes or spare_bytes)
    copy_at = chunks.scratch.take(chunks.chunk_pixels * row_bytes)
    vectors, line_groups = chunks.unit // width, _line_groups(chunks)
    lane_bits = min((vectors - 1).bit_length(), 4)
    softmax, in_quads = taps.mask_activation == "softmax", chunks.corners.is_one_quad
    # Lanes that each find their own pixel's samples share a tap's arithmetic, but a thread then has more sums.
    # Two lanes lose by it where pixels straddle cache lines, unless they would have to share a softmax.
    straddles = lane_bits == 1 and taps.groups > line_groups and taps.groups % line_groups and not softmax
    pixel_bits = lane_bits if lane_bits <= _MOST_PIXEL_BITS and in_quads and not (taps.levels or straddles) else 0
    bounds = chunks.bounds(_BLOCKS.get(width * output.item_bytes << pixel_bits, 4), not in_quads)
    kernel = Kernel("forward.aggregate", (chunks.corners, width, softmax, lane_bits, pixel_bits), bounds)

    pitch, slices = row_bytes // output.item_bytes or channels, ceil_div(vectors, 1 << lane_bits)
    steps: list[Step] = [*chunks.first_steps]
    for chunk in chunks.cover:
        image, (samples, pixels) = chunks.image(chunk, steps), chunks.samples(chunk)
        blocks, sets = _shares(chunks, pixels.total, lane_bits, pixel_bits, slices)
        part = cut(output, chunk)
        rows = chunks.columns._replace(start=copy_at if row_bytes else part.start, pitch=pitch)
        steps.append(Launch(kernel, (blocks, slices), (THREADS, 1), (samples, pixels, rows, image, sets)))
        if row_bytes:
            steps.append(copy_from_rows(chunks.card, copy_at, row_bytes, part))
    return Program("direct", None, steps, chunks.scratch.nbytes)
