"""Gives our modules the signatures of CenterNet, mmcv, InternImage and DCNv4."""

import math

import torch
from torch import Tensor, nn

import numbadcn.torch as ours
from numbadcn.core.geometry import Padding, PerAxis
from numbadcn.layers._stored_settings import Settings
from numbadcn.ops.declaration import Arguments, Option
from numbadcn.sampling.rules import Borders, Interpolations
from numbadcn.torch.modules.self_predicting import check_offset_groups


class _WithTheOriginalsKeys(nn.Module):
    """This mixin stores no setting for an argument that the original takes too, so checkpoints go both ways."""

    def _usual(self) -> Settings:
        originals = "dilation", "offset_scale", "act_layer"
        return {name: value for name, value in super()._usual().items() if name not in originals}


class DCN(ours.DCN):
    """This is CenterNet's `DCN`, which predicts its own offsets and mask from its input (N, C, H, W).

    With FaPN's `extra_offset_mask=True`, the layer is a `GuidedDCN`. The other arguments are those of
    `numbadcn.torch.DCN`.

    Examples:
        >>> layer = nd.compat.DCN(16, 32, kernel_size=3, stride=1, padding=1, deformable_groups=1)
        >>> layer(torch.ones(2, 16, 8, 8)).shape
        torch.Size([2, 32, 8, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        deformable_groups: int = 1,
        extra_offset_mask: bool = False,
        *,
        groups: int = 1,
        bias: bool = True,
        modulated: bool = True,
        mask_scale: float = 1.0,
        interpolation: Interpolations = "linear",
        border: Borders = "zeros",
        activation: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **more: Option,
    ) -> None:
        given = in_channels, out_channels, kernel_size, stride, padding, dilation, deformable_groups
        options: Arguments = {"groups": groups, "bias": bias, "modulated": modulated, "mask_scale": mask_scale}
        options |= {"interpolation": interpolation, "border": border, "activation": activation}
        super().__init__(*given, device=device, dtype=dtype, **options | more)
        self.extra_offset_mask = extra_offset_mask
        if extra_offset_mask and type(self) is DCN:  # a subclass has its own `forward`
            self.__class__ = GuidedDCN


class GuidedDCN(DCN):
    """This is FaPN's `DCN`. It takes `[input, guide]`, and predicts from the guide where to read the input.

    Both tensors are (N, C, H, W). The arguments are those of `DCN`.

    Examples:
        >>> layer = nd.compat.GuidedDCN(16, 32, 3, padding=1)
        >>> layer([torch.ones(2, 16, 8, 8), torch.rand(2, 16, 8, 8)]).shape
        torch.Size([2, 32, 8, 8])
    """

    def forward(self, input: list[Tensor], main_path: str | None = None) -> Tensor:  # type: ignore[override]
        """Convolve the first of two tensors. `main_path` is where FaPN would save pictures, and is ignored."""
        offset, mask = self.offsets(input[1])
        return self._convolve(input[0], offset, mask)


class DCNv2(ours.DeformConv2d):
    """This is CenterNet's `DCNv2`, which is called with `(input, offset, mask)`.

    For G `deformable_groups`, the offset is (N, 2 * G * kh * kw, Ho, Wo) and the mask is (N, G * kh * kw, Ho, Wo).
    The other arguments are those of `numbadcn.torch.DeformConv2d`.

    Examples:
        >>> layer = nd.compat.DCNv2(16, 32, 3, stride=1, padding=1)
        >>> layer(torch.ones(2, 16, 8, 8), torch.zeros(2, 18, 8, 8), torch.ones(2, 9, 8, 8)).shape
        torch.Size([2, 32, 8, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation)
        check_offset_groups("deformable_groups", deformable_groups, in_channels)
        self.deformable_groups = deformable_groups
        nn.init.zeros_(self.bias)


class ModulatedDeformConv2dPack(_WithTheOriginalsKeys, ours.DCN):  # type: ignore[misc]
    """This is mmcv's "DCNv2", which predicts its own offsets and mask from its input (N, C, H, W).

    Its predictor is named `conv_offset`, so it loads mmcv's checkpoints and mmcv loads its own. `deform_groups` is the
    number of offset groups. The other arguments, and any further `options`, are those of `numbadcn.torch.DCN`.

    Examples:
        >>> layer = nd.compat.ModulatedDeformConv2dPack(16, 32, 3, padding=1, deform_groups=2)
        >>> layer(torch.ones(2, 16, 8, 8)).shape, layer.conv_offset.out_channels
        (torch.Size([2, 32, 8, 8]), 54)
    """

    _MODULATED_NAME, _version = "conv_offset", 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = True,
        **options: Option,
    ) -> None:
        self.deform_groups = options.pop("deformable_groups", deform_groups)
        geometry = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *geometry, self.deform_groups, groups=groups, bias=bias, **options)
        bound = 1 / math.sqrt(in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)


