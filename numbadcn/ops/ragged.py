"""Declares variable-size convolution, which is Paddle-Lite's `var_conv_2d`."""

import math
from typing import NamedTuple

from numbadcn.core.arrays import Array, Native
from numbadcn.core.geometry import PerAxis, centred_window, per_axis
from numbadcn.core.lod import Sizes
from numbadcn.core.ragged import Ragged
from numbadcn.core.specs import Spec
from numbadcn.core.tables import Table
from numbadcn.ops.checks import check_pixels, check_weight, checked_product, shape_of
from numbadcn.ops.declaration import Arguments, Declaration, Option, declared, run
from numbadcn.ops.deform import check_offset_groups
from numbadcn.ops.gradients import backward_of
from numbadcn.ops.views import Viewed, viewed
from numbadcn.problems import Forward, Operands, Operation
from numbadcn.sampling.rules import DEFAULT, PLAIN, Borders, Interpolations, checked_rule
from numbadcn.sampling.taps import Taps


class Counts(NamedTuple):
    """These counts are all that a check needs to know of a ragged batch."""

    items: int
    channels: int
    pixels: int
    out_pixels: int


def check_ragged(name: str, value: object) -> None:
    if not isinstance(value, Ragged):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a Ragged, such as Ragged.from_list(images)")


def check_sizes(name: str, value: Ragged, sizes: Sizes, channels: int) -> None:
    check_ragged(name, value)
    if value.channels != channels or not sizes.equals(value._sizes):
        raise ValueError(f"{name} is {value}; expected {channels} channels, and items of the result's sizes")


def unfolded(shape: tuple[int, ...], kernel_size: PerAxis | None) -> tuple[int, ...]:
    """Return the shape of a weight with four axes, where Paddle's has two."""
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


