"""Spreads the output's gradient of a sum over taps to the input, as a product on the tensor cores.

All of a pixel's taps share its gradient. So the weights with which it reaches each input pixel are summed first, which
costs the same for any number of channels. A patch is 4x4 pixels, and a patch of the output has a window of 4x4 patches
of the input. Each pair of patches has a matrix in shared memory, (input pixels, output pixels). The product of those
with the gradient is added to the `totals` once for the block's whole square of 2x2 patches.

The window follows the samples' mean place. A sample outside it is a stray, which is added to the totals by itself. So
is one with a huge mask, and one whose gradient is not finite, which the matrices' zeros would spread.

A warp has eight pixels, and a slab of shared memory with a row of eight halves for each pixel of their window. After
the slabs of weights come those of the gradient, with a row for each channel. Lane q of a quad has a pixel's corner q,
and channels 4 * q to 4 * q + 3 of each sixteen.
"""

import functools
from typing import NamedTuple

from numba import cuda, float32, int32, uint8, uint32

from numbadcn.cuda.kernels.backward import totals
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx, tensor_cores
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction, put, table_row, unrolled
from numbadcn.cuda.kernels.samplers import corners
from numbadcn.cuda.kernels.samplers.indexing import is_below
from numbadcn.cuda.records.backward import SLAB_BYTES, THREADS, Accumulation, Corners
from numbadcn.cuda.records.indexing import VECTOR_BYTES

_SIDE, _MARGIN = 16, 6  # in pixels: of a window, and from its edge to the patch in its middle
_FARTHEST = 31  # that a sample counts as being, in the mean. So the sum of 256 fits in half of a word
_LARGEST_MASK = 2048  # of a sample whose weights are summed. Those of 25 taps then fit in float16
_PATCHES = 5  # along a side of a square's windows together
_WARPS = THREADS // 32


class Held(NamedTuple):
    """A lane holds its part of a pixel's gradient through all its taps."""

    grad: Value  # a local array of words
    is_wild: Value  # some of the quad's values are not finite
    channel: Value  # its first


class SpreadingCode(NamedTuple):
    hold: Function
    begin: Function
    place: Function
    add_corner: Function
    add_strays: Function
    end: Function


@functools.cache
def _add_half(dtype: str) -> Function:
    kind, one = elements.PTX_TYPE[dtype], {"float16": 0x3C00, "bfloat16": 0x3F80}[dtype]
    text = f"{{.reg .b16 a,b,c; ld.shared.b16 a, [$0]; cvt.u16.u32 b, $1; mov.b16 c, {one};"

    @instruction(text + f"fma.rn.{kind} a, b, c, a; st.shared.b16 [$0], a;}}", takes="rr")
    def add_half(thread: Value, sum_smem: int, word: int) -> None:
        """Add the low half of a `word` to a sum that no other lane is adding to."""
        held = thread.shared.view(sum_smem, 2).view(dtype)
        held[0] = float(held[0]) + elements.as_floats(word, dtype)[0]

    return add_half


@instruction("{.reg .b16 t; cvt.u16.u32 t, $1; st.shared.b16 [$0], t;}", takes="rr")
def _store_half(thread: Value, half_smem: int, word: int) -> None:
    thread.shared.write(half_smem, "H", word & 0xFFFF)


@instruction("{.reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1;}", "r", "r")
def ballot(thread: Value, holds: int) -> int:
    """Return a bit for each lane of the warp in which a condition `holds`."""
    return sum(bool(each) << lane for lane, each in enumerate(thread.meet_warp(holds, list)))


@instruction("redux.sync.add.u32 $0, $1, -1;", "r", "r")
def _warp_total(thread: Value, term: int) -> int:
    return thread.meet_warp(term, sum)


@device
def _quad_ballot(holds: Value) -> Value:
    return int32(ballot(holds) >> (cuda.threadIdx.x & 28) & 15)


@device
def own_pixel() -> Value:
    """Return the (y, x) of this lane's pixel in the block's square. Two warps have a patch."""
    pixel = cuda.threadIdx.x >> 2
    return int32((pixel >> 3 & 4) + (pixel >> 2 & 3)), int32((pixel >> 2 & 4) + (pixel & 3))


@device
def _start_smem() -> Value:
    return int32(ptx.shared_address(cuda.shared.array(0, uint8)) + 127 & ~127)


@device
def _slot_smem(skipped_bytes: Value, slab_bytes: Value) -> Value:
    """Return the address of a quad's pixel in the first row of its warp's slab."""
    return int32(_start_smem() + skipped_bytes + (cuda.threadIdx.x >> 5) * slab_bytes + (cuda.threadIdx.x >> 1 & 14))


@device
def _row_bytes(y: Value, x: Value) -> Value:
    """Return where a pixel of the window has its row in a slab. Those of a patch are adjacent."""
    return int32(((x >> 2) * 4 * _SIDE + 4 * y + (x & 3)) * VECTOR_BYTES)


@device
def _clamped(distance: Value) -> Value:
    return int32(max(min(int32(distance), int32(_FARTHEST)), int32(-_FARTHEST)) + _FARTHEST)


