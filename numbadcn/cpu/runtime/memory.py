"""Describes strided arrays of any float type to kernels, and copies between them."""

from typing import NamedTuple

import numpy as np
from numba import float32, float64, uint16, uint32

from numbadcn.core.arrays.base import dtype_name
from numbadcn.core.specs import Spec
from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.vectors import (
    TRANSPOSED,
    Value,
    bits_float,
    bytes_of,
    float_bits,
    mover,
    picker,
    pointer,
    transpose_block,
)

FLOAT64, FLOAT32, FLOAT16, BFLOAT16 = 8, 4, 2, 1  # the first two are also their sizes
KINDS = {"float64": FLOAT64, "float32": FLOAT32, "float16": FLOAT16, "bfloat16": BFLOAT16}
_STRIP = 256  # the most columns that `_transpose` takes before it turns to the next rows

_move64, _move32, _move16, _move8, _move4 = map(mover, (64, 32, 16, 8, 4))
_pick2, _pick3, _pick4 = map(picker, (2, 3, 4))


class Strided(NamedTuple):
    """`Strided` gives an array of images or volumes as its address, its strides in bytes, and its type."""

    start: int
    item: int
    channel: int
    z: int
    y: int
    x: int
    kind: int

    @classmethod
    def of(cls, array: np.ndarray | None) -> "Strided":
        if array is None:
            return cls(0, 0, 0, 0, 0, 0, 0)
        item, channel, *plane, y, x = array.strides
        return cls(array.ctypes.data, item, channel, sum(plane), y, x, kind_of(array))

    @classmethod
    def at(cls, start: int, spec: Spec) -> "Strided":
        """Describe the array of a `spec` that lies at an address."""
        item, channel, *plane, y, x = spec.byte_strides
        return cls(start, item, channel, sum(plane), y, x, KINDS[spec.dtype])


def kind_of(array: np.ndarray) -> int:
    return KINDS[dtype_name(array.dtype)]


def aligned(nbytes: int) -> np.ndarray:
    """Allocate memory that starts on a cache line."""
    raw = np.empty(nbytes + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:nbytes]


@helper
def _widen(bits: Value, kind: Value) -> Value:
    if kind == BFLOAT16:
        return bits_float(bits << 16)
    rest = uint32((bits & 0x7FFF) << 13)
    size = bits_float(rest | 0x7F800000 if rest >= 0x0F800000 else rest + 0x38000000)
    if rest < 0x00800000:  # subnormal. No float32 here may be, as the thread may flush those to zero
        size = bits_float(rest + 0x38800000) - float32(2.0**-14)
    return -size if bits & 0x8000 else size


