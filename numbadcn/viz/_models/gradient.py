"""Runs a model as far as one layer, and takes the gradient of one of its outputs by the model's input."""

import contextlib
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree, checkpoint

from numbadcn.core.geometry import frozen
from numbadcn.torch.modules.mixers import _Mixer
from numbadcn.viz._grid import checked_index
from numbadcn.viz._layer import AnyLayer
from numbadcn.viz._models.calls import Call
from numbadcn.viz._models.flow import tensors_in
from numbadcn.viz._models.images import images_in
from numbadcn.viz._models.recording import Inputs
from numbadcn.viz._models.watching import Watcher, check_model, in_eval_mode


class _Reached(Exception):
    """This exception ends the run. Its arguments are the layer's output, and whether that has its channels last."""


class _Seeker(Watcher):
    def __init__(self, model: nn.Module, name: str | None) -> None:
        super().__init__(model)
        self._name, self.names = name, list[str]()

    def on_call(self, name: str, call: Call) -> Tensor:
        result = self.run_call(call)
        if (self._name and self._name.removeprefix(name).startswith(" (plane ")) or name == self._name:
            raise _Reached(result, call.has_channels_last)
        self.names.append(name)
        return result


def _stop_at(module: nn.Module, _: object, result: object) -> None:
    raise _Reached(result, isinstance(module, _Mixer | nn.Linear | nn.LayerNorm))


def _output_of(
    model: nn.Module, layer: object, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[Tensor, bool]:
    modules = {type(model).__name__: model} | dict(model.named_modules(remove_duplicate=False))
    if isinstance(layer, AnyLayer):
        name, module = layer.name, None
    elif isinstance(layer, str | None):
        name, module = layer or type(model).__name__, modules.get(layer or "")
    elif not isinstance(layer, nn.Module):
        raise TypeError(f"layer is a {type(layer).__name__}; expected a module, its name, or an entry of viz.record")
    elif layer not in modules.values():
        raise ValueError(f"layer is a {type(layer).__name__} that is not part of the model")
    else:
        name, module = type(layer).__name__, layer
    seeker = _Seeker(model, None if module is not None else name)
    try:
        with (
            seeker.attached(),
            contextlib.nullcontext() if module is None else module.register_forward_hook(_stop_at),
            # A reentrant checkpoint has no graph inside it, and refuses to give the gradient of the input alone.
            mock.patch.object(checkpoint.CheckpointFunction, "apply", lambda run, _, *inputs: run(*inputs)),
        ):
            model(*args, **kwargs)
    except _Reached as reached:
        if (output := next(tensors_in(reached.args[0]), None)) is None:
            raise TypeError(f"layer {name!r} gave a {type(reached.args[0]).__name__}; expected a tensor") from None
        return output, reached.args[1]
    if module is not None:
        raise ValueError(f"layer {name!r} did not run; expected one that the model calls")
    raise ValueError(f"layer is {name!r}, which names no module; the first sampling layers are {seeker.names[:5]}")


def _image_of(inputs: Inputs, number: int) -> tuple[Tensor, int, tuple[int, ...]]:
    """Return the input that has the picture of some `number`, its axis of channels, and the picture's index in it."""
    floats = [each for each in tensors_in(inputs) if each.is_floating_point() and each.dim() > 2]
    if not floats:
        raise TypeError("input has no image; expected a float tensor (N, C, H, W), alone or in a tuple or a dict")
    images = [each for each in images_in(*inputs) if any(each.array is own for own in floats)]
    is_listed = not any(floats[0] is each for each in (*inputs[0], *inputs[1].values()))
    if not images or images[0].array is not floats[0] or not (floats[0].dim() == 4 or is_listed):  # volumes, signals
        return floats[0], 1, (checked_index("item", number, len(floats[0])),)
    places = [(*each, index) for each in images for index in np.ndindex(each.shape[:-2])]
    return places[checked_index("item", number, len(places))]


def field_of(
    model: nn.Module,
    inputs: Inputs,
    layer: object,
    pixel: object,
    item: int = 0,
    channels_last: bool | None = None,
    picture: int | None = None,
) -> np.ndarray:
    """Return the `receptive_field` of an item over one `picture` of the inputs, by default that of the same number."""
    check_model(model)
    with torch.inference_mode(False), torch.enable_grad(), in_eval_mode(model):
        place = next(model.parameters(), torch.zeros(()))
        inputs = _pytree.tree_map_only(np.ndarray, lambda array: torch.tensor(array.copy()).to(place), inputs)
        leaves, tree = _pytree.tree_flatten(_pytree.tree_map_only(Tensor, lambda each: each.detach().clone(), inputs))
        image, channel_axis, index = _image_of(
            _pytree.tree_unflatten(leaves, tree), item if picture is None else picture
        )
        leaves = [
            image.requires_grad_().clone() if each is image else each for each in leaves
        ]  # a model may write to it
        output, is_last = _output_of(model, layer, *_pytree.tree_unflatten(leaves, tree))

        is_last = (
            is_last or (output.dim() == 3 and image.dim() - len(index) > 2) if channels_last is None else channels_last
        )
        output, at = output.movedim(-1, 1) if is_last and output.dim() > 2 else output, frozen("pixel", pixel)
        at, size = at if isinstance(at, tuple) else (at,), tuple(output.shape[2:])
        if len(at) != len(size) or not all(each in range(side) for each, side in zip(at, size, strict=True)):
            raise ValueError(f"pixel is {pixel!r}; expected a place inside the layer's output, of size {size}")
        if not output.requires_grad:
            raise ValueError("the layer's output has no gradient; expected no detach or no_grad on the way to it")
        length = output[checked_index("item", item, len(output)), :, *at].double().square().sum()
        (gradient,) = torch.autograd.grad(length, image, materialize_grads=True)
    return np.linalg.norm(gradient[index].double().cpu().numpy(), axis=channel_axis - len(index))
