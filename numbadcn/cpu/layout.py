"""Re-lays an image so that the channels of a sample are adjacent."""

from typing import NamedTuple

import numpy as np

from numbadcn.cpu.memory import Strided, read_matrix
from numbadcn.cpu.threads import spread
from numbadcn.cpu.vectors import Value, bytes_of, kernel

_COPY_COST = 30  # of one element, in multiply-adds


class Image(NamedTuple):
    """An image whose channels are in spans, each contiguous at a pixel. Strides are in bytes."""

    start: int
    item: int
    span: int
    y: int
    x: int
    span_channels: int


@kernel
def _relay_rows(like: Value, image: Value, source: Value, spans: Value, size: Value, first: Value, stop: Value) -> None:
    for line in range(first, stop):
        block, y = divmod(line, size[0])
        item, span = divmod(block, spans)
        row = source.start + item * source.item + span * image.span_channels * source.channel + y * source.y
        pitch = image.span_channels * bytes_of(like)
        read_matrix(
            like,
            image.start + line * image.y,
            pitch,
            row,
            (source.x, source.channel),
            (size[1], image.span_channels),
            source.kind,
        )


def readable_in_place(array: np.ndarray, like: np.floating, span_channels: int) -> bool:
    return array.dtype == like.dtype and (array.strides[1] == array.itemsize or span_channels == 1)


def in_place(array: np.ndarray, span_channels: int) -> Image:
    item, channel, y, x = array.strides
    return Image(array.ctypes.data, item, span_channels * channel, y, x, span_channels)


def relay(array: np.ndarray, memory: np.ndarray, like: np.floating, span_channels: int) -> Image:
    """Copy an image into `memory` as (N, spans, H, W, span_channels), in the type of `like`."""
    batch, channels, height, width = array.shape
    spans, pixel = channels // span_channels, span_channels * like.itemsize
    plane = height * width * pixel
    image = Image(memory.ctypes.data, spans * plane, plane, width * pixel, pixel, span_channels)
    if array.size:
        worker = _relay_rows(like, image, Strided.of(array), spans, (height, width))
        spread(batch * spans * height, _COPY_COST * width * span_channels, lambda: worker)
    return image
