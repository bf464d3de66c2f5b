"""Guesses the calls that a network's other layers will make, so that all its GPU kernels are built side by side."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from numbadcn._geometry import size_behind
from numbadcn._problem import Spec

_MOST_GUESSES = 6

layers: "weakref.WeakSet[Any]" = weakref.WeakSet()  # every deformable module


def likely_calls(keywords: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Like a call of `deform_conv2d`, for each other shape of weight. Twice the channels mean half the sides."""
    image, offset, weight = keywords["input"], keywords["offset"], keywords["weight"]
    others = {
        each.weight.shape: each for each in list(layers) if (each._AXES, each.weight.device) == (2, weight.device)
    }
    others.pop(weight.shape, None)
    last = Spec(tuple(image.shape), image.stride(), "").channels_last

    def like(tensor: Any, *shape: int) -> torch.Tensor:
        spec = Spec.dense((len(image), *shape), "", last and tensor is image)
        return tensor.new_empty_strided(spec.shape, spec.strides).requires_grad_(tensor.requires_grad)

    for layer in list(others.values())[:_MOST_GUESSES]:
        scale, taps = min(image.shape[1] / layer.in_channels, 4), layer.weight[0, 0].numel()
        out_size = tuple(max(round(side * scale), 1) for side in offset.shape[2:])
        size, samples = size_behind(out_size, layer.kernel_size, 1, 0, 1), taps * getattr(layer, "deformable_groups", 1)
        yield keywords | {
            "input": like(image, layer.in_channels, *size),
            "offset": like(offset, 2 * samples, *out_size),
            "mask": None if keywords["mask"] is None else like(keywords["mask"], samples, *out_size),
            "weight": layer.weight,
            "bias": layer.bias,
            "stride": (1, 1),
            "padding": 0,
            "dilation": 1,
            "path": None,
        }
