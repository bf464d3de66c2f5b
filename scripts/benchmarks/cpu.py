"""CPU speed and scratch, in float32 from contiguous NCHW."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchvision
from onnx import helper

import numbadcn as nd
from benchmarks.common import (
    TOLERANCE,
    Layer,
    best_ms,
    checked_error,
    exact,
    host_scratch_mb,
    processor,
    table,
    times_table,
    versions,
)

LAYERS = [
    Layer(1, 64, 64, 128, 128),
    Layer(1, 128, 128, 64, 64),
    Layer(1, 256, 256, 50, 76),
    Layer(1, 512, 256, 16, 16),
    Layer(1, 64, 64, 90, 160, 8),
]


def onnxruntime_call(layer: Layer, operands: dict[str, Any], threads: int) -> Callable[[], torch.Tensor]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    feeds = {name: operands[name].numpy() for name in ("input", "weight", "offset", "mask")}
    attributes = {"pads": [operands["padding"]] * 4, "offset_group": layer.offset_groups}
    node = helper.make_node("DeformConv", ["input", "weight", "offset", "", "mask"], ["output"], **attributes)
    ends = [[helper.make_tensor_value_info(name, 1, None) for name in names] for names in (feeds, ["output"])]
    model = helper.make_model(
        helper.make_graph([node], "layer", *ends), opset_imports=[helper.make_opsetid("", 19)], ir_version=9
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: torch.from_numpy(session.run(None, feeds)[0])


def _measure(layer: Layer, threads: int) -> dict[str, float]:
    operands = layer.operands(torch.float32, "cpu")
    calls = {
        "numbadcn": lambda: nd.deform_conv2d(**operands),
        "onnxruntime": onnxruntime_call(layer, operands, threads),
        "torchvision": lambda: torchvision.ops.deform_conv2d(**operands),
    }
    expected = exact(operands)
    for call in calls.values():
        checked_error(call(), expected, TOLERANCE[torch.float32])
    calls["plain PyTorch"] = lambda: torch.conv2d(operands["input"], operands["weight"], padding="same")
    return {name: best_ms(call) for name, call in calls.items()}


def _scratch_mb(layer: Layer) -> str:
    return host_scratch_mb(functools.partial(nd.deform_conv2d, **layer.operands(torch.float32, "cpu")))


def sections() -> Iterator[tuple[str, str]]:
    machine = f"{processor()}; {versions('numba', 'onnxruntime', 'torch', 'torchvision')}."
    for name, threads in (("one thread", 1), ("all cores", nd.get_num_threads())):
        nd.set_num_threads(threads)
        torch.set_num_threads(threads)
        times = times_table({str(layer): _measure(layer, threads) for layer in LAYERS}, ["torchvision", "onnxruntime"])
        yield f"cpu {name}", f"{times}\n\n{threads} thread(s) of {machine}"
    rows = [[str(layer), _scratch_mb(layer), _scratch_mb(layer._replace(batch=10))] for layer in LAYERS]
    yield "cpu scratch", table(["Layer", "Batch 1", "Batch 10"], rows)
