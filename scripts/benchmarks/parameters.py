"""Rules with a parameter, against the same rules with a constant and against PyTorch: what both suites share."""

import functools
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import numbadcn as nd
import numbadcn.torch as ours
from benchmarks.common import TOLERANCE, Layer, channels_last, checked_error, figure, table, training
from benchmarks.rules import Place, by_gather, places_of, widened

VALUE = 0.8
RULES = {
    "Gaussian": nd.interpolation("gaussian"),
    "Tempered": nd.interpolation(lambda t, heat: np.exp(-np.abs(t) / heat), normalize=True),
}


def _parameters(layer: Layer, device: str) -> dict[str, torch.Tensor]:
    """One for each sample is channels-first, as a convolution predicts it."""
    taps = layer.kernel**2
    predicted = torch.full((layer.batch, layer.offset_groups, taps, 2, *layer.out_size), VALUE, device=device)
    return {
        "one value": torch.tensor(VALUE, device=device),
        "each tap": torch.full((taps, 1, 1, 1), VALUE, device=device),
        "each sample": predicted.movedim(3, -1),
    }


def constant_table(place: Place) -> str:
    """The backward pass gives the parameter's gradient too."""
    rows = []
    for name, rule in RULES.items():
        ratios = []
        for layer in place.layers:
            operands, parameters = place.operands(layer), _parameters(layer, place.device)
            constant = operands | {"interpolation": rule.at(VALUE)}
            expected, calls = ours.deform_conv2d(**widened(constant)), []
            for given in [
                constant,
                *(operands | {"interpolation": rule, "parameter": each} for each in parameters.values()),
            ]:
                calls += functools.partial(ours.deform_conv2d, **given), training(ours.deform_conv2d, given)
                checked_error(calls[-2](), expected, TOLERANCE[place.dtype])
            times = np.reshape(place.times(calls), (-1, 2))
            ratios.append(times[1:] / times[0])
        for kind, own in zip(parameters, np.moveaxis(ratios, 0, -1), strict=True):
            figures = (each for layers in own for each in (statistics.geometric_mean(layers), layers.max()))
            rows.append([f"{name}, {kind}", *(f"{each:.2f}" for each in figures)])
    return table(["Time over a constant's", "Forward", "worst layer", "With backward", "worst layer"], rows)


def gaussian_by_gather(input: Any, offset: Any, weight: Any, mask: Any, parameter: Any, padding: int, **_: int) -> Any:
    """The `parameter` has a value for each tap."""

    def neighbours(place: Any, axis: int) -> Iterator[tuple[Any, Any]]:
        indices = [place.floor() + step for step in range(-2, 4)]
        shares = [torch.exp(-0.5 * ((place - index) / parameter.view(-1, 1)) ** 2) for index in indices]
        return ((index, share / sum(shares)) for index, share in zip(indices, shares, strict=True))

    return by_gather(neighbours, input, offset, weight, mask, padding)


def gaussian_by_one_gather(
    input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor, parameter: Tensor, padding: int, **_: int
) -> Tensor:
    """Do the same with a sample's pixels as two axes, as the other form takes many minutes to compile for a GPU."""
    (batch, channels, height, width), places = input.shape, places_of(offset, weight.shape[2], padding)
    groups, count = places.shape[1], functools.partial(torch.arange, device=input.device)

    def along(place: Tensor, side: int) -> tuple[Tensor, Tensor]:
        indices = place.floor()[..., None] + count(-2, 4)
        shares = torch.exp(-0.5 * ((place[..., None] - indices) / parameter.view(-1, 1, 1)) ** 2)
        inside = (indices >= 0) & (indices < side)
        return indices.clamp(0, side - 1).long(), shares / shares.sum(-1, keepdim=True) * inside

    (rows, down), (columns, across) = map(along, places.permute(5, 0, 3, 4, 2, 1), (height, width))
    lines = count(batch).view(-1, 1, 1, 1, 1, 1) * height + rows
    index = (lines[..., None] * width + columns[..., None, :]) * groups + count(groups)[:, None, None]
    corners = input.permute(0, 2, 3, 1).reshape(-1, channels // groups).float()[index]
    samples = ((corners * across[..., None, :, None]).sum(-2) * down[..., None]).sum(-2)
    samples = samples * mask.unflatten(1, (groups, -1)).permute(0, 3, 4, 2, 1)[..., None]
    sums = samples.to(input.dtype).reshape(batch * height * width, -1) @ weight.permute(0, 2, 3, 1).flatten(1).T
    return sums.view(batch, height, width, -1).permute(0, 3, 1, 2)


def composed_table(place: Place) -> str:
    rows, speeds, own = [], [], functools.partial(ours.deform_conv2d, interpolation="gaussian")
    peer = gaussian_by_gather if place.device == "cpu" else gaussian_by_one_gather
    for layer in place.layers:
        operands = place.operands(layer) | {"parameter": _parameters(layer, place.device)["each tap"]}
        torch.compiler.reset()
        contestants = (own, operands), (torch.compile(peer, dynamic=False), channels_last(operands))
        forwards = [functools.partial(function, **given) for function, given in contestants]
        for forward in forwards:
            checked_error(forward(), own(**widened(operands)), TOLERANCE[place.dtype])
        times = place.times([*forwards, *(training(*each) for each in contestants)])
        speeds.append([times[1] / times[0], times[3] / times[2]])
        rows.append([str(layer), *map(figure, times)])
    alone, both = (f"**{statistics.geometric_mean(each):.1f}x**" for each in zip(*speeds, strict=True))
    rows.append(["**Mean speed**", alone, "", both, ""])
    return table(["Layer", "numbadcn", "compiled gather", "With backward: numbadcn", "compiled gather"], rows)
