"""Seeded layers such as models have, from stems to last stages, and how they fare against torchvision."""

import functools
import math
import random
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torchvision

import numbadcn.torch
from benchmarks.common import TOLERANCE, Layer, checked_error, exact, exact_gradients, table, training

COUNT, SEED = 40, 0
HEADER = ["Speed against torchvision", "Least", "Mean", "Most", "The layer with the least"]
ours, theirs = numbadcn.torch.deform_conv2d, torchvision.ops.deform_conv2d


def draw(most_entries: float, count: int = COUNT, seed: int = SEED) -> list[Layer]:
    """Each has at most that many entries in its column matrix."""
    pick, layers = random.Random(seed), []
    while len(layers) < count:
        channels = pick.choice([1, 3, 4, 16, 18, 24, 32, 40, 48, 64, 67, 96, 100, 128, 144, 192, 256, 320, 512, 1024])
        divisors = [number for number in (2, 3, 4, 8, 16, 32) if channels % number == 0] or [1]
        groups = pick.choice([1, 1, 1, 1, pick.choice(divisors), channels])
        offset_groups = pick.choice([1, 1, 1, pick.choice(divisors), pick.choice(divisors), groups])
        filters = channels if groups > 1 else pick.choice([3, 18, 32, 45, 64, 200, channels, channels, 2 * channels])
        size = (round(pick.uniform(60, 700) / channels**0.5) + 4 for _ in range(2))
        window = pick.choice([1, 2, 3, 3, 3, 3, 4, 5, 5, 6, 7, 7]), pick.choice([1, 1, 1, 2]), pick.choice([1, 1, 1, 2])
        layer = Layer(pick.choice([1, 1, 2, 3, 4, 8, 16]), channels, filters, *size, offset_groups, *window, groups)
        if layer.batch * math.prod(layer.out_size) * channels * layer.kernel**2 <= most_entries:
            layers.append(layer)
    return layers


def speeds(operands: dict[str, Any], clock: Callable[[Callable[[], Any]], float]) -> tuple[float, float]:
    """Forward, and backward alone, after checking both."""
    tolerance = TOLERANCE[operands["input"].dtype]
    with torch.no_grad():
        checked_error(ours(**operands), exact(operands), tolerance)
    backward, their_backward = (training(function, operands, forward=False) for function in (ours, theirs))
    for found, expected in zip(backward(), exact_gradients(operands), strict=True):
        checked_error(found, expected, 4 * tolerance)
    forward, their_forward = (functools.partial(function, **operands) for function in (ours, theirs))
    return clock(their_forward) / clock(forward), clock(their_backward) / clock(backward)


def summary(found: dict[str, dict[Layer, tuple[float, float]]]) -> str:
    rows = []
    for name, by_layer in found.items():
        for index, direction in enumerate(("forward", "backward")):
            each = {layer: both[index] for layer, both in by_layer.items()}
            figures = (f"{pick(each.values()):.1f}x" for pick in (min, statistics.geometric_mean, max))
            rows.append([f"{name}, {direction}", *figures, str(min(each, key=each.__getitem__))])
    return table(HEADER, rows)
