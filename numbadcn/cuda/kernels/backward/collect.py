"""Sums the input's gradient without atomic additions: each patch collects its own, from `list_samples`' entries.

It is a product on the tensor cores: (the patch's 16 pixels, entries) @ (entries, channels). The left matrix has
the corners' weights, and the right one is gathered from the columns' gradient. Lane 4 * r + q reads entry r of each
eight: its weights for row q of the patch, and vector q of its gradient, and any q + 4. It sums those at two pixels.

Many samples may land on one patch. So a first launch sums each stretch, a run of `STRETCH` entries, that lies within
one list, and the second takes those sums in the place of their entries.
"""

from typing import Any, NamedTuple

from numba import cuda, float32, int32, uint32

from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx, tensor_cores
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction, put, table_row, unrolled
from numbadcn.cuda.kernels.samplers.corners import column_of
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.records.backward import ENTRY_BYTES, PATCH_BYTES, STRETCH
from numbadcn.cuda.records.indexing import VECTOR_BYTES

_take = table_row(4)


class _Entries(NamedTuple):
    """A warp's entries are `count` of a list's, from `first`, leaving out `skipped` after the first `head`."""

    first: Any
    count: Any
    head: Any
    skipped: Any


@instruction("{.reg .b64 t; cvt.u64.u32 t, $2; shl.b64 t, t, $3; mov.b64 {$0,$1}, t;}", "rr", "rr", pure=True)
def _shift_left(thread: Value, word: int, bits: int) -> tuple[int, int]:
    """Shift a `word` left into two words. Both are zero if `bits` is negative, or over 63."""
    shifted = word << bits if 0 <= bits < 64 else 0
    return shifted % 2**32, (shifted >> 32) % 2**32


@device
def _own_pixel(row: Value) -> Value:
    """Return where the lane's sums of a `row`, 0 or 1, lie in the patch."""
    return int32((cuda.threadIdx.x >> 1 & 12) + 2 * row + (cuda.threadIdx.x >> 2 & 1))


@device
def _corner_of(entry: Value, corner: Value) -> Value:
    """Return the pixel of one of an entry's corners, and the bits of its weight."""
    weights = entry[3] if corner >> 1 else entry[2]
    return int32(entry[1] >> 8 * corner & 255), uint32(weights >> 16 * (corner & 1) & 0xFFFF)


@device
def _list_of(lists: Value, patch: Value) -> Value:
    """Return where a patch's list starts and stops."""
    at = ptx.mad_wide(patch, 8, lists.order.counts)
    return int32(ptx.load_word(at)), int32(ptx.load_word(at + 4))


@device
def _find_work(lists: Value, shares: Value, number: Value) -> Value:
    """Return a warp's patch, or -1 if it has nothing to do, and its entries."""
    if shares.takes_stretches:
        first, patch = int32(number * STRETCH), int32(-1)
        if first < int32(ptx.load_word(lists.order.counts + 4 * lists.order.bins)):
            patch = int32(ptx.load_word(lists.owners + 4 * number))
            patch = patch if first + STRETCH <= _list_of(lists, patch)[1] else int32(-1)
        return patch, _Entries(first, int32(STRETCH), int32(0), int32(0))
    first, stop = _list_of(lists, min(number, int32(shares.patches - 1)))
    head = int32(-first & STRETCH - 1)
    skipped = int32(max(stop - first - head, 0) & -STRETCH)
    patch = number if number < shares.patches else int32(-1)
    return patch, _Entries(first, int32(stop - first - skipped), head, skipped)


@device
def _stretch_sums_at(lists: Value, shares: Value, stretch: Value, own_slice: Value) -> Value:
    """Return the address of this lane's first vector of a stretch's sums."""
    number = int32(stretch * shares.slices.value + own_slice)
    return ptx.mad_wide(number, PATCH_BYTES, lists.sums) + (cuda.threadIdx.x & 31) * VECTOR_BYTES


