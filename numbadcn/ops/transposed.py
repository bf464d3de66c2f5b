"""Declares transposed deformable convolution, which runs a deformable one's kernels in the other direction."""

import functools
from collections.abc import Sequence

from numbadcn.core.arrays import Array, ArrayT
from numbadcn.core.geometry import (
    Padding,
    PerAxis,
    transposed_window,
    whole_number,
)
from numbadcn.core.specs import Spec
from numbadcn.ops.checks import (
    check_bias,
    check_input,
    check_pixels,
    finish_options,
    flag,
)
from numbadcn.ops.declaration import Option, declared, run
from numbadcn.ops.deform import as_volumes, check_mask, check_offset, moved_axes
from numbadcn.ops.gradients import backward_of
from numbadcn.ops.views import Viewed
from numbadcn.problems import Operands, Operation, Product, Transposed
from numbadcn.sampling.rules import Borders, Interpolations, checked_rule
from numbadcn.sampling.taps import Taps


def count_filters(weight: Sequence[int], bias: Sequence[int] | None, groups: int | None) -> int:
    """Return the output's channels, from the shapes of the weight and of any bias."""
    return weight[1] * (groups or (max(bias[0] // weight[1], 1) if bias else 1))


def _check(
    given: Operands[Spec],
    stride: PerAxis,
    padding: Padding,
    output_padding: PerAxis,
    dilation: PerAxis,
    groups: int | None,
    interpolation: Interpolations,
    border: Borders,
    activation: str | None,
    precision: str | None,
    deterministic: bool = False,
    axes: str = "yx",
    sides: int = 2,
) -> Transposed:
    (image, offset, mask, weight, bias), moved = given[:5], moved_axes(axes)
    groups = None if groups is None else whole_number("groups", groups, least=1)
    rule = checked_rule(interpolation, border, sides)
    check_input(image.shape, sides)
    batch, channels = image.shape[:2]
    if len(weight.shape) != 2 + sides or weight.shape[0] != channels or 0 in weight.shape:
        raise ValueError(
            f"weight has shape {weight.shape}; expected ({channels}, O / groups), then {sides} kernel sides"
        )
    filters = count_filters(weight.shape, bias and bias.shape, groups)
    check_bias(bias, filters)
    if channels % (groups := filters // weight.shape[1]):
        raise ValueError(f"weight has shape {weight.shape}, in {groups} groups; expected groups that divide {channels}")
    window = transposed_window(image.shape[2:], weight.shape[2:], stride, padding, dilation, output_padding)
    if filters % (offset_groups := check_offset(offset.shape, batch, window, moved, "input")):
        raise ValueError(
            f"offset has {offset.shape[1]} channels, which make {offset_groups} offset groups; "
            f"expected a number of groups that divides the output's {filters} channels"
        )
    if mask:
        check_mask(mask.shape, offset.shape, len(moved))
    check_pixels(taps := Taps(rule, batch, window, moved, offset_groups))
    operation = Operation(taps, filters, Product(channels, groups, *finish_options(activation, precision)))
    output = Spec.dense((batch, filters, *window.size), image.dtype, image.channels_last)
    return Transposed(operation, output, flag("deterministic", deterministic))


def _check_signals(given: Operands[Spec], **options: Option) -> Viewed:
    return as_volumes(_check(given, **options, axes="x", sides=1), given)


@declared(_check, rank=4)
def deform_conv_transpose2d(
    input: ArrayT,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    groups: int | None = None,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    deterministic: bool = False,
    parameter: Array | float | None = None,
) -> ArrayT:
    """Apply a transposed convolution in which each input pixel's taps land where `offset` moves them.

    What a tap brings is shared among the output pixels around that point. Zero offsets give PyTorch's
    `conv_transpose2d`. The arguments that are not listed here are those of `deform_conv2d`.

    Args:
        input: The images, (N, C, H, W).
        offset: (N, 2 * G * kh * kw, H, W). It has the input's size, and its G groups divide the output's channels.
        weight: The filters, (C, O / groups, kh, kw).
        padding: What is cropped from the output.
        output_padding: What is added to the end of each of the output's sides.
        mask: A factor for each tap of each pixel, (N, G * kh * kw, H, W).
        groups: The number of weight groups. By default it is what the bias's length implies, or 1 with no bias.
        border: Where a tap that lands outside the output goes. With "zeros" it is lost.
        deterministic: Whether a GPU gives the same bits on every run. Otherwise its sums are atomic.
        parameter: Broadcasts to (N, G, kh * kw, H, W, 2).

    Returns:
        The result, (N, O, Ho, Wo).

    Examples:
        >>> image, offset, weight = np.ones((1, 4, 8, 8)), np.zeros((1, 2 * 16, 8, 8)), np.ones((4, 6, 4, 4))
        >>> nd.deform_conv_transpose2d(image, offset, weight, stride=2, padding=1).shape
        (1, 6, 16, 16)
    """
    return run(deform_conv_transpose2d, locals())


deform_conv_transpose2d_backward = backward_of(deform_conv_transpose2d)


@declared(_check_signals, rank=3)
def deform_conv_transpose1d(
    input: ArrayT,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    groups: int | None = None,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    deterministic: bool = False,
    parameter: Array | float | None = None,
) -> ArrayT:
    """Do what `deform_conv_transpose2d` does, for signals (N, C, W), with an offset and a mask (N, G * k, W).

    The arguments are otherwise those of `deform_conv_transpose2d`.

    Examples:
        >>> nd.deform_conv_transpose1d(np.ones((1, 4, 8)), np.zeros((1, 2, 8)), np.ones((4, 6, 2)), stride=2).shape
        (1, 6, 16)
    """
    return run(deform_conv_transpose1d, locals())


deform_conv_transpose1d_backward = backward_of(deform_conv_transpose1d)


@declared(functools.partial(_check, sides=3), rank=5)
def deform_conv_transpose3d(
    input: ArrayT,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    groups: int | None = None,
    axes: str = "zyx",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    deterministic: bool = False,
    parameter: Array | float | None = None,
) -> ArrayT:
    """Do what `deform_conv_transpose2d` does, for volumes (N, C, D, H, W). `axes` is as in `deform_conv3d`.

    The arguments are otherwise those of `deform_conv_transpose2d`.

    Examples:
        >>> volume, offset = np.ones((1, 4, 2, 3, 3)), np.zeros((1, 3 * 8, 2, 3, 3))
        >>> nd.deform_conv_transpose3d(volume, offset, np.ones((4, 6, 2, 2, 2)), stride=2).shape
        (1, 6, 4, 6, 6)
    """
    return run(deform_conv_transpose3d, locals())


deform_conv_transpose3d_backward = backward_of(deform_conv_transpose3d)
