"""A `DCN` and its offset convolution as one autograd node, for half precision on a GPU.

Our kernel predicts the offsets, with no cast, padding or separate bias. PyTorch works out the predictor's gradients:
with so few filters, cuDNN is faster at that than columns are.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from numbadcn._waiting import foresight
from numbadcn.ops.gradients import gate
from numbadcn.torch._calling import flat_steps
from numbadcn.torch._operators import CONV2D, CONV3D, JOINED_CONV
from numbadcn.torch._routing import is_watched, needs_gradients

_PLAIN: dict[type, Any] = {nn.Conv2d: CONV2D, nn.Conv3d: CONV3D}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [getattr(modules, f"_global{name}") for name in _HOOKS]
_convolution_backward = torch.ops.aten.convolution_backward.default
_ACTIVATION, _BACKEND = 4, 6  # among the options of `JOINED_CONV`


def can_absorb(predictor: Any) -> bool:
    """Whether calling it would do nothing but an ordinary convolution."""
    own = vars(predictor)
    if type(predictor) not in _PLAIN or "forward" in own or any(map(own.get, _HOOKS)) or any(_GLOBAL_HOOKS):
        return False
    ordinary = predictor.padding_mode == "zeros" and type(predictor.padding) is tuple
    return ordinary and not is_watched((predictor.weight, predictor.bias))


class _Layer(NamedTuple):
    plain: Any  # the predictor's operator
    steps: tuple[Any, ...]  # its stride, padding and dilation, as PyTorch takes them
    groups: int
    plain_options: tuple[Any, ...]
    options: tuple[Any, ...]  # of `JOINED_CONV`


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None, predictor: Any, options: tuple[Any, ...]) -> Tensor:
    steps, groups = (predictor.stride, predictor.padding, predictor.dilation), predictor.groups
    plain_options = *flat_steps(input.dim() - 2, *steps), groups, None, None, options[_BACKEND], None
    layer = _Layer(_PLAIN[type(predictor)], steps, groups, plain_options, options)
    tensors = input, weight, bias, predictor.weight, predictor.bias
    return Predicted.apply(*tensors, layer) if needs_gradients(tensors) else _run(*tensors, layer)[0]


def _run(input: Tensor, weight: Tensor, bias: Any, filters: Tensor, shifts: Any, layer: _Layer) -> tuple[Tensor, ...]:
    """The result, and the offsets with the mask. `filters` and `shifts` are the predictor's weight and bias."""
    both = layer.plain.call.run(input, filters, shifts, *layer.plain_options)
    return JOINED_CONV.call.run(input, both, weight, bias, *layer.options), both


class Predicted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, filters: Tensor, shifts: Any, layer: Any) -> Tensor:
        def build_ahead() -> None:
            outline = layer.plain.fake(input, filters, shifts, *layer.plain_options).requires_grad_()
            JOINED_CONV.build_ahead(input, outline, weight, bias, *layer.options)

        token, ctx.layer = foresight.set(build_ahead), layer
        try:
            result, both = _run(input, weight, bias, filters, shifts, layer)
        finally:
            foresight.reset(token)
        ctx.save_for_backward(
            input, weight, bias, filters, shifts, both, result if layer.options[_ACTIVATION] else None
        )
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        input, weight, bias, filters, shifts, both, result = ctx.saved_tensors
        plain, steps, groups, plain_options, options = ctx.layer
        of_input, of_weight, of_bias, of_filters, of_shifts, _ = ctx.needs_input_grad
        if torch.is_grad_enabled():  # for second derivatives, which pass through the predictor too
            both = plain.call(input, filters, shifts, *plain_options)
        grad = grad if result is None else gate(options[_ACTIVATION], torch, grad, result)
        wanted = of_input, of_input or of_filters or of_shifts, of_weight, of_bias
        settings = *options[:_ACTIVATION], None, *options[_ACTIVATION + 1 : -1], wanted, options[-1]
        by_input, by_both, by_weight, by_bias = JOINED_CONV.gradients(grad, input, both, weight, bias, *settings)

        by_filters = by_shifts = None
        if of_input or of_filters:
            geometry = None, *steps, False, [0] * len(steps[0]), groups, (of_input, of_filters, False)
            more, by_filters, _ = _convolution_backward(by_both, input, filters.to(input.dtype), *geometry)
        if of_shifts:  # in two steps, as one would keep few of the GPU's blocks busy
            by_shifts = by_both.sum((0, *range(2, grad.dim() - 1)), dtype=torch.float32).sum(1)
        by_input = by_input + more if of_input else None
        return by_input, by_weight if of_weight else None, by_bias if of_bias else None, by_filters, by_shifts, None
