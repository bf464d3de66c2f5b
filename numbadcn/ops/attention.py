"""Declares deformable attention, in which each query sums a few samples from each level of a pyramid."""

import itertools
import math
from collections.abc import Sequence

from numbadcn.core.arrays import Array, ArrayT, Native, library_of
from numbadcn.core.arrays.base import INTEGER, GpuLibrary
from numbadcn.core.geometry import SIDE_LIMIT, Window, whole_number
from numbadcn.core.settings import one_of
from numbadcn.core.specs import Shape, Spec
from numbadcn.core.tables import Table
from numbadcn.ops.backends import chosen_backend
from numbadcn.ops.checks import flag
from numbadcn.ops.declaration import Arguments, declared, run
from numbadcn.ops.gradients import backward_of
from numbadcn.ops.views import Viewed, viewed
from numbadcn.problems import Forward, Operands, Operation
from numbadcn.sampling.rules import DEFAULT, Borders, Interpolations, Rule, checked_rule
from numbadcn.sampling.taps import Levels, Taps

METHODS = "default", "discrete"
_MOST_LEVELS = 128


def _take_sizes(given: dict[str, Native], options: Arguments, backend: str | None) -> dict[str, Table]:
    """Read the levels' sizes. If that would take a wait, make them an operand, and keep only their count."""
    if isinstance(sizes := options["sizes"], Spec) or not isinstance(sizes, list | tuple):
        library = library_of("sizes", sizes)
        spec = library.describe("sizes", sizes)
        device = library_of("value", given["input"]).outline("value", given["input"]).device
        check_table(spec.shape, spec.dtype == INTEGER, spec.dtype)
        if isinstance(sizes, Spec):
            given["sizes"], options["sizes"] = sizes._replace(device=device), int(spec.shape[0])
            return {}
        if (
            isinstance(library, GpuLibrary)
            and device is not None
            and spec.device == device
            and chosen_backend(backend, device) == "cuda"
        ):
            given["sizes"], options["sizes"] = (
                sizes if sizes.dtype.itemsize == 8 else library.cast(sizes, "int64"),
                spec.shape[0],
            )
            return {}
        if not library.has_values(sizes):
            raise TypeError(
                "sizes is being traced; expected a list, or an array that is not an argument of the jitted function"
            )
        sizes = library.to_numpy(sizes).tolist()
    options["sizes"] = checked_sizes(sizes)
    return {}


def check_table(shape: tuple[int, ...], has_integers: bool, dtype: object) -> None:
    if not has_integers:
        raise TypeError(f"sizes has type {dtype}; expected integers")
    if shape[1:] != (2,) or shape[0] > _MOST_LEVELS:
        raise ValueError(f"sizes has shape {shape}; expected (L, 2), for up to {_MOST_LEVELS} levels")


