"""Samples a ragged batch for a plain convolution: a tap reads one pixel of its own item, or padding."""

from typing import Any, NamedTuple

from numba import int32

from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Value, device
from numbadcn.cuda.kernels.samplers.indexing import is_below
from numbadcn.cuda.kernels.samplers.placement import item_row
from numbadcn.cuda.kernels.samplers.protocol import SamplerCode, whole_pixels
from numbadcn.cuda.records.forward import Sampler


class _Anchor(NamedTuple):
    item_at: Any
    top: Any  # where the window starts
    left: Any
    height: Any  # of the item
    width: Any


@device
def anchor(source: Value, pixel: Value) -> Value:
    first, height, width = item_row(source.table, pixel.item)
    y = int32(ptx.quotient(pixel.within, pixel.width))
    x = int32(pixel.within - y * pixel.width)
    top, left = int32(y * source.stride.y - source.padding.y), int32(x * source.stride.x - source.padding.x)
    return _Anchor(source.image + first * source.earlier_bytes, top, left, height, width)


@device
def reach(source: Value, anchored: Value, tap: Value) -> Value:
    item_at, top, left, height, width = anchored
    y, x = int32(top + tap.y * source.dilation.y), int32(left + tap.x * source.dilation.x)
    return is_below(y, height) & is_below(x, width), ptx.mad_wide(int32(y * width + x), source.pixel_bytes, item_at)


@device
def between_channels(source: Value, anchored: Value) -> Value:
    return int32(anchored.height * anchored.width * source.pixel_bytes)


def build(dtype: str, sampler: Sampler) -> SamplerCode:
    return whole_pixels(sampler, anchor, reach, between_channels)
