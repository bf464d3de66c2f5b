"""Has threads take pixels through the backward pass's stages, in either of two ways that give the same bits.

In `work_together` they share each stage of one chunk, wait for one another and pass columns from core to core.
In `work_apart` each takes whole slices of the batch, or bands, through every stage alone, with its own buffers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numbadcn.core.geometry import ceil_div
from numbadcn.cpu.backward.stages import SCRATCH_BYTES, Chunk, Part, Shared, count_tiles
from numbadcn.cpu.runtime import atomics
from numbadcn.cpu.runtime.compiler import helper, hold
from numbadcn.cpu.runtime.threads import MOST_COST, Kernel
from numbadcn.cpu.runtime.vectors import TILE, Value, call, pointer


class Stage(NamedTuple):
    """A stage is a kernel with its units of work: so many for each tile, or else a fixed number."""

    kernel: Kernel
    tile_units: int
    fixed_units: int
    pixel_cost: int


class _Queue(NamedTuple):
    """A queue tells workers what to do, through the addresses and lengths of some tables of int64."""

    chunks: int  # a `Chunk` for each worker
    chunk_pixels: int
    stages: int  # rows of a body's address and its two kinds of unit
    stage_count: int
    parts: int
    part_count: int
    taken: int  # the address of a count of parts


@helper
def _cut(part: Value, given: Value, done: Value, most: Value) -> Value:
    """Return at `most` so many of the pixels that follow a part's first `done`, which are whole tiles."""
    grad_bias = part.grad_bias + done // TILE * given.bias_bytes
    pixels, fresh = min(part.pixels - done, most), 0 if done else part.fresh
    return Part(
        part.first_pixel + done, pixels, part.grad_weights, fresh, grad_bias, part.sums, part.span, part.carries
    )


@Kernel
def _work_alone(
    like: Value, chunk: Value, part: Value, given: Value, queue: Value, scratch: Value, worker: Value, _: Value
) -> None:
    """Take parts from the queue through every stage. `chunk` and `part` only give the types of the queue's rows."""
    own, number = pointer(chunk, queue.chunks)[worker], atomics.add(queue.taken, 1)
    while number < queue.part_count:
        whole = pointer(part, queue.parts)[number]
        for done in range(0, whole.pixels, queue.chunk_pixels):
            piece = _cut(whole, given, done, queue.chunk_pixels)
            held = hold((like, own, piece, given))
            for stage in range(queue.stage_count):
                row = pointer(worker, queue.stages + 24 * stage)
                task, tile_units, fixed_units = row[0], row[1], row[2]
                call(task, (held, scratch, 0, count_tiles(piece) * tile_units + fixed_units))
        number = atomics.add(queue.taken, 1)


def work_apart(
    like: np.floating, chunks: Sequence[Chunk], step: int, parts: Sequence[Part], given: Shared, stages: list[Stage]
) -> None:
    """Give whole `parts` to workers, each with a chunk of `step` pixels. No two parts may add to the same sums."""
    arguments, workers = (like, chunks[0], parts[0], given), len(chunks)
    buffers = np.array(chunks, np.int64)
    steps = np.array([(stage.kernel.address(arguments), *stage[1:3]) for stage in stages], np.int64)
    parts = sorted(parts, key=lambda part: -part.pixels)  # so that the workers end together
    cost = step * sum(stage.pixel_cost for stage in stages) * ceil_div(len(parts), workers)
    most = step * max(int(MOST_COST / cost), 1)
    for done in range(0, parts[0].pixels, most):
        rows = np.array([_cut(part, given, done, most) for part in parts if done < part.pixels], np.int64)
        taken = np.zeros(1, np.int64)
        tables = buffers.ctypes.data, step, steps.ctypes.data, len(steps), rows.ctypes.data, len(rows)
        _work_alone.parallel_for((*arguments, _Queue(*tables, taken.ctypes.data)), workers, MOST_COST, SCRATCH_BYTES)


def work_together(
    like: np.floating, chunk: Chunk, step: int, parts: Sequence[Part], given: Shared, stages: list[Stage]
) -> None:
    """Have all threads share each stage of the `parts`, in one `chunk` that holds `step` pixels."""
    for part in parts:
        for done in range(0, part.pixels, step):
            piece = _cut(part, given, done, step)
            for kernel, tile_units, fixed_units, pixel_cost in stages:
                units = ceil_div(piece.pixels, TILE) * tile_units + fixed_units
                kernel.parallel_for(
                    (like, chunk, piece, given), units, piece.pixels * pixel_cost / units, SCRATCH_BYTES
                )
