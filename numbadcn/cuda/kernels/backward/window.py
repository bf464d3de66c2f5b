"""Keeps a block's sums of the input's gradient, in shared memory: 32 channels of the pixels around its samples.

Shared memory has atomic additions for integers alone, so the sums are exact ones of terms in fixed point. The block
looks at one sample from each thread. It centres the window on their mean place, and scales each channel by its own mean
exponent. A sample that is outside, or too large to be safe from overflow, or too small in any channel to keep its bits,
is added in float32 to the `totals` in device memory instead. So those guesses decide only the speed.

Lane 4 * r + q has vector q of the channels.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda, float32, int32, uint8, uint32

from numbadcn.cuda.kernels.backward import totals
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction, put, registers
from numbadcn.cuda.kernels.samplers import corners
from numbadcn.cuda.kernels.samplers.indexing import is_below
from numbadcn.cuda.records.backward import WINDOW_SIDE, WINDOW_THREADS, Accumulation, Corners
from numbadcn.cuda.records.indexing import VECTOR_BYTES

_PIXELS, _PIXEL_BYTES = WINDOW_SIDE**2, 32 * 4
_BITS_ABOVE = 6  # from a channel's mean exponent to the limit on a term
_LEAST_TERM = {"float16": 2.0**8, "bfloat16": 2.0**5}  # whose corners keep the type's accuracy when they are rounded
# A block's tally has a word for each channel's exponents. Then it has the samples' count, and their sums of y and x.
_PLACES, _TALLY_WORDS = 32, 35
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # adding it leaves a float's nearest integer in the low bits


class Window(NamedTuple):
    start_smem: Any
    top: Any  # in the item
    left: Any
    limit_bits: Any  # of a scaled term
    tally: Any  # the shared array from which the guesses are made
    scales: Any  # a local array, in the order that the lane takes its channels


@instruction("red.shared.add.u32 [$0], $1;", takes="rr")
def _add_shared(thread: Value, sum_smem: int, term: int) -> None:
    thread.shared.write(sum_smem, "I", (thread.shared.read(sum_smem, "I")[0] + term) % 2**32)


@instruction(f"ld.shared.v4.u32 {registers(0, 4)}, [$4];", "rrrr", "r")
def _load_shared(thread: Value, vector_smem: int) -> tuple[int, ...]:
    return thread.shared.read(vector_smem, "4I")


@instruction("max.NaN.f32 $0, $1, $2;", "f", "ff", pure=True)
def _max_or_nan(thread: Value, first: float, second: float) -> np.float32:
    return np.maximum(np.float32(first), np.float32(second))


@instruction("prmt.b32 $0, $1, $2, $3;", "r", "rrr", pure=True)
def _pick(thread: Value, low: int, high: int, digits: int) -> int:
    """Return the four of two words' bytes that the hexadecimal `digits` name."""
    return sum(((high << 32 | low) >> 8 * (digits >> 4 * at & 7) & 255) << 8 * at for at in range(4))


@device
def _permuted(words: Value, flips: Value) -> Value:
    """Return a vector of halves, with channel k ^ `flips` in the place of channel k."""
    a, b, c, d = words[2:] + words[:2] if flips & 4 else words
    even = int32(0x3210 ^ 0x2222 * (flips & 3))
    return _pick(a, b, even), _pick(a, b, even ^ 0x4444), _pick(c, d, even), _pick(c, d, even ^ 0x4444)


@device
def _own_flips() -> Value:
    """Return r in lane 4 * r + q, whose k-th addition is to its channel k ^ r so that no two lanes share a bank."""
    return int32(cuda.threadIdx.x >> 2 & 7)


@device
def _total_weight(weights: Value) -> Value:
    return abs(weights[0]) + abs(weights[1]) + abs(weights[2]) + abs(weights[3])


