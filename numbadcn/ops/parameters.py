"""Spreads a rule's parameter over an operation's samples, and sums its gradient. Every operation gets it from here.

Kernels see the parameter as they see given points: (N, G, T, *out, A), of any strides, in the type of the sums.
They write its gradient for each sample, and the array library sums that over the axes that were broadcast.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from numbadcn.core.arrays import Library, Native, library_of
from numbadcn.core.specs import Shape, Spec, sum_type
from numbadcn.problems import Forward, Operands, Predicted, Solvable, Transposed
from numbadcn.problems.warping import Warp

_MOST_VALUES = 2**30  # that one item's parameters may span, as a GPU finds them in 32 bits


class Spread(NamedTuple):
    """A spread says how the caller's array becomes the kernels' view of the parameter, or of its gradient."""

    points: Shape  # the shape that the parameter broadcasts to
    joined: Shape  # the same elements in the same order, with the kernels' number of axes
    order: tuple[int, ...]  # of those axes, as the kernels take them
    dtype: str
    copied: Shape | None = None  # the shape of the dense copy that kernels read, if they cannot read it in place

    def seen(self, spec: Spec) -> Spec | None:
        """Return the kernels' view of an array that broadcasts to the points, or `None` if its strides allow none."""
        strides = [step if side > 1 else 0 for side, step in zip(spec.shape, spec.strides, strict=True)]
        whole = spec._replace(shape=self.points, strides=(*[0] * (len(self.points) - len(strides)), *strides))
        if not (joined := whole.viewed(self.joined)):
            return None
        shape, steps = (tuple(each[axis] for axis in self.order) for each in joined[:2])
        reach = sum(abs(steps[axis]) * (shape[axis] - 1) for axis in (1, 2, -1))
        return joined._replace(shape=shape, strides=steps) if reach < _MOST_VALUES else None

    def on_host(self, array: np.ndarray) -> np.ndarray:
        """Return a host array as the kernels see it."""
        whole = array if array.shape == self.points else np.broadcast_to(array, self.points)
        return whole.reshape(self.joined).transpose(self.order)

    def readable(self, parameter: Native) -> Native:
        """Return the caller's parameter, or the copy that the kernels read in its place."""
        if self.copied is None:
            return parameter
        library = library_of("parameter", parameter)
        values = library.cast(parameter, self.dtype)
        return library.contiguous(library.compute(lambda xp, own: xp.broadcast_to(own, self.copied), values))


def _spread_of(problem: Forward | Transposed | Warp, offset: Shape) -> Spread:
    """Return the spread for a problem whose offsets, points, locations or grid the caller gave in this shape."""
    operation, dtype = problem.operation, sum_type(problem.output.dtype)
    taps, axes = operation.taps, len(operation.taps.moved)
    out, samples = (1, taps.ragged[1]) if taps.ragged else taps.window.out_size, (taps.groups, taps.total)
    if taps.levels:
        return Spread(offset, (taps.items, *out, *samples, axes), (0, 3, 4, 1, 2, 5), dtype)
    joined = points = (1 if taps.ragged else taps.items, *samples, *out, axes)
    if taps.points:
        points = offset if isinstance(problem, Warp) and problem.frame else (*joined[:3], *offset[3:])
    elif len(offset) == 3:  # the kernels take a signal as a volume
        points = *joined[:3], *joined[-2:]
    return Spread(points, joined, tuple(range(len(joined))), dtype)


def check_broadcast(shape: Shape, points: Shape, name: str | None = None) -> None:
    """Check a parameter's shape against that of the `points`, which may be that of the argument of this `name`."""
    pairs = zip(shape[::-1], points[::-1], strict=False)
    if len(shape) > len(points) or any(side != 1 and side != whole for side, whole in pairs):
        each_tap = (points[2], *[1] * (len(points) - 3))
        meaning = f"the shape of {name}" if name else f"which is (N, G, T, *out, A); so {each_tap} is one for each tap"
        raise ValueError(f"parameter has shape {shape}; expected one that broadcasts to {points}, {meaning}")


def _copy_for(spread: Spread, shape: Shape) -> tuple[Spread, Spec | None]:
    """Return a spread that makes a dense copy. Two axes that the kernels take as one may both have to be whole."""
    own, points = (*[1] * (len(spread.points) - len(shape)), *shape), spread.points
    widened = ((*own[:at], *points[at : at + 2], *own[at + 2 :]) for at in range(len(points) - 1))
    views = ((each, spread.seen(Spec.dense(each, spread.dtype))) for each in itertools.chain([own], widened))
    copied, seen = next(pair for pair in views if pair[1])
    return spread._replace(copied=copied), seen


def checked_parameter(problem: Solvable, given: Operands[Spec], offset_name: str) -> tuple[Spread | None, Spec | None]:
    """Check that a call has a parameter if and only if its rule has. Return its spread, and the kernels' view of it."""
    problem, spec = problem.layer if isinstance(problem, Predicted) else problem, given.parameter
    if not isinstance(problem, Forward | Transposed | Warp):
        return None, None
    problem.operation.taps.rule.check_parameter(spec)
    if not spec:
        return None, None
    spread = _spread_of(problem, given.offset.shape)
    check_broadcast(spec.shape, points := spread.points, offset_name if offset_name in ("grid", "locations") else None)
    if math.prod(points[1:]) >= _MOST_VALUES:
        raise ValueError(f"parameter broadcasts to {points}; expected under 2**30 values an item, so several calls")
    if spec.dtype == spread.dtype and (seen := spread.seen(spec)):
        return spread, seen
    spread, seen = _copy_for(spread, spec.shape)
    return spread, seen and seen._replace(device=spec.device)


def gradient_specs(spread: Spread, given: Spec) -> tuple[Spec, Spec, Spec]:
    """Return the specs of the parameter's gradient: as kernels write it, as it is allocated, and as it comes out."""
    seen = spread.seen(whole := Spec.dense(spread.points, spread.dtype))
    assert seen
    return seen, whole, Spec.dense(given.shape, given.dtype)


def summed(dtype: str, library: Library, gradient: Native, given: dict[str, Native]) -> Native:
    """Return the parameter's gradient in its own shape and `dtype`, from that of each sample."""
    shape = tuple(given["parameter"].shape)
    own = (*[1] * (gradient.ndim - len(shape)), *shape)
    if axes := tuple(axis for axis, side in enumerate(own) if side != gradient.shape[axis]):
        gradient = library.summed(gradient, axes)
    gradient = library.reshape(gradient, shape)
    return gradient if library.outline("parameter", gradient).dtype == dtype else library.cast(gradient, dtype)
