"""Samples for a plain convolution: a tap reads one voxel of a strided volume, or padding."""

from numba import int32

from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Value, device
from numbadcn.cuda.kernels.samplers.indexing import is_below
from numbadcn.cuda.kernels.samplers.protocol import SamplerCode, whole_pixels
from numbadcn.cuda.records.forward import Sampler
from numbadcn.cuda.records.indexing import Triple


@device
def anchor(source: Value, pixel: Value) -> Value:
    """Return the address of an output pixel's input item, and the first corner of its window."""
    item, z, y, x = pixel
    stride, padding = source.stride, source.padding
    corner = Triple(int32(z * stride.z - padding.z), int32(y * stride.y - padding.y), int32(x * stride.x - padding.x))
    return source.image + item * source.item_bytes, corner


@device
def reach(source: Value, anchored: Value, tap: Value) -> Value:
    item_at, corner = anchored
    size, dilation, steps = source.size, source.dilation, source.step_bytes
    z = int32(corner.z + tap.z * dilation.z)
    y = int32(corner.y + tap.y * dilation.y)
    x = int32(corner.x + tap.x * dilation.x)
    inside = is_below(z, size.z) & is_below(y, size.y) & is_below(x, size.x)
    return inside, ptx.mad_wide(x, steps.x, ptx.mad_wide(y, steps.y, ptx.mad_wide(z, steps.z, item_at)))


@device
def between_channels(source: Value, anchored: Value) -> Value:
    return source.channel_bytes


def build(dtype: str, sampler: Sampler) -> SamplerCode:
    return whole_pixels(sampler, anchor, reach, between_channels)
