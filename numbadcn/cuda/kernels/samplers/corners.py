"""The general sampler: which input pixels a sample blends, for any operation.

Input pixels are numbered in row order through the items. Corner c is one step further along the
moved axis k from the end if bit k of c is set, so corner 1 is beside corner 0.
"""

import math
from typing import NamedTuple

import numba
from numba import int32

from numbadcn._geometry import SIDE_LIMIT
from numbadcn._problem import sum_type
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers.indexing import divide, is_below
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS, item_row, locate_ragged, locate_strided
from numbadcn.cuda.records.backward import Corners


@device
def _anchor_strided(samples: Value, pixels: Value, number: Value) -> Value:
    """The output pixel, its row of the columns, its (z, y, x), and the input item's first pixel and size."""
    pixel, size, out = locate_strided(pixels, number), samples.size, samples.out_size
    item, z, y, x = pixel
    row = int32(((item * out.z + z) * out.y + y) * out.x + x)
    return pixel, row, (z, y, x), int32(item * size.z * size.y * size.x), (size.z, size.y, size.x)


@device
def _anchor_ragged(samples: Value, pixels: Value, number: Value) -> Value:
    pixel = locate_ragged(pixels, number)
    item, _, within, _, out_width = pixel
    first, height, width = item_row(samples.table, item)
    y = int32(ptx.quotient(within, out_width))
    return pixel, int32(number), (int32(0), y, int32(within - y * out_width)), int32(first), (int32(1), height, width)


@device
def column_of(columns: Value, channel: Value) -> Value:
    """The elements from a tap's channel 0 to another."""
    bundle, own = divide(int32(channel), columns.bundle_channels)
    return int32(bundle * columns.bundle_depth + own)


def _straddler(config: Corners, axis: int) -> Function:
    """Along one axis: the low corners' coordinate, a bit for each corner that is inside, whether the sample is
    outside, and whether its move is NaN. A coordinate of exactly -1 is outside, though it has a slope."""
    every, real = 2**config.total - 1, getattr(numba, sum_type(config.dtype))
    if axis not in config.moved:

        @device
        def stay(start: Value, tap: Value, size: Value, moves: Value, fractions: Value) -> Value:
            plain = int32(start + tap[0])
            inside = is_below(plain, size)
            return plain, every if inside else 0, not inside, False

        return stay

    index = config.moved.index(axis)
    highs = sum(1 << corner for corner in range(config.total) if corner >> len(config.moved) - 1 - index & 1)
    spread, channel = config.spread, 1 - index if config.spread else index
    load = elements.load(config.offset_dtype, sum_type(config.dtype))

    @device
    def straddle(start: Value, tap: Value, size: Value, moves: Value, fractions: Value) -> Value:
        """`tap` is its distance from the window's `start`, then the centre's, and the scale about that."""
        given, plain = real(load(moves[0] + channel * moves[1])), int32(start + (tap[1] if spread else tap[0]))
        given = (given + real(int32(tap[0] - tap[1]))) * tap[2] if spread else given
        move = given if abs(given) < real(SIDE_LIMIT) else real(-SIDE_LIMIT)  # NaN too
        whole = real(math.floor(move))
        fractions[index] = move - whole  # from the move alone, so it keeps its bits at any coordinate
        low = int32(plain + int32(whole))
        has_low, has_high, undefined = is_below(low, size), is_below(low + 1, size), math.isnan(given)
        inside = has_low | (has_high & (move > whole)) | undefined
        return low, (every - highs if has_low else 0) | (highs if has_high else 0), not inside, undefined

    return straddle


class CornerCode(NamedTuple):
    begin: Function
    find: Function
    corner_pixel: Function
    weight: Function
    store_slopes: Function


