"""`grid_sample`, `splat` and RAFT's lookups, on one CPU thread."""

import time
from collections.abc import Iterator

import torch

from benchmarks import warps
from benchmarks.common import best_ms, processor, versions
from benchmarks.rules import Place


def processor_ms(step: warps.Step) -> float:
    start = time.process_time()
    step()
    return 1e3 * (time.process_time() - start)


def warm_microseconds(step: warps.Step) -> float:
    """Return the best of many calls in a row, as one short call would mostly show how cold the caches were."""
    return 1e3 * best_ms(step, 0.05)


PLACE = Place("cpu", torch.float32, processor_ms, [], rounds=5)

SMALL_USES = {
    "One digit": warps.Use((1, 1, 28, 28), (28, 28), ("grid",)),
    "Transformer of digits": warps.Use((64, 1, 28, 28), (28, 28), ("grid",)),
    "Transformer of thumbnails": warps.Use((32, 3, 32, 32), (32, 32), ("grid",)),
    "Depth map": warps.Use((1, 1, 256, 256), (256, 256), ("input", "grid")),
    "Grey frames": warps.Use((2, 1, 720, 1280), (720, 1280), ("grid",)),
    "Composed flows": warps.Use((4, 2, 128, 192), (128, 192), ("input", "grid")),
    "One photograph": warps.Use((1, 3, 224, 224), (224, 224), ("input", "grid")),
    "Points of a mask": warps.Use((2, 1, 256, 256), (1, 12544), ("input",), True),
    "Descriptors": warps.Use((1, 256, 60, 80), (1, 500), ("input",), True),
    "Narrow features": warps.Use((2, 8, 64, 64), (64, 64), ("input", "grid")),
}


def sections() -> Iterator[tuple[str, str]]:
    torch.set_num_threads(1)
    yield "grid_sample cpu", f"{warps.grid_table(PLACE, warps.USES)}\n\n{processor()}; {versions('numba', 'torch')}."
    small = warps.grid_table(PLACE._replace(clock=warm_microseconds), SMALL_USES)
    yield "grid_sample small cpu", f"{small}\n\nTimes are in microseconds."
    yield "raft cpu", warps.raft_table(PLACE._replace(rounds=2), {"Training": warps.RAFTS["Training"]})
    yield "splat cpu", warps.splat_table(PLACE._replace(rounds=3), warps.SPLATS, compiles=False)
