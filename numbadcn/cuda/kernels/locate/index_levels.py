"""Writes the two tables with which the general sampler finds its way in a pyramid."""

from numba import cuda, int32, int64, uint32

from numbadcn.core.geometry import SIDE_LIMIT
from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.records.indexing import STRIP_WIDTH

_NAN_BITS = 0x7FC00000


@device
def _in_strips(number: Value, height: Value, width: Value) -> Value:
    """Return the pixel that has this number when a level is gone through in strips, as an image's are."""
    left = int32(ptx.quotient(number, height) // STRIP_WIDTH * STRIP_WIDTH)
    across, within = min(int32(width - left), int32(STRIP_WIDTH)), int32(number - left * height)
    y = int32(ptx.quotient(within, across))
    return y * width + left + within - y * across


def build(count: int, in_memory: bool) -> Function:
    """Return the `index_levels` kernel for `count` levels.

    Their sizes are either `in_memory`, given as an address and two strides, or are passed in order.
    """
    sides = 2 * count

    def index_levels(counts: Value, sizes: Value, pixels: Value, table: Value, order: Value) -> None:
        """Fill `table` with each tap's level, as (first pixel, height, width, shift), and any `order` of the queries.

        The shift is the bits of a float32 that is added to the tap's moves. It is 0, unless the levels do not add up to
        the value's `pixels`: then it is NaN, and every level is empty.
        """
        taps, side = cuda.local.array(count, int64), cuda.local.array(sides, int64)
        put(taps, 0, counts)
        if in_memory:
            for index in range(sides):
                side[index] = ptx.load_long(sizes[0] + (index >> 1) * sizes[1] + (index & 1) * sizes[-1])
        else:
            put(side, 0, sizes[:sides])
        fit, total = True, 0
        for level in range(count):
            height, width = side[2 * level], side[2 * level + 1]
            fit &= (0 <= height < SIDE_LIMIT) & (0 <= width < SIDE_LIMIT) & (total <= pixels)
            total += height * width
        fit &= total == pixels
        number = query = cuda.grid(1)
        first_tap = first = 0
        for level in range(count):
            height, width = side[2 * level], side[2 * level + 1]
            if not fit:
                height = width = 0
            if first_tap <= number < first_tap + taps[level]:
                shift = uint32(0 if fit else _NAN_BITS)
                ptx.store_vector(table + 16 * number, (uint32(first), uint32(height), uint32(width), shift))
            if first <= number < first + height * width:
                query = first + _in_strips(number - first, height, width)
            first_tap, first = first_tap + taps[level], first + height * width
        if order and number < pixels:
            ptx.store_word(order + 4 * number, query)

    return index_levels
