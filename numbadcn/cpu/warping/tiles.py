"""Cuts a `Warp`'s outputs into tiles, and finds each tile's part of an operand."""

from typing import NamedTuple

from numba import uint64

from numbadcn.core.geometry import ceil_div
from numbadcn.core.specs import Spec
from numbadcn.cpu.runtime.compiler import helper
from numbadcn.cpu.runtime.memory import KINDS
from numbadcn.cpu.runtime.vectors import Value, convert
from numbadcn.problems.warping import Warp


class Operand(NamedTuple):
    """An operand is an array (N, G, rows, *out), where a row is a channel or a tap. Its strides are in bytes."""

    start: int  # 0 if it is absent
    item: int
    group: int
    row: int
    z: int
    y: int
    x: int
    axis: int  # of points: to the next coordinate. They start at x
    kind: int


ABSENT = Operand(0, 0, 0, 0, 0, 0, 0, 0, 0)


class Tiles(NamedTuple):
    """`Tiles` has the problem's sizes. A tile is some adjacent outputs along x, for one group of one item."""

    groups: int
    channels: int  # of a group
    taps: int
    depth: int
    height: int
    width: int
    length: int  # of a tile
    across: int  # the tiles along x


class Input(NamedTuple):
    """`Input` locates the input as the loops read it. Its strides are in bytes."""

    start: int
    item: int
    group: int
    channel: int
    place: int


class _Tile(NamedTuple):
    item: int
    group: int
    z: int
    y: int
    x: int
    pixels: int


@helper
def tile_at(tiles: Value, number: Value) -> Value:
    line, x = divmod(uint64(number), uint64(tiles.across))
    plane, y = divmod(line, uint64(tiles.height))
    volume, z = divmod(plane, uint64(tiles.depth))
    item, group = divmod(volume, uint64(tiles.groups))
    first = convert(0, x) * tiles.length
    place = convert(0, item), convert(0, group), convert(0, z), convert(0, y)
    return _Tile(place[0], place[1], place[2], place[3], first, min(tiles.width - first, tiles.length))


@helper
def address_of(array: Value, tile: Value, number: Value) -> Value:
    """Return where a tile starts in the row of this `number`."""
    start = array.start + tile.item * array.item + tile.group * array.group + number * array.row
    return start + tile.z * array.z + tile.y * array.y + tile.x * array.x


class Located(NamedTuple):
    """A located array has its address and its spec."""

    start: int
    spec: Spec


class Outputs:
    """An instance describes the operands that have a value at each output, with as many of those along x as can be."""

    def __init__(self, problem: Warp, arrays: list[Located]) -> None:
        self._problem, out_size = problem, problem.operation.taps.window.out_size
        self._rank = len(out_size)
        strides = [self._by_group(each.spec)[3:] for each in arrays]
        self._axes: list[int] = []  # that remain, from x outward
        sides: list[int] = []
        for axis, side in reversed([*enumerate(out_size)]):
            if sides and all(each[axis] == each[self._axes[-1]] * sides[-1] for each in strides):
                sides[-1] *= side
            elif side != 1:
                self._axes, sides = [*self._axes, axis], [*sides, side]
        self._sides = [1] * (3 - len(sides)) + sides[::-1]

    def _by_group(self, spec: Spec) -> tuple[int, ...]:
        """Return an array's strides in bytes, with a query's channels cut into groups."""
        item, channel, *rest = strides = spec.byte_strides
        is_query = len(rest) == self._rank
        return (item, channel * self._problem.operation.group_channels, channel, *rest) if is_query else strides

    def operand(self, array: Located | None, first_item: int = 0) -> Operand:
        """Describe an array from one of its items on."""
        if array is None:
            return ABSENT
        item, group, row, *strides = self._by_group(array.spec)
        start, axis = array.start + first_item * item, sum(strides[self._rank :])
        if self._problem.frame:  # a grid starts with x, and points end with it
            axis = -axis
        else:
            start += axis * (array.spec.shape[-1] - 1)
        z, y, x = (0, 0, 0, *(strides[each] for each in self._axes[::-1]))[-3:]
        return Operand(start, item, group, row, z, y, x, axis, KINDS[array.spec.dtype])

    def tiles(self, length: int) -> Tiles:
        """Return the tiles of so many outputs."""
        operation, (depth, height, width) = self._problem.operation, self._sides
        counts = operation.taps.groups, operation.group_channels, operation.taps.total
        return Tiles(*counts, depth, height, width, length, ceil_div(width, length))
