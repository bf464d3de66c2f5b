"""Puts our kernels in a model's deformable layers, in place.

A layer changes its class and stays the same object, so its parameters, its hooks and every reference to it are kept.
"""

import collections
import contextlib
import inspect
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import fx, nn

from numbadcn.core.waiting import announce
from numbadcn.torch.binding import foresight
from numbadcn.torch.conversion import warps
from numbadcn.torch.conversion.joining import joined_class
from numbadcn.torch.conversion.originals import _AttentionCore
from numbadcn.torch.conversion.rebinding import converted_class, methods_of, names_in
from numbadcn.torch.conversion.recognition import (
    Unconvertible,
    check_attention_core,
    function_in,
    has_attentions_name,
    is_unpatched,
    is_untried,
    tried_for,
)
from numbadcn.torch.conversion.restricted import Restricted
from numbadcn.torch.conversion.wrappers import hidden_by, renewed_attributes
from numbadcn.torch.modules.convolutions import DeformConv2d

_DEFORMABLE_NAME = re.compile(r"Deform(able)?(Conv|RoI|Roi|Attn|Attention)|^DCN")
_NO_CALL = (
    "it found no call of a known deformable operation in a layer's own methods. numbadcn.compat.install() reaches "
    "calls from anywhere"
)


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


class Swap(NamedTuple):
    """A swap holds a class and some attributes to give a layer."""

    layer: nn.Module
    kind: type
    attributes: dict[str, object]
    is_untried: bool = False  # whether an operation that it replaces cannot run here, to be compared with ours

    def make(self) -> "Swap":
        """Change the layer, and return the swap that changes it back."""
        layer = self.layer
        back = Swap(layer, type(layer), {name: vars(layer)[name] for name in self.attributes if name in vars(layer)})
        layer.__class__ = self.kind
        vars(layer).update(self.attributes)
        return back


def _is_torchvisions(layer: nn.Module) -> bool:
    """Return whether a layer is torchvision's own, with nothing patched or added that ours would take otherwise."""
    module = sys.modules.get("torchvision.ops.deform_conv")
    return (
        module is not None
        and type(layer) is module.DeformConv2d
        and all(is_unpatched(each, module.__name__) for each in (module.DeformConv2d.forward, module.deform_conv2d))
        and not hidden_by(DeformConv2d, layer)
    )


def _swap_for(layer: nn.Module, grids: bool = False) -> Swap | None:
    """Return what puts our kernels in a layer, if it calls a known operation. This may raise `Unconvertible`."""
    kind = type(layer)
    held = {name: each for name, each in vars(layer).items() if not inspect.isclass(each)}
    stored: dict[str, object] = {name: ours for name, each in held.items() if (ours := tried_for(each))}
    if _is_torchvisions(layer):
        kind = DeformConv2d
    elif (kind.__module__.partition(".")[0], kind.__name__) == ("transformers", "MultiScaleDeformableAttention"):
        check_attention_core(kind)
        kind = _AttentionCore
    elif warps.is_rafts_block(layer):
        kind = warps.CorrBlock
    elif not isinstance(layer, fx.GraphModule):
        with_grids = converted_class(vars(kind).get("_converted_from", kind), True) if grids else None
        kind = with_grids if with_grids and with_grids._has_grids else converted_class(kind) or kind
    if kind is type(layer) and not stored:
        return None
    methods = () if kind is type(layer) else getattr(kind, "_converted_methods", ["forward"])
    untried = getattr(kind, "_is_untried", False) or any(is_untried(held[name]) for name in stored)
    return Swap(
        layer, kind, (renewed_attributes(layer, kind, {*methods, *stored}) if methods else {}) | stored, untried
    )


def _used_by(layer: nn.Module) -> list[tuple[str, object]]:
    """Return a layer's attributes, and the names in its own methods, each with any global of that name."""
    methods = [method for base in type(layer).__mro__ for method in methods_of(base).values()]
    return [*vars(layer).items(), *((name, each.__globals__.get(name)) for each in methods for name in names_in(each))]


def _calls_attention(layer: nn.Module) -> bool:
    is_core = type(layer).__name__ == "MultiScaleDeformableAttention" or warps.is_rafts_block(layer)
    return is_core or any(has_attentions_name(*each) for each in _used_by(layer))


def attention_swaps(model: nn.Module) -> list[Swap]:
    """Return the swaps after which views see other codebases' attention, and each lookup of RAFT's, as one call."""
    swaps = []
    for layer in filter(_calls_attention, model.modules()):
        with contextlib.suppress(Unconvertible):
            swaps.append(_swap_for(layer))
    return list(filter(None, swaps))


