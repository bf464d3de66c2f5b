"""Shares out a warp's outputs among teams of threads, and orders the blocks that take them."""

from typing import cast

from numbadcn.core.geometry import ceil_div
from numbadcn.core.specs import Shape
from numbadcn.cuda.records.indexing import Divisor, Pixels, number_pixels
from numbadcn.cuda.records.warping import Walk
from numbadcn.cuda.runtime.program import Card, Pointer, View
from numbadcn.problems import Operation

_RUN = 4  # outputs
_MOST_CHANNELS = 4  # of a group. With more, a run's rows would leave L1 before the next one reads them
_LEAST_RUNS = 8  # in the output's height, as the last may be part empty
_LEAST_RUNNING = 2048  # outputs on a multiprocessor
_TALL_BLOCKS = 32  # of a strip


def run_for(operation: Operation, card: Card) -> int:
    """Return how many outputs a team takes in turn. With few channels, much of its work is to find the first."""
    taps = operation.taps
    is_tall = len(taps.window.out_size) > 1 and taps.window.out_size[-2] >= _LEAST_RUNS * _RUN
    is_many = taps.items * taps.item_pixels[1] >= _LEAST_RUNNING * card.multiprocessors
    return _RUN if operation.group_channels <= _MOST_CHANNELS and is_tall and is_many else 1


def walk(outputs: Shape, run: int, strip_width: int, teams: int) -> Walk:
    """Return the walk over `outputs` of shape (N, D, H, W), for blocks of so many `teams`.

    Tiles are numbered down strips. Where those are tall, blocks go across them, and so meet whole rows of memory.
    """
    items, depth, height, width = outputs
    rows = ceil_div(height, run)
    runs = number_pixels(View(Pointer(0), (items, 1, depth, rows, width), (), "float32"), True, strip_width)
    is_tall = rows * strip_width >= _TALL_BLOCKS * teams
    columns = items * depth * ceil_div(width, strip_width) if is_tall else 1
    return Walk(cast(Pixels, runs), height, Divisor.of(columns), ceil_div(ceil_div(runs.total, teams), columns))
