"""The grid sampler, for volumes and ragged batches, fills a block of a tile with whole pixels, or padding.

Along a run of outputs, one tap is a strided copy. If a kernel row's taps are adjacent, so is the whole row.
"""

import math
from typing import NamedTuple

from numbadcn.core.geometry import Window
from numbadcn.cpu.forward.product import BLOCK_DEPTH, PITCH
from numbadcn.cpu.runtime.compiler import helper
from numbadcn.cpu.runtime.memory import copy_rows, fill
from numbadcn.cpu.runtime.vectors import Value, bytes_of, convert
from numbadcn.cpu.samplers.layout import Image
from numbadcn.cpu.samplers.runs import COUNT, ITEM, X, Y, Z, count_runs, item_row, run_at


class Zyx(NamedTuple):
    z: int
    y: int
    x: int


class Source(NamedTuple):
    image: Image  # of a ragged batch, `start` is where pixel 0 would be
    table: int  # of a ragged batch, or 0
    channels: int
    size: Zyx
    kernel: Zyx
    stride: Zyx
    padding: Zyx
    dilation: Zyx
    joined: int = 1  # so many adjacent taps count as one, which has all their channels

    @classmethod
    def of(cls, image: Image, table: int, channels: int, window: Window) -> "Source":
        return cls._make((image, table, channels, *map(Zyx._make, window[:5]), 1))

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def lists_addresses(self) -> bool:
        return False

    @property
    def cost(self) -> int:
        return 6


@helper
def begin_tile(like: Value, zeros: Value, runs: Value, source: Value, first: Value, pixels: Value) -> None:
    fill(like, zeros, BLOCK_DEPTH, convert(like, 0))


@helper
def copy_taps(
    target: Value, pitch: Value, row_at: Value, zeros: Value, source: Value, x: Value, width: Value, shape: Value
) -> None:
    """Copy some adjacent taps, the first at `x`, for a run of pixels. `shape` is (pixels, taps, a tap's bytes)."""
    (count, taps, nbytes), stride, dilation, step = shape, source.stride.x, source.dilation.x, source.image.x
    low, high = 0, count  # the pixels between have all their taps inside
    while low < count and x + low * stride < 0:
        low += 1
    while high > low and x + (high - 1) * stride + (taps - 1) * dilation >= width:
        high -= 1
    copy_rows(target + low * pitch, pitch, row_at + (x + low * stride) * step, stride * step, taps * nbytes, high - low)
    for edge in range(count - high + low):
        pixel = edge if edge < low else edge + high - low
        for tap in range(taps):
            column = x + pixel * stride + tap * dilation
            at = row_at + column * step if 0 <= column < width else zeros
            copy_rows(target + pixel * pitch + tap * nbytes, 0, at, 0, nbytes, 1)


@helper
def row_of(source: Value, run: Value, tap_z: Value, tap_y: Value) -> Value:
    """Return the address and width of the input row that a run reads at one row of the kernel. Padding has no width."""
    image, (depth, height, width) = source.image, source.size
    item_at, row_bytes = image.start + run[ITEM] * image.item, image.y
    if source.table:
        first, height, width = item_row(source.table, run[ITEM])
        item_at, row_bytes = image.start + first * image.x, width * image.x
    z = run[Z] * source.stride.z - source.padding.z + tap_z * source.dilation.z
    y = run[Y] * source.stride.y - source.padding.y + tap_y * source.dilation.y
    return item_at + z * image.z + y * row_bytes, width if 0 <= z < depth and 0 <= y < height else 0


@helper
def gather(like: Value, zeros: Value, runs: Value, source: Value, pixels: Value, columns: Value, block: Value) -> None:
    first_channel, channels, first_tap, taps = block
    image, stride, padding, dilation = source.image, source.stride, source.padding, source.dilation
    nbytes, pitch = channels * bytes_of(like), PITCH * bytes_of(like)
    row, tap_x = divmod(first_tap, source.kernel.x)
    tap_z, tap_y = divmod(row, source.kernel.y)
    done = 0
    while done < taps:
        together = min(source.kernel.x - tap_x, taps - done) if dilation.x * image.x == nbytes else 1
        target = columns + done * nbytes
        for number in range(count_runs(runs)):
            run = run_at(runs, number)
            row_at, width = row_of(source, run, tap_z, tap_y)
            x = run[X] * stride.x - padding.x + tap_x * dilation.x
            if width:
                row_at += first_channel * bytes_of(like)
                copy_taps(target, pitch, row_at, zeros, source, x, width, (run[COUNT], together, nbytes))
            else:
                copy_rows(target, pitch, zeros, 0, together * nbytes, run[COUNT])
            target += run[COUNT] * pitch
        done, tap_x = done + together, tap_x + together
        if tap_x == source.kernel.x:
            tap_z, tap_y, tap_x = (tap_z, tap_y + 1, 0) if tap_y + 1 < source.kernel.y else (tap_z + 1, 0, 0)
