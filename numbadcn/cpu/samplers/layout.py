"""Repacks an input so that the channels of a sample are adjacent."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numbadcn.core.specs import Shape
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
def repack_rows(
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


def in_place(source: Strided, span_channels: int) -> Image:
    """Return an input whose spans of channels are adjacent already."""
    return Image(source.start, source.item, span_channels * source.channel, *source[3:6], span_channels)


def repacking(
    like: np.floating, source: Strided, shape: Shape, span_channels: int, start: int
) -> tuple[Image, tuple[Value, int, float]]:
    """Return a copy (N, spans, D, H, W, span channels) at `start`, and the job for `repack_rows` that fills it."""
    sides = (shape[0], shape[1] // span_channels, *(1, *shape[2:])[-3:], span_channels)
    item, span, z, y, x = (like.itemsize * math.prod(sides[axis:]) for axis in range(1, 6))
    image, lines = Image(start, item, span, z, y, x, span_channels), math.prod(sides[:4]) * bool(sides[4])
    return image, ((like, image, source, sides[1], sides[2:5]), lines, COPY_COST * math.prod(sides[4:]))


def batch_slices(shape: Shape, like: np.floating, copy_bytes: int) -> list[slice]:
    """Cut a batch into slices of whole items, whose copies take about `copy_bytes`."""
    step = max(copy_bytes // max(math.prod(shape[1:]) * like.itemsize, 1), 1)
    return [slice(first, min(first + step, shape[0])) for first in range(0, shape[0], step)]


class Reader:
    """Gives slices of an input with `together` channels adjacent: in place, or else copied in spans."""

    def __init__(self, array: np.ndarray, like: np.floating, together: int, span_channels: int | None = None) -> None:
        self.in_place = array.dtype == like.dtype and (array.strides[1] == array.itemsize or together == 1)
        self._like, self._span_channels = like, together if self.in_place else span_channels or together
        self._memory = aligned(0)

    def slices(self, array: np.ndarray, copy_bytes: int) -> Iterator[tuple[slice, Image]]:
        """Yield the batch in slices of whole items, whose copies take about `copy_bytes`."""
        for items in [slice(0, len(array))] if self.in_place else batch_slices(array.shape, self._like, copy_bytes):
            yield items, self.read(array[items])

    def read(self, array: np.ndarray) -> Image:
        """Return an array in place, or as a copy that lasts until the next."""
        like, source = self._like, Strided.of(array)
        if self.in_place:
            return in_place(source, self._span_channels)
        if len(self._memory) < array.size * like.itemsize:
            self._memory = aligned(array.size * like.itemsize)
        image, job = repacking(like, source, array.shape, self._span_channels, self._memory.ctypes.data)
        repack_rows.parallel_for(*job)
        return image
