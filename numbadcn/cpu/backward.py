"""The gradients of any convolution, a slice of the batch and a chunk of its output at a time."""

from typing import Any

import numpy as np

from numbadcn._geometry import ceil_div, round_up
from numbadcn._problem import Backward, Wanted, sum_type
from numbadcn._settings import get_num_threads
from numbadcn.cpu import backward_kernels as kernels
from numbadcn.cpu.backward_kernels import PIECE_BYTES, Chunk
from numbadcn.cpu.batch import Batch, Rows, count_corners, new_array
from numbadcn.cpu.corners import TABLE_BYTES, Samples
from numbadcn.cpu.memory import Strided
from numbadcn.cpu.product import PANEL_BYTES
from numbadcn.cpu.runs import RUNS_BYTES
from numbadcn.cpu.threads import COPY_COST, threads_for
from numbadcn.cpu.vectors import ROWS, TILE

CHUNK_BYTES = 3 * 2**18  # of a chunk's buffers, for each thread and three more
SLICE_BYTES = 8 * 2**20  # of a slice's copy of the input, and of its gradient's sums
_MOST_CHUNK_BYTES = 64 * 2**20
_SUMS_BYTES = 32 * 2**20  # of the input's gradient, beyond the size of the operands
_BUNDLE_CHANNELS = 16
_CORNER_COST, _CHANNEL_COST = 150, 6  # in multiply-adds


