"""Transposed deformable convolution, as modules with the keys and initial values of PyTorch's."""

from typing import Any

from torch import Tensor, nn

from numbadcn.sampling.rules import Borders, Interpolations
from numbadcn.torch.functions import deform_conv_transpose1d, deform_conv_transpose2d, deform_conv_transpose3d
from numbadcn.torch.modules import convolutions
from numbadcn.torch.modules.activated import Activatable
from numbadcn.torch.modules.convolutions import Interpolating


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
        return convolutions.output_padding_for(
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
