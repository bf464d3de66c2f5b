"""Finds where a numbered pixel lies: in a strided array, in a ragged batch, or in a transposed convolution's phases.

locate(pixels, number)          the pixel; the last one, for a number past the end
place(array, pixel)             its `Place`
channels(array, place, number)  for a group's filter: the address of channel 0, or 0 if there is no such
                                output, and the bytes from one channel to the next
own_filter(array, number)       which of its group's channels that filter makes
"""

from typing import Any, NamedTuple

from numba import int32

from numbadcn.core.tables import INDEX_SHIFT
from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers.indexing import divide, is_below, locate_phase, pixel_address
from numbadcn.cuda.records.indexing import Triple


class Pixel(NamedTuple):
    item: Any
    z: Any
    y: Any
    x: Any


class RaggedPixel(NamedTuple):
    item: Any
    item_first: Any  # the number of the item's first pixel
    within: Any  # the pixel's number in its item
    height: Any  # of the item
    width: Any


class Place(NamedTuple):
    """A place says where a pixel's channels lie in an array."""

    address: Any
    step: Any  # the bytes from one channel to the next; or among phases, the first one's coordinates


@device
def locate_strided(pixels: Value, number: Value) -> Value:
    plane, rest = divide(min(int32(number), int32(pixels.total - 1)), pixels.plane)
    item, z = divide(plane, pixels.item_planes)
    strip, rest = divide(rest, pixels.strip)
    y, x = divide(rest, pixels.strip_width if strip < pixels.whole_strips else pixels.last_width)
    return Pixel(item, z, y, int32(strip * pixels.strip_width.value + x))


@device
def place_strided(array: Value, pixel: Value) -> Value:
    return Place(pixel_address(array, pixel), array.channel)


@device
def item_row(table: Value, item: Value) -> Value:
    """Return a ragged item's first pixel, height and width."""
    row = ptx.mad_wide(item, 24, table)
    return ptx.load_long(row), int32(ptx.load_long(row + 8)), int32(ptx.load_long(row + 16))


@device
def locate_ragged(pixels: Value, number: Value) -> Value:
    number = pixels.skipped + min(int32(number), int32(pixels.total - 1))
    mark = pixels.marks + 8 * (number >> INDEX_SHIFT)
    low, high = int32(ptx.load_long(mark)), int32(ptx.load_long(mark + 8))
    while low < high:  # for the last item that starts at or before the pixel, which cannot be empty
        middle = int32(high - (high - low >> 1))
        if item_row(pixels.table, middle)[0] <= number:
            low = middle
        else:
            high = int32(middle - 1)
    first, height, width = item_row(pixels.table, low)
    return RaggedPixel(low, first, number - first, height, width)


@device
def place_ragged(array: Value, pixel: Value) -> Value:
    address = array.start + pixel.item_first * array.item + pixel.within * array.x
    return Place(address, pixel.height * pixel.width * array.x)


@device
def place_phased(array: Value, pixel: Value) -> Value:
    (item, z, y, x), first, stride = pixel, array.first, array.stride
    corner = Triple(int32(first.z + z * stride.z), int32(first.y + y * stride.y), int32(first.x + x * stride.x))
    return Place(array.items.start + item * array.items.item, corner)


@device
def _strided_channels(array: Value, place: Value, number: Value) -> Value:
    return place.address, array.channel


@device
def _ragged_channels(array: Value, place: Value, number: Value) -> Value:
    return place


@device
def _phased_channels(array: Value, place: Value, number: Value) -> Value:
    (item_at, corner), phase, items = place, locate_phase(array.phases, number)[0], array.items
    z = int32(corner.z + phase.z * array.dilation.z)
    y = int32(corner.y + phase.y * array.dilation.y)
    x = int32(corner.x + phase.x * array.dilation.x)
    inside = is_below(z, array.size.z) & is_below(y, array.size.y) & is_below(x, array.size.x)
    return item_at + z * items.z + y * items.y + x * items.x if inside else 0, items.channel


@device
def _same_filter(array: Value, number: Value) -> Value:
    return number


@device
def _phased_filter(array: Value, number: Value) -> Value:
    return locate_phase(array.phases, number)[1]


class Placement(NamedTuple):
    locate: Function
    place: Function
    channels: Function
    own_filter: Function


PLACEMENTS = {
    "strided": Placement(locate_strided, place_strided, _strided_channels, _same_filter),
    "ragged": Placement(locate_ragged, place_ragged, _ragged_channels, _same_filter),
    "phased": Placement(locate_strided, place_phased, _phased_channels, _phased_filter),
}
