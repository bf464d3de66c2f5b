"""Holds an interpolation or a border once it is traced. Each is plain data, so it pickles and compares by value."""

import functools
import hashlib
import json
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from numbadcn.core.geometry import frozen
from numbadcn.sampling import stored
from numbadcn.sampling.derivatives import derivative
from numbadcn.sampling.diagnosis import traced
from numbadcn.sampling.graph import INT32, INT64, REAL, Graph
from numbadcn.sampling.integers import is_exact_in_32_bits, widened
from numbadcn.sampling.intervals import Interval
from numbadcn.sampling.tracing import Symbol, cast, inline, trace, within

MOST_WIDTH = 8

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


class Interpolation(_Traced):
    """`nd.interpolation` makes this object. Call it for a pixel's weight at `t`, before any normalising."""

    def __init__(
        self, weight: Callable[[Any], Any], width: int = 2, normalize: bool = False, slope: Any = None
    ) -> None:
        if frozen("width", width) not in range(1, MOST_WIDTH + 1):
            raise ValueError(f"width is {width}; expected 1 to {MOST_WIDTH} pixels")
        if normalize not in (False, True):
            raise TypeError(f"normalize is {normalize!r}; expected True or False")
        self.width, self.normalize, self._weight = int(width), bool(normalize), traced("interpolation", weight, REAL)
        self._given_slope = None if slope is None else traced("slope", slope, REAL)
        steps, slope_steps = (each and stored.as_data(each) for each in (self._weight, self._given_slope))
        super().__init__(self._weight, width=self.width, normalize=self.normalize, weight=steps, slope=slope_steps)

    def __call__(self, t: Any) -> Any:
        return _evaluated(self._weight, t)

    def slope(self, t: Any) -> Any:
        """Return the weight's derivative at `t`, from the right at a kink; or the slope that the rule was given."""
        return _evaluated(self._slope, t)

    def plot(self, ax: Any = None) -> Any:
        """Draw a pixel's weight and its slope against `t`, as the kernels use them, and return the axes."""
        ax = _axes(ax, self.__name__, xlabel="t: the sample's coordinate minus the pixel's")
        t = np.concatenate([self._fractions + shift for shift in reversed(self._shifts)])
        for label, graph, style in (("weight", self._weights, "-"), ("slope", self._slopes, "--")):
            ax.plot(t, self._on_the_grid(graph)[::-1].ravel(), style, label=label)
        ax.axhline(0, color="0.8", lw=0.7, zorder=0)
        ax.legend()
        return ax

    # A sample's fraction is its distance from the pixel before it or, at an odd width, from the nearest.

    @property
    def _shifts(self) -> list[int]:
        """Return `t` minus the fraction, for each pixel that a sample reads."""
        return [(self.width - 1) // 2 - pixel for pixel in range(self.width)]

    @property
    def _fractions(self) -> np.ndarray:
        return np.arange(1024) / 1024 - self.width % 2 / 2

    def _on_the_grid(self, graph: Graph, bits: int = 64) -> np.ndarray:
        return np.array(np.broadcast_arrays(self._fractions, *graph(self._fractions, bits=bits))[1:])

    @property
    @_kept_for_a_while
    def _slope(self) -> Graph:
        return self._given_slope or derivative(self._weight)

    def _at_each_pixel(self, graph: Graph) -> Graph:
        low, graph = -(self.width % 2) / 2, graph if is_exact_in_32_bits(graph) else widened(graph)
        interval = Interval(low, low + 1, closed=graph.is_singular)  # a test may be what keeps it finite at the end

        def values(fraction: Symbol) -> tuple[Any, ...]:
            return tuple(cast(inline(graph, within(fraction, interval) + shift), REAL) for shift in self._shifts)

        return trace(self.__name__, values, REAL)

    @property
    @_kept_for_a_while
    def _weights(self) -> Graph:
        """Return the graph from a sample's fraction to the weight of each pixel."""
        raw = self._at_each_pixel(self._weight)

        def normalised(fraction: Symbol) -> tuple[Any, ...]:
            weights = inline(raw, fraction)
            inverse = np.divide(1.0, sum(weights[1:], weights[0]))
            return tuple(weight * inverse for weight in weights)

        with np.errstate(all="ignore"):
            return trace(self.__name__, normalised, REAL) if self.normalize else raw

    @property
    @_kept_for_a_while
    def _slopes(self) -> Graph:
        """Return the graph from a sample's fraction to the slope of each pixel's weight."""
        weights, low = self._at_each_pixel(self._weight), self._fractions[0]
        raw = self._at_each_pixel(self._given_slope) if self._given_slope else derivative(weights, low, low + 1)

        def normalised(fraction: Symbol) -> tuple[Any, ...]:
            (first, *rest), slopes = inline(weights, fraction), inline(raw, fraction)
            inverse, total = np.divide(1.0, sum(rest, first)), sum(slopes[1:], slopes[0])
            pairs = zip(slopes, inline(self._weights, fraction), strict=True)
            return tuple((slope - weight * total) * inverse for slope, weight in pairs)

        with np.errstate(all="ignore"):
            return trace(self.__name__, normalised, REAL) if self.normalize else raw

    def _warn_if_undefined(self, stacklevel: int) -> None:
        """Warn of the first weight that is not finite. Normalising would spread it, so the rule's own come first."""
        own = ~np.isfinite(self._on_the_grid(self._at_each_pixel(self._weight), bits=32))
        normalised = ~np.isfinite(self._on_the_grid(self._weights, bits=32))
        for pixel, fraction in np.argwhere(own if own.any() else normalised)[:1]:
            t = self._fractions[fraction] + self._shifts[pixel]
            fault = f"a weight that is not finite at t = {t:g}, and so will its samples there; np.where can give it a "
            fault += "value, and np.sinc(t) is sin(pi t) / (pi t) with the value 1 at 0"
            if not own.any():
                fault = f"weights whose sum is 0 for a sample with a pixel at t = {t:g}, so they cannot be normalised"
            warnings.warn(f"interpolation {self.__name__!r} has {fault}", RuntimeWarning, stacklevel=stacklevel + 1)


class Border(_Traced):
    """`nd.border` makes this object. Call it for the pixel that stands for `index` along an axis of `size`."""

    def __init__(self, read: Callable[[Any, Any], Any]) -> None:
        self._function = traced("border", read, INT32, INT32)
        super().__init__(self._function, read=stored.as_data(self._function))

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
