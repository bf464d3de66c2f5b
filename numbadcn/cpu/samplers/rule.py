"""The sampling rule as the CPU applies it to one tap of a tile: two graphs, which `rowwise` compiles."""

import functools
import operator
from typing import Any

import numpy as np

from numbadcn.cpu.runtime.rowwise import compile_rowwise
from numbadcn.sampling import corners
from numbadcn.sampling.graph import BOOL, INT32, INT64, REAL
from numbadcn.sampling.taps import Taps
from numbadcn.sampling.tracing import cast, trace

_ZYX = (INT32,) * 3


def count_corners(taps: Taps) -> int:
    """As the kernels take them: deformed samples are blended four corners at a time."""
    return max(taps.corners, 4) if taps.moved else 1


def _kind(taps: Taps) -> Taps:
    """Without what the compiled code gets as arguments."""
    window = taps.window._replace(**dict.fromkeys(taps.window._fields, (1,) * len(taps.window.kernel)))
    return Taps(taps.rule, 0, window, taps.moved, order=taps.order, mask_activation=taps.mask_activation)


@functools.cache
def _locate_code(taps: Taps, item_bytes: int, backward: bool) -> int:
    rule, moved = taps.rule, taps.moved

    def locate(shared: Any, item_at: Any, steps: Any, origins: Any, sizes: Any, offsets: Any, mask: Any) -> Any:
        """Each corner's place, which is its item's plus a step for each index, and its weight."""
        digits, dilation, centre, scale, start, absent = shared
        by_axis = corners.locate(
            rule, moved, taps.order, len(taps.window.kernel), digits, dilation, centre, scale, origins, sizes, offsets
        )
        axes, places, present = list(by_axis.values()), [], []
        for axis, around in by_axis.items():
            low = around.low * steps[axis]
            high = around.high * steps[axis] if rule.remaps else low + steps[axis]
            places.append((low, high)[: 1 + (axis in moved)])
            present.append((around.has_low, around.has_high)[: 1 + (axis in moved)])

        fractions = tuple(by_axis[axis].fraction for axis in sorted(moved))
        mask = 1 / (1 + np.exp(-mask)) if taps.mask_activation == "sigmoid" else mask
        is_nan, spare = corners.is_nan(axes), count_corners(taps) - taps.corners
        weights = corners.weights(rule, np.where(is_nan, np.nan, mask), fractions) + (0.0,) * spare
        # A sample at exactly -1 is outside, but its slope has corners.
        exists = corners.over_corners(operator.and_, True if backward else ~corners.is_outside(axes), present)
        found = corners.over_corners(operator.add, start + item_at, places)
        found = tuple(np.where(*each, absent) for each in zip(exists, found, strict=True)) + (absent,) * spare
        if not backward:
            return found, weights, (), ()
        flags = functools.reduce(operator.or_, exists), is_nan
        return tuple(cast(each, INT32) for each in found), weights, fractions, flags

    shared, offsets = (_ZYX, _ZYX, _ZYX, REAL, INT64, INT64), (REAL,) * len(moved)
    return compile_rowwise(trace("locate", locate, shared, INT64, (INT64,) * 3, _ZYX, _ZYX, offsets, REAL), item_bytes)


@functools.cache
def _slopes_code(taps: Taps, item_bytes: int) -> int:
    moved = taps.moved

    def slopes(scale: Any, dots: Any, fractions: Any, flags: Any, mask: Any) -> Any:
        """The offsets' and the mask's gradients, from each corner's dot product with the sample's gradient."""
        (has_corners, is_nan), (value, by_axis) = flags, corners.value_and_slopes(taps.rule, fractions, dots)

        def settled(gradient: Any) -> Any:
            return np.where(is_nan, np.nan, np.where(has_corners, gradient, 0.0))

        return tuple(settled(by_axis[sorted(moved).index(axis)] * mask * scale) for axis in moved), settled(value)

    kinds = REAL, (REAL,) * taps.corners, (REAL,) * len(moved), (BOOL, BOOL), REAL
    return compile_rowwise(trace("slopes", slopes, *kinds), item_bytes)


def locate_code(taps: Taps, item_bytes: int, backward: bool) -> int:
    """Places are int64, or for the `backward` pass int32, which also gets what `slopes_code` needs."""
    return _locate_code(_kind(taps), item_bytes, backward)


@functools.lru_cache(maxsize=1024)
def slopes_code(taps: Taps, item_bytes: int) -> int:
    return _slopes_code(_kind(taps), item_bytes)
