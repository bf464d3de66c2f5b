"""Sums each group's samples times their mask, for `sample`, attention, DCNv3 and DCNv4."""

import math

import numba
from numba import cuda, int32, uint32

from numbadcn.core.specs import ITEM_BYTES, sum_type
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, table_row, unrolled
from numbadcn.cuda.kernels.samplers import corners, separable
from numbadcn.cuda.kernels.samplers.rule import Cell
from numbadcn.cuda.kernels.samplers.separable import Factors
from numbadcn.cuda.kernels.samplers.teams import quad_fetcher, seat_of
from numbadcn.cuda.records.backward import Corners


def _by_quads(config: Corners, width: int, together: int) -> Function:
    """Return `add_taps` for samples of four corners. Pairs of halves are blended as they are."""
    kind, size = sum_type(config.dtype), ITEM_BYTES[config.dtype]
    real, weigh = getattr(numba, kind), corners.build(config).weigh
    fetch_quad, unpack = quad_fetcher(config, width), adjacent.reader(config.dtype, width)[1]
    paired, take, butterfly, shuffle = size == 2 and width > 1, table_row(4), ptx.butterfly(kind), ptx.shuffle(2)
    halves = config.dtype if paired else "float16"
    pair, blend = elements.pack_pair(halves), elements.blend(halves)

    @device
    def add_pairs(sums: Value, fetched: Value, weights: Value, owner: Value) -> None:
        shared = shuffle((pair(weights[0], weights[1]), pair(weights[2], weights[3])), owner)
        words = cuda.local.array(4, uint32)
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
    def add_tap(turn: Value, samples: Value, image: Value, own: Value, owners: Value, sums: Value) -> None:
        (cell, weights), owner, fetched = own, int32(owners + turn), cuda.local.array(16, uint32)
        fetch_quad(fetched, samples, image, cell, owner)
        add_sample(sums[turn], fetched, weights, owner)

    add_to_each = unrolled(together, add_tap)

    @device
    def add_taps(samples: Value, image: Value, sample: Value, mask: Value, owners: Value, sums: Value) -> None:
        (first, present, steps), (leader, count), weights = sample.corners, owners, cuda.local.array(4, real)
        weigh(weights, sample, mask)
        cell, tap = Cell(first, int32(0) if sample.is_outside else present, steps), int32(0)
        while tap < count:
            add_to_each(0, samples, image, (cell, weights), int32(leader + tap * together), sums)
            tap = int32(tap + 1)

    return add_taps


def _by_rows(config: Corners, width: int) -> Function:
    """Return `add_taps` for samples of any width, which it takes a row of corners at a time."""
    real, butterfly = getattr(numba, sum_type(config.dtype)), ptx.butterfly(sum_type(config.dtype))
    entries, prepare, visit = separable.build(config, width, False)

    @device
    def add_taps(samples: Value, image: Value, sample: Value, mask: Value, owners: Value, sums: Value) -> None:
        mine = Factors(cuda.local.array(entries, int32), cuda.local.array(entries, real))
        values = cuda.local.array(width, real)
        prepare(mine, sample)
        for tap in range(owners[1]):
            owner = int32(owners[0] + tap)
            scale = butterfly(real(math.nan) if sample.is_nan else mask, owner ^ cuda.threadIdx.x & 31)
            visit(mine, owner, image, True, values, values, values)  # there are no gradients
            for index in range(width):
                sums[0, index] += scale * values[index]

    return add_taps


