"""Random layers on the GPU, from contiguous NCHW."""

import functools
from collections.abc import Iterator

import torch

from benchmarks import random_layers
from benchmarks.gpu import device_us


def sections() -> Iterator[tuple[str, str]]:
    layers, clock = random_layers.draw(most_entries=2e8), functools.partial(device_us, calls=3)
    found = {
        name: {layer: random_layers.speeds(layer.operands(getattr(torch, name), "cuda"), clock) for layer in layers}
        for name in ("float16", "float32")
    }
    yield "random gpu", f"{random_layers.summary(found)}\n\n{torch.cuda.get_device_name()}."
