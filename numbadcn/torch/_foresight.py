"""Guesses the calls that training will make, so that all its GPU kernels are built side by side in the first step."""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from numbadcn._arrays import library_of
from numbadcn._geometry import size_behind
from numbadcn._problem import Operands, Spec
from numbadcn._waiting import imported
from numbadcn.ops.ahead import predicted_builds, training_builds
from numbadcn.ops.joined import keyword_options

_MOST_GUESSES = 6  # other layers
# Of a layer's sides, nearest first. Its best tile changes back and forth as its blocks fill waves, so steps are small.
_SCALES = [2 ** (step / 40) for step in sorted(range(-40, 25), key=abs)]

layers: "weakref.WeakSet[Any]" = weakref.WeakSet()  # every deformable module
_foreseen: set[Any] = set()


def _spec(tensor: Any) -> Any:
    return None if tensor is None else library_of("operand", tensor).describe("operand", tensor)


def _resized(given: Operands, scale: float, channels: int, groups: int, joined: bool) -> Operands:
    """A call with stride 1 and no padding, for the weight that is given."""
    kernel, items = given.weight.shape[2:], given.input.shape[0]
    out_size = tuple(max(round(side * scale), 1) for side in given.offset.shape[2:])
    size, samples = size_behind(out_size, kernel, 1, 0, 1), groups * math.prod(kernel)
    return given._replace(
        input=Spec.dense((items, channels, *size), given.input.dtype, given.input.channels_last),
        offset=Spec.dense((items, (2 + joined) * samples, *out_size), given.offset.dtype),
        mask=given.mask and Spec.dense((items, samples, *out_size), given.mask.dtype),
    )


def likely_calls(keywords: dict[str, Any]) -> Iterator[Operands]:
    """The specs of a call of `deform_conv2d`, or `joined_conv`, for each shape of weight; then at other sizes.

    Twice the channels mean half the sides.
    """
    own, device = Operands(*(_spec(keywords.get(name)) for name in Operands._fields)), keywords["weight"].device
    others = {each.weight.shape: each for each in list(layers) if (each._AXES, each.weight.device) == (2, device)}
    others.pop(own.weight.shape, None)
    channels, joined = own.input.shape[1], "mask" not in keywords
    guesses = [(own, 1.0, channels, own.offset.shape[1] // ((2 + joined) * math.prod(own.weight.shape[2:])))]
    for layer in list(others.values())[:_MOST_GUESSES]:
        given, scale = own._replace(weight=_spec(layer.weight), bias=_spec(layer.bias)), channels / layer.in_channels
        guesses.append((given, min(scale, 4), layer.in_channels, getattr(layer, "deformable_groups", 1)))
    for scale in _SCALES:
        for given, own_scale, channels, groups in guesses:
            yield _resized(given, scale * own_scale, channels, groups, joined)


def likely_layers(tensors: list[Any], options: tuple[Any, ...]) -> Iterator[tuple[Operands, Any]]:
    """The same for `predicted_conv`, with each call's options, as a layer's stride changes its predictor's kernels."""
    own, device = Operands(*map(_spec, tensors)), tensors[0].device
    (items, channels, *size), kinds = own.input.shape, {}
    for layer in list(layers):
        if getattr(layer, "modulated", False) and (layer._AXES, layer.weight.device) == (len(size), device):
            arrays = layer.predictor.weight, layer.predictor.bias, layer.weight, layer.bias
            kinds[layer.weight.shape, layer.stride] = (
                arrays,
                (layer.stride, layer.padding, layer.dilation, *options[3:]),
            )
    guesses = [(own[1:], options), *((tuple(map(_spec, arrays)), rest) for arrays, rest in kinds.values())]
    guesses = list(dict.fromkeys(guesses))[: 1 + _MOST_GUESSES]
    for scale in _SCALES:
        for specs, steps in guesses:
            factor = scale * min(channels / specs[0].shape[1], 4) * max(steps[0]) / max(options[0])
            shape = items, specs[0].shape[1], *(max(round(side * factor), 1) for side in size)
            yield Operands(Spec.dense(shape, own.input.dtype, own.input.channels_last), *specs), steps


def _request(builds: Callable[[Any], Iterator[Any]], like: Any) -> None:
    """Start on the `builds(card)` for the GPU of a tensor, without waiting."""
    driver, builders = (imported(f"numbadcn.cuda.runtime.{name}") for name in ("driver", "builders"))
    for build in builds(driver.gpu(like.get_device()).card):
        builders.request([build])


def build_likely_layers(tensors: list[Any], layer: Any) -> None:
    """Once for the same layers, as the guesses take a second and cover them all."""
    wanted = [each is None or each.requires_grad for each in tensors]
    kind = tensors[0].dtype, len(tensors[0]), frozenset(each.weight.shape for each in list(layers)), *wanted
    if kind in _foreseen:
        return
    _foreseen.add(kind)
    _request(lambda card: predicted_builds(likely_layers(tensors, layer.options), card, wanted), tensors[0])


def build_likely_calls(keywords: dict[str, Any]) -> None:
    steps: dict[str, Any] = {"stride": (1, 1), "padding": 0, "dilation": 1}
    options = keyword_options(**keywords | steps)
    wanted = [keywords.get(name) is None or keywords[name].requires_grad for name in Operands._fields]
    kind = wanted, torch.are_deterministic_algorithms_enabled(), "mask" not in keywords
    _request(lambda card: training_builds(likely_calls(keywords), options, card, *kind), keywords["input"])
