"""Runs the two products of `resample_fused`, on Hopper's `wgmma`. Their operands are all in shared memory.

    the columns' gradient (pixels, step)  = the output's gradient (pixels, filters) @ the weights (filters, step)
    the weights' gradient (step, filters) += the columns (pixels, step), transposed @ the output's gradient

A thread's `sums` have the second, and then the first. Each matrix is in swizzled rows of 64 halves.

A float32 of the columns or the weights is two adjacent halves, its high and its low bfloat16 part, whose results are
added. The output's gradient is then two matrices, one for each part, and both are multiplied.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda, int32, uint8, uint32

from numbadcn.cuda.kernels.arrays.split_array import high_and_low
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx, tensor_cores
from numbadcn.cuda.kernels.instructions.tensor_cores import PANEL_BYTES, ROWS_16, matrix_descriptor
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction, put, table_row, unrolled
from numbadcn.cuda.kernels.samplers.indexing import swizzled
from numbadcn.cuda.kernels.samplers.teams import traded
from numbadcn.cuda.records.backward import TILE_PIXELS, Fusion
from numbadcn.cuda.records.forward import STEP_BYTES
from numbadcn.cuda.records.indexing import VECTOR_BYTES


class Tiles(NamedTuple):
    """Tiles are the addresses of the products' operands in shared memory."""

    grads: Value  # the first of two tiles of the output's gradient, which are used in turn
    columns: Value
    weights: Value


class TileProducts(NamedTuple):
    begin: Function
    copy_grad: Function
    multiply: Function
    complete: Function
    column_grads: Function
    put_columns: Function
    store: Function


@instruction(
    "{.reg .pred p; setp.ne.u32 p, $2, 0; @p red.global.add.f32 [$0], $1; @!p st.global.f32 [$0], $1;}", "", "lfr"
)
def _store_or_add(thread: Value, address: int, value: float, adds: int) -> None:
    """Store `value`, or add it without waiting for the sum. No other thread adds there, so the order is fixed."""
    total = thread.memory.view(address, 4).view(np.float32)
    total[:] = total + value if adds else value


@device
def tile_row(row: Value) -> Value:
    """Return this lane's `row` 0 or 1 in a tile. Lane 4 * r + q of a warp has the warp's rows r and r + 8."""
    return int32((cuda.threadIdx.x >> 5) * 16 + 8 * row + (cuda.threadIdx.x >> 2 & 7))


@device
def own_vector(half: Value) -> Value:
    """Return lane q's `half` 0 or 1 of a row: vector q or q + 4. Odd quads start with q + 4, in other banks."""
    return int32(cuda.threadIdx.x & 7 ^ 4 * half)


