"""Turns the dot products of `resample_fused` into the gradients of the offsets, the mask and any parameter."""

import math

from numba import cuda, float32, int32, uint32

from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.samplers import corners, rule
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.records.backward import Corners


def finisher(config: Corners) -> Function:
    """Return `finish(samples, grads, places, tap, group, sample, dots)`, which stores the slopes of one sample."""
    store_slopes, slopes_of = corners.build(config).store_slopes, rule.differentiator(config)
    count, slope_words = config.total, config.slope_words

    @device
    def finish(
        samples: Value, grads: Value, places: Value, tap: Value, group: Value, sample: Value, dots: Value
    ) -> None:
        slopes = cuda.local.array(slope_words, float32)
        for corner in range(count):
            dots[corner] = dots[corner] if sample.corners.present else float32(math.nan if sample.is_nan else 0)
        put(slopes, 0, slopes_of(sample.fractions, dots))
        store_slopes(samples, grads, places, tap, group, sample, slopes)

    return finish


def build(config: Corners) -> Function:
    (anchor, find, *_, place_slopes, _), finish, count = corners.build(config), finisher(config), config.total

    @device
    def load_dots(words: Value, dots: Value, number: Value) -> None:
        for corner in range(0, count, 4):
            put(words, corner, ptx.load_vector(ptx.mad_wide(number, 4 * count, dots) + 4 * corner))

    def finish_slopes(samples: Value, pixels: Value, columns: Value, dots: Value, shares: Value, grads: Value) -> None:
        """Fill `grads` from `dots`.

        A thread keeps a pixel through some of its samples, each of which has so many `slots`. A warp takes 2**task_bits
        pairs of tap and offset group at once.
        """
        (slots, task_bits), thread = shares, int32(cuda.grid(1))
        number = int32(thread >> task_bits)
        task = int32((cuda.blockIdx.y << task_bits) + (thread & (1 << task_bits) - 1))
        if number >= pixels.total:
            return
        anchored, words = anchor(samples, pixels, number), cuda.local.array(count, uint32)
        places, row = place_slopes(grads, anchored.output.pixel), anchored.output.row
        sums = cuda.local.array(count, float32)
        while task < int32(samples.taps.value * samples.groups.value):
            (tap, group), slot = divide(task, samples.groups), int32(task * int32(slots))
            load_dots(words, dots, int32(slot * pixels.total + row))
            sample = find(samples, columns, anchored, tap, group, 0)
            for corner in range(count):
                sums[corner] = ptx.bits_float(words[corner])
            while int32(slot + 1) < int32((task + 1) * slots):
                slot = int32(slot + 1)
                load_dots(words, dots, int32(slot * pixels.total + row))
                for corner in range(count):
                    sums[corner] += ptx.bits_float(words[corner])
            finish(samples, grads, places, tap, group, sample, sums)
            task = int32(task + (cuda.gridDim.y << task_bits))

    return finish_slopes
