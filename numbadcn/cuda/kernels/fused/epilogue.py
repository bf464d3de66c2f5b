"""Stores a fused block's sums: finished, or as a part for `finish_sums` to add up.

Lane 4 * r + q of a warp holds fragment q of each run of 32 filters, at the warp's pixels r and r + 8. That
suits a channels-last output. For a planar one, threads exchange sums so that a warp stores 32 adjacent
pixels: L2 is slow to write parts of its 32-byte sectors.
"""

from typing import Any, NamedTuple

from numba import cuda, float32, int32

from numbadcn.cuda.kernels.forward import finish
from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, unrolled
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS, Place
from numbadcn.cuda.records.forward import EXCHANGE_PITCH, FRAGMENT, Finish, Tile
from numbadcn.cuda.records.indexing import VECTOR_BYTES

_MOST_TOGETHER = 4


class Block(NamedTuple):
    group: Any  # of the weights
    first_filter: Any  # in that group
    first_pixel: Any
    ring_smem: Any


@device
def _take_fragment(values: Value, sums: Value, run: Value, row: Value) -> None:
    for index in range(FRAGMENT):
        values[index] = sums[16 * run + 4 * (index // 2) + 2 * row + index % 2]


@device
def _load_fragment(values: Value, fragment_smem: Value) -> None:
    put(values, 0, ptx.load_shared_floats(fragment_smem) + ptx.load_shared_floats(fragment_smem + VECTOR_BYTES))


def build(tile: Tile, config: Finish) -> tuple[Function, Function, Function]:
    (bias_of, finish_fragment), (locate, place, _, _) = finish.build_parts(config), PLACEMENTS[config.placement]
    tile_filters, tile_pixels, ring_bytes, planar = tile.filters, tile.pixels, tile.ring_bytes, config.planar
    scaled, runs = config.scaled, tile.filters // 32
    # The residuals of so many runs are loaded together, before the first of them is needed.
    together = next(count for count in (_MOST_TOGETHER, 3, 2, 1) if runs % count == 0) if config.has_residual else 1
    read_residual = finish.residual_reader(config) if config.has_residual else device(lambda a, b, c, d, e: None)

    @device
    def target_of(number: Value, pixel: Value, panel: Value, pixels: Value, output: Value, parts: Value) -> Value:
        """Return the `Place` of a pixel's sums. Past the last pixel, its address is 0."""
        part = parts.start + cuda.blockIdx.y * parts.part + number * parts.pixel + 4 * panel * tile_filters
        address, step = place(output.array, pixel)
        address = address if parts.parts == 1 and not planar else part
        return Place(ptx.keep(address if number < pixels.total else 0), step)

    @device
    def finish_own(values: Value, first: Value, target: Value, block: Value, output: Value, residual: Value) -> None:
        group, first_filter, _, ring_smem = block
        bias = cuda.local.array((2, FRAGMENT), float32)
        _load_fragment(bias[0], ring_smem + ring_bytes + 4 * first)
        if scaled:
            _load_fragment(bias[1], ring_smem + ring_bytes + 4 * (tile_filters + first))
        finish_fragment(output, target, group, int32(first_filter + first), values, bias, residual)

    @device
    def read_run(own: Value, residuals: Value, first_run: Value, target: Value, block: Value, output: Value) -> None:
        first = int32(block.first_filter + 32 * (first_run + own) + FRAGMENT * (cuda.threadIdx.x & 3))
        read_residual(residuals[own], output, target, block.group, first)

    @device
    def store_run(
        own: Value,
        residuals: Value,
        first_run: Value,
        sums: Value,
        row: Value,
        target: Value,
        block: Value,
        output: Value,
        parts: Value,
    ) -> None:
        values, fragment, run = cuda.local.array(FRAGMENT, float32), cuda.threadIdx.x & 3, first_run + own
        _take_fragment(values, sums, run, row)
        if parts.parts == 1 and not planar:
            finish_own(values, int32(32 * run + FRAGMENT * fragment), target, block, output, residuals[own])
        else:
            finish.store_floats(target.address + (8 * run + fragment) * VECTOR_BYTES, 4 * VECTOR_BYTES, values)

    read_runs, store_runs = unrolled(together, read_run), unrolled(together, store_run)

    @device
    def store_together(
        number: Value, sums: Value, row: Value, target: Value, block: Value, output: Value, parts: Value
    ) -> None:
        residuals = cuda.local.array((together, FRAGMENT), float32)
        if parts.parts == 1 and not planar:
            read_runs(0, residuals, number * together, target, block, output)
        store_runs(0, residuals, number * together, sums, row, target, block, output, parts)

    @device
    def exchange_run(run: Value, sums: Value, target: Value, exists: Value, block: Value, output: Value) -> None:
        """Finish a run of 32 filters by way of shared memory. Each of a pixel's two threads takes half of it."""
        values, thread, ring_smem = cuda.local.array(FRAGMENT, float32), cuda.threadIdx.x, block.ring_smem
        cuda.syncthreads()  # everyone is done with the weights, or with the last run
        for row in range(2):
            _take_fragment(values, sums, run, row)
            at = ring_smem + ((thread >> 5) * 16 + 8 * row + (thread >> 2 & 7)) * EXCHANGE_PITCH + (thread & 3) * 32
            ptx.store_shared_floats(at, (values[0], values[1], values[2], values[3]))
            ptx.store_shared_floats(at + VECTOR_BYTES, (values[4], values[5], values[6], values[7]))
        cuda.syncthreads()  # the run is whole
        if exists:
            residual = cuda.local.array(FRAGMENT, float32)
            for fragment in range(2):
                first = int32(16 * (thread >= tile_pixels) + FRAGMENT * fragment)
                _load_fragment(values, ring_smem + (thread & tile_pixels - 1) * EXCHANGE_PITCH + 4 * first)
                read_residual(residual, output, target, block.group, int32(block.first_filter + 32 * run + first))
                finish_own(values, int32(32 * run + first), target, block, output, residual)

    store_row, exchange = unrolled(runs // together, store_together), unrolled(runs, exchange_run)

    @device
    def store(
        sums: Value, upper: Value, lower: Value, block: Value, pixels: Value, output: Value, parts: Value
    ) -> None:
        if planar and parts.parts == 1:
            number = int32(block.first_pixel + (cuda.threadIdx.x & tile_pixels - 1))
            exchange(0, sums, place(output.array, locate(pixels, number)), number < pixels.total, block, output)
            return
        if upper.address:
            store_row(0, sums, 0, upper, block, output, parts)
        if lower.address:
            store_row(0, sums, 1, lower, block, output, parts)

    return bias_of, target_of, store
