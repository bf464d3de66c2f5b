"""Runs the fused kernel's product on `mma.sync`, with weights copied into a ring of stages."""

from numba import cuda, float32, int32, uint32

from numbadcn.cuda.kernels.fused import operands
from numbadcn.cuda.kernels.instructions import ptx, tensor_cores
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row, unrolled
from numbadcn.cuda.kernels.samplers.indexing import swizzled
from numbadcn.cuda.records.forward import STEP_BYTES, Tile
from numbadcn.cuda.records.indexing import VECTOR_BYTES


def build(tile: Tile) -> tuple[Function, Function, Function]:
    start, multiply = (_ring_through_registers if tile.sm_75 else _asynchronous_ring)(tile, _step_adder(tile))

    @device
    def complete(sums: Value) -> None:
        """Do nothing, as no `mma.sync` product is ever left in flight."""

    return start, multiply, complete


def _step_adder(tile: Tile) -> Function:
    plane_bytes, split = tile.plane_bytes, tile.split
    main, cross = operands.column_terms(tile.dtype, split)

    def adder(dtype: str) -> Function:
        mma = tensor_cores.mma(dtype, tile.sm_75)

        @device
        def add(sums: Value, first: Value, left: Value, rows_smem: Value) -> None:
            """Add one step of eight filters to four sums."""
            lane = cuda.threadIdx.x & 31
            early = tensor_cores.ldmatrix(rows_smem + swizzled(lane & 7, lane >> 3))
            late = tensor_cores.ldmatrix(rows_smem + swizzled(lane & 7, 4 + (lane >> 3)))
            mma(sums, first, left[0], early[:2])
            mma(sums, first, left[1], early[2:])
            mma(sums, first, left[2], late[:2])
            mma(sums, first, left[3], late[2:])

        return add

    add_main, add_cross = adder(tile.dtype), adder("bfloat16")

    @device
    def add_block(block: Value, sums: Value, left: Value, small: Value, stage_smem: Value) -> None:
        rows_smem = stage_smem + block * 8 * STEP_BYTES
        if split:  # tensor cores truncate as they add, so only one step is summed in them
            fresh = cuda.local.array(4, float32)
            for index in range(4):
                fresh[index] = 0
            add_cross(fresh, 0, small, rows_smem + plane_bytes)
            add_main(fresh, 0, left, rows_smem)
            for index in range(4):
                sums[4 * block + index] += fresh[index]
        else:
            add_main(sums, 4 * block, left, rows_smem)

    add_blocks = unrolled(tile.filters // 8, add_block)

    @device
    def add_step(sums: Value, columns: Value, stage_smem: Value) -> None:
        left = main(columns)
        add_blocks(0, sums, left, cross(columns) if split else left, stage_smem)

    return add_step


def _asynchronous_ring(tile: Tile, add_step: Function) -> tuple[Function, Function]:
    stages, stage_bytes, pass_bytes = tile.stages, tile.stage_bytes, tile.threads * VECTOR_BYTES
    wait, wait_next = ptx.cp_async_wait(stages - 1), ptx.cp_async_wait(stages - 2)

    @device
    def stage_of(ring_smem: Value, step: Value) -> Value:
        return ring_smem + uint32(uint32(step) % uint32(stages)) * stage_bytes

    @device
    def load_stage(ring_smem: Value, weights: Value, step: Value, steps: Value) -> None:
        if step < steps:
            own = cuda.threadIdx.x * VECTOR_BYTES
            target, source = stage_of(ring_smem, step) + own, ptx.mad_wide(step, stage_bytes, weights + own)
            for iteration in range(stage_bytes // pass_bytes):
                ptx.cp_async(target + iteration * pass_bytes, source + iteration * pass_bytes)
        ptx.cp_async_commit()

    @device
    def start(ring_smem: Value, weights: Value, steps: Value) -> None:
        for step in range(stages):
            load_stage(ring_smem, weights, step, steps)
        wait()

    @device
    def multiply(sums: Value, columns: Value, ring_smem: Value, weights: Value, step: Value, steps: Value) -> None:
        if step > 0:
            wait_next()
            cuda.syncthreads()  # this step's weights have arrived, and everyone is done with the last step's
            load_stage(ring_smem, weights, int32(step - 1 + stages), steps)
        add_step(sums, columns, stage_of(ring_smem, step))

    return start, multiply


def _ring_through_registers(tile: Tile, add_step: Function) -> tuple[Function, Function]:
    """Return `start` and `multiply` for a ring of two stages, on a card without asynchronous copies.

    A step's weights are loaded beside its samples, which the warp must wait for anyway.
    """
    stage_bytes, pass_bytes, take = tile.stage_bytes, tile.threads * VECTOR_BYTES, table_row(4)
    passes, held_words = stage_bytes // pass_bytes, 4 * stage_bytes // pass_bytes

    @device
    def start(ring_smem: Value, weights: Value, steps: Value) -> None:
        """Do nothing, as this ring copies no weights ahead."""

    @device
    def multiply(sums: Value, columns: Value, ring_smem: Value, weights: Value, step: Value, steps: Value) -> None:
        own, held = cuda.threadIdx.x * VECTOR_BYTES, cuda.local.array(held_words, uint32)
        stage_smem, source = ring_smem + (step & 1) * stage_bytes, ptx.mad_wide(step, stage_bytes, weights + own)
        for index in range(passes):
            put(held, 4 * index, ptx.load_vector_past_l1(source + index * pass_bytes))
        for index in range(passes):
            ptx.store_shared_vector(stage_smem + own + index * pass_bytes, take(held, index))
        cuda.syncthreads()  # this step's weights are whole, and everyone is done with the last step's
        add_step(sums, columns, stage_smem)

    return start, multiply
