"""Pools boxes, forward and backward. Only the GPU knows how many samples a bin has, so a warp loops over them."""

import math
from typing import Any, NamedTuple

import numba
from numba import cuda, float64, int32, int64, uint32

from numbadcn.core.specs import ITEM_BYTES, sum_type
from numbadcn.cuda.kernels.backward import totals
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row
from numbadcn.cuda.kernels.samplers import rule
from numbadcn.cuda.kernels.samplers.teams import summer
from numbadcn.cuda.records.backward import Accumulation, Corners
from numbadcn.sampling.boxes import BinSamples


class _Bin(NamedTuple):
    first_pixel: Any  # of its item
    down: Any  # `BinSamples`, as is the next
    across: Any
    total: Any  # of its samples


def _sample_finder(config: Corners, sensitive: bool) -> tuple[Function, Function]:
    """Return `find_bin(bins, box, class, part, bin)`, and `find_sample(bins, found bin, sample's number)`."""
    (along, place), locate = rule.bin_finders(sensitive), rule.locator(config, True)
    real, load_box = getattr(numba, sum_type(config.dtype)), elements.load(str(config.mask_dtype), "float64")
    load_offset = elements.load(config.offset_dtype or "float32", "float64")

    @device
    def find_bin(bins: Value, box: Value, own: Value, part: Value, index: Value) -> Value:
        rois, offset, size, dx, dy = bins.rois, bins.offset, bins.size, float64(0), float64(0)
        numbers = cuda.local.array(5, float64)
        for field in range(5):
            numbers[field] = load_box(rois.start + box * rois.item + field * rois.channel)
        if offset.start:
            at = offset.start + box * offset.item + 2 * own * offset.channel + part[0] * offset.y + part[1] * offset.x
            dx, dy = float64(load_offset(at)), float64(load_offset(at + offset.channel))
        options = bins.samples, ptx.bits_double(bins.spatial_scale_bits), ptx.bits_double(bins.offset_scale_bits)
        down = along(numbers[2], numbers[4], dy, index[0], bins.bins.y, size.y, *options)
        across = along(numbers[1], numbers[3], dx, index[1], bins.bins.x, size.x, *options)
        exists = 0 <= numbers[0] < size.z
        down = down if exists else BinSamples(down.first, down.step, down.total, float64(math.nan), down.by_offset)
        first = int32(int32(numbers[0] if exists else 0.0) * size.y * size.x)
        return _Bin(first, down, across, int64(down.total * across.total) if exists else int64(0))

    @device
    def find_sample(bins: Value, found: Value, number: Value) -> Value:
        """Return a sample's cell as words, and its fractions. The last word says if it has slopes along y and x."""
        down, across, still = found.down, found.across, (0, 0, 0)
        row = float64(math.floor((number + 0.5) / across.total))
        y, dy = place(down.first, down.step, row, bins.size.y)
        x, dx = place(across.first, across.step, number - row * across.total, bins.size.x)
        origins, size = (int32(0), int32(y), int32(x)), (int32(1), bins.size.y, bins.size.x)
        cell, _, fractions, _, _ = locate(
            0, found.first_pixel, still, still, still, 1, origins, size, (real(dy), real(dx))
        )
        slopes = int32((dy != 0) + 2 * (dx != 0)) if sensitive else int32(3)
        return (cell.first, cell.steps[1], cell.steps[2], slopes), fractions

    return find_bin, find_sample


