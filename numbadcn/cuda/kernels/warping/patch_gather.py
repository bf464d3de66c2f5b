"""Writes the derivative by the query over wide windows. See `patches`."""

from numba import cuda, float32, int32, uint32

from numbadcn.cuda.kernels.lowering import Function, Value, device, unrolled
from numbadcn.cuda.kernels.warping import arrays, patches
from numbadcn.cuda.kernels.warping.arrays import address, channel_address
from numbadcn.cuda.kernels.warping.patches import origin_of, pixel_address, pixel_of
from numbadcn.cuda.records.warping import QUERIES, Patching, Sampling


def build(config: Sampling, patching: Patching) -> Function:
    assert config.image
    begin, weigh, next_box, _, weight = patches.build(config, patching)
    (height, width, slab, warps), vectors, pitch = patching, patching.slab // 32, patching.pitch
    read, write, count = arrays.reader(config.image, 4), arrays.writer(config.query, 4), 16 * vectors
    multiply, find_task = patches.multiplier("float32", config.image.dtype), arrays.task_finder(config.has_depth, 1)

    @device
    def take_box(work: Value, warp: Value, box: Value, group: Value, first: Value, sums: Value) -> None:
        row, pair = int32((cuda.threadIdx.x & 31) >> 2), int32(2 * (cuda.threadIdx.x & 3))
        values, channel = cuda.local.array((2, vectors, 4), float32), int32(first + 4 * row)
        start, size = channel_address(work, box.item, group, channel), work.image.channel
        upper, lower = origin_of(warp, box, row), origin_of(warp, box, row + 8)
        for eighth in range(box.pixels + 7 >> 3):
            number = int32(8 * eighth + pair)
            even, odd = pixel_of(box, number), pixel_of(box, number + 1)
            for side in range(2):
                at = pixel_address(work, start, odd if side else even)
                for vector in range(vectors):
                    exists = (number + side < box.pixels) & (channel + 32 * vector < work.channels)
                    read(values[side, vector], at + 32 * vector * size, size, exists)
            left = weight(warp, row, upper, even), weight(warp, row + 8, lower, even)
            left_odd = weight(warp, row, upper, odd), weight(warp, row + 8, lower, odd)
            for tile in range(4 * vectors):
                right = values[0, tile >> 2, tile & 3], values[1, tile >> 2, tile & 3]
                multiply(sums, 4 * tile, left + left_odd, right)

    @device
    def sum_alone(work: Value, warp: Value, task: Value, query: Value, channel: Value, sums: Value) -> None:
        """Sum four channels over one patch. In a box, a value that is not finite would reach every query."""
        own, weights, values = warp.origins[uint32(query)], warp.table[uint32(query)], cuda.local.array(4, float32)
        start = channel_address(work, task.item, task.group, channel)
        for index in range(4):
            sums[index] = weights[pitch - 1]
        for entry in range(height * width):
            at = pixel_address(work, start, (own[1] + entry // width, own[2] + entry % width))
            read(values, at, work.image.channel, weights[entry] != 0)
            for index in range(4):
                sums[index] += weights[entry] * values[index]

    @device
    def store(work: Value, warp: Value, query: Value, channel: Value, values: Value) -> None:
        task, total = find_task(work, warp.first + query), warp.table[uint32(query), pitch - 1]
        for index in range(4):
            total += values[index]
        if task.exists & (channel < work.channels):
            if total - total != 0:
                sum_alone(work, warp, task, query, channel, values)
            write(address(work.query, task, channel), work.query.row, values)

    @device
    def store_run(number: Value, work: Value, warp: Value, first: Value, sums: Value) -> None:
        """Store four adjacent channels, which are the same sum of four tiles."""
        vector, own, lane, values = number >> 2, number & 3, cuda.threadIdx.x & 31, cuda.local.array(4, float32)
        for index in range(4):
            values[index] = sums[16 * vector + 4 * index + own]
        channel = int32(first + 32 * vector + 8 * (lane & 3) + 4 * (own & 1))
        store(work, warp, int32((lane >> 2) + 8 * (own >> 1)), channel, values)

    store_all = unrolled(4 * vectors, store_run)

    def patch_gather(work: Value) -> None:
        """M is a warp's queries, K a box's pixels and N a slab of channels, of which a lane loads four in each 32."""
        table = cuda.shared.array((warps, QUERIES, pitch), float32)
        origins = cuda.shared.array((warps, QUERIES, 3), int32)
        (warp, task), sums = begin(work, table, origins), cuda.local.array(count, float32)
        weigh(work, warp, task)
        for number in range((work.channels + slab - 1) // slab):
            for index in range(count):
                sums[index] = 0
            box = next_box(work, warp, 0)
            while box.members:
                take_box(work, warp, box, task.group, number * slab, sums)
                box = next_box(work, warp, box.done)
            store_all(0, work, warp, number * slab, sums)

    return patch_gather
