"""Deformable convolution whose offsets and mask are joined, as an offset convolution gives them.

`offset` has all the offsets' channels and then the mask's, before its sigmoid. Its gradient is written whole, so
that nothing is split, activated or concatenated in memory. Only the GPU and its emulator run this.
"""

import functools
from typing import Any

from numbadcn._arrays import Array
from numbadcn._problem import Forward
from numbadcn.ops.deform import check_convolution, convolution_options
from numbadcn.ops.dispatch import dispatch
from numbadcn.ops.gradients import Gradients, Only, Pass, gradients


@functools.lru_cache(maxsize=1024)
def check_joined(specs: tuple[Any, ...], *options: Any) -> Forward:
    """It takes all of `check_convolution`'s options, and specs with no mask."""
    image, both, _, weight, bias = specs
    (items, channels, *size), axes = both.shape, len(options[-2])
    samples = channels // (axes + 1)
    offset, mask = (both._replace(shape=(items, count, *size)) for count in (channels - samples, samples))
    operation, output = check_convolution.__wrapped__((image, offset, mask, weight, bias), *options)
    return Forward(operation._replace(taps=operation.taps._replace(joined=True, mask_activation="sigmoid")), output)


def keyword_options(
    stride: tuple[int, ...],
    padding: Any,
    dilation: Any,
    axes: str = "yx",
    interpolation: Any = "linear",
    border: Any = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    **_: Any,
) -> tuple[Any, ...]:
    """Those of `check_convolution`, from a call's keywords. There is a stride for each axis."""
    steps = stride, padding, dilation
    return convolution_options(steps, activation, precision, interpolation, border, len(stride), axes)


def joined_conv(input: Array, offset: Array, weight: Array, bias: Array | None, **rest: Any) -> Array:
    """The `rest` are `deform_conv3d`'s keywords."""
    operands = {"input": input, "offset": offset, "mask": None, "weight": weight, "bias": bias}
    return dispatch("deform", check_joined, operands, keyword_options(**rest), rest.get("backend"), rest.get("path"))


def joined_conv_backward(
    grad_output: Array,
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None,
    only: Only = None,
    deterministic: bool = False,
    **rest: Any,
) -> Gradients:
    """With no activation."""
    operands = {"input": input, "offset": offset, "mask": None, "weight": weight, "bias": bias}
    call = Pass(lambda specs: check_joined(specs, *keyword_options(**rest)), operands, grad_output, None, only)
    return gradients(call.differentiate("backward", deterministic, rest.get("backend"), rest.get("path")))
