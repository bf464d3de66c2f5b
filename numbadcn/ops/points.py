"""Declares sampling at given points, which allows any pattern of taps and any size of output."""

import math
from typing import NamedTuple

import numpy as np

from numbadcn.core.arrays import Array, ArrayT
from numbadcn.core.geometry import Padding, PerAxis, Window, checked_shape, make_window
from numbadcn.core.specs import Shape, Spec
from numbadcn.ops.checks import check_pixels, checked_product
from numbadcn.ops.declaration import declared, run
from numbadcn.ops.gradients import backward_of
from numbadcn.ops.views import Viewed, viewed
from numbadcn.problems import Forward, Operands, Operation
from numbadcn.problems.warping import Warp
from numbadcn.sampling.rules import Borders, Interpolations, Rule, checked_rule
from numbadcn.sampling.taps import Taps

_FEW_CHANNELS = 3  # of a planar group, for which `sample` is a `Warp`: its kernels need no vectors of channels
_MOST_TAPS = 1024  # that those kernels add accurately


class Outline(NamedTuple):
    """An outline has a call's sizes. Kernels take an image with two axes of outputs, and all else with three."""

    batch: int
    groups: int
    axes: int
    out: Shape

    def for_kernels(self, sides: Shape) -> Shape:
        rank = 2 if self.axes == 2 else 3
        return (sides[0] * sides[1], sides[2]) if len(sides) > rank else (1,) * (rank - len(sides)) + sides


def outline(image: Shape, points: Shape, mask: Shape | None) -> Outline:
    """Check the three shapes of a call, and return what follows from them."""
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


def _arranged(given: Operands[Spec], own: Outline) -> Operands[Spec]:
    """Return the operands in the kernels' shapes, with the points and the mask broadcast to all items and groups."""
    image, taps = given.input.shape, (given.offset.shape[2], *own.for_kernels(own.out))
    shapes = {"input": (*image[:2], *own.for_kernels(image[2:])), "offset": (*given.offset.shape[:2], *taps, own.axes)}
    given = viewed(given, **shapes, mask=given.mask and (*given.mask.shape[:2], *taps))

    def broadcast(spec: Spec) -> Spec:
        axes = zip(spec.shape, spec.strides, (own.batch, own.groups), strict=False)
        strides = (step if side == whole else 0 for side, step, whole in axes)
        return spec._replace(shape=(own.batch, own.groups, *spec.shape[2:]), strides=(*strides, *spec.strides[2:]))

    return given._replace(offset=broadcast(given.offset), mask=given.mask and broadcast(given.mask))


