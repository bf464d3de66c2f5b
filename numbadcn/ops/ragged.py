"""Variable-size convolution: Paddle-Lite's `var_conv_2d`."""

import functools
import math
from collections.abc import Callable
from typing import Any

from numbadcn._arrays import Array, library_of
from numbadcn._geometry import PerAxis, Window, centred_window, frozen, per_axis, whole_number
from numbadcn._lod import Sizes
from numbadcn._problem import Forward, Operation, Product, Spec
from numbadcn._ragged import Ragged
from numbadcn.ops.checks import check_bias, check_pixels, check_weight, count_groups, finish_options
from numbadcn.ops.deform import check_offset_groups
from numbadcn.ops.dispatch import Route, dispatch
from numbadcn.sampling.rules import DEFAULT, PLAIN, Borders, Interpolations, Rule, checked_rule
from numbadcn.sampling.taps import Taps


def var_conv2d(
    batch: Ragged,
    weight: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    *,
    offset: Ragged | None = None,
    mask: Ragged | None = None,
    dilation: PerAxis = 1,
    groups: int | None = None,
    kernel_size: PerAxis | None = None,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Ragged:
    """Convolve each item of a ragged batch, with no work spent on padding.

    Tap (i, j) of output (y, x) reads `(y * stride + (i - kh // 2) * dilation, ...)` of its own item,
    and zero outside it. An item (C, h, w) gives (O, ceil(h / stride), ceil(w / stride)).

    Args:
        batch: The items. The result has their kind, float type and place.
        weight: (O, C / groups, kh, kw), or Paddle's (O, C / groups * kh * kw) with a `kernel_size`.
        bias: (O,).
        stride: An int, or one per axis.
        offset: Moves the taps, as in `deform_conv2d`: the result's sizes, with 2 * G * kh * kw channels.
        mask: Beside `offset`, a factor for each sample: the result's sizes, with G * kh * kw channels.
        dilation: An int, or one per axis.
        groups: Follows from the shapes, and is checked against them if given.
        kernel_size: An int, or one per axis.
        interpolation: Beside `offset`, as in `deform_conv2d`. So is `border`, which applies to each item.
        activation: None, "relu" or "relu6", applied after the bias.
        precision: "tf32" lets a GPU trade float32's accuracy down to 1e-3 for speed.
        backend: "cpu", "cuda", "reference" or "emulator". By default work runs where the arrays are.
        path: Forces a GPU path: "explicit", "direct", "fused", "mma" or "wgmma".
    """
    weight, window, groups, filters = prepared(weight, stride, dilation, groups, kernel_size)
    options, rule = (groups, *finish_options(activation, precision)), rule_of(offset, interpolation, border)
    if offset is None and mask is None:
        return run("ragged", check, batch, window, {"weight": weight, "bias": bias}, options, backend, path, filters)
    moves, offset_groups = checked_moves(batch, window.taps, window.stride, offset, mask)
    operands = moves | {"weight": weight, "bias": bias}
    return run(
        "deform", check_deformed, batch, window, operands, (offset_groups, rule, *options), backend, path, filters
    )


def rule_of(offset: Ragged | None, interpolation: Interpolations, border: Borders) -> Rule:
    rule = checked_rule(interpolation, border, 2)
    if offset is None and rule != DEFAULT:
        raise ValueError("offset is None beside an interpolation or a border; expected offsets, which may all be zero")
    return rule


def check_sizes(name: str, value: Any, sizes: Sizes, channels: int) -> None:
    check_ragged(name, value)
    if value.channels != channels or not sizes.equals(value._sizes):
        raise ValueError(f"{name} is {value}; expected {channels} channels, and items of the result's sizes")


def checked_moves(
    batch: Ragged, taps: int, stride: tuple[int, ...], offset: Any, mask: Any
) -> tuple[dict[str, Array], int]:
    """The data of the offset and the mask, and the number of offset groups."""
    check_ragged("batch", batch)
    check_ragged("offset", offset)
    groups, sizes = max(offset.channels // (2 * taps), 1), batch._sizes.after(stride)
    check_sizes("offset", offset, sizes, 2 * groups * taps)
    check_offset_groups(offset.channels, groups, batch.channels)
    if mask is not None:
        check_sizes("mask", mask, sizes, groups * taps)
    return {"offset": offset.data, "mask": None if mask is None else mask.data}, groups


def prepared(
    weight: Array, stride: Any, dilation: Any, groups: Any, kernel_size: Any
) -> tuple[Array, Window, int | None, int]:
    """The weight with four axes, its window, the checked `groups` and the number of filters."""
    library = library_of("weight", weight)
    shape = library.describe("weight", weight).shape
    whole = unfolded(shape, None if kernel_size is None else frozen("kernel_size", kernel_size))
    window = centred_window(whole[2:], frozen("stride", stride), frozen("dilation", dilation))
    groups = None if groups is None else whole_number("groups", groups, least=1)
    return weight if whole == shape else library.reshape(weight, whole), window, groups, shape[0]


def check_ragged(name: str, value: Any) -> None:
    if not isinstance(value, Ragged):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a Ragged, such as Ragged.from_list(images)")


def var_im2col(
    batch: Ragged, kernel_size: PerAxis, stride: PerAxis = 1, *, dilation: PerAxis = 1, backend: str | None = None
) -> Ragged:
    """The pixels that `var_conv2d` multiplies by its weights, as C * kh * kw channels: Paddle's `Col`."""
    window = centred_window(frozen("kernel_size", kernel_size), frozen("stride", stride), frozen("dilation", dilation))
    return run("ragged", check, batch, window, {}, (), backend, None, None)


def run(
    family: str,
    checker: Callable[..., Any],
    batch: Ragged,
    window: Window,
    filters: dict[str, Array],
    options: tuple[Any, ...],
    backend: str | None,
    path: str | None,
    channels: int | None,
) -> Any:
    """`dispatch` for a ragged batch. The result has `channels`, or by default those of the columns."""
    check_ragged("batch", batch)
    sizes, out_sizes = batch._sizes, batch._sizes.after(window.stride)
    counts = len(batch), batch.channels, sizes.pixels, out_sizes.pixels
    operands, tables = {"batch": batch.data, **filters}, (sizes.table, out_sizes.table)
    data = dispatch(family, checker, operands, (counts, window, *options), backend, path, tables)
    channels = channels or batch.channels * window.taps
    return data if isinstance(data, Route) else Ragged(data, out_sizes, channels)


@functools.lru_cache(maxsize=1024)
def unfolded(shape: tuple[int, ...], kernel_size: Any) -> tuple[int, ...]:
    """The four-axis shape of a weight."""
    kernel = None if kernel_size is None else per_axis("kernel_size", kernel_size, 2)
    if len(shape) == 2:
        if kernel is None:
            raise ValueError(f"weight has the flat shape {shape}; expected a kernel_size too, or (O, C, kh, kw)")
        if shape[1] % math.prod(kernel):
            raise ValueError(f"weight has shape {shape}; expected (O, C * {math.prod(kernel)}) for kernel {kernel}")
        shape = (shape[0], shape[1] // math.prod(kernel), *kernel)
    check_weight(shape, 2)
    if not shape[0]:
        raise ValueError(f"weight has shape {shape}; expected at least one filter, as a Ragged has channels")
    if kernel not in (None, shape[2:]):
        raise ValueError(f"kernel_size is {kernel}; expected {shape[2:]}, as the weight has")
    return shape


@functools.lru_cache(maxsize=1024)
def check(specs: tuple[Any, ...], counts: tuple[int, int, int, int], window: Window, *options: Any) -> Forward:
    data, *filters = specs
    items, channels, pixels, out_pixels = counts
    if data.shape != (channels * pixels,):
        raise ValueError(f"batch has data of shape {data.shape}; expected ({channels * pixels},), as when it was made")
    operation = Operation(Taps(PLAIN, items, window, ragged=(pixels, out_pixels)), channels)
    if filters:
        (weight, bias), (groups, *finish) = filters, options
        product = Product(weight.shape[0], count_groups(weight.shape, channels, groups), *finish)
        check_bias(bias, product.filters)
        operation = operation._replace(product=product)
    return Forward(operation, Spec.dense((operation.filters * out_pixels,), data.dtype))


@functools.lru_cache(maxsize=1024)
def check_deformed(
    specs: tuple[Any, ...], counts: tuple[int, int, int, int], window: Window, groups: int, rule: Rule, *options: Any
) -> Forward:
    plain, output = check((specs[0], *specs[3:]), counts, window, *options)
    for name, spec, each in zip(("offset", "mask"), specs[1:], (2, 1), strict=False):
        if spec and spec.shape != (expected := (each * groups * window.taps * counts[3],)):
            raise ValueError(f"{name} has data of shape {spec.shape}; expected {expected}, as when it was made")
    taps = plain.taps._replace(rule=rule, moved=(1, 2), groups=groups)
    check_pixels(taps)
    return Forward(plain._replace(taps=taps), output)
