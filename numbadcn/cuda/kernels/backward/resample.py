"""Samples an image with the general sampler: for its columns, and for the gradients of what places and weighs it."""

import math

import numba
from numba import cuda, int32, uint32

from numbadcn.core.specs import ITEM_BYTES, sum_type
from numbadcn.cuda.kernels.arrays.split_array import high_and_low
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row
from numbadcn.cuda.kernels.samplers import corners, rule, separable
from numbadcn.cuda.kernels.samplers.corners import column_of
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.separable import Factors
from numbadcn.cuda.kernels.samplers.teams import summer
from numbadcn.cuda.records.backward import THREADS, Corners


def _writer(config: Corners, width: int, writes: bool, split: bool) -> Function:
    write = adjacent.writer(config.dtype, width)

    @device
    def write_column(column_at: Value, sums: Value) -> None:
        if split:
            for index in range(width):
                sums[index] = ptx.bits_float(high_and_low(sums[index]))
        if writes and column_at:
            write(column_at, sums)

    return write_column


def blender(config: Corners, width: int, lanes: int, write: Function) -> Function:
    """Return `blend(column_at, fetched, weights, owner)`, which stores a blend by the lane `owner`'s `weights`.

    Pairs of halves are blended as they are, as in the forward pass.
    """
    kind, size, count, take = sum_type(config.dtype), ITEM_BYTES[config.dtype], config.total, table_row(4)
    real, unpack, butterfly = getattr(numba, kind), adjacent.reader(config.dtype, width)[1], ptx.butterfly(kind)
    halves, store = config.dtype if size == 2 else "float16", adjacent.storer(max(width * size, 4))
    pair, blend_quad, add = elements.pack_pair(halves), elements.blend(halves), elements.add(halves)
    shuffle = ptx.shuffle(2)

    @device
    def blend_values(column_at: Value, fetched: Value, weights: Value, owner: Value) -> None:
        values, sums = cuda.local.array(width, real), cuda.local.array(width, real)
        for corner in range(count):
            unpack(values, take(fetched, corner))
            shared = butterfly(weights[corner], owner ^ cuda.threadIdx.x & 31) if lanes > 1 else weights[corner]
            for index in range(width):
                sums[index] = sums[index] + shared * values[index] if corner else shared * values[index]
        write(column_at, sums)

    @device
    def blend_pairs(column_at: Value, fetched: Value, weights: Value, owner: Value) -> None:
        words = cuda.local.array(4, uint32)
        for quad in range(0, count, 4):
            own = pair(weights[quad], weights[quad + 1]), pair(weights[quad + 2], weights[quad + 3])
            shared = shuffle(own, owner) if lanes > 1 else own
            for word in range(4):
                at = 4 * quad + word
                blended = blend_quad((fetched[at], fetched[at + 4], fetched[at + 8], fetched[at + 12]), shared)
                words[word] = add(words[word], blended) if quad else blended
        if column_at:
            store(column_at, take(words, 0))

    return blend_pairs if size == 2 and width > 1 and count >= 4 else blend_values


def dotter(dtype: str, count: int, width: int) -> Function:
    """Return `dot(dots, fetched, grad)`, which adds each of `count` corners times the gradient to `dots`."""
    real, unpack, take = getattr(numba, sum_type(dtype)), adjacent.reader(dtype, width)[1], table_row(4)

    @device
    def dot(dots: Value, fetched: Value, grad: Value) -> None:
        grads, values = cuda.local.array(width, real), cuda.local.array(width, real)
        unpack(grads, grad)
        for corner in range(count):
            unpack(values, take(fetched, corner))
            for index in range(width):
                dots[corner] += grads[index] * values[index]

    return dot


