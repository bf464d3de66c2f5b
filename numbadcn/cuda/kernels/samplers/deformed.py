"""Samples for a fused deformable convolution: it interpolates at a tap moved by an offset, and applies the mask."""

import math
from typing import Any, NamedTuple

from numba import cuda, float32, int32, uint32

from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row
from numbadcn.cuda.kernels.samplers import parameters, rule, wide
from numbadcn.cuda.kernels.samplers.indexing import channel_of, divide, locate_slot, pixel_address
from numbadcn.cuda.kernels.samplers.placement import Pixel, Place, item_row, place_strided
from numbadcn.cuda.kernels.samplers.protocol import SamplerCode
from numbadcn.cuda.kernels.samplers.rule import Span
from numbadcn.cuda.records.forward import Deforming, Sampler
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Triple


class _Item(NamedTuple):
    """An item is one image or volume of the input."""

    address: Any
    size: Any  # a `Triple`, as is the next
    step_bytes: Any


class _RaggedAnchor(NamedTuple):
    item_first: Any  # the input item's first pixel
    z: Any  # the output's coordinates
    y: Any
    x: Any
    height: Any  # of the input item
    width: Any
    out_first: Any  # the output item's first pixel
    out_within: Any
    out_pixels: Any


@device
def _anchor_image(source: Value, pixel: Value) -> Value:
    return Pixel(pixel.item, 0, pixel.y, pixel.x)  # an image has one plane, and saying so spares a register


@device
def _anchor_volume(source: Value, pixel: Value) -> Value:
    return pixel


@device
def _item_strided(source: Value, pixel: Value) -> Value:
    return _Item(source.image + pixel.item * source.item_bytes, source.size, source.step_bytes)


@device
def _anchor_ragged(source: Value, pixel: Value) -> Value:
    first, height, width = item_row(source.table, pixel.item)
    y = int32(ptx.quotient(pixel.within, pixel.width))
    x, out_pixels = int32(pixel.within - y * pixel.width), int32(pixel.height * pixel.width)
    return _RaggedAnchor(int32(first), 0, y, x, height, width, int32(pixel.item_first), int32(pixel.within), out_pixels)


@device
def _item_ragged(source: Value, pixel: Value) -> Value:
    pixel_bytes = source.step_bytes.x
    address = ptx.mad_wide(pixel.item_first, pixel_bytes, source.image)
    steps = Triple(0, int32(pixel.width * pixel_bytes), pixel_bytes)
    return _Item(address, Triple(1, pixel.height, pixel.width), steps)


@device
def _place_ragged(array: Value, pixel: Value) -> Value:
    return Place(array.start + pixel.out_first * array.item + pixel.out_within * array.x, pixel.out_pixels * array.x)


@device
def _ragged_parameter(array: Value, pixel: Value) -> Value:
    return array.start + (pixel.out_first + pixel.out_within) * array.x


_KINDS = {
    "image": (_anchor_image, _item_strided, place_strided, pixel_address),
    "volume": (_anchor_volume, _item_strided, place_strided, pixel_address),
    "ragged": (_anchor_ragged, _item_ragged, _place_ragged, _ragged_parameter),
}


@device
def _no_axis(position: Value, size: Value, moves: Value) -> Value:
    return Span(0, 0, float32(1), float32(0), True, False)


def _along(config: Deforming, axis: int) -> Function:
    """Return `along(position, size, moves)`, which gives the `Span` of a sample on one axis."""
    if axis not in config.moved:
        unmoved = rule.unmoved_span(config.rule, axis)
        return device(lambda position, size, _: unmoved(position, size)) if config.kind == "volume" else _no_axis
    span = rule.moved_span(config.rule, config.moved, axis)
    return device(lambda position, size, moves: span(position, moves, size))


