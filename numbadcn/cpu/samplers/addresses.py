"""This grid sampler lists where each tap of each pixel lies, so that the product reads the image in place.

Its table has some zeros, which are the padding, and then a row of addresses for each tap of a block. With few channels,
a row of the kernel is joined into one tap. Only where that passes the image's edge is it copied to the columns.
"""

import numpy as np

from numbadcn.cpu.forward.in_place import multiply_at
from numbadcn.cpu.forward.product import BLOCK_DEPTH, PITCH, Filters
from numbadcn.cpu.runtime.compiler import helper
from numbadcn.cpu.runtime.vectors import ADDRESSES, ROWS, TILE, Value, bytes_of, list_addresses, pointer
from numbadcn.cpu.samplers import grid
from numbadcn.cpu.samplers.grid import begin_tile, copy_taps, row_of  # noqa: F401 (the first is this sampler's too)
from numbadcn.cpu.samplers.runs import COUNT, X, count_runs, run_at
from numbadcn.problems import Product

_WAY_BYTES = 4096  # addresses this far apart share a set of the L1 cache, which has fewer ways than ROWS
_FEW_CHANNELS = 16
_REORDER_PIXELS = 4  # for each filter of a group
_ROWS_AT, _ROW_BYTES = 8 * BLOCK_DEPTH, 8 * (TILE + ROWS + ADDRESSES)  # the last vector of a row may pass its end


class Source(grid.Source):
    @property
    def lists_addresses(self) -> bool:
        return True

    @property
    def cost(self) -> int:
        return 1


def is_worth_reordering(product: Product, outputs: int) -> bool:
    """Return whether packing the weights by tap, as this sampler needs, costs less than copying the columns would."""
    return outputs // product.filters > _REORDER_PIXELS * product.filters // product.groups


def in_place(source: grid.Source, filters: Filters | None, like: np.floating) -> tuple[grid.Source, Filters | None]:
    """Return the same convolution with this sampler if that suits it, and else unchanged."""
    pixel_bytes, row_channels = source.channels * like.itemsize, source.channels * source.kernel.x
    if (
        not filters
        or filters.tap_rows != filters.group_channels
        or (source.stride.x * source.image.x) % _WAY_BYTES == 0
    ):
        return source, filters
    if filters.depthwise:
        return Source(*source), filters
    is_adjacent = filters.groups == source.dilation.x == 1 and source.image.x == pixel_bytes
    if is_adjacent and source.channels <= _FEW_CHANNELS and row_channels <= BLOCK_DEPTH:
        source = source._replace(channels=row_channels, kernel=source.kernel._replace(x=1), joined=source.kernel.x)
        filters = filters._replace(group_channels=row_channels, tap_rows=row_channels)
    return Source(*source), filters


@helper
def _copy_edges(
    like: Value, zeros: Value, source: Value, addresses: Value, columns: Value, row: Value, run: Value
) -> None:
    """Copy one joined tap to the columns, for the pixels at either end of a run where it passes the image's edge."""
    (row_at, width), pixel, count, stride = row, 0, run[COUNT], source.stride.x
    while pixel < count:
        x = (run[X] + pixel) * stride - source.padding.x
        if 0 <= x <= width - source.joined:
            pixel += (width - source.joined - x) // stride + 1
        else:
            copy = columns + pixel * PITCH * bytes_of(like)
            copy_taps(copy, 0, row_at, zeros, source, x, width, (1, source.joined, source.image.x))
            pointer(copy, addresses)[pixel], pixel = copy, pixel + 1


@helper
def gather(like: Value, table: Value, runs: Value, source: Value, pixels: Value, columns: Value, block: Value) -> None:
    (first_channel, channels, first_tap, taps), size = block, bytes_of(like)
    row, tap_x = divmod(first_tap, source.kernel.x)
    tap_z, tap_y = divmod(row, source.kernel.y)
    done = 0
    while done < taps:  # a row of the kernel at a time
        together, target = min(source.kernel.x - tap_x, taps - done), table + _ROWS_AT + done * _ROW_BYTES
        copies = columns + done * channels * size
        for number in range(count_runs(runs)):
            run = run_at(runs, number)
            row_at, width = row_of(source, run, tap_z, tap_y)
            line = row_at + first_channel * size, source.image.x, max(width - source.joined + 1, 0)
            for tap in range(together):
                x = run[X] * source.stride.x - source.padding.x + (tap_x + tap) * source.dilation.x
                list_addresses(target + tap * _ROW_BYTES, run[COUNT], line, x, source.stride.x, table)
            if source.joined > 1 and width:
                _copy_edges(like, table, source, target, copies, (row_at, width), run)
            target, copies = target + 8 * run[COUNT], copies + run[COUNT] * PITCH * size
        for tap in range(together):  # the product takes ROWS pixels at a time
            list_addresses(target + tap * _ROW_BYTES, -pixels % ROWS, (0, 0, 0), 0, 0, table)
        done, tap_x = done + together, 0
        tap_z, tap_y = (tap_z, tap_y + 1) if tap_y + 1 < source.kernel.y else (tap_z + 1, 0)


@helper
def multiply(
    like: Value,
    table: Value,
    sums: Value,
    source: Value,
    pitch: Value,
    columns: Value,
    pixels: Value,
    filters: Value,
    block: Value,
    part: Value,
) -> None:
    multiply_at(like, sums, pitch, (table + _ROWS_AT, _ROW_BYTES), pixels, filters, block, part)
