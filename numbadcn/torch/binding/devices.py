"""Tells whether our kernels can take a tensor. Where they cannot, an operation runs as its composite."""

import functools
import warnings

import torch
from torch import Tensor

from numbadcn.core.settings import get_backend
from numbadcn.core.waiting import imported

_gpu_faults: dict[int, str] = {}


def _gpu_fault(number: int) -> str:
    """Return why our kernels cannot run on a GPU, or "" if they can. A GPU that is not there holds fake tensors."""
    if number not in _gpu_faults:
        fault = "no kernels for ROCm" if torch.version.hip else ""
        if not fault and torch.cuda.is_available():
            try:
                imported("numbadcn.cuda.runtime.driver").gpu(number)
            except RuntimeError as error:
                fault = f"no kernels for GPU {number}: {error}"
        _gpu_faults[number] = fault
    return _gpu_faults[number]


_gpu_fault._dynamo_marked_constant = True  # type: ignore[attr-defined]  # its decorator would import the compiler


def missing_kernels(input: Tensor, backend: str | None = None) -> str:
    """Return why our kernels cannot take a tensor, or "" if they can. A backend that was asked for is always tried."""
    if not input.is_cuda:
        return "" if input.is_cpu or input.is_meta else f"no kernels for {input.device.type}"
    fault = _gpu_fault(input.get_device())
    return fault if fault and not (backend or (not torch.compiler.is_compiling() and get_backend())) else ""


@functools.cache
def _warn(fault: str) -> None:
    warnings.warn(f"numbadcn runs PyTorch's own operations, which are slower, as it has {fault}", stacklevel=6)


def warn_of_no_kernels(fault: str) -> None:
    """Warn the first time for each of the faults that `missing_kernels` returns."""
    if not torch.compiler.is_compiling():
        _warn(fault)
