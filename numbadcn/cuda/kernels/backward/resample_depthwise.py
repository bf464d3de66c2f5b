"""Finds a depthwise layer's gradients, all but the input's, with no matrix product and no columns in memory.

A warp keeps one tap of one offset group through many pixels. So that tap's weights, and the sums of their gradient,
stay in its registers. For the scatter, it stores the columns' gradient: the output's, times those weights.
"""

from typing import NamedTuple

from numba import cuda, float32, int32, uint32

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.kernels.backward.dot_taps import round_taker, team_dotter
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row, unrolled
from numbadcn.cuda.kernels.samplers import corners
from numbadcn.cuda.kernels.samplers.corners import column_of
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.teams import quad_fetcher, summer
from numbadcn.cuda.records.backward import THREADS, Corners
from numbadcn.cuda.records.indexing import VECTOR_BYTES


class _Held(NamedTuple):
    """These local arrays have what a lane keeps for each of its vectors of channels."""

    channels: Value  # the first one; for a vector past the group's end, that of the group's last
    columns: Value  # its place in a tap's columns, or -1 for such a vector
    weights: Value  # four words
    sums: Value  # of the weights' gradient, a float for each channel


def _sharer(dtype: str) -> Function:
    """Return `share(weights, owner)`, which gives the lane `owner`'s four corner weights as words of `dtype`."""
    pair, shuffle = elements.pack_pair("float16" if dtype == "float32" else dtype), ptx.shuffle(ITEM_BYTES[dtype])
    bits = ptx.float_bits
    if dtype == "float32":
        return device(lambda w, owner: shuffle((bits(w[0]), bits(w[1]), bits(w[2]), bits(w[3])), owner))
    return device(lambda w, owner: shuffle((pair(w[0], w[1]), pair(w[2], w[3])), owner))


