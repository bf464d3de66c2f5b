"""A block's sums of the input's gradient, in shared memory: 32 channels of the pixels around its samples.

Shared memory has atomic additions for integers alone, so the sums are exact ones of terms in fixed point. The block
looks at one sample from each thread, and centres the window on their mean place and the scale on their mean exponent.
A sample that is outside, or too large to be safe from overflow, or too small to keep its bits, is added in float32 to
the `totals` in device memory instead. So that guess decides only the speed.

Lane 4 * r + q has vector q of the channels.
"""

from typing import Any, NamedTuple

from numba import cuda, float32, int32, uint8

from numbadcn.cuda.kernels.backward import totals
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction, put, registers
from numbadcn.cuda.kernels.samplers import corners
from numbadcn.cuda.kernels.samplers.indexing import is_below
from numbadcn.cuda.records.backward import WINDOW_SIDE, WINDOW_THREADS, Accumulation, Corners
from numbadcn.cuda.records.indexing import VECTOR_BYTES

_PIXELS, _PIXEL_BYTES = WINDOW_SIDE**2, 32 * 4
# A sample's size must be under a limit, and no less than a `_RANGE`-th of it. The mean is 2**_BITS_ABOVE times under.
_BITS_ABOVE, _RANGE = 4, 2**10
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # adding it leaves a float's nearest integer in the low bits


class Window(NamedTuple):
    start_smem: Any
    top: Any  # in the item
    left: Any
    scale: Any  # of a term
    limit: Any  # on a sample's scaled size


@instruction("red.shared.add.u32 [$0], $1;", takes="rr")
def _add_shared(thread: Value, sum_smem: int, term: int) -> None:
    thread.shared.write(sum_smem, "I", (thread.shared.read(sum_smem, "I")[0] + term) % 2**32)


@instruction(f"ld.shared.v4.u32 {registers(0, 4)}, [$4];", "rrrr", "r")
def _load_shared(thread: Value, vector_smem: int) -> tuple[int, ...]:
    return thread.shared.read(vector_smem, "4I")


@instruction("prmt.b32 $0, $1, $2, $3;", "r", "rrr", pure=True)
def _pick(thread: Value, low: int, high: int, digits: int) -> int:
    """Of two words' bytes, the four that the hexadecimal `digits` name."""
    return sum(((high << 32 | low) >> 8 * (digits >> 4 * at & 7) & 255) << 8 * at for at in range(4))


@device
def _permuted(words: Value, flips: Value) -> Value:
    """A vector of halves, with channel k ^ `flips` in the place of channel k."""
    a, b, c, d = words[2:] + words[:2] if flips & 4 else words
    even = int32(0x3210 ^ 0x2222 * (flips & 3))
    return _pick(a, b, even), _pick(a, b, even ^ 0x4444), _pick(c, d, even), _pick(c, d, even ^ 0x4444)


@device
def _size(values: Value, weights: Value) -> Value:
    """No less than the sum of a sample's terms, and NaN if any is."""
    total = abs(values[0])
    for index in range(1, 8):
        total += abs(values[index])
    return total * (abs(weights[0]) + abs(weights[1]) + abs(weights[2]) + abs(weights[3]))


@device
def _guess(sample: Value, size: Value, limit_bits: Value) -> Value:
    """A `Window` of zero sums. A `size` of 0 does not count."""
    means, thread = cuda.shared.array(4, int32), int32(cuda.threadIdx.x)
    start_smem = int32(ptx.shared_address(cuda.shared.array(0, uint8)) + 127 & ~127)
    if thread < 4:
        means[thread] = 0
    for at in range(0, _PIXELS * _PIXEL_BYTES, WINDOW_THREADS * VECTOR_BYTES):
        ptx.store_shared_vector(start_smem + at + thread * VECTOR_BYTES, (0, 0, 0, 0))
    cuda.syncthreads()  # all is zero
    if sample.corners.present:
        cuda.atomic.add(means, 0, int32(1 + ((size > 0) << 16)))  # two counts: of places, and of sizes
        cuda.atomic.add(means, 1, sample.low[1])
        cuda.atomic.add(means, 2, sample.low[2])
        cuda.atomic.add(means, 3, int32(ptx.exponent(size)) if size > 0 else int32(0))
    cuda.syncthreads()  # every sample is counted
    count, before = means[0] & 0xFFFF, WINDOW_SIDE // 2 - 1
    top, left = int32(ptx.floor_divide(means[1], count) - before), int32(ptx.floor_divide(means[2], count) - before)
    exponent = int32(limit_bits - _BITS_ABOVE - int32(ptx.floor_divide(means[3], means[0] >> 16)))
    scale, limit = ptx.power_of_two(float32(max(min(exponent, 64), -64))), ptx.power_of_two(float32(limit_bits))
    return Window(start_smem, top, left, scale, limit)


