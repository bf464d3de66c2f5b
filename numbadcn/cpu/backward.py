"""The gradients of any convolution, a slice of the batch and a chunk of its output at a time."""

import itertools
import math

import numpy as np

from numbadcn._geometry import ceil_div, round_up
from numbadcn._problem import Backward, Wanted, sum_type
from numbadcn._settings import get_num_threads
from numbadcn.cpu import backward_kernels as kernels
from numbadcn.cpu.backward_kernels import Chunk, Rows
from numbadcn.cpu.corners import TABLE_BYTES, Samples
from numbadcn.cpu.memory import Strided, aligned
from numbadcn.cpu.product import PANEL_BYTES
from numbadcn.cpu.runs import RUNS_BYTES, Target, item_cuts
from numbadcn.cpu.threads import threads_for
from numbadcn.cpu.vectors import ROWS, TILE

CHUNK_BYTES = 2**20  # of a chunk's buffers, for each thread and three more
SLICE_BYTES = 8 * 2**20  # of a slice's copy of the input, and of its gradient's sums
_MOST_CHUNK_BYTES = 64 * 2**20
_BUNDLE_CHANNELS = 16
_COPY_COST, _CORNER_COST, _CHANNEL_COST = 30, 150, 6  # in multiply-adds


def _array(like: np.floating, *shape: int) -> np.ndarray:
    return aligned(math.prod(shape) * like.itemsize).view(like.dtype).reshape(shape)


