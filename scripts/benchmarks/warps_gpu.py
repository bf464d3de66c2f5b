"""`grid_sample`, `splat` and RAFT's lookups, on the GPU."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import warps
from benchmarks.common import versions
from benchmarks.gpu import device_us
from benchmarks.rules import Place

PLACE = Place("cuda", torch.float32, device_us, [])


def peak_mb(step: warps.Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def sections() -> Iterator[tuple[str, str]]:
    cases = *warps.USES.values(), *warps.SPLATS, warps.RAFTS["Training"]
    with ThreadPoolExecutor(len(cases)) as threads:  # so that the kernels are built side by side
        list(threads.map(lambda case: case.build(PLACE.device), cases))
    machine = f"{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch')}."
    yield "grid_sample gpu", f"{warps.grid_table(PLACE, warps.USES)}\n\n{machine}"
    yield (
        "raft gpu",
        warps.raft_table(PLACE._replace(clock=functools.partial(device_us, calls=1)), warps.RAFTS, peak_mb),
    )
    yield "splat gpu", warps.splat_table(PLACE, warps.SPLATS, compiles=True)
