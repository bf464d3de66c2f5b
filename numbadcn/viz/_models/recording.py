"""Finds the sampling layers of a PyTorch model, or of our own layers."""

import inspect
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias

from numbadcn import layers as inference
from numbadcn.core.arrays import Array, Native, to_host
from numbadcn.core.geometry import make_window
from numbadcn.sampling.rules import DEFAULT
from numbadcn.viz._family import over_all_channels
from numbadcn.viz._layer import AnyLayer, Layer, layer_over
from numbadcn.viz._paths import INPUT, Link, Origin, ancestors_of

if TYPE_CHECKING:
    from torch import nn

Module: TypeAlias = "nn.Module"  # for the files that are imported without PyTorch
Chosen = str | Iterable[str] | Callable[[str, Module], bool] | None  # which of a model's layers are edited
Inputs = tuple[tuple[object, ...], dict[str, object]]  # a model's arguments and its keywords


def _layer_of(model: inference.DCN | inference.DCNv2Plugin, name: str, input: Array, *moves: Array) -> Layer:
    if isinstance(model, inference.DCN):
        (offset, mask), rule = model.offsets(input), model._rule
    else:
        cut, rule = 2 * moves[0].shape[1] // 3, DEFAULT
        offset, mask = to_host("offset", moves[0])[:, :cut], to_host("offset_mask", moves[1])[:, cut:]
    weight = over_all_channels(model._filters.weight.values, input.shape[1])
    window = make_window(tuple(input.shape[2:]), weight.shape[2:], *model._geometry)
    return layer_over(window, rule, offset, mask, weight, name)


def _record_layers(whole: inference.Layer, args: tuple[Array, ...]) -> list[AnyLayer]:
    found, earlier, run = list[AnyLayer](), list[frozenset[int]](), uuid.uuid4().hex

    def walk(model: inference.Layer, name: str, links: list[Link], input: Array, *moves: Array) -> list[Link]:
        """Record the layers inside `model`, and return the links of its output, from those of its input."""
        if isinstance(model, inference.Concat):
            ends = (walk(part, f"{name}[{number}]", links, input) for number, part in enumerate(model))
            return list({link.source: link for own in ends for link in own}.values())
        if isinstance(model, inference.Sequential):
            for number, part in enumerate(model):
                links, input = walk(part, f"{name}[{number}]", links, input), part(input)
            return links
        if not isinstance(model, inference.DCN | inference.DCNv2Plugin):
            return [link._replace(plain=(*link.plain, name)) for link in links]
        earlier.append(ancestors_of(links, earlier))
        found.append(_layer_of(model, name, input, *moves))
        found[-1]._origin = Origin(run, len(found) - 1, 0, tuple(links), earlier[-1])
        return [Link(len(found) - 1)]

    walk(whole, type(whole).__name__, [Link(INPUT)], *args)
    return found


def record(model: "Module | inference.Layer", /, *args: Native, **kwargs: Native) -> list[AnyLayer]:
    """Run `model(*args, **kwargs)` and return a `Layer` or `Queries` for each sampling call, in order.

    It finds numbadcn's, torchvision's, and the attention and RAFT that `convert` knows, as modules or as functions.
    Each is named after the module that calls it, and knows which others feed it. The model runs in eval mode without
    gradients, and is left as it was. It may also be one of `numbadcn.layers`, and then needs no PyTorch.
    """
    if isinstance(model, inference.Layer):
        model(*args, **kwargs)  # checks the inputs
        if not (found := _record_layers(model, args)):
            raise ValueError(f"model ({type(model).__name__}) has no DCN or DCNv2Plugin")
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