@helper
def _narrow(value: Value, kind: Value) -> Value:
    """Return the bits of a value in half precision, rounded to nearest even."""
    bits = float_bits(value)
    if value != value:
        return uint16(0x7FFF)
    if kind == BFLOAT16:
        return uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    size, sign = bits & 0x7FFFFFFF, bits >> 16 & 0x8000
    if size < 0x38800000:  # subnormal: beside 0.5, float32 has just float16's bits left
        return uint16(sign | float_bits(abs(float32(value)) + float32(0.5)) - 0x3F000000)
    return uint16(sign | min((size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00))


@helper
def copy_rows(target: Value, pitch: Value, source: Value, step: Value, nbytes: Value, count: Value) -> None:
    """Copy `count` rows of `nbytes`. The last move of a row overlaps the one before, so that none passes its end."""
    for row in range(count):
        to, at = target + row * pitch, source + row * step
        if nbytes >= 64:
            for skipped in range(0, nbytes - 64, 64):
                _move64(to, at, skipped)
            _move64(to, at, nbytes - 64)
        elif nbytes >= 32:
            _move32(to, at, 0)
            _move32(to, at, nbytes - 32)
        elif nbytes >= 16:
            _move16(to, at, 0)
            _move16(to, at, nbytes - 16)
        elif nbytes >= 8:
            _move8(to, at, 0)
            _move8(to, at, nbytes - 8)
        elif nbytes > 0:
            _move4(to, at, 0)


@helper
@never_inlined
def read_run(like: Value, target: Value, source: Value, step: Value, count: Value, kind: Value) -> None:
    """Read `count` values, `step` bytes apart, into a dense run of the type of `like`."""
    values, size = pointer(like, target), bytes_of(like)
    if kind == step == size:
        copy_rows(target, 0, source, 0, count * step, 1)
    elif kind == size and step % size == 0 and size < step <= 4 * size and count * size >= VECTOR_BYTES:
        for first in range(0, count, VECTOR_BYTES // size):
            index = min(first, count - VECTOR_BYTES // size)
            if step == 2 * size:
                _pick2(like, target + index * size, source + index * step)
            elif step == 3 * size:
                _pick3(like, target + index * size, source + index * step)
            else:
                _pick4(like, target + index * size, source + index * step)
    elif kind == FLOAT64:
        for index in range(count):
            values[index] = pointer(float64(0), source + index * step)[0]
    elif kind == FLOAT32:
        for index in range(count):
            values[index] = pointer(float32(0), source + index * step)[0]
    else:
        for index in range(count):
            values[index] = _widen(pointer(uint16(0), source + index * step)[0], kind)


@helper
@never_inlined
def write_run(like: Value, target: Value, step: Value, kind: Value, source: Value, count: Value) -> None:
    """Write a dense run as values of any type, `step` bytes apart."""
    values = pointer(like, source)
    if kind == step == bytes_of(like):
        copy_rows(target, 0, source, 0, count * step, 1)
    elif kind == FLOAT64:
        for index in range(count):
            pointer(float64(0), target + index * step)[0] = values[index]
    elif kind == FLOAT32:
        for index in range(count):
            pointer(float32(0), target + index * step)[0] = values[index]
    else:
        for index in range(count):
            pointer(uint16(0), target + index * step)[0] = _narrow(values[index], kind)


@helper
@never_inlined
def _transpose(
    like: Value, target: Value, target_pitch: Value, source: Value, source_pitch: Value, rows: Value, columns: Value
) -> None:
    """Transpose a source of `rows` by `columns`. Blocks at the edges overlap their neighbours."""
    # Rows that lie far apart often share cache sets, so the inner loop runs along those.
    size, strip = bytes_of(like), _STRIP if abs(source_pitch) > abs(target_pitch) else TRANSPOSED
    for first in range(0, columns, strip):
        for row in range(0, rows, TRANSPOSED):
            for column in range(first, min(first + strip, columns), TRANSPOSED):
                i, j = min(row, rows - TRANSPOSED), min(column, columns - TRANSPOSED)
                to, start = target + j * target_pitch + i * size, source + i * source_pitch + j * size
                transpose_block(like, to, target_pitch, start, source_pitch)


@helper
@never_inlined
def read_matrix(
    like: Value, target: Value, pitch: Value, source: Value, steps: Value, shape: Value, kind: Value
) -> None:
    """Read a matrix with any byte `steps` into dense rows that are `pitch` bytes apart."""
    rows, columns = shape
    if kind == steps[0] == bytes_of(like) and min(rows, columns) >= TRANSPOSED:
        _transpose(like, target, pitch, source, steps[1], columns, rows)
    elif columns == 1 and pitch == bytes_of(like):
        read_run(like, target, source, steps[0], rows, kind)
    elif kind == steps[1] == bytes_of(like):
        copy_rows(target, pitch, source, steps[0], columns * kind, rows)
    elif kind == bytes_of(like) and columns < TRANSPOSED:  # a call for each row would take longer than its values
        for column in range(columns):
            for row in range(rows):
                value = pointer(like, source + row * steps[0] + column * steps[1])[0]
                pointer(like, target + row * pitch)[column] = value
    else:
        for row in range(rows):
            read_run(like, target + row * pitch, source + row * steps[0], steps[1], columns, kind)


@helper
@never_inlined
def write_matrix(
    like: Value, target: Value, steps: Value, kind: Value, source: Value, pitch: Value, shape: Value
) -> None:
    """Write dense rows that are `pitch` bytes apart to a matrix with any byte `steps`."""
    rows, columns = shape
    if kind == steps[0] == bytes_of(like) and min(rows, columns) >= TRANSPOSED:
        _transpose(like, target, steps[1], source, pitch, rows, columns)
    elif columns == 1 and pitch == bytes_of(like):
        write_run(like, target, steps[0], kind, source, rows)
    elif kind == steps[1] == bytes_of(like):
        copy_rows(target, steps[0], source, pitch, columns * kind, rows)
    elif kind == steps[0] == bytes_of(like):
        for column in range(columns):
            read_run(like, target + column * steps[1], source + column * kind, pitch, rows, kind)
    elif kind == bytes_of(like) and abs(steps[0]) < abs(steps[1]):  # planes often share cache sets: write one at a time
        for column in range(columns):
            for row in range(rows):
                value = pointer(like, source + row * pitch)[column]
                pointer(like, target + row * steps[0] + column * steps[1])[0] = value
    else:
        for row in range(rows):
            write_run(like, target + row * steps[0], steps[1], kind, source + row * pitch, columns)


@helper
def fill(like: Value, target: Value, count: Value, value: Value) -> None:
    for index in range(count):
        pointer(like, target)[index] = value
