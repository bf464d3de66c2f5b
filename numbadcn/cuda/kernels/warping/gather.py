"""Writes a `Warp`'s derivative by the query, which is the sum of the samples times their mask."""

import math

import numba
from numba import cuda, int32

from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.warping import arrays, samples
from numbadcn.cuda.kernels.warping.arrays import address, channel_address
from numbadcn.cuda.records.warping import Sampling
from numbadcn.sampling.frames import UNDEFINED


def build(config: Sampling, is_single: bool) -> Function:
    """Return the `gather` kernel. If an output `is_single`, it has one cell in all, which is located only once."""
    real, width, lane_bits = getattr(numba, config.real), config.width, config.lane_bits
    cells, corners, displaces = config.cells.total, config.cells.corners, config.displaces
    run, read_mask = config.run, arrays.mask_reader(config)
    find_task, below = arrays.task_finder(config.has_depth, lane_bits, run), arrays.descender(run)
    read, write = arrays.reader(config.image, width), arrays.writer(config.query, width)
    read_point, locate = samples.point_reader(config), samples.locator(config)

    @device
    def add_cell(sums: Value, image: Value, start: Value, sample: Value, mask: Value) -> None:
        places = cuda.local.array(corners, int32)
        exist = cuda.local.array(corners, int32)
        weights, values = cuda.local.array(corners, real), cuda.local.array((corners, width), real)
        put(places, 0, sample.places)
        put(exist, 0, sample.exist)
        put(weights, 0, sample.weights)
        for corner in range(corners):
            read(values[corner], ptx.mad_wide(places[corner], image.pixel, start), image.channel, exist[corner])
        for index in range(width):
            blend = real(math.nan) if sample.state >= UNDEFINED else real(0)
            for corner in range(corners):
                blend += weights[corner] * values[corner, index]
            sums[index] += mask * blend

    @device
    def add_taps(sums: Value, work: Value, task: Value, first_point: Value, start: Value) -> None:
        for tap in range(work.taps):
            point = read_point(work, task, tap) if tap else first_point
            for displacement in range(work.displacements if displaces else 1):
                mask = read_mask(work, task, tap, displacement)
                for cell in range(cells):
                    add_cell(sums, work.image, start, locate(work, point, displacement, cell), mask)

    @device
    def write_output(work: Value, task: Value, first_point: Value) -> None:
        sums = cuda.local.array(width, real)
        if is_single:
            sample, mask = locate(work, first_point, 0, 0), read_mask(work, task, 0, 0)
        channel = int32(((cuda.blockIdx.y << lane_bits) + (cuda.threadIdx.x & (1 << lane_bits) - 1)) * width)
        while channel < work.channels:
            start = channel_address(work, task.item, task.group, channel)
            for index in range(width):
                sums[index] = 0
            if is_single:
                add_cell(sums, work.image, start, sample, mask)
            else:
                add_taps(sums, work, task, first_point, start)
            write(address(work.query, task, channel), work.query.row, sums)
            channel = int32(channel + (cuda.gridDim.y << lane_bits) * width)

    def gather(work: Value) -> None:
        """A team takes a run of a group's outputs, and a lane `width` channels at once. Blocks along y share those."""
        first, row = find_task(work, cuda.threadIdx.x >> lane_bits), int32(0)
        ahead = read_point(work, first, 0)
        while row < run and below(work, first, row).exists:
            task, point, row = below(work, first, row), ahead, int32(row + 1)
            if row < run:
                ahead = read_point(work, below(work, first, row), 0)
            write_output(work, task, point)

    return gather