def _by_cell(config: Corners, width: int, lane_bits: int, reads: bool, writes: bool, write: Function) -> Function:
    """Return `take_turns` for samples of one cell."""
    kind, size, count = sum_type(config.dtype), ITEM_BYTES[config.dtype], config.total
    real, corner_words, lanes = getattr(numba, kind), 4 * count, 1 << lane_bits
    (_, _, weigh, _, corner_step, *_), slopes_of = corners.build(config), rule.differentiator(config)
    fetch, dot = adjacent.reader(config.dtype, width)[0], dotter(config.dtype, count, width)
    shuffle = ptx.shuffle(4 + config.step_words) if lanes > 1 else device(lambda words, _: words)
    blend, team_total = blender(config, width, lanes, write), summer(kind, range(lane_bits))

    @device
    def take_sample(
        samples: Value, columns: Value, image: Value, words: Value, weights: Value, owner: Value, dots: Value
    ) -> None:
        """Go through one sample's channels. The whole warp loops, and a lane with nothing to do gets zeros."""
        (at, first_channel, start, present), steps = words[:4], words[4:]
        fetched, skipped = cuda.local.array(corner_words, uint32), int32(0)
        while skipped < samples.group_channels:
            own = int32(skipped + (cuda.threadIdx.x & lanes - 1) * width)
            channel, exists = int32(first_channel + own), (int32(at) >= 0) & (own < samples.group_channels)
            first = ptx.mad_wide(start, image.pixel_bytes, image.start + channel * size)
            inside = present if exists else uint32(0)
            for corner in range(count):
                address = ptx.mad_wide(corner_step(samples, steps, corner), image.pixel_bytes, first)
                put(fetched, 4 * corner, fetch(address if corner else first, inside & 1 << corner))
            column_at = ptx.mad_wide(int32(at) + column_of(columns, channel), size, columns.start)
            if reads:
                dot(dots, fetched, fetch(column_at, exists))
            if writes:
                blend(column_at if exists else 0, fetched, weights, owner)
            skipped = int32(skipped + lanes * width)

    @device
    def take_turns(
        samples: Value, columns: Value, image: Value, iterations: Value, sample: Value, place: Value, slopes: Value
    ) -> None:
        lane, cell = int32(cuda.threadIdx.x & 31), sample.corners
        own = int32(lane & lanes - 1)
        weights = cuda.local.array(count, real)
        dots = cuda.local.array(count, real)
        sums = cuda.local.array(count, real)
        present = int32(0) if sample.is_outside and not reads else cell.present  # only a slope reads at -1
        weigh(weights, sample, sample.mask)
        for corner in range(count):
            dots[corner] = real(math.nan) if sample.is_nan else real(0)

        words, iteration = place + (cell.first, present) + cell.steps, int32(0)  # noqa: RUF005
        while iteration < (iterations if lanes > 1 else 1):
            owner = int32(lane - own + iteration)
            for corner in range(count):
                sums[corner] = 0
            take_sample(samples, columns, image, shuffle(words, owner), weights, owner, sums)
            for corner in range(count if reads else 0):
                total = team_total(sums[corner])
                dots[corner] = total if (own == iteration) & (present != 0) else dots[corner]
            iteration = int32(iteration + 1)
        put(slopes, 0, slopes_of(sample.fractions, dots))

    return take_turns


def _by_rows(config: Corners, width: int, lane_bits: int, reads: bool, write: Function) -> Function:
    """Return `take_turns` for samples of any width, which it takes a row of corners at a time."""
    kind, size, lanes = sum_type(config.dtype), ITEM_BYTES[config.dtype], 1 << lane_bits
    real, (entries, prepare, visit) = getattr(numba, kind), separable.build(config, width, reads, lane_bits)
    (fetch, unpack), shuffle, butterfly = adjacent.reader(config.dtype, width), ptx.shuffle(2), ptx.butterfly(kind)
    slopes_of = rule.factor_differentiator(config)

    @device
    def take_turns(
        samples: Value, columns: Value, image: Value, iterations: Value, sample: Value, place: Value, slopes: Value
    ) -> None:
        lane = int32(cuda.threadIdx.x & 31)
        own, mask = int32(lane & lanes - 1), real(math.nan) if sample.is_nan else sample.mask
        mine = Factors(cuda.local.array(entries, int32), cuda.local.array(entries, real))
        grads, sums = cuda.local.array(width, real), cuda.local.array(width, real)
        by_factor = cuda.local.array(entries, real)
        prepare(mine, sample)
        for index in range(entries):
            by_factor[index] = 0

        for iteration in range(iterations):
            owner, skipped = int32(lane - own + iteration), int32(0)
            (at, first_channel), scale = shuffle(place, owner), butterfly(mask, owner ^ lane)
            while skipped < samples.group_channels:
                channel = int32(first_channel + skipped + own * width)
                exists = (int32(at) >= 0) & (skipped + own * width < samples.group_channels)
                column_at = ptx.mad_wide(int32(at) + column_of(columns, channel), size, columns.start)
                unpack(grads, fetch(column_at, exists & reads))
                visit(mine, owner, (image.start + channel * size, image.pixel_bytes), exists, grads, sums, by_factor)
                for index in range(width):
                    sums[index] *= scale
                write(column_at if exists else 0, sums)
                skipped = int32(skipped + lanes * width)
        for index in range(entries):
            by_factor[index] = by_factor[index] if sample.corners.present else real(math.nan if sample.is_nan else 0)
        put(slopes, 0, slopes_of(sample.fractions, by_factor))

    return take_turns


