"""Finds the sampling layers of a PyTorch model, or of our own layers."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    Each is named after the module that calls it, and knows which others feed it and where it lies on the model's
    images.

    Args:
        model: A PyTorch module, which runs in eval mode without gradients and is left as it was. It may also be one of
            `numbadcn.layers`, and then needs no PyTorch.
        args: The model's inputs, such as images (N, C, H, W).
        kwargs: The model's keyword inputs.

    Examples:
        >>> model = torch.nn.Sequential(nd.torch.DCN(3, 8, 3), torch.nn.ReLU(), nd.torch.DCN(8, 8, 3))
        >>> [(layer.name, layer.offset.shape) for layer in nd.viz.record(model, torch.rand(1, 3, 9, 9))]
        [('0', (1, 18, 7, 7)), ('2', (1, 18, 5, 5))]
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
        if _is_a_batch(input, named):
            return (input,), {}
        is_open = any(each.kind is each.VAR_POSITIONAL for each in named)
        if is_open or (len(named) >= len(input) and all(_takes_tensors(each) for each in named[1 : len(input)])):
            return tuple(input), {}
    return (input,), {}


def _is_a_batch(members: Sequence[object], parameters: list[inspect.Parameter]) -> bool:
    """Return whether some `members` are the items of a detector's one argument: single images, or a dict for each."""
    if any(each.default is each.empty and each.kind is not each.VAR_POSITIONAL for each in parameters[1:]):
        return False
    shapes = [getattr(each, "shape", ()) for each in members]
    if isinstance(members, tuple):
        return parameters[0].kind is not parameters[0].VAR_POSITIONAL and all(each[:-2] == (3,) for each in shapes)
    return all(each[:-2] in ((1,), (3,), (4,)) for each in shapes) or all(isinstance(each, Mapping) for each in members)


def _takes_tensors(parameter: inspect.Parameter) -> bool:
    return parameter.default is None or parameter.default is parameter.empty
