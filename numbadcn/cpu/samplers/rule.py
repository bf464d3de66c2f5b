"""Writes the sampling rule for one tap of a tile as two graphs, which `rowwise` compiles."""

import functools
import operator
from typing import Any

import numpy as np

from numbadcn.core.geometry import round_up
from numbadcn.cpu.runtime.rowwise import compile_rowwise
from numbadcn.cpu.samplers.separable import MOST_STRIPS, strips_and_columns
from numbadcn.sampling import corners
from numbadcn.sampling.corners import Cells
from numbadcn.sampling.graph import BOOL, INT32, INT64, REAL
from numbadcn.sampling.taps import Taps
from numbadcn.sampling.tracing import cast, trace

MOST_CELL_CORNERS = 16
_MOST_RULES = 128  # whose code is kept
_ZYX = (INT32,) * 3


def is_separable(taps: Taps, backward: bool) -> bool:
    """Return whether a pass blends along each axis in turn, and so takes strips and columns in place of corners."""
    return not backward and taps.rule.is_wide(taps.moved)


def cells_of(taps: Taps, backward: bool = True) -> Cells:
    """Return the cells in which a pass takes a sample's corners."""
    most = MOST_STRIPS * taps.rule.widths(taps.moved)[2] if is_separable(taps, backward) else MOST_CELL_CORNERS
    return Cells.of_at_most(most, taps.rule, taps.moved)


def count_corners(taps: Taps, backward: bool = True) -> int:
    """Return the corners of a cell as the kernels take them: deformed samples are blended four corners at a time."""
    return round_up(cells_of(taps, backward).corners, 4) if taps.moved else 1


def _kind(taps: Taps) -> Taps:
    """Return `taps` without the sizes that compiled code gets as arguments, so that layers share that code."""
    window = taps.window._replace(**dict.fromkeys(taps.window._fields, (1,) * len(taps.window.kernel)))
    return Taps(taps.rule, 0, window, taps.moved, order=taps.order, mask_activation=taps.mask_activation)


@functools.lru_cache(maxsize=2 * _MOST_RULES)  # for each pass
def _locate_code(taps: Taps, item_bytes: int, backward: bool) -> int:
    rule, moved, cells = taps.rule, taps.moved, cells_of(taps, backward)

    def locate(shared: Any, item_at: Any, steps: Any, origins: Any, sizes: Any, offsets: Any, mask: Any) -> Any:
        """Return the place and weight of each corner of a cell. A place is its item's, plus a step for each index."""
        digits, dilation, centre, scale, start, absent, cell = shared
        by_axis = corners.locate(
            rule, moved, taps.order, len(taps.window.kernel), digits, dilation, centre, scale, origins, sizes, offsets
        )
        axes, places, present = list(by_axis.values()), [], []
        mask = 1 / (1 + np.exp(-mask)) if taps.mask_activation == "sigmoid" else mask
        factor = np.where(is_nan := corners.is_nan(axes), np.nan, mask)
        if is_separable(taps, backward):
            parts = [(cells.part(cell, axis, around), steps[axis]) for axis, around in by_axis.items()]
            return *strips_and_columns(parts, start + item_at, factor, ~corners.is_outside(axes), absent), (), ()
        for axis, around in by_axis.items():
            own = cells.part(cell, axis, around)
            places.append([own.indices[0] * steps[axis]])
            for index in own.indices[1:]:
                places[-1].append(index * steps[axis] if rule.remaps else places[-1][-1] + steps[axis])
            present.append(own.inside)

        fractions = corners.fractions_of(moved, by_axis, offsets)
        spare = count_corners(taps) - cells.corners
        weights = cells.weights(cell, factor, fractions) + (0.0,) * spare
        # A sample at exactly -1 is outside, but its slope has corners.
        exists = corners.over_corners(operator.and_, True if backward else ~corners.is_outside(axes), present)
        found = corners.over_corners(operator.add, start + item_at, places)
        found = tuple(np.where(*each, absent) for each in zip(exists, found, strict=True)) + (absent,) * spare
        if not backward:
            return found, weights, (), ()
        flags = functools.reduce(operator.or_, exists), is_nan
        return tuple(cast(each, INT32) for each in found), weights, fractions, flags

    shared, offsets = (_ZYX, _ZYX, _ZYX, REAL, INT64, INT64, INT32), (REAL,) * cells.variables
    return compile_rowwise(trace("locate", locate, shared, INT64, (INT64,) * 3, _ZYX, _ZYX, offsets, REAL), item_bytes)


@functools.lru_cache(maxsize=_MOST_RULES)
def _slopes_code(taps: Taps, item_bytes: int) -> int:
    moved, cells = len(taps.moved), cells_of(taps)

    def slopes(shared: Any, dots: Any, fractions: Any, flags: Any, mask: Any, earlier: Any) -> Any:
        """Return the gradients of the mask, the offsets and any parameter, from each corner's dot product."""
        (scale, cell), (has_corners, is_nan) = shared, flags
        value, *by_axis = cells.value_and_slopes(cell, fractions, dots)
        masked = [slope * mask * scale for slope in by_axis[:moved]] + [slope * mask for slope in by_axis[moved:]]
        found = [np.where(is_nan, np.nan, np.where(has_corners, each, 0.0)) for each in (value, *masked)]
        sums = (np.where(cell == 0, own, own + before) for own, before in zip(found, earlier, strict=True))
        return (tuple(sums if cells.total > 1 else found),)

    variables = (REAL,) * cells.variables
    kinds = (REAL, INT32), (REAL,) * cells.corners, variables, (BOOL, BOOL), REAL, (REAL, *variables)
    return compile_rowwise(trace("slopes", slopes, *kinds), item_bytes)


def locate_code(taps: Taps, item_bytes: int, backward: bool) -> int:
    """Return the address of code that finds corners: in int64, or if `backward` in int32 and with their fractions."""
    return _locate_code(_kind(taps), item_bytes, backward)


@functools.lru_cache(maxsize=_MOST_RULES)
def slopes_code(taps: Taps, item_bytes: int) -> int:
    return _slopes_code(_kind(taps), item_bytes)