def _adders(dtype: str, vectors: int, sm_75: bool) -> tuple[Function, Function]:
    """Return two ways to `add(sums, lists, entries, starts)`: on the tensor cores, and one entry at a time.

    The `starts` are the addresses of the lane's vectors in the columns' first sample, or 0.
    """
    (fetch, unpack), widen, add = adjacent.reader(dtype, 8), elements.widen(dtype), elements.add(dtype)
    mma, transpose = tensor_cores.mma(dtype, sm_75), tensor_cores.movmatrix
    words, grad_words = 4 * vectors, 16 * vectors  # of a lane, for one entry and for four

    @device
    def entry_at(lists: Value, entries: Value, index: Value) -> Value:
        place = int32(entries.first + index + (entries.skipped if index >= entries.head else 0))
        return fetch(ptx.mad_wide(place, ENTRY_BYTES, lists.order.records), index < entries.count)

    @device
    def weights_of(entry: Value) -> Value:
        """Return an entry's weights at the four pixels of this lane's row of the patch."""
        low, high = uint32(0), uint32(0)
        for corner in range(4):
            pixel, weight = _corner_of(entry, corner)
            first, second = _shift_left(weight, int32(16 * pixel - 64 * (cuda.threadIdx.x & 3)))
            low, high = (add(low, first), add(high, second)) if corner else (first, second)
        return low, high

    @device
    def multiply(sixteen: Value, sums: Value, left: Value, grads: Value) -> None:
        for word in range(words):
            at = 2 * words * sixteen + word
            mma(sums, 4 * word, _take(left, sixteen), (transpose(grads[at]), transpose(grads[at + words])))

    multiply_both = unrolled(2, multiply)

    @device
    def add_together(sums: Value, lists: Value, entries: Value, starts: Value) -> None:
        """Add the `entries` to `sums`, 32 at a time. The next are loaded while these wait for their gradients."""
        held, left = cuda.local.array(16, uint32), cuda.local.array(8, uint32)
        grads, index = cuda.local.array(grad_words, uint32), int32(cuda.threadIdx.x >> 2 & 7)
        for eight in range(4):
            put(held, 4 * eight, entry_at(lists, entries, int32(index + 8 * eight)))
        while index & ~7 < entries.count:
            for at in range(words):
                eight, start = at // vectors, starts[1] if at % vectors else starts[0]
                exists = (int32(index + 8 * eight) < entries.count) & (start != 0)
                put(grads, 4 * at, fetch(ptx.mad_wide(held[4 * eight], 2, start), exists))
            index = int32(index + 32)
            for eight in range(4):
                low, high = weights_of(_take(held, eight))
                put(left, 2 * eight, (transpose(low), transpose(high)))
                put(held, 4 * eight, entry_at(lists, entries, int32(index + 8 * eight)))
            multiply_both(0, sums, left, grads)

    @device
    def add_one_by_one(sums: Value, lists: Value, entries: Value, starts: Value) -> None:
        values, index = cuda.local.array(8, float32), int32(0)
        while index < 4 * entries.count:
            entry = entry_at(lists, entries, int32(index >> 2))
            (pixel, weight), index = _corner_of(entry, index & 3), int32(index + 1)
            for half in range(vectors):
                start = starts[1] if half else starts[0]
                unpack(values, fetch(ptx.mad_wide(entry[0], 2, start), start != 0))
                for at in range(16):
                    if pixel == _own_pixel(at >> 1 & 1):
                        sums[16 * half + at] += widen(weight) * values[at // 4 * 2 + at % 2]

    return add_together, add_one_by_one


def build(dtype: str, vectors: int, sm_75: bool) -> Function:
    """Return the `collect` kernel, in which a lane takes 1 or 2 `vectors` of the channels."""
    (add_together, add_one_by_one), write = _adders(dtype, vectors, sm_75), adjacent.writer(dtype, 8)
    count = 16 * vectors  # of a lane's sums

    @device
    def add_stretch(sums: Value, address: Value) -> None:
        words = cuda.local.array(count, uint32)
        for at in range(count // 4):
            put(words, 4 * at, ptx.load_vector(address + 32 * VECTOR_BYTES * at))
        for at in range(count):
            sums[at] += ptx.bits_float(words[at])

    @device
    def sum_entries(sums: Value, lists: Value, entries: Value, starts: Value) -> None:
        """Sum the `entries`; one by one if that gives NaN, as the product's zero weights spread an infinity."""
        for at in range(count):
            sums[at] = 0
        add_together(sums, lists, entries, starts)
        has_nan = False
        for at in range(count):
            has_nan |= sums[at] != sums[at]
        if has_nan:
            for at in range(count):
                sums[at] = 0
            add_one_by_one(sums, lists, entries, starts)

    @device
    def store(sums: Value, lists: Value, place: Value, vector_at: Value, pixel_bytes: Value, starts: Value) -> None:
        values, (down, across) = cuda.local.array(8, float32), divide(place, lists.across)
        for at in range(2 * vectors):
            row, half = at // vectors, at % vectors
            y, x = int32(4 * down + (_own_pixel(row) >> 2)), int32(4 * across + (_own_pixel(row) & 3))
            for index in range(8):
                values[index] = sums[16 * half + 4 * (index // 2) + 2 * row + index % 2]
            pixel = int32(y * lists.width.value + x)
            if (pixel < lists.pixels) & (x < lists.width.value) & ((starts[1] if half else starts[0]) != 0):
                write(ptx.mad_wide(pixel, pixel_bytes, vector_at + 64 * half), values)

    def collect(lists: Value, columns: Value, gradient: Value, shares: Value) -> None:
        """Fill `gradient`. A warp takes one group's patch, or else one stretch; and one slice of the channels."""
        number, own_slice = divide(int32(cuda.grid(1) >> 5), shares.slices)
        patch, entries = _find_work(lists, shares, number)
        if patch < 0:
            return
        (place, group), own = divide(patch, shares.groups), int32(64 * own_slice + 8 * (cuda.threadIdx.x & 3))
        channel, sums = int32(group * shares.group_channels + own), cuda.local.array(count, float32)
        starts = (
            columns.start + 2 * column_of(columns, channel) if own < shares.group_channels else 0,
            columns.start + 2 * column_of(columns, channel + 32) if own + 32 < shares.group_channels else 0,
        )
        sum_entries(sums, lists, entries, starts)
        if shares.takes_stretches:
            address = _stretch_sums_at(lists, shares, number, own_slice)
            for at in range(count // 4):
                ptx.store_float_vector(address + 32 * VECTOR_BYTES * at, _take(sums, at))
            return
        first = int32((entries.first + entries.head) // STRETCH)
        for stretch in range(first, first + entries.skipped // STRETCH):
            add_stretch(sums, _stretch_sums_at(lists, shares, stretch, own_slice))
        store(sums, lists, place, gradient.start + 2 * channel, gradient.pixel_bytes, starts)

    return collect
