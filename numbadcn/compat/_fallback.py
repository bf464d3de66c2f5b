"""Decides which tensors torchvision's own operator keeps after `install`: those that our kernels cannot take."""

import functools
import warnings

import torch
from torch import Tensor

from numbadcn.core.settings import get_backend
from numbadcn.core.waiting import imported
from numbadcn.torch.binding.devices import missing_kernels


@functools.cache
def _warn(fault: str) -> None:
    warnings.warn(f"torchvision's deform_conv2d runs as it did before install(), as numbadcn has {fault}", stacklevel=4)


@functools.cache
def _compiler_fault(number: int) -> str:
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
        fault = _compiler_fault(input.get_device())
    if fault:
        _warn(fault)
    return bool(fault)
