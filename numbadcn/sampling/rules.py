"""Defines sampling rules, which are an interpolation and a border. The built-in ones are written as a user's are.

Every kernel, gradient and view is derived from these. Only the reference backend, which checks them, and the readable
`deform_im2col` kernel have their own.
"""

import functools
import json
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbadcn.sampling.fitting import fitted
from numbadcn.sampling.graph import Graph
from numbadcn.sampling.traced import BY_PARAMETER, BY_POINT, Border, Interpolation, from_data, parameter_fault
from numbadcn.sampling.tracing import Traced, inline

Interpolations = str | Interpolation | Sequence[str | Interpolation]  # one, or one for each axis
Borders = str | Border | Sequence[str | Border]


def interpolation(
    weight: Callable[..., Traced] | str | None = None,
    /,
    *,
    width: int = 2,
    normalize: bool = False,
    slope: Callable[..., Traced] | None = None,
) -> Any:
    """Make an interpolation of `weight(t)`, an elementwise NumPy function of a sample's coordinate minus a pixel's.

    Use this as a decorator. The function is traced at once, so the numbers that it closes over are fixed.
    A second argument with no default, as in `weight(t, sigma)`, is not fixed: operations take it as `parameter`.

    Args:
        weight: The function, or the name of a built-in interpolation, which is then returned.
        width: The pixels that a sample reads along an axis, from 1 to 8: the nearest ones, with halves rounded up.
        normalize: Divides their weights by their sum, before the border applies.
        slope: A function of `t`, and perhaps of the parameter, that gradients use as the weight's derivative by `t`.

    Examples:
        >>> @nd.interpolation(width=4, normalize=True)
        ... def lanczos(t):
        ...     return np.sinc(t) * np.sinc(t / 2)
        >>> nd.sample(np.ones((1, 1, 8)), np.full((1, 1, 1, 1, 1), 3.3), interpolation=lanczos).round(6)
        array([[[1.]]])
    """
    if isinstance(weight, str):
        return chosen("interpolation", weight)

    def decorate(function: Callable[..., Traced]) -> Interpolation:
        made = Interpolation(function, width, normalize, slope)
        made._warn_if_undefined(stacklevel=2 if weight is None else 3)
        return made

    return decorate if weight is None else decorate(weight)


def border(read: Callable[[Any, Any], Any] | str, /) -> Border:
    """Make a border of `read(index, size)`, an elementwise NumPy function that gives the pixel to read for an index.

    Use this as a decorator. The function is traced at once. A pixel outside [0, size) reads zero. If `read` is the name
    of a built-in border, that border is returned.

    Examples:
        >>> @nd.border
        ... def wrap_right(index, size):
        ...     return np.where(index >= size, index % size, index)
        >>> nd.sample(np.array([[[5.0, 6.0]]]), np.reshape([-1.0, 2.0], (1, 1, 1, 2, 1)), border=wrap_right)
        array([[[0., 5.]]])
    """
    return chosen("border", read) if isinstance(read, str) else Border(read)


@interpolation(width=1)
def nearest(t: Any) -> Any:
    return 1


@interpolation
def linear(t: Any) -> Any:
    return 1 - np.abs(t)


@interpolation(width=4)
def cubic(t: Any) -> Any:
    """Return the weight of Keys's cubic kernel, with A = -0.75."""
    s = np.abs(t)
    return np.where((t >= -1) & (t < 1), (1.25 * s - 2.25) * s * s + 1, -0.75 * (s - 1) * (s - 2) * (s - 2))


@interpolation(width=6, normalize=True)
def gaussian(t: Traced, sigma: Traced) -> Traced:
    return np.exp(-0.5 * (t / sigma) ** 2)


@border
def zeros(index: Any, size: Any) -> Any:
    return index


@border
def replicate(index: Any, size: Any) -> Any:
    return np.clip(index, 0, size - 1)


@border
def reflect(index: Any, size: Any) -> Any:
    last = size - 1
    return last - np.abs(np.abs(index) % np.maximum(2 * last, 1) - last)


@border
def symmetric(index: Any, size: Any) -> Any:
    within = index % (2 * size)
    return np.minimum(within, 2 * size - 1 - within)


@border
def circular(index: Any, size: Any) -> Any:
    return index % size


BUILT_IN: dict[str, dict[str, Any]] = {
    "interpolation": {"nearest": nearest, "linear": linear, "cubic": cubic, "gaussian": gaussian}
    | {"bilinear": linear, "trilinear": linear, "bicubic": cubic},
    "border": {"zeros": zeros, "replicate": replicate, "reflect": reflect, "symmetric": symmetric, "circular": circular}
    | {"border": replicate},
}
_CLASSES = {"interpolation": Interpolation, "border": Border}


