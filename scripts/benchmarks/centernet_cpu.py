"""Times CenterNet's ONNX files on the CPU beside onnxruntime, and the way from a new process to the first result."""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnxruntime
import torch

import numbadcn as nd
from benchmarks.centernet import NETWORKS, detector, export
from benchmarks.common import best_in_turn, best_ms, checked_error, figure, processor, table, versions

SIDE = 256
_TOLERANCE = 5e-5  # between two programs in float32, through 60 layers
_FIRST_RESULT = f"""
import sys, numpy, numbadcn
numbadcn.layers.from_onnx(sys.argv[1])(numpy.zeros((1, 3, {SIDE}, {SIDE}), "float32"), backend="cpu")
"""


def both_ms(path: Path, threads: int) -> list[float]:
    nd.set_num_threads(threads)
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = threads
    session, images = onnxruntime.InferenceSession(path, options), torch.randn(1, 3, SIDE, SIDE).numpy()
    ours = functools.partial(nd.layers.from_onnx(path), images, backend="cpu")
    theirs = functools.partial(session.run, None, {session.get_inputs()[0].name: images})
    for pair in zip(ours(), theirs(), strict=True):
        checked_error(*map(torch.tensor, pair), _TOLERANCE)
    return best_in_turn(best_ms, [ours, theirs])


def sections() -> Iterator[tuple[str, str]]:
    counts, rows, starts = sorted({1, nd.get_num_threads()}), [], []
    for name in NETWORKS:
        with tempfile.TemporaryDirectory() as folder:
            path = export(detector(name), Path(folder, "model.onnx"), SIDE)
            for threads in counts:
                ours, theirs = both_ms(path, threads)
                rows.append([name, str(threads), figure(ours), figure(theirs), f"{theirs / ours:.2f}x"])
            command, root = [sys.executable, "-c", _FIRST_RESULT, path], Path(nd.__file__).parent.parent
            starts.append(
                f"{best_ms(functools.partial(subprocess.check_call, command, cwd=root)) / 1e3:.1f} s for {name}"
            )
    first = f"With a warm cache, a new process takes {' and '.join(starts)}, from its start to its end after one image."
    times = table(["Network", "Threads", "numbadcn", "onnxruntime", "Speed"], rows)
    yield "centernet cpu", f"{times}\n\n{first}\n\n{processor()}; {versions('numba', 'onnx', 'onnxruntime')}."