@device
def _scale_of(tally: Value, limit_bits: Value, channel: Value) -> Value:
    """Return the power of two that scales a channel's terms.

    A channel's tally has the count of its terms in the high half, and their biased exponents' sum in the low.
    """
    word = tally[uint32(channel)]
    mean = int32(ptx.quotient(word & 0xFFFF, max(int32(word >> 16), int32(1))) - 127)
    return ptx.power_of_two(float32(max(min(int32(limit_bits - _BITS_ABOVE - mean), 100), -100)))


@device
def _guess(sample: Value, values: Value, weight: Value, limit_bits: Value, scales: Value) -> Value:
    """Return a `Window` of zero sums, and fill its `scales`. Terms that are zero do not count."""
    tally, thread = cuda.shared.array(_TALLY_WORDS, int32), int32(cuda.threadIdx.x)
    start_smem = int32(ptx.shared_address(cuda.shared.array(0, uint8)) + 127 & ~127)
    own = 8 * (thread & 3) + _own_flips()
    if thread < _TALLY_WORDS:
        tally[thread] = 0
    for at in range(0, _PIXELS * _PIXEL_BYTES, WINDOW_THREADS * VECTOR_BYTES):
        ptx.store_shared_vector(start_smem + at + thread * VECTOR_BYTES, (0, 0, 0, 0))
    cuda.syncthreads()  # all is zero
    if sample.corners.present:
        cuda.atomic.add(tally, _PLACES, 1)
        cuda.atomic.add(tally, _PLACES + 1, sample.low[1])
        cuda.atomic.add(tally, _PLACES + 2, sample.low[2])
        for index in range(8):
            exponent = int32(ptx.float_bits(values[index] * weight) >> 23 & 255)
            cuda.atomic.add(tally, uint32(own ^ index), int32(exponent + 2**16 if exponent else 0))
    cuda.syncthreads()  # every sample is counted
    for index in range(8):
        scales[index] = _scale_of(tally, limit_bits, own ^ index)
    count, before = tally[_PLACES], WINDOW_SIDE // 2 - 1
    top = int32(ptx.floor_divide(tally[_PLACES + 1], count) - before)
    left = int32(ptx.floor_divide(tally[_PLACES + 2], count) - before)
    return Window(start_smem, top, left, limit_bits, tally, scales)