class Rule(NamedTuple):
    """Holds an operation's interpolation and border along each of (z, y, x)."""

    interpolations: tuple[Interpolation, ...]
    borders: tuple[Border, ...]
    coarse: bool = False  # it blends half-precision values on a GPU

    def factors(self, axis: int, slopes: bool = False) -> Graph:
        """Return the graph from a sample's fraction to each pixel's weight along an axis, or to that weight's slope.

        If the axis's interpolation has a parameter, that is the graph's second argument.
        """
        own = self.interpolations[axis]
        graph = own._factors(BY_POINT if slopes else None)
        return fitted(graph, own._fractions[0]) if self.coarse and not own.has_parameter else graph

    def weights(self, axis: int, fraction: Traced, parameter: Traced, by: int | None = None) -> tuple[Traced, ...]:
        """Trace each pixel's weight along an axis, or its derivative `by` the point or the parameter."""
        own = self.interpolations[axis]
        if own.has_parameter:
            return inline(own._factors(by), fraction, parameter)
        return (0.0,) * own.width if by == BY_PARAMETER else inline(self.factors(axis, by == BY_POINT), fraction)

    @property
    def has_parameter(self) -> bool:
        """Return whether any axis has a parameter. Kernels then read one for each moved axis of each sample."""
        return any(each.has_parameter for each in self.interpolations)

    def check_parameter(self, parameter: object) -> None:
        """Raise an error if the `parameter` is `None` and the rule needs one, or the reverse."""
        if self.has_parameter == (parameter is None):
            raise ValueError(parameter_fault(self.interpolations))

    @property
    def variables(self) -> tuple[int, ...]:
        """Return what a sample's weights depend on along each moved axis, which is what they have slopes by."""
        return (BY_POINT, BY_PARAMETER) if self.has_parameter else (BY_POINT,)

    @property
    def remaps(self) -> bool:
        """Return whether a border changes any index. If not, a sample's corners are adjacent, which kernels use."""
        return any(each._read.result != 0 for each in self.borders)

    def widths(self, moved: Sequence[int]) -> tuple[int, ...]:
        """Return the number of pixels that a sample reads along each axis."""
        return tuple(each.width if axis in moved else 1 for axis, each in enumerate(self.interpolations))

    def is_wide(self, moved: Sequence[int]) -> bool:
        """Return whether a sample reads more than two pixels along some axis."""
        return max(self.widths(moved)) > 2


DEFAULT = Rule((linear,) * 3, (zeros,) * 3)
PLAIN = Rule(DEFAULT.interpolations, (border(lambda index, size: index),) * 3)  # of operations with no offsets


def chosen(role: str, value: Any, name: str = "") -> Any:
    """Return the interpolation or the border that an argument stands for. Errors call it `name`, or its `role`."""
    if isinstance(value, _CLASSES[role]):
        return value
    if isinstance(value, str) and value in BUILT_IN[role]:
        return BUILT_IN[role][value]
    expected = f"one of {', '.join(map(repr, BUILT_IN[role]))}, or a function decorated with @nd.{role}"
    raise (ValueError if isinstance(value, str) else TypeError)(f"{name or role} is {value!r}; expected {expected}")


def along_axes(role: str, value: Any, axes: int) -> tuple[Any, ...]:
    """Return the `role`, an interpolation or a border, for each of (z, y, x). The operation has the last `axes`."""
    values = list(value) if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, axes):
        raise ValueError(f"{role} has {len(values)} values; expected one, or one for each of {axes} axes")
    absent = linear if role == "interpolation" else zeros
    return (absent,) * (3 - axes) + tuple([chosen(role, each) for each in values]) * (axes // len(values))


def is_default(interpolation: Any, border: Any) -> bool:
    return type(interpolation) is str and type(border) is str and interpolation == "linear" and border == "zeros"


def checked_rule(interpolation: Interpolations, border: Borders, axes: int) -> Rule:
    if is_default(interpolation, border):
        return DEFAULT
    return Rule(along_axes("interpolation", interpolation, axes), along_axes("border", border, axes))


def constant_rule(interpolation: Interpolations, border: Borders, parameter: float | None, axes: int) -> Rule:
    """Return a rule that has any `parameter` as a constant, for a layer that is compiled with its weights."""
    rule = checked_rule(interpolation, border, axes)
    rule.check_parameter(parameter)
    if parameter is None:
        return rule
    if not isinstance(parameter, numbers.Real):
        raise TypeError(f"parameter is a {type(parameter).__name__}; expected a number, in a layer for inference")
    fixed = tuple(each.at(parameter) if each.has_parameter else each for each in rule.interpolations)
    return rule._replace(interpolations=fixed)


def as_text(interpolation: Interpolations, border: Borders, axes: int) -> str | None:
    """Return a rule as the text that an operator takes and exported programs store, or `None` for the default.

    It is JSON: {"version": 1, "interpolation": [...], "border": [...]}, with one entry or one for each axis.
    """
    if is_default(interpolation, border):
        return None
    fields = ['"version":1']
    for role, value in (("interpolation", interpolation), ("border", border)):
        texts = [each._text for each in along_axes(role, value, axes)[3 - axes :]]
        fields.append(f'"{role}":[{",".join(texts if isinstance(value, tuple | list) else texts[:1])}]')
    return f"{{{','.join(fields)}}}"


@functools.lru_cache(maxsize=256)
def from_text(text: str | None) -> dict[str, Any]:
    """Return the `interpolation` and `border` keywords that a text from `as_text` stands for."""
    if text is None:
        return {}
    try:
        data = json.loads(text)
        if data["version"] != 1:
            raise ValueError(f"it is of version {data['version']!r:.20}, from a later numbadcn")
        return {role: tuple(map(from_data, data[role][:4])) for role in _CLASSES}
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"the stored sampling rule cannot be read: {error}") from error
