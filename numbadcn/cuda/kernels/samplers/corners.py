"""The general sampler finds which input pixels a sample blends, for any `Taps`.

Input pixels are numbered in row order through the items. A sample comes as cells, or as terms for `separable`.
In a cell, corner c is the high one along the k-th moved axis from the end if bit k of c is set.
"""

import math
from typing import Any, NamedTuple

import numba
from numba import cuda, float32, int32, uint32

from numbadcn.core.geometry import SIDE_LIMIT
from numbadcn.core.specs import sum_type
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.samplers import parameters, rule
from numbadcn.cuda.kernels.samplers.indexing import channel_of, divide, pixel_address
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS, Pixel, Place, item_row, locate_ragged, locate_strided
from numbadcn.cuda.records.backward import Corners


class OutputPixel(NamedTuple):
    pixel: Any  # as its placement finds it
    row: Any  # of the columns
    coordinates: Any  # (z, y, x) in its item
    item_first: Any  # the number of the input item's first pixel
    item_size: Any


class Anchor(NamedTuple):
    """An anchor holds what all the taps of an output pixel share."""

    output: Any
    offsets: Any  # a `Place`, as is the next
    masks: Any


class Sample(NamedTuple):
    corners: Any  # this and the next four are as in `rule.Located`
    low: Any
    fractions: Any
    is_outside: Any
    is_nan: Any
    mask: Any
    column: Any  # the tap's place in the columns, in elements


@device
def _strided_output(samples: Value, pixels: Value, number: Value) -> Value:
    pixel, size, out = locate_strided(pixels, number), samples.size, samples.out_size
    row = int32(((pixel.item * out.z + pixel.z) * out.y + pixel.y) * out.x + pixel.x)
    first = int32(pixel.item * size.z * size.y * size.x)
    return OutputPixel(pixel, row, (pixel.z, pixel.y, pixel.x), first, size)


@device
def _query_output(samples: Value, pixels: Value, number: Value) -> Value:
    item, _, _, query = locate_strided(pixels, number)
    if samples.order:
        query = int32(ptx.load_word(samples.order + 4 * query))
    row, first = int32(item * samples.out_size.x + query), int32(item * samples.size.x)
    return OutputPixel(Pixel(item, 0, 0, query), row, (0, 0, 0), first, samples.size)


@device
def level_of(samples: Value, tap: Value) -> Value:
    """Return a tap's level: its first pixel, height and width; and 0, or NaN if the levels do not fit the value."""
    first, height, width, shift = ptx.load_vector(samples.table + 16 * tap)
    return int32(first), int32(height), int32(width), ptx.bits_float(shift)


def _offset_reader(config: Corners) -> tuple[Function, Function]:
    """Return `read` and `split`, which take an offset in two steps.

    `read(address)` starts to load an offset, and `split(loaded, origin, size)` gives a whole origin and a move. A
    location or a point is split so that its fraction keeps its bits.
    """
    kind = "float64" if config.in_levels and config.offset_dtype == "float64" else sum_type(config.dtype)
    (read, widen), shift = elements.split_load(config.offset_dtype or kind, kind), config.shift or 0.0
    real, fma = getattr(numba, kind), elements.fma(kind)

    @device
    def split_location(loaded: Value, origin: Value, size: Value) -> Value:
        location = real(widen(loaded))
        whole = real(math.floor(fma(location, real(size), real(0.5 - shift))))
        whole = whole if abs(whole) < real(SIDE_LIMIT) else real(0)
        return int32(whole), fma(location, real(size), -whole - real(shift))

    if config.in_levels:
        return read, split_location
    if config.splits:
        return elements.load_point, device(lambda loaded, origin, size: (int32(loaded[0]), ptx.bits_float(loaded[1])))
    return read, device(lambda loaded, origin, size: (origin, widen(loaded)))


