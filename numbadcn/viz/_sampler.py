"""Holds what a map of outputs and a list of queries have in common. A list counts as a map of one row."""

import itertools
import math
import numbers
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from numbadcn.core.arrays import Array, to_host
from numbadcn.core.specs import Shape
from numbadcn.ops.parameters import check_broadcast
from numbadcn.sampling.rules import Rule
from numbadcn.viz._backdrop import Backdrop
from numbadcn.viz._grid import Reads, Size, checked_index
from numbadcn.viz._paths import Origin

Parameter = Array | float | None  # a rule's, as the operations take it
Tile = tuple[slice, slice]  # some rows and columns of outputs

_TILE_TAPS = 2**15  # a tap takes up to 300 bytes of scratch


class Samples(NamedTuple):
    """Describes the samples (G, taps, P) that P outputs take of one map."""

    reads: Reads
    masks: np.ndarray
    strengths: np.ndarray | float = 1.0  # the relative sizes of the taps' weights
    start: int | None = None  # where the map begins, if the input is one row of maps that lie end to end

    def in_input(self, pixels: np.ndarray) -> np.ndarray:
        """Return where some `pixels` (..., 2) of the map lie in the layer's whole input."""
        if self.start is None:
            return pixels
        numbers = self.start + pixels[..., 0] * self.reads.size[1] + pixels[..., 1]
        return np.stack([np.zeros_like(numbers), numbers], axis=-1)


def outputs_in(tile: Tile) -> np.ndarray:
    """Return a tile's outputs in row order, as (P, 2)."""
    return np.mgrid[tile].reshape(2, -1).T


def over_points(rule: Rule, parameter: Parameter, points: Shape, name: str | None = None) -> np.ndarray | None:
    """Check a rule's parameter as the operations do, and return a copy of it that is broadcast to the `points`."""
    rule.check_parameter(parameter)
    if parameter is None:
        return None
    values = (
        np.array(parameter, np.float64)
        if isinstance(parameter, numbers.Real)
        else to_host("parameter", cast(Array, parameter))
    )
    check_broadcast(values.shape, points, name)
    return np.broadcast_to(values, points)


class Sampler:
    """This is the base of `Layer` and `Queries`."""

    name: str
    offset: np.ndarray
    mask: np.ndarray | None
    groups: int
    writes = False  # whether its taps say where it writes, as those of a transposed convolution do
    _rule: Rule
    _parameter: np.ndarray | None = None  # the rule's, in the shape of `_moves()`
    _words: tuple[str, str]  # for an output and for a group
    _origin: Origin | None = None  # of one that was recorded
    _backdrop: Backdrop | None = None  # likewise

    @property
    def _outputs(self) -> Size:
        """Return the size of the map of outputs."""
        return self._moves().shape[3:5]

    @property
    def _inputs(self) -> Size:
        """Return the size of the whole input, which links lead from."""
        raise NotImplementedError

    def _moves(self) -> np.ndarray:
        """Return the offsets as (N, G, taps, Ho, Wo, 2)."""
        raise NotImplementedError

    def _masks(self) -> np.ndarray:
        """Return the masks, or ones, as (N, G, taps, Ho, Wo)."""
        raise NotImplementedError

    def _samples(self, outputs: np.ndarray, item: int, group: int | None, level: int | None = None) -> list[Samples]:
        """Return the samples that some `outputs` (P, 2) take of each level, or of one."""
        raise NotImplementedError

    def _outside(self, outputs: np.ndarray, item: int) -> np.ndarray:
        """Return whether each tap (G, taps, P) of some outputs reads nothing. Other items' outputs are left out."""
        raise NotImplementedError

    def _tiles(self) -> Iterator[Tile]:
        """Cut the outputs into tiles, so that work on one tile at a time has bounded scratch."""
        (height, width), most = self._outputs, max(_TILE_TAPS // math.prod(self._moves().shape[1:3]), 1)
        rows = max(most // max(width, 1), 1)
        for y, x in itertools.product(range(0, height, rows), range(0, width, most)):
            yield slice(y, min(y + rows, height)), slice(x, min(x + most, width))

    def _pick(self, values: np.ndarray, item: int, group: int | None, tap: int | None = None) -> np.ndarray:
        """Return the (G, taps, ...) that were asked for, of `values` (N, G, taps, ...)."""
        values = values[checked_index("item", item, len(values))]
        if group is not None:
            values = values[checked_index(self._words[1], group, self.groups), None]
        return values if tap is None else values[:, checked_index("tap", tap, values.shape[1]), None]

    def _parameter_at(self, outputs: np.ndarray, item: int, group: int | None) -> np.ndarray | None:
        """Return any parameter of some `outputs` (P, 2), as (G, taps, P, 2)."""
        return None if self._parameter is None else self._pick(self._parameter, item, group)[:, :, *outputs.T]

    def _footprints(self, outputs: np.ndarray, item: int, group: int | None, level: int | None) -> list[np.ndarray]:
        """Return, for each level or for one, the weight that some `outputs` together give each of its pixels."""
        totals = []
        for reads, masks, *_ in self._samples(outputs, item, group, level):
            (pixels, weights), total = reads.corners(), np.zeros(reads.size)
            np.add.at(total, (pixels[..., 0], pixels[..., 1]), np.where(weights == 0, 0, weights * masks[..., None]))
            totals.append(total)
        return totals
