"""Samples an image with the general sampler: for its columns, and for the gradients of the offsets and the mask."""

import math

import numba
from numba import cuda, int32, uint32

from numbadcn._problem import ITEM_BYTES, sum_type
from numbadcn.cuda.kernels.arrays.split_array import high_and_low
from numbadcn.cuda.kernels.instructions import adjacent, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row
from numbadcn.cuda.kernels.samplers import corners
from numbadcn.cuda.kernels.samplers.corners import column_of
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.records.backward import THREADS, Corners


def build(config: Corners, width: int, lane_bits: int, reads: bool, writes: bool, split: bool) -> Function:
    """A thread takes `width` channels at once, in a team of 2**lane_bits.

    The kernel `reads` the columns' gradient, and `writes` the columns, each as two bfloat16 parts if they are `split`.
    """
    kind, size, count = sum_type(config.dtype), ITEM_BYTES[config.dtype], config.total
    real, corner_words, lanes = getattr(numba, kind), 4 * count, 1 << lane_bits
    anchor, find, weigh, _, corner_step, store_slopes = corners.build(config)
    (fetch, unpack), take = adjacent.reader(config.dtype, width), table_row(4)
    write, shuffle, butterfly = (
        adjacent.writer(config.dtype, width),
        ptx.shuffle(4 + config.step_words),
        ptx.butterfly(kind),
    )

    @device
    def use(fetched: Value, grad: Value, column_at: Value, weights: Value, owner: Value, dots: Value) -> None:
        """Add each corner times the gradient to `dots`, and store their blend by the lane `owner`'s `weights`."""
        grads, values, sums = (
            cuda.local.array(width, real),
            cuda.local.array(width, real),
            cuda.local.array(width, real),
        )
        unpack(grads, grad)
        for corner in range(count):
            unpack(values, take(fetched, corner))
            shared = butterfly(weights[corner], owner ^ cuda.threadIdx.x & 31) if writes else real(0)
            for index in range(width):
                sums[index] = sums[index] + shared * values[index] if corner else shared * values[index]
                if reads:
                    dots[corner] += grads[index] * values[index]
        if split:
            for index in range(width):
                sums[index] = ptx.bits_float(high_and_low(sums[index]))
        if writes and column_at:
            write(column_at, sums)

    @device
    def take_sample(
        samples: Value, columns: Value, image: Value, words: Value, weights: Value, owner: Value, dots: Value
    ) -> None:
        """The whole warp goes round the loop, and a lane with nothing to do gets zeros."""
        (at, first_channel, start, present), steps = words[:4], words[4:]
        fetched, skipped = cuda.local.array(corner_words, uint32), int32(0)
        while skipped < samples.group_channels:
            own = int32(skipped + (cuda.threadIdx.x & lanes - 1) * width)
            channel, exists = int32(first_channel + own), (int32(at) >= 0) & (own < samples.group_channels)
            first, inside = (
                ptx.mad_wide(start, image.pixel_bytes, image.start + channel * size),
                present if exists else uint32(0),
            )
            for corner in range(count):
                address = ptx.mad_wide(corner_step(samples, steps, corner), image.pixel_bytes, first)
                put(fetched, 4 * corner, fetch(address if corner else first, inside & 1 << corner))
            column_at = ptx.mad_wide(int32(at) + column_of(columns, channel), size, columns.start)
            use(fetched, fetch(column_at, exists & reads), column_at if exists else 0, weights, owner, dots)
            skipped = int32(skipped + lanes * width)

    @device
    def take_samples(samples: Value, pixels: Value, arrays: Value, teams: Value, number: Value, task: Value) -> None:
        """Each of a team's first `iterations` lanes finds one sample. The team shares each one's channels in turn."""
        (columns, image, grads), (tap, group) = arrays, divide(task, samples.groups)
        lane = int32(cuda.threadIdx.x & 31)
        own = int32(lane & lanes - 1)
        exists = (own < teams.iterations) & (number < pixels.total) & (tap < samples.taps.value)

        weights, dots, sums = (
            cuda.local.array(count, real),
            cuda.local.array(count, real),
            cuda.local.array(count, real),
        )
        tap, anchored = min(tap, int32(samples.taps.value - 1)), anchor(samples, pixels, number)
        sample, first_channel = find(samples, columns, anchored, tap, group), int32(group * samples.group_channels)
        present = int32(0) if sample.is_outside and not reads else sample.cell.present  # only a slope reads at -1
        if reads and exists and teams.iterations > 1:
            ptx.prefetch(columns.start + (sample.column + column_of(columns, first_channel)) * size)
        weigh(weights, sample, sample.mask)
        for corner in range(count):
            dots[corner] = real(math.nan) if sample.is_nan else real(0)

        words = (sample.column if exists else int32(-1), first_channel, sample.cell.first, present) + sample.cell.steps  # noqa: RUF005
        for iteration in range(teams.iterations):
            owner = int32(lane - own + iteration)
            for corner in range(count):
                sums[corner] = 0
            take_sample(samples, columns, image, shuffle(words, owner), weights, owner, sums)
            for corner in range(count if reads else 0):
                for shift in range(lane_bits):
                    sums[corner] += butterfly(sums[corner], 1 << shift)
                dots[corner] = sums[corner] if (own == iteration) & (present != 0) else dots[corner]
        if reads and exists:
            store_slopes(samples, grads, anchored.output.pixel, tap, group, sample, dots)

    def resample(samples: Value, pixels: Value, columns: Value, image: Value, teams: Value, grads: Value) -> None:
        """Replace the gradient in `columns` with the columns, and fill `grads`, the offset's and the mask's.

        A warp keeps a run of adjacent pixels, whose offsets are adjacent too, through several sets of tasks.
        """
        lane = int32(cuda.threadIdx.x & 31)
        index = int32((lane >> lane_bits) * teams.iterations + (lane & (1 << lane_bits) - 1))
        run, task_set = divide(int32(cuda.blockIdx.x * (THREADS // 32) + (cuda.threadIdx.x >> 5)), teams.run_warps)
        number = int32(run * ((32 >> lane_bits) * teams.iterations >> teams.task_bits) + (index >> teams.task_bits))
        while task_set < teams.task_sets:
            task = int32((task_set << teams.task_bits) + (index & (1 << teams.task_bits) - 1))
            take_samples(samples, pixels, (columns, image, grads), teams, number, task)
            task_set = int32(task_set + teams.run_warps.value)

    return resample
