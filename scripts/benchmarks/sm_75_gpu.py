"""The float16 kernels that a T4 gets, forced on the card at hand."""

import functools
from collections.abc import Iterator
from unittest import mock

import torch
import torchvision

import numbadcn as nd
from benchmarks.common import TOLERANCE, channels_last, checked_error, exact, times_table
from benchmarks.gpu import LAYERS, device_us
from numbadcn.cli.compile import CARDS
from numbadcn.cuda.runtime import driver
from numbadcn.cuda.runtime.program import Card


def sections() -> Iterator[tuple[str, str]]:
    gpu, times = driver.gpu(0), {}

    class Posing(Card):
        architecture = gpu.card.architecture

    with mock.patch.object(gpu, "card", Posing(*CARDS["sm_75"]._replace(multiprocessors=gpu.card.multiprocessors))):
        for name, layer in LAYERS.items():
            plain = layer.operands(torch.float16, "cuda")
            calls = {
                "numbadcn": functools.partial(nd.deform_conv2d, **channels_last(plain)),
                "from NCHW": functools.partial(nd.deform_conv2d, **plain),
            }
            for call in calls.values():
                checked_error(call(), exact(plain), TOLERANCE[torch.float16])
            calls["torchvision"] = functools.partial(torchvision.ops.deform_conv2d, **plain)
            times[name] = {title: device_us(call) for title, call in calls.items()}
    yield "gpu sm_75", f"{times_table(times, ['torchvision'])}\n\n{torch.cuda.get_device_name()}."
