"""Changes a model's layers in place. A layer changes its class and stays the same object, so its parameters, its
hooks and every reference to it are kept."""

import collections
import contextlib
import fnmatch
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import fx, nn

from numbadcn._geometry import checked_shape
from numbadcn._waiting import announce
from numbadcn.sampling.rules import Borders, Interpolations, checked_rule
from numbadcn.torch import _foresight
from numbadcn.torch._dcn import DCN, PLAIN_LAYERS, DCN1d, DCN3d, SelfPredicting, adopt, check_offset_groups
from numbadcn.torch._modules import DeformConv2d
from numbadcn.torch._originals import ATTENTIONS, BY_NAME, _AttentionCore, ours_for
from numbadcn.torch._rebinding import converted_class, methods_of, names_in

_DEFORMABLE = {nn.Conv1d: DCN1d, nn.Conv2d: DCN, nn.Conv3d: DCN3d}
_DEFORMABLE_NAME = re.compile(r"Deform(able)?(Conv|RoI|Roi|Attn|Attention)|^DCN")


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


def _convert_layer(layer: nn.Module) -> bool:
    """Whether that changed it."""
    kind: Any = type(layer)
    stored = {
        name: ours for name, value in vars(layer).items() if not inspect.isclass(value) and (ours := ours_for(value))
    }
    vars(layer).update(stored)
    if kind is getattr(sys.modules.get("torchvision.ops"), "DeformConv2d", None):
        layer.__class__ = DeformConv2d
        _foresight.layers.add(layer)
    elif (kind.__module__.partition(".")[0], kind.__name__) == ("transformers", "MultiScaleDeformableAttention"):
        layer.__class__ = _AttentionCore
    elif not isinstance(layer, fx.GraphModule):
        layer.__class__ = converted_class(kind) or kind
    return bool(stored) or type(layer) is not kind


def _used_by(layer: nn.Module) -> list[tuple[str, Any]]:
    """Its attributes; and the names in its own methods, each with any global of that name."""
    methods = [method for base in type(layer).__mro__ for method in methods_of(base).values()]
    return [*vars(layer).items(), *((name, each.__globals__.get(name)) for each in methods for name in names_in(each))]


def _calls_attention(layer: nn.Module) -> bool:
    used = _used_by(layer)
    found = [*(ours_for(value) for _, value in used), *(BY_NAME.get(name) for name, _ in used)]
    return type(layer).__name__ == "MultiScaleDeformableAttention" or not ATTENTIONS.isdisjoint(found)


@contextlib.contextmanager
def attention_converted(model: nn.Module) -> Iterator[None]:
    """For a while, so that views see other codebases' attention as one call."""
    with contextlib.ExitStack() as undo:
        for layer in filter(_calls_attention, model.modules()):
            undo.callback(setattr, layer, "__class__", type(layer))
            undo.callback(vars(layer).update, {name: each for name, each in vars(layer).items() if ours_for(each)})
            _convert_layer(layer)
        yield


def _is_ours(value: Any) -> bool:
    if inspect.isclass(value) and not issubclass(value, nn.Module):
        value = getattr(value, "apply", value)
    owner = (
        value.__name__
        if inspect.ismodule(value)
        else value.__module__
        if inspect.isclass(value) or inspect.isfunction(value)
        else ""
    )
    return str(owner).startswith("numbadcn")


def _has_our_kernels(layer: nn.Module) -> bool:
    return any(map(_is_ours, [*type(layer).__mro__, *(value for _, value in _used_by(layer))]))


def _seems_deformable(layer: nn.Module) -> bool:
    names = (name for base in type(layer).__mro__ for method in methods_of(base).values() for name in names_in(method))
    return (
        bool(_DEFORMABLE_NAME.search(getattr(layer, "original_name", type(layer).__name__))) or "deform_conv2d" in names
    )


def _listed(layers: dict[str, nn.Module]) -> str:
    counts = collections.Counter(type(layer).__name__ for layer in layers.values())
    names = ", ".join(list(layers)[:3]) + ", ..." * (len(layers) > 3)
    return f"{', '.join(f'{count} {kind}' for kind, count in counts.items())} ({names})"


def convert(model: nn.Module) -> nn.Module:
    """Put our kernels in each deformable layer of `model`. Keys and outputs stay as they were. Returns `model`.

    It takes torchvision's layer, and any whose methods call a known operation: torchvision's function, or one of mmcv,
    detectron2, BasicSR, DCNv2 to DCNv4, Deformable DETR or transformers. It says on stderr what it changed, and warns
    of what it could not.
    """
    _check_model(model)
    layers = {name or "the model itself": layer for name, layer in model.named_modules()}
    changed = {name: layer for name, layer in layers.items() if _convert_layer(layer)}
    ours = set(filter(_has_our_kernels, layers.values()))
    left = {name: each for name, each in layers.items() if _seems_deformable(each) and ours.isdisjoint(each.modules())}
    if changed:
        announce(f"converted {_listed(changed)}.")
    if left or not ours:
        warnings.warn(
            f"convert {f'left {_listed(left)} unchanged' if left else 'changed nothing'}: it found no call of a known "
            "deformable operation in a layer's own methods. numbadcn.compat.install() reaches calls from anywhere",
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
    mask_scale: float = 2.0,
    dims: int | Iterable[int] = 2,
    interpolation: Interpolations = "linear",
    border: Borders | None = None,
) -> nn.Module:
    """Turn some `torch.nn.Conv2d` of `model` into `DCN`s with zero offsets, which leaves its output as it was.

    Args:
        layers: Their names, in which * matches anything; or a test of (name, layer). By default, all but the 1x1.
        deformable_groups: The offset groups of each.
        modulated: Also gives each a mask, which is `mask_scale` times a sigmoid.
        mask_scale: With 2, the mask starts at 1. Checkpoints of mmcv and CenterNet need 1, which halves the output.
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
        layer._add_predictor(deformable_groups, modulated, mask_scale)
        _foresight.layers.add(layer)
    for parent in model.modules():
        for name, child in parent.named_children():
            adopt(parent, name, child)
    if not chosen:
        others = sorted(
            count
            for count, kind in PLAIN_LAYERS.items()
            if count not in counts and any(type(each) is kind for each in model.modules())
        )
        reason = (
            f"dims={tuple(others)} would take its other convolutions" if others else "no plain convolution was chosen"
        )
        warnings.warn(f"make_deformable changed nothing: {reason}", stacklevel=2)
    return model
