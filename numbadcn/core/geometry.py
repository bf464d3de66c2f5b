"""Works out where a convolution's window sits: kernel, stride, padding and dilation, over any number of axes."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, SupportsIndex, TypeVar, cast

import numpy as np

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | str | Sequence[int]]
Argument = TypeVar("Argument")

# Kernels add an offset, clamped to this, to a coordinate in 32-bit integers.
SIDE_LIMIT = 2**30


class Window(NamedTuple):
    """A window is a kernel's checked geometry over an image of `size`. `padding` is the part before each axis."""

    size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    out_size: tuple[int, ...]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def in_3d(self) -> "Window":
        """Return the same window on three axes, so that an image is a volume of one slice."""
        size, kernel, stride, padding, dilation, out_size = self
        ones, zeros = (1,) * (3 - len(kernel)), (0,) * (3 - len(kernel))
        return Window(ones + size, ones + kernel, ones + stride, zeros + padding, ones + dilation, ones + out_size)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def frozen(name: str, value: Argument) -> Argument:
    """Return an argument as plain ints, strings and tuples, so that it can key a cache."""
    if type(value) is int or type(value) is str:
        return value
    if isinstance(value, (tuple, list)):
        return cast(Argument, tuple([frozen(name, item) for item in value]))
    if isinstance(value, np.ndarray):
        return frozen(name, value.tolist())
    try:
        return cast(Argument, operator.index(cast(SupportsIndex, value)))
    except TypeError:
        raise TypeError(f"{name} has {value!r}; expected whole numbers") from None


def whole_number(name: str, value: object, least: int) -> int:
    number = frozen(name, value)
    if not isinstance(number, int):
        raise TypeError(f"{name} has {value!r}; expected a whole number")
    if not least <= number < SIDE_LIMIT:
        raise ValueError(f"{name} has {number}; expected at least {least} and less than 2**30")
    return number


def checked_shape(name: str, value: object) -> tuple[int, ...]:
    sides = frozen(name, value)
    sides = sides if isinstance(sides, tuple) else (sides,)
    if not sides or not all(isinstance(side, int) and side >= 0 for side in sides):
        raise ValueError(f"{name} is {value!r}; expected one or more whole numbers, none negative")
    return sides