def build(config: Corners, lane_bits: int, vectors: int, uses_mma: bool) -> Function:
    """Return the `resample_depthwise` kernel. A thread takes some `vectors` of channels, in a team of 2**lane_bits."""
    size, lanes, slope_words = ITEM_BYTES[config.dtype], 1 << lane_bits, config.slope_words
    width, take, shuffle, shuffle_one = VECTOR_BYTES // size, table_row(4), ptx.shuffle(2), ptx.shuffle(1)
    anchor, find, weigh, *_, place_slopes, store_slopes = corners.build(config)
    (fetch, unpack), fetch_quad = adjacent.reader(config.dtype, width), quad_fetcher(config, width)
    add_dots, total = team_dotter(config, width, lane_bits, uses_mma)
    multiply_add, blend = elements.multiply_add(config.dtype), elements.blend(config.dtype)
    warp_total = summer("float32", range(lane_bits, 5))
    share, held_words, held_sums = _sharer(config.dtype), 4 * vectors, width * vectors

    @device
    def take_vector(vector: Value, arrays: Value, held: Value, cell: Value, turn: Value, dots: Value) -> None:
        (samples, columns, image, filtering), (owner, column, row, shares) = arrays, turn
        fetched, grad = cuda.local.array(16, uint32), cuda.local.array(4, uint32)
        product, blended = cuda.local.array(4, uint32), cuda.local.array(4, uint32)
        skipped, exists = held.channels[vector] * size, (int32(column) >= 0) & (held.columns[vector] >= 0)
        fetch_quad(fetched, samples, (image.start + skipped, image.pixel_bytes), cell, owner)
        put(grad, 0, fetch(ptx.mad_wide(row, filtering.grad.pixel_bytes, filtering.grad.start + skipped), exists))
        for at in range(4):
            product[at] = multiply_add(grad[at], held.weights[4 * vector + at], 0)
            blended[at] = blend((fetched[at], fetched[at + 4], fetched[at + 8], fetched[at + 12]), shares)
        if exists & (filtering.writes != 0):
            column_at = ptx.mad_wide(int32(int32(column) + held.columns[vector]), size, columns.start)
            ptx.store_vector(column_at, take(product, 0))
        add_dots(dots, fetched, take(product, 0))
        grads, values = cuda.local.array(width, float32), cuda.local.array(width, float32)
        unpack(grads, take(grad, 0))
        unpack(values, take(blended, 0))
        for index in range(width):
            held.sums[width * vector + index] += grads[index] * values[index]

    take_vectors = unrolled(vectors, take_vector)

    @device
    def take_sample(work: Value, cell: Value, owner: Value, dots: Value) -> None:
        arrays, held, place, weights = work
        column, row = shuffle(place, owner)
        take_vectors(0, arrays, held, cell, (owner, column, row, share(weights, owner)), dots)

    take_round = round_taker(config, lane_bits, total, take_sample)

    @device
    def store_sums(vector: Value, held: Value, row_at: Value, adds: Value) -> None:
        """Add a vector's sums over the warp's teams, and store them in a row of the channels."""
        sums, earlier = held.sums[width * vector :], cuda.local.array(4, float32)
        for index in range(width):
            sums[index] = warp_total(sums[index])
        if (cuda.threadIdx.x & 31 < lanes) & (held.columns[vector] >= 0):
            for quarter in range(width // 4):
                at = row_at + 4 * (held.channels[vector] + 4 * quarter)
                unpack_floats(earlier, fetch_floats(at, adds))
                for index in range(4):
                    earlier[index] += sums[4 * quarter + index]
                ptx.store_float_vector(at, take(earlier, 0))

    store_all, (fetch_floats, unpack_floats) = unrolled(vectors, store_sums), adjacent.reader("float32", 4)

    def resample_depthwise(
        samples: Value, pixels: Value, columns: Value, image: Value, filtering: Value, slopes: Value
    ) -> None:
        """Fill `slopes`, the gradient in `columns` and a part of the weight's gradient. Each lane finds one pixel."""
        warp = shuffle_one(cuda.threadIdx.x >> 5, 0)  # so that the compiler keeps what follows in uniform registers
        part, task = divide(int32(cuda.blockIdx.x * (THREADS // 32) + warp), filtering.tasks)
        if part >= filtering.parts:
            return
        (tap, group), count = divide(task, samples.groups), samples.group_channels
        row = int32(tap * samples.groups.value * count)
        channels, places = cuda.local.array(vectors, int32), cuda.local.array(vectors, int32)
        held = _Held(channels, places, cuda.local.array(held_words, uint32), cuda.local.array(held_sums, float32))
        for vector in range(vectors):
            skipped = int32((vector * lanes + (cuda.threadIdx.x & lanes - 1)) * width)
            channels[vector] = group * count + min(skipped, int32(count - width))
            places[vector] = column_of(columns, channels[vector]) if skipped < count else int32(-1)
            put(held.weights, 4 * vector, fetch(filtering.weights + (row + channels[vector]) * size, True))
        for index in range(held_sums):
            held.sums[index] = 0

        first, weights = int32(part * filtering.part_pixels), cuda.local.array(4, float32)
        stop, own = min(int32(first + filtering.part_pixels), pixels.total), cuda.local.array(slope_words, float32)
        while first < stop:
            number = int32(first + (cuda.threadIdx.x & 31))
            anchored = anchor(samples, pixels, number)
            sample = find(samples, columns, anchored, tap, group, 0)
            place = sample.column if number < stop else int32(-1), anchored.output.row
            weigh(weights, sample, sample.mask)
            put(own, 0, take_round(((samples, columns, image, filtering), held, place, weights), sample, lanes))
            if number < stop:
                store_slopes(samples, slopes, place_slopes(slopes, anchored.output.pixel), tap, group, sample, own)
            first = int32(first + 32)
        if filtering.sums:
            store_all(0, held, filtering.sums + 4 * (part * filtering.tasks.value * count + row), filtering.adds)

    return resample_depthwise
