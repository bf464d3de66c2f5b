"""`numbadcn bench` prints the time of each layer of an ONNX file, and of the whole."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

import numbadcn as nd
from numbadcn.core.arrays import gpu_library_for, library_of
from numbadcn.core.arrays.base import GpuLibrary
from numbadcn.core.geometry import whole_number
from numbadcn.core.specs import Shape, Spec
from numbadcn.core.waiting import imported
from numbadcn.layers import _timing
from numbadcn.problems import Grid, Pooling
from numbadcn.problems.elementwise import IDENTITY, Elementwise
from numbadcn.problems.network import Call


def _shapes(model: nd.layers.OnnxModel, batch: int, size: Sequence[int]) -> list[Shape]:
    """Return each input's shape. The sides that the file leaves open are those of `size`, in order."""
    most = max(shape[1:].count(None) for shape in model.input_shapes)
    if len(size) != most:
        raise ValueError(f"--size has {len(size)} numbers; expected {most}, for the open sides in {model!r}")
    shapes = []
    for shape in model.input_shapes:
        given = (whole_number("--size", each, least=1) for each in size[most - shape[1:].count(None) :])
        shapes.append((whole_number("--batch", batch, least=1), *(side or next(given) for side in shape[1:])))
    return shapes


def _kind(call: Call) -> str:
    problem, weight = call.problem, getattr(call.operands.weight, "spec", None)
    if isinstance(problem, Elementwise):
        return "copy" if problem.function == IDENTITY else "elementwise"
    if isinstance(problem, Pooling):
        return "max pool" if problem.largest else "mean pool"
    if not weight:
        return "sample"
    kind = ("transposed" if problem.transposed else "convolution") if isinstance(problem, Grid) else "deformable"
    return f"{kind} {'x'.join(map(str, weight.shape[2:]))}" + " + residual" * bool(call.operands.residual)


def _print_table(times: Sequence[tuple[Call, float]], whole: float) -> None:
    total = sum(seconds for _, seconds in times)
    rows = [("Layer", "Kind", "Output", "ms", "Share")]
    for call, seconds in times:
        shape = "x".join(map(str, call.output.spec.shape))
        rows.append((call.name, _kind(call), shape, f"{1e3 * seconds:.3f}", f"{seconds / total:.1%}"))
    rows += [("Sum of the layers", "", "", f"{1e3 * total:.3f}", ""), ("Whole", "", "", f"{1e3 * whole:.3f}", "")]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<<<>>", widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())


def run(path: Path, batch: int, size: Sequence[int], dtype: str, backend: str) -> None:
    try:
        model = nd.layers.from_onnx(path)
    except ImportError as error:
        raise RuntimeError(error) from None
    random, inputs = np.random.default_rng(0), []
    for shape in _shapes(model, batch, size):
        inputs.append(Spec.dense(shape, dtype, channels_last=len(shape) > 3).empty())
        inputs[-1][...] = random.standard_normal(shape, np.float32)
    if backend == "cuda":
        place = imported("numbadcn.cuda.runtime.driver").gpu(0).card.architecture  # or it says what is missing
        library = cast(GpuLibrary, gpu_library_for(library_of("input", inputs[0])))
        times = _timing.on_a_gpu(model, [library.from_numpy(each, library.current_device()) for each in inputs])
    else:
        place, times = f"{nd.get_num_threads()} CPU thread(s)", _timing.on_the_cpu(model, inputs)
    print(f"{path}: {dtype} {', '.join(str(each.shape) for each in inputs)} on {place}")
    _print_table(*times)