def _broadcast(name: str, value: object, axes: int) -> tuple[object, ...]:
    values = value if isinstance(value := frozen(name, value), tuple) else (value,)
    if len(values) not in (1, axes):
        raise ValueError(f"{name} is {value}; expected one value, or one for each of {axes} axes")
    return values * (axes // len(values))


def per_axis(name: str, value: object, axes: int, least: int = 1) -> tuple[int, ...]:
    """Return an argument as one checked whole number for each axis."""
    return tuple(whole_number(name, item, least) for item in _broadcast(name, value, axes))


def axis_padding(padding: object, size: int, extent: int, stride: int) -> tuple[int, int]:
    """Return the padding before and after one axis."""
    if padding == "same":
        total = max((ceil_div(size, stride) - 1) * stride + extent - size, 0)
        return total // 2, total - total // 2
    if padding == "valid":
        return 0, 0
    pair = padding if isinstance(padding, tuple) else (padding, padding)
    if isinstance(padding, str) or len(pair) != 2:
        raise ValueError(f"padding has {padding!r}; expected an int, a (before, after) pair, 'same' or 'valid'")
    return whole_number("padding", pair[0], least=0), whole_number("padding", pair[1], least=0)


def make_window(
    size: tuple[int, ...], kernel: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis, *, name: str = "input"
) -> Window:
    """Check a window's arguments against an image of `size`, and work out the output's size."""
    axes = len(size)
    kernel = per_axis("kernel_size", kernel, axes)
    stride = per_axis("stride", stride, axes)
    dilation = per_axis("dilation", dilation, axes)
    before, out_size = [], []
    for axis, pad in enumerate(_broadcast("padding", padding, axes)):
        extent = dilation[axis] * (kernel[axis] - 1) + 1
        pads = axis_padding(pad, size[axis], extent, stride[axis])
        padded = size[axis] + sum(pads)
        if padded >= SIDE_LIMIT:
            raise ValueError(f"{name} has a side of {padded} with its padding; expected less than 2**30")
        if padded < extent and size[axis]:
            raise ValueError(
                f"{name} of size {size} has a side of {padded} with its padding; "
                f"expected at least {extent}, the reach of kernel {kernel} at dilation {dilation}"
            )
        before.append(pads[0])
        count = ceil_div(size[axis], stride[axis]) if pad == "same" else (padded - extent) // stride[axis] + 1
        out_size.append(max(count, 0))
    return Window(size, kernel, stride, tuple(before), dilation, tuple(out_size))


def padding_pairs(padding: Padding, axes: int) -> tuple[str | tuple[int, int], ...]:
    """Return the padding as a (before, after) pair for each axis, or "same" where that depends on the input."""
    return tuple(pad if pad == "same" else axis_padding(pad, 0, 1, 1) for pad in _broadcast("padding", padding, axes))


def checked_geometry(
    axes: int, stride: PerAxis, padding: Padding, dilation: PerAxis
) -> tuple[PerAxis, Padding, PerAxis]:
    """Return a layer's stride, padding and dilation, `frozen` and checked before there is an input."""
    make_window((0,) * axes, 1, stride, padding, dilation)
    return frozen("stride", stride), frozen("padding", padding), frozen("dilation", dilation)


def pooling_window(
    size: tuple[int, ...], kernel: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis, *, ceil_mode: bool
) -> tuple[Window, tuple[range, ...]]:
    """Return a pool's window and each axis's padded range. In `ceil_mode` a window that starts inside may overhang."""
    axes, stretched, padded = len(size), [], []
    names = "kernel_size", "stride", "dilation"
    kernel, stride, dilation = (per_axis(*each, axes) for each in zip(names, (kernel, stride, dilation), strict=True))
    for axis, pad in enumerate(_broadcast("padding", padding, axes)):
        side, step, extent = size[axis], stride[axis], dilation[axis] * (kernel[axis] - 1) + 1
        before, after = axis_padding(pad, side, extent, step)
        if 2 * max(before, after) > extent:
            raise ValueError(f"padding has {max(before, after)}; expected at most half of the window's {extent}")
        overhang = -(before + side + after - extent) % step if ceil_mode else 0
        stretched.append((before, after + overhang * (after + overhang < extent)) if side else (0, 0))
        padded.append(range(-before, side + after))
    return make_window(size, kernel, stride, tuple(stretched), dilation), tuple(padded)


def transposed_window(
    in_size: tuple[int, ...],
    kernel: tuple[int, ...],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    output_padding: PerAxis,
) -> Window:
    """Return the window, over a transposed convolution's output, of the plain convolution that is its adjoint."""
    axes = len(in_size)
    stride, dilation = per_axis("stride", stride, axes), per_axis("dilation", dilation, axes)
    added, before, size = per_axis("output_padding", output_padding, axes, least=0), [], []
    for axis, pad in enumerate(_broadcast("padding", padding, axes)):
        extent = dilation[axis] * (kernel[axis] - 1) + 1
        if added[axis] >= (1 if pad == "same" else max(stride[axis], dilation[axis])):
            raise ValueError(
                f"output_padding is {added}; expected less than stride {stride} or dilation {dilation} "
                "on each axis, and 0 with padding 'same'"
            )
        uncropped, same = (in_size[axis] - 1) * stride[axis] + extent + added[axis], in_size[axis] * stride[axis]
        pads = axis_padding(pad, same, extent, stride[axis])
        side = same if pad == "same" or not same else uncropped - sum(pads)
        if max(uncropped, side) >= SIDE_LIMIT:
            raise ValueError(
                f"input of size {in_size} gives a side of {max(uncropped, side)}; expected less than 2**30"
            )
        if side < 1 and same:
            raise ValueError(f"padding has {pads}, which crops all of a side of {uncropped}; expected less")
        before.append(pads[0])
        size.append(side)
    return Window(tuple(size), kernel, stride, tuple(before), dilation, in_size)


def centred_window(kernel: PerAxis, stride: PerAxis, dilation: PerAxis) -> Window:
    """Return the window over every item of a ragged batch: tap `kernel // 2` sits on `output * stride`."""
    kernel, stride = per_axis("kernel_size", kernel, 2), per_axis("stride", stride, 2)
    dilation = per_axis("dilation", dilation, 2)
    if (kernel[0] - 1) * dilation[0] >= SIDE_LIMIT or (kernel[1] - 1) * dilation[1] >= SIDE_LIMIT:
        raise ValueError(f"dilation is {dilation}; expected kernel {kernel} to reach less than 2**30")
    return Window((), kernel, stride, (kernel[0] // 2 * dilation[0], kernel[1] // 2 * dilation[1]), dilation, ())


def centred_padding(window: Window) -> tuple[tuple[int, int], ...]:
    """Return each axis's (before, after) padding with which a dense call reads as a `centred_window` does."""
    ends = zip(window.kernel, window.padding, window.dilation, strict=True)
    return tuple((before, gap * (side - 1) - before) for side, before, gap in ends)


def tap_spans(window: Window) -> list[list[tuple[range, range]]]:
    """Return, for each axis and tap, the outputs at which the tap is inside the image, and the inputs it reads."""
    axes: list[list[tuple[range, range]]] = []
    for size, kernel, stride, padding, dilation, out_size in zip(*window, strict=True):
        axes.append([])
        for shift in range(-padding, kernel * dilation - padding, dilation):
            outputs = range(max(ceil_div(-shift, stride), 0), min(ceil_div(size - shift, stride), out_size))
            axes[-1].append((outputs, range(outputs.start * stride + shift, outputs.stop * stride + shift, stride)))
    return axes


def size_behind(
    out_size: tuple[int, ...], kernel: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis
) -> tuple[int, ...]:
    """Return an input size that gives `out_size`. Of several, it is the nearest to `out_size * stride`."""
    axes, size = len(out_size), []
    names = "kernel_size", "stride", "dilation"
    kernel, stride, dilation = (per_axis(*each, axes) for each in zip(names, (kernel, stride, dilation), strict=True))
    for axis, pad in enumerate(_broadcast("padding", padding, axes)):
        extent, usual = dilation[axis] * (kernel[axis] - 1) + 1, out_size[axis] * stride[axis]
        if pad == "same" and stride[axis] > 1:
            raise ValueError(
                f"padding is 'same' at stride {stride}, which depends on the input; expected input_size too"
            )
        least = usual - stride[axis] + extent - sum(axis_padding(pad, usual, extent, stride[axis]))
        size.append(max(min(max(usual, least), least + stride[axis] - 1), 1))
    return tuple(size)
