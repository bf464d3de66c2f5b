"""Sizes and allocates the backward pass's memory, and lists the stages that a problem needs."""

import math

import numpy as np

from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.core.settings import get_num_threads
from numbadcn.cpu.backward import bands
from numbadcn.cpu.backward import stages as kernels
from numbadcn.cpu.backward.stages import Chunk, Shared
from numbadcn.cpu.backward.workers import Stage
from numbadcn.cpu.runtime.memory import Strided
from numbadcn.cpu.runtime.threads import COPY_COST, Kernel
from numbadcn.cpu.runtime.vectors import PANEL_BYTES, ROWS, TILE, Value, bytes_of, pointer
from numbadcn.cpu.samplers.batch import new_array
from numbadcn.cpu.samplers.rule import cells_of, count_corners
from numbadcn.problems import Backward

CHUNK_BYTES = 3 * 2**18  # of a worker's tiles. Threads that work together have as much each, and three shares more
_MOST_CHUNK_BYTES = 64 * 2**20
_BUNDLE_CHANNELS = 16
_CORNER_COST, _CHANNEL_COST = 150, 6  # in multiply-adds


@Kernel
def _add_matrices(like: Value, sizes: Value, _: Value, first: Value, stop: Value) -> None:
    """Add some panels of the matrices that follow the first to it, in order."""
    start, matrix_bytes, panel_bytes, count, carry_bytes = sizes
    for panel in range(start + first * panel_bytes, start + stop * panel_bytes, panel_bytes):
        for number in range(1, count + 1):
            totals, terms = pointer(like, panel), pointer(like, panel + number * matrix_bytes)
            for index in range(panel_bytes // bytes_of(like)):
                totals[index] += terms[index]
            if carry_bytes:
                carried = pointer(like, panel + number * matrix_bytes + carry_bytes)
                for index in range(panel_bytes // bytes_of(like)):
                    totals[index], carried[index] = totals[index] + carried[index], 0
                kernels.carry(like, panel, carry_bytes, panel_bytes)


class Shapes:
    """`Shapes` lays out a row of a problem's columns, and gives the sizes and costs that follow from that."""

    def __init__(self, problem: Backward, like: np.floating) -> None:
        self.operation = operation = problem.operation
        self.like, taps, size, bundles = like, operation.taps.total, like.itemsize, operation.bundles(_BUNDLE_CHANNELS)
        self.needs_grad_columns = any(problem.outputs.before_columns)
        self.needs_grad_weights = bool(problem.outputs.weight)
        channels = operation.channels // bundles
        filters = operation.filters // bundles
        corners = count_corners(operation.taps) * cells_of(operation.taps).total
        tap_bytes = size * round_up(channels, 16 if channels > 48 else 8 if channels > 12 else 4 if channels > 2 else 1)
        tap_bytes = 0 if operation.sums_taps else tap_bytes  # all taps then have the same gradient
        bundle_bytes = round_up(max(tap_bytes * taps, channels * size), PANEL_BYTES if operation.product else 1)
        row_bytes = round_up(bundles * bundle_bytes, PANEL_BYTES)
        self.weight_bytes = row_bytes * round_up(filters, ROWS) * bool(operation.product)
        row_bytes, tasks = (
            (row_bytes, taps * operation.taps.groups) if self.needs_grad_columns or self.needs_grad_weights else (0, 0)
        )

        weight_groups = operation.product.groups // bundles if operation.product else 1
        self.chunk = Chunk(
            *(0, (operation.filters + ROWS) * TILE * size, 0, 0, row_bytes),
            *(bundles, bundle_bytes, tap_bytes, channels, filters, weight_groups, round_up(filters, ROWS), 0, 0, 0),
            *(corners, taps, tasks, operation.group_channels, 0),
        )
        self.carries = (
            operation.taps.item_pixels[1] * (1 if operation.taps.ragged else operation.taps.items)
            > 2 * kernels.CARRY_PIXELS
        )
        self.tile_bytes = TILE * (2 * row_bytes + tasks * corners * (4 + size) + operation.filters * size)
        self.most_tiles = max(_MOST_CHUNK_BYTES // self.tile_bytes, 1)
        self.product_cost = row_bytes // size * filters * bool(operation.product)  # of a pixel, like the next
        self.sample_cost = tasks * corners * (_CORNER_COST + _CHANNEL_COST * self.chunk.group_channels)
        self.pixel_cost = COPY_COST * operation.filters + 2 * self.product_cost + 3 * self.sample_cost

    def stages(self, given: Shared, needs_grad_weights: bool, in_bands: bool) -> list[Stage]:
        """Return the stages of a pass, which adds to the weights' gradient if it `needs_grad_weights`."""
        panels = self.chunk.row_bytes // PANEL_BYTES
        stages = (
            (True, Stage(kernels.read_grads, 1, 0, COPY_COST * given.filters)),
            (given.weights and self.needs_grad_columns, Stage(kernels.find_grad_columns, 0, panels, self.product_cost)),
            (panels, Stage(kernels.resample, self.chunk.tasks, 0, 2 * self.sample_cost)),
            (needs_grad_weights, Stage(kernels.add_grad_weights, 0, panels, self.product_cost)),
            (in_bands, Stage(bands.widen, 0, 1, 1)),
            (given.sums.pixel_bytes, Stage(kernels.scatter, 0, given.shares, self.sample_cost)),
        )
        return [stage for needed, stage in stages if needed]


class Buffers:
    """`Buffers` holds the tiles for microbatches of up to `pixels`, each in one of these numbers of `workers`.

    The weights are a matrix in the order of the columns. So is their gradient, and each of some `terms` of it.
    """

    def __init__(self, shapes: Shapes, pixels: int, workers: set[int], terms: int) -> None:
        operation, like, chunk = shapes.operation, shapes.like, shapes.chunk
        self._like, self._chunk, self.terms = like, chunk, terms
        self._counts = {}  # of the tiles in a chunk
        for count in workers:
            fitting = CHUNK_BYTES * (1 if count else get_num_threads() + 3) // shapes.tile_bytes
            self._counts[count] = max(min(fitting, shapes.most_tiles // (count or 1), ceil_div(pixels, TILE)), 1)
        tiles = max((count or 1) * each for count, each in self._counts.items())

        grads = new_array(like, tiles, operation.filters + ROWS, TILE)
        columns = new_array(like, tiles, TILE * chunk.row_bytes // like.itemsize)
        self._tiles = {
            "grads": grads,
            "columns": columns,
            "grad_columns": new_array(like, *columns.shape) if shapes.needs_grad_columns else columns,
            "numbers": new_array(np.int32(0), tiles, chunk.tasks, chunk.corners, TILE),
            "weights": new_array(like, tiles, chunk.tasks, chunk.corners, TILE),
            "reach": np.empty((tiles, chunk.tasks, 2), np.int64),
        }
        # What is multiplied and then dropped could be subnormal, and so slow.
        grads[:, operation.filters :] = 0
        padded = chunk.bundle_bytes > chunk.bundle_channels * chunk.taps * like.itemsize
        if shapes.needs_grad_weights and (padded or not shapes.needs_grad_columns):
            columns[...] = 0

        count = (1 + terms) * shapes.needs_grad_weights
        matrices = new_array(like, 1 + count * (1 + shapes.carries), shapes.weight_bytes // like.itemsize)
        self.weights, self.grad_weights, self._carried = matrices[0], matrices[1 : 1 + count], matrices[1 + count :]
        self._chunk, self._carried[...] = chunk._replace(carry_bytes=self._carried.nbytes), 0
        if terms:
            self.grad_weights[0] = 0

    def chunks(self, workers: int) -> tuple[list[Chunk], int]:
        """Return a chunk for each worker, or one for all the threads; and the pixels that each holds."""
        tiles = self._counts[workers]
        arrays = [(name, array.ctypes.data, array[0].nbytes) for name, array in self._tiles.items()]
        chunks = [
            self._chunk._replace(**{name: start + tile * nbytes for name, start, nbytes in arrays})
            for tile in range(0, (workers or 1) * tiles, tiles)
        ]
        return chunks, tiles * TILE

    def move_weights(self, weight: np.ndarray, stores: bool) -> None:
        """Copy `weight` into the weights' matrix or, if it `stores`, copy their gradient's matrix to `weight`."""
        if stores and self._carried.size:
            self.grad_weights[0] += self._carried[0]
        flat, matrix = weight.reshape(*weight.shape[:2], 1, -1), self.grad_weights if stores else self.weights
        arguments = self._like, self._chunk, matrix.ctypes.data, Strided.of(flat), weight.shape[1], stores
        cost = COPY_COST * math.prod(weight.shape[1:])
        kernels.move_weights.parallel_for(arguments, len(weight), cost, self._chunk.bundle_bytes)

    def add_terms(self, count: int) -> None:
        """Add the first terms to the weights' gradient."""
        matrix_bytes, panel_bytes = self.weights.nbytes, PANEL_BYTES * self._chunk.weight_rows
        if count:
            arguments = (
                self._like,
                (self.grad_weights.ctypes.data, matrix_bytes, panel_bytes, count, self._carried.nbytes),
            )
            cost = COPY_COST * count * panel_bytes // self._like.itemsize
            _add_matrices.parallel_for(arguments, matrix_bytes // panel_bytes, cost)
