"""The differentiable functions. They follow autocast, and PyTorch's switches for TF32 and for determinism."""

import contextlib
import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from numbadcn._arrays import library_of
from numbadcn._geometry import Padding, PerAxis, frozen, frozen_steps, padding_pairs, per_axis, whole_number
from numbadcn._ragged import Ragged
from numbadcn._settings import BACKENDS, one_of
from numbadcn.ops import ragged
from numbadcn.ops.checks import count_groups, finish_options, flag
from numbadcn.ops.dcn import checked_scale
from numbadcn.ops.deform import moved_axes
from numbadcn.ops.deform1d import volume_options
from numbadcn.ops.dispatch import PATHS
from numbadcn.ops.points import outline
from numbadcn.sampling.rules import Borders, Interpolations, as_text
from numbadcn.torch import _onnx, _operators
from numbadcn.torch._operators import SAME, Convolution
from numbadcn.torch._routing import is_watched


def _can_autocast(input: Tensor) -> bool:
    return torch.amp.is_autocast_available(input.device.type)


@functools.cache
def _warn_of_no_kernels(device_type: str) -> None:
    warnings.warn(
        f"numbadcn has no kernels for {device_type}, and runs PyTorch's own operations there, which are slower",
        stacklevel=5,
    )


def _without_kernels(convolution: Convolution, input: Tensor, *rest: Any) -> Tensor:
    if not torch.compiler.is_compiling():
        _warn_of_no_kernels(input.device.type)
    with torch.autocast(input.device.type, enabled=False) if _can_autocast(input) else contextlib.nullcontext():
        return convolution.in_pytorch(input, *rest)


def _computed_as(input: Any) -> Tensor:
    """The input in the type of the result. Other operands keep theirs, so offsets keep their precision."""
    if not isinstance(input, Tensor):
        raise TypeError(f"input is a {type(input).__name__}; expected a tensor, or a call of numbadcn's own function")
    device_type = "cuda" if input.is_cuda else "cpu" if input.is_cpu or not _can_autocast(input) else input.device.type
    if torch.is_autocast_enabled(device_type) and input.dtype != torch.float64 and not input.is_complex():
        return input.to(torch.get_autocast_dtype(device_type))
    return input if input.is_floating_point() or input.is_complex() else input.float()


def _checked_steps(axes: int, stride: Any, padding: Any, dilation: Any) -> tuple[Any, ...]:
    flat = [side for pair in padding_pairs(padding, axes) for side in ((SAME, SAME) if pair == "same" else pair)]
    return per_axis("stride", stride, axes), tuple(flat), per_axis("dilation", dilation, axes)


_known_steps = functools.lru_cache(maxsize=1024)(_checked_steps)


def _steps(axes: int, *steps: Any) -> tuple[Any, ...]:
    """Stride, padding and dilation as the operators take them."""
    return _checked_steps(axes, *steps) if torch.compiler.is_compiling() else _known_steps(axes, *frozen_steps(*steps))


def _as_tensor(name: str, array: Any, like: Tensor, optional: tuple[str, ...] = ()) -> Tensor | None:
    if isinstance(array, Tensor) or (array is None and name in optional):
        return array
    library = library_of(name, array)
    return library_of("input", like).from_numpy(library.to_numpy(array), library.describe(name, array).device)


def _call(
    convolution: Convolution,
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    finish: tuple[Any, ...],
    *rule: str | None,
) -> Tensor:
    """`finish` is the activation, precision, backend and path, or the backend alone."""
    checked: tuple[Any, ...] = (one_of("backend", finish[-2 if finish[1:] else 0], BACKENDS),)
    if finish[1:]:
        checked = *finish_options(*finish[:2]), *checked, one_of("path", finish[3], PATHS)
    checked += rule
    if not (tensors[0].is_cuda or tensors[0].is_cpu or tensors[0].is_meta):
        return _without_kernels(convolution, *tensors, *options, *checked)
    if not is_watched(tensors):
        return convolution.call.unwatched(*tensors, *options, *checked)

    given = [
        _as_tensor(name, each, tensors[0], convolution.optional)
        for name, each in zip(convolution.tensors, tensors, strict=True)
    ]
    if is_watched(given) and torch.onnx.is_in_onnx_export():
        return _onnx.export(convolution, *given, *options, *checked)
    return convolution.call(*given, *options, *checked)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = (1, 1),
    padding: Padding = (0, 0),
    dilation: PerAxis = (1, 1),
    mask: Tensor | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Tensor:
    """`numbadcn.deform_conv2d` with gradients: a drop-in for `torchvision.ops.deform_conv2d`."""
    if has_torch_function_unary(input):  # lets a mode see the call, as `viz.record` does
        arguments = input, offset, weight, bias, stride, padding, dilation, mask
        finish = {"activation": activation, "precision": precision, "backend": backend, "path": path}
        rule = {"interpolation": interpolation, "border": border}
        return handle_torch_function(deform_conv2d, (input,), *arguments, **rule, **finish)
    tensors, steps = (_computed_as(input), offset, weight, bias, mask), _steps(2, stride, padding, dilation)
    return _call(
        _operators.DEFORM_CONV2D,
        tensors,
        steps,
        (activation, precision, backend, path),
        as_text(interpolation, border, 2),
    )


