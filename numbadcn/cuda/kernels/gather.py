"""Runs a sampler to fill the tensor cores' left operand, in registers.

In a step, a quad (four lanes) holds eight chunks of each of two pixels: lane q has chunks q and q + 4.
Slots are resolved a round at a time, each lane taking every fourth for both pixels, and are passed
around the quad by shuffles.
"""

from numba import cuda, int32

from numbadcn.cuda.kernels import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row, unrolled
from numbadcn.cuda.kernels.sampling import SamplerCode
from numbadcn.cuda.records import CHUNK_BYTES, STEP_BYTES, Sampler


def build(code: SamplerCode, sampler: Sampler) -> tuple[tuple[int, int, int], Function, Function, Function, Function]:
    """The words in a thread's three tables, and four functions.

    They take `work`, which is (source, depth, group, the two anchored pixels, the block's first step), and
    `tables`, which are (requests, samples, fetched).
    """
    widths, _, request, resolve, fetch, blend = code
    request_words, sample_words, fetched_words = widths
    take_request, take_sample, take_fetched = map(table_row, widths)
    shuffle = ptx.shuffle(sample_words)

    slot_chunks, step_slots = sampler.slot_bytes // CHUNK_BYTES, STEP_BYTES // sampler.slot_bytes
    round_steps, lane_samples = max(4 // step_slots, 1), max(step_slots // 2, 2)
    shared_slots = slot_chunks > 1
    alternates = shared_slots and not sampler.planar

    @device
    def slot_of(index: Value, step: Value) -> Value:
        """The slot of a lane's sample in the round that starts at `step`; `index % 2` is its pixel."""
        return int32(step * step_slots + 4 * (index >> 1) + (cuda.threadIdx.x & 3))

    @device
    def request_one(index: Value, tables: Value, work: Value, step: Value) -> None:
        source, depth, group, pixels, first_step = work
        slot = slot_of(index, first_step + step)
        put(tables[0], request_words * index, request(source, depth, pixels[index & 1], group, slot))

    @device
    def resolve_one(index: Value, tables: Value, work: Value, step: Value) -> None:
        source, depth, group, pixels, first_step = work
        slot, requested = slot_of(index, first_step + step), take_request(tables[0], index)
        put(tables[1], sample_words * index, resolve(source, depth, pixels[index & 1], group, slot, requested))

    request_round, resolve_round = unrolled(lane_samples, request_one), unrolled(lane_samples, resolve_one)

    @device
    def begin(tables: Value, work: Value) -> None:
        request_round(0, tables, work, 0)

    @device
    def prepare(tables: Value, work: Value, step: Value, steps: Value) -> None:
        """If `step` starts a round, resolve that round and request the next."""
        if (int32(step & round_steps - 1) == 0) & (int32(step) < steps):
            resolve_round(0, tables, work, step)
            request_round(0, tables, work, step + round_steps)

    @device
    def first_chunk() -> Value:
        """L1 serves two quads at once if they read different banks, so odd quads start with chunk q + 4."""
        return int32(cuda.threadIdx.x & (7 if alternates else 3))

    @device
    def fetch_row(row: Value, tables: Value, source: Value, step: Value) -> None:
        chunk, other = first_chunk(), first_chunk() ^ 4
        if shared_slots:
            owner = (cuda.threadIdx.x & 28) + (step & round_steps - 1) * step_slots
            first = shuffle(take_sample(tables[1], row), owner + chunk // slot_chunks)
            second = first if step_slots == 1 else shuffle(take_sample(tables[1], row), owner + other // slot_chunks)
        else:
            first, second = take_sample(tables[1], row), take_sample(tables[1], 2 + row)
        put(tables[2], fetched_words * 2 * row, fetch(source, first, chunk % slot_chunks * CHUNK_BYTES))
        put(tables[2], fetched_words * (2 * row + 1), fetch(source, second, other % slot_chunks * CHUNK_BYTES))

    @device
    def blend_row(row: Value, columns: Value, tables: Value) -> None:
        both = blend(take_fetched(tables[2], 2 * row)) + blend(take_fetched(tables[2], 2 * row + 1))
        put(columns, 8 * row, ptx.swap_chunks(both, first_chunk() >> 2) if alternates else both)

    @device
    def fetch_step(tables: Value, work: Value, step: Value) -> None:
        fetch_row(0, tables, work[0], step)
        fetch_row(1, tables, work[0], step)

    @device
    def blend_step(columns: Value, tables: Value) -> None:
        """Fill `columns[row, half]` with chunk q + 4 * half of each of the two pixels."""
        blend_row(0, columns, tables)
        blend_row(1, columns, tables)

    sizes = lane_samples * request_words, lane_samples * sample_words, 4 * fetched_words
    return sizes, begin, prepare, fetch_step, blend_step
