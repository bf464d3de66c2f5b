"""GPU speed, host time and scratch."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchvision

import numbadcn.torch
from benchmarks.common import (
    TOLERANCE,
    Layer,
    channels_last,
    checked_error,
    exact,
    figure,
    table,
    times_table,
    versions,
)

LAYERS = {
    "centernet-1": Layer(1, 64, 64, 128, 128),
    "centernet-16": Layer(16, 64, 64, 128, 128),
    "centernet-mid": Layer(16, 128, 128, 64, 64),
    "centernet-top": Layer(1, 512, 256, 16, 16),
    "rcnn-c3": Layer(2, 128, 128, 100, 168),
    "rcnn-c4": Layer(2, 256, 256, 50, 84),
    "rcnn-c5": Layer(2, 512, 512, 25, 42),
    "edvr": Layer(20, 64, 64, 64, 64, 8),
    "basicvsr": Layer(1, 128, 64, 180, 320, 16),
    "birefnet": Layer(1, 64, 256, 256, 256, 1, 7),
}
ours = numbadcn.torch.deform_conv2d


def gather_and_multiply(input: Any, offset: Any, weight: Any, mask: Any, padding: int, **_: int) -> torch.Tensor:
    """The peer for `torch.compile`: a channels-last gather, then a matrix product."""
    (batch, channels, height, width), kernel = input.shape, weight.shape[2]
    groups = mask.shape[1] // kernel**2
    count = functools.partial(torch.arange, device=input.device)
    moves = offset.float().view(batch, groups, kernel**2, 2, height, width).permute(3, 0, 4, 5, 2, 1)
    scale = mask.view(batch, groups, kernel**2, height, width).permute(0, 3, 4, 2, 1)
    taps = count(kernel**2)[:, None]
    y = moves[0] + (count(height).view(-1, 1, 1, 1) + taps // kernel - padding)
    x = moves[1] + (count(width).view(-1, 1, 1) + taps % kernel - padding)
    pixels, columns = input.permute(0, 2, 3, 1).reshape(-1, channels // groups), 0
    for row in (y.floor(), y.floor() + 1):
        for column in (x.floor(), x.floor() + 1):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            share = (1 - (y - row).abs()) * (1 - (x - column).abs()) * inside * scale
            line = count(batch).view(-1, 1, 1, 1, 1) * height + row.clamp(0, height - 1).long()
            index = (line * width + column.clamp(0, width - 1).long()) * groups + count(groups)
            columns = columns + share[..., None] * pixels[index]
    sums = columns.to(input.dtype).reshape(batch * height * width, -1) @ weight.permute(0, 2, 3, 1).flatten(1).T
    return sums.view(batch, height, width, -1).permute(0, 3, 1, 2)


def device_us(call: Callable[[], Any], calls: int = 10) -> float:
    """All the device activity of one call, whichever library launched it."""
    for _ in range(3):
        call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) / calls


def host_us(call: Callable[[], Any], calls: int = 100) -> float:
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return 1e6 * statistics.median(times)


def _measure(layer: Layer, dtype: torch.dtype, errors: list[float]) -> dict[str, float]:
    plain = layer.operands(dtype, "cuda")
    last, expected = channels_last(plain), exact(plain)

    def timed(
        function: Callable[..., Any], operands: dict[str, Any], tolerance: float, answer: Any = expected
    ) -> float:
        error = checked_error(function(**operands), answer, tolerance)
        if function is ours and tolerance == TOLERANCE[dtype]:
            errors.append(error)
        return device_us(lambda: function(**operands))

    times = {"numbadcn": timed(ours, last, TOLERANCE[dtype]), "from NCHW": timed(ours, plain, TOLERANCE[dtype])}
    times["mma path"] = timed(ours, last | {"path": "mma"}, TOLERANCE[dtype])
    if dtype == torch.float16:
        other = channels_last(layer.operands(torch.bfloat16, "cuda"))
        times["bfloat16"] = timed(ours, other, TOLERANCE[torch.bfloat16], exact(other))
        torch.compiler.reset()
        times["torch.compile"] = timed(torch.compile(gather_and_multiply, dynamic=False), last, 1e-2)
    else:
        times["tf32"] = timed(ours, last | {"precision": "tf32"}, 1e-3)
    times["torchvision"] = timed(torchvision.ops.deform_conv2d, plain, 0.2)  # it rounds coordinates to `dtype`
    convolutions = (
        functools.partial(torch.conv2d, each["input"], each["weight"], padding="same") for each in (last, plain)
    )
    return times | {"plain cuDNN": min(map(device_us, convolutions))}


def scratch_mb(call: Callable[[], torch.Tensor]) -> str:
    torch.cuda.reset_peak_memory_stats()
    _result = call()
    return figure((torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6)


def _host_table() -> str:
    operands = [layer.operands(torch.float16, "cuda") for layer in LAYERS.values()]
    contestants = {
        "numbadcn": (ours, list(map(channels_last, operands))),
        "from NCHW": (ours, operands),
        "torchvision": (torchvision.ops.deform_conv2d, operands),
    }
    rows = []
    for name, (function, layers) in contestants.items():
        spent = [host_us(functools.partial(function, **each)) for each in layers]
        rows.append([name, *(figure(pick(spent)) for pick in (min, statistics.geometric_mean, max))])
    return table(["Microseconds", "Least", "Mean", "Most"], rows)


def _scratch_table() -> str:
    rows = []
    for name in ("centernet-16", "rcnn-c5", "birefnet"):
        for factor in (1, 10):
            layer = LAYERS[name]._replace(batch=factor * LAYERS[name].batch)
            plain = layer.operands(torch.float16, "cuda")
            variants = channels_last(plain), plain, plain | {"path": "explicit"}
            peer = scratch_mb(functools.partial(torchvision.ops.deform_conv2d, **plain))
            rows.append(
                [name, str(layer.batch), *(scratch_mb(functools.partial(ours, **each)) for each in variants), peer]
            )
    return table(["Layer", "Batch", "numbadcn", "from NCHW", "explicit path", "torchvision"], rows)


def sections() -> Iterator[tuple[str, str]]:
    yield "gpu host", _host_table()  # first: once the profiler has run, every launch costs more
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    machine = f"{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch', 'torchvision')}."
    for dtype in (torch.float16, torch.float32):
        errors: list[float] = []
        times = {f"{name} ({layer})": _measure(layer, dtype, errors) for name, layer in LAYERS.items()}
        remark = f"{machine} Our largest error in this type: {max(errors):.1e}."
        yield f"gpu {str(dtype).removeprefix('torch.')}", f"{times_table(times, ['torchvision'])}\n\n{remark}"
    yield "gpu scratch", _scratch_table()
