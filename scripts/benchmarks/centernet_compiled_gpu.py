"""Times CenterNet's networks from their ONNX files beside PyTorch's, converted and compiled. That takes minutes."""

import copy
import statistics
from collections.abc import Iterator

import torch
import torch._inductor.config

import numbadcn.torch
from benchmarks.centernet_gpu import cases, machine
from benchmarks.common import figure, table
from benchmarks.layers_gpu import _as_graph
from benchmarks.plain_gpu import wall_us


@torch.no_grad()
def _measured() -> Iterator[tuple[str, float, float, float]]:
    for case in cases():
        converted = numbadcn.torch.convert(copy.deepcopy(case.peer)).half().to(memory_format=torch.channels_last)
        peers = converted, torch.compile(copy.deepcopy(converted), dynamic=False)
        for peer in peers:
            case.error(peer(case.images), 0.1)  # their offsets are in float16
        plain, compiled = (wall_us(_as_graph(peer, case.images), 20) for peer in peers)
        yield case.name, case.timed()[0], plain, compiled


def sections() -> Iterator[tuple[str, str]]:
    torch.backends.cudnn.benchmark = torch._inductor.config.freezing = True
    found = list(_measured())
    speeds = [compiled / ours for _, ours, _, compiled in found]
    rows = [[name, *map(figure, times), f"{speed:.2f}x"] for (name, *times), speed in zip(found, speeds, strict=True)]
    rows.append(["**Mean**", "", "", "", f"**{statistics.geometric_mean(speeds):.2f}x**"])
    header = ["Network, batch", "numbadcn", "Converted", "Converted and compiled", "Speed"]
    yield "centernet compiled", f"{table(header, rows)}\n\n{machine()}"
