"""The deformed sampler of the fused kernel: an interpolated sample at a tap moved by an offset, times a mask."""

import math
from typing import Any, NamedTuple

from numba import float32, int32, uint32

from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers import rule
from numbadcn.cuda.kernels.samplers.indexing import divide, locate_slot
from numbadcn.cuda.kernels.samplers.placement import Pixel, Place, item_row, place_strided
from numbadcn.cuda.kernels.samplers.protocol import SamplerCode
from numbadcn.cuda.kernels.samplers.rule import Span
from numbadcn.cuda.records.forward import Deforming, Sampler
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Triple


class _Item(NamedTuple):
    """An input item."""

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
    address, steps = (
        ptx.mad_wide(pixel.item_first, pixel_bytes, source.image),
        Triple(0, int32(pixel.width * pixel_bytes), pixel_bytes),
    )
    return _Item(address, Triple(1, pixel.height, pixel.width), steps)


@device
def _place_ragged(array: Value, pixel: Value) -> Value:
    return Place(array.start + pixel.out_first * array.item + pixel.out_within * array.x, pixel.out_pixels * array.x)


_KINDS = {
    "image": (_anchor_image, _item_strided, place_strided),
    "volume": (_anchor_volume, _item_strided, place_strided),
    "ragged": (_anchor_ragged, _item_ragged, _place_ragged),
}


@device
def _no_axis(position: Value, size: Value, requested: Value) -> Value:
    return Span(0, 0, float32(1), float32(0), True, False)


def _along(config: Deforming, axis: int) -> Function:
    """`along(position, size, requested)`: the `Span` of a sample on one axis."""
    if axis not in config.moved:
        unmoved = rule.unmoved_span(config.rule)
        return device(lambda position, size, _: unmoved(position, size)) if config.kind == "volume" else _no_axis
    span, widen, index = rule.moved_span(config.rule), elements.widen(config.offset_dtype), config.moved.index(axis)
    return device(lambda position, size, requested: span(position, widen(requested[index]), size))


