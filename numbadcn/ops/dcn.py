"""DCNv3 and DCNv4: each group of channels sums its own moved samples, with a mask and no weights."""

import functools
import math
import numbers
from typing import Any

from numbadcn._arrays import Array
from numbadcn._geometry import Padding, PerAxis, frozen, frozen_steps, make_window, round_up, whole_number
from numbadcn._problem import Forward, Operation, Spec
from numbadcn.ops.checks import check_pixels, flag
from numbadcn.ops.dispatch import Route, dispatch
from numbadcn.ops.gradients import Gradients, Only, Pass, gradients
from numbadcn.sampling.rules import DEFAULT, Borders, Interpolations, Rule, checked_rule
from numbadcn.sampling.taps import Taps


def dcnv3(
    input: Array,
    offset: Array,
    mask: Array,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    *,
    softmax: bool = False,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
) -> Array:
    """InternImage's operator. Shapes are channels-last, and the P taps run down the kernel's columns.

    Args:
        input: (N, H, W, C).
        offset: (N, Ho, Wo, groups * P * 2): for each group and tap, (dx, dy).
        mask: (N, Ho, Wo, groups * P).
        kernel_size: As are `stride`, `padding` and `dilation`, see `deform_conv2d`.
        groups: Divides C.
        offset_scale: Stretches the offsets, and the taps' grid about its centre.
        remove_center: Leaves out the middle tap of a kernel with odd sides.
        softmax: Takes the mask as logits, and applies a softmax over each group's taps.
        interpolation: As in `deform_conv2d`, as is `border`. One for each axis is (y, x).

    Returns:
        (N, Ho, Wo, C), contiguous.
    """
    options = frozen_options(kernel_size, stride, padding, dilation, groups, offset_scale, remove_center, softmax)
    rule = checked_rule(interpolation, border, 2)
    return dispatch("dcn", check, {"input": input, "offset": offset, "mask": mask}, (*options, rule), backend)


def dcnv4(
    input: Array,
    offset_mask: Array,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    *,
    softmax: bool = False,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
) -> Array:
    """`dcnv3` from one array (N, Ho, Wo, L), which has each group's 2 * P offsets and then its P mask values.

    L is 3 * groups * P, or that rounded up to a multiple of 8. The rest is ignored.
    """
    options = frozen_options(kernel_size, stride, padding, dilation, groups, offset_scale, remove_center, softmax)
    rule = checked_rule(interpolation, border, 2)
    return dispatch("dcn", check, {"input": input, "offset_mask": offset_mask}, (*options, rule), backend)


def dcnv3_backward(
    grad_output: Array,
    input: Array,
    offset: Array,
    mask: Array,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    *,
    softmax: bool = False,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `dcnv3`, as in `deform_conv2d_backward`."""
    options = frozen_options(kernel_size, stride, padding, dilation, groups, offset_scale, remove_center, softmax)
    rule = checked_rule(interpolation, border, 2)
    operands = {"input": input, "offset": offset, "mask": mask}
    call = Pass(lambda specs: check(specs, *options, rule), operands, grad_output, output, only)
    return gradients(call.differentiate("dcn", deterministic, backend))


def dcnv4_backward(
    grad_output: Array,
    input: Array,
    offset_mask: Array,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    *,
    softmax: bool = False,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `dcnv4`, as in `deform_conv2d_backward`: `.input` and `.offset_mask`."""
    options = frozen_options(kernel_size, stride, padding, dilation, groups, offset_scale, remove_center, softmax)
    rule = checked_rule(interpolation, border, 2)
    call = Pass(
        lambda specs: check(specs, *options, rule),
        {"input": input, "offset_mask": offset_mask},
        grad_output,
        output,
        only,
    )
    found = call.differentiate("dcn", deterministic, backend)
    return found if isinstance(found, Route) else Gradients(input=found.input, offset_mask=found.offset)  # type: ignore[return-value]


def checked_scale(scale: Any, name: str = "offset_scale") -> float:
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"{name} is {scale!r}; expected a number")
    if not abs(float(scale)) < 2**30:
        raise ValueError(f"{name} is {scale!r}; expected a size under 2**30")
    return float(scale)


def frozen_options(
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    scale: Any,
    remove_center: Any,
    softmax: Any,
) -> tuple[Any, ...]:
    geometry = frozen("kernel_size", kernel_size), *frozen_steps(stride, padding, dilation)
    options = checked_scale(scale), flag("remove_center", remove_center), flag("softmax", softmax)
    return geometry, whole_number("groups", groups, least=1), options


def count_taps(kernel: tuple[int, ...], remove_center: bool) -> int:
    if remove_center and (math.prod(kernel) % 2 == 0 or max(kernel) == 1):
        raise ValueError(f"remove_center is set for kernel {kernel}; expected odd sides, and other taps to remain")
    return math.prod(kernel) - remove_center


@functools.lru_cache(maxsize=1024)
def check(
    specs: tuple[Any, ...], geometry: Any, groups: int, options: tuple[float, bool, bool], rule: Rule = DEFAULT
) -> Forward:
    (image, *moves), (scale, remove_center, softmax), packed = specs, options, len(specs) == 2
    if len(image.shape) != 4 or not image.shape[3] or image.shape[3] % groups:
        raise ValueError(f"input has shape {image.shape}; expected (N, H, W, C), with C a multiple of {groups} groups")
    window = make_window(image.shape[1:3], *geometry)
    taps = Taps(rule, image.shape[0], window, moved=(2, 1), groups=groups, order=(0, 2, 1), scale=scale)
    taps = taps._replace(skips_centre=remove_center, packed=packed, mask_activation="softmax" if softmax else None)
    check_pixels(taps)
    count, pixels = count_taps(window.kernel, remove_center), (image.shape[0], *window.out_size)
    if None in moves:
        raise TypeError("mask is None; expected an array")
    for (name, each), spec in zip([("offset_mask", 3)] if packed else [("offset", 2), ("mask", 1)], moves, strict=True):
        least, most = each * groups * count, round_up(each * groups * count, 8 if packed else 1)
        if spec.shape not in ((*pixels, least), (*pixels, most)):
            raise ValueError(
                f"{name} has shape {spec.shape}; expected {(*pixels, most)}: the input's batch, the output's size, "
                f"and {each} for each of {count} taps in {groups} groups"
                + ", rounded up to a multiple of 8"
                * (most > least)
            )
    channels = image.shape[3]
    return Forward(Operation(taps, channels, sums_taps=True), Spec.dense((*pixels, channels), image.dtype))
