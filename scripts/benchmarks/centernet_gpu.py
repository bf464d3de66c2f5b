"""Times CenterNet's networks from their ONNX files as CUDA graphs, also without each plan that only layers have."""

import contextlib
import copy
import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import numbadcn as nd
from benchmarks.centernet import NETWORKS, detector, export
from benchmarks.common import checked_error, figure, table, versions
from benchmarks.plain import channels_last
from benchmarks.plain_gpu import wall_us
from numbadcn.cuda.plans import grid
from numbadcn.cuda.plans.paths import rows

SIDE, BATCHES = 512, (1, 16)
TOLERANCE = 1e-2  # up to 60 layers round to float16, and a third of them move the next one's samples

_FIRST_RESULT = """
import sys, time
start = time.perf_counter()
import cupy
images = cupy.zeros((1, int(sys.argv[2]), int(sys.argv[2]), 3), "float16").transpose(0, 3, 1, 2)
middle = time.perf_counter()
import numbadcn
numbadcn.layers.from_onnx(sys.argv[1])(images)[0].get()
print(f"{time.perf_counter() - middle:.1f} s, after {middle - start:.1f} s for CuPy and CUDA to start")
"""

_merging = grid._for_merged_phases
WITHOUT = {
    "Without joined rows": lambda: mock.patch.object(rows, "joined", lambda _: None),
    "Without merged depthwise phases": lambda: mock.patch.object(
        grid, "_for_merged_phases", lambda whole, cores, path: _merging(whole, cores, path) if cores else None
    ),
}


class Case(NamedTuple):
    name: str
    peer: torch.nn.Module  # in float32
    ours: nd.layers.Layer
    images: torch.Tensor
    expected: Sequence[torch.Tensor]

    def error(self, results: Sequence[torch.Tensor], tolerance: float = TOLERANCE) -> float:
        return max(checked_error(*pair, tolerance) for pair in zip(results, self.expected, strict=True))

    def timed(self) -> tuple[float, float]:
        """Return the microseconds and the error of our graph, planned anew."""
        graph = nd.layers.Model(start := nd.layers.Input(), self.ours(start)).capture(self.images)
        error = self.error(graph(self.images))
        return wall_us(functools.partial(graph, self.images), 20), error


def cases() -> Iterator[Case]:
    torch.backends.cudnn.allow_tf32 = False
    for name in NETWORKS:
        with tempfile.TemporaryDirectory() as folder:
            ours = nd.layers.from_onnx(export(model := detector(name), Path(folder, "model.onnx"), SIDE))
        peer = copy.deepcopy(model).cuda()
        for batch in BATCHES:
            images = channels_last(torch.randn(batch, 3, SIDE, SIDE).cuda().half())
            yield Case(f"{name}, {batch}", peer, ours, images, peer(images.float().contiguous()))


def machine() -> str:
    return f"{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch', 'torchvision')}."


def _first_result(name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-c",
            _FIRST_RESULT,
            export(detector(name), Path(folder, "model.onnx"), SIDE),
            str(SIDE),
        ]
        return subprocess.check_output(command, cwd=Path(nd.__file__).parent.parent, text=True).strip()


def sections() -> Iterator[tuple[str, str]]:
    found = []
    for case in cases():
        times = []
        for switch in (contextlib.nullcontext, *WITHOUT.values()):
            with switch():
                times.append(case.timed())
        found.append([case.name, *(figure(time) for time, _ in times), f"{times[0][1]:.1e}"])
        print(*found[-1], flush=True)
    yield "centernet gpu", f"{table(['Network, batch', 'numbadcn', *WITHOUT, 'Error'], found)}\n\n{machine()}"
    yield "centernet start", f"With a warm cache, a new process has DLA-34's first result in {_first_result('DLA-34')}."
