"""`grid_sample`, `splat` and RAFT's lookups, on one CPU thread."""

import time
from collections.abc import Iterator

import torch

from benchmarks import warps
from benchmarks.common import processor, versions
from benchmarks.rules import Place


def processor_ms(step: warps.Step) -> float:
    start = time.process_time()
    step()
    return 1e3 * (time.process_time() - start)


PLACE = Place("cpu", torch.float32, processor_ms, [], rounds=5)


def sections() -> Iterator[tuple[str, str]]:
    torch.set_num_threads(1)
    yield "grid_sample cpu", f"{warps.grid_table(PLACE, warps.USES)}\n\n{processor()}; {versions('numba', 'torch')}."
    yield "raft cpu", warps.raft_table(PLACE._replace(rounds=2), {"Training": warps.RAFTS["Training"]})
    yield "splat cpu", warps.splat_table(PLACE._replace(rounds=3), warps.SPLATS, compiles=False)
