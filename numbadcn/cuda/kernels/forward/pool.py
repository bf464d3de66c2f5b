"""Pools each window of an image by its maximum or its average."""

import math

import numba
from numba import cuda, int32

from numbadcn.core.specs import sum_type
from numbadcn.cuda.kernels.forward import finish
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.instructions.adjacent import fragment_reader
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers.indexing import divide, is_below
from numbadcn.cuda.kernels.samplers.placement import locate_strided, place_strided
from numbadcn.cuda.records.forward import FRAGMENT, Finish


@device
def _larger(total: Value, value: Value) -> Value:
    """Return the larger of two values, or NaN if either is NaN."""
    return value if (value > total) | (value != value) else total


@device
def _sum(total: Value, value: Value) -> Value:
    return total + value


@device
def _counted(first: Value, taps: Value, low: Value, high: Value) -> Value:
    return min(int32(first + taps), high) - max(first, low)


def build(finishing: Finish, largest: bool, dense: bool, shared: bool) -> Function:
    """Return the kernel. `dense` input has adjacent, aligned fragments. A whole warp reads a `shared` window."""
    kind = sum_type(finishing.dtype)
    real, load, read = getattr(numba, kind), elements.load(finishing.dtype, kind), fragment_reader(finishing.dtype)
    combine, nothing = (_larger, -math.inf) if largest else (_sum, 0.0)
    (_, finish_fragment), butterfly = finish.build(finishing), ptx.butterfly(kind)
    row_lanes, column_lanes = (4, 8) if shared else (1, 1)

    @device
    def take_row(totals: Value, image: Value, window: Value, row_at: Value, left: Value, channels: Value) -> None:
        """Combine a row of a window into `totals`. A sum for each row keeps a large window accurate."""
        row, values = cuda.local.array(FRAGMENT, real), cuda.local.array(FRAGMENT, real)
        for index in range(FRAGMENT):
            row[index] = real(nothing)
        for first_tap in range(cuda.threadIdx.x & column_lanes - 1, window.kernel.x, 3 * column_lanes):
            for iteration in range(3):  # with no branch between them, three taps' loads overlap
                tap = int32(first_tap + iteration * column_lanes)
                x = int32(left + tap * window.dilation.x)
                inside = is_below(x, window.size.x) & (tap < window.kernel.x)
                address = row_at + x * image.x if inside else ptx.zeros()
                if dense:
                    read(values, address)
                for index in range(FRAGMENT):
                    at = address + (min(int32(index), int32(channels - 1)) * image.channel if inside else 0)
                    value = values[index] if dense else load(at)
                    row[index] = combine(row[index], value if inside or not largest else real(nothing))
        for index in range(FRAGMENT):
            totals[index] = combine(totals[index], row[index])

    def pool(image: Value, window: Value, pixels: Value, output: Value, columns: Value) -> None:
        """Pool `image` into `output`. A thread, or a warp if `shared`, takes a fragment of channels at one pixel.

        A block is `blockDim.y` pixels by `blockDim.x` threads; `columns` of them span a pixel's channels.
        """
        row, column = divide(cuda.blockIdx.x, columns)
        number = int32(row * cuda.blockDim.y + cuda.threadIdx.y)
        first = int32(FRAGMENT * (column if shared else column * cuda.blockDim.x + cuda.threadIdx.x))
        if number >= pixels.total or first >= output.group_filters:
            return
        item, _, y, x = pixel = locate_strided(pixels, number)
        top, left = int32(y * window.stride.y - window.padding.y), int32(x * window.stride.x - window.padding.x)
        totals, no_bias = cuda.local.array(FRAGMENT, real), cuda.local.array((2, FRAGMENT), real)
        for index in range(FRAGMENT):
            totals[index], no_bias[0, index] = real(nothing), real(-0.0)
        for i in range(cuda.threadIdx.x >> 3 & row_lanes - 1, window.kernel.y, row_lanes):
            y = int32(top + i * window.dilation.y)
            if is_below(y, window.size.y):
                row_at = image.start + item * image.item + first * image.channel + y * image.y
                take_row(totals, image, window, row_at, left, output.group_filters - first)

        if shared:
            for level in range(5):
                for index in range(FRAGMENT):
                    totals[index] = combine(totals[index], butterfly(totals[index], 1 << level))
        if not largest:
            rows = _counted(top, window.kernel.y, window.low.y, window.high.y)
            count = window.divisor or rows * _counted(left, window.kernel.x, window.low.x, window.high.x)
            share = real(1) / real(count)
            for index in range(FRAGMENT):
                totals[index] *= share
        if not shared or cuda.threadIdx.x == 0:
            finish_fragment(output, place_strided(output.array, pixel), 0, first, totals, no_bias)

    return pool
