"""Gives a problem's arrays to the general sampler, a slice of the batch at a time, with pixels as rows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numbadcn.cpu.runtime.memory import aligned, fill
from numbadcn.cpu.runtime.threads import COPY_COST, Kernel, threads_for
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, convert
from numbadcn.cpu.samplers.corners import Moves, SampleMoves
from numbadcn.cpu.samplers.layout import Image
from numbadcn.cpu.samplers.runs import RUNS_BYTES, Target, item_cuts, list_runs, load, store
from numbadcn.problems import Operation


def new_array(like: np.number, *shape: int) -> np.ndarray:
    return aligned(math.prod(shape) * like.itemsize).view(like.dtype).reshape(shape)


class Rows(NamedTuple):
    """`Rows` locates a slice of an array that is stored with a row of channels for each pixel."""

    start: int
    pixel_bytes: int


@Kernel
def _repack(
    like: Value, rows: Value, array: Value, skipped: Value, stores: Value, runs: Value, first: Value, stop: Value
) -> None:
    """Copy pixels from an array to `rows`, or back if it `stores`."""
    channels = rows.pixel_bytes // bytes_of(like)
    for start in range(skipped + first, skipped + stop, TILE):
        list_runs(runs, array, start, min(TILE, skipped + stop - start))
        at = rows.start + (start - skipped) * rows.pixel_bytes
        if stores:
            store(like, runs, array.array, (0, 1, channels), at, rows.pixel_bytes)
        else:
            load(like, runs, array.array, channels, at, rows.pixel_bytes, False)


@Kernel
def _clear(like: Value, rows: Value, _: Value, first: Value, stop: Value) -> None:
    count = (stop - first) * rows.pixel_bytes // bytes_of(like)
    fill(like, rows.start + first * rows.pixel_bytes, count, convert(like, 0))


class Slice(NamedTuple):
    """A slice is the input and output pixels of some whole items."""

    inputs: range
    outputs: range


class PixelRows:
    """`PixelRows` gives an input, or its gradient, as rows: in place, or else in a copy of one slice."""

    def __init__(self, array: np.ndarray | None, target: Target, like: np.floating, channels: int, most: int) -> None:
        self._target, self._like, self._in_place = target, like, True
        self._rows = np.empty((0, 0), like.dtype)
        if array is not None:
            self._in_place = (
                array.ndim > 1 and array.dtype == like.dtype and np.moveaxis(array, 1, -1).flags.c_contiguous
            )
            self._rows = (
                np.moveaxis(array, 1, -1).reshape(-1, channels) if self._in_place else new_array(like, most, channels)
            )

    @property
    def copy_bytes(self) -> int:
        return 0 if self._in_place else self._rows.nbytes

    def input_chunks(self, pixels: range) -> list[range]:
        """Return the parts of a slice that the copy holds in turn. There is at least one."""
        step = len(self._rows)
        return [pixels[at : at + step] for at in range(0, len(pixels), step)] if pixels and step else [pixels]

    def values(self, pixels: range) -> np.ndarray:
        """Return the rows that hold these pixels, as an array (pixels, channels)."""
        return self._rows[pixels.start : pixels.stop] if self._in_place else self._rows[: len(pixels)]

    def rows(self, pixels: range) -> Rows:
        return Rows(self.values(pixels).ctypes.data, self._rows.shape[1] * self._like.itemsize)

    def clear(self, pixels: range) -> None:
        cost = COPY_COST * self._rows.shape[1]
        if threads_for(len(pixels) * cost) > 1:
            _clear.parallel_for((self._like, self.rows(pixels)), len(pixels), cost)
        else:  # a small problem need not wait for the kernel to compile
            self.values(pixels)[...] = 0

    def move(self, pixels: range, stores: bool) -> None:
        if not self._in_place:
            arguments = self._like, self.rows(pixels), self._target, pixels.start, stores
            _repack.parallel_for(arguments, len(pixels), COPY_COST * self._rows.shape[1], RUNS_BYTES)


class Batch:
    """A batch cuts an operation's arrays, dense or ragged, into `slices` of about `slice_bytes` of input each."""

    def __init__(
        self,
        operation: Operation,
        like: np.floating,
        image: np.ndarray,
        output: np.ndarray,
        tables: Sequence[np.ndarray],
        slice_bytes: int,
    ) -> None:
        self._taps, self._channels, self._like, self._tables = operation.taps, operation.channels, like, tables
        self._image, self.output, items = image, self._target(output, operation.filters), operation.taps.items
        if tables:
            ends = zip(tables, operation.taps.ragged, strict=True)
            starts = [np.append(table[: 3 * items : 3], end) for table, end in ends]
        else:
            starts = [np.arange(items + 1) * math.prod(array.shape[2:]) for array in (image, output)]
        cuts = item_cuts(starts[0], slice_bytes // (operation.channels * like.itemsize))
        inputs, outputs = (itertools.starmap(range, itertools.pairwise(each[cuts].tolist())) for each in starts)
        self.slices = list(map(Slice, inputs, outputs))

    def _target(self, array: np.ndarray | None, channels: int, table: int = 1) -> Target:
        if array is None or not self._tables:
            return Target.of(array)
        return Target.of_ragged(array, channels, self._tables[table], self._taps.items)

    def moves(self, offset: np.ndarray | None, mask: np.ndarray | None, parameter: np.ndarray | None) -> SampleMoves:
        """Return the offsets, the mask and the parameter, or their gradients, as a kernel takes them."""
        if not self._tables:
            return Moves.of(self._taps, offset, mask, parameter)
        offset_steps, mask_steps = self._taps.move_steps
        offsets = Moves(self._target(offset, self._taps.groups * offset_steps.group), offset_steps)
        masks = Moves(self._target(mask, self._taps.groups * mask_steps.group), mask_steps)
        return offsets, masks, Moves.of_points(parameter)

    def pixel_rows(self, array: np.ndarray | None, pixels: int) -> PixelRows:
        """Return the input, or its gradient, as rows. Any copy holds so many `pixels`."""
        return PixelRows(array, self._target(array, self._channels, table=0), self._like, self._channels, pixels)

    def ragged_images(self) -> Iterator[tuple[Image, range]]:
        """Yield each slice of a ragged input as a sampler reads it, with its output pixels."""
        reader = self.pixel_rows(self._image, max(len(each.inputs) for each in self.slices))
        for inputs, outputs in self.slices:
            if outputs:
                reader.move(inputs, stores=False)
                start, pixel_bytes = reader.rows(inputs)
                yield Image(start - inputs.start * pixel_bytes, 0, 0, 0, 0, pixel_bytes, self._channels), outputs
