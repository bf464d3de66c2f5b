"""Gives our operations the signatures of other codebases, and recognises those codebases' own operations.

Arguments that only tune a kernel are taken and ignored. Those that follow from the shapes are checked against them.
Pickles of converted models name this module and its members.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from numbadcn.core.geometry import PerAxis
from numbadcn.ops.declaration import Option
from numbadcn.torch import functions
from numbadcn.torch.binding.twins import ArgumentError
from numbadcn.torch.conversion.moves import as_read
from numbadcn.torch.conversion.trials import agrees
from numbadcn.torch.functions import deform_attention
from numbadcn.torch.modules.starts import sizes_with_starts

Foreign = Any  # another codebase's function or `autograd.Function`, whose members are found by inspection
Sizes: TypeAlias = Tensor | list[tuple[int, int]]  # each level's (H, W)


class Unconvertible(Exception):
    """A layer must stay as it is. The message says why."""


def _have_shapes(*operands: object) -> bool:
    """Return whether the operands' shapes are numbers, which those of FX's proxies and of traced tensors are not."""
    return all([isinstance(each, Tensor) for each in operands]) and not torch._C._is_tracing()  # noqa: C419 (faster)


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
}
ATTENTIONS = {_attend, _attend_from_starts, _attend_packed}
_MIXING = (
    *(f"{what}_{axis}" for what in ("kernel", "stride", "pad", "dilation") for axis in "hw"),
    *("group", "group_channels", "offset_scale", "im2col_step", "remove_center"),
)
# The ways in which the originals' arguments go on, past those that ours name. mmcv's `bias` must be False.
_UNNAMED: dict[Callable[..., Tensor], list[tuple[str, ...]]] = {
    _deform_conv: [("im2col_step",), ("bias", "im2col_step")],
    _modulated_deform_conv: [("groups", "deformable_groups", "im2col_step"), ("deformable_groups",)],
    _psroi_pool: [("group_size", "part_size", "sample_per_part", "trans_std")],
    _dcnv3: [_MIXING],
    _dcnv4: [_MIXING],
    _attend_from_starts: [("im2col_step",)],
    _attend_packed: [("im2col_step", "K")],
}
# What ours take an argument to be that is left out.
_DEFAULTS = {
    **dict.fromkeys(("stride", "dilation", "groups", "deformable_groups", "group_size", "spatial_scale"), 1),
    **dict.fromkeys(("padding", "sampling_ratio", "trans_std", "remove_center"), 0),
    **{"gamma": 0.1, "sample_per_part": 4, "part_size": None, "num_points_list": None, "method": "default"},
}


def _parameters(function: Callable[..., object]) -> dict[str, object]:
    """Return the default of each of a function's arguments, by the name that our operations have for it."""
    found = inspect.signature(function).parameters.values()
    return {each.name.replace("deform_groups", "deformable_groups"): each.default for each in found}


def _takes_the_same(theirs: dict[str, object], ours: Callable[..., Tensor]) -> bool:
    """Return whether `theirs` are the arguments of `ours`. Forks keep a name, and change the order or the defaults."""
    parameters = inspect.signature(ours).parameters.values()
    named = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
    return any((*named, *rest)[: len(theirs)] == tuple(theirs) for rest in _UNNAMED.get(ours, [()])) and all(
        theirs[name] in (inspect.Parameter.empty, usual, (usual, usual))
        for name, usual in _DEFAULTS.items()
        if name in theirs
    )


def is_unpatched(function: object, module: str) -> bool:
    """Return whether `function` was written in `module`, and so is not something that a user has put in its place."""
    return inspect.isfunction(function) and function.__globals__.get("__name__") == module


def _named(value: Foreign) -> tuple[Foreign, Callable[..., Tensor] | None]:
    """Return the function or `autograd.Function` that `value` stands for, and the operation of ours with its name."""
    if inspect.isroutine(value) and getattr(value, "__name__", "") == "apply":
        value = getattr(value, "__self__", None)
    is_function = inspect.isfunction(value) or (inspect.isclass(value) and issubclass(value, torch.autograd.Function))
    return value, BY_NAME.get(value.__name__) if is_function else None


def _arguments_of(owner: Foreign) -> dict[str, object]:
    if inspect.isfunction(owner):
        return _parameters(owner)
    has_context = owner.setup_context is torch.autograd.Function.setup_context
    return dict(list(_parameters(owner.forward).items())[has_context:])


def ours_for(value: object) -> Callable[..., Tensor] | None:
    """Return our operation for a function, an `autograd.Function` or its `apply`, by its name and arguments."""
    module = "torchvision.ops.deform_conv"
    if value is getattr(sys.modules.get(module), "deform_conv2d", None) and is_unpatched(value, module):
        return functions.deform_conv2d
    owner, ours = _named(value)
    return ours if ours and _takes_the_same(_arguments_of(owner), ours) else None


def _verdict(value: Foreign) -> bool | None:
    owner, ours = _named(value)
    if not ours or getattr(owner, "apply", None) is ours:  # torchvision's own, or a stand-in
        return True
    is_class = inspect.isclass(owner)
    theirs = owner.apply if value is owner and is_class else value
    return bool(ours_for(value)) and agrees(theirs, ours, tuple(_arguments_of(owner)), is_class)


def is_untried(value: object) -> bool:
    """Return whether `value` is a known operation that cannot run on this machine, and so cannot be compared."""
    return _verdict(value) is None


def tried_for(value: object) -> Callable[..., Tensor] | None:
    """Return `ours_for(value)` after a trial. `Unconvertible` is raised if only its name is that of a known one."""
    if _verdict(value) is False:
        fault = "gives other results on a small input, or refuses it" if ours_for(value) else "takes other arguments"
        raise Unconvertible(f"its {_named(value)[0].__name__} is not the known operation of that name: it {fault}")
    return ours_for(value)


def check_attention_core(kind: Foreign) -> None:
    """Raise `Unconvertible` unless a class of transformers computes what `_AttentionCore` does."""
    names = tuple(_parameters(_AttentionCore.forward))
    if tuple(_parameters(kind.forward)) != names or not agrees(
        _forward_of(kind, kind.forward), _forward_of(_AttentionCore, _AttentionCore.forward), names[1:], False
    ):
        raise Unconvertible("it takes other arguments than the known operation of its name, or gives other results")


@functools.cache
def _forward_of(kind: type, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    layer: nn.Module = object.__new__(kind)
    nn.Module.__init__(layer)
    return functools.partial(forward, layer)
