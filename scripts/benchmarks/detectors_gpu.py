"""Times a training step of two of transformers' detectors, before and after `convert`."""

import copy
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import numbadcn.torch
from benchmarks.common import figure, table, versions

ROUNDS, STEPS = 3, 3


def _detectors() -> Iterator[tuple[str, Any, tuple[int, ...]]]:
    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    config = transformers.DeformableDetrConfig(backbone_config=backbone)
    yield "Deformable DETR", transformers.DeformableDetrModel(config), (2, 3, 800, 1333)
    yield "RT-DETR", transformers.RTDetrModel(transformers.RTDetrConfig()), (8, 3, 640, 640)


def _steps(model: Any, optimiser: Any, images: torch.Tensor) -> tuple[float, float]:
    """Take some steps, and return the milliseconds for each and the peak gigabytes that they add."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start, before = time.perf_counter(), torch.cuda.memory_allocated()
    for _ in range(STEPS):
        with torch.autocast("cuda", torch.bfloat16):
            model(images).last_hidden_state.square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / STEPS, (torch.cuda.max_memory_allocated() - before) / 1e9


def sections() -> Iterator[tuple[str, str]]:
    rows = []
    for name, model, shape in _detectors():
        models, images = (model.cuda(), numbadcn.torch.convert(copy.deepcopy(model))), torch.randn(shape, device="cuda")
        calls = [functools.partial(_steps, each, torch.optim.SGD(each.parameters(), 1e-6), images) for each in models]
        before, after = map(min, zip(*([call() for call in calls] for _ in range(1 + ROUNDS)), strict=True))
        rows.append(
            [f"{name}, {shape[0]} of {shape[2]}x{shape[3]}", *map(figure, (before[0], after[0], before[1], after[1]))]
        )
    header = ["A training step", "Milliseconds", "converted", "Peak gigabytes", "converted"]
    yield "detectors", f"{table(header, rows)}\n\n{torch.cuda.get_device_name()}; {versions('torch', 'transformers')}."
