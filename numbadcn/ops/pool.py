"""Max and average pooling."""

import functools
from typing import Any

from numbadcn._arrays import Array
from numbadcn._geometry import Padding, PerAxis, frozen, pooling_window, whole_number
from numbadcn._problem import Pooling, Spec
from numbadcn.ops.checks import check_input
from numbadcn.ops.dispatch import dispatch


def max_pool2d(
    input: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    *,
    backend: str | None = None,
) -> Array:
    """The largest value in each window of (N, C, H, W), as in `torch.nn.functional`. Padding never wins; NaN does."""
    options = pool_geometry(kernel_size, stride, padding, dilation), bool(ceil_mode), True, False, 0
    return dispatch("pool", check_pooling, {"input": input}, options, backend)


def avg_pool2d(
    input: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    backend: str | None = None,
) -> Array:
    """The mean of each window of (N, C, H, W), as in `torch.nn.functional`. Padding counts as zeros, or not at all."""
    divisor = 0 if divisor_override is None else whole_number("divisor_override", divisor_override, least=1)
    options = pool_geometry(kernel_size, stride, padding, 1), bool(ceil_mode), False, bool(count_include_pad), divisor
    return dispatch("pool", check_pooling, {"input": input}, options, backend)


def pool_geometry(kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> tuple[Any, ...]:
    kernel = frozen("kernel_size", kernel_size)
    stride = kernel if stride is None else frozen("stride", stride)
    return kernel, stride, frozen("padding", padding), frozen("dilation", dilation)


@functools.lru_cache(maxsize=1024)
def check_pooling(
    specs: tuple[Spec], geometry: Any, ceil_mode: bool, largest: bool, counts_padding: bool, divisor: int
) -> Pooling:
    (image,) = specs
    check_input(image.shape, 2)
    window, padded = pooling_window(image.shape[2:], *geometry, ceil_mode=ceil_mode)
    output = Spec.dense((*image.shape[:2], *window.out_size), image.dtype, image.channels_last)
    return Pooling(window, largest, padded if counts_padding else tuple(map(range, window.size)), divisor, output)
