"""The deformed sampler of the fused kernel: a bilinear sample at a tap moved by an offset, times a mask."""

import math

from numba import float32, int32, uint32

from numbadcn._geometry import SIDE_LIMIT
from numbadcn.cuda.kernels import elements, ptx
from numbadcn.cuda.kernels.indexing import divide, locate_slot, pixel_address
from numbadcn.cuda.kernels.lowering import Value, device
from numbadcn.cuda.kernels.sampling import SamplerCode
from numbadcn.cuda.records import Sampler


@device
def straddle(tap: Value, move: Value, size: Value) -> Value:
    """Along one axis, the pixels around `tap + move`.

    Returns whether the sample touches the image, the first pixel inside it, whether a second one
    follows, and the two weights. A pixel outside the image has no weight.
    """
    move = min(float32(SIDE_LIMIT), max(float32(-SIDE_LIMIT), move))  # NaN goes far outside
    whole = float32(math.floor(move))
    fraction = move - whole  # from the move alone, so it keeps its bits at any coordinate
    low = int32(tap + int32(whole))
    has_low, has_high = (low >= 0) & (low < size), (low >= -1) & (low < int32(size - 1))
    touches = has_low | (has_high & (fraction > float32(0)))
    low_weight = float32(1) - fraction if has_low else float32(0)
    high_weight = fraction if has_high else float32(0)
    return touches, int32(max(low, int32(0))), int32(has_low & has_high), low_weight, high_weight


@device
def anchor(source: Value, pixel: Value) -> Value:
    item, _, y, x = pixel
    return item, 0, y, x  # an image has one plane, and saying so spares a register


def build(dtype: str, sampler: Sampler) -> SamplerCode:
    """A sample is its first corner's address, then four weights. The address is a multiple of 16, so
    two of its bits say whether there are corners to the right and below. A missing corner repeats
    one that exists: no pixel is read that is not a corner, as it could be infinite.
    """
    slot_bytes, offset_dtype, mask_dtype, logits = sampler.slot_bytes, *sampler.config
    masked = mask_dtype is not None
    load_offset, widen_offset = elements.load_bits(offset_dtype), elements.widen(offset_dtype)
    load_mask, widen_mask = elements.load_bits(mask_dtype or dtype), elements.widen(mask_dtype or dtype)
    weigh, pair = elements.blend(dtype), elements.pack_pair(dtype)

    @device
    def pack_floats(a: Value, b: Value, c: Value, d: Value) -> Value:
        return ptx.float_bits(a), ptx.float_bits(b), ptx.float_bits(c), ptx.float_bits(d)

    @device
    def pack_halves(a: Value, b: Value, c: Value, d: Value) -> Value:
        return pair(a, b), pair(c, d)

    weight_words, pack_weights = (4, pack_floats) if dtype == "float32" else (2, pack_halves)

    @device
    def request(source: Value, depth: Value, pixel: Value, group: Value, slot: Value) -> Value:
        tap, _, piece = locate_slot(depth, slot)
        offset_group = divide(int32(group * depth.group_pieces + piece), source.offset_group_pieces)[0]
        channel = int32(offset_group * depth.taps.value + tap)
        dy_at = pixel_address(source.offset, pixel) + 2 * channel * source.offset.channel
        dy, dx = load_offset(dy_at), load_offset(dy_at + source.offset.channel)
        return (dy, dx, load_mask(pixel_address(source.mask, pixel) + channel * source.mask.channel) if masked else dy)

    @device
    def resolve(source: Value, depth: Value, pixel: Value, group: Value, slot: Value, requested: Value) -> Value:
        item, _, y, x = pixel
        tap, _, piece = locate_slot(depth, slot)
        tap_y, tap_x = divide(tap, depth.kernel_width)
        dy, dx = widen_offset(requested[0]), widen_offset(requested[1])
        plain_y = int32(y * source.stride_y - source.padding_y + tap_y * source.dilation_y)
        plain_x = int32(x * source.stride_x - source.padding_x + tap_x * source.dilation_x)
        touches_y, top, below, top_weight, bottom_weight = straddle(plain_y, dy, source.height)
        touches_x, left, beside, left_weight, right_weight = straddle(plain_x, dx, source.width)

        scale = widen_mask(requested[2]) if masked else float32(1)
        scale = elements.sigmoid(scale) if logits else scale
        if (math.isnan(dy) & (touches_x | math.isnan(dx))) | (math.isnan(dx) & touches_y):
            scale = float32(math.nan)
        upper, lower = top_weight * scale, bottom_weight * scale
        weights = pack_weights(upper * left_weight, upper * right_weight, lower * left_weight, lower * right_weight)

        channels = ptx.mad_wide(group * depth.group_pieces + piece, slot_bytes, source.image + item * source.item_bytes)
        corner = ptx.mad_wide(left, source.pixel_bytes, ptx.mad_wide(top, source.row_bytes, channels))
        inside = touches_y & touches_x & (int32(slot) < depth.slots)
        low, high = ptx.split_address(corner if inside else ptx.zeros())
        return (uint32(low | beside | below << 1 if inside else low), high) + weights  # noqa: RUF005

    @device
    def fetch(source: Value, sample: Value, skip_bytes: Value) -> Value:
        beside, below = sample[0] & 1, sample[0] >> 1 & 1
        top = ptx.join_address(sample[0] & ~3, sample[1]) + uint32(skip_bytes)
        bottom = ptx.mad_wide(below, source.row_bytes, top)
        upper = ptx.load_chunk(top) + ptx.load_chunk(ptx.mad_wide(beside, source.pixel_bytes, top))
        lower = ptx.load_chunk(bottom) + ptx.load_chunk(ptx.mad_wide(beside, source.pixel_bytes, bottom))
        return upper + lower + sample[2:]

    @device
    def blend(fetched: Value) -> Value:
        weights = fetched[16:]
        early = weigh(fetched[0:16:4], weights), weigh(fetched[1:16:4], weights)
        return early + (weigh(fetched[2:16:4], weights), weigh(fetched[3:16:4], weights))  # noqa: RUF005

    return SamplerCode((3, 2 + weight_words, 16 + weight_words), anchor, request, resolve, fetch, blend)
