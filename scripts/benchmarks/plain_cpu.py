"""3D and ragged convolution on the CPU, in float32."""

import functools
from collections.abc import Iterator

import torch

import numbadcn as nd
from benchmarks.common import (
    TOLERANCE,
    best_in_turn,
    best_ms,
    checked_error,
    host_scratch_mb,
    processor,
    times_table,
    versions,
)
from benchmarks.plain import BATCHES, VOLUMES, Batch, Volume, channels_last, flat

_briefly = functools.partial(best_ms, seconds=0.05)


def _measure_volume(volume: Volume) -> dict[str, float]:
    plain = volume._replace(input=(1, *volume.input[1:])).operands(torch.float32, "cpu")
    last, expected = list(map(channels_last, plain)), volume.peer(*plain).double()
    for operands in (last, plain):
        checked_error(volume.ours(*operands), expected, TOLERANCE[torch.float32])
    calls = [functools.partial(run, *each) for run in (volume.ours, volume.peer) for each in (last, plain)]
    times = best_in_turn(_briefly, calls)
    return {"numbadcn": times[0], "from NCDHW": times[1], "PyTorch": min(times[2:]), "PyTorch, NCDHW": times[3]}


def _measure_batch(case: Batch) -> dict[str, float]:
    calls = case.contestants(torch.float32, "cpu")
    checked_error(calls["numbadcn"]().data, flat(calls["loop"]()).double(), TOLERANCE[torch.float32])
    return dict(zip(("numbadcn", "loop"), best_in_turn(_briefly, [calls["numbadcn"], calls["loop"]]), strict=True))


def sections() -> Iterator[tuple[str, str]]:
    machine = f"{processor()}; {versions('numba', 'torch')}."
    for name, threads in (("one thread", 1), ("all cores", nd.get_num_threads())):
        nd.set_num_threads(threads)
        torch.set_num_threads(threads)
        volumes = times_table(
            {name: _measure_volume(volume) for name, volume in VOLUMES.items()}, ["PyTorch", "PyTorch, NCDHW"]
        )
        batches = times_table({name: _measure_batch(case) for name, case in BATCHES.items()}, [])
        yield f"cpu plain, {name}", f"{volumes}\n\n{batches}\n\n{threads} thread(s) of {machine}"
    volume = Volume((1, 32, 256, 256, 256), (32, 32, 3, 3, 3))
    arrays = [each.numpy() for each in volume.operands(torch.float32, "cpu")]
    yield (
        "cpu volume scratch",
        f"On the CPU, in float32 from NCDHW, it is {host_scratch_mb(lambda: volume.ours(*arrays))} MB.",
    )
