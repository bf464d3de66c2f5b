"""Where a convolution's window sits: kernel, stride, padding and dilation, over any number of axes."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

# Kernels add an offset, clamped to this, to a coordinate in 32-bit integers.
SIDE_LIMIT = 2**30


class Window(NamedTuple):
    """A checked window over an image of `size`. `padding` is the part before each axis."""

    size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    out_size: tuple[int, ...]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def frozen(name: str, value: Any) -> Any:
    """An argument as plain ints, strings and tuples, so that it can key a cache."""
    if type(value) is int or type(value) is str:
        return value
    if type(value) is tuple and len(value) == 2 and type(value[0]) is type(value[1]) is int:
        return value  # the usual case, and every call pays for this function
    if isinstance(value, (tuple, list)):
        return tuple([frozen(name, item) for item in value])
    if isinstance(value, np.ndarray):
        return frozen(name, value.tolist())
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} has {value!r}; expected whole numbers") from None


def whole_number(name: str, value: Any, least: int) -> int:
    number = frozen(name, value)
    if not isinstance(number, int):
        raise TypeError(f"{name} has {value!r}; expected a whole number")
    if not least <= number < SIDE_LIMIT:
        raise ValueError(f"{name} has {number}; expected at least {least} and less than 2**30")
    return number


def _spread(name: str, value: Any, axes: int) -> tuple[Any, ...]:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, axes):
        raise ValueError(f"{name} is {value}; expected one value, or one for each of {axes} axes")
    return values * (axes // len(values))


def per_axis(name: str, value: Any, axes: int) -> tuple[int, ...]:
    """A positive number for each axis."""
    return tuple(whole_number(name, item, least=1) for item in _spread(name, frozen(name, value), axes))


def _pads(padding: Any, size: int, extent: int, stride: int) -> tuple[int, int]:
    """One axis's padding, before and after."""
    if padding == "same":
        total = max((ceil_div(size, stride) - 1) * stride + extent - size, 0)
        return total // 2, total - total // 2
    if padding == "valid":
        return 0, 0
    pair = padding if isinstance(padding, tuple) else (padding, padding)
    if isinstance(padding, str) or len(pair) != 2:
        raise ValueError(f"padding has {padding!r}; expected an int, a (before, after) pair, 'same' or 'valid'")
    return whole_number("padding", pair[0], least=0), whole_number("padding", pair[1], least=0)


def make_window(size: tuple[int, ...], kernel: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    """Check `frozen` arguments against an image of `size`, and work out the output's size."""
    axes = len(size)
    kernel = per_axis("kernel_size", kernel, axes)
    stride = per_axis("stride", stride, axes)
    dilation = per_axis("dilation", dilation, axes)
    before, out_size = [], []
    for axis, pad in enumerate(_spread("padding", padding, axes)):
        extent = dilation[axis] * (kernel[axis] - 1) + 1
        pads = _pads(pad, size[axis], extent, stride[axis])
        padded = size[axis] + sum(pads)
        if padded >= SIDE_LIMIT:
            raise ValueError(f"input has a side of {padded} with its padding; expected less than 2**30")
        if padded < extent and size[axis]:
            raise ValueError(
                f"input of size {size} has a side of {padded} with its padding; "
                f"expected at least {extent}, the reach of kernel {kernel} at dilation {dilation}"
            )
        before.append(pads[0])
        out_size.append(max((padded - extent) // stride[axis] + 1, 0))
    return Window(size, kernel, stride, tuple(before), dilation, tuple(out_size))


def size_behind(out_size: tuple[int, ...], kernel: Any, stride: Any, padding: Any, dilation: Any) -> tuple[int, ...]:
    """An input size that gives `out_size`. A stride allows several: this is the nearest to `out_size * stride`."""
    axes, size = len(out_size), []
    names = "kernel_size", "stride", "dilation"
    kernel, stride, dilation = (per_axis(*each, axes) for each in zip(names, (kernel, stride, dilation), strict=True))
    for axis, pad in enumerate(_spread("padding", padding, axes)):
        extent, usual = dilation[axis] * (kernel[axis] - 1) + 1, out_size[axis] * stride[axis]
        if pad == "same" and stride[axis] > 1:
            raise ValueError(
                f"padding is 'same' at stride {stride}, which depends on the input; expected input_size too"
            )
        least = usual - stride[axis] + extent - sum(_pads(pad, usual, extent, stride[axis]))
        size.append(max(min(max(usual, least), least + stride[axis] - 1), 1))
    return tuple(size)
