"""Plans the forward pass of an operation that sums its samples over the taps."""

from numbadcn.core.formulas import larger, smaller
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.cuda.plans.chunks import Chunks
from numbadcn.cuda.plans.finishing import copy_from_rows
from numbadcn.cuda.plans.layout import cut, in_rows
from numbadcn.cuda.records.backward import THREADS, GroupSets
from numbadcn.cuda.records.forward import FRAGMENT
from numbadcn.cuda.records.indexing import Divisor
from numbadcn.cuda.runtime.program import Kernel, Launch, Program, Step

_LINE_BYTES = 128  # of a pixel's groups that a block takes together
_PATCH_PIXELS = 128  # that a block takes at most, so that their samples share lines in L1
_BLOCKS_WANTED = 8  # on a multiprocessor
_MOST_PIXEL_BITS = 2
_BLOCKS = {32: 3, 64: 2}  # that fit a multiprocessor where 4 do not, by the bytes of the output that a thread sums


def _groups_in_a_set(groups: int, line_groups: int, teams: int) -> int:
    """Return how many offset groups a block takes: about those of a cache line, and so that the last set is full."""
    counts = range(1, min(2 * line_groups - 1, groups, teams) + 1)
    return min(counts, key=lambda count: round_up(groups, count) * max(line_groups / count, 1))


def plan(chunks: Chunks) -> Program:
    """Plan the sums as rows of channels. An output in another layout is copied from those, a chunk at a time."""
    (taps, channels), output, width = chunks.operation[:2], chunks.output, chunks.width
    if not output.nbytes:
        return Program("direct", None, [], 0)
    row_bytes = 0 if in_rows(output) else round_up(channels, FRAGMENT) * output.item_bytes
    spare_bytes = ceil_div(channels, 16)  # so that a chunk's elements are counted in 32 bits
    chunks.lay_out(has_columns=False, reads_image=True, output_bytes=row_bytes or spare_bytes)
    copy_at = chunks.scratch.take(chunks.chunk_pixels * row_bytes)
    vectors, line_groups = chunks.unit // width, ceil_div(_LINE_BYTES, chunks.unit * output.item_bytes)
    lane_bits = min((vectors - 1).bit_length(), 4)
    softmax, in_quads = taps.mask_activation == "softmax", chunks.corners.is_one_quad
    # Lanes that each find their own pixel's samples share a tap's arithmetic, but a thread then has more sums.
    # Two lanes lose by it where pixels straddle cache lines, unless they would have to share a softmax.
    straddles = lane_bits == 1 and taps.groups > line_groups and taps.groups % line_groups and not softmax
    pixel_bits = lane_bits if lane_bits <= _MOST_PIXEL_BITS and in_quads and not (taps.levels or straddles) else 0
    bounds = chunks.bounds(_BLOCKS.get(width * output.item_bytes << pixel_bits, 4), not in_quads)
    kernel = Kernel("forward.aggregate", (chunks.corners, width, softmax, lane_bits, pixel_bits), bounds)

    groups = _groups_in_a_set(taps.groups, line_groups, THREADS >> lane_bits)
    group_sets, slices = ceil_div(taps.groups, groups), ceil_div(vectors, 1 << lane_bits)
    together = (teams := (THREADS >> lane_bits) // groups) << pixel_bits

    pitch = row_bytes // output.item_bytes or channels
    steps: list[Step] = [*chunks.first_steps]
    for chunk in chunks.cover:
        image, (samples, pixels) = chunks.image(chunk, steps), chunks.samples(chunk)
        runs, wanted = ceil_div(pixels.total, together), _BLOCKS_WANTED * chunks.card.multiprocessors
        iterations = larger(smaller(_PATCH_PIXELS // together, runs * group_sets * slices // wanted), 1)
        part = cut(output, chunk)
        rows = chunks.columns._replace(start=copy_at if row_bytes else part.start, pitch=pitch)
        arguments = (
            samples,
            pixels,
            rows,
            image,
            GroupSets(Divisor.of(groups), Divisor.of(group_sets), teams, iterations),
        )
        steps.append(Launch(kernel, (ceil_div(runs, iterations) * group_sets, slices), (THREADS, 1), arguments))
        if row_bytes:
            steps.append(copy_from_rows(chunks.card, copy_at, row_bytes, part))
    return Program("direct", None, steps, chunks.scratch.nbytes)
