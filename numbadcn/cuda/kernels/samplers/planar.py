"""Samples an image of any strides where it lies, with a thread for each pixel of the output."""

import math

import numba
from numba import cuda, int32, int64

from numbadcn.core.specs import sum_type
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.samplers import parameters, rule
from numbadcn.cuda.kernels.samplers.indexing import channel_of, divide
from numbadcn.cuda.records.forward import Deforming


@device
def origin_of(source: Value, depth: Value, pixel: Value, tap: Value) -> Value:
    """Return the (y, x) of a pixel's tap, before its offset."""
    (i, j), stride, padding, dilation = divide(tap, depth.kernel_width), source.stride, source.padding, source.dilation
    top, side = int32(pixel.y * stride.y - padding.y), int32(pixel.x * stride.x - padding.x)
    return top + i * dilation.y, side + j * dilation.x


def build(dtype: str, config: Deforming, use: Function) -> tuple[Function, Function]:
    """Return `request`, which starts to load a tap's offsets, mask and any parameter, and `sample`, which takes those.

    `sample` calls `use(target, channel, value)` for each of some channels, which are counted from 0.
    """
    kind, masked = sum_type(dtype), config.mask_dtype is not None
    real, load = getattr(numba, kind), elements.load(dtype, kind)
    load_offset, widen_offset = elements.split_load(config.offset_dtype, kind)
    load_mask, widen_mask = elements.split_load(config.mask_dtype or dtype, kind)
    reach, activate = rule.reacher(config.rule, config.moved, 2, kind), elements.mask_activation(config.sigmoid, kind)
    _, down, across = config.rule.widths(config.moved)
    load_move = elements.load_point if config.splits else device(lambda address: (0, load_offset(address)))
    read_parameter = parameters.build(config.rule, 2, kind).read

    @device
    def request(source: Value, pixel: Value, offset_at: Value, mask_at: Value, group: Value, tap: Value) -> Value:
        offset, mask = source.offset, source.mask
        offset_at += channel_of(offset, group, tap) * offset.array.channel
        dy, dx = load_move(offset_at), load_move(offset_at + offset.axis * offset.array.channel)
        factor = load_mask(mask_at + channel_of(mask, group, tap) * mask.array.channel) if masked else dy[1]
        return dy, dx, factor, read_parameter(source.parameter, pixel, group, tap)

    @device
    def sample(source: Value, channels_at: Value, count: Value, origin: Value, requested: Value, target: Value) -> None:
        ((whole_y, dy), (whole_x, dx), mask, parameter), (y, x), image = requested, origin, source.image
        positions = 0, int32(y + whole_y), int32(x + whole_x)
        found = reach(positions, (widen_offset(dy), widen_offset(dx)) + parameter, source.size)  # noqa: RUF005
        rows, columns = cuda.local.array(down, int64), cuda.local.array(across, int64)
        row_weights, column_weights = cuda.local.array(down, real), cuda.local.array(across, real)
        put(rows, 0, found.indices[1])
        put(columns, 0, found.indices[2])
        put(row_weights, 0, found.weights[1])
        put(column_weights, 0, found.weights[2])
        scale = real(math.nan) if found.is_nan else activate(widen_mask(mask)) if masked else real(1)
        plane, step = (channels_at, image.channel) if found.inside else (ptx.zeros(), 0)
        for channel in range(count):
            total = real(0)
            for i in range(down):
                row = real(0)
                for j in range(across):
                    row += column_weights[j] * load(plane + (rows[i] * image.y + columns[j] * image.x))
                total += row_weights[i] * row
            use(target, channel, total * scale)
            plane += step

    return request, sample
