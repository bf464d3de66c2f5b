"""Gives our operations the signatures of other codebases.

Arguments that only tune a kernel are taken and ignored. Those that follow from the shapes are checked against them.
Pickles of converted models name this module and its members.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn

from numbadcn.core.geometry import PerAxis
from numbadcn.ops.declaration import Option
from numbadcn.torch import functions
from numbadcn.torch.binding.twins import ArgumentError
from numbadcn.torch.conversion.moves import as_read
from numbadcn.torch.functions import deform_attention
from numbadcn.torch.modules.starts import sizes_with_starts

Sizes: TypeAlias = Tensor | list[tuple[int, int]]  # each level's (H, W)


def _have_shapes(*operands: object) -> bool:
    """Return whether the operands' shapes are numbers, which those of FX's proxies and of traced tensors are not."""
    return all([isinstance(each, Tensor) for each in operands]) and not torch.jit.is_tracing()  # noqa: C419 (faster)


def _deform_conv(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int | None = None,
    deformable_groups: int | None = None,
    *tuning: int,
) -> Tensor:
    offset, _ = as_read(input, offset, None, weight, (stride, padding, dilation), groups, deformable_groups)
    return functions.deform_conv2d(input, offset, weight, None, stride, padding, dilation)


def _modulated_deform_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *groups: int,
) -> Tensor:
    """Run DCNv2. `groups` are the weight's and the offset's; one number alone may be either, and is not checked."""
    offset, mask = as_read(input, offset, mask, weight, (stride, padding, dilation), *groups[:2] if groups[1:] else ())
    return functions.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


def _dcn_v2_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    deformable_groups: int | None = None,
) -> Tensor:
    offset, mask = as_read(input, offset, mask, weight, (stride, padding, dilation), None, deformable_groups)
    return functions.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


def _psroi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    spatial_scale: float,
    pooled_size: int,
    output_dim: int,
    no_trans: bool,
    *more: Option,
) -> Tensor:
    return functions.deform_psroi_pool(
        input, rois, None if no_trans else offset, spatial_scale, pooled_size, output_dim, *more
    )


def mixing_options(input: Tensor, numbers: Sequence[Option], remove_center: object) -> tuple[Option, ...]:
    """Return the arguments of `dcnv3` from `kernel_size` on, and check the input's channels.

    `numbers` start with the kernel, stride, padding and dilation as pairs, then group, group_channels and offset_scale.
    """
    group, group_channels, offset_scale = numbers[8:11]
    if _have_shapes(input) and input.shape[-1] != group * group_channels:
        raise ArgumentError(f"input has {input.shape[-1]} channels; expected {group} groups of {group_channels}")
    return *zip(numbers[:8:2], numbers[1:8:2], strict=True), group, offset_scale, bool(remove_center)


def _dcnv3(input: Tensor, offset: Tensor, mask: Tensor, *numbers: Option) -> Tensor:
    """Run DCNv3. `numbers` are the geometry, group, group_channels, offset_scale, im2col_step and any remove_center."""
    return functions.dcnv3(input, offset, mask, *mixing_options(input, numbers, any(numbers[12:])))


def _dcnv4(input: Tensor, offset_mask: Tensor, *numbers: Option) -> Tensor:
    return functions.dcnv4(input, offset_mask, *mixing_options(input, numbers, any(numbers[12:])))


def _attend_from_starts(
    value: Tensor,
    value_spatial_shapes: Sizes,
    value_level_start_index: Tensor | None,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *tuning: int,
) -> Tensor:
    sizes = sizes_with_starts(value_spatial_shapes, value_level_start_index)
    return deform_attention(value, sizes, sampling_locations, attention_weights)


torch.fx.wrap("sizes_with_starts")


def unpacked(packed: Tensor, levels: int, tuning: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return FlashDeformAttn's locations and logits. `tuning` is its im2col_step, its K points a level, and more."""
    if tuning[1:] and _have_shapes(packed) and packed.shape[-1] != 3 * levels * tuning[1]:
        raise ArgumentError(
            f"sampling_loc_attn has shape {tuple(packed.shape)}; expected a last axis of {3 * levels * tuning[1]}, "
            f"for {levels} levels and K={tuning[1]}"
        )
    locations, logits = packed.split([2 * packed.shape[3] // 3, packed.shape[3] // 3], 3)
    return locations.unflatten(3, (levels, -1, 2)), logits.unflatten(3, (levels, -1))


def _attend_packed(
    value: Tensor,
    value_spatial_shapes: Sizes,
    value_level_start_index: Tensor | None,
    sampling_loc_attn: Tensor,
    *tuning: int,
) -> Tensor:
    sizes = sizes_with_starts(value_spatial_shapes, value_level_start_index)
    return deform_attention(value, sizes, *unpacked(sampling_loc_attn, len(value_spatial_shapes), tuning), softmax=True)


def _attend(
    value: Tensor,
    value_spatial_shapes: Sizes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int] | None = None,
    method: str = "default",
) -> Tensor:
    """Run attention. As in the original, discrete locations get no gradient, so that an optimiser skips them."""
    locations = sampling_locations.detach() if method == "discrete" else sampling_locations
    if num_points_list is None and isinstance(locations, Tensor):  # some forks have one axis for levels and points
        if locations.dim() == 5 and value.dim() == 4:
            locations = locations.unflatten(3, (len(value_spatial_shapes), -1))
        if locations.dim() == 6 and attention_weights.dim() == 4:
            attention_weights = attention_weights.unflatten(3, locations.shape[3:5])
    return deform_attention(
        value, value_spatial_shapes, locations, attention_weights, points=num_points_list, method=method
    )


def _attend_to_planes(
    value: Tensor,
    value_spatial_shapes: Sizes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    value_spatial_shapes_hw: Sizes | None = None,
) -> Tensor:
    """Run attention on RF-DETR's value, which is (N, M, D, V). The second list of sizes, if any, is the one read."""
    sizes = value_spatial_shapes if value_spatial_shapes_hw is None else value_spatial_shapes_hw
    return _attend(value.permute(0, 3, 1, 2), sizes, sampling_locations, attention_weights)


def _attend_to_levels(
    value: Sequence[Tensor],
    value_spatial_shapes: Sizes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int] | None = None,
    method: str = "default",
) -> Tensor:
    """Run attention on D-FINE's value, which is a tensor (N, M, D, H*W) for each level."""
    joined = torch.cat([level.permute(0, 3, 1, 2) for level in value], 1)
    return _attend(joined, value_spatial_shapes, sampling_locations, attention_weights, num_points_list, method)


