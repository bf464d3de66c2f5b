"""Inception-v4 on the CPU, and reading its `.wts` file."""

import copy
import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import numbadcn as nd
from benchmarks.common import TOLERANCE, best_ms, checked_error, figure, processor, table, versions
from benchmarks.inception import both_models
from benchmarks.plain import channels_last

# In a new process, with the imports that reading sets off. The first run may compile the parser.
_READ = """
import hashlib, pathlib, re, sys, time
import numbadcn
start = time.perf_counter()
hashlib.file_digest(open(sys.argv[1], "rb"), "sha256")
middle = time.perf_counter()
numbadcn.formats.read_weights(sys.argv[1])
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(middle - start, time.perf_counter() - middle, int(peak) * 1024 / 1e6)
"""


def _reading(state: dict[str, torch.Tensor]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        nd.formats.write_wts(path := Path(folder, "inception.wts"), state)
        for _ in range(2):
            printed = subprocess.check_output([sys.executable, "-c", _READ, path], cwd=Path(nd.__file__).parent.parent)
        hashing, reading, peak = map(float, printed.split())
        row = (
            figure(path.stat().st_size / 1e6),
            f"{reading:.2f}",
            f"{hashing:.2f}",
            f"{reading / hashing:.1f}",
            figure(peak),
        )
    return table(["File, MB", "Reading, s", "SHA-256, s", "Ratio", "Peak memory of the process, MB"], [row])


@torch.no_grad()
def sections() -> Iterator[tuple[str, str]]:
    (peer, ours), images, rows = both_models(), torch.randn(1, 3, 299, 299), []
    checked_error(ours(images), copy.deepcopy(peer).double()(images.double()), TOLERANCE[torch.float32])
    last = copy.deepcopy(peer).to(memory_format=torch.channels_last)
    cores = nd.get_num_threads()
    for threads in sorted({1, 2, 4, cores} & set(range(cores + 1))):
        nd.set_num_threads(threads)
        torch.set_num_threads(threads)
        calls = (ours, images), (peer, images), (last, channels_last(images))
        times = [best_ms(functools.partial(*call), 1) for call in calls]
        rows.append([str(threads), *map(figure, times), f"{times[0] / min(times[1:]):.2f}"])
    times_table = table(["Threads", "numbadcn", "timm", "timm, channels-last", "Ours over the better"], rows)
    yield "cpu inception", f"{times_table}\n\n{processor()}; {versions('numba', 'torch', 'timm')}."
    yield "wts", _reading(peer.state_dict())
