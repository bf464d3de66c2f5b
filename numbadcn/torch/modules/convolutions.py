"""Provides convolution modules with the arguments, initial values and state of torchvision's and PyTorch's."""

import torch
from torch import Tensor, nn

from numbadcn.core.geometry import Padding, PerAxis, frozen, padding_pairs, per_axis, whole_number
from numbadcn.core.ragged import Ragged
from numbadcn.layers._stored_settings import Settings
from numbadcn.ops.checks import finish_options
from numbadcn.ops.declaration import Arguments
from numbadcn.ops.deform import moved_axes
from numbadcn.sampling.rules import Borders, Interpolations
from numbadcn.torch.binding import foresight
from numbadcn.torch.binding.twins import ArgumentError
from numbadcn.torch.functions import conv3d, conv_transpose3d, deform_conv1d, deform_conv2d, deform_conv3d, var_conv2d
from numbadcn.torch.modules.activated import Activatable
from numbadcn.torch.modules.interpolating import Interpolating, Parameter


class _Filters(Interpolating):
    """This is the base of modules that hold a weight and a bias. Its arguments are those of a ragged convolution."""

    _AXES: int
    activation: str | None = None  # for a converted layer

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        *,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        parameter: Parameter = None,
        activation: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.groups, self.activation = whole_number("groups", groups, least=1), finish_options(activation, None)[0]
        for name, count in (("in_channels", in_channels), ("out_channels", out_channels)):
            if whole_number(name, count, least=1) % groups:
                raise ValueError(f"{name} must be divisible by groups; they are {count} and {groups}")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = per_axis("kernel_size", kernel_size, self._AXES)
        self.stride, self.dilation = per_axis("stride", stride, self._AXES), per_axis("dilation", dilation, self._AXES)
        place = {"device": device, "dtype": dtype}
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size, **place))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels, **place)) if bias else None)
        _Filters.reset_parameters(self)
        self._take_rule(interpolation, border, parameter)
        self._record()

    def reset_parameters(self) -> None:
        nn.Conv2d.reset_parameters(self)

    def extra_repr(self) -> str:
        ones = (1,) * len(self.kernel_size)
        usual = {
            "kernel_size": (),
            "stride": (),
            "padding": (0,) * len(ones),
            "dilation": ones,
            "groups": 1,
            "axes": "zyx"[-len(ones) :],
            "interpolation": "linear",
            "border": "zeros",
            "activation": None,
        }
        shown = [
            f"{name}={getattr(self, name)!r}" for name, value in usual.items() if getattr(self, name, value) != value
        ]
        return ", ".join([str(self.in_channels), str(self.out_channels), *shown, *["bias=False"] * (self.bias is None)])


class _Deformable(_Filters):
    axes: str  # that are moved

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        parameter: Parameter = None,
        activation: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options: Arguments = {"dilation": dilation, "groups": groups, "bias": bias, "device": device, "dtype": dtype}
        options |= {"interpolation": interpolation, "border": border, "parameter": parameter, "activation": activation}
        super().__init__(in_channels, out_channels, kernel_size, stride, **options)
        padding_pairs(padding, self._AXES)
        padding = frozen("padding", padding)
        self.padding = (padding,) * self._AXES if isinstance(padding, int) else padding
        foresight.layers.add(self)

    def _settings(self) -> Settings:
        return super()._settings() | {"axes": self.axes}

    def _usual(self) -> Settings:
        return super()._usual() | {"axes": "zyx"[-self._AXES :]}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        foresight.layers.add(self)

    def forward(
        self, input: Tensor, offset: Tensor, mask: Tensor | None = None, parameter: Tensor | None = None
    ) -> Tensor:
        return self._convolve(input, offset, mask, parameter)

    def _convolve(self, input: Tensor, offset: Tensor, mask: Tensor | None, parameter: Tensor | None = None) -> Tensor:
        """Call the function for this number of axes. TorchScript can neither look one up nor unpack keywords."""
        given = input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        (interpolation, border), own = self._rule(), self._parameter(parameter)
        if len(self.kernel_size) == 1:
            return deform_conv1d(
                *given, interpolation=interpolation, border=border, activation=self.activation, parameter=own
            )
        if len(self.kernel_size) == 2:
            return deform_conv2d(
                *given, interpolation=interpolation, border=border, activation=self.activation, parameter=own
            )
        return deform_conv3d(
            *given,
            axes=self.axes,
            interpolation=interpolation,
            border=border,
            activation=self.activation,
            parameter=own,
        )


class DeformConv1d(_Deformable):
    """This module runs `deform_conv1d` on signals (N, C, L). It has the arguments and the call of `DeformConv2d`.

    The offset is (N, G * k, Lo), for G offset groups and k taps. A mask has the same shape.

    Examples:
        >>> nd.torch.DeformConv1d(4, 8, 3)(torch.ones(2, 4, 50), torch.zeros(2, 3, 48)).shape
        torch.Size([2, 8, 48])
    """

    _AXES, axes = 1, "x"


