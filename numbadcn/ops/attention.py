"""Multi-scale deformable attention: each query sums a few samples from each level of a pyramid."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from numbadcn._arrays import Array, library_of
from numbadcn._arrays.base import INTEGER
from numbadcn._geometry import SIDE_LIMIT, Window, whole_number
from numbadcn._problem import Backward, Forward, Operands, Operation, Spec
from numbadcn._settings import one_of
from numbadcn.ops.checks import flag
from numbadcn.ops.dispatch import Route, chosen_backend, execute, take_in
from numbadcn.ops.gradients import Gradients, Only, Pass
from numbadcn.sampling.rules import DEFAULT, Borders, Interpolations, Rule, checked_rule
from numbadcn.sampling.taps import Levels, Taps

METHODS = "default", "discrete"
_MOST_LEVELS = 128


def deform_attention(
    value: Array,
    sizes: Array | Sequence[Sequence[int]],
    locations: Array,
    weights: Array,
    *,
    points: Sequence[int] | None = None,
    softmax: bool = False,
    method: str = "default",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
) -> Array:
    """Deformable DETR's operator: for each query and head, the weighted sum of samples from L levels.

    Args:
        value: (N, V, M, D): the levels' pixels end to end, each level in row order, with M heads of D channels.
        sizes: Each level's (H, W), as a list or an integer array. One on the GPU is read there, and gives NaN if
            the levels do not add up to V.
        locations: (N, Q, M, L, P, 2), as (x, y). 0 and 1 are a level's outer edges.
        weights: (N, Q, M, L, P).
        points: A count for each level. `locations` and `weights` then have one axis of all T points, for L and P.
        softmax: Takes the weights as logits, and applies a softmax over each head's points.
        method: "discrete" reads one pixel, as RT-DETRv2's does: floor(location * size + 0.5), kept inside the level.
        interpolation: As in `deform_conv2d`, as are `border` and `backend`. One for each axis is (y, x).

    Returns:
        (N, Q, M * D), contiguous.
    """
    arrays, libraries, specs = take_in(_mergeable(value, locations, weights))
    known, table = _taken_sizes(sizes, specs[0].device, backend)
    problem = check(specs, known, *_options(points, softmax, method, interpolation, border))
    for listed, member in zip((arrays, libraries), table, strict=False):
        listed.append(member)
    return execute("attention", problem, arrays, libraries, specs + table[2:], backend)


def deform_attention_backward(
    grad_output: Array,
    value: Array,
    sizes: Array | Sequence[Sequence[int]],
    locations: Array,
    weights: Array,
    *,
    points: Sequence[int] | None = None,
    softmax: bool = False,
    method: str = "default",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    backend: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `deform_attention`, as in `deform_conv2d_backward`: `.value`, `.locations` and `.weights`.

    They are contiguous.
    """
    operands, options = _mergeable(value, locations, weights), _options(points, softmax, method, interpolation, border)
    known, table = _taken_sizes(sizes, library_of("value", value).outline("value", value).device, backend)
    call = Pass(lambda specs: check(specs, known, *options), operands, grad_output, output, only)
    for listed, member in zip((call.arrays, call.libraries, call.specs), table, strict=False):
        listed.append(member)
    outputs = Operands(*(spec and Spec.dense(spec.shape, spec.dtype) for spec in call.outputs))
    problem = Backward(call.forward.operation, outputs, flag("deterministic", deterministic))
    found = call.run("attention", problem, range(len(call.arrays)), backend, None)
    return found if isinstance(found, Route) else Gradients(**dict(zip(operands, found, strict=False)))  # type: ignore[return-value]


def _mergeable(*arrays: Array) -> dict[str, Array]:
    """Kernels take the axes after the first two as one. An array whose strides do not allow that is copied."""
    operands = dict(zip(("value", "locations", "weights"), arrays, strict=True))
    for name, array in operands.items():
        library = library_of(name, array)
        shape, strides, *_ = library.outline(name, array)
        axes = [axis for axis in zip(shape[2:], strides[2:], strict=True) if axis[0] > 1]
        if any(outer != side * inner for (_, outer), (side, inner) in itertools.pairwise(axes)):
            operands[name] = library.reshape(library.reshape(array, (*shape[:2], math.prod(shape[2:]))), shape)
    return operands


