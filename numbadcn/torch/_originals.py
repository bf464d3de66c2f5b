"""Our operations under the signatures of other codebases, and how to recognise those codebases' own.

Arguments that only tune a kernel, or that follow from the shapes, are taken and ignored.
Pickles of converted models name this module and its members.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from numbadcn.torch import _functions, _pooling
from numbadcn.torch._attention import deform_attention


def _deform_conv(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    deformable_groups: int = 1,
    *tuning: Any,
) -> Tensor:
    return _functions.deform_conv2d(input, offset, weight, None, stride, padding, dilation)


def _modulated_deform_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *groups: Any,
) -> Tensor:
    return _functions.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


def _psroi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    spatial_scale: float,
    pooled_size: int,
    output_dim: int,
    no_trans: bool,
    *more: Any,
) -> Tensor:
    return _pooling.deform_psroi_pool(
        input, rois, None if no_trans else offset, spatial_scale, pooled_size, output_dim, *more
    )


def sampling_options(geometry: Any, group: int, offset_scale: float, remove_center: Any) -> tuple[Any, ...]:
    """The arguments of `dcnv3` from `kernel_size` on. `geometry` has each of its first four as two numbers."""
    return *zip(geometry[:8:2], geometry[1:8:2], strict=True), group, offset_scale, bool(remove_center)


def _dcnv3(input: Tensor, offset: Tensor, mask: Tensor, *numbers: Any) -> Tensor:
    """`numbers` are the geometry, group, group_channels, offset_scale, im2col_step and any remove_center."""
    return _functions.dcnv3(input, offset, mask, *sampling_options(numbers, numbers[8], numbers[10], any(numbers[12:])))


def _dcnv4(input: Tensor, offset_mask: Tensor, *numbers: Any) -> Tensor:
    return _functions.dcnv4(input, offset_mask, *sampling_options(numbers, numbers[8], numbers[10], any(numbers[12:])))


def _attend_from_starts(
    value: Tensor,
    value_spatial_shapes: Any,
    value_level_start_index: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *tuning: Any,
) -> Tensor:
    return deform_attention(value, value_spatial_shapes, sampling_locations, attention_weights)


def unpacked(packed: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """FlashDeformAttn's locations, and its logits."""
    locations, logits = packed.split([2 * packed.shape[3] // 3, packed.shape[3] // 3], 3)
    return locations.unflatten(3, (levels, -1, 2)), logits.unflatten(3, (levels, -1))


def _attend_packed(
    value: Tensor, value_spatial_shapes: Any, value_level_start_index: Any, sampling_loc_attn: Tensor, *tuning: Any
) -> Tensor:
    return deform_attention(
        value, value_spatial_shapes, *unpacked(sampling_loc_attn, len(value_spatial_shapes)), softmax=True
    )


def _attend(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int] | None = None,
    method: str = "default",
) -> Tensor:
    """Theirs gives discrete locations no gradient at all, and so an optimiser leaves their parameters alone."""
    locations = sampling_locations.detach() if method == "discrete" else sampling_locations
    return deform_attention(
        value, value_spatial_shapes, locations, attention_weights, points=num_points_list, method=method
    )


class _AttentionCore(nn.Module):
    """transformers' `MultiScaleDeformableAttention`."""

    def forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: Any,
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        return deform_attention(value, value_spatial_shapes_list, sampling_locations, attention_weights)


# By the name of their `autograd.Function`, or of their function.
BY_NAME: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("DeformConv2dFunction", "DeformConvFunction", "_DeformConv"), _deform_conv),
    **dict.fromkeys(
        ("ModulatedDeformConv2dFunction", "ModulatedDeformConvFunction", "_ModulatedDeformConv", "_DCNv2"),
        _modulated_deform_conv,
    ),
    "DeformRoIPoolFunction": _pooling.deform_roi_pool,
    "_DCNv2Pooling": _psroi_pool,
    "DCNv3Function": _dcnv3,
    "DCNv4Function": _dcnv4,
    **dict.fromkeys(("MSDeformAttnFunction", "MultiScaleDeformableAttnFunction"), _attend_from_starts),
    "FlashDeformAttnFunction": _attend_packed,
    **dict.fromkeys(("multi_scale_deformable_attention", "multi_scale_deformable_attention_v2"), _attend),
    **dict.fromkeys(("multi_scale_deformable_attn_pytorch", "ms_deform_attn_core_pytorch"), _attend),
}
ATTENTIONS = {_attend, _attend_from_starts, _attend_packed}
_UNNAMED = {
    *(f"{what}_{axis}" for what in ("kernel", "stride", "pad", "dilation") for axis in "hw"),
    *("group", "group_channels", "offset_scale", "remove_center", "groups", "deformable_groups", "im2col_step", "K"),
    *("group_size", "part_size", "sample_per_part", "trans_std", "bias"),  # the last is mmcv's, and must be False
}


def _takes_the_same(theirs: list[str], ours: Callable[..., Any]) -> bool:
    """Forks keep a name and change the arguments. Those past the ones that we name must be known to need no name."""
    parameters = inspect.signature(ours).parameters.values()
    named = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    theirs = [name.replace("deform_groups", "deformable_groups") for name in theirs]
    rest = [name for name in theirs[len(named) :] if name not in _UNNAMED]
    return theirs[: len(named)] == named[: len(theirs)] and not rest


def ours_for(value: Any) -> Callable[..., Tensor] | None:
    """What takes the place of a function, of an `autograd.Function` or of its `apply`; if it is a known one."""
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        return None
    if value is getattr(sys.modules.get("torchvision.ops.deform_conv"), "deform_conv2d", None):
        return _functions.deform_conv2d
    owner = getattr(value, "__self__", value) if getattr(value, "__name__", "") == "apply" else value
    ours, forward = BY_NAME.get(getattr(owner, "__name__", "")), getattr(owner, "forward", owner)
    if ours and inspect.isfunction(forward):
        return (
            ours if _takes_the_same(list(inspect.signature(forward).parameters)[forward is not owner :], ours) else None
        )
    return None
