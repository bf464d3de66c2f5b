"""Does the work of `scatter` and `resample` for narrow groups in half precision, whose scattered sectors keep L2 busy.

A block takes 32 channels of a tile of the output, some rows of one strip, and scatters into a `window`. A quad (four
lanes) keeps a pixel through all its taps. Each lane has one vector of its channels, and finds that vector's sample.
"""

import math
from typing import Any, NamedTuple

from numba import cuda, float32, int32, uint32

from numbadcn.cuda.kernels.backward import resample, window
from numbadcn.cuda.kernels.instructions import adjacent, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.samplers import corners, rule
from numbadcn.cuda.kernels.samplers.corners import column_of
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.teams import summer
from numbadcn.cuda.records.backward import WINDOW_THREADS, Accumulation, Corners

_QUADS = WINDOW_THREADS // 4
_AHEAD = 2  # taps by which the columns' gradient starts on its way to L2


class _Work(NamedTuple):
    samples: Any
    columns: Any
    image: Any
    gradient: Any  # of the input
    grads: Any  # of the offsets and the mask
    window: Any
    channel: Any  # the lane's first
    group: Any


@device
def _find_tile(pixels: Value, tiles: Value, tile: Value) -> Value:
    """Return the number of a tile's first pixel, and how many pixels it has."""
    rest, part = divide(tile, tiles.parts)
    item, strip = divide(rest, tiles.strips)
    most = int32(tiles.rows * (pixels.strip_width.value if strip < pixels.whole_strips else pixels.last_width.value))
    first = int32(strip * pixels.strip.value + part * most)
    stop = min((strip + 1) * pixels.strip.value, pixels.plane.value)
    return int32(item * pixels.plane.value + first), int32(min(most, stop - first))


def build(config: Corners, accumulation: Accumulation, lane_bits: int, reads: bool, writes: bool) -> Function:
    """Return the kernel, with 2**lane_bits lanes for each sample. It `reads` and `writes` as `resample` does."""
    anchor, find, weigh, _, corner_step, request, resolve, place_slopes, store_slopes = corners.build(config)
    begin, add, end = window.build(config, accumulation)
    fetch, dot = adjacent.reader(config.dtype, 8)[0], resample.dotter(config.dtype, 4, 8)
    slopes_of, team_total = rule.differentiator(config), summer("float32", range(lane_bits))
    blend, slope_words = resample.blender(config, 8, 1, adjacent.writer(config.dtype, 8)), config.slope_words

    @device
    def find_slopes(slopes: Value, sample: Value, fetched: Value, grad: Value) -> None:
        dots = cuda.local.array(4, float32)
        put(dots, 0, (0.0, 0.0, 0.0, 0.0))
        dot(dots, fetched, grad)
        for corner in range(4):
            total = team_total(dots[corner])
            dots[corner] = total if sample.corners.present else float32(math.nan if sample.is_nan else 0)
        put(slopes, 0, slopes_of(sample.fractions, dots))

    @device
    def take_sample(slopes: Value, work: Value, sample: Value, column_at: Value, grad: Value) -> None:
        """Scatter a sample's gradient, store its column and find its `slopes`. An idle lane's `column_at` is 0."""
        (first, present, steps), image = sample.corners, work.image
        weights, fetched = cuda.local.array(4, float32), cuda.local.array(16, uint32)
        inside = present if (column_at != 0) & (reads | (not sample.is_outside)) else 0  # only a slope reads at -1
        for corner in range(4 if reads or writes else 0):
            pixel = int32(first + corner_step(work.samples, steps, corner))
            address = ptx.mad_wide(pixel, image.pixel_bytes, image.start + 2 * work.channel)
            put(fetched, 4 * corner, fetch(address, inside & 1 << corner))
        weigh(weights, sample, sample.mask)
        exists = (column_at != 0) & (present != 0)
        add(work.window, work.samples, work.gradient, work.channel, (sample, weights, grad), exists)
        if writes:
            blend(column_at, fetched, weights, 0)
        if reads:
            find_slopes(slopes, sample, fetched, grad)

    @device
    def take_pixel(work: Value, anchored: Value, exists: Value) -> None:
        """Go through one pixel's taps. Each tap's offsets, mask and gradient are loaded during the one before."""
        samples, columns, group, slopes = work.samples, work.columns, work.group, cuda.local.array(slope_words, float32)
        first = int32(anchored.output.row * columns.pitch + column_of(columns, work.channel))
        column_at, places = ptx.mad_wide(first, 2, columns.start), place_slopes(work.grads, anchored.output.pixel)
        requested, next_grad, tap = request(samples, anchored, 0, group), ptx.load_vector_past_l1(column_at), int32(0)
        while tap < samples.taps.value:
            sample, grad = resolve(samples, columns, anchored.output, tap, 0, requested), next_grad
            later = min(int32(tap + 1), int32(samples.taps.value - 1))
            next_at = ptx.mad_wide(int32(later - tap), 2 * columns.tap_pitch, column_at)
            requested, next_grad = request(samples, anchored, later, group), ptx.load_vector_past_l1(next_at)
            if tap + _AHEAD < samples.taps.value:
                ptx.prefetch(ptx.mad_wide(_AHEAD, 2 * columns.tap_pitch, column_at))
            take_sample(slopes, work, sample, column_at if exists else 0, grad)
            if reads and exists & (cuda.threadIdx.x & (1 << lane_bits) - 1 == 0):
                store_slopes(samples, work.grads, places, tap, group, sample, slopes)
            tap, column_at = int32(tap + 1), next_at

    def resample_window(
        samples: Value, pixels: Value, columns: Value, image: Value, gradient: Value, tiles: Value, grads: Value
    ) -> None:
        """Add to the input's `gradient`, fill `grads`, and replace the gradient in `columns` with the columns.

        Lanes that are past the last channel or pixel work on others, but store nothing.
        """
        (tile, own_set), index = divide(cuda.blockIdx.x, tiles.sets), int32(cuda.threadIdx.x >> 2)
        (first, count), own = _find_tile(pixels, tiles, tile), int32(32 * own_set + 8 * (cuda.threadIdx.x & 3))
        channel = int32(min(own, samples.groups.value * samples.group_channels - 8))
        group, weights = int32(channel >> 3 + lane_bits), cuda.local.array(4, float32)

        # The window's guess is from runs of 16 pixels all down the tile, with each warp at its own tap.
        probed = min(int32((index & ~15) * count // _QUADS + (index & 15)), int32(count - 1))
        anchored, tap = anchor(samples, pixels, int32(first + probed)), divide(int32(index >> 3), samples.taps)[1]
        at = int32(anchored.output.row * columns.pitch + tap * columns.tap_pitch + column_of(columns, channel))
        grad, sample = fetch(ptx.mad_wide(at, 2, columns.start), True), find(samples, columns, anchored, tap, group, 0)
        weigh(weights, sample, sample.mask)
        opened = begin((sample, weights, grad), tiles.limit_bits, cuda.local.array(8, float32))

        work = _Work(samples, columns, image, gradient, grads, opened, channel, group)
        while index & ~7 < count:
            take_pixel(work, anchor(samples, pixels, int32(first + index)), (own == channel) & (index < count))
            index = int32(index + _QUADS)
        end(opened, samples, gradient, int32(32 * own_set), anchored.output.item_first)

    return resample_window
