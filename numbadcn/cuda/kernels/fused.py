"""The fused convolution: sample, multiply and finish, with the columns never leaving registers."""

from numba import cuda, float32, int32, uint8, uint32

from numbadcn.cuda.kernels import finish, gather, product_mma, product_wgmma, ptx
from numbadcn.cuda.kernels.indexing import divide, locate_pixel, pixel_address
from numbadcn.cuda.kernels.lowering import Function, Value
from numbadcn.cuda.records import OCTET, Finish, Sampler, Tile


def build(tile: Tile, sampler: Sampler, ending: Finish) -> Function:
    round_steps, lane_samples, words, request_round, resolve_round, gather_step = gather.build(tile.dtype, sampler)
    start, multiply, drain = (product_wgmma if tile.instruction == "wgmma" else product_mma).build(tile)
    finish_octet = finish.build(ending)
    tile_pixels, tile_filters, stage_bytes = tile.pixels, tile.filters, tile.stage_bytes
    count = tile.filters if tile.split and tile.instruction == "wgmma" else tile.filters // 2

    def convolve(source: Value, depth: Value, pixels: Value, panels: Value, output: Value, parts: Value) -> None:
        """A matrix product with M = pixels, N = a group's filters and K = its channels times taps.

        A block owns a patch of pixels, a panel of filters and, when there are few such tiles, a part
        of K. A warp owns 16 pixels; lane 4 * r + q owns pixels r and r + 8, and octet q of every 32
        filters. Shared memory holds only weights, which leaves the rest to L1 for the samples.
        """
        patch, panel = divide(cuda.blockIdx.x, panels.total)
        group, own_panel = divide(panel, panels.per_group)
        first_step = int32(cuda.blockIdx.y * panels.block_steps)
        steps = int32(min(panels.block_steps, panels.steps - first_step))
        number = int32(patch * tile_pixels + (cuda.threadIdx.x >> 5) * 16 + (cuda.threadIdx.x >> 2 & 7))
        own = locate_pixel(pixels, number), locate_pixel(pixels, int32(number + 8))

        requests = cuda.local.array((lane_samples, 3), uint32)
        samples = cuda.local.array((lane_samples, words), uint32)
        columns = cuda.local.array((4, 2, 2), uint32)
        sums = cuda.local.array(count, float32)
        for index in range(count):
            sums[index] = 0

        request_round(requests, source, depth, own, group, first_step)
        ring_smem = int32(ptx.shared_address(cuda.shared.array(0, uint8)) + 1023 & ~1023)
        weights = panels.start + (panel * panels.steps + first_step) * stage_bytes
        start(ring_smem, weights, steps)
        step = int32(0)
        while step < steps:
            step_of_round = int32(step & round_steps - 1)
            if step_of_round == 0:
                resolve_round(samples, requests, source, depth, own, group, int32(first_step + step))
                request_round(requests, source, depth, own, group, int32(first_step + step + round_steps))
            gather_step(columns, samples, source, step_of_round)
            multiply(sums, columns, ring_smem, weights, step, steps)
            step = int32(step + 1)
        drain(sums)

        values = cuda.local.array(OCTET, float32)
        for row in range(2):
            if number + 8 * row < pixels.total:
                pixel_at = pixel_address(output.array, own[row])
                part_at = parts.start + cuda.blockIdx.y * parts.part + (number + 8 * row) * parts.pixel
                for run in range(tile_filters // 32):
                    first = int32(32 * run + OCTET * (cuda.threadIdx.x & 3))
                    for index in range(OCTET):
                        values[index] = sums[16 * run + 4 * (index // 2) + 2 * row + index % 2]
                    if parts.parts == 1:
                        finish_octet(output, pixel_at, group, int32(own_panel * tile_filters + first), values)
                    else:
                        finish.store_floats(part_at + 4 * (panel * tile_filters + first), values)

    return convolve
