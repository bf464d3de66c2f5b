"""The fused convolution samples, multiplies and finishes in one kernel, so the columns never leave registers."""

from numba import cuda, float32, int32, uint8, uint32

from numbadcn.cuda.kernels.fused import epilogue, gather, product_mma, product_wgmma
from numbadcn.cuda.kernels.fused.epilogue import Block
from numbadcn.cuda.kernels.fused.gather import Tables, Work
from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS
from numbadcn.cuda.kernels.samplers.protocol import sampler_code
from numbadcn.cuda.records.forward import Finish, Sampler, Tile


def build(tile: Tile, sampler: Sampler, finishing: Finish) -> Function:
    code, locate = sampler_code(tile.dtype, sampler), PLACEMENTS[finishing.placement].locate
    (request_words, round_words, step_words, fetched_words), anchor, begin, prepare, fetch, blend = gather.build(
        code, sampler
    )
    start, multiply, complete = (product_wgmma if tile.instruction == "wgmma" else product_mma).build(tile)
    bias_of, target_of, store = epilogue.build(tile, finishing)
    tile_pixels, tile_filters, lead = tile.pixels, tile.filters, tile.lead
    stage_bytes, ring_bytes, scaled, blends = tile.stage_bytes, tile.ring_bytes, finishing.scaled, code.holds_corners
    sum_count = tile.filters if tile.split and tile.instruction == "wgmma" else tile.filters // 2

    def convolve(source: Value, depth: Value, pixels: Value, panels: Value, output: Value, parts: Value) -> None:
        """Convolve as a matrix product with M = pixels, N = a group's filters and K = its channels times taps.

        A block owns a patch of pixels, a panel of filters and, when there are few such tiles, a part
        of K. A warp owns 16 pixels; lane 4 * r + q owns pixels r and r + 8, and fragment q of every 32
        filters. Shared memory holds a ring of weights and then the bias and scale; the rest is L1, for samples.
        """
        patch, panel = divide(cuda.blockIdx.x, panels.total)
        group, own_panel = divide(panel, panels.per_group)
        first_filter, first_step = (int32(own_panel * tile_filters), int32(cuda.blockIdx.y * panels.block_steps))
        steps = min(panels.block_steps, int32(panels.steps - first_step))
        first_pixel = int32(patch * tile_pixels)
        number = int32(first_pixel + (cuda.threadIdx.x >> 5) * 16 + (cuda.threadIdx.x >> 2 & 7))
        own = locate(pixels, number), locate(pixels, number + 8)
        work = Work(source, depth, group, anchor(source, own), first_step)

        requests, samples = cuda.local.array(request_words, uint32), cuda.local.array(round_words, uint32)
        tables = Tables(
            requests, samples, cuda.local.array(step_words, uint32), cuda.local.array(fetched_words, uint32)
        )
        columns, sums = cuda.local.array((2, 2, 4), uint32), cuda.local.array(sum_count, float32)
        for index in range(sum_count):
            sums[index] = 0

        begin(tables, work)
        bias, scale = bias_of(output, group, int32(first_filter + cuda.threadIdx.x))
        ring_smem = int32(ptx.shared_address(cuda.shared.array(0, uint8)) + 1023 & ~1023)
        weights = panels.start + (panel * panels.steps + first_step) * stage_bytes
        start(ring_smem, weights, steps)
        upper = target_of(number, own[0], panel, pixels, output, parts)
        lower = target_of(int32(number + 8), own[1], panel, pixels, output, parts)
        if cuda.threadIdx.x < tile_filters:
            bias_smem = ring_smem + ring_bytes + 4 * cuda.threadIdx.x
            ptx.store_shared_word(bias_smem, ptx.float_bits(bias))
            if scaled:
                ptx.store_shared_word(bias_smem + 4 * tile_filters, ptx.float_bits(scale))
        cuda.syncthreads()  # the ring is ready and the bias is there before anyone reads them

        step = int32(0)
        prepare(tables, work, step, steps)
        if lead:
            fetch(0, tables, source)
            fetch(1, tables, source)
            prepare(tables, work, step + 1, steps)
        while step < steps:
            leads = lead and int32(step + 1) < steps
            if not lead:
                fetch(0, tables, source)
                fetch(1, tables, source)
            blend(0, columns, tables)
            if leads:
                fetch(0, tables, source)
            blend(1, columns, tables)
            if leads and not blends:
                fetch(1, tables, source)
            multiply(sums, columns, ring_smem, weights, step, steps)
            if leads and blends:  # so many loads would hold the product up
                fetch(1, tables, source)
            prepare(tables, work, step + (2 if lead else 1), steps)
            complete(sums)
            step = int32(step + 1)

        store(sums, upper, lower, Block(group, first_filter, first_pixel, ring_smem), pixels, output, parts)

    return convolve
