"""Provides transposed deformable convolution, as modules with the keys and initial values of PyTorch's."""

from torch import Tensor, nn

from numbadcn.sampling.rules import Borders, Interpolations
from numbadcn.torch.functions import deform_conv_transpose1d, deform_conv_transpose2d, deform_conv_transpose3d
from numbadcn.torch.modules import convolutions
from numbadcn.torch.modules.activated import Activatable
from numbadcn.torch.modules.interpolating import Interpolating, Parameter


class _Transposed(Interpolating, Activatable):
    """This mixin deforms the transposed convolution of PyTorch that follows it among a class's bases."""

    def __init__(
        self,
        *args: object,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        parameter: Parameter = None,
        activation: str | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(*args, activation=activation, **kwargs)
        self._take_rule(interpolation, border, parameter)
        self._record()

    def forward(
        self,
        input: Tensor,
        offset: Tensor,
        mask: Tensor | None = None,
        output_size: list[int] | None = None,
        parameter: Tensor | None = None,
    ) -> Tensor:
        """Call the function for this number of axes. TorchScript can neither look one up nor unpack keywords."""
        added = convolutions.output_padding_for(
            input, output_size, self.kernel_size, self.stride, self.padding, self.dilation, self.output_padding
        )
        given = input, offset, self.weight, self.bias, self.stride, self.padding, added, self.dilation, mask
        (interpolation, border), own = self._rule(), self._parameter(parameter)
        if len(self.kernel_size) == 1:
            return deform_conv_transpose1d(
                *given,
                groups=self.groups,
                interpolation=interpolation,
                border=border,
                activation=self.activation,
                parameter=own,
            )
        if len(self.kernel_size) == 2:
            return deform_conv_transpose2d(
                *given,
                groups=self.groups,
                interpolation=interpolation,
                border=border,
                activation=self.activation,
                parameter=own,
            )
        return deform_conv_transpose3d(
            *given,
            groups=self.groups,
            interpolation=interpolation,
            border=border,
            activation=self.activation,
            parameter=own,
        )


class DeformConvTranspose1d(_Transposed, nn.ConvTranspose1d):
    """This module runs `deform_conv_transpose1d` on signals (N, C, L).

    It has the call and the arguments of `DeformConvTranspose2d`. The offset and the mask are both (N, G * k, L).

    Examples:
        >>> nd.torch.DeformConvTranspose1d(4, 8, 2, stride=2)(torch.ones(1, 4, 5), torch.zeros(1, 2, 5)).shape
        torch.Size([1, 8, 10])
    """


class DeformConvTranspose2d(_Transposed, nn.ConvTranspose2d):
    """This module runs `deform_conv_transpose2d` on images (N, C, H, W).

    Its call takes `(input, offset, mask=None, output_size=None, parameter=None)`. The offset is
    (N, 2 * G * kh * kw, H, W) and the mask is (N, G * kh * kw, H, W), so both have the input's size.

    `interpolation`, `border`, `parameter` and `activation` are as in `DeformConv2d`. The other arguments, and the keys,
    are those of `torch.nn.ConvTranspose2d`.

    Examples:
        >>> nd.torch.DeformConvTranspose2d(4, 8, 2, stride=2)(torch.ones(1, 4, 5, 5), torch.zeros(1, 8, 5, 5)).shape
        torch.Size([1, 8, 10, 10])
    """


class DeformConvTranspose3d(_Transposed, nn.ConvTranspose3d):
    """This module runs `deform_conv_transpose3d` on volumes (N, C, D, H, W).

    It has the call and the arguments of `DeformConvTranspose2d`. The offset is (N, 3 * G * kd * kh * kw, D, H, W), and
    the mask is (N, G * kd * kh * kw, D, H, W).

    Examples:
        >>> layer = nd.torch.DeformConvTranspose3d(4, 8, 2, stride=2)
        >>> layer(torch.ones(1, 4, 3, 3, 3), torch.zeros(1, 3 * 8, 3, 3, 3)).shape
        torch.Size([1, 8, 6, 6, 6])
    """
