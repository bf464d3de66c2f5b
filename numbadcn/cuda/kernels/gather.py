"""Runs a sampler to fill the tensor cores' left operand, in registers.

In a step, a quad (four lanes) holds eight chunks of each of two pixels: lane q has chunks q and q + 4.
Slots are resolved a round at a time, each lane taking every fourth for both pixels, and passed
around the quad by shuffles.
"""

import importlib

from numba import cuda, int32

from numbadcn.cuda.kernels import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, table_row
from numbadcn.cuda.records import CHUNK_BYTES, STEP_BYTES, Sampler


@device
def put(table: Value, index: Value, words: Value) -> None:
    for word in range(len(words)):
        table[index, word] = words[word]


def build(dtype: str, sampler: Sampler) -> tuple[int, int, int, Function, Function, Function]:
    """The steps in a round, a lane's samples in a round, the words in a sample, and three functions."""
    module = importlib.import_module(f"numbadcn.cuda.kernels.{sampler.name}")
    words, request, resolve, fetch = module.build(dtype, sampler.slot_bytes, *sampler.config)
    slot_chunks, step_slots = sampler.slot_bytes // CHUNK_BYTES, STEP_BYTES // sampler.slot_bytes
    lane_slots = max(step_slots // 4, 1)
    round_steps = 4 * lane_slots // step_slots
    shared_slots = slot_chunks > 1
    shuffle, take = ptx.shuffle(words), table_row(words)

    @device
    def request_round(requests: Value, source: Value, depth: Value, pixels: Value, group: Value, step: Value) -> None:
        for turn in range(lane_slots):
            slot = int32(step * step_slots + 4 * turn + (cuda.threadIdx.x & 3))
            for row in range(2):
                put(requests, 2 * turn + row, request(source, depth, pixels[row], group, slot))

    @device
    def resolve_round(
        samples: Value, requests: Value, source: Value, depth: Value, pixels: Value, group: Value, step: Value
    ) -> None:
        for turn in range(lane_slots):
            slot = int32(step * step_slots + 4 * turn + (cuda.threadIdx.x & 3))
            for row in range(2):
                index = 2 * turn + row
                put(samples, index, resolve(source, depth, pixels[row], group, slot, requests[index]))

    @device
    def gather(columns: Value, samples: Value, source: Value, step_of_round: Value) -> None:
        """Fill `columns[word, half, row]`: a word of chunk q + 4 * half, of one of the two pixels."""
        lane = cuda.threadIdx.x & 31
        # L1 serves two quads at once if they read different banks, so odd quads start with the far half.
        swapped = lane >> 2 & 1 if shared_slots else 0
        near, far = (lane & 3) + 4 * swapped, (lane & 3) + 4 - 4 * swapped
        owner = (lane & 28) + step_of_round * step_slots
        for row in range(2):
            if shared_slots:
                first = shuffle(take(samples, row), owner + near // slot_chunks)
                second = first if step_slots == 1 else shuffle(take(samples, row), owner + far // slot_chunks)
            else:
                first, second = take(samples, row), take(samples, 2 + row)
            a = fetch(source, first, near % slot_chunks * CHUNK_BYTES)
            b = fetch(source, second, far % slot_chunks * CHUNK_BYTES)
            for word in range(4):
                columns[word, 0, row] = b[word] if swapped else a[word]
                columns[word, 1, row] = a[word] if swapped else b[word]

    return round_steps, 2 * lane_slots, words, request_round, resolve_round, gather
