"""A `DCN` and its predictor as one autograd node, for half precision on a GPU."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from numbadcn._problem import PREDICTOR_UNIT
from numbadcn._waiting import foresight
from numbadcn.ops.gradients import gate
from numbadcn.ops.joined import keyword_options
from numbadcn.ops.predicted import predicted_conv
from numbadcn.sampling.rules import from_text
from numbadcn.torch import _foresight
from numbadcn.torch._calling import call, flat_steps
from numbadcn.torch._operators import JOINED_CONV, without_autocast
from numbadcn.torch._replay import Replayed
from numbadcn.torch._routing import is_watched, needs_gradients

_MOST_PADDING_BYTES = 32 * 10**6  # of the offsets' gradient, which is scratch. The host does not limit so large a layer
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [getattr(modules, f"_global{name}", True) for name in _HOOKS]  # private: if hidden, assume a hook


class Layer(NamedTuple):
    """A `DCN` without its tensors."""

    steps: tuple[Any, ...]  # stride, padding and dilation
    axes: str
    rule: str | None
    activation: str | None
    backend: str

    @property
    def options(self) -> tuple[Any, ...]:
        stride, padding, dilation = self.steps
        keywords: dict[str, Any] = from_text(self.rule)
        return keyword_options(stride, padding, dilation, self.axes, activation=self.activation, **keywords)

    def joined(self, *tensors: Any) -> Tensor:
        """The layer without its predictor, on the input, the predictor's result, the weight and the bias."""
        options = *flat_steps(len(self.steps[0]), *self.steps), self.axes
        return call(JOINED_CONV, tensors, options, (self.activation, None, self.backend, None), self.rule)


def can_absorb(predictor: Any, layer: Layer, input: Tensor) -> bool:
    """Whether calling the predictor would do nothing but an ordinary convolution, of whole vectors of halves."""
    is_hooked = any(map(vars(predictor).get, ("forward", *_HOOKS))) or any(_GLOBAL_HOOKS)
    if is_hooked or type(predictor) not in (nn.Conv2d, nn.Conv3d):
        return False
    ordinary = predictor.padding_mode == "zeros" and predictor.groups == 1
    ordinary = ordinary and (predictor.stride, predictor.padding, predictor.dilation) == layer.steps
    fits = input.itemsize == 2 and input.shape[1] % 8 == 0 < input.numel()
    fits = fits and -predictor.out_channels % PREDICTOR_UNIT * input.nbytes <= _MOST_PADDING_BYTES * input.shape[1]
    return ordinary and fits and not is_watched((predictor.weight, predictor.bias))


def _forward(*arguments: Any) -> tuple[Any, ...]:
    *tensors, layer = arguments
    token = foresight.set(functools.partial(_foresight.build_likely_layers, tensors, layer))
    try:
        return predicted_conv(tensors, layer.options, layer.backend)
    finally:
        foresight.reset(token)


def _backward(*arguments: Any) -> tuple[Any, ...]:
    *tensors, layer, wanted = arguments
    return predicted_conv(tensors, layer.options, layer.backend, wanted)


_run, _run_backward = Replayed(_forward, 5), Replayed(_backward, 7)


def convolve(tensors: tuple[Any, ...], layer: Layer) -> Tensor:
    """The `tensors` are as in `Predicted`."""
    return Predicted.apply(*tensors, layer) if needs_gradients(tensors) else _run(*tensors, layer)[0]


class Predicted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.layer = arguments
        result, both, *_ = _run(*tensors, ctx.layer)
        ctx.save_for_backward(*tensors, both, result if ctx.layer.activation else None)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (*tensors, both, result), wanted = ctx.saved_tensors, ctx.needs_input_grad[:5]
        if torch.is_grad_enabled() or is_watched((grad,)) or torch.are_deterministic_algorithms_enabled():
            return *_through_two_nodes(ctx.layer, grad, tensors, wanted), None
        grad = grad if result is None else gate(ctx.layer.activation, torch, grad, result)
        return *_run_backward(*tensors, both, grad, ctx.layer, wanted), None


def _through_two_nodes(layer: Layer, grad: Tensor, tensors: list[Any], wanted: tuple[bool, ...]) -> list[Any]:
    """The same gradients by the usual operators, which can be differentiated again and watched."""
    creates = torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast(grad):
        input, *filters, weight, bias = tensors = [None if each is None else each.view_as(each) for each in tensors]
        plain = torch.conv2d if input.dim() == 4 else torch.conv3d
        both = plain(input, *(None if each is None else each.to(input.dtype) for each in filters), *layer.steps)
        result = layer.joined(input, both, weight, bias)
    variables = [each for each, needed in zip(tensors, wanted, strict=True) if needed]
    found = iter(torch.autograd.grad(result, variables, grad, create_graph=creates))
    return [next(found) if needed else None for needed in wanted]
