"""Catches the deformable convolutions of a PyTorch model, or of our own layers, as it runs."""

import collections
import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from numbadcn import layers as inference
from numbadcn._arrays import to_host
from numbadcn.viz._family import Volume, dcnv3_layer, dcnv4_layer, ragged_layer
from numbadcn.viz._layer import Layer

_TORCHVISION = "torchvision.deform_conv2d"


def _from_torchvision(input: Any, weight: Any, offset: Any, mask: Any, bias: Any, *numbers: Any) -> dict[str, Any]:
    """The arguments of torchvision's operator, under the names of its function."""
    geometry = {"stride": numbers[0:2], "padding": numbers[2:4], "dilation": numbers[4:6]}
    return {"input": input, "weight": weight, "offset": offset, "mask": mask if numbers[-1] else None, **geometry}


def _rule_of(call: dict[str, Any]) -> dict[str, Any]:
    return {role: call[role] for role in ("interpolation", "border") if role in call}


def _layer_of(call: dict[str, Any], name: str) -> Layer:
    _, channels, *size = call["input"].shape
    filters, group_channels, *kernel = call["weight"].shape
    groups = channels // group_channels
    # Side by side, the weight groups give each input channel its own place on the second axis.
    weight = call["weight"].reshape(groups, filters // groups, -1).swapaxes(0, 1).reshape(-1, channels, *kernel)
    geometry = (call[key] for key in ("stride", "padding", "dilation", "mask"))
    return Layer(call["offset"], kernel, *geometry, input_size=size, weight=weight, name=name, **_rule_of(call))


def _layers_of(function: str, call: dict[str, Any], name: str) -> list[Layer]:
    """Of a call to numbadcn.torch: for a volume its middle plane, and for a ragged batch each item that has pixels."""
    if function == "deform_conv2d":
        return [_layer_of(call, name)]
    if function == "var_conv2d":
        kernel, offset, stride = call["kernel_size"] or call["weight"].shape[2:], call["offset"], call["stride"]
        sizes = {item: size for item, size in enumerate(call["batch"].sizes) if offset is not None and all(size)}
        options = {"mask": call["mask"], "dilation": call["dilation"], **_rule_of(call)}
        return [
            ragged_layer(offset, kernel, stride, **options, item=item, input_size=size, name=f"{name} (item {item})")
            for item, size in sizes.items()
        ]
    size = call.pop("input").shape
    if function == "deform_conv3d":
        geometry = (call[key] for key in ("stride", "padding", "dilation", "mask"))
        volume = Volume(
            call["offset"],
            call["weight"].shape[2:],
            *geometry,
            axes=call["axes"],
            input_size=size[2:],
            name=name,
            **_rule_of(call),
        )
        return [volume.slice(call["offset"].shape[2] // 2)]
    del call["backend"]
    return [(dcnv3_layer if function == "dcnv3" else dcnv4_layer)(**call, input_size=size[1:3], name=name)]


def _within(model: Any, name: str, input: Any, *moves: Any) -> Iterator[Layer]:
    if isinstance(model, inference.Sequential | inference.Concat):
        for number, part in enumerate(model):
            yield from _within(part, f"{name}[{number}]", input)
            input = part(input) if isinstance(model, inference.Sequential) else input
    elif isinstance(model, inference.DCN | inference.DCNv2Plugin):
        if isinstance(model, inference.DCN):
            offset, mask = model.offsets(input)
        else:
            cut = 2 * moves[0].shape[1] // 3
            offset, mask = to_host("offset", moves[0])[:, :cut], to_host("offset_mask", moves[1])[:, cut:]
        call = {"input": input, "weight": model._filters.weight.values, "offset": offset, "mask": mask}
        if isinstance(model, inference.DCN):
            call |= {"interpolation": model._rule.interpolations[1:], "border": model._rule.borders[1:]}
        yield _layer_of(call | dict(zip(("stride", "padding", "dilation"), model._geometry, strict=True)), name)


def record(model: Any, /, *args: Any, **kwargs: Any) -> list[Layer]:
    """Run `model(*args, **kwargs)` and return a `Layer` for each deformable convolution, in order.

    It finds torchvision's and numbadcn's, as modules or as functions, and names each after the module
    that calls it. The model runs in eval mode without gradients, and is left as it was. It may
    also be one of `numbadcn.layers`, and then needs no PyTorch.
    """
    if isinstance(model, inference.Layer):
        model(*args, **kwargs)  # checks the inputs
        found = list(_within(model, type(model).__name__, *args))
        if not found:
            raise ValueError(f"model ({type(model).__name__}) has no DCN or DCNv2Plugin")
        return found

    import torch

    from numbadcn.torch import dcnv3, dcnv4, deform_conv1d, deform_conv2d, deform_conv3d, var_conv2d

    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            f"model is a {type(model).__name__}; expected a numbadcn layer, or a torch.nn.Module that is not scripted"
        )
    layers: list[Layer] = []
    running, calls = [type(model).__name__], collections.Counter[str]()

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is deform_conv1d:  # it is recorded as the volume that it makes
                with self:
                    return inspect.unwrap(function)(*args, **kwargs or {})
            result = function(*args, **kwargs or {})
            name = running[-1] + f" (call {calls[running[-1]] + 1})" * (running[-1] in calls)
            if function in (deform_conv2d, deform_conv3d, var_conv2d, dcnv3, dcnv4):
                call = inspect.signature(function).bind(*args, **kwargs or {})
                call.apply_defaults()
                found = _layers_of(function.__name__, call.arguments, name)
            else:
                found = [_layer_of(_from_torchvision(*args), name)] if str(function).startswith(_TORCHVISION) else []
            layers.extend(found)
            calls.update(running[-1:] if found else [])
            return result

    def leave(*_: Any) -> None:
        running.pop()

    with contextlib.ExitStack() as undo:
        for name, module in model.named_modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if name and not isinstance(module, torch.jit.ScriptModule):
                undo.enter_context(module.register_forward_pre_hook(lambda *_, name=name: running.append(name)))
                undo.enter_context(module.register_forward_hook(leave))
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), Watcher():
            model(*args, **kwargs)
    if not layers:
        raise ValueError(f"model ({type(model).__name__}) ran no deformable convolution of torchvision or numbadcn")
    return layers