@device
def own_column(step: Value, half: Value, entries: Value) -> Value:
    """Return where that vector starts in a row of the columns, given the `entries` of a step."""
    return int32(entries * step + entries // 8 * own_vector(half))


def _storer(tile: Fusion) -> Function:
    """Return `store(sums, products, part, step)`, which stores or adds a block's part of the weights' gradient."""

    @device
    def of_halves(block: Value, sums: Value, products: Value, first_at: Value) -> None:
        if 8 * block < products.filters:
            for index in range(4):
                address = ptx.mad_wide(32 * block + 4 * (index % 2), products.depth, first_at) + 32 * (index // 2)
                _store_or_add(address, sums[4 * block + index], products.adds)

    @device
    def of_floats(block: Value, sums: Value, products: Value, first_at: Value) -> None:
        """Two quads have the parts of two entries. Each stores the total of one."""
        if 8 * block < products.filters:
            for index in range(2):
                total = traded(sums[4 * block + index], sums[4 * block + 2 + index], 4)
                _store_or_add(ptx.mad_wide(32 * block + 4 * index, products.depth, first_at), total, products.adds)

    store_blocks = unrolled(tile.filters // 8, of_floats if tile.is_split else of_halves)  # of eight filters
    entries, is_split = tile.entries, tile.is_split

    @device
    def store(sums: Value, products: Value, part: Value, step: Value) -> None:
        column = int32(entries * step + ((tile_row(0) >> 1) + (cuda.threadIdx.x & 4) if is_split else tile_row(0)))
        if column < products.depth:
            first = (part * products.filters + 2 * (cuda.threadIdx.x & 3)) * products.depth + column
            store_blocks(0, sums, products, products.sums + 4 * first)

    return store


def build(dtype: str, tile: Fusion) -> TileProducts:
    (filters, _, reads, is_split, _), entries, count = tile, tile.entries, tile.filters // 2
    grad_bytes, size, weight_words = tile.grad_bytes, STEP_BYTES // entries, filters // 4
    halves, panels, depths = "bfloat16" if is_split else dtype, filters // 64, filters // 16
    opening, add_columns = (tensor_cores.wgmma_shared(halves, 64, False, adds) for adds in (False, True))
    add_weights, fence = tensor_cores.wgmma_shared(halves, filters, True), tensor_cores.wgmma_fence(count, 0)
    wait, fetch = tensor_cores.wgmma_wait(filters + 64 * reads), adjacent.reader(dtype, entries // 8)[0]
    as_halves = device(lambda word: high_and_low(ptx.bits_float(word))) if is_split else elements.unchanged
    as_word = device(lambda high, low: ptx.float_bits(high + low)) if is_split else elements.pack_pair(dtype)
    take_both, all_panels = table_row(8), panels * (1 + is_split)

    @device
    def load_weights(weights_smem: Value, products: Value, step: Value) -> None:
        """Copy a step's weights to shared memory, reordered so that a lane's sums for a pixel are its vectors."""
        words, vector = cuda.local.array(weight_words, uint32), own_vector(0)
        first, column = int32(cuda.threadIdx.x >> 3), own_column(step, 0, entries)
        for index in range(depths):
            row = int32(first + 16 * index)
            exists = (row < products.filters) & (column < products.depth)
            put(words, 4 * index, fetch(products.weights + size * (row * products.depth + column), exists))
        for word in range(4):
            word_smem = weights_smem + swizzled(first, (vector & 4) + word) + 4 * (vector & 3)
            for index in range(depths):
                ptx.store_shared_word(word_smem + 16 * STEP_BYTES * index, as_halves(words[4 * index + word]))

    @device
    def begin(products: Value, step: Value) -> Value:
        """Set up and return the `Tiles`. The first product has no columns and no gradient, so those are zeros."""
        grads = int32(ptx.shared_address(cuda.shared.array(0, uint8)) + 1023 & ~1023)
        columns, own = int32(grads + 2 * grad_bytes), cuda.threadIdx.x * VECTOR_BYTES
        for first in range(0, grad_bytes, 128 * VECTOR_BYTES):
            ptx.store_shared_vector(grads + grad_bytes + first + own, (0, 0, 0, 0))
            ptx.store_shared_vector(columns + first % PANEL_BYTES + own, (0, 0, 0, 0))
        if reads:
            load_weights(columns + PANEL_BYTES, products, step)
        return Tiles(grads, columns, int32(columns + PANEL_BYTES))

    @device
    def copy_grad(tiles: Value, turn: Value, products: Value, row: Value, grad_row: Value) -> None:
        """Start to copy a quad's `row` of a tile from the output's gradient, or zeros if `grad_row` is negative."""
        source = ptx.mad_wide(grad_row, products.grad.pixel_bytes, products.grad.start)
        for index in range(2 * all_panels):
            panel, vector = index // 2, own_vector(index % 2)
            target = tiles.grads + turn * grad_bytes + panel * PANEL_BYTES + swizzled(tile_row(row), vector)
            own = int32(64 * (panel % panels) + 8 * vector)
            address = source + 2 * (panel // panels * products.filters + own)
            ptx.cp_async_or_zeros(target, address, (grad_row >= 0) & (own < products.filters))

    @device
    def add_pixels(index: Value, sums: Value, columns: Value, grad: Value) -> None:
        rows = index % 4 * ROWS_16
        add_weights(sums, 0, columns + rows, grad + index // 4 * (panels * PANEL_BYTES // 16) + rows)

    @device
    def add_filters(index: Value, sums: Value, grad: Value, weights: Value) -> None:
        own = index // 4 * (PANEL_BYTES // 16) + index % 4 * 2
        add_columns(sums, count, grad + own, weights + index % depths * ROWS_16)

    all_pixels = unrolled(TILE_PIXELS // 16 * (1 + is_split), add_pixels)
    other_filters = unrolled(4 * all_panels - 1, add_filters)

    @device
    def multiply(sums: Value, tiles: Value, turn: Value) -> None:
        """Start the last tile's product for the weights' gradient, and this one's for the columns'."""
        grad, weights = matrix_descriptor(tiles.grads + turn * grad_bytes), matrix_descriptor(tiles.weights)
        fence(sums, 0, ())
        all_pixels(0, sums, matrix_descriptor(tiles.columns), matrix_descriptor(tiles.grads + (1 - turn) * grad_bytes))
        if reads:
            opening(sums, count, grad, weights)
            other_filters(1, sums, grad, weights)
        tensor_cores.wgmma_commit()

    @device
    def complete(sums: Value) -> None:
        wait(sums, 0)

    @device
    def column_grads(grads: Value, sums: Value, row: Value) -> None:
        """Fill a row of `grads` with a lane's two vectors, in the order of `own_vector`."""
        for word in range(8):
            grads[8 * row + word] = as_word(sums[count + 4 * word + 2 * row], sums[count + 4 * word + 2 * row + 1])
        put(grads, 8 * row, ptx.swap_vectors(take_both(grads, row), own_vector(0) >> 2))

    @device
    def put_columns(tiles: Value, row: Value, half: Value, words: Value) -> None:
        operands = as_halves(words[0]), as_halves(words[1]), as_halves(words[2]), as_halves(words[3])
        ptx.store_shared_vector(tiles.columns + swizzled(tile_row(row), own_vector(half)), operands)

    return TileProducts(begin, copy_grad, multiply, complete, column_grads, put_columns, _storer(tile))