def build(dtype: str, sampler: Sampler) -> SamplerCode:
    slot_bytes, config = sampler.slot_bytes, Deforming(*sampler.config)
    anchor, item_of, place, place_parameter = _KINDS[config.kind]
    axes, masked = len(config.moved), config.mask_dtype is not None
    volume, points, splits = config.kind == "volume", config.points, config.splits
    read_parameter = parameters.build(config.rule, axes, "float32", place_parameter).read
    parameter_at, parameter_words = axes + 1 + axes * splits, axes * config.rule.has_parameter
    request_words, move_count = parameter_at + parameter_words, axes + parameter_words
    piece_bytes = slot_bytes - sampler.spare_bytes
    once = slot_bytes == VECTOR_BYTES  # there are then so many offsets that they would crowd the image out of L1
    load_offset, load_mask = (
        elements.load_bits(each or dtype, once) for each in (config.offset_dtype, config.mask_dtype)
    )
    widen_mask = elements.widen(config.mask_dtype or dtype)
    activate = elements.mask_activation(config.sigmoid, "float32")
    widen_offset, take_request = elements.widen(config.offset_dtype), table_row(request_words)
    if config.rule.is_wide(config.moved):
        (sample_words, describe, fetch), fetched_words, blend = wide.build(dtype, config), 4, elements.unchanged
    else:
        sample_words, describe, fetch, fetched_words, blend = _by_quads(dtype, config)

    @device
    def request(source: Value, depth: Value, pixel: Value, group: Value, slot: Value) -> Value:
        """Start to load the bits of each offset, then of the mask, then any whole parts of points and parameters."""
        (tap, _, piece), words = locate_slot(depth, slot), cuda.local.array(request_words, uint32)
        offset_group = divide(int32(group * depth.group_pieces + piece), source.offset_group_pieces)[0]
        (offset_at, step), (mask_at, mask_step) = place(source.offset.array, pixel), place(source.mask.array, pixel)
        if points:
            offset_at += channel_of(source.offset, offset_group, tap) * step
            mask_at += channel_of(source.mask, offset_group, tap) * mask_step
            step *= source.offset.axis
        else:  # a window's `Steps` are known, which spares registers
            channel = int32(offset_group * depth.taps.value + tap)
            offset_at, mask_at = offset_at + axes * channel * step, mask_at + channel * mask_step
        for index in range(axes):
            if splits:
                words[axes + 1 + index], words[index] = elements.load_point(offset_at + index * step)
            else:
                words[index] = load_offset(offset_at + index * step)
        words[axes] = load_mask(mask_at) if masked else words[0]
        values = cuda.local.array(axes, float32)
        put(values, 0, read_parameter(source.parameter, pixel, offset_group, tap))
        for index in range(parameter_words):
            words[parameter_at + index] = ptx.float_bits(values[index])
        return take_request(words, 0)

    @device
    def resolve(source: Value, depth: Value, pixel: Value, group: Value, slot: Value, requested: Value) -> Value:
        item, (number, tap, piece) = item_of(source, pixel), locate_slot(depth, slot)
        stride, padding, dilation = source.stride, source.padding, source.dilation
        tap_y = tap.y if volume else divide(number, depth.kernel_width)[0]
        words = cuda.local.array(request_words, uint32)
        positions = cuda.local.array(3, int32)
        moves = cuda.local.array(move_count, float32)
        put(words, 0, requested)
        positions[0] = int32(pixel.z * stride.z - padding.z + tap.z * dilation.z)
        positions[1] = int32(pixel.y * stride.y - padding.y + tap_y * dilation.y)
        positions[2] = int32(pixel.x * stride.x - padding.x + tap.x * dilation.x)
        for index in range(axes):
            moves[index] = widen_offset(words[index])
            if splits:
                positions[3 - axes + index] = int32(words[axes + 1 + index])
        for index in range(parameter_words):
            moves[axes + index] = ptx.bits_float(words[parameter_at + index])
        mask = activate(widen_mask(words[axes])) if masked else float32(1)
        channels_at = ptx.mad_wide(group * depth.group_pieces + piece, piece_bytes, item.address)
        return describe(item, positions, moves, mask, channels_at, int32(slot) < depth.slots)

    return SamplerCode((request_words, sample_words, fetched_words), anchor, request, resolve, fetch, blend)


