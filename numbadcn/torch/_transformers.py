"""Puts `deform_attention` inside the layers of Hugging Face's transformers, which is never imported here.

Each of its models has its own copy of the operator: as a child module, as a function that the layer stores, or as
one that the layer's `forward` finds among its globals.
"""

import functools
import types
from typing import Any

from torch import Tensor, nn

from numbadcn.torch._attention import deform_attention

_CHILD, _STORED = "MultiScaleDeformableAttention", "ms_deformable_attn_core"
_GLOBALS = "multi_scale_deformable_attention", "multi_scale_deformable_attention_v2"


def _attend(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int] | None = None,
    method: str = "default",
) -> Tensor:
    """Theirs gives discrete locations no gradient at all, and so an optimiser leaves their parameters alone."""
    locations = sampling_locations.detach() if method == "discrete" else sampling_locations
    return deform_attention(
        value, value_spatial_shapes, locations, attention_weights, points=num_points_list, method=method
    )


class _AttentionCore(nn.Module):
    def forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: Any,
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        return deform_attention(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def _is_theirs(kind: Any) -> bool:
    return getattr(kind, "__module__", "").startswith("transformers.")


def _caller(kind: type) -> Any:
    """The class, among a layer's bases, whose `forward` calls the operator by a global name; or `None`."""
    for base in filter(_is_theirs, kind.__mro__):
        code = getattr(vars(base).get("forward"), "__code__", None)
        if code and set(code.co_names) & set(_GLOBALS):
            return base
    return None


@functools.cache
def _converted_class(kind: Any) -> type:
    """A subclass of the same name, in which that `forward` has globals of its own."""
    base = _caller(kind)
    theirs = base.forward
    scope = theirs.__globals__ | dict.fromkeys(_GLOBALS, _attend)
    del scope["__name__"]  # or `torch.compile` would look in the module of that name instead
    forward = types.FunctionType(theirs.__code__.replace(), scope, None, theirs.__defaults__, theirs.__closure__)
    forward.__kwdefaults__ = theirs.__kwdefaults__

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_converted, (kind,), layer.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": __name__, "_is_converted": True}
    rebound = type(base.__name__, (base,), members)
    return rebound if kind is base else type(kind.__name__, (kind, rebound), {})


def _new_converted(kind: type) -> Any:
    return object.__new__(_converted_class(kind))


def convert_layer(module: nn.Module) -> None:
    """Anything that is not a deformable-attention layer of transformers, or its core, is left as it is."""
    if _is_theirs(type(module)) and type(module).__name__ == _CHILD:
        module.__class__ = _AttentionCore
    elif _is_theirs(vars(module).get(_STORED)):
        setattr(module, _STORED, _attend)
    elif _caller(type(module)) and not hasattr(module, "_is_converted"):
        module.__class__ = _converted_class(module.__class__)
