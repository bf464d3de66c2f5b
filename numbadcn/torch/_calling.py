"""What every differentiable function does: follow autocast, and choose between kernels, composite and ONNX."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from numbadcn._arrays import library_of
from numbadcn._geometry import frozen_steps, padding_pairs, per_axis
from numbadcn._settings import BACKENDS, get_backend, one_of
from numbadcn._waiting import imported
from numbadcn.ops.checks import finish_options
from numbadcn.ops.dispatch import PATHS
from numbadcn.torch import _onnx
from numbadcn.torch._operators import SAME, Convolution
from numbadcn.torch._routing import is_watched

Result = TypeVar("Result")


def _can_autocast(input: Tensor) -> bool:
    return torch.amp.is_autocast_available(input.device.type)


_gpu_faults: dict[int, str] = {}


@functools.cache
def _warn_of_no_kernels(fault: str) -> None:
    warnings.warn(f"numbadcn runs PyTorch's own operations, which are slower, as it has {fault}", stacklevel=6)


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


def without_kernels(fault: str, composite: Callable[..., Result], *arguments: Any) -> Result:
    """Return `composite(*arguments)`, with a warning the first time for each `fault`."""
    if not torch.compiler.is_compiling():
        _warn_of_no_kernels(fault)
    return composite(*arguments)


def computed_as(input: Any, name: str = "input") -> Tensor:
    """The input in the type of the result. Other operands keep theirs, so offsets keep their precision."""
    if not isinstance(input, Tensor):
        raise TypeError(f"{name} is a {type(input).__name__}; expected a tensor, or a call of numbadcn's own function")
    device_type = "cuda" if input.is_cuda else "cpu" if input.is_cpu or not _can_autocast(input) else input.device.type
    if torch.is_autocast_enabled(device_type) and input.dtype != torch.float64 and not input.is_complex():
        return input.to(torch.get_autocast_dtype(device_type))
    return input if input.is_floating_point() or input.is_complex() else input.float()


def _checked_steps(axes: int, stride: Any, padding: Any, dilation: Any) -> tuple[Any, ...]:
    flat = [side for pair in padding_pairs(padding, axes) for side in ((SAME, SAME) if pair == "same" else pair)]
    return per_axis("stride", stride, axes), tuple(flat), per_axis("dilation", dilation, axes)


_known_steps = functools.lru_cache(maxsize=1024)(_checked_steps)


def flat_steps(axes: int, *steps: Any) -> tuple[Any, ...]:
    """Stride, padding and dilation as the operators take them."""
    return _checked_steps(axes, *steps) if torch.compiler.is_compiling() else _known_steps(axes, *frozen_steps(*steps))


def as_tensor(name: str, array: Any, like: Tensor, optional: tuple[str, ...] = ()) -> Any:
    if isinstance(array, Tensor) or (array is None and name in optional):
        return array
    library = library_of(name, array)
    return library_of("input", like).from_numpy(library.to_numpy(array), library.describe(name, array).device)


def as_volumes(input: Any, offset: Any, weight: Any, mask: Any) -> dict[str, Any]:
    """The operands of a convolution of signals, as volumes of one row."""
    volumes, input = {}, computed_as(input)
    for name, given in (("input", input), ("offset", offset), ("weight", weight), ("mask", mask)):
        signal = as_tensor(name, given, input, ("mask",))
        if signal is not None and signal.dim() != 3:
            raise ValueError(f"{name} has shape {tuple(signal.shape)}; expected three axes, the last along the signal")
        volumes[name] = None if signal is None else signal[:, :, None, None]
    return volumes


def call(
    convolution: Convolution,
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    finish: tuple[Any, ...],
    *rule: str | None,
) -> Tensor:
    """`finish` is the activation, precision, backend and path, or the backend alone."""
    backend = one_of("backend", finish[-2 if finish[1:] else 0], BACKENDS)
    checked: tuple[Any, ...] = (backend,)
    if finish[1:]:
        checked = *finish_options(*finish[:2]), *checked, one_of("path", finish[3], PATHS)
    checked += rule
    if (fault := missing_kernels(tensors[0], backend)) and not (tensors[0].is_cuda and torch.onnx.is_in_onnx_export()):
        return without_kernels(fault, convolution.in_pytorch, *tensors, *options, *checked)
    if not is_watched(tensors):
        return convolution.call.unwatched(*tensors, *options, *checked)

    given = [
        as_tensor(name, each, tensors[0], convolution.optional)
        for name, each in zip(convolution.tensors, tensors, strict=True)
    ]
    if is_watched(given) and torch.onnx.is_in_onnx_export():
        return _onnx.export(convolution, *given, *options, *checked)
    return convolution.call(*given, *options, *checked)