def _taken_sizes(sizes: Any, device: int | None, backend: str | None) -> tuple[Any, tuple[Any, ...]]:
    """The sizes as tuples. Or, if they stay on the GPU, how many there are; and their array, library and spec."""
    if not isinstance(sizes, list | tuple):
        library = library_of("sizes", sizes)
        spec = library.describe("sizes", sizes)
        check_table(spec.shape, spec.dtype == INTEGER, spec.dtype)
        if device is not None and spec.device == device and chosen_backend(backend, device) == "cuda":
            sizes = sizes if sizes.dtype.itemsize == 8 else library.cast(sizes, "int64")
            return spec.shape[0], (sizes, library, library.describe("sizes", sizes))
        sizes = library.to_numpy(sizes).tolist()
    return checked_sizes(sizes), ()


def check_table(shape: tuple[int, ...], has_integers: bool, dtype: Any) -> None:
    if not has_integers:
        raise TypeError(f"sizes has type {dtype}; expected integers")
    if shape[1:] != (2,) or shape[0] > _MOST_LEVELS:
        raise ValueError(f"sizes has shape {shape}; expected (L, 2), for up to {_MOST_LEVELS} levels")


def checked_sizes(sizes: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    if len(sizes) > _MOST_LEVELS or not all(hasattr(size, "__len__") and len(size) == 2 for size in sizes):
        raise ValueError(f"sizes is {sizes!r:.80}; expected (H, W) for each of up to {_MOST_LEVELS} levels")
    return tuple([tuple([whole_number("sizes", side, least=0) for side in size]) for size in sizes])


def checked_points(points: Any) -> tuple[int, ...] | None:
    if points is not None and not hasattr(points, "__len__"):
        raise TypeError(f"points is {points!r}; expected a count for each level")
    return None if points is None else tuple([whole_number("points", count, least=0) for count in points])


def rule_of(method: str, rule: Rule) -> tuple[Rule, float]:
    """What a method samples with, and the `shift` of its `Levels`."""
    if one_of("method", method, METHODS) == "default":
        return rule, 0.5
    if rule != DEFAULT:
        raise ValueError("method is 'discrete', which has its own rule; expected no interpolation or border")
    return checked_rule("nearest", "replicate", 2), 0.0


def _options(points: Any, softmax: Any, method: Any, interpolation: Any, border: Any) -> tuple[Any, ...]:
    return checked_points(points), flag("softmax", softmax), *rule_of(method, checked_rule(interpolation, border, 2))


def count_points(value: Any, locations: Any, weights: Any, levels: int, points: Any) -> tuple[int, ...]:
    """Check the three shapes. Gives each level's points."""
    if len(value) != 4 or not (value[2] and value[3]):
        raise ValueError(f"value has shape {value}; expected (N, V, M, D), with at least one head and one channel")
    if not levels or (points is not None and (len(points) != levels or not sum(points))):
        raise ValueError(f"points is {points}, and sizes has {levels} levels; expected a count for each, and a point")
    each: Any = locations[4] if points is None and len(locations) == 6 and locations[4] else "P"
    taps = (levels, each) if points is None else (sum(points),)
    if locations != (value[0], *locations[1:2], value[2], *taps, 2):
        raise ValueError(
            f"locations has shape {locations}; expected ({value[0]}, Q, {value[2]}, {', '.join(map(str, taps))}, 2): "
            "the value's batch and heads, and (x, y) for each point of each level"
        )
    if weights != locations[:-1]:
        raise ValueError(f"weights has shape {weights}; expected {locations[:-1]}, one value for each location")
    return (each,) * levels if points is None else points


@functools.lru_cache(maxsize=1024)
def check(specs: tuple[Any, ...], sizes: Any, points: Any, softmax: bool, rule: Rule, shift: float) -> Forward:
    """`sizes` is only the number of levels, if they are on the GPU."""
    known = None if isinstance(sizes, int) else sizes
    value, locations, weights = (spec.shape for spec in specs)
    counts = count_points(value, locations, weights, sizes if known is None else len(known), points)
    (batch, pixels, heads, channels), queries = value, locations[1]
    if known is not None and sum(map(math.prod, known)) != pixels:
        raise ValueError(f"sizes is {list(known)}; expected levels whose pixels add up to the value's {pixels}")
    if max(pixels, queries, 2 * heads * sum(counts), *itertools.chain(*known or ())) >= SIDE_LIMIT:
        raise ValueError(f"value and locations are {value} and {locations}; expected under 2**30 a side")
    window = Window((1, pixels), (1, sum(counts)), (0, 0), (0, 0), (0, 0), (1, queries))
    levels, activation = Levels(counts, known, shift), "softmax" if softmax else None
    taps = Taps(rule, batch, window, (2, 1), heads, mask_activation=activation, levels=levels)
    output = Spec.dense((batch, queries, heads * channels), specs[0].dtype)
    return Forward(Operation(taps, heads * channels, sums_taps=True), output)
