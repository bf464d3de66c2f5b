"""Times CenterNet's networks from their ONNX files beside PyTorch's, converted and compiled. That takes minutes."""

import copy
import itertools
import statistics
from collections.abc import Iterator

import torch
import torch._inductor.config
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import numbadcn.torch
from benchmarks.centernet_gpu import cases, machine
from benchmarks.common import figure, table
from benchmarks.layers_gpu import _as_graph
from benchmarks.plain_gpu import wall_us


def _with_folded_norms(model: nn.Module) -> nn.Module:
    """Fold each batch norm that follows a transposed layer. PyTorch's freezing would scale the wrong axis."""
    for layers in [each for each in model.modules() if isinstance(each, nn.Sequential)]:
        for at, (layer, norm) in enumerate(itertools.pairwise(list(layers))):
            if isinstance(layer, nn.ConvTranspose2d) and isinstance(norm, nn.BatchNorm2d):
                layers[at], layers[at + 1] = fuse_conv_bn_eval(layer, norm, transpose=True), nn.Identity()
    return model


@torch.no_grad()
def _measured() -> Iterator[tuple[str, float, float, float]]:
    for case in cases():
        converted = numbadcn.torch.convert(_with_folded_norms(copy.deepcopy(case.peer)))
        converted = converted.half().to(memory_format=torch.channels_last)
        peers = converted, torch.compile(copy.deepcopy(converted), dynamic=False)
        for peer in peers:
            case.error(peer(case.images), 0.1)  # their offsets are in float16
        plain, compiled = (wall_us(_as_graph(peer, case.images), 20) for peer in peers)
        yield case.name, case.timed()[0], plain, compiled


def sections() -> Iterator[tuple[str, str]]:
    torch._inductor.config.freezing = True
    found = list(_measured())
    speeds = [compiled / ours for _, ours, _, compiled in found]
    rows = [[name, *map(figure, times), f"{speed:.2f}x"] for (name, *times), speed in zip(found, speeds, strict=True)]
    rows.append(["**Mean**", "", "", "", f"**{statistics.geometric_mean(speeds):.2f}x**"])
    header = ["Network, batch", "numbadcn", "Converted", "Converted and compiled", "Speed"]
    yield "centernet compiled", f"{table(header, rows)}\n\n{machine()}"