class _Buffers:
    """A chunk's memory, and the weights and their gradient as matrices in the order of the columns."""

    def __init__(self, problem: Backward, like: np.floating, pixels: int) -> None:
        wanted, taps, size = problem.outputs, problem.window.taps, like.itemsize
        self.problem, self.like, bundles = problem, like, problem.bundles(_BUNDLE_CHANNELS)
        self.spreads, self.gathers = any(wanted[:3]), bool(wanted.weight)
        channels, filters, corners = problem.channels // bundles, problem.filters // bundles, 2 ** len(problem.moved)
        bundle_bytes = round_up(channels * taps * size, PANEL_BYTES if problem.product else 1)
        row_bytes = round_up(bundles * bundle_bytes, 64) | 64  # odd, so that rows fall in different sets
        tasks = taps * problem.offset_groups if self.spreads or self.gathers else 0

        pixel_bytes = (self.spreads + self.gathers) * row_bytes
        tile = max(min(_MOST_CHUNK_BYTES // max(pixel_bytes, 1) // ROWS * ROWS, TILE), ROWS)
        tile_bytes = tile * pixel_bytes + TILE * (tasks * corners * (8 + size) + problem.filters * size)
        room = min(CHUNK_BYTES * (get_num_threads() + 3), _MOST_CHUNK_BYTES)
        self.tiles = min(max(room // tile_bytes, 1), ceil_div(pixels, tile))

        self.grads = _array(like, self.tiles, problem.filters + ROWS, TILE)
        self.grad_columns = _array(like, self.tiles * tile * self.spreads, row_bytes // size)
        self.columns = _array(like, self.tiles * tile * self.gathers, row_bytes // size)
        self.weights = _array(like, filters * self.spreads * bool(problem.product), row_bytes // size)
        self.grad_weights = _array(like, round_up(filters, ROWS) * self.gathers, row_bytes // size)
        self.numbers, self.reach = _array(np.int64(0), self.tiles, tasks, corners, TILE), np.empty((self.tiles * tasks, 2), np.int64)  # type: ignore[arg-type]
        self.factors = _array(like, *self.numbers.shape)
        columns = (array.ctypes.data if array.size else 0 for array in (self.grad_columns, self.columns))
        tables = (array.ctypes.data for array in (self.numbers, self.factors, self.reach))
        self.chunk = Chunk(  # type: ignore[call-arg]
            *(0, 0, tile, self.grads.ctypes.data, self.grads.strides[0], *columns, row_bytes),
            *(bundles, bundle_bytes, channels, filters, *tables, corners, taps, tasks),
            problem.channels // problem.offset_groups,
        )

        # Padding is multiplied too, and stray subnormal values would be slow.
        self.grads[:, problem.filters :] = 0
        for matrix in (self.columns, self.weights):
            self._by_bundle(matrix)[..., channels * taps :] = 0

    def _by_bundle(self, matrix: np.ndarray) -> np.ndarray:
        width = self.chunk.bundle_bytes // self.like.itemsize
        return matrix[:, : self.chunk.bundles * width].reshape(len(matrix), self.chunk.bundles, width)

    def _blocks(self, matrix: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Views of one shape: the matrix's entries that are weights, and the weights."""
        chunk, channels, kernel = self.chunk, weight.shape[1], weight.shape[2:]
        count = chunk.bundle_channels // channels  # of weight groups in a bundle
        entries = self._by_bundle(matrix[: chunk.bundle_filters])[..., : chunk.bundle_channels * chunk.taps]
        entries = entries.reshape(count, -1, chunk.bundles, *kernel, count, channels)
        return np.einsum("gob...gc->bgoc...", entries), weight.reshape(chunk.bundles, count, -1, channels, *kernel)

    def read_weights(self, weight: np.ndarray) -> None:
        if self.chunk.bundle_channels > weight.shape[1]:
            self.weights[...] = 0
        np.copyto(*self._blocks(self.weights, weight), casting="unsafe")

    def store_weights(self, gradient: np.ndarray) -> None:
        np.copyto(*self._blocks(self.grad_weights, gradient)[::-1], casting="unsafe")

    def work(self, pixels: range, samples: Samples, image: Rows, sums: Rows, fresh: bool) -> None:
        """Do one chunk."""
        problem, like = self.problem, self.like
        chunk, count = self.chunk._replace(first_pixel=pixels.start, pixels=len(pixels)), len(pixels)
        tiles, panels = ceil_div(count, chunk.tile), chunk.bundles * chunk.bundle_bytes // PANEL_BYTES
        panel_cost = count * chunk.bundle_filters * PANEL_BYTES // like.itemsize
        task_cost = min(count, chunk.tile) * chunk.corners * (_CORNER_COST + _CHANNEL_COST * chunk.group_channels)

        arguments = like, chunk, samples.output, problem.filters
        kernels.read_grads.spread(arguments, tiles, _COPY_COST * TILE * problem.filters, RUNS_BYTES)
        if not problem.product:
            rows = self.grad_columns.reshape(self.tiles, chunk.tile, -1)
            rows[:tiles, :, : problem.filters] = self.grads[:tiles, : problem.filters, : chunk.tile].swapaxes(1, 2)
        elif self.spreads:
            kernels.multiply.spread((like, chunk, self.weights.ctypes.data, False, True), panels, panel_cost)
        kernels.resample.spread((like, chunk, samples, image), tiles * chunk.tasks, 2 * task_cost, TABLE_BYTES)
        if self.gathers:
            kernels.multiply.spread((like, chunk, self.grad_weights.ctypes.data, True, fresh), panels, panel_cost)
        if sums.pixel_bytes:
            reach, cost = self.reach[: tiles * chunk.tasks], tiles * chunk.tasks * task_cost
            least, greatest, bands = int(reach[:, 0].min()), int(reach[:, 1].max()), threads_for(cost)
            if least <= greatest:
                kernels.scatter.spread((like, chunk, sums, (least, (greatest - least) // bands + 1)), bands, cost / bands)


def _in_rows(array: np.ndarray, like: np.floating) -> bool:
    return array.ndim > 1 and array.dtype == like.dtype and np.moveaxis(array, 1, -1).flags.c_contiguous


class _Relay:
    """An array as rows, a slice at a time: in place, or else in a copy."""

    def __init__(self, array: np.ndarray | None, target: Target, like: np.floating, channels: int, most: int) -> None:
        self._target, self._like = target, like
        self._copy = None if array is None or _in_rows(array, like) else _array(like, most, channels)
        self._rows = Rows(target.array.start, 0 if array is None else channels * like.itemsize)

    def rows(self, pixels: range) -> Rows:
        if self._copy is None:
            return self._rows
        return self._rows._replace(start=self._copy.ctypes.data - pixels.start * self._rows.pixel_bytes)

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
    if not grad.size or not any(problem.outputs):
        for output in outputs:
            if output is not None:
                output[...] = 0
        return
    like, window, channels, items = np.dtype(sum_type(grad.dtype.name)).type(0), problem.window, problem.channels, problem.items
    if not problem.product:
        given, grad = given._replace(input=outputs.input), grad.reshape(*grad.shape[:2], *window.out_size)

    def target(array: np.ndarray | None, channels: int = 0, table: int = 1) -> Target:
        if array is None:
            return Target(Strided.of(None), (1, 1, 2**40))
        return Target.of_ragged(array, channels, tables[table], items) if tables else Target.of(array)

    # Kernels write their own type or half precision.
    slopes = [each if each is None or each.itemsize in (2, like.itemsize) else np.empty_like(each, like.dtype) for each in outputs[1:3]]
    moved = sum(1 << axis for axis in problem.moved), len(problem.moved)
    image = target(given.input, channels, 0)
    samples = Samples(image, target(grad, problem.filters), *map(target, (*given[1:3], *slopes)), *moved, *window[1:5])  # type: ignore[call-arg, arg-type]
    if tables:
        starts, out_starts = (np.append(table[: 3 * items : 3], end) for table, end in zip(tables, problem.ragged, strict=True))
    else:
        starts, out_starts = (np.arange(items + 1) * math.prod(array.shape[2:]) for array in (given.input, grad))
    cuts = item_cuts(starts, SLICE_BYTES // (channels * like.itemsize))

    buffers, most = _Buffers(problem, like, int(np.diff(out_starts[cuts]).max())), int(np.diff(starts[cuts]).max())
    reader = _Relay(given.input if any(problem.outputs[1:4]) else None, image, like, channels, most)
    writer = _Relay(outputs.input, target(outputs.input, channels, 0), like, channels, most)
    if buffers.weights.size:
        buffers.read_weights(given.weight)
    if outputs.input is not None and _in_rows(outputs.input, like):
        outputs.input[...] = 0

    step, bias = buffers.tiles * buffers.chunk.tile, []
    for cut in itertools.pairwise(cuts):
        inputs, pixels = range(*starts[[*cut]].tolist()), range(*out_starts[[*cut]].tolist())
        reader.move(inputs, stores=False)
        writer.clear(inputs)
        for first in range(0, len(pixels), step):
            part = pixels[first : first + step]
            buffers.work(part, samples, reader.rows(inputs), writer.rows(inputs), fresh=not part.start)
            if outputs.bias is not None:
                bias.append(buffers.grads[: ceil_div(len(part), buffers.chunk.tile), : problem.filters].sum(axis=2))
        writer.move(inputs, stores=True)

    for output, slope in zip(outputs[1:3], slopes, strict=True):
        if output is not slope:
            output[...] = slope
    if outputs.weight is not None:
        buffers.store_weights(outputs.weight)
    if outputs.bias is not None:
        outputs.bias[...] = np.concatenate(bias).sum(axis=0, dtype=np.float64)
