"""Repacks an input so that the channels of a sample are adjacent."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numbadcn.cpu.runtime.memory import Strided, aligned, read_matrix
from numbadcn.cpu.runtime.threads import COPY_COST, Kernel
from numbadcn.cpu.runtime.vectors import Value


class Image(NamedTuple):
    """`Image` locates an input whose channels are in spans, each contiguous at a pixel. Strides are in bytes."""

    start: int
    item: int
    span: int
    z: int
    y: int
    x: int
    span_channels: int


@Kernel
def _repack_rows(
    like: Value, image: Value, source: Value, spans: Value, size: Value, _: Value, first: Value, stop: Value
) -> None:
    for line in range(first, stop):
        plane, y = divmod(line, size[1])
        block, z = divmod(plane, size[0])
        item, span = divmod(block, spans)
        row = (
            source.start
            + item * source.item
            + span * image.span_channels * source.channel
            + z * source.z
            + y * source.y
        )
        steps, shape = (source.x, source.channel), (size[2], image.span_channels)
        read_matrix(like, image.start + line * image.y, image.x, row, steps, shape, source.kind)


class Reader:
    """Gives slices of an input with `together` channels adjacent: in place, or else copied in spans."""

    def __init__(self, array: np.ndarray, like: np.floating, together: int, span_channels: int | None = None) -> None:
        self.in_place = array.dtype == like.dtype and (array.strides[1] == array.itemsize or together == 1)
        self._like, self._span_channels = like, together if self.in_place else span_channels or together
        self._memory = aligned(0)

    def slices(self, array: np.ndarray, copy_bytes: int) -> Iterator[tuple[slice, Image]]:
        """Yield the batch in slices of whole items, whose copies take about `copy_bytes`."""
        step = len(array) if self.in_place else max(copy_bytes // max(array[0].size * self._like.itemsize, 1), 1)
        for first in range(0, len(array), step):
            yield slice(first, first + step), self.read(array[first : first + step])

    def read(self, array: np.ndarray) -> Image:
        """Return an array in place, or as a copy (N, spans, D, H, W, span channels) that lasts until the next."""
        like, span_channels, source = self._like, self._span_channels, Strided.of(array)
        if self.in_place:
            return Image(source.start, source.item, span_channels * source.channel, *source[3:6], span_channels)
        if len(self._memory) < array.size * like.itemsize:
            self._memory = aligned(array.size * like.itemsize)
        shape = (len(array), array.shape[1] // span_channels, *(1, *array.shape[2:])[-3:], span_channels)
        strides = (like.itemsize * math.prod(shape[axis:]) for axis in range(1, 6))
        image = Image(self._memory.ctypes.data, *strides, span_channels)  # type: ignore[call-arg]
        if array.size:
            arguments = like, image, source, shape[1], shape[2:5]
            _repack_rows.parallel_for(arguments, math.prod(shape[:4]), COPY_COST * math.prod(shape[4:]))
        return image
