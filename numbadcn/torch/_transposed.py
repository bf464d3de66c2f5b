"""Transposed deformable convolution, as functions, and as modules with the keys and initial values of PyTorch's."""

from typing import Any

from torch import Tensor, nn

from numbadcn._geometry import Padding, PerAxis, per_axis, whole_number
from numbadcn.ops import transposed
from numbadcn.ops.deform import moved_axes
from numbadcn.sampling.rules import Borders, Interpolations, as_text
from numbadcn.torch import _modules, _operators
from numbadcn.torch._activated import Activatable
from numbadcn.torch._calling import as_tensor, as_volumes, call, computed_as, flat_steps
from numbadcn.torch._modules import Interpolating
from numbadcn.torch._public import public


def _options(axes: int, tensors: Any, steps: tuple[Any, ...], output_padding: Any, groups: Any) -> tuple[Any, ...]:
    weight, bias = (
        as_tensor(name, each, tensors[0], ("bias",))
        for name, each in zip(("weight", "bias"), tensors[2:4], strict=True)
    )
    if groups is None and bias is not None and bias.dim() == 1 and weight.dim() > 1 and weight.shape[1]:
        groups = int(transposed.count_filters(weight.shape, bias.shape, None) // weight.shape[1])
    groups = 1 if groups is None else whole_number("groups", groups, least=1)
    return *flat_steps(axes, *steps), groups, per_axis("output_padding", output_padding, axes, least=0)


@public(3)
def deform_conv_transpose1d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
    *,
    groups: int | None = None,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Tensor:
    """`numbadcn.deform_conv_transpose1d` with gradients."""
    options = transposed.volume_options(stride, padding, dilation, output_padding, interpolation, border)
    options |= {"groups": groups, "activation": activation, "precision": precision, "backend": backend, "path": path}
    return deform_conv_transpose3d(**as_volumes(input, offset, weight, mask), bias=bias, **options)[:, :, 0, 0]


@public(4)
def deform_conv_transpose2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
    *,
    groups: int | None = None,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Tensor:
    """`numbadcn.deform_conv_transpose2d` with gradients."""
    tensors, finish = (computed_as(input), offset, weight, bias, mask), (activation, precision, backend, path)
    options = _options(2, tensors, (stride, padding, dilation), output_padding, groups)
    return call(_operators.DEFORM_CONV_TRANSPOSE2D, tensors, options, finish, as_text(interpolation, border, 2))


@public(5)
def deform_conv_transpose3d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Tensor | None = None,
    *,
    groups: int | None = None,
    axes: str = "zyx",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Tensor:
    """`numbadcn.deform_conv_transpose3d` with gradients."""
    moved_axes(axes)
    tensors, finish = (computed_as(input), offset, weight, bias, mask), (activation, precision, backend, path)
    options = *_options(3, tensors, (stride, padding, dilation), output_padding, groups), axes
    return call(_operators.DEFORM_CONV_TRANSPOSE3D, tensors, options, finish, as_text(interpolation, border, 3))


class _Transposed(Interpolating, Activatable):
    """Goes before one of PyTorch's transposed convolutions among a class's bases, and takes its arguments."""

    def __init__(
        self,
        *args: Any,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        activation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if {*map(type, self.padding)} == {str}:  # PyTorch has taken it apart
            raise ValueError(f"padding is {''.join(self.padding)!r}; expected numbers, or a call of the function")
        self._take_rule(interpolation, border, len(self.kernel_size))
        self._take_activation(activation)
        self._record()

    def _added(self, input: Tensor, output_size: list[int] | None) -> list[int]:
        return _modules.output_padding_for(
            input, output_size, self.kernel_size, self.stride, self.padding, self.dilation, self.output_padding
        )


class DeformConvTranspose1d(_Transposed, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, whose call takes `(input, offset, mask=None, output_size=None)`."""

    def forward(
        self, input: Tensor, offset: Tensor, mask: Tensor | None = None, output_size: list[int] | None = None
    ) -> Tensor:
        (interpolation, border), added = self._rule(), self._added(input, output_size)
        given = self.weight, self.bias, self.stride, self.padding, added, self.dilation, mask
        return deform_conv_transpose1d(
            input,
            offset,
            *given,
            groups=self.groups,
            interpolation=interpolation,
            border=border,
            activation=self.activation,
        )


class DeformConvTranspose2d(_Transposed, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, whose call takes `(input, offset, mask=None, output_size=None)`."""

    def forward(
        self, input: Tensor, offset: Tensor, mask: Tensor | None = None, output_size: list[int] | None = None
    ) -> Tensor:
        (interpolation, border), added = self._rule(), self._added(input, output_size)
        given = self.weight, self.bias, self.stride, self.padding, added, self.dilation, mask
        return deform_conv_transpose2d(
            input,
            offset,
            *given,
            groups=self.groups,
            interpolation=interpolation,
            border=border,
            activation=self.activation,
        )


class DeformConvTranspose3d(_Transposed, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, whose call takes `(input, offset, mask=None, output_size=None)`."""

    def forward(
        self, input: Tensor, offset: Tensor, mask: Tensor | None = None, output_size: list[int] | None = None
    ) -> Tensor:
        (interpolation, border), added = self._rule(), self._added(input, output_size)
        given = self.weight, self.bias, self.stride, self.padding, added, self.dilation, mask
        return deform_conv_transpose3d(
            input,
            offset,
            *given,
            groups=self.groups,
            interpolation=interpolation,
            border=border,
            activation=self.activation,
        )
