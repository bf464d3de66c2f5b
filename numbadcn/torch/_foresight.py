"""Guesses the calls that training will make, so that all its GPU kernels are built side by side in the first step."""

import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from numbadcn._arrays import library_of
from numbadcn._geometry import size_behind
from numbadcn._problem import Operands, Spec
from numbadcn._waiting import imported
from numbadcn.ops.ahead import training_builds
from numbadcn.sampling.rules import checked_rule

_MOST_GUESSES = 6  # other layers
# Of a layer's sides, nearest first. Its best tile changes back and forth as its blocks fill waves, so steps are small.
_SCALES = [2 ** (step / 40) for step in sorted(range(-40, 25), key=abs)]

layers: "weakref.WeakSet[Any]" = weakref.WeakSet()  # every deformable module


def _spec(tensor: Any) -> Any:
    return None if tensor is None else library_of("operand", tensor).describe("operand", tensor)


def _resized(given: Operands, scale: float, channels: int, groups: int) -> Operands:
    """A call with stride 1 and no padding, for the weight that is given."""
    kernel, items = given.weight.shape[2:], given.input.shape[0]
    out_size = tuple(max(round(side * scale), 1) for side in given.offset.shape[2:])
    image = Spec.dense((items, channels, *size_behind(out_size, kernel, 1, 0, 1)), "", given.input.channels_last)
    offset, mask = (Spec.dense((items, each * groups * math.prod(kernel), *out_size), "") for each in (2, 1))
    moves = offset._replace(dtype=given.offset.dtype), given.mask and mask._replace(dtype=given.mask.dtype)
    return Operands(image._replace(dtype=given.input.dtype), *moves, given.weight, given.bias)


def likely_calls(keywords: dict[str, Any]) -> Iterator[Operands]:
    """The specs of a call of `deform_conv2d` for each shape of weight, and then of those calls at other sizes.

    Twice the channels mean half the sides.
    """
    own, device = Operands(*(_spec(keywords[name]) for name in Operands._fields)), keywords["weight"].device
    others = {each.weight.shape: each for each in list(layers) if (each._AXES, each.weight.device) == (2, device)}
    others.pop(own.weight.shape, None)
    channels = own.input.shape[1]
    guesses = [(own, 1.0, channels, own.offset.shape[1] // (2 * math.prod(own.weight.shape[2:])))]
    for layer in list(others.values())[:_MOST_GUESSES]:
        given, scale = own._replace(weight=_spec(layer.weight), bias=_spec(layer.bias)), channels / layer.in_channels
        guesses.append((given, min(scale, 4), layer.in_channels, getattr(layer, "deformable_groups", 1)))
    for scale in _SCALES:
        for given, own_scale, *rest in guesses:
            yield _resized(given, scale * own_scale, *rest)


def build_likely_calls(keywords: dict[str, Any]) -> None:
    """Start on their kernels, without waiting."""
    driver, builders = (imported(f"numbadcn.cuda.runtime.{name}") for name in ("driver", "builders"))
    rule = checked_rule(keywords.get("interpolation", "linear"), keywords.get("border", "zeros"), 2)
    options = 1, 0, 1, keywords["activation"], keywords["precision"], 2, (1, 2), rule
    wanted = [keywords[name] is None or keywords[name].requires_grad for name in Operands._fields]
    card = driver.gpu(keywords["input"].get_device()).card
    deterministic = torch.are_deterministic_algorithms_enabled()
    for build in training_builds(likely_calls(keywords), options, card, wanted, deterministic):
        builders.request([build])
