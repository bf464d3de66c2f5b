"""Runs a `DCN` and its predictor as one call and one autograd node, where nothing needs to see them apart."""

import functools
import operator
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.overrides import has_torch_function_unary

from numbadcn.core.settings import get_backend
from numbadcn.ops.calls import Call
from numbadcn.ops.declaration import DECLARED, Arguments, Option
from numbadcn.ops.predicted import predicted_conv
from numbadcn.torch import functions
from numbadcn.torch.binding import eager
from numbadcn.torch.binding.devices import missing_kernels
from numbadcn.torch.binding.routing import PLAIN, without_autocast
from numbadcn.torch.binding.twins import ArgumentError, computed_as

Filters = tuple[Tensor, Tensor | None, Tensor, Tensor | None]  # the predictor's weight and bias, and then the layer's

HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [getattr(modules, f"_global{name}", True) for name in HOOKS]  # private: if hidden, assume a hook
_OVERRIDES = "forward", *HOOKS
_STEPS = "stride", "padding", "dilation"
OPTIONS = *_STEPS, "interpolation", "border", "activation", "modulated", "axes"
_options_of, _CUDNN = operator.attrgetter(*OPTIONS), torch.backends.cudnn.conv


def can_run_whole(input: Tensor) -> bool:
    """Return whether a GPU runs a layer on `input`, and no function mode or global hook would see its predictor."""
    backend = get_backend()
    on_gpu = backend == "emulator" or (backend in (None, "cuda") and input.is_cuda and not missing_kernels(input))
    return on_gpu and not any(_GLOBAL_HOOKS) and not has_torch_function_unary(input)


def _only_convolves(layer: nn.Module, predictor: nn.Module) -> bool:
    """Return whether calling a layer's predictor would do nothing but convolve, with the layer's own steps."""
    if any(map(vars(predictor).get, _OVERRIDES)) or type(predictor) not in (nn.Conv2d, nn.Conv3d):
        return False
    steps = (predictor.stride, predictor.padding, predictor.dilation) == (layer.stride, layer.padding, layer.dilation)
    return steps and predictor.padding_mode == "zeros" and predictor.groups == 1


def run_whole(layer: nn.Module, predictor: nn.Module, input: Tensor) -> Tensor | None:
    """Return a `DCN`'s result from one call, or `None` if its predictor must be called."""
    if not (can_run_whole(input) and _only_convolves(layer, predictor) and input.dim() == len(layer.stride) + 2):
        return None
    filters = predictor.weight, predictor.bias, layer.weight, layer.bias
    if not PLAIN.issuperset(map(type, filters)):
        return None
    return _as_one(_call(input, filters, layer.mask_scale if layer.modulated else 1, hashable(_options_of(layer))))


def hashable(options: Iterable[Option]) -> tuple[Option, ...]:
    """Return some options with each list as a tuple."""
    given = tuple(options)
    return tuple([tuple(each) if type(each) is list else each for each in given]) if list in map(type, given) else given


def convolve(input: Tensor, filters: Filters, mask_scale: float, options: tuple[Option, ...]) -> Tensor:
    """Return the result of a convolution of images and its predictor, from one call if it can be.

    The `options` are those that `OPTIONS` names.
    """
    call = _call(input, filters, mask_scale, options)
    return _as_one(call) if input.dim() == 4 and can_run_whole(input) else _apart(call.arguments())


@functools.lru_cache(256)
def _without_arrays(*options: Option) -> Call:
    """Return a call of `predicted_conv` that has only its options, since sorting those costs as much as a launch."""
    declaration, names = DECLARED[predicted_conv], (*OPTIONS, "precision", "predictor_precision", "backend")
    return declaration.call(dict.fromkeys(declaration.operands) | dict(zip(names, options, strict=True)))


def _call(input: Tensor, filters: Filters, mask_scale: float, options: tuple[Option, ...]) -> Call:
    """Return the call of `predicted_conv`. The layer follows the switch for TF32 of products, the predictor cuDNN's."""
    input, (predictor_weight, predictor_bias, weight, bias) = computed_as(input), filters
    given = {"input": input, "predictor_weight": predictor_weight}
    if predictor_bias is not None:
        given["predictor_bias"] = predictor_bias
    given["weight"] = weight if mask_scale == 1 else weight * mask_scale
    if bias is not None:
        given["bias"] = bias
    precision = predictor_precision = None
    if input.dtype is torch.float32:
        precision, predictor_precision = eager.matmul_precision(), "tf32" if _CUDNN.fp32_precision == "tf32" else None
    # The backend is named, as autograd's thread would not see that of a `with` block.
    blank = _without_arrays(*options, precision, predictor_precision, get_backend())
    return Call(blank.declaration, given, *blank[2:])


def _as_one(call: Call) -> Tensor:
    try:
        return eager.run(call, _gradients_of_the_parts)
    except ValueError as error:
        raise ArgumentError(*error.args).with_traceback(error.__traceback__) from None


def _apart(given: Arguments) -> Tensor:
    """Return the same result by the usual operators."""
    input, axes, is_flat = given["input"], given["axes"], given["weight"].dim() == 4
    filters = (given[f"predictor_{name}"] for name in ("weight", "bias"))
    filters = (None if each is None else each.to(input.dtype) for each in filters)
    offset = (torch.conv2d if is_flat else torch.conv3d)(input, *filters, *(given[name] for name in _STEPS))
    options = {
        name: given[name] for name in ("weight", "bias", *_STEPS, "interpolation", "border", "activation", "backend")
    }
    if given["modulated"]:
        channels = -3 if is_flat else -4
        offset, logits = offset.split(offset.shape[channels] // (len(axes) + 1) * len(axes), channels)
        options["mask"] = logits.sigmoid()
    if is_flat:
        return functions.deform_conv2d(input, offset, **options)
    return functions.deform_conv3d(input, offset, **options, axes=axes)


def _gradients_of_the_parts(grad: Tensor, arguments: Arguments, names: Sequence[str]) -> dict[str, Tensor]:
    """Return the same gradients by the usual operators, which can be differentiated again and watched."""
    creates = torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast(grad):
        given = arguments | {name: arguments[name].view_as(arguments[name]) for name in names}
        sums = _apart(given | {"activation": None})
    found = torch.autograd.grad(sums, [given[name] for name in names], grad, create_graph=creates)
    return dict(zip(names, found, strict=True))