def _by_quads(dtype: str, config: Deforming) -> tuple[int, Function, Function, int, Function]:
    """Return the end of the sampler for a rule of up to two pixels an axis.

    That is the number of a sample's words, `describe`, `fetch`, the number of words that it gives, and `blend`. A
    sample's words are its first corner's address, a weight for each corner, and any more that `fetch` needs. The
    address is a multiple of 16. Three of its bits say how far `apart` the corners are along the moved axes, from the
    last; under a border that remaps pixels, more words do. A ragged sample ends with its row's bytes.
    """
    axes = len(config.moved)
    ragged = config.kind == "ragged"
    volume = config.kind == "volume"
    remaps = config.rule.remaps
    (along_z, along_y, along_x), is_nan = (_along(config, axis) for axis in range(3)), rule.nan_test()
    inner, middle, outer = (*sorted(config.moved, reverse=True), 3, 3)[:3]  # axis 3 stands for none
    weigh, pair, add = elements.blend(dtype), elements.pack_pair(dtype), elements.add(dtype)

    @device
    def pack_floats(a: Value, b: Value, c: Value, d: Value) -> Value:
        return ptx.float_bits(a), ptx.float_bits(b), ptx.float_bits(c), ptx.float_bits(d)

    @device
    def pack_halves(a: Value, b: Value, c: Value, d: Value) -> Value:
        return pair(a, b), pair(c, d)

    quad_words, pack_quad = (4, pack_floats) if dtype == "float32" else (2, pack_halves)  # of four corners' weights
    second_quad = 2 + quad_words
    weights_end, apart_words, row_words = second_quad + quad_words * (axes == 3), axes * remaps, int(ragged)
    sample_words = weights_end + apart_words + row_words

    @device
    def weigh_quad(scale: Value, across: Value, down: Value) -> Value:
        upper = down.low_weight * scale
        lower = down.high_weight * scale
        left = across.low_weight
        right = across.high_weight
        return pack_quad(upper * left, upper * right, lower * left, lower * right)

    @device
    def describe(item: Value, positions: Value, moves: Value, mask: Value, channels_at: Value, exists: Value) -> Value:
        z, y = along_z(positions[0], item.size.z, moves), along_y(positions[1], item.size.y, moves)
        x, steps = along_x(positions[2], item.size.x, moves), item.step_bytes
        spans = z, y, x, _no_axis(0, 0, 0)
        across, down, deep = spans[inner], spans[middle], spans[outer]

        scale = float32(math.nan) if is_nan(z, y, x) else mask
        weights = weigh_quad(scale * deep.low_weight, across, down) + weigh_quad(scale * deep.high_weight, across, down)

        corner = ptx.mad_wide(z.first, steps.z, channels_at) if volume else channels_at
        corner = ptx.mad_wide(x.first, steps.x, ptx.mad_wide(y.first, steps.y, corner))
        inside = z.touches & y.touches & x.touches & exists
        low, high = ptx.split_address(corner if inside else ptx.zeros())
        low = uint32(low | across.apart | down.apart << 1 | deep.apart << 2 if inside and not remaps else low)
        apart = uint32(across.apart * inside), uint32(down.apart * inside), uint32(deep.apart * inside)
        return ((low, high) + weights)[:weights_end] + apart[:apart_words] + (uint32(steps.y),)[:row_words]  # noqa: RUF005

    @device
    def apart_in_bits(sample: Value) -> Value:
        return sample[0] & 1, sample[0] >> 1 & 1, sample[0] >> 2 & 1

    @device
    def apart_in_words(sample: Value) -> Value:
        across, down, deep = (sample[weights_end:][:axes] + (uint32(0), uint32(0)))[:3]  # noqa: RUF005
        return int32(across), int32(down), int32(deep)

    apart_of = apart_in_words if remaps else apart_in_bits

    @device
    def address_of(sample: Value, skip_bytes: Value) -> Value:
        return ptx.join_address(sample[0] & ~7, sample[1]) + uint32(skip_bytes)

    @device
    def fetch_quad(source: Value, sample: Value, top: Value) -> Value:
        row_bytes = int32(sample[-1]) if ragged else source.step_bytes.y
        steps, (across, down, _) = (source.step_bytes.z, row_bytes, source.step_bytes.x, int32(0)), apart_of(sample)
        bottom = ptx.mad_wide(down, steps[middle], top)
        upper = ptx.load_vector(top) + ptx.load_vector(ptx.mad_wide(across, steps[inner], top))
        return upper + ptx.load_vector(bottom) + ptx.load_vector(ptx.mad_wide(across, steps[inner], bottom))

    @device
    def fetch(source: Value, sample: Value, skip_bytes: Value) -> Value:
        """Return a vector of each of a sample's four corners, then their weights."""
        return fetch_quad(source, sample, address_of(sample, skip_bytes)) + sample[2:second_quad]

    @device
    def blend(fetched: Value) -> Value:
        weights = fetched[16:]
        early = weigh(fetched[0:16:4], weights), weigh(fetched[1:16:4], weights)
        return early + (weigh(fetched[2:16:4], weights), weigh(fetched[3:16:4], weights))  # noqa: RUF005

    @device
    def fetch_and_blend(source: Value, sample: Value, skip_bytes: Value) -> Value:
        """Return a sample's vector, blended now, as eight corners would not fit in registers until the next step."""
        _, _, deep = apart_of(sample)
        near = blend(fetch(source, sample, skip_bytes))
        behind = ptx.mad_wide(deep, source.step_bytes.z, address_of(sample, skip_bytes))
        far = blend(fetch_quad(source, sample, behind) + sample[second_quad:weights_end])
        return add(near[0], far[0]), add(near[1], far[1]), add(near[2], far[2]), add(near[3], far[3])

    if axes == 3:
        return sample_words, describe, fetch_and_blend, 4, elements.unchanged
    return sample_words, describe, fetch, 16 + quad_words, blend
