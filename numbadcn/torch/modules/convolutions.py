"""Modules with the arguments, initial values and state of torchvision's and PyTorch's."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from numbadcn import migrations
from numbadcn.core.geometry import Padding, PerAxis, frozen, padding_pairs, per_axis, whole_number
from numbadcn.core.ragged import Ragged
from numbadcn.layers._stored_settings import Settings, rule_settings
from numbadcn.ops.checks import finish_options
from numbadcn.ops.deform import moved_axes
from numbadcn.sampling.rules import Borders, Interpolations, as_text, checked_rule
from numbadcn.torch import functions
from numbadcn.torch.binding import foresight
from numbadcn.torch.binding.twins import ArgumentError
from numbadcn.torch.modules.activated import Activatable
from numbadcn.torch.modules.checkpoints import Recorded, State

_FROM_THE_CLASS = "axes", "norm_layer", "center_feature_scale"


class Interpolating(Recorded):
    """A module that samples, with an `interpolation` and a `border`."""

    def __setstate__(self, state: State) -> None:
        super().__setstate__(migrations.LATER_MODULE_ATTRIBUTES | state)

    def _take_rule(self, interpolation: Interpolations, border: Borders, axes: int) -> None:
        checked_rule(interpolation, border, axes)
        self.interpolation, self.border = (
            tuple(each) if isinstance(each, list) else each for each in (interpolation, border)
        )

    def _count_axes(self) -> int:
        return len(getattr(self, "kernel_size", "yx"))

    def _settings(self) -> Settings:
        rule = rule_settings(self.interpolation, self.border, self._count_axes())
        return rule | {"activation": getattr(self, "activation", None)}

    def _usual(self) -> Settings:
        return rule_settings("linear", "zeros", self._count_axes()) | {"activation": None}

    def _implied(self, state: State, prefix: str, has_metadata: bool) -> Settings:
        """Other codebases have only the default rule. Our releases up to 0.2.0 wrote metadata, but no rule in it."""
        return {} if has_metadata else rule_settings("linear", "zeros", self._count_axes())

    def _rule(self) -> tuple[str, str]:
        if torch.jit.is_scripting():
            return self._rule_text, "zeros"
        else:
            return self.interpolation, self.border

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript can hold a rule only as text, and does not see what a module has from its class."""
        self._rule_text = as_text(self.interpolation, self.border, self._count_axes()) or "linear"
        self.__dict__.update({name: getattr(self, name) for name in _FROM_THE_CLASS if hasattr(self, name)})
        return self


