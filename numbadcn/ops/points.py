"""Sampling at given points, so that any pattern of taps and any output size is some NumPy that makes the points."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from numbadcn._arrays import Array, library_of
from numbadcn._geometry import Padding, PerAxis, Window, checked_shape, frozen, frozen_steps, make_window
from numbadcn._problem import Forward, Operation, Product, Spec
from numbadcn.ops.checks import check_bias, check_pixels, count_groups, finish_options
from numbadcn.ops.dispatch import Route, dispatch
from numbadcn.ops.gradients import Gradients, Only, Pass
from numbadcn.sampling.rules import Borders, Interpolations, Rule, checked_rule
from numbadcn.sampling.taps import Taps

Shape = tuple[int, ...]


def sample(
    input: Array,
    points: Array,
    mask: Array | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
) -> Array:
    """For each output and channel, the sum over T taps of `input`'s sample at a point, times its mask.

    Args:
        input: (N, C, *size), with A = 1, 2 or 3 axes. The result has its kind, float type, place and memory layout.
        points: (N, G, T, *out, A), in pixels and in the array's order of axes. Each of G groups of channels has its
            own, and `out` has 1 to 3 axes of any length. An N or G of 1 serves all, here and in the mask.
        mask: (N, G, T, *out).
        interpolation: As in `deform_conv2d`, as are `border` and `backend`.

    Returns:
        (N, C, *out).
    """
    return _forward({"input": input, "points": points, "mask": mask}, interpolation, border, (), backend, None)


def sample_conv(
    input: Array,
    points: Array,
    weight: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
) -> Array:
    """A convolution whose taps read at `points`, with a `weight` (O, C / groups, T). The result is (N, O, *out).

    See `sample` for `input`, `points` and `mask`, and `deform_conv2d` for the rest.
    """
    operands = {"input": input, "points": points, "mask": mask, "weight": weight, "bias": bias}
    return _forward(operands, interpolation, border, finish_options(activation, precision), backend, path)


def sample_backward(
    grad_output: Array,
    input: Array,
    points: Array,
    mask: Array | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `sample`, as in `deform_conv2d_backward`: `.input`, `.points` and `.mask`."""
    operands, results = {"input": input, "points": points, "mask": mask}, (grad_output, output)
    return _backward(operands, interpolation, border, (), results, only, deterministic, backend, None)


