"""Declares deformable convolution of signals, images (DCNv1 and DCNv2) and volumes, and its columns."""

import functools
import math

from numbadcn.core.arrays import Array, ArrayT
from numbadcn.core.geometry import (
    Padding,
    PerAxis,
    Window,
    make_window,
    per_axis,
)
from numbadcn.core.settings import one_of
from numbadcn.core.specs import Shape, Spec
from numbadcn.ops.checks import (
    check_input,
    check_pixels,
    check_weight,
    checked_product,
    flag,
)
from numbadcn.ops.declaration import Option, declared, run
from numbadcn.ops.gradients import backward_of
from numbadcn.ops.views import Viewed, viewed
from numbadcn.problems import Forward, Operands, Operation, Transposed
from numbadcn.sampling.rules import Borders, Interpolations, Rule, checked_rule
from numbadcn.sampling.taps import Taps

_MOVED = {"zyx": (0, 1, 2), "yx": (1, 2), "zy": (0, 1), "zx": (0, 2), "z": (0,), "y": (1,), "x": (2,)}


def moved_axes(axes: str) -> tuple[int, ...]:
    """Return the numbers, from 0 for z to 2 for x, of the axes that the argument `axes` names."""
    return _MOVED[str(one_of("axes", axes, tuple(_MOVED)))]


def check_offset_groups(offset_channels: int, groups: int, channels: int) -> None:
    if channels % groups:
        raise ValueError(
            f"offset has {offset_channels} channels, which make {groups} offset groups; "
            f"expected a number of groups that divides the input's {channels} channels"
        )


def check_offset(
    shape: tuple[int, ...], batch: int, window: Window, moved: tuple[int, ...] = (1, 2), at: str = "output"
) -> int:
    """Check an offset's shape, and return its number of offset groups."""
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


def checked_taps(given: Operands[Spec], window: Window, rule: Rule, moved: tuple[int, ...] = (1, 2)) -> Taps:
    """Check the offset and any mask against a window, and return the taps that they move along the `moved` axes."""
    items, channels = given.input.shape[:2]
    groups = check_offset(given.offset.shape, items, window, moved)
    check_offset_groups(given.offset.shape[1], groups, channels)
    if given.mask:
        check_mask(given.mask.shape, given.offset.shape, len(moved))
    return Taps(rule, items, window, moved, groups)


def check_convolution(
    given: Operands[Spec],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    axes: str = "yx",
    sides: int = 2,
) -> Forward:
    """Check a deformable convolution of an input that has so many `sides`."""
    image, rule, moved = given.input, checked_rule(interpolation, border, sides), moved_axes(axes)
    check_weight(given.weight.shape, sides)
    check_input(image.shape, sides)
    taps = checked_taps(
        given, make_window(image.shape[2:], given.weight.shape[2:], stride, padding, dilation), rule, moved
    )
    if sides != 2:
        check_pixels(taps)
    product = checked_product(given, image.shape[1], activation, precision)
    output = Spec.dense((taps.items, product.filters, *taps.window.out_size), image.dtype, image.channels_last)
    return Forward(Operation(taps, image.shape[1], product), output)


def as_row(shape: Shape) -> Shape:
    """Return a signal's shape as that of a volume with one row."""
    return *shape[:2], 1, 1, *shape[2:]


def as_volumes(problem: Forward | Transposed, given: Operands[Spec]) -> Viewed:
    """Return a problem on signals as one on volumes with one row, which is what the kernels take."""
    shapes = {
        name: as_row(spec.shape) for name in ("input", "offset", "mask", "weight") if (spec := getattr(given, name))
    }
    operation, output = problem.operation, problem.output
    operation = operation._replace(taps=operation.taps._replace(window=operation.taps.window.in_3d()))
    rows = Spec.dense(as_row(output.shape), output.dtype, given.input.channels_last)
    return Viewed(problem._replace(operation=operation, output=rows), viewed(given, **shapes), output.shape)


def _check_signals(given: Operands[Spec], **options: Option) -> Viewed:
    return as_volumes(check_convolution(given, **options, axes="x", sides=1), given)


