"""The offsets' and the mask's gradients for one task of a tile, from each corner's dot product with the sample's."""

from typing import NamedTuple

from numbadcn.cpu.runtime.compiler import helper
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, call, convert
from numbadcn.cpu.samplers import corners
from numbadcn.cpu.samplers.corners import FLAGS, FRACTIONS, MASKS, ROW_BYTES, channels_of, move_channels
from numbadcn.cpu.samplers.runs import RUNS_BYTES, Target, list_joined_runs

# After the table of `corners`: a row of dots for each corner, a row for each gradient, and the gradients' runs.
DOTS, _GRADIENTS, _OFFSET_RUNS = (corners.TABLE_BYTES + row * ROW_BYTES for row in (0, 8, 12))
_MASK_RUNS = _OFFSET_RUNS + RUNS_BYTES
TABLE_BYTES = _MASK_RUNS + RUNS_BYTES


class Slopes(NamedTuple):
    code: int  # the address of the rule's compiled derivative, or 0 if neither gradient is asked for
    grad_offset: Target
    grad_mask: Target


@helper
def begin_tile(table: Value, slopes: Value, first: Value, pixels: Value) -> None:
    list_joined_runs(table + _OFFSET_RUNS, slopes.grad_offset, first, pixels)
    list_joined_runs(table + _MASK_RUNS, slopes.grad_mask, first, pixels)


@helper
def store(like: Value, table: Value, slopes: Value, locator: Value, task: Value, pixels: Value) -> None:
    """It follows `corners.locate` for the same task."""
    by_offset, by_mask = table + _GRADIENTS, table + _GRADIENTS + 3 * TILE * bytes_of(like)
    rows = table + DOTS, table + FRACTIONS, table + FLAGS, table + MASKS
    call(slopes.code, (convert(like, locator.scale), rows, by_offset, by_mask, pixels))
    offset_channel, mask_channel = channels_of(locator, task)
    move_channels(like, by_offset, table + _OFFSET_RUNS, slopes.grad_offset.array, offset_channel, locator.axes, True)
    move_channels(like, by_mask, table + _MASK_RUNS, slopes.grad_mask.array, mask_channel, 1, True)
