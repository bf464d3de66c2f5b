"""Holds the index arithmetic that kernels share."""

from numba import int32, uint32

from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.records.forward import STEP_BYTES
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Triple
from numbadcn.cuda.runtime.program import INDEX_LIMIT


@device
def divide(number: Value, divisor: Value) -> Value:
    """Return the quotient and the remainder of `number` by a `Divisor`."""
    quotient = int32(ptx.mul_hi_shift(2 * number, divisor.multiplier, divisor.shift))
    return quotient, int32(number - quotient * divisor.value)


def walker(rank: int, wide: bool) -> Function:
    """Return `walk(axes, element)`, which gives its bytes into the source and the target. `wide` ones pass 2**31."""
    if rank == 1:
        return device(lambda axes, element: (element * axes[0].source_bytes, element * axes[0].target_bytes))
    outer = walker(rank - 1, wide)

    @device
    def walk(axes: Value, element: Value) -> Value:
        rest, index = divmod(element, axes[0].side.value) if wide else divide(int32(element), axes[0].side)
        source_bytes, target_bytes = outer(axes[1:], rest)
        return source_bytes + index * axes[0].source_bytes, target_bytes + index * axes[0].target_bytes

    return walk


@device
def is_below(index: Value, size: Value) -> Value:
    """Return `0 <= index < size`, in one comparison."""
    return uint32(index) < uint32(size)


@device
def locate_slot(depth: Value, slot: Value) -> Value:
    """Return a slot's tap, as a number and as (z, y, x), and its piece of the weight group's channels."""
    rest, piece = divide(min(int32(slot), int32(depth.slots - 1)), depth.line_pieces)
    line, tap = divide(rest, depth.taps)
    row, tap_x = divide(tap, depth.kernel_width)
    tap_z, tap_y = divide(row, depth.kernel_height)
    return tap, Triple(tap_z, tap_y, tap_x), int32(line * depth.line_pieces.value + piece)


@device
def locate_phase(phases: Value, number: Value) -> Value:
    """Return the phase (z, y, x) and the filter of a `number` among `Phases`. Past the last, the filter is huge."""
    phase, own = divide(int32(number), phases.filters)
    row, x = divide(phase, phases.along_x)
    z, y = divide(row, phases.along_y)
    return Triple(z, y, x), own if phase < phases.total else int32(INDEX_LIMIT)


@device
def pixel_address(array: Value, pixel: Value) -> Value:
    """Return the address of channel 0 of a pixel in a `Strided` array."""
    item, z, y, x = pixel
    return array.start + item * array.item + z * array.z + y * array.y + x * array.x


@device
def channel_of(moves: Value, group: Value, tap: Value) -> Value:
    """Return a sample's first channel in `Moves`."""
    return int32(group * moves.group + tap * moves.tap)


@device
def swizzled(row: Value, vector: Value) -> Value:
    """Return where a vector lies in a stage, in bytes. Eight rows keep the same vector in eight different banks."""
    return int32(row * STEP_BYTES + (vector ^ (row & 7)) * VECTOR_BYTES)


@device
def filter_row(number: Value) -> Value:
    """Return a filter's row in a stage, such that the sums of a thread are fragments of consecutive filters."""
    return int32((number & ~30) | (number & 6) << 2 | (number & 24) >> 2)
