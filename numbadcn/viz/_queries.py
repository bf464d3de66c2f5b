"""Describes layers whose outputs are a list and not a map: attention's queries, RoI pooling's boxes, and points."""

import copy
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from numbadcn.core.arrays import Array, library_of, to_host
from numbadcn.ops import attention
from numbadcn.sampling.rules import DEFAULT, Borders, Interpolations, Rule, checked_rule
from numbadcn.viz._grid import Reads, Size, checked_index, rescale
from numbadcn.viz._sampler import Parameter, Sampler, Samples, over_points


class Queries(Sampler):
    """Holds where each of Q queries reads, with M heads of T taps. `record` and the `..._layer` functions make one.

    Attributes:
        offset: (N, Q, M, T, 2): (dy, dx) from each tap's reference point, in its level's pixels.
        mask: (N, Q, M, T): the weights, after any softmax; or `None`.
        sizes: Each level's (H, W).
        levels: (T,): each tap's level.
        centres: (N, Q, 2): where each query lies, as (y, x) from 0 to 1. NaN for a box of another item.
        boxes: (N, Q, 4): top, left, bottom and right, from 0 to 1; or `None`.
    """

    def __init__(
        self,
        name: str,
        words: tuple[str, str],
        sizes: Sequence[Size],
        levels: np.ndarray,
        references: np.ndarray,
        offset: np.ndarray,
        mask: np.ndarray | None,
        boxes: np.ndarray | None = None,
        rule: Rule = DEFAULT,
        shift: float = 0.5,
        parameter: np.ndarray | None = None,
    ) -> None:
        """Take `references` (N, Q, L or T, 2) in the units of `centres`, and the `words` for a query and a head.

        Any `parameter` of the rule has the shape of the `offset`.
        """
        self._parameter = None if parameter is None else np.moveaxis(parameter, 1, 3)[:, :, :, None]
        self.name, self.offset, self.mask, self.boxes = str(name), offset, mask, boxes
        self.sizes, self.levels, self.groups = list(sizes), levels, offset.shape[2]
        self.centres = references.mean(axis=2)
        self._words, self._references, self._rule, self._shift = words, references, rule, shift
        self._reference_of = levels if references.shape[2] == len(sizes) else np.arange(len(levels))

    def __repr__(self) -> str:
        items, queries, heads, taps, _ = self.offset.shape
        counts = f"{queries} {self._words[0]}(s), {heads} {self._words[1]}(s) of {taps} taps, {items} item(s)"
        return f"<Queries {self.name!r}: {counts}, on {', '.join('{}x{}'.format(*size) for size in self.sizes)}>"

    @property
    def input_size(self) -> Size:
        """Return the size of the largest level."""
        return max(self.sizes, key=math.prod)

    def points(self) -> np.ndarray:
        """Return where every tap reads, in its level's pixels, as (N, Q, M, T, 2) of (y, x)."""
        return self._plain(self._references)[:, :, None] + self.offset

    def footprint(self, query: int, *, item: int = 0, group: int | None = None) -> list[np.ndarray]:
        """Return the weight that one `query` gives each pixel of each level, under the layer's rule and mask.

        It is the sum over the taps, and over the heads if `group` is None.
        """
        return self._footprints(self._checked_outputs(query, item), item, group, None)

    @property
    def _inputs(self) -> Size:
        return 1, sum(map(math.prod, self.sizes))

    def _after(self, size: Size | None) -> "Queries":
        """Return a copy. Unlike a `Layer`'s, the sizes of its levels are never left open."""
        return copy.copy(self)

    def _plain(self, references: np.ndarray) -> np.ndarray:
        return references[..., self._reference_of, :] * np.array(self.sizes, np.float64)[self.levels] - self._shift

    def _moves(self) -> np.ndarray:
        return np.moveaxis(self.offset, 1, 3)[:, :, :, None]

    def _masks(self) -> np.ndarray:
        masks = np.broadcast_to(np.float32(1), self.offset.shape[:-1]) if self.mask is None else self.mask
        return np.moveaxis(masks, 1, 3)[:, :, :, None]

    def _placed(self, outputs: np.ndarray, item: int, group: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the plain points (T, P, 2), moved ones (M, T, P, 2) and masks (M, T, P) of outputs (P, 2)."""
        moves, masks = (
            self._pick(each, item, group)[:, :, 0, outputs[:, 1]] for each in (self._moves(), self._masks())
        )
        plain = self._plain(self._references[item, outputs[:, 1]]).swapaxes(0, 1)
        return plain, plain + moves, masks

    def _samples(self, outputs: np.ndarray, item: int, group: int | None, level: int | None = None) -> list[Samples]:
        (_, points, masks), found = self._placed(outputs, item, group), []
        parameter = self._parameter_at(outputs, item, group)
        for at in range(len(self.sizes)) if level is None else [checked_index("level", level, len(self.sizes))]:
            taps, start = self.levels == at, sum(map(math.prod, self.sizes[:at]))
            reads = Reads(
                self._rule, points[:, taps], self.sizes[at], None if parameter is None else parameter[:, taps]
            )
            found.append(Samples(reads, masks[:, taps], start=start))
        return found

    def _reads_nothing(self, outputs: np.ndarray, item: int, group: int | None) -> np.ndarray:
        """Return whether each tap (M, T, P) of some outputs reads nothing of its level."""
        return np.concatenate([each.reads.is_outside() for each in self._samples(outputs, item, group)], axis=1)

    def _outside(self, outputs: np.ndarray, item: int) -> np.ndarray:
        return self._reads_nothing(outputs[~np.isnan(self.centres[item, outputs[:, 1]]).any(axis=-1)], item, None)

    def _checked_outputs(self, queries: ArrayLike, item: int) -> np.ndarray:
        word, item = self._words[0], checked_index("item", item, len(self.offset))
        listed = [checked_index(word, each, self.offset.shape[1]) for each in np.atleast_1d(queries).tolist()]
        if not listed:
            raise ValueError(f"{word} is empty; expected a number, or several")
        for each in listed:
            owners = np.flatnonzero(~np.isnan(self.centres[:, each, 0]))
            if owners.size and np.isnan(self.centres[item, each]).all():
                raise ValueError(f"{word} {each} is not in item {item}; expected item={owners[0]}")
        return np.array([(0, each) for each in listed])

    def _marks(self, outputs: np.ndarray, item: int, group: int | None, level: int | None) -> list[np.ndarray]:
        """Return what is drawn of some queries, as `Layer._marks` does, with every level stretched to `input_size`."""
        taps = slice(None) if level is None else self.levels == checked_index("level", level, len(self.sizes))
        (plain, moved, masks), sides = self._placed(outputs, item, group), np.array(self.sizes)[self.levels, None]
        places = (rescale(np.broadcast_to(each, moved.shape), sides, self.input_size) for each in (plain, moved))
        return [each[:, taps] for each in (*places, masks, self._reads_nothing(outputs, item, group))]


def level_sizes(sizes: Array | Sequence[Sequence[int]]) -> tuple[Size, ...]:
    listed = sizes if isinstance(sizes, list | tuple) else library_of("sizes", sizes).to_numpy(sizes).tolist()
    return attention.checked_sizes(listed)


def own_pixels(sizes: Sequence[Size]) -> np.ndarray:
    """Return the centres of all the levels' pixels, end to end, as (x, y) from 0 to 1."""
    return np.concatenate([(np.indices(size).reshape(2, -1).T + 0.5) / size for size in sizes])[:, ::-1]


def fits_as_reference(shape: Sequence[int], items: int, queries: int, levels: int) -> bool:
    return tuple(shape) in set(itertools.product((1, items), [queries], (1, levels), (2, 4)))


def attention_layer(
    sizes: Array | Sequence[Sequence[int]],
    locations: Array,
    weights: Array,
    reference_points: Array | None = None,
    *,
    points: Sequence[int] | None = None,
    softmax: bool = False,
    method: str = "default",
    name: str = "",
    interpolation: Interpolations = "linear",
    border: Borders = "zeros",
    parameter: Parameter = None,
) -> Queries:
    """Return the `Queries` of a call of `deform_attention`.

    The arguments that are not listed here are those of `deform_attention`.

    Args:
        sizes: The (H, W) of each of L levels.
        locations: P points for each of Q queries, M heads and L levels, (N, Q, M, L, P, 2), as (x, y) from 0 to 1.
        weights: (N, Q, M, L, P).
        reference_points: (N, Q, L or 1, 2 or 4), as `MSDeformAttn` takes them. Without them, a query's is its own
            pixel if there is a query for each, and else the mean of its locations.
        name: What views call the layer.

    Examples:
        >>> locations, logits = np.random.rand(1, 5, 2, 2, 4, 2), np.zeros((1, 5, 2, 2, 4))
        >>> nd.viz.attention_layer([(8, 8), (4, 4)], locations, logits, softmax=True).points().shape
        (1, 5, 2, 8, 2)
    """
    sides, places, masks = level_sizes(sizes), to_host("locations", locations), to_host("weights", weights)
    items, queries, heads = (*places.shape, 1, 1, 1)[:3]
    points = attention.checked_points(points)
    counts = attention.count_points((items, 0, heads, 1), places.shape, masks.shape, len(sides), points)
    levels = np.repeat(np.arange(len(sides)), counts)
    places = places.reshape(items, queries, heads, len(levels), 2)
    masks = masks.reshape(items, queries, heads, len(levels))
    if reference_points is not None:
        given = to_host("reference_points", reference_points)
        if not fits_as_reference(given.shape, items, queries, len(sides)):
            raise ValueError(
                f"reference_points has shape {given.shape}; expected ({items}, {queries}, {len(sides)} or 1, 2 or 4)"
            )
    elif queries == sum(map(math.prod, sides)):
        given = own_pixels(sides)[None, :, None].astype(places.dtype)
    else:
        given = places.mean(axis=(2, 3))[:, :, None]
    given = np.broadcast_to(given, (items, queries, len(sides), given.shape[3]))
    references, halves = given[..., 1::-1], given[:, :, 0, :1:-1] / 2
    boxes = np.concatenate([references[:, :, 0] - halves, references[:, :, 0] + halves], -1) if halves.size else None
    with np.errstate(invalid="ignore", over="ignore"):
        offset = (places[..., ::-1] - references[:, :, None, levels]) * np.array(sides, places.dtype)[levels]
        masks = special.softmax(masks, axis=-1) if softmax and masks.size else masks
    rule, shift = attention.rule_of(method, checked_rule(interpolation, border, 2))
    values = over_points(rule, parameter, tuple(locations.shape), "locations")
    values = None if values is None else values.reshape(offset.shape)[..., ::-1]
    return Queries(name, ("query", "head"), sides, levels, references, offset, masks, boxes, rule, shift, values)
