"""3D and ragged convolution on a GPU."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import numbadcn as nd
from benchmarks.common import TOLERANCE, checked_error, figure, table, times_table, versions
from benchmarks.gpu import device_us, scratch_mb
from benchmarks.plain import BATCHES, VOLUMES, Volume, channels_last, flat


def wall_us(call: Callable[[], Any], calls: int = 20) -> float:
    """The best of five runs of several calls, from an idle GPU to an idle GPU."""
    times = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times[1:]) / calls


def _ragged_table() -> str:
    kinds = {"TF32": (torch.float32, "tf32"), "float32": (torch.float32, None), "float16": (torch.float16, None)}
    runs = []
    for name, case in BATCHES.items():
        for kind, (dtype, precision) in kinds.items():
            torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = bool(precision), False
            calls = case.contestants(dtype, "cuda", precision=precision)
            checked_error(calls["numbadcn"]().data, flat(calls["exact"]()), 1e-3 if precision else TOLERANCE[dtype])
            runs.append((f"{name}, {kind}", precision, calls, wall_us(calls["numbadcn"]), wall_us(calls["loop"], 3)))
    rows = []
    for name, precision, calls, wall, loop in runs:  # once the profiler has run, every launch costs more
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = bool(precision), True
        ours, padded = device_us(calls["numbadcn"]), min(device_us(calls[key]) for key in calls if "padded" in key)
        rows.append([name, *map(figure, (ours, padded)), f"{padded / ours:.1f}x", *map(figure, (wall, loop))])
        rows[-1].append(f"{loop / wall:.1f}x")
    return table(["Case", "numbadcn", "padded cuDNN", "Speed", "numbadcn, wall", "loop, wall", "Speed"], rows)


def _item_sizes_table() -> str:
    batches = {
        "one of 1000x1600": [(1000, 1600)],
        "100,000 of 4x4": [(4, 4)] * 100_000,
        "one of 1000x1200 among 25,000 of 4x4": [(4, 4)] * 12_500 + [(1000, 1200)] + [(4, 4)] * 12_500,
    }
    rows, weight = [], torch.randn(32, 32, 3, 3, device="cuda").half()
    for name, sizes in batches.items():
        data = torch.randn(32 * 1_600_000, device="cuda").half()
        batch = nd.Ragged.from_lod(data, np.cumsum([(0, 0), *sizes], axis=0).T, 32)
        rows.append([name, figure(device_us(functools.partial(nd.var_conv2d, batch, weight)))])
    return table(["Items, 1.6 million pixels in all", "Microseconds"], rows)


def _measure(volume: Volume) -> dict[str, float]:
    plain = volume.operands(torch.float16, "cuda")
    last, expected = list(map(channels_last, plain)), volume.peer(*(each.float() for each in plain)).double()
    times = {}
    for name, operands, path in (("numbadcn", last, None), ("from NCDHW", plain, None), ("mma path", last, "mma")):
        checked_error(volume.ours(*operands, path=path), expected, TOLERANCE[torch.float16])
        times[name] = device_us(functools.partial(volume.ours, *operands, path=path))
    times["PyTorch"] = min(device_us(functools.partial(volume.peer, *each)) for each in (last, plain))
    return times | {
        "cuDNN alone": min(device_us(functools.partial(volume.convolve, *each[:2])) for each in (last, plain))
    }


def _scratch_table() -> str:
    rows, shape = [], (1, 32, 256, 256, 256)
    volumes = {
        "conv3d, 3x3x3": Volume(shape, (32, 32, 3, 3, 3)),
        "conv_transpose3d, 4x4x4 at stride 2": Volume(shape, (32, 8, 4, 4, 4), 2, transposed=True),
    }
    for name, volume in volumes.items():
        plain = volume.operands(torch.float16, "cuda")
        ways = (list(map(channels_last, plain)), None), (plain, None), (plain, "explicit")
        rows.append([name, *(scratch_mb(functools.partial(volume.ours, *each, path=path)) for each, path in ways)])
    return table(["Operation", "numbadcn", "from NCDHW", "explicit path"], rows)


def sections() -> Iterator[tuple[str, str]]:
    machine = (
        f"{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch')}, cuDNN {torch.backends.cudnn.version()}."
    )
    yield "gpu ragged", f"{_ragged_table()}\n\n{machine}"
    yield "gpu item sizes", _item_sizes_table()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    yield "gpu volumes", times_table({name: _measure(volume) for name, volume in VOLUMES.items()}, ["PyTorch"])
    yield "gpu volume scratch", _scratch_table()
