"""Where a numbered pixel lies: in a strided array, or in a ragged batch.

locate(pixels, number)      the pixel; the last one, for a number past the end
place(array, pixel)         the address of its channel 0, and the bytes from one channel to the next
"""

from numba import int32

from numbadcn._problem import INDEX_SHIFT
from numbadcn.cuda.kernels import ptx
from numbadcn.cuda.kernels.indexing import divide, pixel_address
from numbadcn.cuda.kernels.lowering import Function, Value, device


@device
def locate_strided(pixels: Value, number: Value) -> Value:
    """(item, z, y, x)."""
    plane, rest = divide(min(int32(number), int32(pixels.total - 1)), pixels.plane)
    item, z = divide(plane, pixels.item_planes)
    strip, rest = divide(rest, pixels.strip)
    y, x = divide(rest, pixels.strip_width if strip < pixels.whole_strips else pixels.last_width)
    return item, z, y, int32(strip * pixels.strip_width.value + x)


@device
def place_strided(array: Value, pixel: Value) -> Value:
    return pixel_address(array, pixel), array.channel


@device
def item_row(table: Value, item: Value) -> Value:
    """An item's first pixel, height and width."""
    row = ptx.mad_wide(item, 24, table)
    return ptx.load_long(row), int32(ptx.load_long(row + 8)), int32(ptx.load_long(row + 16))


@device
def locate_ragged(pixels: Value, number: Value) -> Value:
    """The item, its first pixel, the pixel's number within it, and its height and width."""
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
    return low, first, number - first, height, width


@device
def place_ragged(array: Value, pixel: Value) -> Value:
    _, first, within, height, width = pixel
    return array.start + first * array.item + within * array.x, height * width * array.x


def build(ragged: bool) -> tuple[Function, Function]:
    return (locate_ragged, place_ragged) if ragged else (locate_strided, place_strided)
