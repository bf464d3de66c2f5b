"""Turns a model's plain convolutions into deformable ones, in place."""

import fnmatch
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import nn

from numbadcn.core.geometry import checked_shape
from numbadcn.sampling.rules import Borders, Interpolations, checked_rule
from numbadcn.torch.binding import foresight
from numbadcn.torch.conversion.convert import Swap, check_model
from numbadcn.torch.conversion.recognition import Unconvertible, is_unpatched
from numbadcn.torch.conversion.wrappers import hidden_by, renewed_attributes
from numbadcn.torch.modules.interpolating import Parameter
from numbadcn.torch.modules.self_predicting import (
    DCN,
    PLAIN_LAYERS,
    DCN1d,
    DCN3d,
    SelfPredicting,
    adopt,
    check_offset_groups,
)

_DEFORMABLE = {nn.Conv1d: DCN1d, nn.Conv2d: DCN, nn.Conv3d: DCN3d}


def _chosen(
    model: nn.Module, layers: str | Iterable[str] | Callable[[str, nn.Conv2d], bool] | None, dims: tuple[int, ...]
) -> dict[str, nn.Conv2d]:
    kinds = tuple(PLAIN_LAYERS[each] for each in dims)
    predictors = {module.predictor for module in model.modules() if isinstance(module, SelfPredicting)}
    plain = {name: each for name, each in model.named_modules() if isinstance(each, kinds) and each not in predictors}
    if layers is None:
        return {name: each for name, each in plain.items() if max(each.kernel_size) > 1}
    if callable(layers):
        return {name: each for name, each in plain.items() if layers(name, each)}
    chosen: dict[str, nn.Conv2d] = {}
    for pattern in [layers] if isinstance(layers, str) else layers:
        if not isinstance(pattern, str):
            raise TypeError(f"layers has a {type(pattern).__name__}; expected names, such as 'layer3.*.conv2'")
        if not (names := [name for name in plain if fnmatch.fnmatchcase(name, pattern)]):
            named = " or ".join(f"torch.nn.{kind.__name__}" for kind in kinds)
            raise ValueError(f"layers has {pattern!r}, which names no {named}; the first are {list(plain)[:5]}")
        chosen |= {name: plain[name] for name in names}
    return chosen


def _deformable_swap(layer: nn.Conv2d) -> Swap:
    """Return the swap that makes a plain convolution a DCN, or raise `Unconvertible` if its output would change."""
    plain, kind = type(layer), _DEFORMABLE[type(layer)]
    steps = plain.forward, getattr(layer._conv_forward, "__func__", None)
    if not all(is_unpatched(each, plain.__module__) for each in steps):
        raise Unconvertible("PyTorch's code for it has been replaced, and a DCN would not run the replacement")
    if names := hidden_by(kind, layer) + [name for name in layer._modules if name.startswith("conv_offset")]:
        raise Unconvertible(f"it has an attribute {names[0]!r}, which means something else to a DCN")
    if layer.weight.is_complex():
        raise Unconvertible("its weight is complex")
    if layer.padding_mode != "zeros" and not isinstance(layer.padding, str):
        sides = [side for side in layer.padding[::-1] for _ in range(2)]
        if sides != list(layer._reversed_padding_repeated_twice):
            raise Unconvertible("its padding was changed after it was built, which PyTorch ignores in this mode")
    if layer.weight.is_meta and "forward" in vars(layer):
        raise Unconvertible("its weights are offloaded, and the hook would load no predictor; offload it afterwards")
    return Swap(layer, kind, renewed_attributes(layer, kind, ["forward"]))


def _copied(parameter: Parameter, device: torch.device) -> Parameter:
    if not isinstance(parameter, torch.Tensor):
        return parameter
    values = parameter.detach().to(device, copy=True)
    return nn.Parameter(values, parameter.requires_grad) if isinstance(parameter, nn.Parameter) else values


def make_deformable(
    model: nn.Module,
    layers: str | Iterable[str] | Callable[[str, nn.Conv2d], bool] | None = None,
    *,
    deformable_groups: int = 1,
    modulated: bool = False,
    mask_scale: float = 2.0,
    dims: int | Iterable[int] = 2,
    interpolation: Interpolations = "linear",
    border: Borders | None = None,
    parameter: Parameter = None,
) -> nn.Module:
    """Turn some `torch.nn.Conv2d` of `model` into `DCN`s with zero offsets, which leaves its output as it was.

    Args:
        layers: Their names, in which * matches anything; or a test of (name, layer). By default, all but the 1x1.
        deformable_groups: The offset groups of each.
        modulated: Also gives each a mask, which is `mask_scale` times a sigmoid.
        mask_scale: With 2, the mask starts at 1. Checkpoints of mmcv and CenterNet need 1, which halves the output.
        dims: The kinds of layer to choose from. 1 and 3 turn `Conv1d` and `Conv3d` into `DCN1d` and `DCN3d`.
        interpolation: The output stays as it was if this gives a whole pixel back, as all built-in ones but
            "gaussian" do.
        border: By default, each layer's `padding_mode`.
        parameter: The interpolation's, if it has one. Each layer gets a copy, and learns it if it is an `nn.Parameter`.

    Returns:
        `model`.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 8, 1))
        >>> before = model(image := torch.rand(1, 3, 9, 9))
        >>> [type(layer).__name__ for layer in nd.torch.make_deformable(model)]
        ['DCN', 'Conv2d']
        >>> torch.allclose(model(image), before, atol=1e-5)
        True
    """
    check_model(model)
    if not set(counts := checked_shape("dims", dims if isinstance(dims, int) else list(dims))) <= PLAIN_LAYERS.keys():
        raise ValueError(f"dims is {dims!r}; expected some of 1, 2 and 3")
    chosen, swaps = _chosen(model, layers, counts), []
    for name, layer in chosen.items():  # nothing changes unless everything can
        if type(layer) not in _DEFORMABLE:
            plain = PLAIN_LAYERS[len(layer.kernel_size)].__name__
            raise ValueError(f"layer {name!r} is a {type(layer).__name__}; expected a torch.nn.{plain} itself")
        check_offset_groups(f"deformable_groups, for layer {name!r},", deformable_groups, layer.in_channels)
        rule = checked_rule(interpolation, layer.padding_mode if border is None else border, len(layer.kernel_size))
        rule.check_parameter(parameter)
        try:
            swaps.append(_deformable_swap(layer))
        except Unconvertible as error:
            raise ValueError(f"layer {name!r} cannot keep its output, so leave it out of layers: {error}") from None
    for swap in swaps:
        layer = swap.make().layer
        own = _copied(parameter, layer.weight.device)
        layer._take_rule(interpolation, layer.padding_mode if border is None else border, own)
        layer._add_predictor(deformable_groups, modulated, mask_scale)
        foresight.layers.add(layer)
    for parent in model.modules():
        for name, child in parent.named_children():
            adopt(parent, name, child)
    if not chosen:
        kinds = set(map(type, model.modules()))
        others = tuple(count for count, kind in PLAIN_LAYERS.items() if count not in counts and kind in kinds)
        reason = f"dims={others} would take its other convolutions" if others else "no plain convolution was chosen"
        warnings.warn(f"make_deformable changed nothing: {reason}", stacklevel=2)
    return model
