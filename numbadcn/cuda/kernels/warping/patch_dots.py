"""Correlates over wide windows: the derivatives by the mask and by the points. See `patches`."""

from numba import cuda, float32, int32, uint32

from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.warping import arrays, patches, samples
from numbadcn.cuda.kernels.warping.arrays import address, channel_address
from numbadcn.cuda.kernels.warping.patches import first_place, origin_of, pixel_address, pixel_of
from numbadcn.cuda.records.warping import QUERIES, Patching, Sampling


def build(config: Sampling, patching: Patching) -> Function:
    assert config.query and config.image
    (begin, _, next_box, entry, _), corners = patches.build(config, patching), config.cells.corners
    slab, vectors, warps, pitch = patching.slab, patching.slab // 16, patching.warps, patching.pitch
    read, read_query, count = arrays.reader(config.image, 4), arrays.reader(config.query, 4), 4 * vectors
    multiply, find_task = (
        patches.multiplier(config.query.dtype, config.image.dtype),
        arrays.task_finder(config.has_depth, 1),
    )

    @device
    def take_box(work: Value, warp: Value, box: Value, group: Value, channel: Value, queries: Value) -> None:
        """Add a slab's dot products to the table. The same lane has an entry in every slab."""
        row, pair = int32((cuda.threadIdx.x & 31) >> 2), int32(2 * (cuda.threadIdx.x & 3))
        values, sums = cuda.local.array((vectors, 4), float32), cuda.local.array(count, float32)
        start, size = channel_address(work, box.item, group, channel), work.image.channel
        starts = origin_of(warp, box, row), origin_of(warp, box, row + 8)
        for eighth in range(box.pixels + 7 >> 3):
            at, exists = pixel_address(work, start, pixel_of(box, 8 * eighth + row)), 8 * eighth + row < box.pixels
            for vector in range(vectors):
                read(values[vector], at + 16 * vector * size, size, exists & (channel + 16 * vector < work.channels))
                put(sums, 4 * vector, (float32(0), float32(0), float32(0), float32(0)))
            for step in range(0, 4, 2):
                for vector in range(vectors):
                    upper, lower = queries[0, vector], queries[1, vector]
                    left = upper[step], lower[step], upper[step + 1], lower[step + 1]
                    multiply(sums, 4 * vector, left, (values[vector, step], values[vector, step + 1]))
            for index in range(4):
                own, dot = (
                    entry(starts[1] if index >> 1 else starts[0], pixel_of(box, 8 * eighth + pair + index % 2)),
                    sums[index],
                )
                for vector in range(1, vectors):
                    dot += sums[4 * vector + index]
                if own >= 0:
                    warp.table[uint32(row + 8 * (index >> 1)), uint32(own)] += dot

    @device
    def look_up(dots: Value, work: Value, task: Value, sample: Value, mask: Value, turn: Value, own: Value) -> None:
        places = cuda.local.array(corners, int32)
        put(places, 0, sample.places)
        for corner in range(corners):  # one that does not exist may be anything
            dots[corner] = own[0][min(uint32(places[corner] - own[1]), uint32(pitch - 1))]

    read_point, take_tap = samples.point_reader(config), samples.tap_taker(config, look_up, False)

    def patch_dots(work: Value) -> None:
        """M is a warp's queries, N a box's pixels and K a slab of channels, of which a lane loads four in each 16."""
        table = cuda.shared.array((warps, QUERIES, pitch), float32)
        origins = cuda.shared.array((warps, QUERIES, 3), int32)
        (warp, task), lane = begin(work, table, origins), cuda.threadIdx.x & 31
        queries = cuda.local.array((2, vectors, 4), float32)
        for number in range((work.channels + slab - 1) // slab):
            channel = int32(number * slab + 4 * (lane & 3))
            for half in range(2):
                at = address(work.query, find_task(work, warp.first + 8 * half + (lane >> 2)), channel)
                for vector in range(vectors):
                    exists = channel + 16 * vector < work.channels
                    read_query(queries[half, vector], at + 16 * vector * work.query.row, work.query.row, exists)
            box = next_box(work, warp, 0)
            while box.members:
                take_box(work, warp, box, task.group, channel, queries)
                box = next_box(work, warp, box.done)
        cuda.syncwarp()  # the table is whole
        own = warp.table[uint32(lane >> 1)], first_place(work, warp)
        take_tap(work, task, 0, read_point(work, task, 0), lane & 1, 2, own)

    return patch_dots