@device
def _ragged_output(samples: Value, pixels: Value, number: Value) -> Value:
    pixel = locate_ragged(pixels, number)
    first, height, width = item_row(samples.table, pixel.item)
    y = int32(ptx.quotient(pixel.within, pixel.width))
    coordinates = int32(0), y, int32(pixel.within - y * pixel.width)
    return OutputPixel(pixel, int32(number), coordinates, int32(first), (int32(1), height, width))


@device
def _ragged_parameter(array: Value, pixel: Value) -> Value:
    return array.start + (pixel.item_first + pixel.within) * array.x


@device
def column_of(columns: Value, channel: Value) -> Value:
    """Return how many elements of the columns lie between a tap's channel 0 and another `channel`."""
    bundle, own = divide(int32(channel), columns.bundle_channels)
    return int32(bundle * columns.bundle_depth + own)


@device
def _remapped_steps(samples: Value, steps: Value) -> Value:
    return int32(steps[0]), int32(steps[1]), int32(steps[2])


@device
def _adjacent_steps(samples: Value, steps: Value) -> Value:
    return int32(samples.size.y * samples.size.x), int32(steps[0]), int32(1)


class CornerCode(NamedTuple):
    anchor: Function
    find: Function
    weigh: Function
    axis_steps: Function  # (samples, a cell's steps): the pixels from a low corner to a high one, as (z, y, x)
    corner_step: Function
    request: Function  # with the next, `find` in two steps, between which a thread can work
    resolve: Function
    place_slopes: Function  # (grads, pixel): its `Place` in the offsets' gradient and in the mask's, and itself
    store_slopes: Function