class DeformConv2d(_Deformable):
    """This module runs `deform_conv2d`, and is a drop-in for `torchvision.ops.DeformConv2d`.

    Its call takes `(input, offset, mask=None, parameter=None)`. The input is (N, C, H, W). For G offset groups, the
    offset is (N, 2 * G * kh * kw, Ho, Wo) and the mask is (N, G * kh * kw, Ho, Wo).

    Args:
        in_channels: The input's channels, C.
        out_channels: The result's channels, O.
        kernel_size: (kh, kw), or an int for a square. `stride`, `padding` and `dilation` are as in `deform_conv2d`.
        groups: The number of weight groups, which must divide C and O.
        bias: Whether the layer learns a bias.
        interpolation: As in `deform_conv2d`, as are `border` and `activation`.
        parameter: The interpolation's, if it has one. It is learned if it is an `nn.Parameter`, and is otherwise a
            buffer. One that is given in the call takes its place.
        device: Where the weight and the bias are made.
        dtype: Their type.

    Examples:
        >>> layer = nd.torch.DeformConv2d(16, 32, 3, padding=1)
        >>> layer(torch.ones(2, 16, 8, 8), torch.zeros(2, 18, 8, 8)).shape
        torch.Size([2, 32, 8, 8])
    """

    _AXES, axes = 2, "yx"


class DeformConv3d(_Deformable):
    """This module runs `deform_conv3d` on volumes (N, C, D, H, W). It has the arguments and the call of `DeformConv2d`.

    `axes` says which of "zyx" deform. The offset is (N, len(axes) * G * kd * kh * kw, Do, Ho, Wo), for G offset groups,
    and the mask is (N, G * kd * kh * kw, Do, Ho, Wo).

    Examples:
        >>> nd.torch.DeformConv3d(4, 8, 3)(torch.ones(1, 4, 5, 5, 5), torch.zeros(1, 3 * 27, 3, 3, 3)).shape
        torch.Size([1, 8, 3, 3, 3])
    """

    _AXES, axes = 3, "zyx"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        axes: str = "zyx",
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        parameter: Parameter = None,
        activation: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        moved_axes(axes)
        self.axes, given = axes, (in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        super().__init__(
            *given,
            interpolation=interpolation,
            border=border,
            parameter=parameter,
            activation=activation,
            device=device,
            dtype=dtype,
        )


class VarConv2d(_Filters):
    """This module runs `var_conv2d`. It takes a `Ragged` of tensors (C, h, w), and returns another.

    Its call takes `(batch, offset=None, mask=None, parameter=None)`, where the offset and the mask are ragged too.
    Its arguments are those of `DeformConv2d`, without `padding`, as each window is centred.

    Examples:
        >>> batch = nd.Ragged.from_list([torch.ones(3, 20, 31), torch.ones(3, 9, 5)])
        >>> nd.torch.VarConv2d(3, 8, 3)(batch)[1].shape
        torch.Size([8, 9, 5])
    """

    _AXES = 2

    def __prepare_scriptable__(self) -> nn.Module:
        raise TypeError(
            "the model has a VarConv2d, whose Ragged batches TorchScript cannot hold; expected torch.compile"
        )

    def forward(
        self, batch: Ragged, offset: Ragged | None = None, mask: Ragged | None = None, parameter: Tensor | None = None
    ) -> Ragged:
        names = "dilation", "groups", "activation", "interpolation", "border"
        options = {name: getattr(self, name) for name in names}
        options["parameter"] = self._parameter(parameter)
        return var_conv2d(batch, self.weight, self.bias, self.stride, offset=offset, mask=mask, **options)


@torch.fx.wrap
def output_padding_for(
    input: Tensor,
    output_size: list[int] | None,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    own: list[int],
) -> list[int]:
    """Return the output padding that gives a transposed convolution `output_size`, or else its `own`."""
    if output_size is None:
        return own
    if len(output_size) not in (len(kernel), input.dim()):
        raise ArgumentError(f"output_size is {output_size}; expected {len(kernel)} sides")
    added: list[int] = []
    for axis in range(-len(kernel), 0):
        least = (input.size(axis) - 1) * stride[axis] - 2 * padding[axis] + dilation[axis] * (kernel[axis] - 1) + 1
        if not least <= output_size[axis] < least + stride[axis]:
            raise ArgumentError(f"output_size has {output_size[axis]}; expected {least} to {least + stride[axis] - 1}")
        added.append(output_size[axis] - least)
    return added


class Conv3d(Activatable, nn.Conv3d):
    """This is PyTorch's `Conv3d` on numbadcn's kernels. It takes volumes (N, C, D, H, W), and pads them with zeros.

    An `activation`, "relu" or "relu6", runs in the same pass. The other arguments are those of `torch.nn.Conv3d`.

    Examples:
        >>> nd.torch.Conv3d(4, 8, 3, padding=1, activation="relu")(torch.ones(1, 4, 5, 5, 5)).shape
        torch.Size([1, 8, 5, 5, 5])
    """

    def forward(self, input: Tensor) -> Tensor:
        arguments = self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        return conv3d(input, *arguments, activation=self.activation)


class ConvTranspose3d(Activatable, nn.ConvTranspose3d):
    """This is PyTorch's `ConvTranspose3d` on numbadcn's kernels. It takes volumes (N, C, D, H, W).

    An `activation`, "relu" or "relu6", runs in the same pass. The other arguments are those of
    `torch.nn.ConvTranspose3d`.

    Examples:
        >>> nd.torch.ConvTranspose3d(4, 8, 2, stride=2)(torch.ones(1, 4, 3, 3, 3)).shape
        torch.Size([1, 8, 6, 6, 6])
    """

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        added = output_padding_for(
            input, output_size, self.kernel_size, self.stride, self.padding, self.dilation, self.output_padding
        )
        arguments = self.weight, self.bias, self.stride, self.padding, added, self.groups, self.dilation
        return conv_transpose3d(input, *arguments, activation=self.activation)
