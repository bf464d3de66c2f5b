"""The deformed sampler of the fused kernel: an interpolated sample at a tap moved by an offset, times a mask."""

import math

from numba import float32, int32, uint32

from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers.indexing import divide, is_below, locate_slot
from numbadcn.cuda.kernels.samplers.placement import item_row, place_strided
from numbadcn.cuda.kernels.samplers.protocol import SamplerCode, keep
from numbadcn.cuda.records.forward import Sampler
from numbadcn.cuda.records.indexing import VECTOR_BYTES


@device
def straddle(tap: Value, move: Value, size: Value) -> Value:
    """Along one axis, the pixels around `tap + move`.

    Returns whether the sample touches the image, the first pixel inside it, whether a second one
    follows, and the two weights. A pixel outside the image has no weight.
    """
    whole = float32(math.floor(move))
    fraction = move - whole  # from the move alone, so it keeps its bits at any coordinate
    low = int32(tap + ptx.floor_or_far(move))  # if this wraps around, it is still far outside
    has_low, has_high = is_below(low, size), is_below(low + 1, size)
    touches = has_low | (has_high & (fraction > float32(0)))
    low_weight = float32(1) - fraction if has_low else float32(0)
    high_weight = fraction if has_high else float32(0)
    return touches, int32(max(low, int32(0))), int32(has_low & has_high), low_weight, high_weight


@device
def _anchor_image(source: Value, pixel: Value) -> Value:
    item, _, y, x = pixel
    return item, 0, y, x  # an image has one plane, and saying so spares a register


@device
def _anchor_volume(source: Value, pixel: Value) -> Value:
    return pixel


@device
def _item_strided(source: Value, pixel: Value) -> Value:
    """The item's address, its size, and the bytes of a step along each axis."""
    size, steps = source.size, source.step_bytes
    return source.image + pixel[0] * source.item_bytes, (size.z, size.y, size.x), (steps.z, steps.y, steps.x)


@device
def _anchor_ragged(source: Value, pixel: Value) -> Value:
    """The input item's first pixel, the output's (z, y, x), the input item's size, and the output's place."""
    item, out_first, within, out_height, out_width = pixel
    first, height, width = item_row(source.table, item)
    y = int32(ptx.quotient(within, out_width))
    out = int32(out_first), int32(within), int32(out_height * out_width)
    return int32(first), 0, y, int32(within - y * out_width), height, width, out


@device
def _item_ragged(source: Value, pixel: Value) -> Value:
    pixel_bytes = source.step_bytes.x
    return (
        ptx.mad_wide(pixel[0], pixel_bytes, source.image),
        (1, pixel[4], pixel[5]),
        (0, int32(pixel[5] * pixel_bytes), pixel_bytes),
    )


@device
def _place_ragged(array: Value, pixel: Value) -> Value:
    first, within, pixels = pixel[6]
    return array.start + first * array.item + within * array.x, pixels * array.x


_KINDS = {
    "image": (_anchor_image, _item_strided, place_strided),
    "volume": (_anchor_volume, _item_strided, place_strided),
    "ragged": (_anchor_ragged, _item_ragged, _place_ragged),
}


@device
def _only_plane(tap: Value, size: Value, requested: Value) -> Value:
    return True, 0, 0, float32(1), float32(0), False


@device
def _unmoved(tap: Value, size: Value, requested: Value) -> Value:
    return is_below(tap, size), int32(tap), 0, float32(1), float32(0), False


def _mover(index: int, dtype: str) -> Function:
    widen = elements.widen(dtype)

    @device
    def along(tap: Value, size: Value, requested: Value) -> Value:
        """What `straddle` gives, and whether the move is NaN."""
        move = widen(requested[index])
        return straddle(int32(tap), move, size) + (math.isnan(move),)  # noqa: RUF005

    return along


