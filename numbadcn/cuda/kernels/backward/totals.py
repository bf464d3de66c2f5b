"""Adds to the input's gradient in memory, and reads the sums back: in floating point, or in fixed point.

A running float sum loses accuracy as it gets long, and any pixel may receive a million terms. So a few additions,
chosen by lot, also move their sum to a list of carries and leave zero. `add_carries` puts those back at the end.

Fixed-point sums take two passes over the same terms. The first `measures` the largest exponent that each sum will
receive, and the second scales that sum's terms by it. So every sum has its own scale, and stays under 2**62.
"""

import functools
import math
from typing import NamedTuple

import numba
import numpy as np
from numba import cuda, int32, uint32

from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction, registers, table_row
from numbadcn.cuda.kernels.samplers.indexing import is_below
from numbadcn.cuda.records.backward import CARRY_BYTES, COUNT_BYTES, Accumulation

_LETTER = {"float32": "f", "float64": "d"}
_SHORT = 16  # a sum within so many times its latest term is not worth a place in the list of carries


class TotalsCode(NamedTuple):
    add: Function  # (totals, pixel, channel, terms, row, carries)
    read: Function  # (totals, pixel, channel)


@functools.cache
def add_floats(dtype: str, count: int) -> Function:
    """Return an instruction that adds `count` adjacent floats atomically. Vector atomics need sm_90."""
    kind, values = (f".v{count}", registers(1, count)) if count > 1 else ("", "$1")

    @instruction(f"red.global{kind}.{elements.PTX_TYPE[dtype]}.add [$0], {values};", takes="l" + _LETTER[dtype] * count)
    def red(thread: Value, address: int, terms: Value) -> None:
        thread.memory.view(address, count * np.dtype(dtype).itemsize).view(dtype)[:] += terms

    return red


@functools.cache
def _take_float(dtype: str) -> Function:
    @instruction(f"atom.global.exch.b{8 * np.dtype(dtype).itemsize} $0, [$1], 0;", _LETTER[dtype], "l")
    def exch(thread: Value, address: int) -> np.floating:
        """Return a sum, and leave zero in its place."""
        held = thread.memory.view(address, np.dtype(dtype).itemsize).view(dtype)
        value, held[0] = held[0], 0
        return value

    return exch


@instruction("st.global.u64 [$0], $1;", takes="ll")
def _store_long(thread: Value, address: int, value: int) -> None:
    thread.memory.write(address, "q", value)


@instruction("red.global.add.u64 [$0], $1;", takes="ll")
def _add_long(thread: Value, address: int, term: int) -> None:
    thread.memory.write(address, "q", thread.memory.read(address, "q")[0] + term)


@instruction("red.global.max.u32 [$0], $1;", takes="lr")
def _raise_word(thread: Value, address: int, least: int) -> None:
    thread.memory.write(address, "I", max(thread.memory.read(address, "I")[0], least))


@functools.cache
def _fixed_point(dtype: str) -> tuple[Function, Function, Function]:
    """Return the instructions that read a float's biased exponent, make a float from one, and round to int64."""
    info, letter, bits = np.finfo(dtype), _LETTER[dtype], 8 * np.dtype(dtype).itemsize
    word = f".reg .b{bits} t"
    field = f"{{{word}; mov.b{bits} t, $1; bfe.u{bits} t, t, {info.nmant}, {info.nexp}; cvt.u32.u{bits} $0, t;}}"
    power = f"{{{word}; cvt.u{bits}.u32 t, $1; shl.b{bits} t, t, {info.nmant}; mov.b{bits} $0, t;}}"

    @instruction(field, "r", letter, pure=True)
    def biased_exponent(thread: Value, value: float) -> int:
        return int(np.array(value, dtype).view(f"u{bits // 8}")) >> info.nmant & 2**info.nexp - 1

    @instruction(power, letter, "r", pure=True)
    def of_exponent(thread: Value, biased: int) -> np.floating:
        return np.array([biased << info.nmant], f"u{bits // 8}").view(dtype)[0]

    @instruction(f"cvt.rni.s64.{elements.PTX_TYPE[dtype]} $0, $1;", "l", letter, pure=True)
    def nearest(thread: Value, value: float) -> int:
        return int(np.rint(value))

    return biased_exponent, of_exponent, nearest


@device
def draw_lot(totals: Value, number: Value) -> Value:
    """Return a hash of the block's index and any `number`, or -1 if there are no carries.

    Where it is the number of a cell's corner, the addition to that corner carries.
    """
    mixed = uint32(uint32(cuda.blockIdx.x) * uint32(0x9E3779B1) + uint32(number))
    mixed = uint32(uint32(mixed ^ mixed >> uint32(16)) * uint32(0x7FEB352D))
    mixed = uint32(uint32(mixed ^ mixed >> uint32(15)) * uint32(0x846CA68B))
    return int32(mixed >> uint32(32 - totals.carries.period_bits)) if totals.carries.capacity else int32(-1)


