"""Adds a cell's terms to the derivative by the input. Atomic additions are the cost of that, so lanes join theirs.

Under a smooth flow, a lane's right corners are the next lane's left ones. That lane then adds both terms at once.
"""

from typing import NamedTuple

import numba
from numba import cuda, int32, uint32

from numbadcn.core.geometry import ceil_div
from numbadcn.cuda.kernels.backward import totals
from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, unrolled
from numbadcn.cuda.records.backward import Accumulation
from numbadcn.cuda.records.warping import Sampling
from numbadcn.sampling.frames import TOUCHES


class ScatterCode(NamedTuple):
    aim: Function  # (targets, takes, work, task, sample)
    add: Function  # (sums, work, task, (targets, takes, weights), query, channel, turn)


def build(config: Sampling, accumulation: Accumulation, stack: int) -> ScatterCode:
    """Return the code for sums that are rows of channels or, given a `stack`, an image for each so many planes."""
    real, width, corners = getattr(numba, config.real), config.width, config.cells.corners
    pairs = corners // 2 * (config.cells.sides[2] == 2 and not config.lane_bits)
    add_run, run, runs = totals.build(accumulation).add, accumulation.width, ceil_div(width, accumulation.width)
    shuffle, butterfly, pitch, count = ptx.shuffle(1), ptx.butterfly(config.real), runs * run, corners * runs * run

    @device
    def image_of(channel: Value) -> Value:
        return int32(uint32(channel) // uint32(max(stack, 1)))

    @device
    def aim(targets: Value, takes: Value, work: Value, task: Value, sample: Value) -> None:
        """Find each corner's pixel of the sums, or -1; and for each pair, whether it `takes` from the lane before."""
        exist, lane, size = cuda.local.array(corners, int32), cuda.threadIdx.x & 31, work.size
        first = task.item * size.z * size.y * size.x * (image_of(work.groups.value * work.channels) if stack else 1)
        put(targets, 0, sample.places)
        put(exist, 0, sample.exist)
        for corner in range(corners):
            adds = task.exists & (sample.state == TOUCHES) & (exist[corner] != 0)
            targets[corner] = int32(first + targets[corner]) if adds else int32(-1)
        for pair in range(pairs):
            left, right = targets[2 * pair], targets[2 * pair + 1]
            takes[pair] = int32(shuffle(right, lane - 1 & 31)) == left
            targets[2 * pair + 1] = int32(-1) if int32(shuffle(left, lane + 1 & 31)) == right else right

    @device
    def add_one(number: Value, sums: Value, targets: Value, terms: Value, where: Value) -> None:
        (channel, pixels, lot), target = where, targets[number // runs]
        channel = int32(channel + number % runs * run)
        if target >= 0:
            pixel = int32(target + image_of(channel) * pixels) if stack else target
            add_run(sums, pixel, 0 if stack else channel, terms, number, lot == number)

    add_all = unrolled(corners * runs, add_one)

    @device
    def add(sums: Value, work: Value, task: Value, aimed: Value, query: Value, channel: Value, turn: Value) -> None:
        (targets, takes, weights), terms = aimed, cuda.local.array(count, real)
        lane, size = cuda.threadIdx.x & 31, work.size
        for corner in range(corners):
            for index in range(width):
                terms[corner * pitch + index] = weights[corner] * query[index]
            for index in range(width, pitch):
                terms[corner * pitch + index] = 0
        for pair in range(pairs):
            for index in range(width):
                given = butterfly(terms[(2 * pair + 1) * pitch + index], lane ^ (lane - 1 & 31))
                terms[2 * pair * pitch + index] += given if takes[pair] else real(0)
        lot = totals.draw_lot(sums, (turn * work.channels + channel << 8) + cuda.threadIdx.x)
        where = int32(task.group * work.channels + channel), int32(size.z * size.y * size.x), lot
        add_all(0, sums, targets, terms, where)

    return ScatterCode(aim, add)