class DeformConv2dPack(ModulatedDeformConv2dPack):
    """This is mmcv's "DCN", which predicts its own offsets from its input (N, C, H, W), and has no mask.

    `im2col_step` is ignored. The other arguments are those of `ModulatedDeformConv2dPack`.

    Examples:
        >>> nd.compat.DeformConv2dPack(16, 32, 3, padding=1)(torch.ones(2, 16, 8, 8)).shape
        torch.Size([2, 32, 8, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
        **options: Option,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *geometry, groups, deform_groups, bias, modulated=False, **options)
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")


class DCNv3(_WithTheOriginalsKeys, ours.DCNv3):
    """This is InternImage's `DCNv3`, which takes and returns images (N, H, W, C).

    `pad` is the padding, and `group` is the number of groups. The other arguments are those of `numbadcn.torch.DCNv3`,
    but in another order: the third is `dw_kernel_size` here, and the stride there.

    Examples:
        >>> nd.compat.DCNv3(channels=32, group=4)(torch.ones(1, 8, 8, 32)).shape
        torch.Size([1, 8, 8, 32])
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        dw_kernel_size: int | None = None,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        act_layer: str = "GELU",
        norm_layer: str = "LN",
        center_feature_scale: bool = False,
        remove_center: bool = False,
    ) -> None:
        parts: Arguments = {"act_layer": act_layer, "norm_layer": norm_layer}
        given = channels, kernel_size, stride, pad, dilation, group, offset_scale, remove_center
        super().__init__(*given, dw_kernel_size=dw_kernel_size, center_feature_scale=center_feature_scale, **parts)
        self.pad, self.group, self.group_channels = pad, group, channels // group


@torch.fx.wrap
def _square(tokens: Tensor, shape: tuple[int, int] | None) -> tuple[int, int]:
    side = int(tokens.size(-2) ** 0.5 + 0.5)
    return (side, side) if shape is None else shape


class DCNv4(_WithTheOriginalsKeys, ours.DCNv4):
    """This is FlashInternImage's `DCNv4`. It takes tokens (N, H * W, C), of a square unless its call has a `shape`.

    `pad` is the padding, and `group` is the number of groups. The other arguments are those of `numbadcn.torch.DCNv4`.
    Any further keyword is ignored.

    Examples:
        >>> nd.compat.DCNv4(channels=32, group=2)(torch.ones(1, 48, 32), shape=(8, 6)).shape
        torch.Size([1, 48, 32])
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        **ignored: object,
    ) -> None:
        parts: Arguments = {"output_bias": output_bias, "without_pointwise": without_pointwise}
        given = channels, kernel_size, stride, pad, dilation, group, offset_scale, remove_center
        super().__init__(*given, dw_kernel_size=dw_kernel_size, center_feature_scale=center_feature_scale, **parts)
        self.pad, self.group, self.group_channels = pad, group, channels // group

    def forward(self, input: Tensor, shape: tuple[int, int] | None = None, parameter: Tensor | None = None) -> Tensor:
        return self._mix(input, _square(input, shape), parameter)


class FlashDeformAttn(ours.MSDeformAttn):
    """This is DCNv4's attention layer, without its rounding of locations to float16.

    Its arguments and its call are those of `numbadcn.torch.MSDeformAttn`.

    Examples:
        >>> layer, sizes = nd.compat.FlashDeformAttn(d_model=32, n_levels=2, n_heads=4), [(8, 8), (4, 4)]
        >>> queries, references, pixels = torch.ones(1, 5, 32), torch.rand(1, 5, 2, 2), torch.ones(1, 80, 32)
        >>> layer(queries, references, pixels, sizes).shape
        torch.Size([1, 5, 32])
    """