def build(config: Corners, width: int, softmax: bool, lane_bits: int, pixel_bits: int) -> Function:
    """Return the `aggregate` kernel.

    A thread takes `width` channels of 2**pixel_bits pixels, in a team of 2**lane_bits. The taps are summed in float32
    or better.
    """
    kind, size, in_quads = sum_type(config.dtype), ITEM_BYTES[config.dtype], config.is_one_quad
    real, code, butterfly = getattr(numba, kind), corners.build(config, in_quads), ptx.butterfly(kind)
    anchor, find, request, resolve = code.anchor, code.find, code.request, code.resolve
    lanes, together, round_taps = 1 << lane_bits, 1 << pixel_bits, 1 << lane_bits - pixel_bits
    add_taps = _by_quads(config, width, together) if in_quads else _by_rows(config, width)
    write, shuffle = adjacent.writer(config.dtype, width), ptx.shuffle(1)

    @device
    def over_taps(value: Value, largest: Value) -> Value:
        for bit in range(pixel_bits, lane_bits):
            other = butterfly(value, 1 << bit)
            value = max(value, other) if largest else value + other
        return value

    @device
    def sum_taps(samples: Value, output: Value, image: Value, anchored: Value, group: Value, sums: Value) -> Value:
        """Add all of a group's taps to `sums`, and return the sum of the softmax at the lane's own pixel.

        In a round each lane finds one tap of its own pixel, and the team takes these in turn. Offsets and masks are
        requested a round early. Gives the sum of that pixel's softmax.
        """
        lane, taps = int32(cuda.threadIdx.x & 31), samples.taps.value
        own, leader = int32((lane & lanes - 1) >> pixel_bits), int32(lane & -lanes)
        most, total, first = real(-math.inf), real(0), int32(0)
        if softmax:
            for tap in range(own, taps, round_taps):
                most = max(most, find(samples, output, anchored, int32(tap), group, 0).mask)
            most = over_taps(most, True)

        requested = request(samples, anchored, min(own, int32(taps - 1)) if round_taps > 1 else first, group)
        while first < taps:
            tap = min(int32(first + own), int32(taps - 1)) if round_taps > 1 else first
            sample = resolve(samples, output, anchored.output, tap, 0, requested)
            requested = request(samples, anchored, min(int32(tap + round_taps), int32(taps - 1)), group)
            mask, count = sample.mask, min(int32(round_taps), int32(taps - first)) if round_taps > 1 else 1
            if softmax:
                mask = real(math.exp(mask - most))
                total += mask if first + own < taps else real(0)
            add_taps(samples, image, sample, mask, (leader, count), sums)
            first = int32(first + round_taps)
        return over_taps(total, False) if softmax else real(1)

    @device
    def store(turn: Value, channels_at: Value, place: Value, total: Value, sums: Value) -> None:
        lane = cuda.threadIdx.x & 31
        owner = (lane & -lanes) + turn
        place = int32(shuffle(place, owner))
        if softmax:
            inverse = real(1) / butterfly(total, owner ^ lane)
            for index in range(width):
                sums[turn, index] *= inverse
        if channels_at and place >= 0:
            write(ptx.mad_wide(place, size, channels_at), sums[turn])

    store_each = unrolled(together, store)

    def aggregate(samples: Value, pixels: Value, output: Value, image: Value, sets: Value) -> None:
        """Fill `output` with the sums over the taps.

        A team of lanes shares a slice of one group's channels at a few adjacent pixels. A block takes a patch of pixels
        for a set of groups, which lie in about one cache line.
        """
        patch, team, group, exists = seat_of(samples, sets, lane_bits)
        skipped = int32((cuda.blockIdx.y * lanes + (cuda.threadIdx.x & lanes - 1)) * width)
        exists &= skipped < samples.group_channels
        channel = int32(group * samples.group_channels + min(skipped, int32(samples.group_channels - width)))
        channels_at = output.start + channel * size if exists else 0
        own_image = (image.start + channel * size, image.pixel_bytes)

        sums, run = cuda.local.array((together, width), real), int32(patch * sets.iterations)
        while run < int32((patch + 1) * sets.iterations):
            number = int32((run * sets.teams + team) * together + (cuda.threadIdx.x & together - 1))
            for turn in range(together):
                for index in range(width):
                    sums[turn, index] = 0
            anchored = anchor(samples, pixels, number)
            total = sum_taps(samples, output, own_image, anchored, group, sums)
            place = int32(anchored.output.row * output.pitch if number < pixels.total else -1)
            store_each(0, channels_at, place, total, sums)
            run = int32(run + 1)

    return aggregate
