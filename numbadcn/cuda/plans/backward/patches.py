"""Plans the input's gradient for wide groups in half precision: a list of samples for each patch, and their sums."""

import math
from collections.abc import Iterator

from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.cuda.plans import Choices
from numbadcn.cuda.plans.chunks import Chunks, Numbering
from numbadcn.cuda.plans.finishing import copy_from_rows
from numbadcn.cuda.plans.layout import in_rows
from numbadcn.cuda.records.backward import (
    ENTRY_BYTES,
    PATCH_BYTES,
    STRETCH,
    THREADS,
    Collecting,
    Columns,
    Lists,
    Order,
    Rows,
    Samples,
)
from numbadcn.cuda.records.indexing import Divisor
from numbadcn.cuda.runtime.program import Clear, Kernel, Launch, View

_LEAST_CHANNELS = 32  # of an offset group
_MOST_PIXEL_SAMPLES = 16  # for each pixel of the input. With more, a scatter sums most of them in registers
_WARPS = 4  # in a block of `collect`
_RESIDENT = {1: 7, 2: 4}  # blocks on a multiprocessor, by the vectors of channels that a lane takes
# Nanoseconds on an H100, beside a scatter: what is saved on each byte of the columns and of the input's gradient; and
# what is lost on each sample, and on the launches.
_COLUMN_BYTE_NS, _GRADIENT_BYTE_NS, _SAMPLE_NS, _LAUNCHES_NS = 0.0004, 0.0016, 0.037, 6000


def can_sum(chunks: Chunks, gradient: View) -> bool:
    """Return whether `collect` can sum a layer's `gradient`, at some size of input."""
    wide = gradient.item_bytes == 2 and chunks.width == 8 and chunks.operation.group_channels >= _LEAST_CHANNELS
    return wide and (chunks.corners.is_image or chunks.corners.in_levels)


def choices(collects: bool) -> Choices:
    """Return the answers to `Card.select` under which such a layer `collects`, or else scatters."""
    return {("patches", (False, True)): collects, ("whole items", (0, 1)): 1}


def suits(chunks: Chunks, gradient: View) -> bool:
    if not can_sum(chunks, gradient):
        return False
    operation = chunks.operation
    samples = chunks.output.pixels * operation.taps.total * chunks.corners.cells.total
    saved_ns = samples * operation.taps.groups * (2 * operation.group_channels * _COLUMN_BYTE_NS - _SAMPLE_NS)
    pays = saved_ns + gradient.nbytes * _GRADIENT_BYTE_NS > _LAUNCHES_NS
    return chunks.card.select("patches", pays and samples <= _MOST_PIXEL_SAMPLES * gradient.pixels)


class Patches:
    """Plans `collect` in the place of a `Scatter`, where each slice of the batch is one chunk."""

    def __init__(self, chunks: Chunks, gradient: View) -> None:
        operation, self._card, self._corners = chunks.operation, chunks.card, chunks.corners
        self._groups, self._slices = operation.taps.groups, ceil_div(operation.group_channels, 64)
        self._pixel_entries = 4 * self._corners.cells.total * operation.taps.total * self._groups  # at most
        self._in_place, self._row_bytes = in_rows(gradient), 2 * operation.channels
        stretch_bytes = STRETCH * ENTRY_BYTES + self._slices * PATCH_BYTES + 4
        self.output_bytes = ceil_div(self._pixel_entries * stretch_bytes, STRETCH)
        self.pixel_bytes = 2 * self._groups + self._row_bytes * (not self._in_place)

    def begin(self, chunks: Chunks, gradient: View) -> None:
        scratch, capacity = chunks.scratch, chunks.chunk_pixels * self._pixel_entries
        self._width = 4 if self._corners.in_levels else gradient.shape[-1]  # levels differ, so a patch is a run of 16
        bins, stretches = round_up(2 * self._count(chunks.slice_pixels), 256), ceil_div(capacity, STRETCH)
        order = Order(scratch.take(4 * bins + 4), bins, scratch.take(capacity * ENTRY_BYTES), capacity)
        arrays = scratch.take(4 * stretches), scratch.take(stretches * self._slices * PATCH_BYTES)
        self._lists = Lists(order, *arrays, 0, Divisor.of(self._width), Divisor.of(ceil_div(self._width, 4)))
        self._copy = None if self._in_place else scratch.take(chunks.slice_pixels * self._row_bytes)

    def _count(self, pixels: int) -> int:
        """Return how many patches so many `pixels` have, in all the offset groups."""
        return ceil_div(pixels, 4 * self._width) * ceil_div(self._width, 4) * self._groups

    def input_chunks(self, gradient: View) -> Iterator[View]:
        self._rows = Rows(self._copy or gradient.start, self._row_bytes)
        self._lists = self._lists._replace(pixels=gradient.pixels)
        yield gradient

    def clear(self, gradient: View) -> Clear:
        return Clear(self._lists.order.counts, 4 * self._lists.order.bins + 4)

    def launch(self, samples: Samples, pixels: Numbering, columns: Columns) -> list[Launch]:
        lists, corners = self._lists, self._corners
        count = math.prod(map(round_up, (pixels.total, samples.taps.value), corners.runs)) * corners.cells.total
        grid, arguments = (ceil_div(count, THREADS), self._groups), (samples, pixels, columns, lists)
        kernel = Kernel("backward.list_samples", (corners,))
        counting, writing = (Launch(kernel, grid, (THREADS, 1), (*arguments, writes)) for writes in (0, 1))
        starts = Launch(Kernel("backward.count_earlier"), (lists.order.bins // 256, 1), (32, 1), (lists.order,))
        vectors = min(ceil_div(samples.group_channels, 32), 2)
        config = corners.dtype, vectors, self._card.capability == 75
        kernel = Kernel("backward.collect", config, (32 * _WARPS, _RESIDENT[vectors]))
        patches, steps = self._count(lists.pixels), [counting, starts, writing]
        for takes_stretches, warps in (1, ceil_div(pixels.total * self._pixel_entries, STRETCH)), (0, patches):
            shares = Collecting(
                takes_stretches, patches, samples.groups, samples.group_channels, Divisor.of(self._slices)
            )
            grid = ceil_div(warps * self._slices, _WARPS), 1
            steps.append(Launch(kernel, grid, (32 * _WARPS, 1), (lists, columns, self._rows, shares)))
        return steps

    def finish(self, gradient: View) -> list[Launch]:
        return [] if self._in_place else [copy_from_rows(self._card, self._rows.start, self._row_bytes, gradient)]