def _check_columns(
    given: Operands[Spec],
    kernel_size: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    interpolation: Interpolations,
    border: Borders,
) -> Forward:
    image, rule = given.input, checked_rule(interpolation, border, 2)
    check_input(image.shape, 2)
    window = make_window(image.shape[2:], kernel_size, stride, padding, dilation)
    operation = Operation(checked_taps(given, window, rule), image.shape[1])
    return Forward(operation, Spec.dense((image.shape[0], operation.filters, math.prod(window.out_size)), image.dtype))


def _check_fold(
    given: Operands[Spec], output_size: PerAxis, kernel_size: PerAxis, deterministic: bool, **options: Option
) -> Transposed:
    columns, taps = given.input, math.prod(per_axis("kernel_size", kernel_size, 2))
    if len(columns.shape) != 3 or not columns.shape[1] or columns.shape[1] % taps:
        raise ValueError(f"columns has shape {columns.shape}; expected (N, C * {taps}, Ho * Wo)")
    size = per_axis("output_size", output_size, 2, least=0)
    image = Spec.dense((columns.shape[0], columns.shape[1] // taps, *size), columns.dtype)
    operation, unfolded = _check_columns(given._replace(input=image), kernel_size, **options)
    if columns.shape != unfolded.shape:
        raise ValueError(f"columns has shape {columns.shape}; expected {unfolded.shape}, a column for each offset")
    check_pixels(operation.taps)
    return Transposed(operation, image, flag("deterministic", deterministic))


@declared(check_convolution, rank=4)
def deform_conv2d(
    input: ArrayT,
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
    parameter: Array | float | None = None,
) -> ArrayT:
    """Convolve images with taps that are moved by `offset`. This is DCNv1, or DCNv2 if there is a `mask`.

    The arguments up to `mask` are torchvision's. Tap (i, j) of output (y, x) samples the image at row
    `y * stride - padding + i * dilation + dy`, and likewise in x. By default a sample is bilinear and pixels outside
    the image are zero, so a sample fades out between -1 and 0, and between H - 1 and H.

    The numbers of weight groups and of offset groups, G, follow from the shapes. Neither has to divide the other.

    Args:
        input: The images, (N, C, H, W). The result has their kind, float type, place and memory layout.
        offset: (N, 2 * G * kh * kw, Ho, Wo). For each group and each tap, in row order, it has dy and dx in pixels.
        weight: The O filters, (O, C / groups, kh, kw).
        bias: One value for each filter, (O,).
        stride: An int, or one for each axis.
        padding: An int, one for each axis, a (before, after) pair for each axis, "valid" or "same". With "same" an
            axis has ceil(size / stride) outputs, and an odd pixel of padding goes after.
        dilation: An int, or one for each axis.
        mask: A factor for each sample, (N, G * kh * kw, Ho, Wo). No sigmoid is applied.
        interpolation: "nearest", "linear", "cubic", "gaussian" or one from `nd.interpolation`; or one for each axis.
        border: What lies outside the image, padding included: "zeros", "replicate", "reflect", "symmetric",
            "circular" or one from `nd.border`; or one for each axis.
        parameter: The second argument of an interpolation that has one, such as the sigma of "gaussian". It is a
            number, or an array that broadcasts to (N, G, kh * kw, Ho, Wo, 2), whose last axis is (y, x).
        activation: None, "relu" or "relu6". It is applied after the bias.
        precision: "tf32" lets a GPU trade float32's accuracy down to 1e-3 for speed. Other types and CPUs ignore it.
        backend: "cpu", "cuda", "reference" or "emulator". By default, work runs where the arrays are.
        path: Forces a GPU path: "explicit", "direct", "staged", "fused", or the fused one on "mma" or "wgmma".

    Returns:
        The result, (N, O, Ho, Wo).

    Examples:
        >>> image, weight = np.arange(4.0).reshape(1, 1, 1, 4), np.ones((1, 1, 1, 1))
        >>> offset = np.zeros((1, 2, 1, 4))
        >>> offset[:, 1] = 0.5  # half a pixel to the right
        >>> nd.deform_conv2d(image, offset, weight)
        array([[[[0.5, 1.5, 2.5, 1.5]]]])
    """
    return run(deform_conv2d, locals())


deform_conv2d_backward = backward_of(deform_conv2d)


@declared(_check_signals, rank=3)
def deform_conv1d(
    input: ArrayT,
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
    parameter: Array | float | None = None,
) -> ArrayT:
    """Convolve signals with taps that are moved by `offset`. The other arguments are those of `deform_conv2d`.

    Args:
        input: The signals, (N, C, W).
        offset: A move for each of G groups and k taps, (N, G * k, Wo).
        weight: The O filters, (O, C / groups, k).
        mask: A factor for each sample, (N, G * k, Wo).

    Returns:
        The result, (N, O, Wo).

    Examples:
        >>> nd.deform_conv1d(np.ones((2, 4, 50)), np.zeros((2, 3, 50)), np.ones((8, 4, 3)), padding=1).shape
        (2, 8, 50)
    """
    return run(deform_conv1d, locals())


deform_conv1d_backward = backward_of(deform_conv1d)


@declared(functools.partial(check_convolution, sides=3), rank=5)
def deform_conv3d(
    input: ArrayT,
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
    parameter: Array | float | None = None,
) -> ArrayT:
    """Convolve volumes with taps that are moved by `offset`. The other arguments are those of `deform_conv2d`.

    Args:
        input: The volumes, (N, C, D, H, W). By default, samples are trilinear.
        offset: (N, len(axes) * G * kd * kh * kw, Do, Ho, Wo). Each group's tap has a move along each of `axes`.
        weight: The O filters, (O, C / groups, kd, kh, kw).
        mask: A factor for each sample, (N, G * kd * kh * kw, Do, Ho, Wo).
        axes: Which of "zyx" deform, in that order. Video models take "yx". Only the `border` applies to the others.
        parameter: Broadcasts to (N, G, taps, Do, Ho, Wo, len(axes)).

    Returns:
        The result, (N, O, Do, Ho, Wo).

    Examples:
        >>> video, offset = np.ones((1, 4, 5, 8, 8)), np.zeros((1, 2 * 27, 5, 8, 8))
        >>> nd.deform_conv3d(video, offset, np.ones((6, 4, 3, 3, 3)), padding=1, axes="yx").shape
        (1, 6, 5, 8, 8)
    """
    return run(deform_conv3d, locals())


deform_conv3d_backward = backward_of(deform_conv3d)


@declared(_check_columns, rank=4)
def deform_im2col(
    input: ArrayT,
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
    parameter: Array | float | None = None,
) -> ArrayT:
    """Return the samples that `deform_conv2d` multiplies by its weights.

    The `kernel_size` is an int, or one for each axis. The other arguments are those of `deform_conv2d`.

    Returns:
        The columns, (N, C * kh * kw, Ho * Wo). They are contiguous, and in the order of `torch.nn.functional.unfold`.

    Examples:
        >>> nd.deform_im2col(np.ones((1, 4, 8, 8)), np.zeros((1, 18, 6, 6)), kernel_size=3).shape
        (1, 36, 36)
    """
    return run(deform_im2col, locals())


deform_im2col_backward = backward_of(deform_im2col)


@declared(_check_fold, {"columns": "input"})
def deform_col2im(
    columns: ArrayT,
    offset: Array,
    output_size: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    *,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
    deterministic: bool = False,
    parameter: Array | float | None = None,
) -> ArrayT:
    """Add each entry of `columns` to the pixels that its sample reads. This is the adjoint of `deform_im2col`.

    Args:
        columns: The values, (N, C * kh * kw, Ho * Wo).
        output_size: The result's (H, W). The other arguments are those of `deform_im2col`.
        deterministic: Whether a GPU gives the same bits on every run.

    Returns:
        The sums, (N, C, H, W).

    Examples:
        >>> nd.deform_col2im(np.ones((1, 2, 2)), np.zeros((1, 4, 1, 2)), output_size=(1, 3), kernel_size=(1, 2))
        array([[[[1., 2., 1.]]]])
    """
    return run(deform_col2im, locals())