@device
def find_corner(samples: Value, sample: Value, output: Value, square: Value) -> Value:
    """Return the input's (y, x) where the windows of a `square` start, given a `sample` from each of its lanes."""
    (_, y, x), padding, tally = output.coordinates, samples.padding, cuda.shared.array(_WARPS, int32)
    y, x = (sample.low[1] - y, sample.low[2] - x) if sample.corners.present else (0, 0)
    tally[cuda.threadIdx.x >> 5] = _warp_total(_clamped(y + padding.y) << 16 | _clamped(x + padding.x))
    cuda.syncthreads()  # every sample is counted
    sums = int32(_warp_total(tally[cuda.threadIdx.x & 7] if cuda.threadIdx.x & 31 < _WARPS else 0))
    top, left = square[0] - padding.y + (sums >> 24), square[1] - padding.x + (sums >> 8 & 255)
    return int32(top + 1 - _FARTHEST - _MARGIN), int32(left + 1 - _FARTHEST - _MARGIN)


def _multiplier(config: Corners, accumulation: Accumulation, channels: int) -> Function:
    """Return `end(held, samples, gradient, corner, item_first)`, in which each warp takes some patches of the input."""
    sixteens, slab_bytes, word_count = channels // 16, channels * VECTOR_BYTES, channels
    mma, add, take_pair = tensor_cores.mma(config.dtype), totals.build(accumulation).add, table_row(2)

    @device
    def add_patch(own: Value, sums: Value, grads: Value, rows_smem: Value, down: Value, across: Value) -> None:
        """Add the product with the output's patch `own`, if its window has the input's patch (down, across)."""
        if (down != (0 if own // 2 else _PATCHES - 1)) & (across != (0 if own % 2 else _PATCHES - 1)):
            left = tensor_cores.ldmatrix(rows_smem + 2 * own * SLAB_BYTES - _row_bytes(own // 2 * 4, own % 2 * 4))
            for eight in range(2 * sixteens):
                mma(sums, 4 * eight, left, take_pair(grads, 2 * sixteens * own + eight))

    add_patches = unrolled(4, add_patch)

    @device
    def flush(row: Value, sums: Value, samples: Value, gradient: Value, place: Value) -> None:
        """Add the sums of one of a lane's two pixels to the totals, unless they are all zero."""
        (top, x, item_first, channel), terms, bits = place, cuda.local.array(8, float32), uint32(0)
        for index in range(4 * sixteens):
            terms[index] = sums[index // 2 * 4 + 2 * row + index % 2]
            bits |= ptx.float_bits(terms[index])
        y = int32(top + 2 * row)
        if is_below(y, samples.size.y) & is_below(x, samples.size.x) & (uint32(bits) != 0):
            pixel = int32(item_first + y * samples.size.x + x)
            for sixteen in range(sixteens):
                add(gradient, pixel, int32(channel + 16 * sixteen), terms, sixteen, False)

    @device
    def end(held: Value, samples: Value, gradient: Value, corner: Value, item_first: Value) -> None:
        lane, number = int32(cuda.threadIdx.x & 31), uint32(cuda.threadIdx.x >> 5)
        grads, sums = cuda.local.array(word_count, uint32), cuda.local.array(16, float32)
        grads_smem = _start_smem() + _WARPS * SLAB_BYTES + (lane >> 3 & 1) * slab_bytes
        grads_smem = int32(grads_smem + ((lane >> 4) * 8 + (lane & 7)) * VECTOR_BYTES)
        rows_smem = int32(_start_smem() + (lane >> 4) * SLAB_BYTES + (lane & 15) * VECTOR_BYTES)
        cuda.syncthreads()  # the weights and the gradient are whole
        for index in range(4 * sixteens):
            skipped = index // sixteens * 2 * slab_bytes + index % sixteens * 16 * VECTOR_BYTES
            put(grads, 4 * index, tensor_cores.ldmatrix(grads_smem + skipped))
        while number < _PATCHES**2:
            down, across = int32(number // uint32(_PATCHES)), int32(number % uint32(_PATCHES))
            top, left = int32(corner[0] + 4 * down), int32(corner[1] + 4 * across)
            if is_below(top + 3, samples.size.y + 3) & is_below(left + 3, samples.size.x + 3):
                for index in range(8 * sixteens):
                    sums[index] = 0
                add_patches(0, sums, grads, int32(rows_smem + _row_bytes(4 * down, 4 * across)), down, across)
                place = int32(top + (lane >> 4)), int32(left + (lane >> 2 & 3)), item_first, held.channel
                flush(0, sums, samples, gradient, place)
                flush(1, sums, samples, gradient, place)
            number = uint32(number + _WARPS)

    return end


def build(config: Corners, accumulation: Accumulation, channels: int) -> SpreadingCode:
    (_, _, weigh, _, corner_step, *_), add = corners.build(config), totals.build(accumulation).add
    (fetch, unpack), multiply_add = adjacent.reader(config.dtype, 4), elements.multiply_add(config.dtype)
    pair, widen, add_half = elements.pack_pair(config.dtype), elements.widen(config.dtype), _add_half(config.dtype)
    shuffle, shuffle_cell = ptx.shuffle(3), ptx.shuffle(4)

    @device
    def hold(grad: Value, row_at: Value, group: Value, exists: Value) -> Value:
        """Load a lane's part of a row of the gradient into the local array `grad`, and return what it then holds."""
        channel, zeros = int32(group * channels + 4 * (cuda.threadIdx.x & 3)), uint32(0)
        for sixteen in range(channels // 16):
            put(grad, 2 * sixteen, fetch(row_at + 2 * (channel + 16 * sixteen), exists)[:2])
        for word in range(channels // 8):
            zeros = multiply_add(grad[word], 0, zeros)
        return Held(grad, _quad_ballot(zeros & 0x7FFF7FFF) != 0, channel)

    @device
    def begin(held: Value) -> None:
        """Clear a warp's weights, and store its gradient."""
        own_smem = _start_smem() + (cuda.threadIdx.x >> 5) * SLAB_BYTES + (cuda.threadIdx.x & 31) * VECTOR_BYTES
        for first in range(0, SLAB_BYTES, 32 * VECTOR_BYTES):
            ptx.store_shared_vector(own_smem + first, (0, 0, 0, 0))
        grad_smem = _slot_smem(_WARPS * SLAB_BYTES, channels * VECTOR_BYTES) + (cuda.threadIdx.x & 3) * 2 * VECTOR_BYTES
        for index in range(channels // 4):
            word = uint32(0) if held.is_wild else held.grad[index // 2]
            _store_half(grad_smem + (index // 2 * 8 + index % 2) * VECTOR_BYTES, word >> index % 2 * 16)
        cuda.syncwarp()  # before anything is added

    @device
    def place(held: Value, corner: Value, sample: Value, exists: Value) -> Value:
        """Return a sample as three words: the rows of its upper corners or 0, and the upper and the lower weights."""
        (down, across), weights = own_pixel(), cuda.local.array(4, float32)
        y, x = int32(sample.low[1] - corner[0] - (down & 4)), int32(sample.low[2] - corner[1] - (across & 4))
        is_inside = (sample.corners.present != 0) & is_below(y, _SIDE - 1) & is_below(x, _SIDE - 1)
        is_inside &= abs(sample.mask) < float32(_LARGEST_MASK)
        rows = uint32(_row_bytes(y, x + 1) << 16 | _row_bytes(y, x))
        weigh(weights, sample, sample.mask)
        halves = pair(weights[0], weights[1]), pair(weights[2], weights[3])
        return rows if exists & is_inside & (not held.is_wild) else uint32(0), halves[0], halves[1]

    @device
    def add_corner(placed: Value, owner: Value) -> None:
        """Add one corner of the lane `owner`'s sample to the weights. The whole warp calls this."""
        (rows, upper, lower), shift = shuffle(placed, owner), (cuda.threadIdx.x & 1) * 16
        if rows:
            row_smem = _slot_smem(_row_bytes(cuda.threadIdx.x >> 1 & 1, 0), SLAB_BYTES) + (rows >> shift & 0xFFFF)
            add_half(row_smem, (lower if cuda.threadIdx.x & 2 else upper) >> shift)
        cuda.syncwarp()  # the next sample may have the same corners in other lanes

    @device
    def add_stray(held: Value, samples: Value, gradient: Value, steps: Value, stray: Value, lot: Value) -> None:
        (first, present, upper, lower), terms, corner = stray, cuda.local.array(4, float32), int32(0)
        while present >> corner:
            if present >> corner & 1:
                pixel = int32(first + corner_step(samples, steps, corner))
                weight = widen((lower if corner & 2 else upper) >> (corner & 1) * 16)
                for sixteen in range(channels // 16):
                    unpack(terms, (held.grad[2 * sixteen], held.grad[2 * sixteen + 1], 0, 0))
                    put(terms, 0, (weight * terms[0], weight * terms[1], weight * terms[2], weight * terms[3]))
                    add(gradient, pixel, int32(held.channel + 16 * sixteen), terms, 0, lot == corner)
            corner = int32(corner + 1)

    @device
    def add_strays(held: Value, samples: Value, gradient: Value, sample: Value, placed: Value, tap: Value) -> None:
        """Add to the totals those of a quad's samples that the product will not have. The whole warp calls this.

        A lane with no sample has a `tap` of -1.
        """
        cell = sample.corners
        pending = _quad_ballot((tap >= 0) & (cell.present != 0) & (placed[0] == 0))
        while ballot(pending):
            turn = cuda.popc(uint32((pending & -pending) - 1)) & 3
            stray = shuffle_cell((cell.first, cell.present, placed[1], placed[2]), (cuda.threadIdx.x & 28) + turn)
            if pending:
                lot = totals.draw_lot(gradient, (tap * THREADS + cuda.threadIdx.x) * 4 + turn)
                add_stray(held, samples, gradient, cell.steps, stray, lot)
            pending = int32(pending & pending - 1)

    return SpreadingCode(hold, begin, place, add_corner, add_strays, _multiplier(config, accumulation, channels))
