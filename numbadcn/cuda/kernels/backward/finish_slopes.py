"""Turns the dot products of `resample_fused` into the gradients of the offsets and the mask."""

import math

from numba import cuda, float32, int32, uint32

from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, put
from numbadcn.cuda.kernels.samplers import corners, rule
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.records.backward import SLOPE_RUN, Corners


def build(config: Corners) -> Function:
    (anchor, find, *_, place_slopes, store_slopes), slopes_of = corners.build(config), rule.differentiator(config)
    count = config.total

    def finish_slopes(samples: Value, pixels: Value, columns: Value, dots: Value, slots: Value, grads: Value) -> None:
        """A thread takes a sample, which has so many `slots`. A warp has a run of pixels, at a few taps or groups."""
        rest, group = divide(int32(cuda.grid(1) // SLOPE_RUN), samples.groups)
        run, tap = divide(rest, samples.taps)
        number = int32(run * SLOPE_RUN + cuda.threadIdx.x % SLOPE_RUN)
        if number >= pixels.total:
            return
        anchored, slot = anchor(samples, pixels, number), int32((tap * samples.groups.value + group) * slots)
        sums, words, slopes = (
            cuda.local.array(count, float32),
            cuda.local.array(count, uint32),
            cuda.local.array(4, float32),
        )
        for corner in range(count):
            sums[corner] = 0
        for own in range(slot, int32(slot + slots)):
            address = ptx.mad_wide(int32(own * pixels.total + anchored.output.row), 4 * count, dots)
            for corner in range(0, count, 4):
                put(words, corner, ptx.load_vector(address + 4 * corner))
            for corner in range(count):
                sums[corner] += ptx.bits_float(words[corner])
        sample = find(samples, columns, anchored, tap, group, 0)
        for corner in range(count):
            sums[corner] = sums[corner] if sample.corners.present else float32(math.nan if sample.is_nan else 0)
        put(slopes, 0, slopes_of(sample.fractions, sums))
        store_slopes(samples, grads, place_slopes(grads, anchored.output.pixel), tap, group, sample, slopes)

    return finish_slopes