def _in_floats(accumulation: Accumulation, offset_of: Function) -> TotalsCode:
    dtype, width, whole, size = *accumulation[:3], accumulation.item_bytes
    real, take, load = getattr(numba, dtype), table_row(width), elements.load(dtype, dtype)
    add_all, add_one, take_sum = add_floats(dtype, width if whole else 1), add_floats(dtype, 1), _take_float(dtype)
    store = elements.store(dtype)

    @device
    def carry(carries: Value, address: Value, step_bytes: Value, latest: Value) -> None:
        """Move `width` sums to one of the lists, or put them back if it is full.

        They are taken before anything is waited for. In that time, thousands of other terms could join them.
        Single sums are so many that they would fill the lists, so a short one is put back too.
        """
        sums = cuda.local.array(width, real)
        for index in range(width):
            sums[index] = take_sum(address + index * step_bytes)
        is_long = width > 1 or abs(sums[0]) > real(_SHORT) * abs(latest)
        own = int32(cuda.blockIdx.x + cuda.threadIdx.x & carries.lists - 1)
        first = ptx.atom_add(carries.counts + own * COUNT_BYTES, width) if is_long else uint32(carries.capacity)
        for index in range(width):
            if first < uint32(carries.capacity):
                at = ptx.mad_wide(int32(own * carries.capacity + first + index), CARRY_BYTES, carries.start)
                _store_long(at, address + index * step_bytes)
                store(at + 8, sums[index])
            else:
                add_one(address + index * step_bytes, sums[index])

    @device
    def add(totals: Value, pixel: Value, channel: Value, terms: Value, row: Value, carries: Value) -> None:
        address = ptx.mad_wide(pixel, totals.pixel_bytes, totals.start + offset_of(totals, channel))
        if whole:
            add_all(address, take(terms, row))
        else:
            for index in range(width):
                add_one(address + index * totals.apart_bytes, terms[row * width + index])
        if carries:
            carry(totals.carries, address, size if whole else totals.apart_bytes, terms[row * width])

    @device
    def read(totals: Value, pixel: Value, channel: Value) -> Value:
        return load(ptx.mad_wide(pixel, totals.pixel_bytes, totals.start + offset_of(totals, channel)))

    return TotalsCode(add, read)


def _in_fixed_point(accumulation: Accumulation, offset_of: Function) -> TotalsCode:
    """Return `add` and `read` for sums in fixed point.

    A pixel's row has each limb of all its sums, and then their exponents in half as many bytes.
    """
    dtype, width, _, limbs, _ = accumulation
    real, (biased_exponent, of_exponent, nearest) = getattr(numba, dtype), _fixed_point(dtype)
    bias = int(np.finfo(dtype).maxexp) - 1
    not_finite = 2 * bias + 1

    @device
    def addresses_of(totals: Value, pixel: Value, channel: Value) -> Value:
        row, own = ptx.mad_wide(pixel, totals.pixel_bytes, totals.start), offset_of(totals, channel)
        return row + own, row + limbs * width * totals.apart_bytes + (own >> 1)

    @device
    def scaled(value: Value, exponent: Value) -> Value:
        """Multiply by 2**exponent in two steps, as that power alone might overflow."""
        half = int32(exponent >> 1)
        return value * of_exponent(int32(bias + half)) * of_exponent(int32(bias + exponent - half))

    @device
    def add(totals: Value, pixel: Value, channel: Value, terms: Value, row: Value, carries: Value) -> None:
        (sums_at, exponents_at), exponents = addresses_of(totals, pixel, channel), cuda.local.array(width, int32)
        if totals.measures:
            for index in range(width):
                at = exponents_at + index * (totals.apart_bytes >> 1)
                _raise_word(at, biased_exponent(terms[row * width + index]))
            return
        for index in range(width):
            exponents[index] = ptx.load_word(exponents_at + index * (totals.apart_bytes >> 1))
        for index in range(width):
            term = terms[row * width + index] if exponents[index] < not_finite else real(0)
            term = scaled(term, int32(totals.limb_bits + bias - 1 - exponents[index]))
            for limb in range(limbs):
                part = nearest(term)
                _add_long(sums_at + (limb * width + index) * totals.apart_bytes, part)
                term = (term - real(part)) * of_exponent(int32(bias + totals.limb_bits))

    @device
    def read(totals: Value, pixel: Value, channel: Value) -> Value:
        sums_at, exponent_at = addresses_of(totals, pixel, channel)
        total, exponent = real(0), int32(ptx.load_word(exponent_at))
        for limb in range(limbs - 1, -1, -1):
            part = ptx.load_long(sums_at + limb * width * totals.apart_bytes)
            total = total * of_exponent(int32(bias - totals.limb_bits)) + real(part)
        total = scaled(total, int32(exponent + 1 - bias - totals.limb_bits))
        return total if exponent < not_finite else real(math.nan)

    return TotalsCode(add, read)


def build(accumulation: Accumulation) -> TotalsCode:
    width, whole, size, partial = accumulation.width, accumulation.whole, accumulation.item_bytes, accumulation.partial

    @device
    def offset_of(totals: Value, channel: Value) -> Value:
        return channel * size if whole else channel // width * size + channel % width * totals.apart_bytes

    add_row, read = (_in_fixed_point if accumulation.limbs else _in_floats)(accumulation, offset_of)

    @device
    def add(totals: Value, pixel: Value, channel: Value, terms: Value, row: Value, carries: Value) -> None:
        """Add a row of `width` terms to a pixel, if it is one of those that have sums."""
        pixel = int32(pixel - totals.first) if partial else pixel
        if not partial or is_below(pixel, totals.pixels):
            add_row(totals, pixel, channel, terms, row, carries)

    return TotalsCode(add, read)
