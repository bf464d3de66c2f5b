"""Finds the sampling layers of a PyTorch model, or of our own layers."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias

from numbadcn import layers as inference
from numbadcn.core.arrays import Native
from numbadcn.viz._layer import AnyLayer
from numbadcn.viz._models.own_layers import record_layers

if TYPE_CHECKING:
    from torch import nn

Module: TypeAlias = "nn.Module"  # for the files that are imported without PyTorch
Chosen = str | Iterable[str] | Callable[[str, Module], bool] | None  # which of a model's layers are edited
Inputs = tuple[tuple[object, ...], dict[str, object]]  # a model's arguments and its keywords


def record(model: "Module | inference.Layer", /, *args: Native, **kwargs: Native) -> list[AnyLayer]:
    """Run `model(*args, **kwargs)` and return a `Layer` or `Queries` for each sampling call, in order.

    It finds numbadcn's, torchvision's, and the attention and RAFT that `convert` knows, as modules or as functions.
    Each is named after the module that calls it, and knows which others feed it. The model runs in eval mode without
    gradients, and is left as it was. It may also be one of `numbadcn.layers`, and then needs no PyTorch.
    """
    if isinstance(model, inference.Layer):
        model(*args, **kwargs)  # checks the inputs
        if not (found := record_layers(model, args, **kwargs)):
            raise ValueError(f"model ({type(model).__name__}) has no DCN, DeformConv2d, DCNv2Plugin or GridSample")
        return found

    from numbadcn.viz._models import recorder, watching

    watching.check_model(model, "a numbadcn layer, or ")
    if not (found := recorder.Recorder(model).record(args, kwargs)):
        raise ValueError(
            f"model ({type(model).__name__}) ran no deformable convolution, attention or pooling that is known"
        )
    return found


def spread(model: Module, input: object) -> Inputs:
    """Return a model's arguments and keywords. A tuple or a dict stands for several if the model can take them."""
    if not isinstance(input, Mapping | tuple | list):
        return (input,), {}
    signature = inspect.signature(getattr(model, "forward", model))
    named = [each for each in signature.parameters.values() if each.kind not in (each.VAR_KEYWORD, each.KEYWORD_ONLY)]
    if isinstance(input, Mapping) and (not named or named[0].name in input):
        return (), dict(input)
    if isinstance(input, tuple | list) and named:
        is_open = any(each.kind is each.VAR_POSITIONAL for each in named)
        if is_open or (len(named) >= len(input) and all(_takes_tensors(each) for each in named[1 : len(input)])):
            return tuple(input), {}
    return (input,), {}


def _takes_tensors(parameter: inspect.Parameter) -> bool:
    return parameter.default is None or parameter.default is parameter.empty
