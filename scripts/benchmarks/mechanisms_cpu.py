"""Times each of the CPU backend's special paths against the general one that it stands beside, in float32."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple
from unittest import mock

import numpy as np

import numbadcn as nd
from benchmarks.common import Layer, processor, table
from numbadcn.cpu.backward import schedule
from numbadcn.cpu.forward import few_pixels, winograd
from numbadcn.cpu.samplers import addresses

ROUNDS = 7
Call = Callable[[], object]


def _operands(layer: Layer) -> list[np.ndarray]:
    random, taps = np.random.default_rng(0), layer.kernel**2
    image = random.standard_normal((layer.batch, layer.channels, layer.height, layer.width), np.float32)
    offset = 2 * random.standard_normal((layer.batch, 2 * layer.offset_groups * taps, *layer.out_size), np.float32)
    shape = layer.filters, layer.channels // layer.groups, layer.kernel, layer.kernel
    return [image, offset, random.standard_normal(shape, np.float32)]


def deformable(layer: Layer) -> Call:
    return functools.partial(nd.deform_conv2d, *_operands(layer), padding=layer.padding)


def backward(layer: Layer) -> Call:
    grad = np.ones((layer.batch, layer.filters, *layer.out_size), np.float32)
    return functools.partial(nd.deform_conv2d_backward, grad, *_operands(layer), padding=layer.padding)


def plain(layer: Layer) -> Call:
    image, _, weight = _operands(layer)
    return functools.partial(nd.conv2d, image, weight, stride=layer.stride, padding=layer.padding, groups=layer.groups)


def stored(layer: Layer) -> Call:
    image, _, weight = _operands(layer)
    channels_last = np.moveaxis(np.moveaxis(image, 1, -1).copy(), -1, 1)
    return functools.partial(nd.layers.Conv2d(weight, padding=layer.padding), channels_last)


class Mechanism(NamedTuple):
    name: str
    module: ModuleType
    off: dict[str, object]  # values of the module's attributes that turn the mechanism off
    call: Callable[[Layer], Call]
    layers: list[Layer]


MECHANISMS = [
    Mechanism(
        "Bands",
        schedule,
        {"_count_bands": lambda *_: 1},
        backward,
        [Layer(1, 64, 64, 128, 128), Layer(1, 64, 64, 90, 160, 8), Layer(2, 128, 128, 100, 84)],
    ),
    Mechanism(
        "Workers apart",
        schedule,
        {"_TOGETHER_POWER": 99},
        backward,
        [Layer(16, 64, 64, 32, 32), Layer(16, 16, 16, 64, 64)],
    ),
    Mechanism(
        "Few pixels",
        few_pixels,
        {"suits": lambda *_: False},
        deformable,
        [Layer(1, 512, 512, side, side) for side in (4, 6, 8)],
    ),
    Mechanism(
        "Reading in place",
        addresses,
        {"is_worth_reordering": lambda *_: False, "in_place": lambda source, filters, _: (source, filters)},
        plain,
        [Layer(1, 3, 64, 224, 224, kernel=7, stride=2), Layer(1, 64, 64, 56, 56), Layer(1, 96, 96, 56, 56, groups=96)],
    ),
    Mechanism(
        "Winograd",
        winograd,
        {"suits": lambda *_: False},
        stored,
        [Layer(1, 16, 16, 256, 256), Layer(1, 64, 64, 64, 64), Layer(1, 256, 256, 16, 16)],
    ),
]


def _milliseconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def _on_and_off(mechanism: Mechanism, call: Call, threads: int) -> str:
    """Return the best time with the mechanism and without, taken in turns so that a busy spell falls on both."""
    nd.set_num_threads(threads)
    on = off = math.inf
    for _ in range(ROUNDS):
        on = min(on, _milliseconds(call), _milliseconds(call))
        with mock.patch.multiple(mechanism.module, **mechanism.off):
            off = min(off, _milliseconds(call), _milliseconds(call))
    return f"{on:.3g} / {off:.3g} ({off / on:.2f}x)"


def sections() -> Iterator[tuple[str, str]]:
    counts, rows = sorted({1, nd.get_num_threads()}), []
    for mechanism in MECHANISMS:
        for layer in mechanism.layers:
            call = mechanism.call(layer)
            times = (_on_and_off(mechanism, call, threads) for threads in counts)
            rows.append([mechanism.name, f"{mechanism.call.__name__}: {layer}", *times])
    header = ["Mechanism", "Layer", *(f"On / off, {threads} thread(s)" for threads in counts)]
    yield "cpu mechanisms", f"{table(header, rows)}\n\n{processor()}."