class _Buffers:
    """A chunk's memory, and the weights and their gradient as matrices in the order of the columns."""

    def __init__(self, problem: Backward, like: np.floating, pixels: int) -> None:
        wanted, taps, size = problem.outputs, problem.taps, like.itemsize
        self.problem, self.like, bundles = problem, like, problem.bundles(_BUNDLE_CHANNELS)
        self.spreads, self.gathers = any(wanted[:3]), bool(wanted.weight)
        channels, filters, corners = problem.channels // bundles, problem.filters // bundles, count_corners(problem)
        tap_bytes = size * round_up(channels, 16 if channels > 48 else 8 if channels > 12 else 4 if channels > 2 else 1)
        tap_bytes = 0 if problem.spread else tap_bytes  # all taps then have the same gradient
        bundle_bytes = round_up(max(tap_bytes * taps, channels * size), PANEL_BYTES if problem.product else 1)
        row_bytes = round_up(bundles * bundle_bytes, PANEL_BYTES) * (self.spreads or self.gathers)
        tasks, panel = (
            taps * problem.offset_groups * bool(row_bytes),
            (row_bytes // PANEL_BYTES, TILE, PANEL_BYTES // size),
        )

        tile_bytes = TILE * (2 * row_bytes + tasks * corners * (4 + size) + problem.filters * size)
        room = min(CHUNK_BYTES * (get_num_threads() + 3), _MOST_CHUNK_BYTES)
        self.tiles = min(max(room // tile_bytes, 1), ceil_div(pixels, TILE))
        self.grads = new_array(like, self.tiles, problem.filters + ROWS, TILE)
        self.columns = new_array(like, self.tiles, *panel)
        self.grad_columns = new_array(like, self.tiles, *panel) if self.spreads else self.columns
        self.weights = new_array(like, 2, panel[0] * bool(problem.product), round_up(filters, ROWS), panel[2])
        self.corners = [new_array(kind, self.tiles, tasks, corners, TILE) for kind in (np.int32(0), like)]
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
        if self.gathers and (bundle_bytes > channels * taps * size or not self.spreads):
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
        kernels.move_weights.spread(arguments, len(weight), COPY_COST * weight[0].size, self.chunk.bundle_bytes)

    def work(self, pixels: range, samples: Samples, image: Rows, sums: Rows, band: range) -> None:
        """Do one chunk. The `sums` are of a `band` of the slice's input pixels."""
        problem, like = self.problem, self.like
        chunk, count = self.chunk._replace(first_pixel=pixels.start, pixels=len(pixels)), len(pixels)
        tiles, panels = ceil_div(count, TILE), chunk.bundles * chunk.bundle_bytes // PANEL_BYTES
        panel_cost = count * chunk.bundle_filters * PANEL_BYTES // like.itemsize
        task_cost = min(count, TILE) * chunk.corners * (_CORNER_COST + _CHANNEL_COST * chunk.group_channels)

        arguments: Any = like, chunk, samples.output, problem.filters
        kernels.read_grads.spread(arguments, tiles, COPY_COST * TILE * problem.filters, RUNS_BYTES)
        if not problem.product:
            for number, first in enumerate(range(0, problem.filters, self.columns.shape[-1])):
                rows = self.grads[:, first : min(first + self.columns.shape[-1], problem.filters)]
                self.grad_columns[:, number, :, : rows.shape[1]] = rows.swapaxes(1, 2)
        elif self.spreads:
            kernels.multiply.spread((like, chunk, self.weights[0].ctypes.data, False, True), panels, panel_cost)
        kernels.resample.spread(
            (like, chunk, samples, image), tiles * chunk.tasks, 2 * task_cost, PIECE_BYTES + TABLE_BYTES
        )
        if self.gathers and not band.start:
            arguments = like, chunk, self.weights[1].ctypes.data, True, not pixels.start
            kernels.multiply.spread(arguments, panels, panel_cost)
        if sums.pixel_bytes:
            reach, cost = self.reach[: tiles * chunk.tasks], tiles * chunk.tasks * task_cost
            reached = range(max(int(reach[:, 0].min()), band.start), min(int(reach[:, 1].max()) + 1, band.stop))
            if reached:
                sums, shares = sums._replace(start=sums.start - band.start * sums.pixel_bytes), threads_for(cost)
                arguments = like, chunk, sums, (reached.start, len(reached), shares)
                kernels.scatter.spread(arguments, shares, cost / shares, PIECE_BYTES)


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Backward, outputs: Wanted, *arrays: Any) -> None:
    given, grad, tables = Wanted(*arrays[:5]), arrays[5], arrays[6:]
    if not (grad.size and problem.channels and any(problem.outputs)):
        for output in outputs:
            if output is not None:
                output[...] = 0
        return
    like = np.dtype(sum_type(grad.dtype.name)).type(0)
    if not (problem.product or problem.spread):
        given, grad = given._replace(input=outputs.input), grad.reshape(*grad.shape[:2], *problem.window.out_size[1:])

    # Kernels write their own type or half precision.
    written = [
        each if each is None or each.itemsize in (2, like.itemsize) else np.zeros_like(each, like.dtype)
        for each in outputs[1:4]
    ]
    batch = Batch(problem, like, given, grad, tables, SLICE_BYTES)
    samples, buffers = batch.samples(*written[:2]), _Buffers(problem, like, batch.most_outputs)
    reader = batch.relay(given.input if any(problem.outputs[1:4]) else None)
    # Scratch may be as large as the operands. That holds the sums of most items' gradients at once.
    operands = sum(array.nbytes for array in (*given[:3], grad) if array is not None)
    writer = batch.relay(outputs.input, _SUMS_BYTES + max(operands - reader.copy_bytes, 0))
    if problem.product and buffers.spreads:
        buffers.move_weights(given.weight, stores=False)

    step, bias = buffers.tiles * TILE, []
    for inputs, pixels in batch.slices:
        reader.move(inputs, stores=False)
        for band in writer.bands(inputs):
            writer.clear(band)
            own = range(band.start - inputs.start, band.stop - inputs.start)
            wanted = (batch.samples() if own.start else samples)._replace(skipped=inputs.start)
            image = Rows(0, 0) if own.start else reader.rows(inputs)
            for first in range(0, len(pixels), step):
                buffers.work(part := pixels[first : first + step], wanted, image, writer.rows(band), own)
                if outputs.bias is not None and not own.start:
                    bias.append(buffers.grads[: ceil_div(len(part), TILE), : problem.filters].sum(axis=2))
            writer.move(band, stores=True)

    if outputs.weight is not None:
        buffers.move_weights(written[2], stores=True)
    for output, values in zip(outputs[1:4], written, strict=True):
        if output is not values:
            output[...] = values
    if outputs.bias is not None:
        outputs.bias[...] = np.concatenate(bias).sum(axis=0, dtype=np.float64)