def sample_conv_backward(
    grad_output: Array,
    input: Array,
    points: Array,
    weight: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    path: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `sample_conv`, as in `deform_conv2d_backward`, with `.points` in place of `.offset`."""
    operands = {"input": input, "points": points, "mask": mask, "weight": weight, "bias": bias}
    finish, results = finish_options(activation, precision), (grad_output, output)
    return _backward(operands, interpolation, border, finish, results, only, deterministic, backend, path)


def window_points(
    input_size: PerAxis, kernel_size: PerAxis, stride: PerAxis = 1, padding: Padding = 0, dilation: PerAxis = 1
) -> np.ndarray:
    """Where the taps of a plain convolution read, in row order: (1, 1, T, *out, A), as float64.

    `input_size` has one side for each of A = 1, 2 or 3 axes. See `deform_conv2d` for the rest.
    """
    window = checked_window(input_size, kernel_size, stride, padding, dilation)
    taps, outputs = (np.moveaxis(np.indices(sides, np.float64), 0, -1) for sides in (window.kernel, window.out_size))
    shifts = taps.reshape(1, 1, window.taps, *[1] * len(window.size), len(window.size)) * window.dilation
    return shifts + (outputs * window.stride - window.padding)


def checked_window(input_size: Any, kernel_size: Any, *steps: Any) -> Window:
    if len(size := checked_shape("input_size", input_size)) > 3:
        raise ValueError(f"input_size is {size}; expected 1, 2 or 3 sides, without the batch and the channels")
    return make_window(size, frozen("kernel_size", kernel_size), *frozen_steps(*steps))


class Outline(NamedTuple):
    """A call's shapes. Kernels take an image with two axes of outputs, and anything else as a volume with three."""

    batch: int
    groups: int
    axes: int
    out: Shape

    def for_kernels(self, sides: Shape) -> Shape:
        rank = 2 if self.axes == 2 else 3
        return (sides[0] * sides[1], sides[2]) if len(sides) > rank else (1,) * (rank - len(sides)) + sides


def outline(image: Shape, points: Shape, mask: Shape | None) -> Outline:
    axes = len(image) - 2
    if axes not in (1, 2, 3) or not image[1]:
        raise ValueError(f"input has shape {image}; expected (N, C, *size), with channels and 1, 2 or 3 sides")
    if len(points) not in (5, 6, 7) or points[-1] != axes or not (points[1] and points[2]):
        raise ValueError(
            f"points has shape {points}; expected (N, G, T, *out, {axes}): at least one group and one tap, "
            f"1 to 3 axes of outputs, and a coordinate for each axis of the input's {image[2:]}"
        )
    if mask is not None and mask[2:] != points[2:-1]:
        raise ValueError(f"mask has shape {mask}; expected {points[:-1]}, one value for each point")
    groups = points[1] if mask is None or points[1] != 1 else mask[1]
    for name, shape in (("points", points), ("mask", points if mask is None else mask)):
        if shape[0] != 1 and shape[0] != image[0]:
            raise ValueError(f"{name} has shape {shape}; expected the input's batch of {image[0]}, or 1")
        if not groups or image[1] % groups or (shape[1] != 1 and shape[1] != groups):
            raise ValueError(
                f"{name} has shape {shape}; expected its groups to divide the input's {image[1]} channels, "
                "and to be 1 or the same in points and mask"
            )
    return Outline(image[0], groups, axes, points[3:-1])


def _shape_of(name: str, array: Array) -> Shape:
    return library_of(name, array).outline(name, array).shape


def _reshaped(name: str, array: Array, shape: Shape, leading: Shape = ()) -> Array:
    """`leading` are the sizes to which its first axes are then broadcast."""
    whole = (*leading, *shape[len(leading) :])
    if _shape_of(name, array) == whole:
        return array

    def reshape(xp: Any, array: Array) -> Array:
        return array.reshape(shape) if whole == shape else xp.broadcast_to(array.reshape(shape), whole)

    return library_of(name, array).compute(reshape, array)


def _arranged(operands: dict[str, Array]) -> tuple[Outline, dict[str, Array]]:
    image, points, mask = (operands[name] for name in ("input", "points", "mask"))
    shapes = _shape_of("input", image), _shape_of("points", points), None if mask is None else _shape_of("mask", mask)
    own = outline(*shapes)
    out, leading = own.for_kernels(own.out), (own.batch, own.groups)
    return own, operands | {
        "input": _reshaped("input", image, (*shapes[0][:2], *own.for_kernels(shapes[0][2:]))),
        "points": _reshaped("points", points, (*shapes[1][:3], *out, own.axes), leading),
        "mask": shapes[2] and _reshaped("mask", mask, (*shapes[2][:3], *out), leading),
    }


def _forward(
    operands: dict[str, Array], interpolation: Any, border: Any, finish: tuple[Any, ...], backend: Any, path: Any
) -> Array:
    own, arranged = _arranged(operands)
    result = dispatch(
        "deform", check, arranged, (checked_rule(interpolation, border, own.axes), *finish), backend, path
    )
    return result if isinstance(result, Route) else _reshaped("result", result, (*result.shape[:2], *own.out))


def _summed(shape: Shape, xp: Any, gradient: Array) -> Array:
    """Over the axes along which its operand, of `shape`, was broadcast."""
    axes = tuple(axis for axis in (0, 1) if gradient.shape[axis] != shape[axis])
    total = xp.asarray(gradient, dtype=xp.float64 if gradient.itemsize == 8 else xp.float32).sum(axes)
    return xp.asarray(total, dtype=gradient.dtype).reshape(shape)


def _backward(
    operands: dict[str, Array],
    interpolation: Any,
    border: Any,
    finish: tuple[Any, ...],
    results: tuple[Array, Array],
    only: Only,
    *how: Any,
) -> Any:
    """`results` are the result's gradient and any result. `how` is `deterministic`, the backend and the path."""
    own, arranged = _arranged(operands)
    rule, fitted = checked_rule(interpolation, border, own.axes), []
    for name, array in zip(("grad_output", "output"), results, strict=True):
        shape = None if array is None else _shape_of(name, array)
        if shape is not None and shape[2:] != own.out:
            raise ValueError(f"{name} has shape {shape}; expected the result's, which ends in {own.out}")
        fitted.append(shape and _reshaped(name, array, (*shape[:2], *own.for_kernels(own.out))))
    call = Pass(lambda specs: check(specs, rule, *finish), arranged, fitted[0], fitted[1], only)
    if isinstance(found := call.differentiate("backward", *how), Route):
        return found
    grads = {name: each for name, each in zip(operands, found, strict=False) if each is not None}
    for name, gradient in grads.items():
        shape = _shape_of(name, operands[name])
        if tuple(gradient.shape[:2]) != shape[:2]:
            gradient = library_of(name, gradient).compute(functools.partial(_summed, shape), gradient)
        grads[name] = _reshaped(name, gradient, shape)
    return Gradients(**grads)


@functools.lru_cache(maxsize=1024)
def check(specs: tuple[Any, ...], rule: Rule, *finish: Any) -> Forward:
    """Of operands that are arranged for the kernels. With a `finish`, they end with a weight and a bias."""
    image, points, mask, *filters = specs
    (batch, channels, *size), (_, groups, count, *out, axes) = image.shape, points.shape
    for name, spec in (("points", points), ("mask", mask or points)):
        reach = sum(abs(step) * side for step, side in zip(spec.strides[1:3], spec.shape[1:3], strict=True) if side > 1)
        if max(reach // 2, math.prod(spec.shape[1:]), abs(points.strides[-1]) * (axes - 1)) >= 2**30:
            raise ValueError(f"{name} has an item that spans 2**30 values or more; expected it in several calls")
    still = (0,) * len(size)
    window = Window(tuple(size), (1,) * (len(size) - 1) + (count,), still, still, still, tuple(out))
    taps = Taps(rule, batch, window, tuple(range(3 - axes, 3)), groups, points=True)
    check_pixels(taps)
    operation = Operation(taps, channels, sums_taps=True)
    if finish:
        weight, bias = filters
        if len(weight.shape) != 3 or not weight.shape[1] or weight.shape[2] != count:
            raise ValueError(f"weight has shape {weight.shape}; expected (O, C / groups, {count}), for {count} taps")
        check_bias(bias, weight.shape[0])
        operation = Operation(taps, channels, Product(weight.shape[0], count_groups(weight.shape, channels), *finish))
    return Forward(operation, Spec.dense((batch, operation.filters, *out), image.dtype, image.channels_last))
