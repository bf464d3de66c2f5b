"""Deformable convolution, DCNv1 and DCNv2."""

import functools
import math
from typing import Any

from numbadcn._arrays import Array
from numbadcn._geometry import Padding, PerAxis, Window, frozen, frozen_steps, make_window
from numbadcn._problem import Deformation, Product, Spec
from numbadcn.ops.checks import check_bias, check_input, check_weight, count_groups, finish_options
from numbadcn.ops.dispatch import dispatch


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
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Array:
    """A convolution whose taps are moved by `offset` and sampled bilinearly, as in torchvision.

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
        activation: None, "relu" or "relu6", applied after the bias.
        precision: "tf32" lets a GPU trade float32's accuracy down to 1e-3 for speed.
        backend: "cpu", "cuda" or "reference". By default work runs where the arrays are.
        path: Forces a GPU path: "explicit", "staged", "fused", or the fused one on "mma" or "wgmma".

    Returns:
        (N, O, Ho, Wo).
    """
    options = (
        *frozen_steps(stride, padding, dilation),
        *finish_options(activation, precision),
    )
    operands = {"input": input, "offset": offset, "mask": mask, "weight": weight, "bias": bias}
    return dispatch("deform", check_convolution, operands, options, backend, path)


def deform_im2col(
    input: Array,
    offset: Array,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    backend: str | None = None,
) -> Array:
    """The samples that `deform_conv2d` multiplies by its weights; see there for the arguments.

    Returns:
        (N, C * kh * kw, Ho * Wo), contiguous, in the order of `torch.nn.functional.unfold`.
    """
    options = (
        frozen("kernel_size", kernel_size),
        *frozen_steps(stride, padding, dilation),
    )
    return dispatch("deform", check_columns, {"input": input, "offset": offset, "mask": mask}, options, backend)


def _check_sampling(image: Spec, offset: Spec, mask: Spec | None, *geometry: Any) -> tuple[int, Window]:
    check_input(image.shape, 2)
    window = make_window(image.shape[2:], *geometry)
    groups = check_offset(offset.shape, image.shape[0], window)
    if image.shape[1] % groups:
        raise ValueError(
            f"offset has {offset.shape[1]} channels, which make {groups} offset groups; "
            f"expected a number of groups that divides the input's {image.shape[1]} channels"
        )
    if mask:
        check_mask(mask.shape, offset.shape)
    return groups, window


def check_offset(shape: tuple[int, ...], batch: int, window: Window) -> int:
    """The number of offset groups."""
    (height, width), pairs = window.out_size, 2 * window.taps
    groups = shape[1] // pairs if len(shape) == 4 else 0
    if not groups or shape != (batch, groups * pairs, height, width):
        raise ValueError(
            f"offset has shape {shape}; expected ({batch}, {pairs} * offset groups, {height}, {width}): "
            f"the input's batch, (dy, dx) for each tap of a {window.kernel} kernel, and the output's size"
        )
    return groups


def check_mask(shape: tuple[int, ...], offset_shape: tuple[int, ...]) -> None:
    if shape != (expected := (offset_shape[0], offset_shape[1] // 2, *offset_shape[2:])):
        raise ValueError(f"mask has shape {shape}; expected {expected}, one value for each offset pair")


@functools.lru_cache(maxsize=1024)
def check_columns(specs: tuple[Any, ...], *geometry: Any) -> Deformation:
    image, offset, mask = specs
    offset_groups, window = _check_sampling(image, offset, mask, *geometry)
    batch, channels = image.shape[:2]
    output = Spec.dense((batch, channels * window.taps, math.prod(window.out_size)), image.dtype)
    return Deformation(batch, channels, offset_groups, window, None, output)


@functools.lru_cache(maxsize=1024)
def check_convolution(
    specs: tuple[Any, ...], stride: Any, padding: Any, dilation: Any, activation: str | None, precision: str | None
) -> Deformation:
    image, offset, mask, weight, bias = specs
    check_weight(weight.shape, 2)
    offset_groups, window = _check_sampling(image, offset, mask, weight.shape[2:], stride, padding, dilation)
    batch, channels = image.shape[:2]
    filters, groups = weight.shape[0], count_groups(weight.shape, channels)
    check_bias(bias, filters)
    output = Spec.dense((batch, filters, *window.out_size), image.dtype, image.channels_last)
    product = Product(filters, groups, activation, precision)
    return Deformation(batch, channels, offset_groups, window, product, output)