def build(config: Corners, width: int, lane_bits: int, reads: bool, writes: bool, split: bool) -> Function:
    """Return the `resample` kernel. A thread takes `width` channels at once, in a team of 2**lane_bits.

    The kernel `reads` the columns' gradient, and `writes` the columns, each as two bfloat16 parts if they are `split`.
    """
    real, size, by_cell = getattr(numba, sum_type(config.dtype)), ITEM_BYTES[config.dtype], config.cells.total == 1
    anchor, find, *_, place_slopes, store_slopes = corners.build(config, by_cell)
    write = _writer(config, width, writes, split)
    in_levels, slope_words = config.in_levels, config.slope_words
    if by_cell:
        take_turns = _by_cell(config, width, lane_bits, reads, writes, write)
    else:
        take_turns = _by_rows(config, width, lane_bits, reads, write)

    @device
    def take_samples(samples: Value, arrays: Value, teams: Value, pixel: Value, task: Value) -> None:
        """Find a sample in each of a team's first `iterations` lanes, and share each one's channels in turn."""
        (columns, image, grads), (tap, group) = arrays, divide(task, samples.groups)
        if in_levels:  # a head's taps are adjacent in memory
            group, tap = divide(task, samples.taps)
        (anchored, places, exists), last = pixel, int32(samples.groups.value - 1)
        exists &= group <= last if in_levels else tap < samples.taps.value
        tap, group = (tap, min(group, last)) if in_levels else (min(tap, int32(samples.taps.value - 1)), group)
        sample, first_channel = find(samples, columns, anchored, tap, group, 0), int32(group * samples.group_channels)
        if reads and exists and teams.iterations > 1:
            ptx.prefetch(columns.start + (sample.column + column_of(columns, first_channel)) * size)
        place, slopes = (sample.column if exists else int32(-1), first_channel), cuda.local.array(slope_words, real)
        take_turns(samples, columns, image, teams.iterations, sample, place, slopes)
        if reads and exists:
            store_slopes(samples, grads, places, tap, group, sample, slopes)

    def resample(samples: Value, pixels: Value, columns: Value, image: Value, teams: Value, grads: Value) -> None:
        """Replace the gradient in `columns` with the columns, and fill the `Slopes` in `grads`.

        A warp keeps a run of adjacent pixels, whose offsets are adjacent too, through several sets of tasks.
        A wide rule has no registers to keep them in, so its warps take one set.
        """
        lane = int32(cuda.threadIdx.x & 31)
        index = int32((lane >> lane_bits) * teams.iterations + (lane & (1 << lane_bits) - 1))
        run, task_set = divide(int32(cuda.blockIdx.x * (THREADS // 32) + (cuda.threadIdx.x >> 5)), teams.run_warps)
        number = int32(run * ((32 >> lane_bits) * teams.iterations >> teams.task_bits) + (index >> teams.task_bits))
        anchored = anchor(samples, pixels, number)
        exists = (lane & (1 << lane_bits) - 1 < teams.iterations) & (number < pixels.total)
        pixel = anchored, place_slopes(grads, anchored.output.pixel), exists
        while task_set < teams.task_sets:
            task = int32((task_set << teams.task_bits) + (index & (1 << teams.task_bits) - 1))
            take_samples(samples, (columns, image, grads), teams, pixel, task)
            if not by_cell:
                break
            task_set = int32(task_set + teams.run_warps.value)

    return resample
