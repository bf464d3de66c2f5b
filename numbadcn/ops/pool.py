"""Declares max and average pooling."""

from numbadcn.core.arrays import ArrayT
from numbadcn.core.geometry import Padding, PerAxis, frozen, pooling_window, whole_number
from numbadcn.core.specs import Spec
from numbadcn.ops.checks import check_input
from numbadcn.ops.declaration import Option, declared, run
from numbadcn.problems import Operands, Pooling

Geometry = tuple[PerAxis, PerAxis, Padding, PerAxis]  # the kernel, the stride, the padding and the dilation


def pool_geometry(kernel_size: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis) -> Geometry:
    kernel = frozen("kernel_size", kernel_size)
    stride = kernel if stride is None else frozen("stride", stride)
    return kernel, stride, frozen("padding", padding), frozen("dilation", dilation)


def check_pooling(
    image: Spec, geometry: Geometry, ceil_mode: bool, largest: bool, counts_padding: bool, divisor: int
) -> Pooling:
    check_input(image.shape, 2)
    window, padded = pooling_window(image.shape[2:], *geometry, ceil_mode=ceil_mode)
    output = Spec.dense((*image.shape[:2], *window.out_size), image.dtype, image.channels_last)
    return Pooling(window, largest, padded if counts_padding else tuple(map(range, window.size)), divisor, output)


def _check_max(given: Operands[Spec], ceil_mode: bool, **geometry: Option) -> Pooling:
    return check_pooling(given.input, pool_geometry(**geometry), bool(ceil_mode), True, False, 0)


def _check_mean(
    given: Operands[Spec], ceil_mode: bool, count_include_pad: bool, divisor_override: int | None, **geometry: Option
) -> Pooling:
    divisor = 0 if divisor_override is None else whole_number("divisor_override", divisor_override, least=1)
    counting = bool(count_include_pad), divisor
    return check_pooling(given.input, pool_geometry(**geometry, dilation=1), bool(ceil_mode), False, *counting)


@declared(_check_max)
def max_pool2d(
    input: ArrayT,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    *,
    backend: str | None = None,
) -> ArrayT:
    """Return the largest value in each window of (N, C, H, W), as `torch.nn.functional.max_pool2d` does.

    `padding` takes every form that `deform_conv2d`'s does, up to half of the window. Padding never wins, but NaN does.

    `backend` is as in `deform_conv2d`.

    Examples:
        >>> nd.max_pool2d(np.arange(8.0).reshape(1, 1, 2, 4), 2)
        array([[[[5., 7.]]]])
    """
    return run(max_pool2d, locals())


@declared(_check_mean)
def avg_pool2d(
    input: ArrayT,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    backend: str | None = None,
) -> ArrayT:
    """Return the mean of each window of (N, C, H, W), as `torch.nn.functional.avg_pool2d` does.

    `padding` takes every form that `deform_conv2d`'s does, up to half of the window. It counts as zeros, or not at all.

    `backend` is as in `deform_conv2d`.

    Examples:
        >>> nd.avg_pool2d(np.arange(8.0).reshape(1, 1, 2, 4), 2)
        array([[[[2.5, 4.5]]]])
    """
    return run(avg_pool2d, locals())
