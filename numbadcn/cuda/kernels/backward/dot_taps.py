"""Finds the gradients of the offsets and the mask of a sum over taps. It reads the corners as `aggregate` does."""

import math

import numba
from numba import cuda, float32, int32, uint32

from numbadcn.core.specs import ITEM_BYTES, sum_type
from numbadcn.cuda.kernels.backward.resample import dotter
from numbadcn.cuda.kernels.instructions import adjacent, ptx, tensor_cores
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row, unrolled
from numbadcn.cuda.kernels.samplers import corners, rule
from numbadcn.cuda.kernels.samplers.teams import quad_fetcher, seat_of, summer
from numbadcn.cuda.records.backward import Corners


def _on_tensor_cores(config: Corners, width: int) -> tuple[Function, Function]:
    """Return what `team_dotter` does, for teams of four lanes, which have a `width` of 4 or 8 halves each.

    With two corners of eight samples as its rows, and their gradients as its columns, `mma` has the dot products on its
    diagonal. So it also does the unpacking, and the sum over the team.
    """
    mma, butterfly = tensor_cores.mma(config.dtype), ptx.butterfly("float32")

    @device
    def add(sums: Value, fetched: Value, grad: Value) -> None:
        for pair in range(2):
            at = 8 * pair
            mma(sums, 4 * pair, (fetched[at], fetched[at + 4], fetched[at + 1], fetched[at + 5]), grad[:2])
            if width == 8:
                mma(sums, 4 * pair, (fetched[at + 2], fetched[at + 6], fetched[at + 3], fetched[at + 7]), grad[2:])

    @device
    def total(sums: Value, corner: Value) -> Value:
        lane = cuda.threadIdx.x
        own = float32(sums[2 * corner + 1] if lane & 4 else sums[2 * corner])
        return butterfly(own, (lane ^ lane >> 3) & 3)

    return add, total


def team_dotter(config: Corners, width: int, lane_bits: int, uses_mma: bool) -> tuple[Function, Function]:
    """Return `add(sums, fetched, grad)` for a lane's channels, and `total(sums, corner)` for its whole team's."""
    in_one_lane = dotter(config.dtype, 4, width), device(lambda sums, corner: sums[corner])
    (add, partial), done_bits = (_on_tensor_cores(config, width), 2) if uses_mma else (in_one_lane, 0)
    rest = summer(sum_type(config.dtype), range(done_bits, lane_bits))
    return add, device(lambda sums, corner: rest(partial(sums, corner)))


def round_taker(config: Corners, lane_bits: int, total: Function, take_sample: Function) -> Function:
    """Return `take_round(work, sample, count)`, which gives the slopes of the lane's own `sample`.

    A team takes in turn the samples that its first `count` lanes have found. For each it calls
    `take_sample(work, cell, owner, sums)`, which adds to the sums of a `team_dotter` whose `total` this is.
    """
    real, lanes, slopes_of = getattr(numba, sum_type(config.dtype)), 1 << lane_bits, rule.differentiator(config)

    @device
    def take_round(work: Value, sample: Value, count: Value) -> Value:
        lane, turn = int32(cuda.threadIdx.x & 31), int32(0)
        dots, sums = cuda.local.array(4, real), cuda.local.array(8, real)
        for corner in range(4):
            dots[corner] = real(math.nan) if sample.is_nan else real(0)
        while turn < count:
            owner = int32((lane & -lanes) + turn)
            for index in range(8):
                sums[index] = 0
            take_sample(work, sample.corners, owner, sums)
            for corner in range(4):
                dot = total(sums, corner)
                dots[corner] = dot if (lane == owner) & (sample.corners.present != 0) else dots[corner]
            turn = int32(turn + 1)
        return slopes_of(sample.fractions, dots)

    return take_round


def build(config: Corners, width: int, lane_bits: int, vectors: int, uses_mma: bool) -> Function:
    """Return the `dot_taps` kernel. A thread takes some `vectors` of `width` channels, in a team of 2**lane_bits."""
    real, size, lanes = getattr(numba, sum_type(config.dtype)), ITEM_BYTES[config.dtype], 1 << lane_bits
    anchor, *_, request, resolve, place_slopes, store_slopes = corners.build(config)
    fetch, fetch_quad = adjacent.reader(config.dtype, width)[0], quad_fetcher(config, width)
    add, total = team_dotter(config, width, lane_bits, uses_mma)
    take, grad_words, slope_words = table_row(4), 4 * vectors, config.slope_words

    @device
    def add_vector(vector: Value, work: Value, cell: Value, owner: Value, sums: Value) -> None:
        (samples, image, channels, grads), fetched = work, cuda.local.array(16, uint32)
        fetch_quad(fetched, samples, (image.start + channels[vector] * size, image.pixel_bytes), cell, owner)
        add(sums, fetched, take(grads, vector))

    add_vectors = unrolled(vectors, add_vector)
    take_round = round_taker(config, lane_bits, total, device(lambda *turn: add_vectors(0, *turn)))

    def dot_taps(samples: Value, pixels: Value, rows: Value, image: Value, sets: Value, slopes: Value) -> None:
        """Fill `slopes`, the gradients of the offset, the mask and any parameter, from the output's, in `rows`.

        A team keeps one group's gradient at one pixel. In a round each lane finds one tap, and the team takes these in
        turn. Neighbouring teams start on different vectors, which lie in different banks of L1.
        """
        (patch, team, group, exists), taps = seat_of(samples, sets, lane_bits), samples.taps.value
        own, channels = int32(cuda.threadIdx.x & lanes - 1), cuda.local.array(vectors, int32)
        skipped, grads = cuda.local.array(vectors, int32), cuda.local.array(grad_words, uint32)
        for vector in range(vectors):
            skipped[vector] = ((vector + (cuda.threadIdx.x >> lane_bits)) % vectors * lanes + own) * width
            channels[vector] = group * samples.group_channels + min(skipped[vector], samples.group_channels - width)

        run = int32(patch * sets.iterations)
        while run < int32((patch + 1) * sets.iterations):
            number, first = int32(run * sets.teams + team), int32(0)
            anchored = anchor(samples, pixels, number)
            requested = request(samples, anchored, min(own, int32(taps - 1)), group)
            places, row = place_slopes(slopes, anchored.output.pixel), int32(anchored.output.row * rows.pitch)
            for vector in range(vectors):
                address = ptx.mad_wide(int32(row + channels[vector]), size, rows.start)
                put(grads, 4 * vector, fetch(address, skipped[vector] < samples.group_channels))
            while first < taps:
                tap = min(int32(first + own), int32(taps - 1))
                sample = resolve(samples, rows, anchored.output, tap, 0, requested)
                requested = request(samples, anchored, min(int32(tap + lanes), int32(taps - 1)), group)
                found = take_round((samples, image, channels, grads), sample, min(int32(lanes), int32(taps - first)))
                if exists & (number < pixels.total) & (first + own < taps):
                    own_slopes = cuda.local.array(slope_words, real)
                    put(own_slopes, 0, found)
                    store_slopes(samples, slopes, places, tap, group, sample, own_slopes)
                first = int32(first + lanes)
            run = int32(run + 1)

    return dot_taps
