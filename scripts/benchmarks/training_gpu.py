"""Forward plus backward on the GPU: device time, peak memory, and a whole eager step by the wall clock."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchvision
from torch import nn

import numbadcn.torch
from benchmarks.common import (
    TOLERANCE,
    Layer,
    channels_last,
    checked_error,
    exact_gradients,
    table,
    times_table,
    training,
    versions,
)
from benchmarks.gpu import LAYERS, device_us, scratch_mb

ours, theirs = numbadcn.torch.deform_conv2d, torchvision.ops.deform_conv2d


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _timed(operands: dict[str, Any], expected: Any, errors: list[float], tolerance: float | None = None) -> float:
    call, tolerance = training(ours, operands), 4 * (tolerance or TOLERANCE[operands["input"].dtype])
    errors += [checked_error(found, other, tolerance) for found, other in zip(call(), expected, strict=True)]
    return device_us(call, calls=5)


def _measure(layer: Layer, dtype: torch.dtype, errors: list[float]) -> dict[str, float]:
    plain = layer.operands(dtype, "cuda")
    last, expected = channels_last(plain), exact_gradients(plain)
    times = {"numbadcn": _timed(last, expected, errors), "from NCHW": _timed(plain, expected, errors)}
    with deterministic():
        times["deterministic"] = _timed(last, expected, errors)
    if dtype == torch.float16:
        other = channels_last(layer.operands(torch.bfloat16, "cuda"))
        times["bfloat16"] = _timed(other, exact_gradients(other), [])
    else:
        times["tf32"] = _timed(last | {"precision": "tf32"}, expected, [], 1e-3)
    return times | {"torchvision": device_us(training(theirs, plain), calls=3)}


def _at_one_pixel(layer: Layer) -> dict[str, float]:
    """Every tap lands within a pixel of the centre. The mask is small, so that float16 holds the sums."""
    operands = layer.operands(torch.float16, "cuda")
    places = torch.meshgrid(*map(torch.arange, (layer.kernel, layer.kernel, layer.height, layer.width)), indexing="ij")
    aims = [
        side // 2 + operands["padding"] - places[axis] - places[2 + axis]
        for axis, side in enumerate((layer.height, layer.width))
    ]
    offset = torch.stack(aims, 2).flatten(0, 2).repeat(layer.offset_groups, 1, 1).cuda()
    operands |= {"offset": (offset + 0.5 * torch.rand_like(operands["offset"])).half(), "mask": operands["mask"] / 8}
    last, expected = channels_last(operands), exact_gradients(operands)
    times = {"numbadcn": _timed(last, expected, [])}
    with deterministic():
        times["deterministic"] = _timed(last, expected, [])
    call = training(theirs, operands)  # which takes up to seconds, so is run once
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(), call(), end.record(), end.synchronize()
    return times | {"torchvision": 1e3 * start.elapsed_time(end)}


class _Block(nn.Module):
    """A deformable layer as CenterNet has it, then twice the size."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.predict = nn.Conv2d(channels, 27, 3, padding=1)
        self.deform = torchvision.ops.DeformConv2d(channels, filters, 3, padding=1)
        up = nn.ConvTranspose2d(filters, filters, 4, 2, 1, bias=False)
        self.rest = nn.Sequential(nn.BatchNorm2d(filters), nn.ReLU(), up, nn.BatchNorm2d(filters), nn.ReLU())

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        offset, logits = self.predict(features).split([18, 9], dim=1)
        return self.rest(self.deform(features, offset, logits.sigmoid()))


def _stepper(batch: int, half: bool, converted: bool, layout: torch.memory_format) -> Callable[[], None]:
    """CenterNet's head on ResNet-18's features of a 512x512 image, with SGD."""
    torch.manual_seed(0)
    heat = nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 84, 1)
    model = nn.Sequential(_Block(512, 256), _Block(256, 128), _Block(128, 64), *heat).to("cuda", memory_format=layout)
    model = numbadcn.torch.convert(model) if converted else model
    features = torch.randn(batch, 512, 16, 16, device="cuda").contiguous(memory_format=layout).requires_grad_()
    optimiser = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

    def step() -> None:
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.float16, enabled=half):
            loss = model(features).float().square().mean()
        loss.backward()
        optimiser.step()

    return step


def _step_table() -> str:
    rows, layouts = [], (torch.contiguous_format, torch.channels_last)
    for batch, half in ((2, False), (2, True), (16, False), (16, True)):
        steps = [_stepper(batch, half, converted, layout) for converted in (True, False) for layout in layouts]
        times: list[list[float]] = [[] for _ in steps]
        for _ in range(16):  # in turn, so that a slow spell of the host falls on all
            for step, own in zip(steps, times, strict=True):
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(5):
                    step()
                torch.cuda.synchronize()
                own.append(200 * (time.perf_counter() - start))
        rows.append(
            [
                str(batch),
                "float16 autocast" if half else "float32",
                *(f"{statistics.median(own[1:]):.2f}" for own in times),
            ]
        )
    return table(["Batch", "Type", "numbadcn", "channels-last", "torchvision", "channels-last"], rows)


def _peak_mb(function: Callable[..., Any], operands: dict[str, Any]) -> str:
    return scratch_mb(training(function, operands))


def _memory_table() -> str:
    rows = []
    for name in ("centernet-16", "birefnet"):
        for dtype in (torch.float16, torch.float32):
            plain = LAYERS[name].operands(dtype, "cuda")

            peaks = [_peak_mb(ours, channels_last(plain)), _peak_mb(ours, plain)]
            with deterministic():
                peaks.append(_peak_mb(ours, channels_last(plain)))
            rows.append([name, str(dtype).removeprefix("torch."), *peaks, _peak_mb(theirs, plain)])
    return table(["Layer", "Type", "numbadcn", "from NCHW", "deterministic", "torchvision"], rows)


def sections() -> Iterator[tuple[str, str]]:
    yield "training step", _step_table()  # first: once the profiler has run, every launch costs more
    yield "training memory", _memory_table()
    machine = f"{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch', 'torchvision')}."
    for dtype in (torch.float16, torch.float32):
        errors: list[float] = []
        times = {name: _measure(layer, dtype, errors) for name, layer in LAYERS.items()}
        remark = f"{machine} Our largest error in this type: {max(errors):.1e}."
        yield f"training {str(dtype).removeprefix('torch.')}", f"{times_table(times, ['torchvision'])}\n\n{remark}"
    times = {name: _at_one_pixel(LAYERS[name]) for name in ("centernet-1", "centernet-top", "rcnn-c5", "edvr")}
    yield "training one pixel", times_table(times, [])