def build(config: Corners, by_cell: bool = True) -> CornerCode:
    kind, axes, masked = sum_type(config.dtype), len(config.moved), config.mask_dtype is not None
    in_levels, (read_offset, split_offset) = config.in_levels, _offset_reader(config)
    output_of = _ragged_output if config.placement == "ragged" else _query_output if in_levels else _strided_output
    place, real = PLACEMENTS[config.placement].place, getattr(numba, kind)
    locate, weights_of = rule.locator(config, by_cell), rule.weigher(config)
    axis_steps = _remapped_steps if config.rule.remaps else _adjacent_steps
    z_bit, y_bit, x_bit = (
        1 << sorted(config.moved)[::-1].index(axis) if axis in config.moved else 0 for axis in range(3)
    )

    read_mask, widen_mask = elements.split_load(config.mask_dtype or config.dtype, kind)
    store_offset, store_mask = (elements.store(each or "float32") for each in (config.offset_dtype, config.mask_dtype))
    activate = elements.mask_activation(config.sigmoid, kind)
    from_bits = ptx.bits_double if kind == "float64" else ptx.bits_float
    offset_count, sigmoid = max(config.cells.variables, 1), config.sigmoid
    place_parameter = _ragged_parameter if config.placement == "ragged" else pixel_address
    read_parameter, store_parameter = parameters.build(config.rule, axes, kind, place_parameter)

    @device
    def anchor(samples: Value, pixels: Value, number: Value) -> Value:
        output = output_of(samples, pixels, number)
        offsets, masks = place(samples.offset.array, output.pixel), place(samples.mask.array, output.pixel)
        offsets_at, masks_at = ptx.keep(offsets.address) if axes else 0, ptx.keep(masks.address) if masked else 0
        return Anchor(output, Place(offsets_at, offsets.step), Place(masks_at, masks.step))

    @device
    def request(samples: Value, anchored: Value, tap: Value, group: Value) -> Value:
        (_, offsets, masks), apart = anchored, samples.offset.axis * anchored.offsets.step
        at = offsets.address + channel_of(samples.offset, group, tap) * offsets.step
        first = read_offset(at) if axes else uint32(0)
        second = read_offset(at + apart) if axes > 1 else first
        third = read_offset(at + 2 * apart) if axes > 2 else first
        mask_at = masks.address + channel_of(samples.mask, group, tap) * masks.step
        mask = read_mask(mask_at) if masked else uint32(0)
        return (first, second, third), mask, read_parameter(samples.parameter, anchored.output.pixel, group, tap)

    @device
    def resolve(samples: Value, columns: Value, output: Value, tap: Value, cell: Value, requested: Value) -> Value:
        rest, fastest = divide(int32(tap + (tap >= samples.skipped_tap)), samples.fastest)
        slowest, middle = divide(rest, samples.middle)
        (z, y, x), stride, padding = output.coordinates, samples.stride, samples.padding
        origins, moves = cuda.local.array(3, int32), cuda.local.array(offset_count, real)
        put(origins, 0, (z * stride.z - padding.z, y * stride.y - padding.y, x * stride.x - padding.x))

        first, (depth, height, width) = output.item_first, output.item_size
        shift = float32(0)
        if in_levels:
            skipped, height, width, shift = level_of(samples, tap)
            first = int32(first + skipped)
        for index in range(axes):
            axis = 2 - index if in_levels else 3 - axes + index
            origins[axis], moves[index] = split_offset(requested[0][index], origins[axis], height if index else width)
            if in_levels:
                moves[index] += shift
        put(moves, axes, requested[2])
        digits, scale = (slowest, middle, fastest), from_bits(samples.scale_bits)
        found, low, fractions, is_outside, is_nan = locate(
            cell, first, digits, samples.dilation, samples.centre, scale, origins, (depth, height, width), moves
        )
        mask = real(activate(real(widen_mask(requested[1])))) if masked else real(1)
        return Sample(
            found, low, fractions, is_outside, is_nan, mask, int32(output.row * columns.pitch + tap * columns.tap_pitch)
        )

    @device
    def find(samples: Value, columns: Value, anchored: Value, tap: Value, group: Value, cell: Value) -> Value:
        return resolve(samples, columns, anchored.output, tap, cell, request(samples, anchored, tap, group))

    @device
    def weigh(weights: Value, sample: Value, mask: Value) -> None:
        """Fill a local array with each corner's weight, times `mask`, for a sample of one cell."""
        put(weights, 0, weights_of(0, real(math.nan) if sample.is_nan else mask, sample.fractions))

    @device
    def corner_step(samples: Value, steps: Value, corner: Value) -> Value:
        """Return how many pixels lie between a cell's corner 0 and another `corner`."""
        z, y, x = axis_steps(samples, steps)
        return int32((z if corner & z_bit else 0) + (y if corner & y_bit else 0) + (x if corner & x_bit else 0))

    @device
    def place_slopes(grads: Value, pixel: Value) -> Value:
        offsets, masks = place(grads.offset.array, pixel), place(grads.mask.array, pixel)
        return Place(ptx.keep(offsets.address), offsets.step), Place(ptx.keep(masks.address), masks.step), pixel

    @device
    def store_slopes(
        samples: Value, grads: Value, places: Value, tap: Value, group: Value, sample: Value, slopes: Value
    ) -> None:
        """Store the `grads` of the mask, the offsets and any parameter. `slopes` has the sample, then its slope by each
        offset and parameter, each as a dot product with the sample's gradient."""
        if grads.mask.array.start:
            address, step = places[1]
            slope = slopes[0] * sample.mask * (real(1) - sample.mask) if sigmoid else slopes[0]
            store_mask(address + channel_of(grads.mask, group, tap) * step, slope)
        if grads.offset.array.start:
            (address, step), factor = places[0], sample.mask * from_bits(samples.scale_bits)
            height, width = level_of(samples, tap)[1:3] if in_levels else (int32(1), int32(1))
            address += channel_of(grads.offset, group, tap) * step
            for index in range(axes):
                store_offset(address, slopes[1 + index] * factor * real(height if index else width))
                address += grads.offset.axis * step
        store_parameter(grads.parameter, places[2], group, tap, slopes, sample.mask)

    return CornerCode(anchor, find, weigh, axis_steps, corner_step, request, resolve, place_slopes, store_slopes)