def checked_sizes(sizes: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    if len(sizes) > _MOST_LEVELS or not all(hasattr(size, "__len__") and len(size) == 2 for size in sizes):
        raise ValueError(f"sizes is {sizes!r:.80}; expected (H, W) for each of up to {_MOST_LEVELS} levels")
    return tuple([tuple([whole_number("sizes", side, least=0) for side in size]) for size in sizes])


def checked_points(points: Sequence[int] | None) -> tuple[int, ...] | None:
    if points is not None and not hasattr(points, "__len__"):
        raise TypeError(f"points is {points!r}; expected a count for each level")
    return None if points is None else tuple([whole_number("points", count, least=0) for count in points])


def rule_of(method: str, rule: Rule) -> tuple[Rule, float]:
    """Return the rule that a method samples with, and the `shift` of its `Levels`."""
    if one_of("method", method, METHODS) == "default":
        return rule, 0.5
    if rule != DEFAULT:
        raise ValueError("method is 'discrete', which has its own rule; expected no interpolation or border")
    return checked_rule("nearest", "replicate", 2), 0.0


def count_points(value: Shape, locations: Shape, weights: Shape, levels: int, points: Shape | None) -> tuple[int, ...]:
    """Check the three shapes, and return each level's number of points."""
    if len(value) != 4 or not (value[2] and value[3]):
        raise ValueError(f"value has shape {value}; expected (N, V, M, D), with at least one head and one channel")
    if not levels or (points is not None and (len(points) != levels or not sum(points))):
        raise ValueError(f"points is {points}, and sizes has {levels} levels; expected a count for each, and a point")
    each = locations[4] if points is None and len(locations) == 6 and locations[4] else "P"
    taps = (levels, each) if points is None else (sum(points),)
    if locations != (value[0], *locations[1:2], value[2], *taps, 2):
        raise ValueError(
            f"locations has shape {locations}; expected ({value[0]}, Q, {value[2]}, {', '.join(map(str, taps))}, 2): "
            "the value's batch and heads, and (x, y) for each point of each level"
        )
    if weights != locations[:-1]:
        raise ValueError(f"weights has shape {weights}; expected {locations[:-1]}, one value for each location")
    return (int(each),) * levels if points is None else points


def _check(
    given: Operands[Spec],
    sizes: tuple[Shape, ...] | int,
    points: Sequence[int] | None,
    softmax: bool,
    method: str,
    interpolation: Interpolations,
    border: Borders,
) -> Viewed:
    """Check attention, and state it as DCNv3 from one row of pixels to one row of queries."""
    known, (value, locations, weights) = None if isinstance(sizes, int) else sizes, (spec.shape for spec in given[:3])
    rule, shift = rule_of(method, checked_rule(interpolation, border, 2))
    counts = count_points(
        value, locations, weights, sizes if isinstance(sizes, int) else len(sizes), checked_points(points)
    )
    (batch, pixels, heads, channels), queries = value, locations[1]
    if known is not None and sum(map(math.prod, known)) != pixels:
        raise ValueError(f"sizes is {list(known)}; expected levels whose pixels add up to the value's {pixels}")
    if max(pixels, queries, 2 * heads * sum(counts), *itertools.chain(*known or ())) >= SIDE_LIMIT:
        raise ValueError(f"value and locations are {value} and {locations}; expected under 2**30 a side")
    window = Window((1, pixels), (1, sum(counts)), (0, 0), (0, 0), (0, 0), (1, queries))
    levels, activation = Levels(counts, known, shift), "softmax" if flag("softmax", softmax) else None
    taps = Taps(rule, batch, window, (2, 1), heads, mask_activation=activation, levels=levels)
    problem = Forward(
        Operation(taps, heads * channels, sums_taps=True),
        Spec.dense((batch, 1, queries, heads * channels), given.input.dtype),
    )
    image, offset, mask = ((batch, 1, shape[1], math.prod(shape[2:])) for shape in (value, locations, weights))
    seen = viewed(given, input=image, offset=offset, mask=mask)
    seen = seen._replace(sizes=given.sizes and given.sizes._replace(dtype="float64"))  # as wide as its int64
    return Viewed(problem, seen, (batch, queries, heads * channels))


@declared(_check, {"value": "input", "locations": "offset", "weights": "mask"}, rank=4, intake=_take_sizes)
def deform_attention(
    value: ArrayT,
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
    parameter: Array | float | None = None,
) -> ArrayT:
    """Apply Deformable DETR's operator. For each query and head, it sums weighted samples from L levels of a pyramid.

    Args:
        value: (N, V, M, D). It has the levels' pixels end to end, each level in row order, with M heads of D channels.
        sizes: The (H, W) of each of up to 128 levels, as a list or an integer array. One on the GPU is read there,
            and gives NaN if the levels do not add up to V.
        locations: P points for each query, head and level, (N, Q, M, L, P, 2), as (x, y). 0 and 1 are a level's
            outer edges, so a point lies at `location * size - 0.5` in pixels.
        weights: A factor for each point, (N, Q, M, L, P).
        points: A count of points for each level, as in D-FINE. `locations` and `weights` then have one axis of all
            the points in place of L and P.
        softmax: Whether the weights are logits. The kernel then takes a softmax over each head's points.
        method: "discrete" is RT-DETRv2's. It reads pixel `floor(location * size + 0.5)`, kept inside the level, and
            the locations' gradient is zero.
        interpolation: As in `deform_conv2d`, as are `border` and `backend`. One for each axis is (y, x). Under no
            border does a sample read another level.
        parameter: The interpolation's, if it has one: a number, or an array that broadcasts to `locations`, as (x, y).

    Returns:
        The result, (N, Q, M * D), which is contiguous.

    Examples:
        >>> value, locations = np.ones((1, 8 * 8 + 4 * 4, 2, 16)), np.full((1, 5, 2, 2, 4, 2), 0.5)
        >>> nd.deform_attention(value, [(8, 8), (4, 4)], locations, np.zeros((1, 5, 2, 2, 4)), softmax=True).shape
        (1, 5, 32)
    """
    return run(deform_attention, locals())


deform_attention_backward = backward_of(deform_attention)
