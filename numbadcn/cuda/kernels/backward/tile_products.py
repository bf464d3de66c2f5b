"""Runs the two products of `resample_fused`, on Hopper's `wgmma`. Their operands are all in shared memory.

    the columns' gradient (pixels, step)  = the output's gradient (pixels, filters) @ the weights (filters, step)
    the weights' gradient (step, filters) += the columns (pixels, step), transposed @ the output's gradient

A thread's `sums` have the second, and then the first. Each matrix is in swizzled rows of 64 values.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda, int32, uint8, uint32

from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx, tensor_cores
from numbadcn.cuda.kernels.instructions.tensor_cores import PANEL_BYTES, ROWS_16, matrix_descriptor
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction, put, table_row, unrolled
from numbadcn.cuda.kernels.samplers.indexing import swizzled
from numbadcn.cuda.records.backward import TILE_PIXELS, Fusion
from numbadcn.cuda.records.forward import STEP_BYTES
from numbadcn.cuda.records.indexing import VECTOR_BYTES


class Tiles(NamedTuple):
    """Tiles are the addresses of the products' operands in shared memory."""

    grads: Any  # the first of two tiles of the output's gradient, which are used in turn
    columns: Any
    weights: Any


class TileProducts(NamedTuple):
    begin: Function
    copy_grad: Function
    multiply: Function
    complete: Function
    column_grads: Function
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


def build(dtype: str, tile: Fusion) -> TileProducts:
    filters, reads, count = tile.filters, tile.reads, tile.filters // 2
    grad_bytes, weight_words = filters * STEP_BYTES, filters // 4
    opening, add_columns = (tensor_cores.wgmma_shared(dtype, 64, False, adds) for adds in (False, True))
    add_weights, fence = tensor_cores.wgmma_shared(dtype, filters, True), tensor_cores.wgmma_fence(count, 0)
    wait, pair = tensor_cores.wgmma_wait(filters + 64 * reads), elements.pack_pair(dtype)
    fetch, take_both = adjacent.reader(dtype, 8)[0], table_row(8)

    @device
    def load_weights(weights_smem: Value, products: Value, step: Value) -> None:
        """Copy a step's weights to shared memory, reordered so that a lane's sums for a pixel are its vectors."""
        words, vector = cuda.local.array(weight_words, uint32), int32(cuda.threadIdx.x & 7)
        first, column = int32(cuda.threadIdx.x >> 3), int32(64 * step + 8 * vector)
        for index in range(filters // 16):
            row = int32(first + 16 * index)
            exists = (row < products.filters) & (column < products.depth)
            put(words, 4 * index, fetch(products.weights + 2 * (row * products.depth + column), exists))
        for word in range(4):
            word_smem = weights_smem + swizzled(first, (vector & 4) + word) + 4 * (vector & 3)
            for index in range(filters // 16):
                ptx.store_shared_word(word_smem + 16 * STEP_BYTES * index, words[4 * index + word])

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
        for index in range(filters // 32):
            panel, vector = index // 2, own_vector(index % 2)
            target = tiles.grads + turn * grad_bytes + panel * PANEL_BYTES + swizzled(tile_row(row), vector)
            exists = (grad_row >= 0) & (int32(64 * panel + 8 * vector) < products.filters)
            ptx.cp_async_or_zeros(target, source + vector * VECTOR_BYTES + panel * STEP_BYTES, exists)

    @device
    def add_pixels(part: Value, sums: Value, columns: Value, grad: Value) -> None:
        add_weights(sums, 0, columns + part * ROWS_16, grad + part * ROWS_16)

    @device
    def add_filters(part: Value, sums: Value, grad: Value, weights: Value) -> None:
        add_columns(sums, count, grad + part // 4 * (PANEL_BYTES // 16) + part % 4 * 2, weights + part * ROWS_16)

    all_pixels, other_filters = unrolled(TILE_PIXELS // 16, add_pixels), unrolled(filters // 16 - 1, add_filters)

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
            grads[8 * row + word] = pair(sums[count + 4 * word + 2 * row], sums[count + 4 * word + 2 * row + 1])
        put(grads, 8 * row, ptx.swap_vectors(take_both(grads, row), own_vector(0) >> 2))

    @device
    def store_filters(block: Value, sums: Value, products: Value, first_at: Value) -> None:
        """Store or add the weights' gradient for one `block` of eight filters."""
        if 8 * block < products.filters:
            for index in range(4):
                address = ptx.mad_wide(32 * block + 4 * (index % 2), products.depth, first_at) + 32 * (index // 2)
                _store_or_add(address, sums[4 * block + index], products.adds)

    store_all = unrolled(filters // 8, store_filters)

    @device
    def store(sums: Value, products: Value, part: Value, step: Value) -> None:
        column = int32(64 * step + tile_row(0))
        if column < products.depth:
            first = (part * products.filters + 2 * (cuda.threadIdx.x & 3)) * products.depth + column
            store_all(0, sums, products, products.sums + 4 * first)

    return TileProducts(begin, copy_grad, multiply, complete, column_grads, store)