class OnRagged(Declaration):
    """An operation on ragged batches gives its check their data, and their `Counts` as an option."""

    def unwrapped(self, arguments: Arguments) -> Arguments:
        """Replace each `Ragged` with its data, and add the batch's `sizes` and `channels` and the `offset_groups`."""
        check_ragged(first := self.names["input"], batch := arguments[first])
        more = {first: batch.data, "sizes": batch._sizes, "channels": batch.channels, "offset_groups": 0}
        offset, mask = arguments.get("offset"), arguments.get("mask")
        if offset is not None or mask is not None:
            check_ragged("offset", offset)
            taps = math.prod(unfolded(shape_of("weight", arguments["weight"]), arguments["kernel_size"])[2:])
            groups, sizes = max(arguments["offset"].channels // (2 * taps), 1), self._out_sizes(arguments | more)
            for name, each, channels in (("offset", offset, 2 * groups * taps), ("mask", mask, groups * taps)):
                if each is not None:
                    check_sizes(name, each, sizes, channels)
                    check_offset_groups(2 * groups * taps, groups, batch.channels)
                    more[name] = each.data
            more["offset_groups"] = groups
        return arguments | more

    def _out_sizes(self, arguments: Arguments) -> Sizes:
        return arguments["sizes"].after(per_axis("stride", arguments["stride"], 2))

    def _filters(self, arguments: Arguments) -> int:
        if "weight" in arguments:
            return unfolded(shape_of("weight", arguments["weight"]), arguments["kernel_size"])[0]
        return arguments["channels"] * math.prod(per_axis("kernel_size", arguments["kernel_size"], 2))

    def wrapped(self, result: Native, arguments: Arguments) -> Ragged:
        return Ragged(result, self._out_sizes(arguments), self._filters(arguments))

    def unwrapped_result(self, name: str, result: Ragged, arguments: Arguments) -> Native:
        check_sizes(name, result, self._out_sizes(arguments), self._filters(arguments))
        return result.data


def take_sizes(given: dict[str, Native], options: Arguments, backend: str | None) -> dict[str, Table]:
    """Add the batch's `counts` to the options, and return its tables."""
    out_sizes = (sizes := options["sizes"]).after(per_axis("stride", options["stride"], 2))
    options["counts"] = Counts(len(sizes.sides), options["channels"], sizes.pixels, out_sizes.pixels)
    return {"table": sizes.table, "output_table": out_sizes.table}


def check_columns(
    given: Operands[Spec], counts: Counts, kernel_size: PerAxis, stride: PerAxis, dilation: PerAxis, **_: Option
) -> Forward:
    if given.input.shape != (expected := (counts.channels * counts.pixels,)):
        raise ValueError(f"batch has data of shape {given.input.shape}; expected {expected}, as when it was made")
    taps = Taps(PLAIN, counts.items, centred_window(kernel_size, stride, dilation), ragged=counts[2:])
    operation = Operation(taps, counts.channels)
    return Forward(operation, Spec.dense((operation.filters * counts.out_pixels,), given.input.dtype))


def check_convolution(
    given: Operands[Spec],
    counts: Counts,
    kernel_size: PerAxis | None = None,
    groups: int | None = None,
    offset_groups: int = 0,
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    activation: str | None = None,
    precision: str | None = None,
    **steps: Option,
) -> Viewed:
    given = viewed(given, weight=unfolded(given.weight.shape, kernel_size))
    rule = checked_rule(interpolation, border, 2)
    taps = check_columns(given, counts, given.weight.shape[2:], **steps).operation.taps
    if given.offset:
        for name, spec, each in (("offset", given.offset, 2), ("mask", given.mask, 1)):
            if spec and spec.shape != (expected := (each * offset_groups * taps.total * counts.out_pixels,)):
                raise ValueError(f"{name} has data of shape {spec.shape}; expected {expected}, as when it was made")
        check_pixels(taps := taps._replace(rule=rule, moved=(1, 2), groups=offset_groups))
    elif rule != DEFAULT:
        raise ValueError("offset is None beside an interpolation or a border; expected offsets, which may all be zero")
    product = checked_product(given, counts.channels, activation, precision, groups)
    output = Spec.dense((product.filters * counts.out_pixels,), given.input.dtype)
    return Viewed(Forward(Operation(taps, counts.channels, product), output), given, output.shape)


@declared(check_convolution, {"batch": "input"}, intake=take_sizes, kind=OnRagged)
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
    parameter: Array | float | None = None,
) -> Ragged:
    """Convolve each item of a ragged batch, with no work spent on padding. This is Paddle-Lite's `var_conv_2d`.

    Tap (i, j) of output (y, x) reads row `y * stride + (i - kh // 2) * dilation` of its own item, and likewise in x.
    It never reads another item. The arguments that are not listed here are those of `deform_conv2d`.

    Args:
        batch: The items, which may be empty. The result has their kind, float type and place.
        weight: The filters, (O, C / groups, kh, kw); or Paddle's (O, C / groups * kh * kw) with a `kernel_size`.
        offset: A `Ragged` of the result's sizes with 2 * G * kh * kw channels, which moves the taps.
        mask: Beside `offset`, a `Ragged` of the result's sizes with G * kh * kw channels.
        groups: The number of weight groups. It follows from the shapes, and is checked against them if it is given.
        interpolation: It applies beside `offset`, as does `border`, which is that of each item.
        parameter: The interpolation's, if it has one. It broadcasts to (1, G, kh * kw, 1, P, 2), for the P pixels of
            all the result's items, end to end.

    Returns:
        A `Ragged`, in which an item (C, h, w) has become (O, ceil(h / stride), ceil(w / stride)).

    Examples:
        >>> batch = nd.Ragged.from_list([np.ones((3, 20, 31)), np.ones((3, 9, 5))])
        >>> [item.shape for item in nd.var_conv2d(batch, np.ones((8, 3, 3, 3)), stride=2).to_list()]
        [(8, 10, 16), (8, 5, 3)]
    """
    return run(var_conv2d, locals())


var_conv2d_backward = backward_of(var_conv2d)


@declared(check_columns, {"batch": "input"}, intake=take_sizes, kind=OnRagged)
def var_im2col(
    batch: Ragged, kernel_size: PerAxis, stride: PerAxis = 1, *, dilation: PerAxis = 1, backend: str | None = None
) -> Ragged:
    """Return the pixels that `var_conv2d` multiplies by its weights, as C * kh * kw channels: Paddle's `Col`.

    The `kernel_size` is an int, or one for each axis. The other arguments are those of `var_conv2d`.

    Examples:
        >>> nd.var_im2col(nd.Ragged.from_list([np.ones((2, 4, 5))]), kernel_size=3)[0].shape
        (18, 4, 5)
    """
    return run(var_im2col, locals())
