"""Reads a rule's parameter for a sample, and stores its gradient. Both are in the type of the sums.

For a rule that has none, these functions give empty tuples and do nothing, so they add no instruction to a kernel.
"""

from typing import NamedTuple

import numba
from numba import cuda

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.kernels.instructions import elements
from numbadcn.cuda.kernels.lowering import Function, Value, device, table_row
from numbadcn.cuda.kernels.samplers.indexing import channel_of, pixel_address
from numbadcn.sampling.rules import Rule


class ParameterCode(NamedTuple):
    """Each function takes the parameter's `Moves`, a pixel that `place` understands, the offset group and the tap."""

    read: Function  # gives a tuple with a value for each moved axis, in the array's order
    store: Function  # also takes a sample's slopes, of which the parameter's follow the offsets', and their factor


@device
def _read_nothing(parameter: Value, pixel: Value, group: Value, tap: Value) -> Value:
    return ()


@device
def _store_nothing(gradient: Value, pixel: Value, group: Value, tap: Value, slopes: Value, factor: Value) -> None:
    pass


def build(rule: Rule, axes: int, kind: str, place: Function = pixel_address) -> ParameterCode:
    """Return the code for so many moved `axes`. `place(array, pixel)` gives the address of a pixel's first value."""
    if not rule.has_parameter:
        return ParameterCode(_read_nothing, _store_nothing)
    real, load, store_value, take = (
        getattr(numba, kind),
        elements.load(kind, kind),
        elements.store(kind),
        table_row(axes),
    )
    size = ITEM_BYTES[kind]

    @device
    def read(parameter: Value, pixel: Value, group: Value, tap: Value) -> Value:
        at, values = (
            place(parameter.array, pixel) + channel_of(parameter, group, tap) * size,
            cuda.local.array(axes, real),
        )
        for axis in range(axes):
            values[axis] = load(at + axis * parameter.axis * size)
        return take(values, 0)

    @device
    def store(gradient: Value, pixel: Value, group: Value, tap: Value, slopes: Value, factor: Value) -> None:
        if gradient.array.start:
            at = place(gradient.array, pixel) + channel_of(gradient, group, tap) * size
            for axis in range(axes):
                store_value(at + axis * gradient.axis * size, slopes[1 + axes + axis] * factor)

    return ParameterCode(read, store)