def build(config: Corners, accumulation: Accumulation) -> tuple[Function, Function, Function]:
    """`begin`, `add` and `end`. They are `given` a sample, its corners' weights, and a vector of its gradient."""
    (*_, axis_steps, corner_step), (scales_of, add_totals, _) = corners.build(config)[:5], totals.build(accumulation)
    unpack, fma, remaps = adjacent.reader(config.dtype, 8)[1], elements.fma("float32"), config.rule.remaps

    @device
    def begin(given: Value, limit_bits: Value) -> Value:
        """The `Window`. Sizes under 2**limit_bits must make no sum overflow."""
        (sample, weights, grad), values = given, cuda.local.array(8, float32)
        unpack(values, grad)
        return _guess(sample, _size(values, weights), limit_bits)

    @device
    def place(window: Value, samples: Value, sample: Value) -> Value:
        """The pixel in the window of a sample's corner 0, or -1 unless that and the three beside it are its corners."""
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
        for corner in range(4):
            if cell.present >> corner & 1:
                pixel = int32(cell.first + corner_step(samples, cell.steps, corner))
                for index in range(8):
                    terms[index] = weights[corner] * values[index]
                for half in range(2):
                    add_totals(gradient, scales_of(gradient), pixel, int32(channel + 4 * half), terms, half)

    @device
    def add(window: Value, samples: Value, gradient: Value, channel: Value, given: Value) -> None:
        """A lane's k-th addition is to its channel k ^ r, so that no two lanes share a bank."""
        (sample, weights, grad), flips, values = given, int32(cuda.threadIdx.x >> 2 & 7), cuda.local.array(8, float32)
        unpack(values, _permuted(grad, flips))
        at, size = place(window, samples, sample), _size(values, weights)
        if (at >= 0) & (size * window.scale < window.limit) & (size * window.scale * float32(_RANGE) >= window.limit):
            own_smem = int32(window.start_smem + at * _PIXEL_BYTES + 32 * (cuda.threadIdx.x & 3) + 4 * flips)
            for corner in range(4):
                weight, apart = weights[corner] * window.scale, corner // 2 * WINDOW_SIDE + corner % 2
                for index in range(8):
                    whole = ptx.float_bits(fma(weight, values[index], float32(_ROUNDER))) - _ROUNDER_BITS
                    _add_shared((own_smem ^ 4 * index) + apart * _PIXEL_BYTES, whole)
        elif size != 0:
            add_floats(samples, gradient, channel, given)

    @device
    def end(window: Value, samples: Value, gradient: Value, first_channel: Value, item_first: Value) -> None:
        """Add the sums to the totals. Those past the last channel are zero."""
        thread, unit = int32(cuda.threadIdx.x), float32(1) / window.scale
        words, terms = cuda.local.array(4, int32), cuda.local.array(4, float32)
        x, channel = int32(window.left + (thread >> 3) % WINDOW_SIDE), int32(first_channel + 4 * (thread & 7))
        cuda.syncthreads()  # the sums are whole
        for first in range(0, _PIXELS, WINDOW_THREADS // 8):
            put(words, 0, _load_shared(window.start_smem + first * _PIXEL_BYTES + thread * VECTOR_BYTES))
            y = int32(window.top + first // WINDOW_SIDE + (thread >> 3) // WINDOW_SIDE)
            is_inside = is_below(y, samples.size.y) & is_below(x, samples.size.x)
            if is_inside & (words[0] | words[1] | words[2] | words[3] != 0):
                for index in range(4):
                    terms[index] = float32(int32(words[index])) * unit
                pixel = int32(item_first + y * samples.size.x + x)
                add_totals(gradient, scales_of(gradient), pixel, channel, terms, 0)

    return begin, add, end
