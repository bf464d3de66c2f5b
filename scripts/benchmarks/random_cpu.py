"""Random layers on the CPU, in float32 from contiguous NCHW. They are smaller, as torchvision would take hours."""

import functools
from collections.abc import Iterator

import torch

import numbadcn as nd
from benchmarks import random_layers
from benchmarks.common import best_ms, processor


def sections() -> Iterator[tuple[str, str]]:
    layers, clock, found = random_layers.draw(most_entries=4e6), functools.partial(best_ms, seconds=0.05), {}
    for threads in (1, nd.get_num_threads()):
        nd.set_num_threads(threads)
        torch.set_num_threads(threads)
        found[f"{threads} thread(s)"] = {
            layer: random_layers.speeds(layer.operands(torch.float32, "cpu"), clock) for layer in layers
        }
    yield "random cpu", f"{random_layers.summary(found)}\n\n{processor()}."
