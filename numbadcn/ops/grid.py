"""Declares plain convolution in two and three axes, its transpose, and their columns."""

import functools
import math

from numbadcn.core.arrays import Array, ArrayT
from numbadcn.core.geometry import (
    Padding,
    PerAxis,
    make_window,
    per_axis,
    transposed_window,
    whole_number,
)
from numbadcn.core.specs import Spec
from numbadcn.ops.checks import (
    check_bias,
    check_input,
    check_weight,
    checked_product,
    finish_options,
)
from numbadcn.ops.declaration import Option, declared, run
from numbadcn.ops.gradients import backward_of
from numbadcn.problems import Grid, Operands, Product


def check_plain(
    given: Operands[Spec],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int = 1,
    activation: str | None = None,
    precision: str | None = None,
    sides: int = 2,
) -> Grid:
    """Check a plain convolution of an input that has so many `sides`."""
    image = given.input
    check_input(image.shape, sides)
    check_weight(given.weight.shape, sides)
    window = make_window(image.shape[2:], given.weight.shape[2:], stride, padding, dilation)
    product = checked_product(given, image.shape[1], activation, precision, whole_number("groups", groups, least=1))
    output = Spec.dense((image.shape[0], product.filters, *window.out_size), image.dtype, image.channels_last)
    return Grid(window, False, product, output)


def check_transposed(
    given: Operands[Spec],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    output_padding: PerAxis,
    groups: int,
    activation: str | None = None,
    precision: str | None = None,
) -> Grid:
    image, weight = given.input, given.weight
    check_input(image.shape, 3)
    (batch, channels), groups = image.shape[:2], whole_number("groups", groups, least=1)
    if len(weight.shape) != 5 or weight.shape[0] != channels or 0 in weight.shape[2:]:
        raise ValueError(
            f"weight has shape {weight.shape}; expected ({channels}, O / groups, kd, kh, kw), with the channels first"
        )
    if channels % groups:
        raise ValueError(f"groups is {groups}; expected it to divide the input's {channels} channels")
    window = transposed_window(image.shape[2:], weight.shape[2:], stride, padding, dilation, output_padding)
    check_bias(given.bias, filters := groups * weight.shape[1])
    output = Spec.dense((batch, filters, *window.size), image.dtype, image.channels_last)
    return Grid(window, True, Product(filters, groups, *finish_options(activation, precision)), output)


def _check_columns(given: Operands[Spec], kernel_size: PerAxis, **steps: Option) -> Grid:
    check_input((image := given.input).shape, 3)
    window = make_window(image.shape[2:], kernel_size, **steps)
    shape = image.shape[0], image.shape[1] * window.taps, math.prod(window.out_size)
    return Grid(window, False, None, Spec.dense(shape, image.dtype))


def _check_fold(given: Operands[Spec], output_size: PerAxis, kernel_size: PerAxis, **steps: Option) -> Grid:
    window = make_window(per_axis("output_size", output_size, 3, least=0), kernel_size, **steps, name="output_size")
    shape, voxels = given.input.shape, math.prod(window.out_size)
    if len(shape) != 3 or not shape[1] or shape[1] % window.taps or shape[2] != voxels:
        raise ValueError(
            f"columns has shape {shape}; expected (N, C * {window.taps}, {voxels}): "
            f"a row for each channel and tap, and a column for each of the kernel's {window.out_size} places"
        )
    return Grid(window, True, None, Spec.dense((shape[0], shape[1] // window.taps, *window.size), given.input.dtype))


@declared(check_plain, rank=4)
def conv2d(
    input: ArrayT,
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
) -> ArrayT:
    """Do what `conv3d` does, for images (N, C, H, W) and a weight (O, C / groups, kh, kw).

    The arguments are otherwise those of `conv3d`.

    Examples:
        >>> nd.conv2d(np.ones((1, 3, 9, 9)), np.ones((8, 3, 3, 3)), stride=2, padding="same").shape
        (1, 8, 5, 5)
    """
    return run(conv2d, locals())


conv2d_backward = backward_of(conv2d)


@declared(functools.partial(check_plain, sides=3), rank=5)
def conv3d(
    input: ArrayT,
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
) -> ArrayT:
    """Convolve volumes, as `torch.nn.functional.conv3d` and MNN's Convolution3D do.

    The arguments that are not listed here are those of `deform_conv2d`. MNN's `pads` are `padding`, and six of them
    are `zip(pads[:3], pads[3:])`.

    Args:
        input: The volumes, (N, C, D, H, W). The result has their kind, float type, place and memory layout.
        weight: The O filters, (O, C / groups, kd, kh, kw).
        bias: One value for each filter, (O,).
        groups: The number of groups, which must divide C and O. With C groups the convolution is depthwise.

    Returns:
        The result, (N, O, Do, Ho, Wo).

    Examples:
        >>> nd.conv3d(np.ones((1, 1, 8, 8, 8)), np.ones((4, 1, 3, 3, 3)), padding="same", activation="relu").shape
        (1, 4, 8, 8, 8)
    """
    return run(conv3d, locals())


conv3d_backward = backward_of(conv3d)


@declared(check_transposed, rank=5)
def conv_transpose3d(
    input: ArrayT,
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
) -> ArrayT:
    """Apply the adjoint of `conv3d`, in which input i adds to output `i * stride - padding + tap * dilation`.

    It runs as one plain convolution for each phase of the stride. So it multiplies no inserted zeros, and has the same
    bits on every run. The arguments that are not listed here are those of `conv3d`.

    Args:
        weight: The filters, (C, O / groups, kd, kh, kw).
        padding: What is cropped from the output. "same" makes the output `stride` times the input.
        output_padding: What is added to the end of each axis, which MNN calls `outPads`. It must be less than the
            stride or the dilation, and 0 with "same".

    Examples:
        >>> nd.conv_transpose3d(np.ones((1, 4, 3, 3, 3)), np.ones((4, 2, 3, 3, 3)), stride=2, padding="same").shape
        (1, 2, 6, 6, 6)
    """
    return run(conv_transpose3d, locals())


conv_transpose3d_backward = backward_of(conv_transpose3d)


@declared(_check_columns)
def im2col3d(
    input: ArrayT,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    backend: str | None = None,
) -> ArrayT:
    """Return the voxels that `conv3d` multiplies by its weights: (N, C * kd * kh * kw, Do * Ho * Wo), contiguous.

    The `kernel_size` is an int, or one for each axis. The other arguments are those of `conv3d`.

    Examples:
        >>> nd.im2col3d(np.ones((1, 2, 4, 4, 4)), kernel_size=3).shape
        (1, 54, 8)
    """
    return run(im2col3d, locals())


@declared(_check_fold, {"columns": "input"})
def col2im3d(
    columns: ArrayT,
    output_size: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    backend: str | None = None,
) -> ArrayT:
    """Add each entry of `columns` to its voxel of (N, C, *output_size). This is the adjoint of `im2col3d`.

    The `output_size` is (D, H, W). The other arguments are those of `im2col3d`.

    Examples:
        >>> nd.col2im3d(np.ones((1, 54, 8)), output_size=(4, 4, 4), kernel_size=3).shape
        (1, 2, 4, 4, 4)
    """
    return run(col2im3d, locals())
