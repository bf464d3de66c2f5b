"""Forward plus backward on the CPU, in float32 from contiguous NCHW."""

from collections.abc import Iterator

import torch
import torchvision

import numbadcn as nd
import numbadcn.torch
from benchmarks.common import (
    TOLERANCE,
    Layer,
    best_ms,
    checked_error,
    exact_gradients,
    processor,
    times_table,
    training,
    versions,
)
from benchmarks.cpu import LAYERS


def _measure(layer: Layer, cores: int) -> dict[str, float]:
    operands = layer.operands(torch.float32, "cpu")
    ours, theirs = (
        training(function, operands) for function in (numbadcn.torch.deform_conv2d, torchvision.ops.deform_conv2d)
    )
    for found, expected in zip(ours(), exact_gradients(operands), strict=True):
        checked_error(found, expected, 4 * TOLERANCE[torch.float32])
    times = {}
    for name, call, threads in (
        ("numbadcn", ours, 1),
        (f"on {cores} threads", ours, cores),
        ("torchvision", theirs, 1),
    ):
        nd.set_num_threads(threads)
        times[name] = best_ms(call)
    return times


def sections() -> Iterator[tuple[str, str]]:
    torch.set_num_threads(1)
    cores = nd.get_num_threads()
    times = times_table({str(layer): _measure(layer, cores) for layer in LAYERS}, ["torchvision"])
    yield "training cpu", f"{times}\n\n{processor()}; {versions('numba', 'torch', 'torchvision')}."
