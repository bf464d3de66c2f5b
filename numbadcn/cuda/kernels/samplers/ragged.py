"""The ragged sampler: a tap reads one pixel of its own item, or padding."""

from numba import int32

from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Value, device
from numbadcn.cuda.kernels.samplers.indexing import is_below
from numbadcn.cuda.kernels.samplers.placement import item_row
from numbadcn.cuda.kernels.samplers.protocol import SamplerCode, whole_pixels
from numbadcn.cuda.records.forward import Sampler


@device
def anchor(source: Value, pixel: Value) -> Value:
    """The item's address, the window's first corner, and the item's height and width."""
    item, _, within, _, out_width = pixel
    first, height, width = item_row(source.table, item)
    y = int32(ptx.quotient(within, out_width))
    x = int32(within - y * out_width)
    corner = int32(y * source.stride.y - source.padding.y), int32(x * source.stride.x - source.padding.x)
    return source.image + first * source.earlier_bytes, corner, height, width


@device
def reach(source: Value, anchored: Value, tap: Value) -> Value:
    item_at, corner, height, width = anchored
    y, x = int32(corner[0] + tap[1] * source.dilation.y), int32(corner[1] + tap[2] * source.dilation.x)
    return is_below(y, height) & is_below(x, width), ptx.mad_wide(int32(y * width + x), source.pixel_bytes, item_at)


@device
def between_channels(source: Value, anchored: Value) -> Value:
    _, _, height, width = anchored
    return int32(height * width * source.pixel_bytes)


def build(dtype: str, sampler: Sampler) -> SamplerCode:
    return whole_pixels(sampler, anchor, reach, between_channels)
