"""Holds an interpolation or a border once it is traced. Each is plain data, so it pickles and compares by value."""

import dataclasses
import functools
import hashlib
import json
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbadcn.core.geometry import frozen
from numbadcn.sampling import stored
from numbadcn.sampling.derivatives import derivative
from numbadcn.sampling.diagnosis import traced, traced_weight
from numbadcn.sampling.graph import INT32, INT64, REAL, Graph
from numbadcn.sampling.integers import is_exact_in_32_bits, widened
from numbadcn.sampling.intervals import Interval
from numbadcn.sampling.reciprocals import with_reciprocals
from numbadcn.sampling.tracing import Symbol, Traced, cast, inline, trace, within

MOST_WIDTH = 8
BY_POINT, BY_PARAMETER = 0, 1  # what a weight can be differentiated by, as the numbers of its arguments
_TRIED_PARAMETERS = 0.5, 1.0, 2.0  # a weight that is undefined at all of these gets a warning

# The operations' caches hold a rule long after its last use, so the graphs that follow from it are not kept on it.
_kept_for_a_while = functools.lru_cache(maxsize=128)


def _evaluated(graph: Graph, *arguments: Any) -> Any:
    """Evaluate a graph on numbers and arrays, or inline it into another rule that is being traced."""
    if any(isinstance(each, Symbol) for each in arguments):
        return inline(graph, *map(cast, arguments, graph.arguments))
    return np.broadcast_arrays(graph(*arguments), *arguments)[0].copy()[()]


def _axes(ax: Any, title: str, **labels: str) -> Any:
    from matplotlib import pyplot

    ax = pyplot.figure(figsize=(4.5, 3), layout="constrained").add_subplot() if ax is None else ax
    ax.set(**labels)
    ax.set_title(title, parse_math=False)
    return ax


class _Traced:
    def __init__(self, graph: Graph, **data: Any) -> None:
        self.__name__ = graph.name
        self._text = json.dumps({"name": graph.name, **data}, separators=(",", ":"))
        self._digest = hashlib.sha256(repr(data).encode()).hexdigest()[:24]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Traced) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        """Return a text that changes whenever the function does, since it keys the kernel caches."""
        return f"<{type(self).__name__} {self.__name__} {self._digest}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._text,)

    def __fx_create_arg__(self, tracer: Any) -> Any:
        """Return the node that stands for this rule in a graph of PyTorch's FX."""
        return tracer.create_node("call_function", *self.__reduce__(), {})


def _weight_graph(role: str, function: Callable[..., Traced]) -> Graph:
    if isinstance(function, Interpolation) and function.has_parameter:  # whose call has a default for it
        return traced(role, function, REAL, REAL)
    return traced_weight(role, function)


