"""Multiplies stacks of half-precision matrices on Hopper's `wgmma`, for a backward pass that is to be one CUDA graph.

A block owns a tile of the sums, and each of its warpgroups has 64 of the rows. Shared memory is a ring of stages, each
with one step of the depth: a panel of the left matrix for each warpgroup, and then the right matrix's panels.
A panel is 64 swizzled rows of 64 values, as they lie in memory.
"""

import numpy as np
from numba import cuda, float32, int32, uint8, uint32

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.kernels.backward.totals import add_floats
from numbadcn.cuda.kernels.instructions import elements, ptx, tensor_cores
from numbadcn.cuda.kernels.instructions.tensor_cores import PANEL_BYTES, ROWS_16, matrix_descriptor
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction, unrolled
from numbadcn.cuda.kernels.samplers.indexing import divide, swizzled
from numbadcn.cuda.records.forward import STEP_BYTES
from numbadcn.cuda.records.matrices import PANEL, STAGES, TILE_COLUMNS, MatrixTile


@instruction("st.shared.v2.f32 [$0], {$1,$2};", takes="rff")
def _store_shared_pair(thread: Value, pair_smem: int, first: float, second: float) -> None:
    thread.shared.view(pair_smem, 8).view(np.float32)[:] = first, second


def _copier(threads: int, down: int, across: int) -> Function:
    """Return `copy(first_smem, matrix, corner, shape)`, which starts to fill panels that lie `down` or `across`."""
    together = threads // 8  # rows

    @device
    def copy(first_smem: Value, matrix: Value, corner: Value, shape: Value) -> None:
        """Copy from the row and the column at `corner`, with zeros past the matrix's `shape`."""
        (start, row_bytes), own_row, vector = matrix, int32(cuda.threadIdx.x >> 3), int32(cuda.threadIdx.x & 7)
        row, column = int32(corner[0] + own_row), int32(corner[1] + 8 * vector)
        own_smem, source = first_smem + swizzled(own_row, vector), ptx.mad_wide(column, 2, start)
        for index in range(down * PANEL // together):
            row_at = ptx.mad_wide(int32(row + index * together), row_bytes, source)
            for panel in range(across):
                exists = (int32(row + index * together) < shape[0]) & (int32(column + panel * PANEL) < shape[1])
                target_smem = own_smem + index * together * STEP_BYTES + panel * PANEL_BYTES
                ptx.cp_async_or_zeros(target_smem, row_at + panel * STEP_BYTES, exists)

    return copy


def _storer(tile: MatrixTile) -> Function:
    """Return `store(sums, ring_smem, matrix, corner, product)`. It goes through shared memory, to write whole lines."""
    size, add = ITEM_BYTES[tile.sums_dtype], add_floats("float32", 4)
    line, pair = STEP_BYTES // size, elements.pack_pair(tile.dtype)  # the columns that a warp stores at once

    @device
    def store_line(number: Value, sums: Value, warp_smem: Value, matrix: Value, corner: Value, product: Value) -> None:
        lane = int32(cuda.threadIdx.x & 31)
        for index in range(line // 4):
            at, row = number * line // 2 + 2 * index, int32((lane >> 2) + 8 * (index % 2))
            skipped = int32((8 * (index // 2) + 2 * (lane & 3)) * size)
            word_smem = warp_smem + swizzled(row, skipped >> 4) + (skipped & 15)
            if size == 2:
                ptx.store_shared_word(word_smem, pair(sums[at], sums[at + 1]))
            else:
                _store_shared_pair(word_smem, sums[at], sums[at + 1])
        cuda.syncwarp()  # the lines are whole
        column = int32(corner[1] + number * line + (lane & 7) * (line // 8))
        for index in range(4):
            row = int32((lane >> 3) + 4 * index)
            values = ptx.load_shared_floats(warp_smem + swizzled(row, lane & 7))
            address = ptx.mad_wide(int32(corner[0] + row), matrix[1], ptx.mad_wide(column, size, matrix[0]))
            if (int32(corner[0] + row) < product.rows) & (column < product.columns):
                if size == 4 and product.adds:
                    add(address, values)
                else:
                    ptx.store_float_vector(address, values)
        cuda.syncwarp()  # and have been read

    store_lines = unrolled(TILE_COLUMNS // line, store_line)

    @device
    def store(sums: Value, ring_smem: Value, matrix: Value, corner: Value, product: Value) -> None:
        first_row = int32(16 * (cuda.threadIdx.x >> 5))
        cuda.syncthreads()  # everyone is done with the ring
        own_corner = int32(corner[0] + first_row), corner[1]
        store_lines(0, sums, int32(ring_smem + first_row * STEP_BYTES), matrix, own_corner, product)

    return store


@device
def _matrix(stack: Value, index: Value) -> Value:
    return stack.start + index * stack.matrix_bytes, stack.row_bytes


def build(tile: MatrixTile) -> Function:
    groups, stage_bytes, transposed = tile.rows // PANEL, tile.stage_bytes, tile.transposed
    copy_left = _copier(tile.threads, *((1, groups) if transposed else (groups, 1)))
    copy_right, store = _copier(tile.threads, 1, TILE_COLUMNS // PANEL), _storer(tile)
    rows, count = tile.rows, TILE_COLUMNS // 2
    wgmma, fence = tensor_cores.wgmma_shared(tile.dtype, TILE_COLUMNS, transposed), tensor_cores.wgmma_fence(count, 0)
    wait_for_copies, wait_for_product = ptx.cp_async_wait(STAGES - 2), tensor_cores.wgmma_wait(TILE_COLUMNS)

    @device
    def load(step: Value, ring_smem: Value, product: Value, index: Value, corner: Value) -> None:
        stage_smem, done = int32(ring_smem + uint32(step % uint32(STAGES)) * stage_bytes), int32(step * PANEL)
        if done < product.depth:
            left = _matrix(product.left, index)
            if transposed:
                copy_left(stage_smem, left, (done, corner[0]), (product.depth, product.rows))
            else:
                copy_left(stage_smem, left, (corner[0], done), (product.rows, product.depth))
            right, right_smem = _matrix(product.right, index), int32(stage_smem + groups * PANEL_BYTES)
            copy_right(right_smem, right, (done, corner[1]), (product.depth, product.columns))
        ptx.cp_async_commit()

    @device
    def add_part(part: Value, sums: Value, left: Value, right: Value) -> None:
        wgmma(sums, 0, left + part * (ROWS_16 if transposed else 2), right + part * ROWS_16)

    add_step = unrolled(PANEL // 16, add_part)

    def multiply_matrices(product: Value) -> None:
        """Store or add each of the `product`'s sums."""
        rest, across = divide(cuda.blockIdx.x, product.across)
        (index, down), sums = divide(rest, product.down), cuda.local.array(count, float32)
        corner, step = (int32(down * rows), int32(across * TILE_COLUMNS)), uint32(0)
        ring_smem = int32(ptx.shared_address(cuda.shared.array(0, uint8)) + 1023 & ~1023)
        for early in range(STAGES - 1):
            load(uint32(early), ring_smem, product, index, corner)
        for at in range(count):
            sums[at] = 0
        while int32(step * PANEL) < product.depth:
            stage_smem = int32(ring_smem + uint32(step % uint32(STAGES)) * stage_bytes)
            left = matrix_descriptor(stage_smem + (cuda.threadIdx.x >> 7) * PANEL_BYTES)
            wait_for_copies()
            ptx.fence_for_wgmma()
            cuda.syncthreads()  # this step's stage is whole, and everyone is done with the last one's
            fence(sums, 0, ())
            add_step(0, sums, left, matrix_descriptor(stage_smem + groups * PANEL_BYTES))
            tensor_cores.wgmma_commit()
            load(uint32(step + STAGES - 1), ring_smem, product, index, corner)
            wait_for_product(sums, 0)
            step = uint32(step + 1)
        store(sums, ring_smem, _matrix(product.sums, index), corner, product)

    return multiply_matrices
