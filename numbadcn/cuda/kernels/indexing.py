"""The index arithmetic that the fused path's kernels share."""

from numba import int32

from numbadcn.cuda.kernels import ptx
from numbadcn.cuda.kernels.lowering import Value, device
from numbadcn.cuda.records import CHUNK_BYTES, STEP_BYTES


@device
def divide(number: Value, divisor: Value) -> Value:
    """Quotient and remainder by a `Divisor`."""
    quotient = int32(ptx.mul_hi_shift(2 * number, divisor.multiplier, divisor.shift))
    return quotient, int32(number - quotient * divisor.value)


@device
def locate_pixel(pixels: Value, number: Value) -> Value:
    """The (item, y, x) of one of the `Pixels`; of the last, for a number past the end."""
    item, rest = divide(min(int32(number), int32(pixels.total - 1)), pixels.item)
    strip, rest = divide(rest, pixels.strip)
    y, x = divide(rest, pixels.strip_width if strip < pixels.whole_strips else pixels.last_width)
    return item, y, int32(strip * pixels.strip_width.value + x)


@device
def locate_slot(depth: Value, slot: Value) -> Value:
    """A slot's tap, the tap's row and column, and its piece of the weight group's channels."""
    rest, piece = divide(min(int32(slot), int32(depth.slots - 1)), depth.line_pieces)
    line, tap = divide(rest, depth.taps)
    tap_y, tap_x = divide(tap, depth.kernel_width)
    return tap, tap_y, tap_x, int32(line * depth.line_pieces.value + piece)


@device
def pixel_address(array: Value, pixel: Value) -> Value:
    """Channel 0 of a pixel in a `Strided` array."""
    item, y, x = pixel
    return array.start + item * array.item + y * array.y + x * array.x


@device
def swizzled(row: Value, chunk: Value) -> Value:
    """Where a chunk lies in a stage, in bytes. Eight rows keep the same chunk in eight different banks."""
    return int32(row * STEP_BYTES + (chunk ^ (row & 7)) * CHUNK_BYTES)


@device
def filter_row(number: Value) -> Value:
    """A filter's row in a stage, such that the sums of a thread are octets of consecutive filters."""
    return int32((number & ~30) | (number & 6) << 2 | (number & 24) >> 2)
