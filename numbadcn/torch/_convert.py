"""Changes a model's layers in place. A layer changes its class and stays the same object, so its parameters, its
hooks and every reference to it are kept."""

import fnmatch
import sys
import warnings
from collections.abc import Callable, Iterable

from torch import nn

from numbadcn._geometry import checked_shape
from numbadcn.sampling.rules import Borders, Interpolations, checked_rule
from numbadcn.torch import _foresight, _transformers
from numbadcn.torch._dcn import DCN, PLAIN_LAYERS, DCN1d, DCN3d, SelfPredicting, check_offset_groups
from numbadcn.torch._modules import DeformConv2d

_DEFORMABLE = {nn.Conv1d: DCN1d, nn.Conv2d: DCN, nn.Conv3d: DCN3d}


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


def convert(model: nn.Module) -> nn.Module:
    """Put our kernels in each layer of `model` that is torchvision's `DeformConv2d`, or deformable attention from
    Hugging Face's transformers. Keys and outputs stay as they were. Returns `model`."""
    _check_model(model)
    theirs = getattr(sys.modules.get("torchvision.ops"), "DeformConv2d", ())
    for name, module in model.named_modules():
        _transformers.convert_layer(module)
        if type(module) is theirs:
            module.__class__ = DeformConv2d
            _foresight.layers.add(module)
        elif isinstance(module, theirs):
            warnings.warn(
                f"{name or 'model'} is a {type(module).__name__}, a subclass of torchvision's DeformConv2d, and is "
                "left as it is; derive it from numbadcn.torch.DeformConv2d instead",
                stacklevel=2,
            )
    return model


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


def make_deformable(
    model: nn.Module,
    layers: str | Iterable[str] | Callable[[str, nn.Conv2d], bool] | None = None,
    *,
    deformable_groups: int = 1,
    modulated: bool = False,
    dims: int | Iterable[int] = 2,
    interpolation: Interpolations = "linear",
    border: Borders | None = None,
) -> nn.Module:
    """Turn some `torch.nn.Conv2d` of `model` into `DCN`s with zero offsets, which leaves its output as it was.

    Args:
        layers: Their names, in which * matches anything; or a test of (name, layer). By default, all but the 1x1.
        deformable_groups: The offset groups of each.
        modulated: Also gives each a mask, which is twice a sigmoid and so starts at 1.
        dims: The kinds of layer to choose from. 1 and 3 turn `Conv1d` and `Conv3d` into `DCN1d` and `DCN3d`.
        interpolation: The output stays as it was if this gives a whole pixel back, as the built-in ones do.
        border: By default, each layer's `padding_mode`.

    Returns:
        `model`.
    """
    _check_model(model)
    if not set(counts := checked_shape("dims", dims if isinstance(dims, int) else list(dims))) <= PLAIN_LAYERS.keys():
        raise ValueError(f"dims is {dims!r}; expected some of 1, 2 and 3")
    chosen = _chosen(model, layers, counts)
    for name, layer in chosen.items():  # nothing changes unless everything can
        if type(layer) not in _DEFORMABLE:
            plain = PLAIN_LAYERS[len(layer.kernel_size)].__name__
            raise ValueError(f"layer {name!r} is a {type(layer).__name__}; expected a torch.nn.{plain} itself")
        check_offset_groups(f"deformable_groups, for layer {name!r},", deformable_groups, layer.in_channels)
        checked_rule(interpolation, layer.padding_mode if border is None else border, len(layer.kernel_size))
    for layer in chosen.values():
        layer.__class__ = _DEFORMABLE[type(layer)]
        layer._take_rule(interpolation, layer.padding_mode if border is None else border, layer._AXES)
        layer._add_predictor(deformable_groups, modulated, mask_scale=2.0)
        _foresight.layers.add(layer)
    return model