class _Filters(Interpolating):
    """A weight and a bias for some number of axes."""

    def __init__(
        self,
        axes: int,
        channels: tuple[int, int],
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis,
        groups: int,
        bias: bool,
        activation: str | None,
        **place: Any,
    ) -> None:
        super().__init__()
        self.groups, self.activation = whole_number("groups", groups, least=1), finish_options(activation, None)[0]
        for name, count in zip(("in_channels", "out_channels"), channels, strict=True):
            if whole_number(name, count, least=1) % groups:
                raise ValueError(f"{name} must be divisible by groups; they are {count} and {groups}")
        self.in_channels, self.out_channels = channels
        self.kernel_size, self.stride = per_axis("kernel_size", kernel_size, axes), per_axis("stride", stride, axes)
        self.dilation = per_axis("dilation", dilation, axes)
        self.weight = nn.Parameter(torch.empty(channels[1], channels[0] // groups, *self.kernel_size, **place))
        self.register_parameter("bias", nn.Parameter(torch.empty(channels[1], **place)) if bias else None)
        _Filters.reset_parameters(self)

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
            nn.init.uniform_(self.bias, -bound, bound)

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


def checked_padding(padding: Padding, axes: int) -> Any:
    padding_pairs(padding, axes)
    padding = frozen("padding", padding)
    return (padding,) * axes if isinstance(padding, int) else padding


class _Deformable(_Filters):
    _AXES: int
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
        activation: str | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        filters = (in_channels, out_channels), kernel_size, stride, dilation, groups, bias, activation
        super().__init__(self._AXES, *filters, device=device, dtype=dtype)
        self.padding = checked_padding(padding, self._AXES)
        self._take_rule(interpolation, border, self._AXES)
        self._record()
        foresight.layers.add(self)

    def _settings(self) -> Settings:
        return super()._settings() | {"axes": self.axes}

    def _usual(self) -> Settings:
        return super()._usual() | {"axes": "zyx"[-self._AXES :]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        foresight.layers.add(self)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._convolve(input, offset, mask)


class DeformConv1d(_Deformable):
    """`deform_conv1d` as a module. Its call takes `(input, offset, mask=None)`."""

    _AXES, axes = 1, "x"

    def _convolve(self, input: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        (interpolation, border), given = (
            self._rule(),
            (self.weight, self.bias, self.stride, self.padding, self.dilation),
        )
        return functions.deform_conv1d(
            input, offset, *given, mask, interpolation=interpolation, border=border, activation=self.activation
        )


class DeformConv2d(_Deformable):
    """A drop-in for `torchvision.ops.DeformConv2d`. Its call takes `(input, offset, mask=None)`."""

    _AXES, axes = 2, "yx"

    def _convolve(self, input: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        (interpolation, border), given = (
            self._rule(),
            (self.weight, self.bias, self.stride, self.padding, self.dilation),
        )
        return functions.deform_conv2d(
            input, offset, *given, mask, interpolation=interpolation, border=border, activation=self.activation
        )


class DeformConv3d(_Deformable):
    """`deform_conv3d` as a module. Its call takes `(input, offset, mask=None)`."""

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
        activation: str | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        options: Any = {
            "interpolation": interpolation,
            "border": border,
            "activation": activation,
            "device": device,
            "dtype": dtype,
        }
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, **options)
        moved_axes(axes)
        self.axes = axes
        self._record()

    def _convolve(self, input: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        (interpolation, border), given = (
            self._rule(),
            (self.weight, self.bias, self.stride, self.padding, self.dilation),
        )
        return functions.deform_conv3d(
            input,
            offset,
            *given,
            mask,
            axes=self.axes,
            interpolation=interpolation,
            border=border,
            activation=self.activation,
        )


class VarConv2d(_Filters):
    """`var_conv2d` as a module: a `Ragged` of tensors in, with any offset and mask, and another out."""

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
        activation: str | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        filters = (in_channels, out_channels), kernel_size, stride, dilation, groups, bias, activation
        super().__init__(2, *filters, device=device, dtype=dtype)
        self._take_rule(interpolation, border, 2)
        self._record()

    def __prepare_scriptable__(self) -> nn.Module:
        raise TypeError(
            "the model has a VarConv2d, whose Ragged batches TorchScript cannot hold; expected torch.compile"
        )

    def forward(self, batch: Ragged, offset: Ragged | None = None, mask: Ragged | None = None) -> Ragged:
        options = {
            "offset": offset,
            "mask": mask,
            "dilation": self.dilation,
            "groups": self.groups,
            "interpolation": self.interpolation,
            "border": self.border,
            "activation": self.activation,
        }
        return functions.var_conv2d(batch, self.weight, self.bias, self.stride, **options)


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
    """What gives a transposed convolution that `output_size`, if there is one."""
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


def _check_zeros(module: nn.Module) -> None:
    if module.padding_mode != "zeros":
        raise ValueError(f"padding_mode is {module.padding_mode!r}; expected 'zeros'")


class Conv3d(Activatable, nn.Conv3d):
    """`torch.nn.Conv3d` on numbadcn's kernels, with an `activation` in the same pass."""

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _check_zeros(self)
        self._take_activation(activation)

    def forward(self, input: Tensor) -> Tensor:
        arguments = self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        return functions.conv3d(input, *arguments, activation=self.activation)


class ConvTranspose3d(Activatable, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` on numbadcn's kernels, with an `activation` in the same pass."""

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if {*map(type, self.padding)} == {str}:  # PyTorch has taken it apart
            raise ValueError(f"padding is {''.join(self.padding)!r}; expected numbers, or a call of conv_transpose3d")
        self._take_activation(activation)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        added = output_padding_for(
            input, output_size, self.kernel_size, self.stride, self.padding, self.dilation, self.output_padding
        )
        arguments = self.weight, self.bias, self.stride, self.padding, added, self.groups, self.dilation
        return functions.conv_transpose3d(input, *arguments, activation=self.activation)
