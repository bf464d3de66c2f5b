"""`sample`, attention, DCNv3 and DCNv4: each channel is the sum of its group's samples, times their mask."""

import math

import numba
from numba import cuda, int32, uint32

from numbadcn._problem import ITEM_BYTES, sum_type
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row
from numbadcn.cuda.kernels.samplers import corners, separable
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.separable import Factors
from numbadcn.cuda.records.backward import THREADS, Corners


def _by_quads(config: Corners, width: int) -> Function:
    """`add_taps`, for samples of four corners. Pairs of halves are blended as they are."""
    kind, size = sum_type(config.dtype), ITEM_BYTES[config.dtype]
    real, (_, _, weigh, _, corner_step, _) = getattr(numba, kind), corners.build(config)
    fetch, unpack = adjacent.reader(config.dtype, width)
    paired, take, butterfly, shuffle = size == 2 and width > 1, table_row(4), ptx.butterfly(kind), ptx.shuffle(2)
    vary, shuffle_steps = config.rule.remaps or config.in_levels, ptx.shuffle(config.step_words)
    halves = config.dtype if paired else "float16"
    pair, blend = elements.pack_pair(halves), elements.blend(halves)

    @device
    def add_pairs(sums: Value, fetched: Value, weights: Value, owner: Value) -> None:
        shared, words = (
            shuffle((pair(weights[0], weights[1]), pair(weights[2], weights[3])), owner),
            cuda.local.array(4, uint32),
        )
        for word in range(4):
            words[word] = blend((fetched[word], fetched[4 + word], fetched[8 + word], fetched[12 + word]), shared)
        values = cuda.local.array(width, real)
        unpack(values, take(words, 0))
        for index in range(width):
            sums[index] += values[index]

    @device
    def add_values(sums: Value, fetched: Value, weights: Value, owner: Value) -> None:
        values = cuda.local.array(width, real)
        for corner in range(4):
            shared = butterfly(weights[corner], owner ^ cuda.threadIdx.x & 31)
            unpack(values, take(fetched, corner))
            for index in range(width):
                sums[index] += shared * values[index]

    add_sample = add_pairs if paired else add_values

    @device
    def own_steps(steps: Value, owner: Value) -> Value:
        return steps  # adjacent corners are the same steps apart in every lane

    shared_steps = device(lambda steps, owner: shuffle_steps(steps, owner))
    shared_step = device(lambda steps, owner: (shuffle_steps(steps[0], owner),))
    steps_of = (shared_steps if config.step_words > 1 else shared_step) if vary else own_steps

    @device
    def add_taps(samples: Value, image: Value, sample: Value, mask: Value, owners: Value, sums: Value) -> None:
        (image_at, pixel_bytes), cell = image, sample.corners
        weights, fetched = cuda.local.array(4, real), cuda.local.array(16, uint32)
        weigh(weights, sample, mask)
        for iteration in range(owners[1]):
            owner = int32(owners[0] + iteration)
            start, present = shuffle((cell.first, 0 if sample.is_outside else cell.present), owner)
            top, steps = ptx.mad_wide(start, pixel_bytes, image_at), steps_of(cell.steps, owner)
            for corner in range(4):
                address = top + corner_step(samples, steps, corner) * pixel_bytes
                put(fetched, 4 * corner, fetch(address, present & 1 << corner))
            add_sample(sums, fetched, weights, owner)

    return add_taps


def _by_rows(config: Corners, width: int) -> Function:
    """`add_taps`, for any samples."""
    real, butterfly = getattr(numba, sum_type(config.dtype)), ptx.butterfly(sum_type(config.dtype))
    entries, prepare, share, visit = separable.build(config, width, False)

    @device
    def add_taps(samples: Value, image: Value, sample: Value, mask: Value, owners: Value, sums: Value) -> None:
        mine = Factors(
            cuda.local.array(entries, int32), cuda.local.array(entries, real), cuda.local.array(entries, real)
        )
        shared = Factors(
            cuda.local.array(entries, int32), cuda.local.array(entries, real), cuda.local.array(entries, real)
        )
        values = cuda.local.array(width, real)
        prepare(mine, sample)
        for iteration in range(owners[1]):
            owner = int32(owners[0] + iteration)
            scale = butterfly(real(math.nan) if sample.is_nan else mask, owner ^ cuda.threadIdx.x & 31)
            share(shared, mine, owner)
            visit(shared, image, True, values, values, values)  # there are no gradients or dots
            for index in range(width):
                sums[index] += scale * values[index]

    return add_taps


