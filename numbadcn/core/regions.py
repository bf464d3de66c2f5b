"""Describes an operation that only moves values as a list of strided copies, as MNN does."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, overload

import numpy as np

from numbadcn.core.lod import whole_numbers
from numbadcn.core.tables import DESTINATION, REGION_FIELDS, SIZE, SOURCE, Table

Triple = tuple[int, int, int]


class Region(NamedTuple):
    """A region is one strided copy, whose offsets and strides count elements.

    For every (a, b, c) below `size`, an element goes from `source_offset + (a, b, c) @ source_strides`
    to `destination_offset + (a, b, c) @ destination_strides`.

    Examples:
        >>> every_other = nd.Region((1, 1, 3), 0, (0, 0, 2), 0, (0, 0, 1))
        >>> nd.raster(np.arange(6.0), [every_other], (3,))
        array([0., 2., 4.])
    """

    size: Triple
    source_offset: int
    source_strides: Triple
    destination_offset: int
    destination_strides: Triple


def _row(number: int, region: object) -> list[int]:
    if not isinstance(region, Region):
        raise TypeError(f"region {number} is a {type(region).__name__}; expected a numbadcn.Region")
    if [np.shape(field) for field in region] != [(3,), (), (3,), (), (3,)]:
        raise ValueError(f"region {number} is {region}; expected three values in its size and in each of its strides")
    return [*region.size, region.source_offset, *region.source_strides, region[3], *region.destination_strides]


class Regions(Sequence[Region]):
    """`Regions` is a list of `Region` that cannot change, so that it is checked and sent to a GPU only once.

    It is made from any iterable of `regions`. Its `swapped()` exchanges the source and the destination of each.

    Examples:
        >>> regions = nd.Regions([nd.Region((1, 1, 3), 0, (0, 0, 2), 0, (0, 0, 1))])
        >>> nd.raster(np.ones(3), regions.swapped(), (6,))
        array([1., 0., 1., 0., 1., 0.])
    """

    def __init__(self, regions: Iterable[Region] = ()) -> None:
        rows = whole_numbers("regions", [_row(*each) for each in enumerate(regions)])
        self._hold(rows.reshape(-1, REGION_FIELDS))

    def _hold(self, rows: np.ndarray) -> "Regions":
        if (wrong := np.flatnonzero((rows[:, SIZE] < 0).any(axis=1))).size:
            raise ValueError(f"region {wrong[0]} has size {rows[wrong[0], SIZE].tolist()}; expected no negative side")
        self._table = Table(rows)
        # In floats, which cannot wrap around: each end's lowest and highest index, with a region that reaches it.
        size = rows[:, SIZE].astype(np.float64)
        moving = np.flatnonzero(size.all(axis=1))
        self._largest = int(size.prod(axis=1).max(initial=0))
        self._extremes: dict[str, list[tuple[int, int]]] = {"source": [], "destination": []}
        for name, end in (("source", rows[moving, SOURCE]), ("destination", rows[moving, DESTINATION])):
            travel = (size[moving] - 1) * end[:, 1:]
            for clip, pick in [(np.minimum, np.argmin), (np.maximum, np.argmax)] if moving.size else []:
                reached = end[:, 0] + clip(travel, 0).sum(axis=1)
                self._extremes[name].append((int(moving[pick(reached)]), int(reached[pick(reached)])))
        return self

    def _check_inside(self, end: str, elements: int) -> None:
        for number, index in self._extremes[end]:
            if not 0 <= index < elements:
                raise ValueError(f"region {number} reaches element {index} of the {end}; expected one of {elements}")

    def swapped(self) -> "Regions":
        """Return the same regions from destination to source. Summing their overlaps gives the adjoint."""
        rows = self._table.host
        return Regions()._hold(np.hstack([rows[:, SIZE], rows[:, DESTINATION], rows[:, SOURCE]]))

    def __len__(self) -> int:
        return len(self._table.host)

    @overload
    def __getitem__(self, index: int) -> Region: ...

    @overload
    def __getitem__(self, index: slice) -> "Regions": ...

    def __getitem__(self, index: int | slice) -> "Region | Regions":
        if isinstance(index, slice):
            return Regions()._hold(self._table.host[index])
        row = tuple(self._table.host[index].tolist())
        return Region(row[SIZE], row[SOURCE][0], row[SOURCE][1:], row[DESTINATION][0], row[DESTINATION][1:])

    def __reduce__(self) -> tuple[object, ...]:
        return Regions, (list(self),)

    def __repr__(self) -> str:
        return f"<{len(self)} regions that move {self._table.host[:, SIZE].prod(axis=1).sum()} elements>"