def deform_conv3d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
    *,
    axes: str = "zyx",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Tensor:
    """`numbadcn.deform_conv3d` with gradients."""
    finish = {"activation": activation, "precision": precision, "backend": backend, "path": path}
    if has_torch_function_unary(input):
        arguments = input, offset, weight, bias, stride, padding, dilation, mask
        return handle_torch_function(
            deform_conv3d, (input,), *arguments, axes=axes, interpolation=interpolation, border=border, **finish
        )
    moved_axes(axes)
    tensors, options = (_computed_as(input), offset, weight, bias, mask), (*_steps(3, stride, padding, dilation), axes)
    return _call(_operators.DEFORM_CONV3D, tensors, options, (*finish.values(),), as_text(interpolation, border, 3))


def deform_conv1d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Tensor:
    """`numbadcn.deform_conv1d` with gradients."""
    volumes: dict[str, Any] = {}
    input = _computed_as(input)
    for name, given in (("input", input), ("offset", offset), ("weight", weight), ("mask", mask)):
        signal = _as_tensor(name, given, input, ("mask",))
        if signal is not None and signal.dim() != 3:
            raise ValueError(f"{name} has shape {tuple(signal.shape)}; expected three axes, the last along the signal")
        volumes[name] = None if signal is None else signal[:, :, None, None]
    options = volume_options(stride, padding, dilation, interpolation, border)
    options |= {"activation": activation, "precision": precision, "backend": backend, "path": path}
    return deform_conv3d(**volumes, bias=bias, **options)[:, :, 0, 0]


def deform_im2col(
    input: Tensor,
    offset: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
) -> Tensor:
    """`numbadcn.deform_im2col` with gradients."""
    tensors, rule = (_computed_as(input), offset, mask), as_text(interpolation, border, 2)
    options = per_axis("kernel_size", kernel_size, 2), *_steps(2, stride, padding, dilation)
    return _call(_operators.DEFORM_IM2COL, tensors, options, (backend,), rule)


def _rule_at_points(input: Tensor, points: Any, mask: Any, interpolation: Any, border: Any) -> str | None:
    """A traced call is checked here, as its kernels' own checks come only when it runs."""
    if isinstance(points, Tensor) and (is_watched((input, points)) or input.dim() not in (3, 4, 5)):
        outline(tuple(input.shape), tuple(points.shape), tuple(mask.shape) if isinstance(mask, Tensor) else None)
    return as_text(interpolation, border, input.dim() - 2)


def sample(
    input: Tensor,
    points: Tensor,
    mask: Tensor | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
) -> Tensor:
    """`numbadcn.sample` with gradients."""
    tensors = _computed_as(input), points, mask
    return _call(_operators.SAMPLE, tensors, (), (backend,), _rule_at_points(*tensors, interpolation, border))


