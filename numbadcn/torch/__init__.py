"""A drop-in for `torchvision.ops.deform_conv2d`, on PyTorch's stream and allocator. Forward only."""

from typing import Any

import torch

import numbadcn
from numbadcn._geometry import Padding, PerAxis

__all__ = ["deform_conv2d"]


class _NoGradient(torch.autograd.Function):
    """Ties a result to its operands, so that training through it fails instead of learning nothing."""

    @staticmethod
    def forward(context: Any, keywords: dict[str, Any], *arguments: Any) -> torch.Tensor:
        return numbadcn.deform_conv2d(*arguments, **keywords)

    @staticmethod
    def backward(context: Any, grad_output: torch.Tensor) -> None:
        raise NotImplementedError("numbadcn.torch.deform_conv2d has no gradients; it is for inference")


def deform_conv2d(
    input: torch.Tensor,
    offset: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: PerAxis = (1, 1),
    padding: Padding = (0, 0),
    dilation: PerAxis = (1, 1),
    mask: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> torch.Tensor:
    """`numbadcn.deform_conv2d` for tensors. Under autocast the result has autocast's type."""
    if not isinstance(input, torch.Tensor):
        raise TypeError(f"input is a {type(input).__name__}; expected a tensor, or a call of numbadcn.deform_conv2d")
    arguments = offset, weight, bias, stride, padding, dilation, mask
    keywords = {"activation": activation, "precision": precision, "backend": backend, "path": path}
    if torch.overrides.has_torch_function_unary(input):  # lets a mode see the call, as `viz.record` does
        return torch.overrides.handle_torch_function(deform_conv2d, (input,), input, *arguments, **keywords)
    device_type = "cuda" if input.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type) and input.dtype != torch.float64 and not input.is_complex():
        input = input.to(torch.get_autocast_dtype(device_type))  # offsets keep their precision
    if torch.compiler.is_compiling():  # the compiler cannot follow a launch, so the call breaks its graph
        return torch.compiler.disable(_apply)((input, *arguments), keywords)
    return _apply((input, *arguments), keywords)


def _apply(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> torch.Tensor:
    if torch.is_grad_enabled():
        for argument in (*arguments[:4], arguments[-1]):
            if getattr(argument, "requires_grad", False):
                return _NoGradient.apply(keywords, *arguments)
    return numbadcn.deform_conv2d(*arguments, **keywords)
