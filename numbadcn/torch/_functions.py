"""The differentiable convolutions. They follow autocast, and PyTorch's switches for TF32 and for determinism."""

from typing import Any

from torch import Tensor

from numbadcn._geometry import Padding, PerAxis, frozen, per_axis, whole_number
from numbadcn._ragged import Ragged
from numbadcn.ops import ragged
from numbadcn.ops.checks import count_groups, flag
from numbadcn.ops.dcn import checked_scale
from numbadcn.ops.deform import moved_axes
from numbadcn.ops.deform1d import volume_options
from numbadcn.ops.points import outline
from numbadcn.sampling.rules import Borders, Interpolations, as_text
from numbadcn.torch import _operators
from numbadcn.torch._calling import as_tensor, as_volumes, call, computed_as, flat_steps
from numbadcn.torch._public import public
from numbadcn.torch._routing import is_watched


@public(4)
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
    tensors, steps = (computed_as(input), offset, weight, bias, mask), flat_steps(2, stride, padding, dilation)
    return call(
        _operators.DEFORM_CONV2D,
        tensors,
        steps,
        (activation, precision, backend, path),
        as_text(interpolation, border, 2),
    )


@public(5)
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
    moved_axes(axes)
    tensors, options = (
        (computed_as(input), offset, weight, bias, mask),
        (*flat_steps(3, stride, padding, dilation), axes),
    )
    return call(_operators.DEFORM_CONV3D, tensors, options, (*finish.values(),), as_text(interpolation, border, 3))


@public(3)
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
    volumes = as_volumes(input, offset, weight, mask)
    options = volume_options(stride, padding, dilation, interpolation, border)
    options |= {"activation": activation, "precision": precision, "backend": backend, "path": path}
    return deform_conv3d(**volumes, bias=bias, **options)[:, :, 0, 0]


@public(4)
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
    tensors, rule = (computed_as(input), offset, mask), as_text(interpolation, border, 2)
    options = per_axis("kernel_size", kernel_size, 2), *flat_steps(2, stride, padding, dilation)
    return call(_operators.DEFORM_IM2COL, tensors, options, (backend,), rule)


def _rule_at_points(input: Tensor, points: Any, mask: Any, interpolation: Any, border: Any) -> str | None:
    """A traced call is checked here, as its kernels' own checks come only when it runs."""
    if isinstance(points, Tensor) and (is_watched((input, points)) or input.dim() not in (3, 4, 5)):
        outline(tuple(input.shape), tuple(points.shape), tuple(mask.shape) if isinstance(mask, Tensor) else None)
    return as_text(interpolation, border, input.dim() - 2)


@public()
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
    tensors = computed_as(input), points, mask
    return call(_operators.SAMPLE, tensors, (), (backend,), _rule_at_points(*tensors, interpolation, border))


@public()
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
    tensors = computed_as(input), points, weight, bias, mask
    rule = _rule_at_points(tensors[0], points, mask, interpolation, border)
    return call(_operators.SAMPLE_CONV, tensors, (), (activation, precision, backend, path), rule)


def dcnv3_options(
    kernel_size: Any, stride: Any, padding: Any, dilation: Any, groups: Any, scale: Any, *flags: Any
) -> tuple[Any, ...]:
    geometry = per_axis("kernel_size", kernel_size, 2), *flat_steps(2, stride, padding, dilation)
    return (
        *geometry,
        whole_number("groups", groups, least=1),
        checked_scale(scale),
        flag("remove_center", flags[0]),
        flag("softmax", flags[1]),
    )


@public(4)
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
    return call(
        _operators.DCNV3,
        (computed_as(input), offset, mask),
        dcnv3_options(*options, softmax),
        (backend,),
        as_text(interpolation, border, 2),
    )


@public(4)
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
    return call(
        _operators.DCNV4,
        (computed_as(input), offset_mask),
        dcnv3_options(*options, softmax),
        (backend,),
        as_text(interpolation, border, 2),
    )


@public(4)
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
    options = *flat_steps(2, stride, padding, dilation), whole_number("groups", groups, least=1)
    return call(_operators.CONV2D, (computed_as(input), weight, bias), options, (activation, precision, backend, path))


@public(5)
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
    options = *flat_steps(3, stride, padding, dilation), whole_number("groups", groups, least=1)
    return call(_operators.CONV3D, (computed_as(input), weight, bias), options, (activation, precision, backend, path))


@public(5)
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
    tensors, options = (computed_as(input), weight, bias), (*flat_steps(3, stride, padding, dilation), *more)
    return call(_operators.CONV_TRANSPOSE3D, tensors, options, (activation, precision, backend, path))


@public(scripts=False)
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
    data, stride = computed_as(batch.data), per_axis("stride", stride, 2)
    filters: Any = as_tensor("weight", weight, data)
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
    result = call(
        _operators.VAR_CONV2D,
        (data, moves["offset"], filters, bias, moves["mask"]),
        options,
        (*finish.values(),),
        as_text(interpolation, border, 2),
    )
    return Ragged(result, batch._sizes.after(stride), filters.shape[0])