class _AttentionCore(nn.Module):
    """This replaces transformers' `MultiScaleDeformableAttention`, which reads the list of sizes and no starts."""

    def forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: Sizes,
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        return _attend(value, value_spatial_shapes_list, sampling_locations, attention_weights)


# By the name of their `autograd.Function`, or of their function.
BY_NAME: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("DeformConv2dFunction", "DeformConvFunction", "_DeformConv"), _deform_conv),
    **dict.fromkeys(
        ("ModulatedDeformConv2dFunction", "ModulatedDeformConvFunction", "_ModulatedDeformConv"),
        _modulated_deform_conv,
    ),
    "DeformRoIPoolFunction": functions.deform_roi_pool,
    "_DCNv2": _dcn_v2_conv,
    "_DCNv2Pooling": _psroi_pool,
    "DCNv3Function": _dcnv3,
    "DCNv4Function": _dcnv4,
    **dict.fromkeys(("MSDeformAttnFunction", "MultiScaleDeformableAttnFunction"), _attend_from_starts),
    "FlashDeformAttnFunction": _attend_packed,
    **dict.fromkeys(("multi_scale_deformable_attention", "multi_scale_deformable_attention_v2"), _attend),
    **dict.fromkeys(("multi_scale_deformable_attn_pytorch", "ms_deform_attn_core_pytorch"), _attend),
    **dict.fromkeys(("deformable_attention_core_func", "deformable_attention_core_func_v2"), _attend),
}
