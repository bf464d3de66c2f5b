"""Plain convolution in two and three axes, its transpose, and their columns."""

import functools
import math
from typing import Any

from numbadcn._arrays import Array
from numbadcn._geometry import (
    Padding,
    PerAxis,
    frozen,
    frozen_steps,
    make_window,
    per_axis,
    transposed_window,
    whole_number,
)
from numbadcn._problem import Grid, Product, Spec
from numbadcn.ops.checks import check_bias, check_input, check_weight, count_groups, finish_options
from numbadcn.ops.dispatch import dispatch


def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Array:
    """`conv3d` for images (N, C, H, W) and a weight (O, C / groups, kh, kw)."""
    options = (
        2,
        frozen_steps(stride, padding, dilation),
        frozen("groups", groups),
        *finish_options(activation, precision),
    )
    return dispatch("grid", check_plain, {"input": input, "weight": weight, "bias": bias}, options, backend, path)


def conv3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Array:
    """A convolution of volumes, as in `torch.nn.functional` and MNN's Convolution3D.

    Args:
        input: Volumes (N, C, D, H, W). The result has their kind, float type, place and memory layout.
        weight: (O, C / groups, kd, kh, kw).
        bias: (O,).
        stride: An int, or one per axis.
        padding: An int, one per axis, a (before, after) pair per axis, "same" or "valid".
        dilation: An int, or one per axis.
        groups: Divides C and O. With C groups the convolution is depthwise.
        activation: None, "relu" or "relu6", applied after the bias.
        precision: "tf32" lets a GPU trade float32's accuracy down to 1e-3 for speed.
        backend: "cpu", "cuda" or "reference". By default work runs where the arrays are.
        path: Forces a GPU path: "explicit", "direct", "staged", "fused", "mma" or "wgmma".

    Returns:
        (N, O, Do, Ho, Wo).
    """
    options = (
        3,
        frozen_steps(stride, padding, dilation),
        frozen("groups", groups),
        *finish_options(activation, precision),
    )
    return dispatch("grid", check_plain, {"input": input, "weight": weight, "bias": bias}, options, backend, path)


def conv_transpose3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Array:
    """The adjoint of `conv3d`: input i adds to output `i * stride - padding + tap * dilation`.

    `weight` is (C, O / groups, kd, kh, kw). `padding` crops the output, and "same" makes it
    `stride` times the input. `output_padding` adds to the end of each axis. See `conv3d` for the rest.
    """
    geometry = *frozen_steps(stride, padding, dilation), frozen("output_padding", output_padding)
    options = geometry, frozen("groups", groups), *finish_options(activation, precision)
    return dispatch("grid", check_transposed, {"input": input, "weight": weight, "bias": bias}, options, backend, path)


def im2col3d(
    input: Array,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    backend: str | None = None,
) -> Array:
    """The voxels that `conv3d` multiplies by its weights: (N, C * kd * kh * kw, Do * Ho * Wo), contiguous."""
    options = frozen("kernel_size", kernel_size), *frozen_steps(stride, padding, dilation)
    return dispatch("grid", _check_columns, {"input": input}, options, backend)


def col2im3d(
    columns: Array,
    output_size: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    backend: str | None = None,
) -> Array:
    """The adjoint of `im2col3d`: adds each entry of `columns` to its voxel of (N, C, *output_size)."""
    sizes = frozen("output_size", output_size), frozen("kernel_size", kernel_size)
    return dispatch(
        "grid", _check_fold, {"columns": columns}, (*sizes, *frozen_steps(stride, padding, dilation)), backend
    )


@functools.lru_cache(maxsize=1024)
def check_plain(specs: tuple[Any, ...], axes: int, geometry: Any, groups: Any, *finish: Any) -> Grid:
    image, weight, bias = specs
    check_input(image.shape, axes)
    check_weight(weight.shape, axes)
    window, filters = make_window(image.shape[2:], weight.shape[2:], *geometry), weight.shape[0]
    groups = count_groups(weight.shape, image.shape[1], whole_number("groups", groups, least=1))
    check_bias(bias, filters)
    output = Spec.dense((image.shape[0], filters, *window.out_size), image.dtype, image.channels_last)
    return Grid(window, False, Product(filters, groups, *finish), output)


@functools.lru_cache(maxsize=1024)
def check_transposed(specs: tuple[Any, ...], geometry: Any, groups: Any, *finish: Any) -> Grid:
    image, weight, bias = specs
    check_input(image.shape, 3)
    (batch, channels), groups = image.shape[:2], whole_number("groups", groups, least=1)
    if len(weight.shape) != 5 or weight.shape[0] != channels or 0 in weight.shape[2:]:
        raise ValueError(
            f"weight has shape {weight.shape}; expected ({channels}, O / groups, kd, kh, kw), with the channels first"
        )
    if channels % groups:
        raise ValueError(f"groups is {groups}; expected it to divide the input's {channels} channels")
    window, filters = transposed_window(image.shape[2:], weight.shape[2:], *geometry), groups * weight.shape[1]
    check_bias(bias, filters)
    output = Spec.dense((batch, filters, *window.size), image.dtype, image.channels_last)
    return Grid(window, True, Product(filters, groups, *finish), output)


@functools.lru_cache(maxsize=1024)
def _check_columns(specs: tuple[Spec], *geometry: Any) -> Grid:
    (image,) = specs
    check_input(image.shape, 3)
    window = make_window(image.shape[2:], *geometry)
    shape = image.shape[0], image.shape[1] * window.taps, math.prod(window.out_size)
    return Grid(window, False, None, Spec.dense(shape, image.dtype))


@functools.lru_cache(maxsize=1024)
def _check_fold(specs: tuple[Spec], size: Any, *geometry: Any) -> Grid:
    (columns,) = specs
    window = make_window(per_axis("output_size", size, 3, least=0), *geometry, name="output_size")
    shape, voxels = columns.shape, math.prod(window.out_size)
    if len(shape) != 3 or not shape[1] or shape[1] % window.taps or shape[2] != voxels:
        raise ValueError(
            f"columns has shape {shape}; expected (N, C * {window.taps}, {voxels}): "
            f"a row for each channel and tap, and a column for each of the kernel's {window.out_size} places"
        )
    return Grid(window, True, None, Spec.dense((shape[0], shape[1] // window.taps, *window.size), columns.dtype))
