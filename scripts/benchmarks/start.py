"""Times the import, and a first call with an empty cache and with a full one."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numbadcn as nd
from benchmarks.common import processor, table

_PROGRAM = """
import sys, time
start = time.perf_counter()
import numbadcn
imported = time.perf_counter() - start
import torch
dtype = torch.float16 if sys.argv[1] == "cuda" else torch.float32
shapes = (1, 64, 128, 128), (1, 18, 128, 128), (64, 64, 3, 3)
operands = [torch.ones(shape, dtype=dtype, device=sys.argv[1]) for shape in shapes]
start = time.perf_counter()
numbadcn.deform_conv2d(*operands, padding=1).cpu()
print(imported, time.perf_counter() - start)
"""


def sections() -> Iterator[tuple[str, str]]:
    rows = []
    for backend in ["cpu"] + ["cuda"] * nd.cuda_available():
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"NUMBADCN_CACHE_DIR": cache, "NUMBA_CACHE_DIR": cache}
            command, root = [sys.executable, "-c", _PROGRAM, backend], Path(nd.__file__).parent.parent
            cold, warm = (subprocess.check_output(command, env=environment, cwd=root).split() for _ in range(2))
        rows.append([backend, *(f"{float(seconds):.2f}" for seconds in (warm[0], cold[1], warm[1]))])
    header = ["Backend", "Import", "First call, empty cache", "First call, later process"]
    yield "start", f"{table(header, rows)}\n\n{processor()}."
