"""Times timm's classifiers from their ONNX files on one CPU thread, beside onnxruntime. None has a deformable layer."""

import statistics
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import timm
import torch

from benchmarks.centernet_cpu import both_ms
from benchmarks.common import figure, processor, table, versions

NETWORKS = "resnet18", "resnet50", "dla34", "densenet121", "efficientnet_b0", "mobilenetv2_100", "mobilenetv3_small_100"


def _export(name: str, path: Path) -> Path:
    """Write a network with random weights, whose batch norms have met some images."""
    torch.manual_seed(0)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 256, 256)], model := timm.create_model(name))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (torch.zeros(1, 3, 256, 256),), path, dynamo=False)
    return path


def sections() -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        times = {name: both_ms(_export(name, Path(folder, "model.onnx")), threads=1) for name in NETWORKS}
    rows = [
        [f"`{name}`", figure(ours), figure(theirs), f"{theirs / ours:.2f}x"] for name, (ours, theirs) in times.items()
    ]
    mean = statistics.geometric_mean(theirs / ours for ours, theirs in times.values())
    text = table(["Network", "numbadcn", "onnxruntime", "Speed"], [*rows, ["**Mean**", "", "", f"**{mean:.2f}x**"]])
    yield "classifiers cpu", f"{text}\n\n{processor()}; {versions('numba', 'onnxruntime', 'timm')}."
