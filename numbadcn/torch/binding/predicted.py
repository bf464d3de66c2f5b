"""Runs a `DCN` and its predictor as one call and one autograd node, where nothing needs to see them apart."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.overrides import has_torch_function_unary

from numbadcn.core.settings import get_backend
from numbadcn.ops.declaration import DECLARED, Arguments
from numbadcn.ops.predicted import predicted_conv
from numbadcn.torch import functions
from numbadcn.torch.binding import eager
from numbadcn.torch.binding.devices import missing_kernels
from numbadcn.torch.binding.routing import PLAIN, without_autocast
from numbadcn.torch.binding.twins import ArgumentError, computed_as

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [getattr(modules, f"_global{name}", True) for name in _HOOKS]  # private: if hidden, assume a hook
_OVERRIDES = "forward", *_HOOKS
_STEPS = "stride", "padding", "dilation"


def _can_run_whole(layer: nn.Module, predictor: nn.Module, input: Tensor) -> bool:
    """Return whether a GPU runs a layer's call, and calling its predictor would do nothing but convolve as it does."""
    is_hooked = any(map(vars(predictor).get, _OVERRIDES)) or any(_GLOBAL_HOOKS)
    if is_hooked or type(predictor) not in (nn.Conv2d, nn.Conv3d):
        return False
    backend = get_backend()
    on_gpu = backend == "emulator" or (backend in (None, "cuda") and input.is_cuda and not missing_kernels(input))
    steps = (predictor.stride, predictor.padding, predictor.dilation) == (layer.stride, layer.padding, layer.dilation)
    is_plain = steps and predictor.padding_mode == "zeros" and predictor.groups == 1
    return on_gpu and is_plain and input.dim() == len(layer.stride) + 2 and not has_torch_function_unary(input)


def run_whole(layer: nn.Module, predictor: nn.Module, input: Tensor) -> Tensor | None:
    """Return a layer's result from one call, or `None` if its predictor must be called. That follows cuDNN's TF32."""
    if not _can_run_whole(layer, predictor, input):
        return None
    filters = predictor.weight, predictor.bias, layer.weight, layer.bias
    if not PLAIN.issuperset(map(type, filters)):
        return None
    input = computed_as(input)
    is_rounded = input.dtype is torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"
    arguments = {
        "input": input,
        "predictor_weight": filters[0],
        "predictor_bias": filters[1],
        "weight": filters[2] * layer.mask_scale if layer.modulated and layer.mask_scale != 1 else filters[2],
        "bias": filters[3],
        "stride": layer.stride,
        "padding": layer.padding,
        "dilation": layer.dilation,
        "modulated": layer.modulated,
        "axes": layer.axes,
        "interpolation": layer.interpolation,
        "border": layer.border,
        "activation": layer.activation,
        "precision": None,
        "predictor_precision": "tf32" if is_rounded else None,
        "backend": get_backend(),  # autograd's thread would not see that of a `with` block
    }
    try:
        return eager.run(eager.switched_call(DECLARED[predicted_conv], arguments), _gradients_of_the_parts)
    except ValueError as error:
        raise ArgumentError(*error.args).with_traceback(error.__traceback__) from None


def _gradients_of_the_parts(grad: Tensor, arguments: Arguments, names: Sequence[str]) -> dict[str, Tensor]:
    """Return the same gradients by the usual operators, which can be differentiated again and watched."""
    creates, moved = torch.is_grad_enabled(), len(arguments["axes"])
    with torch.enable_grad(), without_autocast(grad):
        given = arguments | {name: arguments[name].view_as(arguments[name]) for name in names}
        input, steps = given["input"], [given[name] for name in _STEPS]
        filters = (given[f"predictor_{name}"] for name in ("weight", "bias"))
        plain = torch.conv2d if input.dim() == 4 else torch.conv3d
        offset = plain(input, *(None if each is None else each.to(input.dtype) for each in filters), *steps)
        options = {name: given[name] for name in ("weight", "bias", *_STEPS, "interpolation", "border", "backend")}
        if given["modulated"]:
            offset, logits = offset.split(offset.shape[1] // (moved + 1) * moved, dim=1)
            options["mask"] = logits.sigmoid()
        if input.dim() == 4:
            sums = functions.deform_conv2d(input, offset, **options)
        else:
            sums = functions.deform_conv3d(input, offset, **options, axes=given["axes"])
    found = torch.autograd.grad(sums, [given[name] for name in names], grad, create_graph=creates)
    return dict(zip(names, found, strict=True))
