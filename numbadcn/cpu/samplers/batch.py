"""A problem's arrays as the general sampler takes them: a slice of the batch at a time, with pixels as rows."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numbadcn._problem import Backward, Operands
from numbadcn.cpu.runtime.memory import Strided, aligned, fill
from numbadcn.cpu.runtime.threads import COPY_COST, Kernel, threads_for
from numbadcn.cpu.runtime.vectors import TILE, Value, bytes_of, convert
from numbadcn.cpu.samplers.corners import Samples
from numbadcn.cpu.samplers.runs import RUNS_BYTES, Target, item_cuts, list_runs, load, store


def new_array(like: np.number, *shape: int) -> np.ndarray:
    return aligned(math.prod(shape) * like.itemsize).view(like.dtype).reshape(shape)


def count_corners(problem: Backward) -> int:
    """Deformed samples are blended four corners at a time."""
    return max(2 ** len(problem.moved), 4) if problem.moved else 1


class Rows(NamedTuple):
    """A slice of an array, with a row of channels for each pixel."""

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
    """The pixels of some whole items."""

    inputs: range
    outputs: range


class PixelRows:
    """An input, or its gradient, as rows: in place, or else in a copy of one slice."""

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
        """The parts of a slice that the copy holds in turn. There is at least one."""
        step = len(self._rows)
        return [pixels[at : at + step] for at in range(0, len(pixels), step)] if pixels and step else [pixels]

    def _of(self, pixels: range) -> np.ndarray:
        return self._rows[pixels.start : pixels.stop] if self._in_place else self._rows[: len(pixels)]

    def rows(self, pixels: range) -> Rows:
        return Rows(self._of(pixels).ctypes.data, self._rows.shape[1] * self._like.itemsize)

    def clear(self, pixels: range) -> None:
        cost = COPY_COST * self._rows.shape[1]
        if threads_for(len(pixels) * cost) > 1:
            _clear.parallel_for((self._like, self.rows(pixels)), len(pixels), cost)
        else:  # a small problem need not wait for the kernel to compile
            self._of(pixels)[...] = 0

    def move(self, pixels: range, stores: bool) -> None:
        if not self._in_place:
            arguments = self._like, self.rows(pixels), self._target, pixels.start, stores
            _repack.parallel_for(arguments, len(pixels), COPY_COST * self._rows.shape[1], RUNS_BYTES)


class Batch:
    """The input's rows take about `slice_bytes` in each of the `slices`."""

    def __init__(
        self,
        problem: Backward,
        like: np.floating,
        given: Operands,
        output: np.ndarray,
        tables: Sequence[np.ndarray],
        slice_bytes: int,
    ) -> None:
        self._problem, self._like, self._given, self._output, self._tables = problem, like, given, output, tables
        if tables:
            starts = [
                np.append(table[: 3 * problem.items : 3], end)
                for table, end in zip(tables, problem.ragged, strict=True)
            ]
        else:
            starts = [np.arange(problem.items + 1) * math.prod(array.shape[2:]) for array in (given.input, output)]
        cuts = item_cuts(starts[0], slice_bytes // (problem.channels * like.itemsize))
        inputs, outputs = (itertools.starmap(range, itertools.pairwise(each[cuts].tolist())) for each in starts)
        self.slices = list(map(Slice, inputs, outputs))

    def _target(self, array: np.ndarray | None, channels: int, table: int = 1) -> Target:
        if array is None:
            return Target(Strided.of(None), (1, 1, 2**40))
        return (
            Target.of_ragged(array, channels, self._tables[table], self._problem.items)
            if self._tables
            else Target.of(array)
        )

    def pixel_rows(self, array: np.ndarray | None, pixels: int | None = None) -> PixelRows:
        """A copy holds so many `pixels`, or else the largest slice."""
        channels = self._problem.channels
        pixels = max(len(each.inputs) for each in self.slices) if pixels is None else pixels
        return PixelRows(array, self._target(array, channels, table=0), self._like, channels, pixels)

    def samples(self, grad_offset: np.ndarray | None = None, grad_mask: np.ndarray | None = None) -> Samples:
        problem, given, spread = self._problem, self._given, self._problem.spread
        counts = [problem.offset_groups * step for step in problem.group_steps] * 2
        moves = map(self._target, (given.offset, given.mask, grad_offset, grad_mask), counts)
        axes = int(self._output.ndim < 5), sum(1 << axis for axis in problem.moved), len(problem.moved)
        taps = problem.taps, problem.group_steps, bool(spread), problem.skipped_tap, problem.centre
        fields: Any = *moves, 0, *axes, *taps, spread.scale if spread else 1.0, *problem.window[1:5]
        return Samples(
            self._target(given.input, problem.channels, table=0), self._target(self._output, problem.filters), *fields
        )
