"""The fused kernel's product on Hopper: `wgmma` runs while the threads gather the next step.

Shared memory holds a ring of stages, then 16 bytes for each: a barrier that tells when the stage has
arrived, and a count of the warps that are done with it. Warps never wait for one another.
"""

from numba import cuda, int32, int64, uint32

from numbadcn.cuda.kernels import operands, ptx, tensor_cores
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.records import Tile


@device
def matrix_descriptor(matrix_smem: Value) -> Value:
    """Rows of 128 bytes, swizzled, in groups of eight that are 1024 bytes apart."""
    return 1 << 62 | (1024 // 16) << 32 | 1 << 16 | int64(uint32(matrix_smem >> 4) & 0x3FFF)


def build(tile: Tile) -> tuple[Function, Function, Function]:
    stages, stage_bytes, plane_bytes = tile.stages, tile.stage_bytes, tile.plane_bytes
    split, last_warp, count = tile.split, tile.warps - 1, tile.filters // 2
    main, cross = operands.fragment(operands.main_term(tile.dtype)), operands.fragment(operands.column_cross_terms)
    add_main, add_cross = (tensor_cores.wgmma(dtype, tile.filters) for dtype in (tile.dtype, "bfloat16"))
    set_cross, wait = tensor_cores.wgmma("bfloat16", tile.filters, adds=False), tensor_cores.wgmma_wait(tile.filters)

    @device
    def barrier_of(ring_smem: Value, stage: Value) -> Value:
        return ring_smem + stages * stage_bytes + 16 * stage

    @device
    def load_stage(ring_smem: Value, weights: Value, stage: Value, step: Value) -> None:
        source = ptx.mad_wide(step, stage_bytes, weights)
        ptx.cp_async_bulk(ring_smem + stage * stage_bytes, source, stage_bytes, barrier_of(ring_smem, stage))

    @device
    def start(ring_smem: Value, weights: Value, steps: Value) -> None:
        stage = cuda.threadIdx.x
        if stage < stages:
            ptx.mbarrier_init(barrier_of(ring_smem, stage))
            ptx.store_shared_word(barrier_of(ring_smem, stage) + 8, 0)
            if stage < steps:
                load_stage(ring_smem, weights, stage, stage)
        cuda.syncthreads()  # the barriers exist before anyone waits on them

    @device
    def drain(sums: Value) -> None:
        """Wait for the last product.

        Tensor cores truncate as they add, which float32's accuracy cannot afford over a long sum.
        So a split product sums one step in the second half of `sums`, and it is added here.
        """
        wait(sums, count if split else 0)
        if split:
            for index in range(count):
                sums[index] += sums[count + index]

    @device
    def multiply(sums: Value, columns: Value, ring_smem: Value, weights: Value, step: Value, steps: Value) -> None:
        lap = uint32(uint32(step) // uint32(stages))
        stage = int32(step - lap * stages)
        right = matrix_descriptor(ring_smem + stage * stage_bytes)
        drain(sums)
        left = main(columns, 0), main(columns, 1), main(columns, 2), main(columns, 3)
        ptx.mbarrier_wait(barrier_of(ring_smem, stage), lap & 1)
        if split:
            small = cross(columns, 0), cross(columns, 1), cross(columns, 2), cross(columns, 3)
            tensor_cores.wgmma_fence()
            set_cross(sums, count, small[0], right + plane_bytes // 16)
            for part in range(1, 4):
                add_cross(sums, count, small[part], right + plane_bytes // 16 + 2 * part)
        else:
            tensor_cores.wgmma_fence()
        for part in range(4):
            add_main(sums, count if split else 0, left[part], right + 2 * part)
        tensor_cores.wgmma_commit()

        # This warp is done with the previous stage. The last warp to say so refills it.
        refill = int32(step - 1 + stages)
        if (cuda.threadIdx.x & 31 == 0) & (step > 0) & (refill < steps):
            done = stage - 1 if stage else stages - 1
            if ptx.atom_inc(barrier_of(ring_smem, done) + 8, last_warp) == last_warp:
                load_stage(ring_smem, weights, done, refill)

    return start, multiply, drain
