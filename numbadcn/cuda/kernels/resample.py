"""Samples an image with the general sampler: for its columns, and for the gradients of the offsets and the mask."""

import math

import numba
from numba import cuda, int32, uint32

from numbadcn._problem import ITEM_BYTES, sum_type
from numbadcn.cuda.backward_records import THREADS, Corners
from numbadcn.cuda.kernels import adjacent, corners, ptx
from numbadcn.cuda.kernels.corners import column_of
from numbadcn.cuda.kernels.indexing import divide
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row
from numbadcn.cuda.kernels.split_array import high_and_low


def build(config: Corners, width: int, reads: bool, writes: bool, split: bool) -> Function:
    """A thread takes `width` channels at once. The kernel `reads` the columns' gradient, and `writes` the columns,
    each as two bfloat16 parts if they are `split`."""
    kind, size, count, axes = sum_type(config.dtype), ITEM_BYTES[config.dtype], config.total, len(config.moved)
    real, room = getattr(numba, kind), max(axes, 1)
    corner_words = 4 * count
    begin, find, corner_pixel, weight, store_slopes = corners.build(config)
    (fetch, unpack), take = adjacent.reader(config.dtype, width), table_row(4)
    write, shuffle, butterfly = adjacent.writer(config.dtype, width), ptx.shuffle(5), ptx.butterfly(kind)

    @device
    def blend(
        samples: Value, image: Value, cell: Value, channel: Value, column_at: Value, weights: Value, dots: Value
    ) -> None:
        """For some channels of a sample: add each corner times their gradient to `dots`, and store their blend."""
        grad, values, sums = cuda.local.array(width, real), cuda.local.array(width, real), cuda.local.array(width, real)
        fetched = cuda.local.array(corner_words, uint32)
        first = ptx.mad_wide(cell[0], image.pixel_bytes, image.start + channel * size)
        for corner in range(count):
            address = (
                ptx.mad_wide(corner_pixel(samples, (0, cell[1]), corner), image.pixel_bytes, first) if corner else first
            )
            put(fetched, 4 * corner, fetch(address, cell[2] & 1 << corner))
        if reads:
            unpack(grad, fetch(column_at, True))
        for corner in range(count):
            unpack(values, take(fetched, corner))
            for index in range(width):
                term = weights[corner] * values[index]
                sums[index] = sums[index] + term if corner else term
                if reads:
                    dots[corner] += grad[index] * values[index]
        if split:
            for index in range(width):
                sums[index] = ptx.bits_float(high_and_low(sums[index]))
        if writes:
            write(column_at, sums)

    @device
    def take_samples(samples: Value, pixels: Value, arrays: Value, teams: Value, number: Value, task: Value) -> None:
        """Each of a team's first `turns` lanes finds one sample. The team shares each one's channels in turn."""
        (columns, image, grads), (tap, group) = arrays, divide(task, samples.groups)
        lanes, lane = int32(1 << teams.lane_bits), int32(cuda.threadIdx.x & 31)
        own = int32(lane & lanes - 1)
        exists = (own < teams.turns) & (number < pixels.total) & (tap < samples.taps.value)

        fractions, weights, dots = (
            cuda.local.array(room, real),
            cuda.local.array(count, real),
            cuda.local.array(count, real),
        )
        tap = min(tap, int32(samples.taps.value - 1))
        pixel, column, cell, scale, (undefined, outside), _ = find(
            samples, columns, begin(samples, pixels, number), (tap, group), fractions
        )
        cell = cell[0], cell[1], int32(0) if outside and not reads else cell[2]  # only a slope reads the image at -1
        first_channel = int32(group * samples.group_channels)
        if reads and exists and teams.turns > 1:
            ptx.prefetch(columns.start + (column + column_of(columns, first_channel)) * size)
        for corner in range(count):
            weights[corner] = real(math.nan) if undefined else weight(fractions, corner, -1) * scale
            dots[corner] = real(math.nan) if undefined else real(0)

        shared, sums = cuda.local.array(count, real), cuda.local.array(count, real)
        for turn in range(teams.turns):
            words = shuffle((column if exists else -1, cell[0], cell[1], cell[2], first_channel), lane - own + turn)
            for corner in range(count):
                shared[corner], sums[corner] = butterfly(weights[corner], own ^ turn), 0
            at, channel = int32(words[0]), int32(words[4] + own * width)
            while (at >= 0) & (channel < int32(words[4] + samples.group_channels)):
                column_at = ptx.mad_wide(at + column_of(columns, channel), size, columns.start)
                blend(samples, image, words[1:4], channel, column_at, shared, sums)
                channel = int32(channel + lanes * width)
            if reads:
                flipped = int32(1)
                while flipped < lanes:
                    for corner in range(count):
                        sums[corner] += butterfly(sums[corner], flipped)
                    flipped = int32(2 * flipped)
                for corner in range(count):
                    dots[corner] = sums[corner] if (own == turn) & (cell[2] != 0) else dots[corner]
        if reads and exists:
            store_slopes(samples, grads, (pixel, tap, group, scale), fractions, dots)

    def resample(samples: Value, pixels: Value, columns: Value, image: Value, teams: Value, grads: Value) -> None:
        """Replace the gradient in `columns` with the columns, and fill `grads`, the offset's and the mask's.

        A warp keeps a run of adjacent pixels, whose offsets are adjacent too, through several sets of tasks.
        """
        lane = int32(cuda.threadIdx.x & 31)
        index = int32((lane >> teams.lane_bits) * teams.turns + (lane & (1 << teams.lane_bits) - 1))
        run, task_set = divide(int32(cuda.blockIdx.x * (THREADS // 32) + (cuda.threadIdx.x >> 5)), teams.run_warps)
        number = int32(run * ((32 >> teams.lane_bits) * teams.turns >> teams.task_bits) + (index >> teams.task_bits))
        while task_set < teams.task_sets:
            task = int32((task_set << teams.task_bits) + (index & (1 << teams.task_bits) - 1))
            take_samples(samples, pixels, (columns, image, grads), teams, number, task)
            task_set = int32(task_set + teams.run_warps.value)

    return resample