def build(
    config: Corners, sensitive: bool, width: int, reads: bool, slopes: bool, sums: Accumulation | None
) -> Function:
    """Return the `pool_bins` kernel, in which a lane takes `width` channels.

    The backward pass finds the offsets' `slopes`, and adds to the input's `sums`. The kernel `reads` the input unless
    it only does the last. The boxes have the type of `config`'s mask.
    """
    kind = sum_type(config.dtype)
    size = ITEM_BYTES[config.dtype]
    is_forward = not (slopes or sums)
    scatters = bool(sums)
    real, (find_bin, find_sample) = getattr(numba, kind), _sample_finder(config, sensitive)
    weights_of, slopes_of, take = rule.weigher(config), rule.differentiator(config), table_row(4)
    (fetch, unpack), shuffle, butterfly = adjacent.reader(config.dtype, width), ptx.shuffle(4), ptx.butterfly(kind)
    warp_total = summer(kind, range(5))
    add = totals.build(sums or Accumulation(kind, 1, True, 0)).add
    load, store = elements.load(config.dtype, kind), elements.store(config.dtype)
    store_slope = elements.store(config.offset_dtype or "float32")

    @device
    def take_sample(arrays: Value, channel: Value, words: Value, fractions: Value, own: Value, found: Value) -> None:
        """Pool one sample, or work out its gradients.

        `own` has the lane's channels of the result, or of its gradient. `found` has its part of the slopes.
        """
        (image, gradient, lot), weights, dots = arrays, cuda.local.array(4, real), cuda.local.array(4, real)
        fetched = cuda.local.array(16, uint32)
        values = cuda.local.array(width, real)
        pixels = cuda.local.array(4, int32)
        put(weights, 0, weights_of(0, real(1), fractions))
        for corner in range(4):
            pixels[corner] = int32(words[0]) + (corner >> 1) * int32(words[1]) + (corner & 1) * int32(words[2])
            if reads:
                address = ptx.mad_wide(pixels[corner], image.pixel_bytes, image.start + channel * size)
                put(fetched, 4 * corner, fetch(address, True))
        for corner in range(4 if scatters else 0):
            for index in range(width):
                values[index] = weights[corner] * own[index]
            add(gradient, pixels[corner], channel, values, 0, lot == corner)
        for corner in range(4 if reads else 0):
            unpack(values, take(fetched, corner))
            dots[corner] = 0
            for index in range(width):
                if is_forward:
                    own[index] += weights[corner] * values[index]
                else:
                    dots[corner] += own[index] * values[index]
        if slopes:
            _, by_y, by_x = slopes_of(fractions, dots)
            found[0] += by_x if words[3] & 2 else real(0)
            found[1] += by_y if words[3] & 1 else real(0)

    @device
    def take_bin(
        bins: Value, arrays: Value, found: Value, channel: Value, pooled_at: Value, total_slopes: Value
    ) -> None:
        """Go through a bin's samples, of which each lane finds one. A lane with no channels has no `pooled_at`."""
        lane, share = int32(cuda.threadIdx.x & 31), real(found.down.share * found.across.share)
        own = cuda.local.array(width, real)
        pooled = cuda.local.array(width, real)
        own_slopes = cuda.local.array(2, real)
        for index in range(width):
            pooled[index] = own[index] = 0
            if pooled_at and not is_forward:
                own[index] = share * load(pooled_at + index * bins.pooled.channel)
        warps_at = pooled_at - lane * width * bins.pooled.channel  # the same in every lane, so that they draw one lot
        for first in range(0, found.total, 32):
            words, (down, across) = find_sample(bins, found, min(first + lane, found.total - 1))
            own_slopes[0] = own_slopes[1] = 0
            for owner in range(min(found.total - first, 32)):
                shared = shuffle(words, owner)
                fractions = (butterfly(down, owner ^ lane), butterfly(across, owner ^ lane))
                if pooled_at:
                    lot = totals.draw_lot(arrays[1], warps_at + (first + owner << 24)) if scatters else -1
                    take_sample((arrays[0], arrays[1], lot), channel, shared, fractions, own, own_slopes)
            for index in range(width if is_forward else 0):  # so that a large bin keeps its accuracy
                pooled[index], own[index] = pooled[index] + own[index], 0
            total_slopes[0] += own_slopes[0] * real(found.across.by_offset)
            total_slopes[1] += own_slopes[1] * real(found.down.by_offset)
        if share != share:
            total_slopes[0] = total_slopes[1] = share
        if is_forward and pooled_at:
            for index in range(width):
                store(pooled_at + index * bins.pooled.channel, pooled[index] * share)

    @device
    def first_bin(part: Value, parts: Value, bins: Value) -> Value:
        return part if parts == bins else int32((int64(part) * bins + parts - 1) // parts)

    def pool_bins(bins: Value, image: Value, gradient: Value, grad_offset: Value) -> None:
        """Pool all boxes, or work out their gradients. A warp takes the bins of one part, which share an offset."""
        task = int32(cuda.blockIdx.x * (cuda.blockDim.x >> 5) + (cuda.threadIdx.x >> 5))
        lane = int32(cuda.threadIdx.x & 31)
        if task >= bins.tasks:
            return
        parts, sides, maps, pooled = bins.parts, bins.bins, bins.maps, bins.pooled
        row = int32(ptx.quotient(task, parts.x))
        plane = int32(ptx.quotient(row, parts.y))
        box = int32(ptx.quotient(plane, parts.z))
        own, y, x = int32(plane - box * parts.z), int32(row - plane * parts.y), int32(task - row * parts.x)
        arrays, total_slopes = (image, gradient), cuda.local.array(2, real)
        total_slopes[0] = total_slopes[1] = 0

        for i in range(first_bin(y, parts.y, sides.y), first_bin(int32(y + 1), parts.y, sides.y)):
            for j in range(first_bin(x, parts.x, sides.x), first_bin(int32(x + 1), parts.x, sides.x)):
                found = find_bin(bins, box, own, (y, x), (i, j))
                own_map = i * maps.y // sides.y * maps.x + j * maps.x // sides.x if sensitive else 0
                for skipped in range(0, bins.channels, 32 * width):
                    channel = int32(own * bins.channels + skipped + lane * width)
                    at = pooled.start + box * pooled.item + channel * pooled.channel + i * pooled.y + j * pooled.x
                    at = at if skipped + lane * width < bins.channels else 0
                    take_bin(bins, arrays, found, int32(channel * maps.z + own_map), at, total_slopes)

        for axis in range(2 if slopes else 0):
            total = warp_total(total_slopes[axis])
            at = grad_offset.start + box * grad_offset.item + y * grad_offset.y + x * grad_offset.x
            if lane == 0:
                store_slope(at + (2 * own + axis) * grad_offset.channel, total)

    return pool_bins
