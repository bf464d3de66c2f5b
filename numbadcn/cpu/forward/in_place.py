"""Multiplies for a sampler that lists addresses, by reading each tap's channels where they lie in the image."""

from numbadcn.cpu.forward.product import WIDE_ROWS, groups_in, next_vectors, share_of, weights_at
from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.vectors import (
    ROWS,
    VECTORS,
    WIDE_PANEL_BYTES,
    WIDE_VECTORS,
    Loop,
    Value,
    bytes_of,
    multiplier,
)

_multiply_wide, _multiply_pair, _multiply_one = (multiplier(vectors, None) for vectors in (WIDE_VECTORS, VECTORS, 1))
_weigh_wide, _weigh_one = (multiplier(vectors, None, depthwise=True) for vectors in (WIDE_VECTORS, 1))
_weigh_part = multiplier(1, None, depthwise=True, partial=True)


@helper
def _weigh_channels(
    like: Value, sums: Value, pitch: Value, table: Value, pixels: Value, filters: Value, block: Value
) -> None:
    first, fresh = block.first_channel * bytes_of(like), block.first_tap == 0
    for start in range(0, pixels, ROWS):  # all the channels of a few pixels, so that memory is read in order
        done = 0
        while done < block.channels * bytes_of(like):
            weights, width_bytes = weights_at(filters, 0, first + done, block.first_tap)
            left = block.channels * bytes_of(like) - done
            taken, step = (WIDE_PANEL_BYTES, WIDE_ROWS) if left >= WIDE_PANEL_BYTES else (VECTOR_BYTES, ROWS)
            taps, once = Loop(block.taps, table[1], width_bytes), Loop(1, left, 0)
            for pixel in range(start, start + ROWS, step):
                at, rows = sums + pixel * pitch + first + done, (table[0] + 8 * pixel, done)
                if taken == WIDE_PANEL_BYTES:
                    _weigh_wide(like, at, pitch, fresh, rows, weights, 0, taps, once)
                elif left >= VECTOR_BYTES:
                    _weigh_one(like, at, pitch, fresh, rows, weights, 0, taps, once)
                else:
                    _weigh_part(like, at, pitch, fresh, rows, weights, 0, taps, once)
            done += taken


@helper
@never_inlined
def multiply_at(
    like: Value, sums: Value, pitch: Value, table: Value, pixels: Value, filters: Value, block: Value, part: Value
) -> None:
    """Do as `product.multiply`, from a `table` (start, pitch) of addresses. It and the filters go tap by tap."""
    if filters.depthwise:
        _weigh_channels(like, sums, pitch, table, pixels, filters, block)
        return
    (first_group, stop_group), size = groups_in(filters, block), bytes_of(like)
    for group in range(first_group, stop_group):
        (earlier, channels, first_row), done = share_of(filters, block, group), part.start
        while done < part.stop:
            weights, width_bytes = weights_at(filters, group, done, first_row)
            taken, step = next_vectors(min(part.stop - done, width_bytes))
            outer, inner = Loop(block.taps, table[1], filters.tap_rows * width_bytes), Loop(channels, size, width_bytes)
            for pixel in range(0, pixels, step):
                at = sums + pixel * pitch + group * filters.row_bytes + done
                rows = table[0] + 8 * pixel, earlier * size
                if taken == WIDE_PANEL_BYTES:
                    _multiply_wide(like, at, pitch, first_row == 0, rows, weights, 0, outer, inner)
                elif taken == VECTOR_BYTES:
                    _multiply_one(like, at, pitch, first_row == 0, rows, weights, 0, outer, inner)
                else:
                    _multiply_pair(like, at, pitch, first_row == 0, rows, weights, 0, outer, inner)
            done += taken
