"""Sums the input's gradient over bands, the parts of a large slice that workers take alone.

Neighbouring bands reach the same pixels of the input. So each has sums of its own, which are added up in order.
There is room in them for the whole slice, but only the span of pixels that the band reaches is ever touched.
"""

import numpy as np

from numbadcn.cpu.backward.stages import Part, reach_of
from numbadcn.cpu.runtime.memory import fill
from numbadcn.cpu.runtime.threads import COPY_COST, Kernel
from numbadcn.cpu.runtime.vectors import Value, bytes_of, convert, pointer
from numbadcn.cpu.samplers.batch import Rows, new_array


@Kernel
def widen(like: Value, chunk: Value, part: Value, given: Value, _: Value, first: Value, stop: Value) -> None:
    """Clear the sums that the chunk is the first of its band to reach, before `scatter` adds to them."""
    (least, end), span, pixel_bytes = reach_of(chunk, part, given), pointer(first, part.span), given.sums.pixel_bytes
    if least < end:
        low, high = (span[0], span[1]) if span[0] < span[1] else (least, least)
        for start, count in ((least, low - least), (high, end - high)):
            fill(like, part.sums + start * pixel_bytes, count * pixel_bytes // bytes_of(like), convert(like, 0))
        span[0], span[1] = min(least, low), max(end, high)


@Kernel
def _add_bands(like: Value, sums: Value, bands: Value, _: Value, first: Value, stop: Value) -> None:
    """Add the bands' sums to some pixels' totals. The `table` has each band's span and the address of its sums."""
    table, count, skipped = bands
    for number in range(count):
        row = pointer(first, table + 24 * number)
        low, high = max(row[0], skipped + first), min(row[1], skipped + stop)
        totals = pointer(like, sums.start + low * sums.pixel_bytes)
        terms = pointer(like, row[2] + low * sums.pixel_bytes)
        for index in range((high - low) * sums.pixel_bytes // bytes_of(like)):
            totals[index] += terms[index]


class BandSums:
    """`BandSums` holds the sums of `count` bands at a time, of slices with at most so many `pixels`."""

    def __init__(self, like: np.floating, sums: Rows, count: int, pixels: int) -> None:
        self._like, self._sums, self._channels = like, sums, sums.pixel_bytes // like.itemsize
        self._buffers = [new_array(like, pixels, self._channels) for _ in range(count)]

    def given_to(self, parts: list[Part], firsts: list[int]) -> list[Part]:
        """Return the parts, each with a buffer of its own whose start stands for that part's pixel in `firsts`."""
        self._table = np.zeros((len(parts), 3), np.int64)
        for row, buffer, first in zip(self._table, self._buffers, firsts, strict=False):
            row[2] = buffer.ctypes.data - first * self._sums.pixel_bytes
        return [
            part._replace(sums=int(row[2]), span=row.ctypes.data) for part, row in zip(parts, self._table, strict=True)
        ]

    def add_up(self) -> None:
        if spans := [range(low, high) for low, high, _ in self._table.tolist() if high]:
            reached = range(min(span.start for span in spans), max(span.stop for span in spans))
            bands = self._table.ctypes.data, len(self._table), reached.start
            cost = COPY_COST * self._channels * sum(map(len, spans)) / len(reached)
            _add_bands.parallel_for((self._like, self._sums, bands), len(reached), cost)
