"""The gradients of any convolution, a slice of the batch and a chunk of its output at a time."""

import itertools
import math

import numpy as np

from numbadcn._geometry import ceil_div, round_up
from numbadcn._problem import Backward, Wanted, sum_type
from numbadcn._settings import get_num_threads
from numbadcn.cpu import backward_kernels as kernels
from numbadcn.cpu.backward_kernels import PIECE_BYTES, Chunk, Rows
from numbadcn.cpu.corners import TABLE_BYTES, Samples
from numbadcn.cpu.memory import Strided, aligned
from numbadcn.cpu.product import PANEL_BYTES
from numbadcn.cpu.runs import RUNS_BYTES, Target, item_cuts
from numbadcn.cpu.threads import threads_for
from numbadcn.cpu.vectors import ROWS, TILE

CHUNK_BYTES = 3 * 2**18  # of a chunk's buffers, for each thread and three more
SLICE_BYTES = 8 * 2**20  # of a slice's copy of the input, and of its gradient's sums
_MOST_CHUNK_BYTES = 64 * 2**20
_BUNDLE_CHANNELS = 16
_COPY_COST, _CORNER_COST, _CHANNEL_COST = 30, 150, 6  # in multiply-adds


def _array(like: np.number, *shape: int) -> np.ndarray:
    return aligned(math.prod(shape) * like.itemsize).view(like.dtype).reshape(shape)