def build(config: Corners, width: int, softmax: bool, lane_bits: int) -> Function:
    """A thread takes `width` channels. The taps are summed in float32 or better."""
    kind, size, in_quads = sum_type(config.dtype), ITEM_BYTES[config.dtype], config.is_one_quad
    real, (anchor, find, *_), butterfly = getattr(numba, kind), corners.build(config, in_quads), ptx.butterfly(kind)
    add_taps, write = (_by_quads if in_quads else _by_rows)(config, width), adjacent.writer(config.dtype, width)

    @device
    def over_team(value: Value, lanes: Value, largest: Value) -> Value:
        flipped = int32(1)
        while flipped < lanes:
            other = butterfly(value, flipped)
            value, flipped = max(value, other) if largest else value + other, int32(2 * flipped)
        return value

    @device
    def sum_taps(samples: Value, pixels: Value, arrays: Value, lanes: Value, task: Value, sums: Value) -> Value:
        """Each lane of a team finds one tap, and the team takes these in turn. Gives the pixel's place in `output`."""
        (output, image, image_at), (number, group), taps = arrays, task, samples.taps.value
        lane, anchored = int32(cuda.threadIdx.x & 31), anchor(samples, pixels, number)
        own = int32(lane & lanes - 1)
        most, total, first, place = real(-math.inf), real(0), int32(0), int32(0)
        if softmax:
            for tap in range(own, taps, lanes):
                most = max(most, find(samples, output, anchored, int32(tap), group, 0).mask)
            most = over_team(most, lanes, True)

        while first < taps:
            tap = min(int32(first + own), int32(taps - 1))
            sample = find(samples, output, anchored, tap, group, 0)
            place, mask = sample.column, sample.mask
            if softmax:
                mask = real(math.exp(mask - most))
                total += mask if first + own < taps else real(0)
            owners = int32(lane - own), min(lanes, int32(taps - first))  # the first, and a count that the warp shares
            add_taps(samples, (image_at, image.pixel_bytes), sample, mask, owners, sums)
            first = int32(first + lanes)

        if softmax:
            inverse = real(1) / over_team(total, lanes, False)
            for index in range(width):
                sums[index] *= inverse
        return place

    def aggregate(samples: Value, pixels: Value, output: Value, image: Value, teams: Value) -> None:
        """A team of lanes shares a slice of one group's channels at one pixel, and takes `iterations` pixels.

        A block takes a patch of pixels for the groups in one cache line.
        """
        lanes, team = int32(1 << lane_bits), int32(cuda.threadIdx.x >> lane_bits)
        patch, group_set = divide(cuda.blockIdx.x, teams.run_warps)
        group = int32((group_set << teams.task_bits) + (team & (1 << teams.task_bits) - 1))
        skipped = int32((cuda.blockIdx.y * lanes + (cuda.threadIdx.x & lanes - 1)) * width)
        exists = (group < samples.groups.value) & (skipped < samples.group_channels)
        group = min(group, int32(samples.groups.value - 1))
        channel = int32(group * samples.group_channels + min(skipped, int32(samples.group_channels - width)))

        together, sums = int32(THREADS >> lane_bits + teams.task_bits), cuda.local.array(width, real)
        for iteration in range(teams.iterations):
            number = int32((patch * teams.iterations + iteration) * together + (team >> teams.task_bits))
            for index in range(width):
                sums[index] = 0
            place = sum_taps(
                samples, pixels, (output, image, image.start + channel * size), lanes, (number, group), sums
            )
            if exists and number < pixels.total:
                write(ptx.mad_wide(place + channel, size, output.start), sums)

    return aggregate