@contextlib.contextmanager
def swapped(swaps: Iterable[Swap]) -> Iterator[list[Swap]]:
    """Make the swaps for the length of a block, which is given those that undo them."""
    back: list[Swap] = []
    try:
        back.extend(swap.make() for swap in swaps)
        yield back
    finally:
        for swap in back:
            swap.make()


def _is_ours(value: object) -> bool:
    if isinstance(value := function_in(value), Restricted):
        return True
    if inspect.ismodule(value):
        return value.__name__.startswith("numbadcn")
    if inspect.isclass(value) and not issubclass(value, nn.Module):
        value = getattr(value, "apply", value)
    return (inspect.isclass(value) or inspect.isfunction(value)) and str(value.__module__).startswith("numbadcn")


def _has_our_kernels(layer: nn.Module) -> bool:
    return any(map(_is_ours, [*type(layer).__mro__, *(value for _, value in _used_by(layer))]))


def _seems_deformable(layer: nn.Module) -> bool:
    name = getattr(layer, "original_name", type(layer).__name__)
    return bool(_DEFORMABLE_NAME.search(name)) or "deform_conv2d" in dict(_used_by(layer))


def _listed(layers: dict[str, nn.Module]) -> str:
    counts = collections.Counter(type(layer).__name__ for layer in layers.values())
    names = ", ".join(list(layers)[:3]) + ", ..." * (len(layers) > 3)
    return f"{', '.join(f'{count} {kind}' for kind, count in counts.items())} ({names})"


def _join(layer: nn.Module) -> bool:
    """Make a layer's predictor and operation one call, if it has such a pair, and return whether it has."""
    if kind := joined_class(layer):
        layer.__class__ = kind
    return bool(kind)


def convert(model: nn.Module, *, grid_sample: bool = False) -> nn.Module:
    """Put numbadcn's kernels in each deformable layer of `model`, and return `model`. Keys and outputs stay the same.

    It takes torchvision's layer, and any layer whose methods call a known operation: torchvision's function, or one of
    mmcv, detectron2, BasicSR, DCNv2 to DCNv4, transformers, Deformable DETR, RT-DETR, D-FINE, RF-DETR or ultralytics.
    Each operation is first compared with numbadcn's on small inputs, and a layer is left unchanged if they differ.
    `convert` says on stderr what it changed, and warns of the rest.

    On a GPU, a layer and the convolution that predicts its offsets become one call, where a trace of its `forward`
    proves that to be the same. A converted RAFT of torchvision's holds no volume of all pairs.

    Args:
        model: A PyTorch module, which is changed in place.
        grid_sample: Whether to convert layers that call PyTorch's `grid_sample` too, themselves or through a helper.

    Examples:
        >>> import torchvision
        >>> model = nd.torch.convert(torch.nn.ModuleList([torchvision.ops.DeformConv2d(4, 8, 3)]))
        >>> isinstance(model[0], nd.torch.DeformConv2d)
        True
    """
    check_model(model)
    layers = {name or "the model itself": layer for name, layer in model.named_modules()}
    swaps, left = {}, collections.defaultdict[str, dict[str, nn.Module]](dict)  # by the reason
    for name, layer in layers.items():
        try:
            if swap := _swap_for(layer, grid_sample):
                swaps[name] = swap
        except Unconvertible as reason:
            left[str(reason)][name] = layer
    for swap in swaps.values():
        swap.make()
        if swap.kind is DeformConv2d:
            foresight.layers.add(swap.layer)
    joined = {name: layer for name, layer in layers.items() if _join(layer)}
    refused = {layer for each in left.values() for layer in each.values()}
    ours = set(filter(_has_our_kernels, layers.values()))
    for name, layer in layers.items():
        if _seems_deformable(layer) and (ours | refused).isdisjoint(layer.modules()):
            left[_NO_CALL][name] = layer
    if swaps:
        untried = {name: swap.layer for name, swap in swaps.items() if swap.is_untried}
        note = f" The operations of {_listed(untried)} cannot run here, and are known by name and arguments alone."
        announce(f"converted {_listed({name: layers[name] for name in swaps})}.{note * bool(untried)}")
    if joined:
        announce(f"on a GPU, each of {_listed(joined)} is one call with its offset convolution.")
    for why, each in left.items():
        warnings.warn(f"convert left {_listed(each)} unchanged: {why}", stacklevel=2)
    if not (left or ours):
        warnings.warn(f"convert changed nothing: {_NO_CALL}", stacklevel=2)
    return model
