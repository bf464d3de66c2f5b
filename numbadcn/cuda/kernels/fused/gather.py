"""Runs a sampler to fill the tensor cores' left operand, in registers.

In a step, a quad (four lanes) holds eight vectors of each of two pixels: lane q has vectors q and q + 4.
Slots are resolved a round at a time, and are passed around the quad by shuffles. A lane resolves every
fourth slot for both pixels. If it `takes_one_pixel`, it resolves every second slot for that one: a warp then
reads offsets in longer runs, and needs fewer registers.
"""

from typing import Any, NamedTuple

from numba import cuda, int32

from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row, unrolled
from numbadcn.cuda.kernels.samplers.protocol import SamplerCode
from numbadcn.cuda.records.forward import STEP_BYTES, Sampler
from numbadcn.cuda.records.indexing import VECTOR_BYTES

_MANY_WORDS = 14  # of a sample; only a wide rule's have more


class Tables(NamedTuple):
    """Tables are a lane's local arrays, one for each stage of the pipeline."""

    requested: Any  # the offsets and masks of the next round
    resolved: Any  # the samples that this lane worked out for this round
    shared: Any  # the quad's samples for one step
    fetched: Any  # their corners


class Work(NamedTuple):
    source: Any
    depth: Any
    group: Any  # of the weights
    anchors: Any  # of the quad's two pixels
    first_step: Any  # of the block


class Gather(NamedTuple):
    """A gather is the functions that fill the left operand. In them a `row` is 0 or 1, for one of the quad's pixels."""

    table_words: tuple[int, int, int, int]
    anchor: Function
    begin: Function
    prepare: Function
    fetch: Function
    blend: Function


def build(code: SamplerCode, sampler: Sampler) -> Gather:
    widths, anchor, request, resolve, fetch, blend = code
    request_words, sample_words, fetched_words = widths
    take_request, take_sample, take_fetched = map(table_row, widths)
    shuffle = ptx.shuffle(sample_words)

    slot_vectors, step_slots = sampler.slot_bytes // VECTOR_BYTES, STEP_BYTES // sampler.slot_bytes
    takes_one_pixel = (code.holds_corners or sample_words > _MANY_WORDS) and step_slots == 1
    round_slots = 2 if takes_one_pixel else max(4, step_slots)
    round_steps, lane_samples = round_slots // step_slots, round_slots // 2
    shared_slots = slot_vectors > 1
    alternates = shared_slots and not sampler.planar
    has_spare, last_vector = sampler.spare_bytes > 0, slot_vectors - 1 - sampler.spare_bytes // VECTOR_BYTES

    @device
    def anchor_both(source: Value, pixels: Value) -> Value:
        return anchor(source, pixels[0]), anchor(source, pixels[1])

    @device
    def anchor_own(source: Value, pixels: Value) -> Value:
        own = anchor(source, pixels[1] if cuda.threadIdx.x & 1 else pixels[0])
        return own, own

    @device
    def slot_of(index: Value, step: Value) -> Value:
        """Return the slot of a lane's sample in the round that starts at `step`; `index % 2` is its pixel."""
        own = cuda.threadIdx.x >> 1 & 1 if takes_one_pixel else 4 * (index >> 1) + (cuda.threadIdx.x & 3)
        return int32(step * step_slots + own)

    @device
    def request_one(index: Value, tables: Value, work: Value, step: Value) -> None:
        source, depth, group, pixels, first_step = work
        slot = slot_of(index, first_step + step)
        put(tables.requested, request_words * index, request(source, depth, pixels[index & 1], group, slot))

    @device
    def resolve_one(index: Value, tables: Value, work: Value, step: Value) -> None:
        source, depth, group, pixels, first_step = work
        slot, requested = slot_of(index, first_step + step), take_request(tables.requested, index)
        put(tables.resolved, sample_words * index, resolve(source, depth, pixels[index & 1], group, slot, requested))

    request_round, resolve_round = unrolled(lane_samples, request_one), unrolled(lane_samples, resolve_one)

    @device
    def begin(tables: Value, work: Value) -> None:
        request_round(0, tables, work, 0)

    @device
    def first_vector() -> Value:
        """Return the lane's first vector. Odd quads start at q + 4, as L1 serves different banks at once."""
        return int32(cuda.threadIdx.x & (7 if alternates else 3))

    @device
    def sample_of(row: Value, tables: Value, step: Value, vector: Value) -> Value:
        """Return the sample that a `vector` of a quad's `row` belongs to, from the lane that resolved it."""
        slot = (step & round_steps - 1) * step_slots + vector // slot_vectors
        owner, index = (2 * slot + row, 0) if takes_one_pixel else (slot, row)
        return shuffle(take_sample(tables.resolved, index), (cuda.threadIdx.x & 28) + owner)

    @device
    def share_row(row: Value, tables: Value, step: Value) -> None:
        if shared_slots:
            first = sample_of(row, tables, step, first_vector())
            second = first if step_slots == 1 else sample_of(row, tables, step, first_vector() ^ 4)
        else:
            first, second = take_sample(tables.resolved, row), take_sample(tables.resolved, 2 + row)
        put(tables.shared, 2 * sample_words * row, first + second)

    @device
    def prepare(tables: Value, work: Value, step: Value, steps: Value) -> None:
        """Get a step's samples ready to fetch. If it starts a round, resolve that round and request the next.

        Shuffles queue behind every warp's loads, so they are done well before they are needed.
        """
        if (int32(step & round_steps - 1) == 0) & (int32(step) < steps):
            resolve_round(0, tables, work, step)
            request_round(0, tables, work, step + round_steps)
        share_row(0, tables, step)
        share_row(1, tables, step)

    @device
    def fetch_row(row: Value, tables: Value, source: Value) -> None:
        for half in range(2):
            sample, vector = take_sample(tables.shared, 2 * row + half), first_vector() ^ 4 * half
            own = min(vector % slot_vectors, last_vector) if has_spare else vector % slot_vectors
            put(tables.fetched, fetched_words * (2 * row + half), fetch(source, sample, own * VECTOR_BYTES))

    @device
    def blend_row(row: Value, columns: Value, tables: Value) -> None:
        """Fill `columns[row, half]` with vector q + 4 * half."""
        both = blend(take_fetched(tables.fetched, 2 * row)) + blend(take_fetched(tables.fetched, 2 * row + 1))
        put(columns, 8 * row, ptx.swap_vectors(both, first_vector() >> 2) if alternates else both)

    sizes = lane_samples * request_words, lane_samples * sample_words, 4 * sample_words, 4 * fetched_words
    return Gather(sizes, anchor_own if takes_one_pixel else anchor_both, begin, prepare, fetch_row, blend_row)
