"""Runs the fused kernel's product on Hopper: `wgmma`, with the columns in registers and the weights in a ring.

After the ring's stages come 16 bytes for each: a barrier that tells when the stage has arrived, and
a count of the warpgroups that are done with it. Warpgroups never wait for one another.

`complete` must follow `multiply` in the same iteration of the loop, with no write to the columns between
them. Otherwise the assembler reuses registers that the tensor cores are still reading, and says nothing.
"""

from numba import cuda, int32, uint32

from numbadcn.cuda.kernels.fused import operands
from numbadcn.cuda.kernels.instructions import ptx, tensor_cores
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers.indexing import is_below
from numbadcn.cuda.records.forward import Tile


def _step_product(dtype: str, filters: int, adds: bool) -> Function:
    opening, wgmma = tensor_cores.wgmma(dtype, filters, adds), tensor_cores.wgmma(dtype, filters)

    @device
    def product(sums: Value, first: Value, left: Value, right: Value) -> None:
        """Start one step's product. A step is four instructions, 32 bytes apart; a descriptor counts in 16."""
        opening(sums, first, left[0], right)
        wgmma(sums, first, left[1], right + 2)
        wgmma(sums, first, left[2], right + 4)
        wgmma(sums, first, left[3], right + 6)

    return product


def build(tile: Tile) -> tuple[Function, Function, Function]:
    stages, stage_bytes, plane_bytes = tile.stages, tile.stage_bytes, tile.plane_bytes
    stages_bytes = tile.stages_bytes
    split, last_group, count = tile.split, tile.warps // 4 - 1, tile.filters // 2
    main, cross = operands.column_terms(tile.dtype, split)
    add_main = _step_product(tile.dtype, tile.filters, adds=True)
    set_cross = _step_product("bfloat16", tile.filters, adds=False)
    wait = tensor_cores.wgmma_wait(tile.filters)
    fence = tensor_cores.wgmma_fence(2 * count, 32) if split else tensor_cores.wgmma_fence(count, 16)

    @device
    def barrier_of(ring_smem: Value, stage: Value) -> Value:
        return ring_smem + stages_bytes + 16 * stage

    @device
    def load_stage(ring_smem: Value, weights: Value, stage: Value, step: Value) -> None:
        source = ptx.mad_wide(step, stage_bytes, weights)
        ptx.cp_async_bulk(ring_smem + stage * stage_bytes, source, stage_bytes, barrier_of(ring_smem, stage))

    @device
    def start(ring_smem: Value, weights: Value, steps: Value) -> None:
        if cuda.threadIdx.x == 0:
            for stage in range(stages):
                ptx.mbarrier_init(barrier_of(ring_smem, stage))
                ptx.store_shared_word(barrier_of(ring_smem, stage) + 8, 0)
            ptx.fence_mbarrier_init()
            for stage in range(stages):
                if stage < steps:
                    load_stage(ring_smem, weights, stage, stage)

    @device
    def multiply(sums: Value, columns: Value, ring_smem: Value, weights: Value, step: Value, steps: Value) -> None:
        stage = uint32(uint32(step) % uint32(stages))
        right = tensor_cores.matrix_descriptor(ring_smem + stage * stage_bytes)
        left = main(columns)
        ptx.mbarrier_wait(barrier_of(ring_smem, stage), uint32(step) // uint32(stages) & 1)
        if split:
            small = cross(columns)
            fence(sums, 0, left + small)
            set_cross(sums, count, small, right + plane_bytes // 16)
            add_main(sums, count, left, right)
        else:
            fence(sums, 0, left)
            add_main(sums, 0, left, right)
        tensor_cores.wgmma_commit()

        # This warpgroup is done with the previous step's stage. The last one to say so refills it.
        done = uint32(uint32(step - 1) % uint32(stages))
        tells = (cuda.threadIdx.x & 127 == 0) & is_below(step - 1, max(int32(steps - stages), int32(0)))
        if tells and (last_group == 0 or ptx.atom_inc(barrier_of(ring_smem, done) + 8, last_group) == last_group):
            load_stage(ring_smem, weights, done, int32(step - 1 + stages))

    @device
    def complete(sums: Value) -> None:
        """Wait for the step's product.

        Tensor cores truncate as they add, which float32's accuracy cannot afford over a long sum.
        So a split product sums one step in the second half of `sums`, and it is added here.
        """
        wait(sums, count if split else 0)
        if split:
            for index in range(count):
                sums[index] += sums[count + index]

    return start, multiply, complete
