"""Times networks as people run them, before and after `convert`: contiguous NCHW, and PyTorch's default flags."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.common import best_in_turn, figure, table, versions
from benchmarks.gpu import device_us
from benchmarks.networks_gpu import DEVICE, ROUNDS, SIZE, check_agreement, layer_of, resnet, steady_ms, stepper

KINDS = "torchvision", "converted", "plain"


class Recurrent(nn.Module):
    """This aligns one frame's features again and again, as BasicVSR++ does along a video."""

    def __init__(self, kind: str, frames: int = 28) -> None:
        super().__init__()
        self.frames, self.first = frames, nn.Conv2d(3, 128, 3, padding=1)
        self.align = layer_of(kind, 128, offset_groups=16, bias=True, filters=64)

    def forward(self, image: Tensor) -> Tensor:
        features = self.first(image)
        for _ in range(self.frames):
            aligned = self.align(features).tanh()
            features = torch.cat((aligned, aligned), dim=1)
        return features


class Work(NamedTuple):
    make: Callable[[str], nn.Module]
    batch: int
    size: tuple[int, int]
    trains: bool
    autocast: bool = False

    def call(self, kind: str) -> Callable[[], object]:
        torch.manual_seed(0)
        model = self.make(kind).to(DEVICE).train(self.trains)
        run = stepper(model, self.autocast) if self.trains else torch.no_grad()(model.__call__)
        return functools.partial(run, torch.randn(self.batch, 3, *self.size, device=DEVICE))


WORK = {
    "ResNet-50 step, 2 images, float32": Work(resnet, 2, SIZE, trains=True),
    "The same, float16 autocast": Work(resnet, 2, SIZE, trains=True, autocast=True),
    "ResNet-50 inference, 1 image, float32": Work(resnet, 1, SIZE, trains=False),
    "Recurrent step, 64x64, float32": Work(Recurrent, 1, (64, 64), trains=True),
    "Recurrent inference, 180x320, float32": Work(Recurrent, 1, (180, 320), trains=False),
}


def sections() -> Iterator[tuple[str, str]]:
    check_agreement(resnet), check_agreement(functools.partial(Recurrent, frames=3))
    calls = {name: [work.call(kind) for kind in KINDS] for name, work in WORK.items()}
    # All before the profiler, which slows launches.
    walls = {name: best_in_turn(steady_ms, each, ROUNDS) for name, each in calls.items()}
    rows = []
    for name, (theirs, ours, plain) in walls.items():
        busy = (device_us(call, calls=2) / 1e3 for call in calls[name])
        times = (f"{figure(wall)} ({figure(device)})" for wall, device in zip(walls[name], busy, strict=True))
        rows.append([name, *times, f"**{theirs / ours:.2f}x**", f"{ours / plain:.2f}"])
    mean = statistics.geometric_mean(theirs / ours for theirs, ours, _ in walls.values())
    rows.append(["**Mean**", "", "", "", f"**{mean:.2f}x**", ""])
    text = table(["Work", "torchvision", "numbadcn", "plain", "Speed", "Over plain"], rows)
    yield "no edits", f"{text}\n\n{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch', 'torchvision')}."
