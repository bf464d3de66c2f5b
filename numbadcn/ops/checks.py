"""Holds the checks that all convolutions share."""

import numbers

from numbadcn.core.arrays import Array, library_of
from numbadcn.core.geometry import SIDE_LIMIT, whole_number
from numbadcn.core.settings import one_of
from numbadcn.core.specs import Shape, Spec
from numbadcn.problems import CLAMPS, Operands, Product
from numbadcn.sampling.taps import Taps

_ACTIVATIONS = tuple(CLAMPS)
_PRECISIONS = (None, "tf32")
_SIDES = {1: ("W", "k"), 2: ("H, W", "kh, kw"), 3: ("D, H, W", "kd, kh, kw")}


def finish_options(activation: str | None, precision: str | None) -> tuple[str | None, str | None]:
    return one_of("activation", activation, _ACTIVATIONS), one_of("precision", precision, _PRECISIONS)


def check_input(shape: tuple[int, ...], axes: int) -> None:
    if len(shape) != 2 + axes or not shape[1]:
        raise ValueError(f"input has shape {shape}; expected (N, C, {_SIDES[axes][0]}) with at least one channel")


def check_channels(shape: tuple[int, ...], axes: int, channels: int) -> None:
    if len(shape) != 2 + axes or shape[1] != channels:
        raise ValueError(f"input has shape {shape}; expected (N, {channels}, {_SIDES[axes][0]})")


def check_weight(shape: tuple[int, ...], axes: int) -> None:
    if len(shape) != 2 + axes or 0 in shape[1:]:
        raise ValueError(f"weight has shape {shape}; expected (O, C / groups, {_SIDES[axes][1]}), with only O as 0")


def count_groups(shape: tuple[int, ...], channels: int, groups: int | None = None) -> int:
    """Return the weight groups that a weight of `shape` makes, which must be `groups` if that is given."""
    found, rest = channels // shape[1], channels % shape[1]  # torch.compile cannot follow divmod
    if groups is not None and shape[1] * groups != channels:
        raise ValueError(
            f"weight has shape {shape} and groups is {groups}, which make {shape[1] * groups} channels; "
            f"expected the input's {channels}"
        )
    if rest:
        raise ValueError(
            f"weight has shape {shape}; expected its second axis to divide the input's {channels} channels"
        )
    if shape[0] % found:
        raise ValueError(
            f"weight has shape {shape}, which splits the input's {channels} channels into {found} groups; "
            f"expected a multiple of {found} filters"
        )
    return found


def check_pixels(taps: Taps) -> None:
    """Refuse an item, or a whole ragged batch, whose pixels cannot be numbered in 32 bits."""
    pixels, whole = taps.item_pixels[0], "ragged batch" if taps.ragged else "item"
    if pixels >= SIDE_LIMIT:
        raise ValueError(f"input has {pixels} pixels in one {whole}; expected less than 2**30 for this operation")


def flag(name: str, value: object) -> bool:
    if value not in (False, True):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def checked_scale(scale: object, name: str = "offset_scale") -> float:
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"{name} is {scale!r}; expected a number")
    if not abs(float(scale)) < 2**30:
        raise ValueError(f"{name} is {scale!r}; expected a size under 2**30")
    return float(scale)


def shape_of(name: str, array: Array) -> Shape:
    """Return an argument's shape, or raise the usual error if it is no array."""
    return tuple(array.shape) if hasattr(array, "shape") else library_of(name, array).describe(name, array).shape


def checked_product(
    given: Operands[Spec], channels: int, activation: str | None, precision: str | None, groups: int | None = None
) -> Product:
    """Check a convolution's weight and bias against the input's `channels`, and against any `groups`."""
    groups = None if groups is None else whole_number("groups", groups, least=1)
    groups = count_groups(given.weight.shape, channels, groups)
    check_bias(given.bias, given.weight.shape[0])
    return Product(given.weight.shape[0], groups, *finish_options(activation, precision))


def check_bias(bias: Spec | None, filters: int) -> None:
    if bias and bias.shape != (filters,):
        raise ValueError(f"bias has shape {bias.shape}; expected ({filters},), one value for each filter")