def build(dtype: str, sampler: Sampler) -> SamplerCode:
    """A sample's words are its first corner's address, a weight for each corner, and any more that `fetch` needs.

    The address is a multiple of 16. Three of its bits say how far `apart` the corners are along the moved axes, from
    the last; under a border that remaps pixels, three more words do. A ragged sample ends with its row's bytes.
    """
    slot_bytes, config = sampler.slot_bytes, Deforming(*sampler.config)
    (anchor, item_of, place), axes, masked = _KINDS[config.kind], len(config.moved), config.mask_dtype is not None
    ragged, volume, remaps = config.kind == "ragged", config.kind == "volume", config.rule.remaps
    (along_z, along_y, along_x), is_nan = (_along(config, axis) for axis in range(3)), rule.nan_test(3)
    inner, middle, outer = (*sorted(config.moved, reverse=True), 3, 3)[:3]  # axis 3 stands for none
    once = slot_bytes == VECTOR_BYTES  # there are then so many offsets that they would crowd the image out of L1
    load_offset, load_mask = (
        elements.load_bits(each or dtype, once) for each in (config.offset_dtype, config.mask_dtype)
    )
    widen_mask, activate = (
        elements.widen(config.mask_dtype or dtype),
        elements.mask_activation(config.sigmoid, "float32"),
    )
    weigh, pair, add = elements.blend(dtype), elements.pack_pair(dtype), elements.add(dtype)

    @device
    def pack_floats(a: Value, b: Value, c: Value, d: Value) -> Value:
        return ptx.float_bits(a), ptx.float_bits(b), ptx.float_bits(c), ptx.float_bits(d)

    @device
    def pack_halves(a: Value, b: Value, c: Value, d: Value) -> Value:
        return pair(a, b), pair(c, d)

    quad_words, pack_quad = (4, pack_floats) if dtype == "float32" else (2, pack_halves)  # of four corners' weights
    second_quad = 2 + quad_words
    weights_end, apart_words, row_words = second_quad + quad_words * (axes == 3), 3 * remaps, int(ragged)
    sample_words = weights_end + apart_words + row_words

    @device
    def request(source: Value, depth: Value, pixel: Value, group: Value, slot: Value) -> Value:
        """The bits of each offset, then of the mask."""
        tap, _, piece = locate_slot(depth, slot)
        offset_group = divide(int32(group * depth.group_pieces + piece), source.offset_group_pieces)[0]
        channel = int32(offset_group * depth.taps.value + tap)
        (offset_at, step), (mask_at, mask_step) = place(source.offset, pixel), place(source.mask, pixel)
        offset_at += axes * channel * step
        first = load_offset(offset_at)
        second = load_offset(offset_at + step) if axes > 1 else first
        third = load_offset(offset_at + 2 * step) if axes > 2 else first
        return (first, second, third)[:axes] + (load_mask(mask_at + channel * mask_step) if masked else first,)  # noqa: RUF005

    @device
    def weigh_quad(scale: Value, across: Value, down: Value) -> Value:
        upper, lower, left, right = (
            down.low_weight * scale,
            down.high_weight * scale,
            across.low_weight,
            across.high_weight,
        )
        return pack_quad(upper * left, upper * right, lower * left, lower * right)

    @device
    def resolve(source: Value, depth: Value, pixel: Value, group: Value, slot: Value, requested: Value) -> Value:
        item, (number, tap, piece) = item_of(source, pixel), locate_slot(depth, slot)
        stride, padding, dilation, steps = source.stride, source.padding, source.dilation, item.step_bytes
        tap_y = tap.y if volume else divide(number, depth.kernel_width)[0]
        z = along_z(pixel.z * stride.z - padding.z + tap.z * dilation.z, item.size.z, requested)
        y = along_y(pixel.y * stride.y - padding.y + tap_y * dilation.y, item.size.y, requested)
        x = along_x(pixel.x * stride.x - padding.x + tap.x * dilation.x, item.size.x, requested)
        spans = z, y, x, _no_axis(0, 0, 0)
        across, down, deep = spans[inner], spans[middle], spans[outer]

        scale = activate(widen_mask(requested[axes])) if masked else float32(1)
        scale = float32(math.nan) if is_nan(z, y, x) else scale
        weights = weigh_quad(scale * deep.low_weight, across, down) + weigh_quad(scale * deep.high_weight, across, down)

        corner = ptx.mad_wide(group * depth.group_pieces + piece, slot_bytes, item.address)
        corner = ptx.mad_wide(z.first, steps.z, corner) if volume else corner
        corner = ptx.mad_wide(x.first, steps.x, ptx.mad_wide(y.first, steps.y, corner))
        inside = z.touches & y.touches & x.touches & (int32(slot) < depth.slots)
        low, high = ptx.split_address(corner if inside else ptx.zeros())
        low = uint32(low | across.apart | down.apart << 1 | deep.apart << 2 if inside and not remaps else low)
        apart = uint32(across.apart * inside), uint32(down.apart * inside), uint32(deep.apart * inside)
        return ((low, high) + weights)[:weights_end] + apart[:apart_words] + (uint32(steps.y),)[:row_words]  # noqa: RUF005

    @device
    def apart_in_bits(sample: Value) -> Value:
        return sample[0] & 1, sample[0] >> 1 & 1, sample[0] >> 2 & 1

    @device
    def apart_in_words(sample: Value) -> Value:
        across, down, deep = sample[weights_end:][:3]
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
        """A vector of each of four corners, then their weights."""
        return fetch_quad(source, sample, address_of(sample, skip_bytes)) + sample[2:second_quad]

    @device
    def blend(fetched: Value) -> Value:
        weights = fetched[16:]
        early = weigh(fetched[0:16:4], weights), weigh(fetched[1:16:4], weights)
        return early + (weigh(fetched[2:16:4], weights), weigh(fetched[3:16:4], weights))  # noqa: RUF005

    @device
    def fetch_and_blend(source: Value, sample: Value, skip_bytes: Value) -> Value:
        """Eight corners would not fit in registers until the next step."""
        _, _, deep = apart_of(sample)
        near = blend(fetch(source, sample, skip_bytes))
        behind = ptx.mad_wide(deep, source.step_bytes.z, address_of(sample, skip_bytes))
        far = blend(fetch_quad(source, sample, behind) + sample[second_quad:weights_end])
        return add(near[0], far[0]), add(near[1], far[1]), add(near[2], far[2]), add(near[3], far[3])

    if axes == 3:
        return SamplerCode((axes + 1, sample_words, 4), anchor, request, resolve, fetch_and_blend, elements.unchanged)
    return SamplerCode((axes + 1, sample_words, 16 + quad_words), anchor, request, resolve, fetch, blend)
