"""Holds the sizes of a ragged batch's items, and reads them from Paddle's levels of running totals (a LoD)."""

import functools
from collections.abc import Sequence

import numpy as np

from numbadcn.core.arrays import Array, library_of
from numbadcn.core.geometry import SIDE_LIMIT
from numbadcn.core.tables import INDEX_SHIFT, Table

Lod = Sequence[Sequence[int] | Array]  # the levels, each of running totals


def running_totals(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros((1, *counts.shape[1:]), np.int64), counts.cumsum(axis=0)])


class Sizes:
    """`Sizes` holds the (height, width) of each item. Batches of the same sizes share one, and so its table."""

    def __init__(self, sides: np.ndarray) -> None:
        self.sides = sides
        self._strided: dict[tuple[int, ...], Sizes] = {}

    @classmethod
    def checked(cls, sides: np.ndarray) -> "Sizes":
        if (large := np.flatnonzero((sides >= SIDE_LIMIT).any(axis=1))).size:
            raise ValueError(f"item {large[0]} has size {sides[large[0]].tolist()}; expected sides less than 2**30")
        return cls(sides)

    @functools.cached_property  # as are the next, so that `torch.compile` can make sizes without knowing them
    def starts(self) -> np.ndarray:
        """Return the number of each item's first pixel, and then the total."""
        return running_totals(self.sides.prod(axis=1))

    @functools.cached_property
    def pixels(self) -> int:
        return int(self.starts[-1])

    def after(self, stride: tuple[int, ...]) -> "Sizes":
        """Return the sizes of the output of a convolution with this `stride`."""
        if stride == (1, 1):
            return self
        if stride not in self._strided:
            self._strided.setdefault(stride, Sizes(-(-self.sides // stride)))
        return self._strided[stride]

    def equals(self, other: "Sizes") -> bool:
        return self is other or np.array_equal(self.sides, other.sides)

    @functools.cached_property
    def table(self) -> Table:
        """Return a row (first pixel, height, width) for each item, then the item of every 2**INDEX_SHIFT-th pixel."""
        marks = np.arange((self.pixels >> INDEX_SHIFT) + 2) << INDEX_SHIFT
        index = np.searchsorted(self.starts[:-1], marks, side="right") - 1
        return Table(np.concatenate([np.column_stack([self.starts[:-1], self.sides]).ravel(), index]))


def whole_numbers(name: str, values: object) -> np.ndarray:
    """Return nested lists, or an array of any kind, as a NumPy array of int64."""
    try:
        array = np.array(values) if isinstance(values, Sequence | int) else library_of(name, values).to_numpy(values)
    except ValueError:
        raise ValueError(f"{name} has lists of uneven length or depth; expected an array of whole numbers") from None
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} has type {array.dtype}; expected whole numbers")
    return array.astype(np.int64)


def _counts(name: str, level: object) -> np.ndarray:
    totals = whole_numbers(name, level)
    if totals.ndim != 1 or not totals.size:
        raise ValueError(f"{name} has shape {totals.shape}; expected running totals, one more than there are items")
    if totals[0]:
        raise ValueError(f"{name} starts item 0 at {totals[0]}; expected 0")
    if (falls := np.flatnonzero(totals[1:] < totals[:-1])).size:
        item = falls[0]
        raise ValueError(
            f"{name} decreases at item {item}, from {totals[item]} to {totals[item + 1]}; expected running totals"
        )
    return np.diff(totals)


def read_lod(lod: Lod, channels: int, elements: int) -> Sizes:
    """Check a LoD against itself and against the number of `elements` in the data."""
    if not hasattr(lod, "__len__") or len(lod) not in (2, 3):
        raise ValueError("lod is not two or three levels; expected (elements, rows, columns) or (rows, columns)")
    names = [f"lod level {number} ({name})" for number, name in enumerate(("elements", "rows", "columns")[-len(lod) :])]
    counts = list(map(_counts, names, lod))
    for name, level in zip(names, counts, strict=True):
        if len(level) != len(counts[0]):
            raise ValueError(
                f"{name} has {len(level)} items and {names[0]} has {len(counts[0])}; "
                f"expected item {min(len(level), len(counts[0]))} in both or in neither"
            )
    sides = np.column_stack(counts[-2:])
    needs = sides.prod(axis=1, dtype=np.float64) * channels  # floats cannot wrap around
    if len(lod) == 3 and (wrong := np.flatnonzero(counts[0] != needs)).size:
        item = wrong[0]
        raise ValueError(
            f"{names[0]} gives item {item} {counts[0][item]} elements; "
            f"expected {needs[item]:.0f}, for {channels} channels of {sides[item, 0]}x{sides[item, 1]}"
        )
    if needs.sum() != elements:
        ends = needs.cumsum()
        item = min(int(np.searchsorted(ends, elements, side="right")), len(ends) - 1)
        found = f"ends item {item} at element {ends[item]:.0f}" if len(ends) else "has no items"
        levels = names[0] if len(lod) == 3 else f"{names[0]}, with level 1 and {channels} channels,"
        raise ValueError(f"{levels} {found}; expected the items to end with the data, at {elements}")
    return Sizes.checked(sides)