def build(config: Corners) -> CornerCode:
    anchor = _anchor_ragged if config.placement == "ragged" else _anchor_strided
    place, real = PLACEMENTS[config.placement].place, getattr(numba, sum_type(config.dtype))
    along_z, along_y, along_x = (_straddler(config, axis) for axis in range(3))
    axes, masked = len(config.moved), config.mask_dtype is not None
    load_mask = elements.load(config.mask_dtype or config.dtype, sum_type(config.dtype))
    z_bit, y_bit, x_bit = (1 << config.moved[::-1].index(axis) if axis in config.moved else 0 for axis in range(3))

    spread, scale_of = config.spread, ptx.bits_double if real is numba.float64 else ptx.bits_float
    store_offset, store_mask = (elements.store(each or "float32") for each in (config.offset_dtype, config.mask_dtype))
    count = config.total

    @device
    def begin(samples: Value, pixels: Value, number: Value) -> Value:
        """What `find` needs of an output pixel."""
        anchored = anchor(samples, pixels, number)
        offsets, masks = place(samples.offset, anchored[0]), place(samples.mask, anchored[0])
        return (
            anchored,
            (ptx.keep(offsets[0]) if axes else 0, offsets[1]),
            (ptx.keep(masks[0]) if masked else 0, masks[1]),
        )

    @device
    def find(samples: Value, columns: Value, begun: Value, task: Value, fractions: Value) -> Value:
        """For a `task` (tap, offset group), fill `fractions` and give:

        the output pixel; the tap's place in the columns; the cell, which is corner 0's pixel, the item's width
        and a bit for each corner that is inside; the mask; whether the sample is NaN, and whether it is
        outside; and corner 0's (z, y, x).
        """
        (tap, group), ((pixel, row, out, first, size), offsets, masks) = task, begun
        tap_row, tap_x = divide(tap, samples.kernel_width)
        tap_z, tap_y = divide(tap_row, samples.kernel_height)
        if spread:
            tap_z, (tap_x, tap_y) = int32(0), divide(int32(tap + (tap >= samples.skipped_tap)), samples.kernel_height)
        stride, padding, dilation, centre = samples.stride, samples.padding, samples.dilation, samples.centre

        (moves_at, step), stretch = offsets, scale_of(samples.scale_bits)
        moves = moves_at + int32(group * samples.offset_group + axes * tap) * step, step
        z = along_z(out[0] * stride.z - padding.z, (tap_z * dilation.z, centre.z, stretch), size[0], moves, fractions)
        y = along_y(out[1] * stride.y - padding.y, (tap_y * dilation.y, centre.y, stretch), size[1], moves, fractions)
        x = along_x(out[2] * stride.x - padding.x, (tap_x * dilation.x, centre.x, stretch), size[2], moves, fractions)
        cell = int32(first + (z[0] * size[1] + y[0]) * size[2] + x[0]), size[2], int32(z[1] & y[1] & x[1])
        outside = z[2] | y[2] | x[2]

        mask_at, step = masks
        scale = real(load_mask(mask_at + int32(group * samples.mask_group + tap) * step)) if masked else real(1)
        column = int32(row * columns.pitch + tap * columns.tap_pitch)
        return pixel, column, cell, scale, ((z[3] | y[3] | x[3]) & (not outside), outside), (z[0], y[0], x[0])

    @device
    def corner_pixel(samples: Value, cell: Value, corner: Value) -> Value:
        planes = samples.size.y * samples.size.x if corner & z_bit else 0
        return int32(cell[0] + planes + (cell[1] if corner & y_bit else 0) + (1 if corner & x_bit else 0))

    @device
    def weight(fractions: Value, corner: Value, by: Value) -> Value:
        """A corner's weight or, if `by` is not -1, its derivative by that move."""
        product = real(1)
        for index in range(axes):
            high = corner >> axes - 1 - index & 1
            if index == by:
                product = product if high else -product
            else:
                product *= fractions[index] if high else real(1) - fractions[index]
        return product

    @device
    def store_slopes(samples: Value, grads: Value, sample: Value, fractions: Value, dots: Value) -> None:
        """Store in `grads` the offsets' and the mask's gradients, from each corner's dot product with the sample's."""
        pixel, tap, group, scale = sample
        scale = scale * scale_of(samples.scale_bits) if spread else scale
        for by in range(-1, axes):
            total = real(0)
            for corner in range(count):
                total += weight(fractions, corner, by) * dots[corner]
            if by < 0 and grads[1].start:
                address, step = place(grads[1], pixel)
                store_mask(address + int32(group * samples.mask_group + tap) * step, total)
            if by >= 0 and grads[0].start:
                (address, step), own = place(grads[0], pixel), 1 - by if spread else by
                store_offset(address + int32(group * samples.offset_group + axes * tap + own) * step, total * scale)

    return CornerCode(begin, find, corner_pixel, weight, store_slopes)