def build(config: Corners, accumulation: Accumulation) -> tuple[Function, Function, Function]:
    """Return `begin`, `add` and `end`. What is `given` is a sample, its weights, and a vector of its gradient."""
    (*_, axis_steps, corner_step), add_totals = corners.build(config)[:5], totals.build(accumulation).add
    unpack, fma, remaps = adjacent.reader(config.dtype, 8)[1], elements.fma("float32"), config.rule.remaps
    least_term, butterfly = _LEAST_TERM[config.dtype], ptx.butterfly("float32")

    @device
    def begin(given: Value, limit_bits: Value, scales: Value) -> Value:
        """Return the `Window`. Terms under 2**limit_bits must make no sum overflow."""
        (sample, weights, grad), values = given, cuda.local.array(8, float32)
        unpack(values, _permuted(grad, _own_flips()))
        return _guess(sample, values, _total_weight(weights), limit_bits, scales)

    @device
    def place(window: Value, samples: Value, sample: Value) -> Value:
        """Return the window's pixel at a sample's corner 0, or -1 unless its corners are a square in the window."""
        y, x = int32(sample.low[1] - window.top), int32(sample.low[2] - window.left)
        inside = is_below(y, WINDOW_SIDE - 1) & is_below(x, WINDOW_SIDE - 1)
        if remaps:
            _, y_step, x_step = axis_steps(samples, sample.corners.steps)
            inside &= (sample.corners.present == 15) & (y_step == samples.size.x) & (x_step == 1)
        return int32(y * WINDOW_SIDE + x) if inside else int32(-1)

    @device
    def add_floats(samples: Value, gradient: Value, channel: Value, given: Value) -> None:
        cell, (_, weights, grad) = given[0].corners, given
        values, terms = cuda.local.array(8, float32), cuda.local.array(8, float32)
        unpack(values, grad)
        lot = totals.draw_lot(gradient, given[0].column)
        for corner in range(4):
            if cell.present >> corner & 1:
                pixel = int32(cell.first + corner_step(samples, cell.steps, corner))
                for index in range(8):
                    terms[index] = weights[corner] * values[index]
                for half in range(2):
                    add_totals(gradient, pixel, int32(channel + 4 * half), terms, half, lot == corner)

    @device
    def keeps_its_bits(values: Value, terms: Value, weight: Value, exists: Value) -> Value:
        """Return whether rounding is harmless in every channel. The whole warp calls this.

        A term may be small by chance, and its error is then lost beside the terms of the next pixel. Only where those
        are small too is the channel quiet.
        """
        least = abs(terms[0])
        for index in range(1, 8):
            least = min(least, abs(terms[index]))
        least = least * weight if exists else float32(0)
        keeps = max(least, butterfly(least, 4)) >= float32(least_term)
        if not keeps:
            keeps = True
            for index in range(8):
                keeps &= (values[index] == float32(0)) | (abs(terms[index]) * weight >= float32(least_term))
        return keeps

    @device
    def add(window: Value, samples: Value, gradient: Value, channel: Value, given: Value, exists: Value) -> None:
        """Add a sample, if the lane's `exists`. The whole warp calls this."""
        (sample, weights, grad), flips, most = given, _own_flips(), float32(0)
        values, terms, weight = cuda.local.array(8, float32), cuda.local.array(8, float32), _total_weight(weights)
        unpack(values, _permuted(grad, flips))
        for index in range(8):
            terms[index] = values[index] * window.scales[index]
            most = _max_or_nan(most, abs(terms[index]))
        at, fits = place(window, samples, sample), most * weight < ptx.power_of_two(float32(window.limit_bits))
        keeps = keeps_its_bits(values, terms, weight, exists)
        is_zero = fits & ((weight == float32(0)) | ((grad[0] | grad[1] | grad[2] | grad[3]) & 0x7FFF7FFF == 0))
        if is_zero or not exists:
            return
        if (at >= 0) & fits & keeps:
            own_smem = int32(window.start_smem + at * _PIXEL_BYTES + 32 * (cuda.threadIdx.x & 3) + 4 * flips)
            for corner in range(4):
                apart = corner // 2 * WINDOW_SIDE + corner % 2
                for index in range(8):
                    whole = ptx.float_bits(fma(weights[corner], terms[index], float32(_ROUNDER))) - _ROUNDER_BITS
                    _add_shared((own_smem ^ 4 * index) + apart * _PIXEL_BYTES, whole)
        else:
            add_floats(samples, gradient, channel, given)

    @device
    def end(window: Value, samples: Value, gradient: Value, first_channel: Value, item_first: Value) -> None:
        """Add the sums to the totals. Those past the last channel are zero."""
        thread, units = int32(cuda.threadIdx.x), cuda.local.array(4, float32)
        for index in range(4):
            units[index] = float32(1) / _scale_of(window.tally, window.limit_bits, 4 * (thread & 7) + index)
        words, terms = cuda.local.array(4, int32), cuda.local.array(4, float32)
        x, channel = int32(window.left + (thread >> 3) % WINDOW_SIDE), int32(first_channel + 4 * (thread & 7))
        cuda.syncthreads()  # the sums are whole
        for first in range(0, _PIXELS, WINDOW_THREADS // 8):
            put(words, 0, _load_shared(window.start_smem + first * _PIXEL_BYTES + thread * VECTOR_BYTES))
            y = int32(window.top + first // WINDOW_SIDE + (thread >> 3) // WINDOW_SIDE)
            is_inside = is_below(y, samples.size.y) & is_below(x, samples.size.x)
            if is_inside & (words[0] | words[1] | words[2] | words[3] != 0):
                for index in range(4):
                    terms[index] = float32(int32(words[index])) * units[index]
                pixel = int32(item_first + y * samples.size.x + x)
                add_totals(gradient, pixel, channel, terms, 0, False)

    return begin, add, end
