"""Adds up the derivative by the input over wide windows, with one addition for each pixel of a box. See `patches`."""

from numba import cuda, float32, int32, uint32

from numbadcn.cuda.kernels.backward import totals
from numbadcn.cuda.kernels.lowering import Function, Value, device, unrolled
from numbadcn.cuda.kernels.warping import arrays, patches
from numbadcn.cuda.kernels.warping.arrays import address
from numbadcn.cuda.kernels.warping.patches import origin_of, pixel_of
from numbadcn.cuda.records.backward import Accumulation
from numbadcn.cuda.records.warping import QUERIES, Patching, Sampling


def build(config: Sampling, patching: Patching, accumulation: Accumulation) -> Function:
    assert config.query and accumulation.width == 4
    begin, weigh, next_box, _, weight = patches.build(config, patching)
    (height, width, slab, warps), vectors, pitch = patching, patching.slab // 32, patching.pitch
    read, add_run, count = arrays.reader(config.query, 4), totals.build(accumulation).add, 8 * vectors
    multiply, find_task = patches.multiplier(config.query.dtype, "float32"), arrays.task_finder(config.has_depth, 1)

    @device
    def add(work: Value, sums: Value, where: Value, pixel: Value, terms: Value, carries: Value) -> None:
        (item, group, channel), size = where, work.size
        if channel < work.channels:
            place = int32((item * size.y + pixel[0]) * size.x + pixel[1])
            add_run(sums, place, int32(group * work.channels + channel), terms, 0, carries)

    @device
    def add_wild(work: Value, warp: Value, sums: Value, query: Value, channel: Value) -> None:
        """Add those of four channels that are not finite to one patch. In a box they would reach every pixel."""
        task, own, weights = find_task(work, warp.first + query), warp.origins[uint32(query)], warp.table[uint32(query)]
        values = cuda.local.array(4, float32)
        terms = cuda.local.array(4, float32)
        read(values, address(work.query, task, channel), work.query.row, channel < work.channels)
        for entry in range(height * width):
            for index in range(4):
                terms[index] = weights[entry] * values[index] if values[index] - values[index] != 0 else float32(0)
            if weights[entry] != 0:
                pixel = own[1] + entry // width, own[2] + entry % width
                add(work, sums, (task.item, task.group, channel), pixel, terms, False)

    @device
    def read_queries(work: Value, warp: Value, sums: Value, channel: Value, queries: Value) -> None:
        quad, is_wild = cuda.threadIdx.x & 3, False
        for quarter in range(4):
            at = address(work.query, find_task(work, warp.first + 4 * quarter + quad), channel)
            for vector in range(vectors):
                exists = channel + 32 * vector < work.channels
                read(queries[quarter, vector], at + 32 * vector * work.query.row, work.query.row, exists)
        for number in range(16 * vectors):
            own, index = queries[number & 3, number >> 4], number >> 2 & 3
            is_finite = own[index] - own[index] == 0
            own[index], is_wild = own[index] if is_finite else float32(0), is_wild | (not is_finite)
        for number in range(4 * vectors if is_wild else 0):
            add_wild(work, warp, sums, 4 * (number & 3) + quad, int32(channel + 32 * (number >> 2)))

    @device
    def add_products(number: Value, work: Value, sums: Value, box: Value, where: Value, products: Value) -> None:
        """Add four adjacent channels to one of the lane's two pixels. They are two sums of two tiles."""
        (group, channel, first, lot), vector, terms = where, number >> 1, cuda.local.array(4, float32)
        for index in range(4):
            terms[index] = products[8 * vector + 2 * index + (number & 1)]
        if first + (number & 1) < box.pixels:
            own = box.item, group, int32(channel + 32 * vector)
            add(work, sums, own, pixel_of(box, first + (number & 1)), terms, lot == number)

    add_all = unrolled(2 * vectors, add_products)

    @device
    def take_box(work: Value, warp: Value, sums: Value, box: Value, where: Value, queries: Value) -> None:
        (group, channel), row, quad = where, int32((cuda.threadIdx.x & 31) >> 2), int32(cuda.threadIdx.x & 3)
        products = cuda.local.array(count, float32)
        for eighth in range(box.pixels + 7 >> 3):
            pixel = pixel_of(box, 8 * eighth + row)
            for index in range(count):
                products[index] = 0
            for step in range(2):
                near, far = 8 * step + quad, 8 * step + 4 + quad
                right = (
                    weight(warp, near, origin_of(warp, box, near), pixel),
                    weight(warp, far, origin_of(warp, box, far), pixel),
                )
                for tile in range(2 * vectors):
                    early, late, at = queries[2 * step, tile >> 1], queries[2 * step + 1, tile >> 1], 2 * (tile & 1)
                    multiply(products, 4 * tile, (early[at], early[at + 1], late[at], late[at + 1]), right)
            first = int32(8 * eighth + 2 * quad)
            lot = totals.draw_lot(sums, (box.members << 16) + (first + warp.first * 4096) * 31 + channel // slab * 8191)
            add_all(0, work, sums, box, (group, channel, first, lot), products)

    def patch_scatter(work: Value, sums: Value) -> None:
        """M is a slab of channels, of which a lane has four in each 32. N is a box's pixels, and K a warp's queries."""
        table = cuda.shared.array((warps, QUERIES, pitch), float32)
        origins = cuda.shared.array((warps, QUERIES, 3), int32)
        (warp, task), queries = begin(work, table, origins), cuda.local.array((4, vectors, 4), float32)
        weigh(work, warp, task)
        for number in range((work.channels + slab - 1) // slab):
            channel = int32(number * slab + (cuda.threadIdx.x & 28))
            read_queries(work, warp, sums, channel, queries)
            box = next_box(work, warp, 0)
            while box.members:
                take_box(work, warp, sums, box, (task.group, channel), queries)
                box = next_box(work, warp, box.done)

    return patch_scatter
