"""Adds to the input's gradient in memory, and reads the sums back: in floating point, or in fixed point.

A fixed-point term is scaled by a power of two that follows from the largest gradient, weight and mask. Sums stay
under 2**60. A term that is not finite raises its sum past 2**61 for good, and that reads as NaN.
"""

import functools
import math
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import int32, int64

from numbadcn.cuda.kernels.arrays.largest import EXPONENT_BIAS, raise_long
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction, registers, table_row
from numbadcn.cuda.kernels.samplers.indexing import is_below
from numbadcn.cuda.records.backward import Accumulation

_NOT_FINITE = 2**62


class _Scales(NamedTuple):
    root: Any  # the square root of a term's scale, which itself might overflow
    limb: Any  # from one limb to the next


@functools.cache
def _add_floats(dtype: str, count: int) -> Function:
    """More than one at a time needs sm_90."""
    kind, values = (f".v{count}", registers(1, count)) if count > 1 else ("", "$1")
    text = f"red.global{kind}.{elements.PTX_TYPE[dtype]}.add [$0], {values};"

    @instruction(text, takes="l" + ("d" if dtype == "float64" else "f") * count)
    def red(thread: Value, address: int, terms: Value) -> None:
        thread.memory.view(address, count * np.dtype(dtype).itemsize).view(dtype)[:] += terms

    return red


@instruction("red.global.add.u64 [$0], $1;", takes="ll")
def _add_long(thread: Value, address: int, term: int) -> None:
    thread.memory.write(address, "q", thread.memory.read(address, "q")[0] + term)


@functools.cache
def _nearest(dtype: str) -> Function:
    @instruction(f"cvt.rni.s64.{elements.PTX_TYPE[dtype]} $0, $1;", "l", "d" if dtype == "float64" else "f", pure=True)
    def cvt(thread: Value, value: float) -> int:
        return int(np.rint(value))

    return cvt


def build(accumulation: Accumulation) -> tuple[Function, Function, Function]:
    """`scales(totals)`, `add(totals, scales, pixel, channel, terms, row)` and `read`, which has no terms."""
    real, width, limbs, size = (
        getattr(numba, accumulation.dtype),
        accumulation.width,
        accumulation.limbs,
        accumulation.item_bytes,
    )
    whole, most, take = (
        accumulation.whole,
        1000 if accumulation.dtype == "float64" else 120,
        table_row(accumulation.width),
    )
    add_floats, load = (
        _add_floats(accumulation.dtype, width if whole else 1),
        elements.load(accumulation.dtype, accumulation.dtype),
    )
    nearest, partial = _nearest(accumulation.dtype), accumulation.partial

    @device
    def scales(totals: Value) -> Value:
        if not limbs:
            return _Scales(real(1), real(1))
        exponent = int32(totals.limb_bits - totals.spare_bits)
        for index in range(3):
            found = ptx.load_long(totals.exponents + 8 * index)
            exponent = int32(exponent - (found - EXPONENT_BIAS if found else 0))
        half = int32(max(min(exponent >> 1, most), -most))
        return _Scales(real(math.ldexp(real(1), half)), real(math.ldexp(real(1), totals.limb_bits)))

    @device
    def address_of(totals: Value, pixel: Value, channel: Value) -> Value:
        own = channel * size if whole else channel // width * size + channel % width * totals.apart_bytes
        return ptx.mad_wide(pixel, totals.pixel_bytes, totals.start + own)

    @device
    def add_fixed(totals: Value, scales: Value, address: Value, term: Value) -> None:
        term = term * scales.root * scales.root
        if not abs(term) < real(_NOT_FINITE):
            raise_long(address, _NOT_FINITE)
            return
        for limb in range(limbs):
            part = nearest(term)
            _add_long(address + limb * width * totals.apart_bytes, part)
            term = (term - real(part)) * scales.limb

    @device
    def add(totals: Value, scales: Value, pixel: Value, channel: Value, terms: Value, row: Value) -> None:
        """Add a row of `width` terms."""
        if partial:
            pixel = int32(pixel - totals.first)
            if not is_below(pixel, totals.pixels):
                return
        address = address_of(totals, pixel, channel)
        if whole:
            add_floats(address, take(terms, row))
        else:
            for index in range(width):
                if limbs:
                    add_fixed(totals, scales, address + index * totals.apart_bytes, terms[row * width + index])
                else:
                    add_floats(address + index * totals.apart_bytes, terms[row * width + index])

    @device
    def read(totals: Value, scales: Value, pixel: Value, channel: Value) -> Value:
        address = address_of(totals, pixel, channel)
        if not limbs:
            return load(address)
        total, part = real(0), int64(0)
        for limb in range(limbs - 1, -1, -1):
            part = ptx.load_long(address + limb * width * totals.apart_bytes)
            total = total / scales.limb + real(part) if limb < limbs - 1 else real(part)
        inverse = real(1) / scales.root
        return total * inverse * inverse if part < _NOT_FINITE // 2 else real(math.nan)

    return scales, add, read