def at_points(
    given: Operands[Spec], own: Outline, rule: Rule, name: str = "points"
) -> tuple[Operands[Spec], Operation]:
    """Return the operands in the kernels' shapes, and the sum of their samples. Errors call the points by `name`."""
    image, points, mask = (given := _arranged(given, own))[:3]
    (batch, channels, *size), (_, groups, count, *out, axes) = image.shape, points.shape
    for called, spec in ((name, points), ("mask", mask or points)):
        reach = sum(abs(step) * side for step, side in zip(spec.strides[1:3], spec.shape[1:3], strict=True) if side > 1)
        if max(reach // 2, math.prod(spec.shape[1:]), abs(points.strides[-1]) * (axes - 1)) >= 2**30:
            raise ValueError(f"{called} has an item that spans 2**30 values or more; expected it in several calls")
    still = (0,) * len(size)
    window = Window(tuple(size), (1,) * (len(size) - 1) + (count,), still, still, still, tuple(out))
    check_pixels(taps := Taps(rule, batch, window, tuple(range(3 - axes, 3)), groups, points=True))
    return given, Operation(taps, channels, sums_taps=True)


def _check(
    given: Operands[Spec],
    interpolation: Interpolations,
    border: Borders,
    activation: str | None = None,
    precision: str | None = None,
) -> Viewed:
    own = outline(given.input.shape, given.offset.shape, given.mask and given.mask.shape)
    given, operation = at_points(given, own, checked_rule(interpolation, border, own.axes))
    image, weight, (taps, channels) = given.input, given.weight, operation[:2]
    batch, count, out = own.batch, taps.total, taps.window.out_size
    if weight:
        if len(weight.shape) != 3 or not weight.shape[1] or weight.shape[2] != count:
            raise ValueError(f"weight has shape {weight.shape}; expected (O, C / groups, {count}), for {count} taps")
        operation = Operation(taps, channels, checked_product(given, channels, activation, precision))
    output = Spec.dense((batch, operation.filters, *out), image.dtype, image.channels_last)
    is_few = (channels if image.channels_last else operation.group_channels) <= _FEW_CHANNELS
    is_narrow = is_few and not weight and count <= _MOST_TAPS and count <= math.prod(out)
    return Viewed((Warp if is_narrow else Forward)(operation, output), given, (batch, operation.filters, *own.out))


@declared(_check, {"points": "offset"})
def sample(
    input: ArrayT,
    points: Array,
    mask: Array | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
    parameter: Array | float | None = None,
) -> ArrayT:
    """Return, for each output and channel, the sum over T taps of `input`'s sample at a point, times its mask.

    Args:
        input: (N, C, *size), with A = 1, 2 or 3 axes. The result has its kind, float type, place and memory layout.
        points: (N, G, T, *out, A), in pixels and in the array's order of axes. Each of G groups of channels has its
            own, and `out` has 1 to 3 axes of any length. An N or G of 1 serves all, here and in the mask.
        mask: A factor for each sample, (N, G, T, *out).
        interpolation: As in `deform_conv2d`, as are `border` and `backend`.
        parameter: The interpolation's, if it has one: a number, or an array that broadcasts to (N, G, T, *out, A).

    Returns:
        The sums, (N, C, *out).

    Examples:
        >>> signal, points = np.array([[[0.0, 10.0, 20.0]]]), np.reshape([0.25, 1.5], (1, 1, 1, 2, 1))
        >>> nd.sample(signal, points)
        array([[[ 2.5, 15. ]]])
    """
    return run(sample, locals())


sample_backward = backward_of(sample)


@declared(_check, {"points": "offset"})
def sample_conv(
    input: ArrayT,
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
    parameter: Array | float | None = None,
) -> ArrayT:
    """Convolve with T taps that read at given `points`, which may lie in any pattern.

    `input`, `points`, `mask` and `parameter` are as in `sample`, and the other arguments are those of `deform_conv2d`.

    Args:
        weight: The O filters, (O, C / groups, T).

    Returns:
        The result, (N, O, *out).

    Examples:
        >>> cross = nd.window_points((8, 8), 3, padding=1)[:, :, [1, 3, 4, 5, 7]]
        >>> nd.sample_conv(np.ones((1, 4, 8, 8)), cross, np.ones((6, 4, 5))).shape
        (1, 6, 8, 8)
    """
    return run(sample_conv, locals())


sample_conv_backward = backward_of(sample_conv)


def window_points(
    input_size: PerAxis, kernel_size: PerAxis, stride: PerAxis = 1, padding: Padding = 0, dilation: PerAxis = 1
) -> np.ndarray:
    """Return where the taps of a plain convolution read, in row order: (1, 1, T, *out, A), as float64.

    `input_size` has one side for each of A = 1, 2 or 3 axes. The `kernel_size` is an int, or one for each axis.
    The other arguments are those of `deform_conv2d`.

    Examples:
        >>> nd.window_points((5,), 3)[0, 0, :, :, 0]  # each of three taps, for each of three outputs
        array([[0., 1., 2.],
               [1., 2., 3.],
               [2., 3., 4.]])
    """
    window = checked_window(input_size, kernel_size, stride, padding, dilation)
    taps, outputs = (np.moveaxis(np.indices(sides, np.float64), 0, -1) for sides in (window.kernel, window.out_size))
    shifts = taps.reshape(1, 1, window.taps, *[1] * len(window.size), len(window.size)) * window.dilation
    return shifts + (outputs * window.stride - window.padding)


def checked_window(
    input_size: PerAxis, kernel_size: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis
) -> Window:
    if len(size := checked_shape("input_size", input_size)) > 3:
        raise ValueError(f"input_size is {size}; expected 1, 2 or 3 sides, without the batch and the channels")
    return make_window(size, kernel_size, stride, padding, dilation)
