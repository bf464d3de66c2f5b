"""The fused convolution: sample, multiply and finish, with the columns never leaving registers."""

from numba import cuda, float32, int32, uint8, uint32

from numbadcn.cuda.kernels import finish, gather, product_mma, product_wgmma, ptx
from numbadcn.cuda.kernels.indexing import divide, locate_pixel, pixel_address
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, unrolled
from numbadcn.cuda.records import OCTET, Finish, Sampler, Tile


def build(tile: Tile, sampler: Sampler, ending: Finish) -> Function:
    (request_words, sample_words, fetched_words), begin, prepare, fetch, blend = gather.build(tile.dtype, sampler)
    start, multiply, complete = (product_wgmma if tile.instruction == "wgmma" else product_mma).build(tile)
    bias_of, finish_octet = finish.build(ending)
    tile_pixels, tile_filters, stage_bytes = tile.pixels, tile.filters, tile.stage_bytes
    lead, ring_bytes = tile.lead, tile.ring_bytes
    count = tile.filters if tile.split and tile.instruction == "wgmma" else tile.filters // 2

    @device
    def finish_run(
        run: Value, sums: Value, row: Value, number: Value, pixel: Value, place: Value, output: Value, parts: Value
    ) -> None:
        """Finish this thread's octet of a run of 32 filters, or leave its part for `finish_sums`."""
        panel, group, first_filter, bias_smem = place
        first = int32(32 * run + OCTET * (cuda.threadIdx.x & 3))
        values = cuda.local.array(OCTET, float32)
        for index in range(OCTET):
            values[index] = sums[16 * run + 4 * (index // 2) + 2 * row + index % 2]
        if parts.parts == 1:
            bias = cuda.local.array(OCTET, float32)
            put(bias, 0, ptx.load_shared_floats(bias_smem + 4 * first) + ptx.load_shared_floats(bias_smem + 4 * first + 16))
            finish_octet(output, pixel_address(output.array, pixel), group, int32(first_filter + first), values, bias)
        else:
            part_at = parts.start + cuda.blockIdx.y * parts.part + number * parts.pixel
            finish.store_floats(part_at + 4 * (panel * tile_filters + 32 * run) + 16 * (cuda.threadIdx.x & 3), 64, values)

    finish_pixel = unrolled(tile_filters // 32, finish_run)

    def convolve(source: Value, depth: Value, pixels: Value, panels: Value, output: Value, parts: Value) -> None:
        """A matrix product with M = pixels, N = a group's filters and K = its channels times taps.

        A block owns a patch of pixels, a panel of filters and, when there are few such tiles, a part
        of K. A warp owns 16 pixels; lane 4 * r + q owns pixels r and r + 8, and octet q of every 32
        filters. Shared memory holds only weights, which leaves the rest to L1 for the samples.
        """
        patch, panel = divide(cuda.blockIdx.x, panels.total)
        group, own_panel = divide(panel, panels.per_group)
        first_step = int32(cuda.blockIdx.y * panels.block_steps)
        steps = min(panels.block_steps, int32(panels.steps - first_step))
        number = int32(patch * tile_pixels + (cuda.threadIdx.x >> 5) * 16 + (cuda.threadIdx.x >> 2 & 7))
        own = locate_pixel(pixels, number), locate_pixel(pixels, int32(number + 8))
        work = source, depth, group, own, first_step

        requests, samples = cuda.local.array(request_words, uint32), cuda.local.array(sample_words, uint32)
        tables = requests, samples, cuda.local.array(fetched_words, uint32)
        columns = cuda.local.array((2, 2, 4), uint32)
        sums = cuda.local.array(count, float32)
        for index in range(count):
            sums[index] = 0

        begin(tables, work)
        ring_smem = int32(ptx.shared_address(cuda.shared.array(0, uint8)) + 1023 & ~1023)
        weights = panels.start + (panel * panels.steps + first_step) * stage_bytes
        first_filter, bias_smem = int32(own_panel * tile_filters), int32(ring_smem + ring_bytes)
        bias = bias_of(output, group, int32(first_filter + cuda.threadIdx.x))
        start(ring_smem, weights, steps)
        if cuda.threadIdx.x < tile_filters:
            ptx.store_shared_word(bias_smem + 4 * cuda.threadIdx.x, ptx.float_bits(bias))
        cuda.syncthreads()  # the ring's barriers and the bias are there before anyone reads them

        step = int32(0)
        prepare(tables, work, 0, 1)
        if lead:
            fetch(tables, work, 0)
            prepare(tables, work, 1, steps)
        while step < steps:
            if not lead:
                fetch(tables, work, step)
            blend(columns, tables)
            if lead and int32(step + 1) < steps:
                fetch(tables, work, step + 1)
            multiply(sums, columns, ring_smem, weights, step, steps)
            prepare(tables, work, step + (2 if lead else 1), steps)
            complete(sums)
            step = int32(step + 1)

        place = panel, group, first_filter, bias_smem
        if number < pixels.total:
            finish_pixel(0, sums, 0, number, own[0], place, output, parts)
        if number + 8 < pixels.total:
            finish_pixel(0, sums, 1, int32(number + 8), own[1], place, output, parts)

    return convolve