class _Buffers:
    """A chunk's memory, and the weights and their gradient as matrices in the order of the columns."""

    def __init__(self, problem: Backward, like: np.floating, pixels: int) -> None:
        wanted, taps, size = problem.outputs, problem.window.taps, like.itemsize
        self.problem, self.like, bundles = problem, like, problem.bundles(_BUNDLE_CHANNELS)
        self.spreads, self.gathers = any(wanted[:3]), bool(wanted.weight)
        channels, filters, corners = problem.channels // bundles, problem.filters // bundles, 2 ** len(problem.moved)
        tap_bytes = size * round_up(channels, 16 if channels > 48 else 8 if channels > 12 else 4 if channels > 2 else 1)
        bundle_bytes = round_up(tap_bytes * taps, PANEL_BYTES if problem.product else 1)
        row_bytes = round_up(bundles * bundle_bytes, PANEL_BYTES) * (self.spreads or self.gathers)
        tasks, panel = (
            taps * problem.offset_groups * bool(row_bytes),
            (row_bytes // PANEL_BYTES, TILE, PANEL_BYTES // size),
        )

        tile_bytes = TILE * (2 * row_bytes + tasks * corners * (4 + size) + problem.filters * size)
        room = min(CHUNK_BYTES * (get_num_threads() + 3), _MOST_CHUNK_BYTES)
        self.tiles = min(max(room // tile_bytes, 1), ceil_div(pixels, TILE))
        self.grads = _array(like, self.tiles, problem.filters + ROWS, TILE)
        self.columns = _array(like, self.tiles, *panel)
        self.grad_columns = _array(like, self.tiles, *panel) if self.spreads else self.columns
        self.weights = _array(like, 2, panel[0] * bool(problem.product), round_up(filters, ROWS), panel[2])
        self.corners = [_array(kind, self.tiles, tasks, corners, TILE) for kind in (np.int32(0), like)]
        self.reach = np.empty((self.tiles * tasks, 2), np.int64)
        self.chunk = Chunk(  # type: ignore[call-arg]
            *(0, 0, self.grads.ctypes.data, self.grads.strides[0]),
            *(self.grad_columns.ctypes.data, self.columns.ctypes.data, row_bytes),
            *(bundles, bundle_bytes, tap_bytes, channels, filters, self.weights.shape[2]),
            *(array.ctypes.data for array in (*self.corners, self.reach)),
            *(corners, taps, tasks, problem.channels // problem.offset_groups),
        )
        # What is multiplied and then dropped could be subnormal, and so slow.
        self.grads[:, problem.filters :] = 0
        if bundle_bytes > channels * taps * size or not self.spreads:
            self.columns[...] = 0

    def move_weights(self, weight: np.ndarray, stores: bool) -> None:
        """Read the weights, or store their gradient."""
        flat = weight.reshape(*weight.shape[:2], 1, -1)
        arguments = (
            self.like,
            self.chunk,
            self.weights[int(stores)].ctypes.data,
            Strided.of(flat),
            weight.shape[1],
            stores,
        )
        kernels.move_weights.spread(arguments, len(weight), _COPY_COST * weight[0].size, self.chunk.bundle_bytes)

    def work(self, pixels: range, samples: Samples, image: Rows, sums: Rows, fresh: bool) -> None:
        """Do one chunk."""
        problem, like = self.problem, self.like
        chunk, count = self.chunk._replace(first_pixel=pixels.start, pixels=len(pixels)), len(pixels)
        tiles, panels = ceil_div(count, TILE), chunk.bundles * chunk.bundle_bytes // PANEL_BYTES
        panel_cost = count * chunk.bundle_filters * PANEL_BYTES // like.itemsize
        task_cost = min(count, TILE) * chunk.corners * (_CORNER_COST + _CHANNEL_COST * chunk.group_channels)

        arguments = like, chunk, samples.output, problem.filters
        kernels.read_grads.spread(arguments, tiles, _COPY_COST * TILE * problem.filters, RUNS_BYTES)
        if not problem.product:
            for number, first in enumerate(range(0, problem.filters, self.columns.shape[-1])):
                rows = self.grads[:, first : min(first + self.columns.shape[-1], problem.filters)]
                self.grad_columns[:, number, :, : rows.shape[1]] = rows.swapaxes(1, 2)
        elif self.spreads:
            kernels.multiply.spread((like, chunk, self.weights[0].ctypes.data, False, True), panels, panel_cost)
        kernels.resample.spread(
            (like, chunk, samples, image), tiles * chunk.tasks, 2 * task_cost, PIECE_BYTES + TABLE_BYTES
        )
        if self.gathers:
            kernels.multiply.spread((like, chunk, self.weights[1].ctypes.data, True, fresh), panels, panel_cost)
        if sums.pixel_bytes:
            reach, cost = self.reach[: tiles * chunk.tasks], tiles * chunk.tasks * task_cost
            least, greatest, bands = int(reach[:, 0].min()), int(reach[:, 1].max()), threads_for(cost)
            if least <= greatest:
                kernels.scatter.spread(
                    (like, chunk, sums, (least, (greatest - least) // bands + 1)), bands, cost / bands, PIECE_BYTES
                )


def _in_rows(array: np.ndarray, like: np.floating) -> bool:
    return array.ndim > 1 and array.dtype == like.dtype and np.moveaxis(array, 1, -1).flags.c_contiguous


class _Relay:
    """An array as rows, a slice at a time: in place, or else in a copy."""

    def __init__(self, array: np.ndarray | None, target: Target, like: np.floating, channels: int, most: int) -> None:
        self._target, self._like = target, like
        self._copy = None if array is None or _in_rows(array, like) else _array(like, most, channels)
        self._rows = Rows(target.array.start, 0 if array is None else channels * like.itemsize)

    def rows(self, pixels: range) -> Rows:
        """From the slice's first pixel on."""
        own = self._rows.start + pixels.start * self._rows.pixel_bytes
        return self._rows._replace(start=own if self._copy is None else self._copy.ctypes.data)

    def clear(self, pixels: range) -> None:
        if self._copy is not None:
            self._copy[: len(pixels)] = 0

    def move(self, pixels: range, stores: bool) -> None:
        if self._copy is not None:
            arguments = self._like, self.rows(pixels), self._target, pixels.start, stores
            kernels.relay.spread(arguments, len(pixels), _COPY_COST * self._copy.shape[1], RUNS_BYTES)


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Backward, outputs: Wanted, *arrays: np.ndarray) -> None:
    given, grad, tables = Wanted(*arrays[:5]), arrays[5], arrays[6:]
    if not (grad.size and problem.channels and any(problem.outputs)):
        for output in outputs:
            if output is not None:
                output[...] = 0
        return
    like, window, channels, items = (
        np.dtype(sum_type(grad.dtype.name)).type(0),
        problem.window,
        problem.channels,
        problem.items,
    )
    if not problem.product:
        given, grad = (
            given._replace(input=outputs.input),
            grad.reshape(*grad.shape[:2], *window.out_size[5 - outputs.input.ndim :]),
        )

    def target(array: np.ndarray | None, channels: int = 0, table: int = 1) -> Target:
        if array is None:
            return Target(Strided.of(None), (1, 1, 2**40))
        return Target.of_ragged(array, channels, tables[table], items) if tables else Target.of(array)

    # Kernels write their own type or half precision.
    written = [
        each if each is None or each.itemsize in (2, like.itemsize) else np.empty_like(each, like.dtype)
        for each in outputs[1:4]
    ]
    flat = grad.ndim < 5
    moved = 0, int(flat), sum(1 << axis for axis in problem.moved), len(problem.moved)
    image = target(given.input, channels, 0)
    samples = Samples(
        image, target(grad, problem.filters), *map(target, (*given[1:3], *written[:2])), *moved, *window[1:5]
    )  # type: ignore[call-arg, arg-type]
    if tables:
        starts, out_starts = (
            np.append(table[: 3 * items : 3], end) for table, end in zip(tables, problem.ragged, strict=True)
        )
    else:
        starts, out_starts = (np.arange(items + 1) * math.prod(array.shape[2:]) for array in (given.input, grad))
    cuts = item_cuts(starts, SLICE_BYTES // (channels * like.itemsize))

    buffers, most = _Buffers(problem, like, int(np.diff(out_starts[cuts]).max())), int(np.diff(starts[cuts]).max())
    reader = _Relay(given.input if any(problem.outputs[1:4]) else None, image, like, channels, most)
    writer = _Relay(outputs.input, target(outputs.input, channels, 0), like, channels, most)
    if problem.product and buffers.spreads:
        buffers.move_weights(given.weight, stores=False)
    if outputs.input is not None and _in_rows(outputs.input, like):
        outputs.input[...] = 0

    step, bias = buffers.tiles * TILE, []
    for cut in itertools.pairwise(cuts):
        inputs, pixels = range(*starts[[*cut]].tolist()), range(*out_starts[[*cut]].tolist())
        reader.move(inputs, stores=False)
        writer.clear(inputs)
        for first in range(0, len(pixels), step):
            part = pixels[first : first + step]
            buffers.work(
                part,
                samples._replace(skipped=inputs.start),
                reader.rows(inputs),
                writer.rows(inputs),
                fresh=not part.start,
            )
            if outputs.bias is not None:
                bias.append(buffers.grads[: ceil_div(len(part), TILE), : problem.filters].sum(axis=2))
        writer.move(inputs, stores=True)

    if outputs.weight is not None:
        buffers.move_weights(written[2], stores=True)
    for output, values in zip(outputs[1:4], written, strict=True):
        if output is not values:
            output[...] = values
    if outputs.bias is not None:
        outputs.bias[...] = np.concatenate(bias).sum(axis=0, dtype=np.float64)
