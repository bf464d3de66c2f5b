"""Deformable convolution of images (DCNv1 and DCNv2) and of volumes."""

import functools
import math
from typing import Any

from numbadcn._arrays import Array
from numbadcn._geometry import Padding, PerAxis, Window, frozen, frozen_steps, make_window
from numbadcn._problem import Forward, Operation, Product, Spec
from numbadcn._settings import one_of
from numbadcn.ops.checks import check_bias, check_input, check_pixels, check_weight, count_groups, finish_options
from numbadcn.ops.dispatch import dispatch
from numbadcn.sampling.rules import DEFAULT, Borders, Interpolations, Rule, checked_rule
from numbadcn.sampling.taps import Taps

_MOVED = {"zyx": (0, 1, 2), "yx": (1, 2), "zy": (0, 1), "zx": (0, 2), "z": (0,), "y": (1,), "x": (2,)}


def deform_conv2d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Array:
    """A convolution whose taps are moved by `offset`, as in torchvision.

    The numbers of weight groups and of offset groups, G, follow from the shapes.

    Args:
        input: Images (N, C, H, W). The result has their kind, float type, place and memory layout.
        offset: (N, 2 * G * kh * kw, Ho, Wo), a (dy, dx) pair in input pixels for each group and tap.
        weight: (O, C / groups, kh, kw).
        bias: (O,).
        stride: An int, or one per axis.
        padding: An int, one per axis, a (before, after) pair per axis, "same" or "valid".
        dilation: An int, or one per axis.
        mask: (N, G * kh * kw, Ho, Wo), a factor for each sample (DCNv2). No sigmoid is applied.
        interpolation: "nearest", "linear", "cubic" or one from `nd.interpolation`; or one for each axis.
        border: What lies outside the image, padding included: "zeros", "replicate", "reflect", "symmetric",
            "circular" or one from `nd.border`; or one for each axis.
        activation: None, "relu" or "relu6", applied after the bias.
        precision: "tf32" lets a GPU trade float32's accuracy down to 1e-3 for speed.
        backend: "cpu", "cuda", "reference" or "emulator". By default work runs where the arrays are.
        path: Forces a GPU path: "explicit", "staged", "fused", or the fused one on "mma" or "wgmma".

    Returns:
        (N, O, Ho, Wo).
    """
    options = convolution_options((stride, padding, dilation), activation, precision, interpolation, border)
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    return dispatch("deform", check_convolution, operands, options, backend, path)


def deform_conv3d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    axes: str = "zyx",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Array:
    """`deform_conv2d` for volumes (N, C, D, H, W) and a weight (O, C / groups, kd, kh, kw).

    Args:
        offset: (N, len(axes) * G * taps, Do, Ho, Wo): for each group and tap, its move along each of `axes`.
        axes: Which of "zyx" deform, in that order. Video models take "yx". Along the others, only the
            `border` applies.
    """
    options = convolution_options((stride, padding, dilation), activation, precision, interpolation, border, 3, axes)
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    return dispatch("deform", check_convolution, operands, options, backend, path)


def moved_axes(axes: str) -> tuple[int, ...]:
    return _MOVED[str(one_of("axes", axes, tuple(_MOVED)))]


def convolution_options(
    steps: tuple[Any, ...],
    activation: Any,
    precision: Any,
    interpolation: Any,
    border: Any,
    count: int = 2,
    axes: str = "yx",
) -> tuple[Any, ...]:
    """For `check_convolution`."""
    rule = checked_rule(interpolation, border, count)
    return *frozen_steps(*steps), *finish_options(activation, precision), count, moved_axes(axes), rule


def deform_im2col(
    input: Array,
    offset: Array,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
) -> Array:
    """The samples that `deform_conv2d` multiplies by its weights; see there for the arguments.

    Returns:
        (N, C * kh * kw, Ho * Wo), contiguous, in the order of `torch.nn.functional.unfold`.
    """
    geometry = frozen("kernel_size", kernel_size), *frozen_steps(stride, padding, dilation)
    options = geometry, checked_rule(interpolation, border, 2)
    return dispatch("deform", check_columns, {"input": input, "offset": offset, "mask": mask}, options, backend)


def _check_sampling(
    image: Spec,
    offset: Spec,
    mask: Spec | None,
    geometry: Any,
    rule: Rule,
    axes: int = 2,
    moved: tuple[int, ...] = (1, 2),
) -> Taps:
    check_input(image.shape, axes)
    window = make_window(image.shape[2:], *geometry)
    groups = check_offset(offset.shape, image.shape[0], window, moved)
    check_offset_groups(offset.shape[1], groups, image.shape[1])
    if mask:
        check_mask(mask.shape, offset.shape, len(moved))
    return Taps(rule, image.shape[0], window, moved, groups)


def check_offset_groups(offset_channels: int, groups: int, channels: int) -> None:
    if channels % groups:
        raise ValueError(
            f"offset has {offset_channels} channels, which make {groups} offset groups; "
            f"expected a number of groups that divides the input's {channels} channels"
        )


def check_offset(
    shape: tuple[int, ...], batch: int, window: Window, moved: tuple[int, ...] = (1, 2), at: str = "output"
) -> int:
    """The number of offset groups."""
    each, moves = len(moved) * window.taps, ", ".join(f"d{'zyx'[axis]}" for axis in moved)
    sides = ", ".join(map(str, window.out_size))
    groups = shape[1] // each if len(shape) > 1 else 0
    if not groups or shape != (batch, groups * each, *window.out_size):
        raise ValueError(
            f"offset has shape {shape}; expected ({batch}, {each} * offset groups, {sides}): "
            f"the input's batch, ({moves}) for each tap of a {window.kernel} kernel, and the {at}'s size"
        )
    return groups


def check_mask(shape: tuple[int, ...], offset_shape: tuple[int, ...], axes: int = 2) -> None:
    if shape != (expected := (offset_shape[0], offset_shape[1] // axes, *offset_shape[2:])):
        raise ValueError(f"mask has shape {shape}; expected {expected}, one value for each group and tap")


@functools.lru_cache(maxsize=1024)
def check_columns(specs: tuple[Any, ...], geometry: Any, rule: Rule) -> Forward:
    image, offset, mask = specs
    operation = Operation(_check_sampling(image, offset, mask, geometry, rule), image.shape[1])
    shape = image.shape[0], operation.filters, math.prod(offset.shape[2:])
    return Forward(operation, Spec.dense(shape, image.dtype))


@functools.lru_cache(maxsize=1024)
def check_convolution(
    specs: tuple[Any, ...],
    stride: Any,
    padding: Any,
    dilation: Any,
    activation: str | None,
    precision: str | None,
    axes: int = 2,
    moved: tuple[int, ...] = (1, 2),
    rule: Rule = DEFAULT,
) -> Forward:
    image, offset, mask, weight, bias = specs
    check_weight(weight.shape, axes)
    geometry = weight.shape[2:], stride, padding, dilation
    taps = _check_sampling(image, offset, mask, geometry, rule, axes, moved)
    if axes == 3:
        check_pixels(taps)
    batch, channels = image.shape[:2]
    filters, groups = weight.shape[0], count_groups(weight.shape, channels)
    check_bias(bias, filters)
    output = Spec.dense((batch, filters, *taps.window.out_size), image.dtype, image.channels_last)
    return Forward(Operation(taps, channels, Product(filters, groups, activation, precision)), output)