class Interpolation(_Traced):
    """`nd.interpolation` makes this object. Call it for a pixel's weight at `t`, before any normalising.

    Attributes:
        has_parameter: Whether the weight has a second argument, which operations then take as `parameter`.
    """

    def __init__(
        self, weight: Callable[..., Traced], width: int = 2, normalize: bool = False, slope: Any = None
    ) -> None:
        if frozen("width", width) not in range(1, MOST_WIDTH + 1):
            raise ValueError(f"width is {width}; expected 1 to {MOST_WIDTH} pixels")
        if normalize not in (False, True):
            raise TypeError(f"normalize is {normalize!r}; expected True or False")
        self.width, self.normalize, self._weight = int(width), bool(normalize), _weight_graph("interpolation", weight)
        self._given_slope = None if slope is None else _weight_graph("slope", slope)
        self.has_parameter = len(self._weight.arguments) > 1
        if self._given_slope and len(self._given_slope.arguments) > len(self._weight.arguments):
            raise TypeError("slope has a parameter, and the weight has none; expected a function of (t)")
        steps, slope_steps = (each and stored.as_data(each, 1) for each in (self._weight, self._given_slope))
        super().__init__(self._weight, width=self.width, normalize=self.normalize, weight=steps, slope=slope_steps)

    def __call__(self, t: Any, parameter: Traced = None) -> Any:
        return _evaluated(self._weight, t, *self._checked(parameter))

    def slope(self, t: Any, parameter: Traced = None) -> Any:
        """Return the weight's derivative at `t`, from the right at a kink; or the slope that the rule was given."""
        return _evaluated(self._slope(BY_POINT), t, *self._checked(parameter))

    def parameter_slope(self, t: Traced, parameter: Traced) -> Traced:
        """Return the derivative of the weight at `t` by the `parameter`, from the right at a kink."""
        arguments = t, *self._checked(parameter)
        return _evaluated(self._slope(BY_PARAMETER), *arguments)

    def at(self, parameter: float) -> "Interpolation":
        """Return the interpolation that has this number as a constant, in its parameter's place."""
        (value,) = self._checked(float(parameter))

        def weight(t: Symbol) -> Traced:
            return self(t, value)

        weight.__name__ = self.__name__
        return Interpolation(weight, self.width, self.normalize, self._given_slope and (lambda t: self.slope(t, value)))

    def plot(self, ax: Any = None, parameter: float | None = None) -> Any:
        """Draw a pixel's weight and its slope against `t`, as the kernels use them, and return the axes."""
        given = self._checked(parameter)
        ax = _axes(ax, self.__name__, xlabel="t: the sample's coordinate minus the pixel's")
        t = np.concatenate([self._fractions + shift for shift in reversed(self._shifts)])
        for label, by, style in (("weight", None, "-"), ("slope", BY_POINT, "--")):
            ax.plot(t, self._on_the_grid(self._factors(by), *given)[::-1].ravel(), style, label=label)
        ax.axhline(0, color="0.8", lw=0.7, zorder=0)
        ax.legend()
        return ax

    def _checked(self, parameter: Traced) -> tuple[Traced, ...]:
        """Return the weight's arguments after `t`."""
        if self.has_parameter == (parameter is None):
            raise TypeError(parameter_fault([self]))
        return (parameter,) * self.has_parameter

    # A sample's fraction is its distance from the pixel before it or, at an odd width, from the nearest.

    @property
    def _shifts(self) -> list[int]:
        """Return `t` minus the fraction, for each pixel that a sample reads."""
        return [(self.width - 1) // 2 - pixel for pixel in range(self.width)]

    @property
    def _fractions(self) -> np.ndarray:
        return np.arange(1024) / 1024 - self.width % 2 / 2

    def _on_the_grid(self, graph: Graph, *parameter: float, bits: int = 64) -> np.ndarray:
        return np.array(np.broadcast_arrays(self._fractions, *graph(self._fractions, *parameter, bits=bits))[1:])

    @_kept_for_a_while
    def _slope(self, by: int) -> Graph:
        """Return the weight's derivative, as a graph of the weight's own arguments."""
        if by == BY_PARAMETER or not (given := self._given_slope):
            return derivative(self._weight, by=by)
        if given.arguments == self._weight.arguments:
            return given
        return trace(given.name, lambda t, _: inline(given, t), REAL, REAL)

    def _at_each_pixel(self, graph: Graph) -> Graph:
        low, graph = -(self.width % 2) / 2, graph if is_exact_in_32_bits(graph) else widened(graph)
        graph = with_reciprocals(graph) if self.has_parameter else graph
        interval = Interval(low, low + 1, closed=graph.is_singular)  # a test may be what keeps it finite at the end

        def values(fraction: Symbol, *parameter: Symbol) -> tuple[Any, ...]:
            places = (within(fraction, interval) + shift for shift in self._shifts)
            return tuple(cast(inline(graph, t, *parameter), REAL) for t in places)

        return trace(self.__name__, values, *graph.arguments)

    def _exponents(self) -> Graph | None:
        """Return the logarithm of each pixel's weight, if the weights are a softmax whose temperature may change.

        They are then taken relative to the largest, since all of a narrow Gaussian's would round to zero.
        """
        last = self._weight.steps[self._weight.result]
        if not (self.has_parameter and self.normalize and last.operation == "exp") or self._given_slope:
            return None
        return self._at_each_pixel(dataclasses.replace(self._weight, result=last.operands[0]))

    def _before_normalising(self, by: int | None) -> Graph:
        """Return `_factors`, but for a factor that all pixels share."""
        if exponents := self._exponents():

            def relative(*arguments: Symbol) -> tuple[Traced, ...]:
                own = inline(exponents, *arguments)
                largest = functools.reduce(lambda a, b: np.where(a < b, b, a), own)
                weights = tuple(np.exp(each - largest) for each in own)
                rates = () if by is None else inline(derivative(exponents, by=by), *arguments)
                return tuple(map(operator.mul, weights, rates)) or weights

            return trace(self.__name__, relative, REAL, REAL)
        if by == BY_POINT and self._given_slope:
            return self._at_each_pixel(self._slope(by))
        weights, low = self._at_each_pixel(self._weight), self._fractions[0]
        return weights if by is None else derivative(weights, low, low + 1, by)

    @_kept_for_a_while
    def _factors(self, by: int | None) -> Graph:
        """Return the graph from a sample's fraction, and any parameter, to each pixel's weight or its derivative."""

        def normalised(*arguments: Symbol) -> tuple[Any, ...]:
            first, *rest = weights = inline(self._before_normalising(None), *arguments)
            slopes = () if by is None else inline(self._before_normalising(by), *arguments)
            inverse = np.divide(1.0, sum(rest, first))
            if by is None:
                return tuple(weight * inverse for weight in weights)
            total = functools.reduce(operator.add, slopes)
            pairs = zip(slopes, inline(self._factors(None), *arguments), strict=True)
            return tuple((slope - weight * total) * inverse for slope, weight in pairs)

        with np.errstate(all="ignore"):
            if self.normalize:
                return trace(self.__name__, normalised, *self._weight.arguments)
            return self._before_normalising(by)

    def _undefined(self, graph: Graph) -> np.ndarray:
        """Return where on the grid a graph's values are not finite, whatever any parameter seems to be."""
        tried = [(each,) for each in _TRIED_PARAMETERS] if self.has_parameter else [()]
        return ~np.any([np.isfinite(self._on_the_grid(graph, *each, bits=32)) for each in tried], axis=0)

    def _warn_if_undefined(self, stacklevel: int) -> None:
        """Warn of the first weight that is not finite. Normalising would spread it, so the rule's own come first."""
        own, normalised = map(self._undefined, (self._at_each_pixel(self._weight), self._factors(None)))
        for pixel, fraction in np.argwhere(own if own.any() else normalised)[:1]:
            t = self._fractions[fraction] + self._shifts[pixel]
            fault = f"a weight that is not finite at t = {t:g}, and so will its samples there; np.where can give it a "
            fault += "value, and np.sinc(t) is sin(pi t) / (pi t) with the value 1 at 0"
            if not own.any():
                fault = f"weights whose sum is 0 for a sample with a pixel at t = {t:g}, so they cannot be normalised"
            warnings.warn(f"interpolation {self.__name__!r} has {fault}", RuntimeWarning, stacklevel=stacklevel + 1)


def parameter_fault(interpolations: Sequence[Interpolation]) -> str:
    """Return the message for a parameter that these interpolations need and lack, or are given and do not take."""
    if needy := [each.__name__ for each in interpolations if each.has_parameter]:
        return (
            f"parameter is None; expected a number or an array, for the second argument of interpolation {needy[0]!r}"
        )
    return (
        f"parameter is given, but interpolation {interpolations[-1].__name__!r} has none; expected no parameter, or an "
        "interpolation such as 'gaussian', whose function has a second argument with no default"
    )


class Border(_Traced):
    """`nd.border` makes this object. Call it for the pixel that stands for `index` along an axis of `size`."""

    def __init__(self, read: Callable[[Any, Any], Any]) -> None:
        self._function = traced("border", read, INT32, INT32)
        super().__init__(self._function, read=stored.as_data(self._function, 2))

    def __call__(self, index: Any, size: Any) -> Any:
        return _evaluated(self._function, index, size)

    def plot(self, size: int = 6, ax: Any = None) -> Any:
        """Draw the pixel that each index reads along an axis of `size`, with a cross for zero. Return the axes."""
        ax, indices = _axes(ax, self.__name__, xlabel="index", ylabel="pixel read"), np.arange(-2 * size, 3 * size)
        inside = ((pixels := self(indices, size)) >= 0) & (pixels < size)
        ax.axvspan(-0.5, size - 0.5, color="0.92")
        ax.plot(indices[inside], pixels[inside], "o", ms=4)
        ax.plot(indices[~inside], np.full((~inside).sum(), -1), "x", c="0.5", ms=4)
        return ax

    @functools.cached_property
    def _read(self) -> Graph:
        """Return the border's graph for the kernels: in 32 bits, unless some index and size could overflow those."""
        if is_exact_in_32_bits(self._function):
            return self._function

        def widely(index: Symbol, size: Symbol) -> Any:
            pixel = inline(widened(self._function), cast(index, INT64), cast(size, INT64))
            return cast(np.where((pixel >= 0) & (pixel < size), pixel, -1), INT32)

        return trace(self.__name__, widely, INT32, INT32)


def from_data(data: Any) -> Interpolation | Border:
    if "read" in data:
        return Border(stored.as_function(str(data["name"]), data["read"]))
    weight, slope = (data[key] and stored.as_function(str(data["name"]), data[key]) for key in ("weight", "slope"))
    return Interpolation(weight, data["width"], data["normalize"], slope)


def _restored(text: str) -> Interpolation | Border:
    """Return the rule that a pickle holds. Pickles name this function, so it cannot move."""
    return from_data(json.loads(text))