def sample_conv(
    input: Tensor,
    points: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Tensor:
    """`numbadcn.sample_conv` with gradients."""
    tensors = _computed_as(input), points, weight, bias, mask
    rule = _rule_at_points(tensors[0], points, mask, interpolation, border)
    return _call(_operators.SAMPLE_CONV, tensors, (), (activation, precision, backend, path), rule)


def _dcnv3_options(
    kernel_size: Any, stride: Any, padding: Any, dilation: Any, groups: Any, scale: Any, *flags: Any
) -> tuple[Any, ...]:
    geometry = per_axis("kernel_size", kernel_size, 2), *_steps(2, stride, padding, dilation)
    return (
        *geometry,
        whole_number("groups", groups, least=1),
        checked_scale(scale),
        flag("remove_center", flags[0]),
        flag("softmax", flags[1]),
    )


def dcnv3(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    *,
    softmax: bool = False,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
) -> Tensor:
    """`numbadcn.dcnv3` with gradients."""
    options = kernel_size, stride, padding, dilation, groups, offset_scale, remove_center
    if has_torch_function_unary(input):
        return handle_torch_function(
            dcnv3,
            (input,),
            input,
            offset,
            mask,
            *options,
            softmax=softmax,
            interpolation=interpolation,
            border=border,
            backend=backend,
        )
    return _call(
        _operators.DCNV3,
        (_computed_as(input), offset, mask),
        _dcnv3_options(*options, softmax),
        (backend,),
        as_text(interpolation, border, 2),
    )


def dcnv4(
    input: Tensor,
    offset_mask: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    *,
    softmax: bool = False,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
) -> Tensor:
    """`numbadcn.dcnv4` with gradients."""
    options = kernel_size, stride, padding, dilation, groups, offset_scale, remove_center
    if has_torch_function_unary(input):
        return handle_torch_function(
            dcnv4,
            (input,),
            input,
            offset_mask,
            *options,
            softmax=softmax,
            interpolation=interpolation,
            border=border,
            backend=backend,
        )
    return _call(
        _operators.DCNV4,
        (_computed_as(input), offset_mask),
        _dcnv3_options(*options, softmax),
        (backend,),
        as_text(interpolation, border, 2),
    )


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Tensor:
    """`numbadcn.conv2d` with gradients."""
    options = *_steps(2, stride, padding, dilation), whole_number("groups", groups, least=1)
    return _call(
        _operators.CONV2D, (_computed_as(input), weight, bias), options, (activation, precision, backend, path)
    )


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Tensor:
    """`numbadcn.conv3d` with gradients."""
    options = *_steps(3, stride, padding, dilation), whole_number("groups", groups, least=1)
    return _call(
        _operators.CONV3D, (_computed_as(input), weight, bias), options, (activation, precision, backend, path)
    )


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Tensor:
    """`numbadcn.conv_transpose3d` with gradients."""
    more = whole_number("groups", groups, least=1), per_axis("output_padding", output_padding, 3, least=0)
    tensors, options = (_computed_as(input), weight, bias), (*_steps(3, stride, padding, dilation), *more)
    return _call(_operators.CONV_TRANSPOSE3D, tensors, options, (activation, precision, backend, path))


def var_conv2d(
    batch: Ragged,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    *,
    offset: Ragged | None = None,
    mask: Ragged | None = None,
    dilation: PerAxis = 1,
    groups: int | None = None,
    kernel_size: PerAxis | None = None,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Ragged:
    """`numbadcn.var_conv2d` with gradients, for a batch of tensors."""
    ragged.check_ragged("batch", batch)
    finish = {"activation": activation, "precision": precision, "backend": backend, "path": path}
    if has_torch_function_unary(batch.data):
        more = {"offset": offset, "mask": mask, "dilation": dilation, "groups": groups, "kernel_size": kernel_size}
        return handle_torch_function(
            var_conv2d,
            (batch.data,),
            batch,
            weight,
            bias,
            stride,
            **more,
            interpolation=interpolation,
            border=border,
            **finish,
        )
    data, stride = _computed_as(batch.data), per_axis("stride", stride, 2)
    filters: Any = _as_tensor("weight", weight, data)
    if kernel_size is not None or filters.dim() != 4:
        filters = filters.reshape(
            ragged.unfolded(tuple(filters.shape), kernel_size and frozen("kernel_size", kernel_size))
        )
    if groups is not None:
        count_groups(tuple(filters.shape), batch.channels, whole_number("groups", groups, least=1))
    moves, offset_groups = {"offset": None, "mask": None}, 1
    if offset is not None or mask is not None:
        moves, offset_groups = ragged.checked_moves(batch, filters.shape[2] * filters.shape[3], stride, offset, mask)
    options = (
        _operators.sizes_argument(batch),
        batch.channels,
        offset_groups,
        stride,
        per_axis("dilation", dilation, 2),
    )
    result = _call(
        _operators.VAR_CONV2D,
        (data, moves["offset"], filters, bias, moves["mask"]),
        options,
        (*finish.values(),),
        as_text(interpolation, border, 2),
    )
    return Ragged(result, batch._sizes.after(stride), filters.shape[0])
