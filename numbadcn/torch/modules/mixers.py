"""Provides DCNv3 and DCNv4 as token mixers on (N, H, W, C), whose parts have the names that the originals' have."""

import torch
from torch import Tensor, nn

from numbadcn.core.geometry import PerAxis, per_axis, round_up, whole_number
from numbadcn.core.settings import one_of
from numbadcn.layers._stored_settings import Settings
from numbadcn.ops.checks import checked_scale, flag
from numbadcn.ops.mixing import count_taps
from numbadcn.sampling.rules import Borders, Interpolations
from numbadcn.torch import functions
from numbadcn.torch.binding.twins import ArgumentError
from numbadcn.torch.modules.interpolating import Interpolating, Parameter, State
from numbadcn.torch.modules.self_predicting import check_offset_groups

_ACTIVATIONS = {"GELU": nn.GELU, "ReLU": nn.ReLU, "SiLU": nn.SiLU}


def _channels_first(image: Tensor) -> Tensor:
    return image.transpose(-1, -2).transpose(-2, -3)  # the ONNX exporter that traces gets `movedim(-1, -3)` wrong


def _channels_last(image: Tensor) -> Tensor:
    return image.transpose(-3, -2).transpose(-2, -1)


def _started(linear: nn.Linear, predicts: bool) -> nn.Linear:
    (nn.init.zeros_ if predicts else nn.init.xavier_uniform_)(linear.weight)
    if linear.bias is not None:
        nn.init.zeros_(linear.bias)
    return linear


class _Mixer(Interpolating):
    center_feature_scale = False

    def __init__(
        self, channels: int, geometry: tuple[PerAxis, ...], groups: int, offset_scale: float, remove_center: bool
    ) -> None:
        super().__init__()
        check_offset_groups("groups", groups, whole_number("channels", channels, least=1))
        kernel_size, stride, padding, dilation = geometry
        self.channels, self.groups, self.offset_scale = channels, groups, checked_scale(offset_scale)
        self.kernel_size, self.stride = per_axis("kernel_size", kernel_size, 2), per_axis("stride", stride, 2)
        self.padding, self.dilation = per_axis("padding", padding, 2, least=0), per_axis("dilation", dilation, 2)
        self.remove_center = flag("remove_center", remove_center)
        self._samples = groups * count_taps(self.kernel_size, self.remove_center)

    def _settings(self) -> Settings:
        own = {name: getattr(self, name) for name in ("offset_scale", "dilation", "stride", "padding")}
        return super()._settings() | own

    def _usual(self) -> Settings:
        return super()._usual() | {"offset_scale": 1.0, "dilation": (1, 1)}

    def _keeps_size(self) -> bool:
        reaches = zip(self.kernel_size, self.stride, self.padding, self.dilation, strict=True)
        return all(step == 1 and 2 * pad == gap * (kernel - 1) for kernel, step, pad, gap in reaches)

    def _depthwise(self, side: int | None) -> nn.Conv2d | None:
        """Return the convolution that the offsets are predicted from. It changes the size as the operator does."""
        if not self._keeps_size():
            geometry = self.kernel_size, self.stride, self.padding, self.dilation
            return nn.Conv2d(self.channels, self.channels, *geometry, groups=self.channels)
        return nn.Conv2d(self.channels, self.channels, side, padding="same", groups=self.channels) if side else None

    def _linear(self, outputs: int = 0, bias: bool = True) -> nn.Linear:
        """Return a projection of the channels, or with `outputs` a predictor that starts at zero."""
        return _started(nn.Linear(self.channels, outputs or self.channels, bias), bool(outputs))

    def _add_centre(self, wanted: bool) -> None:
        self.center_feature_scale = flag("center_feature_scale", wanted)
        if wanted and not self._keeps_size():
            raise ValueError("center_feature_scale is True; expected a stride and a padding that keep the input's size")
        if wanted:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.zeros(self.groups, self.channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(self.groups))

    def _with_centre(self, sampled: Tensor, values: Tensor, context: Tensor) -> Tensor:
        """Blend into each group a share of its own pixel's values, which is predicted from the `context`."""
        if hasattr(self, "center_feature_scale_proj_weight"):
            logits = nn.functional.linear(
                context, self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias
            )
            shares = logits.sigmoid().index_select(
                -1, torch.arange(self.channels, device=logits.device) // (self.channels // self.groups)
            )
            sampled = sampled + shares * (values - sampled)
        return sampled

    def init_weights(self) -> None:
        """Start the linear layers again. mmengine and InternImage call this after they have made all random."""
        for name, child in self.named_children():
            if isinstance(child, nn.Linear):
                _started(child, not name.endswith("_proj"))

    _reset_parameters = init_weights  # InternImage's name


