"""Multiplies large weights that meet few pixels, where packing the weights would take most of the time.

Each sum is the dot product of a filter, read where it lies, with a pixel's whole column.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.cpu.runtime.compiler import helper
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.threads import COPY_COST, Kernel
from numbadcn.cpu.runtime.vectors import ROWS, Emitter, Value, bytes_of, pointer
from numbadcn.cpu.samplers.batch import new_array
from numbadcn.problems import CLAMPS, Product

_LEAST_WEIGHTS = 2**18  # of a group
_LEAST_FILTERS = 4  # of a group, for each pixel
_MOST_PIXELS = 64  # past this, the packed product's speed pays for its packing
_FILTERS, _PIXELS = ROWS // 3, 4  # of the sums held in registers
_BLOCK_BYTES = 4096  # of the depth; so much of _FILTERS filters stays in L1
_long = cgutils.intp_t


class _Factors(NamedTuple):
    weights: int
    columns: int
    sums: int  # (filters, pixels)
    filter_bytes: int
    column_bytes: int
    group_filters: int
    pixels: int


@intrinsic
def _dot_block(typing_context: Any, like: Any, dots: Any, filters: Any, columns: Any, count: Any, ahead: Any) -> Any:
    """Store (_FILTERS, _PIXELS) dots of `count` vectors, and prefetch as many from `ahead`.

    Each factor is (its first row, the pitch, its last row), which repeats where there are too few.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        like_value, dots, filters, columns, count, ahead = values
        v = Emitter(builder, like_value.type, VECTOR_BYTES * 8 // like.bitwidth)

        def rows(factor: Any, number: int) -> list[Any]:
            first, pitch, last = cgutils.unpack_tuple(builder, factor)
            starts = (builder.add(first, builder.mul(pitch, _long(row))) for row in range(number))
            return [builder.select(builder.icmp_signed("<", each, last), each, last) for each in starts]

        filters, columns = rows(filters, _FILTERS), rows(columns, _PIXELS)
        sums = [[cgutils.alloca_once_value(builder, v.vector(None)) for _ in columns] for _ in filters]
        with cgutils.for_range(builder, count) as step:
            skip = builder.mul(step.index, _long(VECTOR_BYTES))
            samples = [v.load(row, skip) for row in columns]
            v.prefetch(ahead, skip)
            for row, own in zip(filters, sums, strict=True):
                weights = v.load(row, skip)
                for sample, total in zip(samples, own, strict=True):
                    builder.store(v.fma(weights, sample, builder.load(total)), total)
        for row, own in enumerate(sums):
            for column, total in enumerate(v.totals(list(map(builder.load, own)))):
                v.store(total, dots, (row * _PIXELS + column) * v.item_bytes)

    word, factor = types.int64, types.UniTuple(types.int64, 3)
    return types.void(like, word, factor, factor, word, word), emit


@helper
def _add_dot(total: Value, left: Value, right: Value, indices: Value) -> Value:
    for index in indices:
        total += left[index] * right[index]
    return total


@Kernel
def _multiply(like: Value, factors: Value, dots: Value, first: Value, stop: Value) -> None:
    """Add to the sums of some blocks of filters."""
    weights, columns, sums, filter_bytes, column_bytes, group_filters, pixels = factors
    for done in range(0, filter_bytes, _BLOCK_BYTES):
        nbytes = min(filter_bytes - done, _BLOCK_BYTES)
        rest = range((nbytes & -VECTOR_BYTES) // bytes_of(like), nbytes // bytes_of(like))
        for unit in range(first, stop):
            group, block = divmod(unit, -(-group_filters // _FILTERS))
            number, count = group * group_filters + block * _FILTERS, min(group_filters - block * _FILTERS, _FILTERS)
            left = weights + number * filter_bytes + done
            filters = left, filter_bytes, left + (count - 1) * filter_bytes
            for pixel in range(0, pixels, _PIXELS):
                right = columns + pixel * column_bytes + group * filter_bytes + done
                width = min(pixels - pixel, _PIXELS)
                samples = right, column_bytes, right + (width - 1) * column_bytes
                ahead = left + (_FILTERS + min(pixel // _PIXELS, _FILTERS - 1)) * filter_bytes
                _dot_block(like, dots, filters, samples, nbytes // VECTOR_BYTES, ahead)
                for row in range(count):
                    for column in range(width):
                        pair = pointer(like, left + row * filter_bytes), pointer(like, right + column * column_bytes)
                        total = _add_dot(pointer(like, dots)[row * _PIXELS + column], *pair, rest)
                        pointer(like, sums)[(number + row) * pixels + pixel + column] += total


def suits(product: Product, weight: np.ndarray, like: np.floating, pixels: int) -> bool:
    few = pixels <= min(product.filters // product.groups // _LEAST_FILTERS, _MOST_PIXELS)
    return few and weight.size >= _LEAST_WEIGHTS * product.groups and weight.dtype == like.dtype and not product.stored


def new_columns(like: np.floating, pixels: int, depth: int) -> np.ndarray:
    """Allocate columns (pixels, depth) whose rows are an odd number of cache lines apart, and so in different sets."""
    return new_array(like, pixels, (round_up(depth * like.itemsize, 64) | 64) // like.itemsize)[:, :depth]


@np.errstate(invalid="ignore", over="ignore")
def multiply(
    product: Product, result: np.ndarray, columns: np.ndarray, weight: np.ndarray, bias: np.ndarray | None
) -> None:
    """Fill `result` from the `columns`, which have a row of channels by taps for each pixel and may be overwritten."""
    groups, pixels, (filters, channels) = product.groups, len(columns), weight.shape[:2]
    if weight.strides[1] == weight.itemsize:  # the columns take the weights' order
        columns[...] = columns.reshape(pixels, groups, channels, -1).swapaxes(2, 3).reshape(pixels, -1)
        weight = np.moveaxis(weight, 1, -1)
    weight, sums = np.ascontiguousarray(weight), np.zeros((filters, pixels), columns.dtype)
    addresses = (array.ctypes.data for array in (weight, columns, sums))
    factors = _Factors._make([*addresses, weight[0].nbytes, columns.strides[0], filters // groups, pixels])
    units, cost = groups * ceil_div(filters // groups, _FILTERS), _FILTERS * weight[0].size * (pixels + COPY_COST)
    _multiply.parallel_for((sums.dtype.type(0), factors), units, cost, _FILTERS * _PIXELS * sums.itemsize)

    if bias is not None:
        sums += bias.astype(sums.dtype)[:, None]
    sums = np.clip(sums, *CLAMPS[product.activation])
    result[...] = sums.reshape(filters, len(result), *result.shape[2:]).swapaxes(0, 1)
