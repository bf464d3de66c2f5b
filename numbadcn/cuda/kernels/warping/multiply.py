"""Writes a `Warp`'s derivatives that take the query: by the mask, by the points, and by the input."""

import numba
from numba import cuda, int32

from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.warping import arrays, samples, scattering
from numbadcn.cuda.kernels.warping.arrays import address, channel_address
from numbadcn.cuda.records.backward import Accumulation
from numbadcn.cuda.records.warping import Sampling


def build(config: Sampling, accumulation: Accumulation | None, stack: int, shared: str) -> Function:
    """Return the `multiply` kernel, whose blocks along y have the "channels", "displacements" or "taps" `shared` out.

    It scatters if it has an `accumulation`.
    """
    real, width, lane_bits, corners = getattr(numba, config.real), config.width, config.lane_bits, config.cells.corners
    reads, scatters = bool(config.image), bool(accumulation)
    by_channel, by_displacement, by_tap = (shared == each for each in ("channels", "displacements", "taps"))
    read, read_query = arrays.reader(config.image, width), arrays.reader(config.query, width)
    aim, add = scattering.build(config, accumulation or Accumulation(config.real, 1, True, 0), stack)
    run = config.run
    find_task, below = arrays.task_finder(config.has_depth, lane_bits, run), arrays.descender(run)

    @device
    def share(is_shared: Value) -> Value:
        """Return the block's first index of a loop, and its step."""
        return (int32(cuda.blockIdx.y), int32(cuda.gridDim.y)) if is_shared else (int32(0), int32(1))

    @device
    def meet_query(dots: Value, work: Value, task: Value, sample: Value, mask: Value, turn: Value, sums: Value) -> None:
        places = cuda.local.array(corners, int32)
        exist = cuda.local.array(corners, int32)
        targets = cuda.local.array(corners, int32)
        takes = cuda.local.array(corners, int32)
        weights, values = cuda.local.array(corners, real), cuda.local.array((corners, width), real)
        query, image, (first, step) = cuda.local.array(width, real), work.image, share(by_channel)
        put(places, 0, sample.places)
        put(exist, 0, sample.exist)
        put(weights, 0, sample.weights)
        for corner in range(corners):
            dots[corner], weights[corner] = 0, weights[corner] * mask
        if scatters:
            aim(targets, takes, work, task, sample)
        channel = int32(((first << lane_bits) + (cuda.threadIdx.x & (1 << lane_bits) - 1)) * width)
        while channel < work.channels:
            read_query(query, address(work.query, task, channel), work.query.row, True)
            start = channel_address(work, task.item, task.group, channel)
            for corner in range(corners if reads else 0):
                read(values[corner], ptx.mad_wide(places[corner], image.pixel, start), image.channel, exist[corner])
            if scatters:
                add(sums, work, task, (targets, takes, weights), query, channel, turn)
            for corner in range(corners if reads else 0):
                for index in range(width):
                    dots[corner] += query[index] * values[corner, index]
            channel = int32(channel + (step << lane_bits) * width)

    read_point, take_tap = samples.point_reader(config), samples.tap_taker(config, meet_query, True)

    def multiply(work: Value, sums: Value) -> None:
        """A team takes a run of a group's outputs, and a lane `width` channels at once. All stay, for the shuffles."""
        first, (tap, step) = find_task(work, cuda.threadIdx.x >> lane_bits), share(by_tap)
        while tap < work.taps:
            ahead, row = read_point(work, first, tap), int32(0)
            while row < run:
                task, point, row = below(work, first, row), ahead, int32(row + 1)
                if row < run:
                    ahead = read_point(work, below(work, first, row), tap)
                take_tap(work, task, tap, point, share(by_displacement)[0], share(by_displacement)[1], sums)
            tap = int32(tap + step)

    return multiply
