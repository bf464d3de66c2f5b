"""Gives torchvision's `deform_conv2d` the code that runs our kernels, on every tensor that they can take."""

import functools
import warnings
from collections.abc import Callable
from typing import Optional

import torch
from torch import Tensor

import numbadcn.torch
from numbadcn.core.settings import get_backend
from numbadcn.core.waiting import imported
from numbadcn.torch.binding.devices import missing_kernels


@functools.cache
def _warn(fault: str) -> None:
    warnings.warn(f"torchvision's deform_conv2d runs as it did before install(), as numbadcn has {fault}", stacklevel=4)


@functools.cache
def compiler_fault(number: int) -> str:
    """Return why no kernel can be built for a GPU, or "" if one can."""
    try:
        driver, builders = (imported(f"numbadcn.cuda.runtime.{name}") for name in ("driver", "builders"))
        builders.check_compiler(driver.gpu(number).card.architecture)
    except RuntimeError as error:
        return f"no kernels for GPU {number}: {error}"
    return ""


def is_left_to_torchvision(input: object) -> bool:
    """Return whether our kernels cannot take `input`, with a warning the first time for each reason."""
    if not isinstance(input, Tensor) or input.is_cpu:
        return False
    if input.is_mps and torch.is_grad_enabled():  # our composite can train there, where torchvision's operator may not
        return False
    fault = missing_kernels(input)
    if torch.compiler.is_compiling():
        return bool(fault)
    if not fault and input.is_cuda and not get_backend():
        fault = compiler_fault(input.get_device())
    if fault:
        _warn(fault)
    return bool(fault)


# These three names are also given to torchvision's module, where the last is its function as it was.
_numbadcn_deform_conv2d, _numbadcn_is_left = numbadcn.torch.deform_conv2d, is_left_to_torchvision
_numbadcn_original: Callable[..., Tensor]


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,  # noqa: UP045 (TorchScript looks these names up among torchvision's)
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Optional[Tensor] = None,  # noqa: UP045
) -> Tensor:
    """Run torchvision's call on our kernels. Its function is given this code, which reaches every reference to it."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this test)
        if _numbadcn_is_left(input):
            return _numbadcn_original(input, offset, weight, bias, stride, padding, dilation, mask)  # noqa: F821
    return _numbadcn_deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)
