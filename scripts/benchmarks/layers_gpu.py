"""Inception-v4 and the tkDNN layer on a GPU, in float16."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchvision

import numbadcn as nd
from benchmarks.common import Layer, checked_error, figure, table, times_table, versions
from benchmarks.gpu import LAYERS, device_us
from benchmarks.inception import both_models
from benchmarks.plain import channels_last
from benchmarks.plain_gpu import wall_us

_NETWORK_TOLERANCE = 5e-3  # 149 layers each round to float16


def _as_graph(model: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor) -> Callable[[], Any]:
    for _ in range(3):
        model(images)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(images)
    return graph.replay


def _inception_sections() -> Iterator[tuple[str, str]]:
    exact, ours = both_models()
    peer = copy.deepcopy(exact.cuda()).half().to(memory_format=torch.channels_last)
    batches, rows = [channels_last(torch.randn(batch, 3, 299, 299, device="cuda").half()) for batch in (1, 32)], []
    for images in batches:
        graph, expected = ours.capture(images), exact(images.float()).double()
        errors = [
            checked_error(graph(images), expected, _NETWORK_TOLERANCE),
            checked_error(peer(images), expected, 0.1),
        ]
        calls = [functools.partial(model, images) for model in (graph, ours, peer)] + [_as_graph(peer, images)]
        times = [wall_us(call, 5) for call in calls]
        speed, shown = f"{times[3] / times[0]:.2f}x", ", ".join(f"{error:.1e}" for error in errors)
        rows.append([str(len(images)), *map(figure, times), speed, shown])
    contestants = ["numbadcn, graph", "numbadcn, eager", "timm, eager", "timm, graph"]
    machine = f"{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch', 'torchvision', 'timm')}."
    yield (
        "gpu inception",
        f"{table(['Batch', *contestants, 'Graph against graph', 'Error: ours, timm'], rows)}\n\n{machine}",
    )

    compiled = torch.compile(peer, dynamic=False)
    one, many = (figure(wall_us(_as_graph(compiled, images), 5)) for images in batches)
    yield (
        "gpu inception compiled",
        f"timm under `torch.compile`, as a graph, takes {one} at batch 1 and {many} at batch 32.",
    )


class _TkdnnLayer(torch.nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.predictor = torch.nn.Conv2d(channels, 27, 3, padding=1)
        self.deformed = torchvision.ops.DeformConv2d(channels, filters, 3, padding=1)
        self.norm = torch.nn.BatchNorm2d(filters)
        torch.nn.init.normal_(self.predictor.weight, std=2 / (9 * channels) ** 0.5)  # offsets of N(0, 2 px)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        offset, mask = self.predictor(images).split(18, dim=1)
        return self.norm(self.deformed(images, offset, mask.sigmoid())).relu_()


@torch.no_grad()
def measure_dcn(layer: Layer) -> dict[str, float]:
    torch.manual_seed(0)
    peer = _TkdnnLayer(layer.channels, layer.filters).eval().half().cuda()
    norm = nd.layers.BatchNorm(peer.norm.weight, peer.norm.bias, peer.norm.running_mean, peer.norm.running_var)
    weights = *peer.deformed.parameters(), *peer.predictor.parameters()
    ours = nd.layers.DCN(*weights, padding=1, batch_norm=norm, activation="relu")
    plain = torch.randn(layer.batch, layer.channels, layer.height, layer.width, device="cuda").half()
    expected, times = copy.deepcopy(peer).double()(plain.double()), {}
    for name, images in (("numbadcn", channels_last(plain)), ("from NCHW", plain)):
        checked_error(ours(images), expected, 1e-3)
        times[name] = device_us(functools.partial(ours, images))
    return times | {"PyTorch": min(device_us(functools.partial(peer, each)) for each in (plain, channels_last(plain)))}


def sections() -> Iterator[tuple[str, str]]:
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    inception = _inception_sections()
    yield next(inception)  # first: once the profiler has run, every launch costs more
    times = {name: measure_dcn(layer) for name, layer in LAYERS.items() if name.startswith("centernet")}
    yield "gpu tkdnn", times_table(times, ["PyTorch"])
    yield from inception