class DCNv3(_Mixer):
    """This module projects an image (N, H, W, C), mixes it with `dcnv3` under a softmax, and projects it again.

    Args:
        channels: C. The arguments up to `remove_center`, and the rule and its `parameter`, are those of `dcnv3`.
        dw_kernel_size: The side of the depthwise convolution in the predictor; by default, the kernel's.
        act_layer: "GELU", "ReLU" or "SiLU", in the predictor.
        norm_layer: "LN" or "BN", in the predictor.
        center_feature_scale: Blends each pixel's own values into its result, as InternImage-H does.

    Examples:
        >>> nd.torch.DCNv3(32, groups=4)(torch.ones(1, 8, 8, 32)).shape
        torch.Size([1, 8, 8, 32])
    """

    norm_layer = "LN"

    def __init__(
        self,
        channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 1,
        dilation: PerAxis = 1,
        groups: int = 4,
        offset_scale: float = 1.0,
        remove_center: bool = False,
        *,
        dw_kernel_size: int | None = None,
        act_layer: str = "GELU",
        norm_layer: str = "LN",
        center_feature_scale: bool = False,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        parameter: Parameter = None,
    ) -> None:
        super().__init__(channels, (kernel_size, stride, padding, dilation), groups, offset_scale, remove_center)
        self._take_rule(interpolation, border, parameter)
        self.norm_layer = str(one_of("norm_layer", norm_layer, ("LN", "BN")))
        activation = _ACTIVATIONS[str(one_of("act_layer", act_layer, tuple(_ACTIVATIONS)))]
        norm = [nn.BatchNorm2d(channels)] if norm_layer == "BN" else [nn.Identity(), nn.LayerNorm(channels, eps=1e-6)]
        depthwise = self._depthwise(dw_kernel_size or max(self.kernel_size))
        self.dw_conv = nn.ModuleList([depthwise, nn.Sequential(*norm), activation()])
        self.offset, self.mask = self._linear(2 * self._samples), self._linear(self._samples)
        self.input_proj, self.output_proj = self._linear(), self._linear()
        self._add_centre(center_feature_scale)
        self._record()

    def _settings(self) -> Settings:
        return super()._settings() | {"act_layer": type(self.dw_conv[2]).__name__}

    def _usual(self) -> Settings:
        return super()._usual() | {"act_layer": "GELU"}

    def forward(self, input: Tensor, parameter: Tensor | None = None) -> Tensor:
        context = self.dw_conv[0](_channels_first(input))
        if self.norm_layer == "BN":
            context = _channels_last(self.dw_conv[1](context))
        else:
            context = self.dw_conv[1](_channels_last(context))
        context, values, (interpolation, border) = self.dw_conv[2](context), self.input_proj(input), self._rule()
        given = values, self.offset(context), self.mask(context), self.kernel_size, self.stride, self.padding
        options = self.dilation, self.groups, self.offset_scale, self.remove_center
        sampled = functions.dcnv3(
            *given,
            *options,
            softmax=True,
            interpolation=interpolation,
            border=border,
            parameter=self._parameter(parameter),
        )
        return self.output_proj(self._with_centre(sampled, values, context))


@torch.fx.wrap
def _as_image(input: Tensor, shape: tuple[int, int] | None) -> Tensor:
    if shape is not None and input.size(-2) != shape[0] * shape[1]:
        raise ArgumentError(f"input has {input.size(-2)} tokens; expected those of its shape, {shape[0]} by {shape[1]}")
    return input if shape is None else input.reshape(list(input.shape[:-2]) + [shape[0], shape[1], input.size(-1)])  # noqa: RUF005 (TorchScript)


@torch.fx.wrap
def _as_given(result: Tensor, shape: tuple[int, int] | None) -> Tensor:
    return result if shape is None else result.flatten(-3, -2)


class DCNv4(_Mixer):
    """This module projects an image (N, H, W, C), mixes it with `dcnv4`, and projects it again. Its mask starts at 0.

    Args:
        channels: C. The arguments up to `remove_center`, and the rule and its `parameter`, are those of `dcnv3`.
        dw_kernel_size: The side of a depthwise convolution before the predictor; by default there is none.
        center_feature_scale: Blends each pixel's own values into its result, as in `DCNv3`.
        output_bias: Whether the last projection has a bias. If it has, a checkpoint's may be missing, and is then zero.
        without_pointwise: Leaves out both projections.

    Examples:
        >>> layer = nd.torch.DCNv4(32, groups=2)
        >>> layer(torch.ones(1, 8, 6, 32)).shape, layer(torch.ones(1, 48, 32), (8, 6)).shape
        (torch.Size([1, 8, 6, 32]), torch.Size([1, 48, 32]))
    """

    def __init__(
        self,
        channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 1,
        dilation: PerAxis = 1,
        groups: int = 4,
        offset_scale: float = 1.0,
        remove_center: bool = False,
        *,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        parameter: Parameter = None,
    ) -> None:
        super().__init__(channels, (kernel_size, stride, padding, dilation), groups, offset_scale, remove_center)
        self._take_rule(interpolation, border, parameter)
        self.offset_mask_dw = self._depthwise(dw_kernel_size)
        self.offset_mask = self._linear(round_up(3 * self._samples, 8))
        self.value_proj, self.output_proj = (
            nn.Identity() if without_pointwise else self._linear(bias=bias) for bias in (True, output_bias)
        )
        self._add_centre(center_feature_scale)
        self._record()

    def forward(self, input: Tensor, shape: tuple[int, int] | None = None, parameter: Tensor | None = None) -> Tensor:
        """Mix an image (N, H, W, C); or, given a `shape` (H, W), tokens (N, H * W, C)."""
        return self._mix(input, shape, parameter)

    def _mix(self, input: Tensor, shape: tuple[int, int] | None, parameter: Tensor | None = None) -> Tensor:
        input, (interpolation, border) = _as_image(input, shape), self._rule()
        context = input if self.offset_mask_dw is None else _channels_last(self.offset_mask_dw(_channels_first(input)))
        values = self.value_proj(input)
        given = values, self.offset_mask(context), self.kernel_size, self.stride, self.padding
        options = self.dilation, self.groups, self.offset_scale, self.remove_center
        sampled = functions.dcnv4(
            *given, *options, interpolation=interpolation, border=border, parameter=self._parameter(parameter)
        )
        return _as_given(self.output_proj(self._with_centre(sampled, values, sampled)), shape)

    def _adapt_keys(self, state: State, prefix: str, errors: list[str]) -> None:
        if getattr(self.output_proj, "bias", None) is not None and f"{prefix}output_proj.weight" in state:
            state.setdefault(f"{prefix}output_proj.bias", state[f"{prefix}output_proj.weight"].new_zeros(self.channels))