def build(dtype: str, sampler: Sampler) -> SamplerCode:
    """A sample is its first corner's address, then a weight for each corner. The address is a multiple of 16, so
    three of its bits say whether there are corners further along the moved axes, from the last. A missing corner
    repeats one that exists: no pixel is read that is not a corner, as it could be infinite.
    """
    slot_bytes, (offset_dtype, mask_dtype, logits, kind, moved) = sampler.slot_bytes, sampler.config
    (anchor, item_of, place), axes, masked, ragged = _KINDS[kind], len(moved), mask_dtype is not None, kind == "ragged"
    still = _unmoved if kind == "volume" else _only_plane
    along_z, along_y, along_x = (
        _mover(moved.index(axis), offset_dtype) if axis in moved else still for axis in range(3)
    )
    inner, middle, outer = (*moved[::-1], 3, 3)[:3]  # axis 3 stands for none
    many = slot_bytes == VECTOR_BYTES  # offsets, which would crowd the image out of L1
    load_offset, load_mask = (elements.load_bits(each or dtype, once=many) for each in (offset_dtype, mask_dtype))
    widen_mask, weigh, pair, add = (
        elements.widen(mask_dtype or dtype),
        elements.blend(dtype),
        elements.pack_pair(dtype),
        elements.add(dtype),
    )

    @device
    def pack_floats(a: Value, b: Value, c: Value, d: Value) -> Value:
        return ptx.float_bits(a), ptx.float_bits(b), ptx.float_bits(c), ptx.float_bits(d)

    @device
    def pack_halves(a: Value, b: Value, c: Value, d: Value) -> Value:
        return pair(a, b), pair(c, d)

    quad_words, pack_quad = (4, pack_floats) if dtype == "float32" else (2, pack_halves)
    far_words = 2 + quad_words  # where the weights of a second four corners start
    plain_words, extra_words = (
        far_words + quad_words * (axes == 3),
        int(ragged),
    )  # a ragged sample ends with its row's bytes
    sample_words, volume = plain_words + extra_words, kind == "volume"

    @device
    def request(source: Value, depth: Value, pixel: Value, group: Value, slot: Value) -> Value:
        tap, _, piece = locate_slot(depth, slot)
        offset_group = divide(int32(group * depth.group_pieces + piece), source.offset_group_pieces)[0]
        channel = int32(offset_group * depth.taps.value + tap)
        (offset_at, step), (mask_at, mask_step) = place(source.offset, pixel), place(source.mask, pixel)
        offset_at += axes * channel * step
        first = load_offset(offset_at)
        second, third = (
            load_offset(offset_at + step) if axes > 1 else first,
            load_offset(offset_at + 2 * step) if axes > 2 else first,
        )
        return (first, second, third)[:axes] + (load_mask(mask_at + channel * mask_step) if masked else first,)  # noqa: RUF005

    @device
    def weigh_quad(scale: Value, across: Value, down: Value) -> Value:
        upper, lower = down[3] * scale, down[4] * scale
        return pack_quad(upper * across[3], upper * across[4], lower * across[3], lower * across[4])

    @device
    def resolve(source: Value, depth: Value, pixel: Value, group: Value, slot: Value, requested: Value) -> Value:
        (item_at, size, steps), (number, tap, piece) = item_of(source, pixel), locate_slot(depth, slot)
        stride, padding, dilation = source.stride, source.padding, source.dilation
        tap_y = tap[1] if volume else divide(number, depth.kernel_width)[0]
        z = along_z(pixel[1] * stride.z - padding.z + tap[0] * dilation.z, size[0], requested)
        y = along_y(pixel[2] * stride.y - padding.y + tap_y * dilation.y, size[1], requested)
        x = along_x(pixel[3] * stride.x - padding.x + tap[2] * dilation.x, size[2], requested)
        found = z, y, x, _only_plane(0, 0, 0)
        across, down, deep = found[inner], found[middle], found[outer]

        scale = widen_mask(requested[axes]) if masked else float32(1)
        scale = elements.sigmoid(scale) if logits else scale
        if (z[5] | y[5] | x[5]) & (z[0] | z[5]) & (y[0] | y[5]) & (x[0] | x[5]):
            scale = float32(math.nan)
        weights = weigh_quad(scale * deep[3], across, down) + weigh_quad(scale * deep[4], across, down)

        corner = ptx.mad_wide(group * depth.group_pieces + piece, slot_bytes, item_at)
        corner = ptx.mad_wide(z[1], steps[0], corner) if volume else corner
        corner = ptx.mad_wide(x[1], steps[2], ptx.mad_wide(y[1], steps[1], corner))
        inside = z[0] & y[0] & x[0] & (int32(slot) < depth.slots)
        low, high = ptx.split_address(corner if inside else ptx.zeros())
        words = (uint32(low | across[2] | down[2] << 1 | deep[2] << 2 if inside else low), high) + weights  # noqa: RUF005
        return words[:plain_words] + (uint32(steps[1]),)[:extra_words]

    @device
    def fetch_quad(source: Value, sample: Value, top: Value) -> Value:
        row_bytes = int32(sample[-1]) if ragged else source.step_bytes.y
        steps, beside = (source.step_bytes.z, row_bytes, source.step_bytes.x, int32(0)), sample[0] & 1
        bottom = ptx.mad_wide(sample[0] >> 1 & 1, steps[middle], top)
        upper = ptx.load_vector(top) + ptx.load_vector(ptx.mad_wide(beside, steps[inner], top))
        return upper + ptx.load_vector(bottom) + ptx.load_vector(ptx.mad_wide(beside, steps[inner], bottom))

    @device
    def fetch(source: Value, sample: Value, skip_bytes: Value) -> Value:
        top = ptx.join_address(sample[0] & ~7, sample[1]) + uint32(skip_bytes)
        return fetch_quad(source, sample, top) + sample[2:far_words]

    @device
    def blend(fetched: Value) -> Value:
        weights = fetched[16:]
        early = weigh(fetched[0:16:4], weights), weigh(fetched[1:16:4], weights)
        return early + (weigh(fetched[2:16:4], weights), weigh(fetched[3:16:4], weights))  # noqa: RUF005

    @device
    def fetch_and_blend(source: Value, sample: Value, skip_bytes: Value) -> Value:
        """Eight corners would not fit in registers until the next step."""
        top = ptx.join_address(sample[0] & ~7, sample[1]) + uint32(skip_bytes)
        near = blend(fetch(source, sample, skip_bytes))
        far = blend(
            fetch_quad(source, sample, ptx.mad_wide(sample[0] >> 2 & 1, source.step_bytes.z, top)) + sample[far_words:]
        )
        return add(near[0], far[0]), add(near[1], far[1]), add(near[2], far[2]), add(near[3], far[3])

    if axes == 3:
        return SamplerCode((axes + 1, sample_words, 4), anchor, request, resolve, fetch_and_blend, keep)
    return SamplerCode((axes + 1, sample_words, 16 + quad_words), anchor, request, resolve, fetch, blend)
