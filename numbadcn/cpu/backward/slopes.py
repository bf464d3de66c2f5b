"""Finds the gradients of a task's offsets, mask and parameter, from each corner's dot with the sample's gradient."""

from typing import NamedTuple

from numbadcn.cpu.runtime.compiler import helper
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, call, convert, pointer
from numbadcn.cpu.samplers import corners
from numbadcn.cpu.samplers.corners import FLAGS, FRACTIONS, MASKS, ROW_BYTES, Moves, move_channels
from numbadcn.cpu.samplers.rule import MOST_CELL_CORNERS
from numbadcn.cpu.samplers.runs import RUNS_BYTES, item_row, list_joined_runs

# After the table of `corners`: a row of dots for each corner, a row for each gradient, and the gradients' runs.
DOTS, _GRADIENTS, _OFFSET_RUNS = (
    corners.TABLE_BYTES + row * ROW_BYTES for row in (0, MOST_CELL_CORNERS, MOST_CELL_CORNERS + 7)
)
_MASK_RUNS, _PARAMETER_RUNS, TABLE_BYTES = (_OFFSET_RUNS + count * RUNS_BYTES for count in (1, 2, 3))


class Slopes(NamedTuple):
    code: int  # the address of the rule's compiled derivative, or 0 if none of these is asked for
    grad_offset: Moves
    grad_mask: Moves
    grad_parameter: Moves


@helper
def begin_tile(table: Value, slopes: Value, first: Value, pixels: Value) -> None:
    list_joined_runs(table + _OFFSET_RUNS, slopes.grad_offset.target, first, pixels)
    list_joined_runs(table + _MASK_RUNS, slopes.grad_mask.target, first, pixels)
    list_joined_runs(table + _PARAMETER_RUNS, slopes.grad_parameter.target, first, pixels)


@helper
def add(like: Value, table: Value, slopes: Value, locator: Value, cell: Value, pixels: Value) -> None:
    """Add one cell's part to the task's gradients, from its dots. Call it after `corners.locate` for that cell."""
    rows = table + DOTS, table + FRACTIONS, table + FLAGS, table + MASKS, table + _GRADIENTS
    call(slopes.code, (convert(like, locator.scale), cell, rows, table + _GRADIENTS, pixels))


@helper
def store(like: Value, table: Value, slopes: Value, locator: Value, group: Value, tap: Value) -> None:
    by_mask, by_offset = table + _GRADIENTS, table + _GRADIENTS + TILE * bytes_of(like)
    if locator.levels:
        (_, height, width), slopes_at = item_row(locator.levels, tap), pointer(like, by_offset)
        for pixel in range(TILE):
            slopes_at[pixel] *= convert(like, width)
            slopes_at[TILE + pixel] *= convert(like, height)
    move_channels(like, by_offset, table + _OFFSET_RUNS, slopes.grad_offset, group, tap, locator.axes, True)
    move_channels(like, by_mask, table + _MASK_RUNS, slopes.grad_mask, group, tap, 1, True)
    if slopes.grad_parameter.target.array.kind:
        rows = by_offset + locator.axes * TILE * bytes_of(like)
        move_channels(like, rows, table + _PARAMETER_RUNS, slopes.grad_parameter, group, tap, locator.axes, True)
