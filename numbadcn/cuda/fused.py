"""Plans the fused path: pack the weights, re-lay the image if need be, convolve, and add up shared sums."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numbadcn._geometry import Window, ceil_div, round_up
from numbadcn._problem import ITEM_BYTES, Product, Spec
from numbadcn.cuda import tiling
from numbadcn.cuda.finishing import describe_output, finish_sums
from numbadcn.cuda.program import SCRATCH_LIMIT, Card, Kernel, Launch, Matmul, Pointer, Program, Scratch, View
from numbadcn.cuda.records import (
    CHUNK_BYTES,
    OCTET,
    STEP_BYTES,
    STRIP_WIDTH,
    ZERO_BYTES,
    Depth,
    Divisor,
    PackShape,
    Panels,
    Pixels,
    Sampler,
    Strided,
    Sums,
    Tile,
    Units,
)

_INDEX_LIMIT = 2**31 - 2**16  # kernels count in 32 bits, and run a little past the end


class Channels(NamedTuple):
    """How the fused kernel sees an image's channels."""

    in_place: bool  # the image is read as it is, with no copy
    unit: int  # channels that share both a weight group and a place to sample
    unit_bytes: int  # with padding
    slot_bytes: int

    @property
    def units(self) -> Units:
        return Units(self.unit, Divisor.of(self.unit_bytes // CHUNK_BYTES))

    def pieces(self, channels: int) -> int:
        return channels // self.unit * self.unit_bytes // self.slot_bytes


def _has_whole_chunks(array: Spec, unit: int) -> bool:
    """Whether channels can be loaded 16 bytes at a time."""
    steps = [array.byte_strides[axis] for axis in (0, 2, 3) if array.shape[axis] > 1]
    sizes = [unit * ITEM_BYTES[array.dtype], *steps]
    return array.aligned and array.strides[1] == 1 and all(size % CHUNK_BYTES == 0 for size in sizes)


def arrange_channels(image: Spec, unit: int) -> Channels:
    """Take the widest slots that divide a unit or, if it is copied anyway, the cheapest padding."""
    nbytes = unit * ITEM_BYTES[image.dtype]
    in_place = _has_whole_chunks(image, unit) and all(abs(step) < 2**31 for step in image.byte_strides[2:])
    slots = [slot for slot in tiling.GATHER_NS if not in_place or nbytes % slot == 0]
    slot_bytes = min(slots, key=lambda slot: round_up(nbytes, slot) * (tiling.GATHER_NS[slot] + 60))
    return Channels(in_place, unit, round_up(nbytes, slot_bytes), slot_bytes)


def _order_depth(window: Window, pieces: int, slot_bytes: int) -> Depth:
    fills_line = (count for count in range(STEP_BYTES // slot_bytes, pieces) if pieces % count == 0)
    sizes = next(fills_line, pieces), window.taps, window.kernel[1]
    line_pieces, taps, kernel_width = map(Divisor.of, sizes)
    return Depth(pieces * window.taps, line_pieces, taps, kernel_width, pieces)


def _pack_weights(
    weight: View,
    spec: Spec,
    channels: Channels,
    tile: Tile,
    panels: Panels,
    zeros: Pointer,
    depth: Depth,
    group_filters: int,
) -> Launch:
    dense = weight.dtype == tile.dtype and _has_whole_chunks(spec, channels.unit)
    row_chunks = panels.steps * STEP_BYTES // CHUNK_BYTES
    slot_chunks = channels.slot_bytes // CHUNK_BYTES
    shape = PackShape(Divisor.of(row_chunks), Divisor.of(slot_chunks), Divisor.of(tile.filters), group_filters)
    kernel = Kernel("pack_weights", (weight.dtype, tile.dtype, tile.split, dense))
    grid = ceil_div(panels.total.value * tile.filters * row_chunks, 256), 1
    return Launch(kernel, grid, (256, 1), (Strided.of(weight), panels, zeros, depth, channels.units, shape))


def _pack_image(image: View, packed: View, channels: Channels, card: Card) -> Launch:
    items, _, height, width = image.shape
    pixels, chunks = Pixels.of(items, height, width, width), packed.byte_strides[3] // CHUNK_BYTES
    lanes = min(chunks, 2)
    rows = ceil_div(pixels.total, 256 // lanes)
    columns = min(ceil_div(16 * card.multiprocessors, rows), ceil_div(chunks, lanes))
    arguments = Strided.of(image), packed.start, pixels, channels.units, chunks, Divisor.of(columns)
    return Launch(Kernel("pack_image", (image.dtype,)), (rows * columns, 1), (lanes, 256 // lanes), arguments)


def plan(
    sampler: Sampler,
    source: Callable[[range, View, Pointer], Any],
    channels: Channels,
    window: Window,
    product: Product,
    views: tuple[View, View, View | None, View],
    weight_spec: Spec,
    card: Card,
    instruction: str,
) -> Program | None:
    """The program, or `None` if one item or the weights would break the limits on scratch or indices.

    `views` are the image, weight, bias and output. `source(items, image, zeros)` gives the sampler's
    argument for some items of the batch, whose channels-last image is `image`.
    """
    image, weight, bias, output = views
    batch, dtype, groups = image.shape[0], image.dtype, product.groups
    item_bytes, group_filters = ITEM_BYTES[dtype], product.filters // groups
    depth = _order_depth(window, channels.pieces(weight.shape[1]), channels.slot_bytes)
    steps = ceil_div(depth.slots * channels.slot_bytes, STEP_BYTES)
    height, width = window.out_size
    item_pixels = height * width
    split = dtype == "float32" and product.precision != "tf32"
    work = tiling.Work(dtype, split, batch * item_pixels, groups, group_filters, steps, channels.slot_bytes)
    tile, parts = tiling.choose(card, instruction, work)
    block_steps, per_group = ceil_div(steps, parts), ceil_div(group_filters, tile.filters)
    parts, padded_filters = ceil_div(steps, block_steps), groups * per_group * tile.filters

    scratch = Scratch()
    zeros = scratch.take(ZERO_BYTES)
    packed_bytes = groups * per_group * steps * tile.stage_bytes
    panels = Panels(
        scratch.take(packed_bytes), Divisor.of(groups * per_group), Divisor.of(per_group), steps, block_steps
    )
    part_bytes = batch * item_pixels * padded_filters * 4 if parts > 1 else 0
    sums = Sums(scratch.take(parts * part_bytes), parts, part_bytes, padded_filters * 4, 4)

    # A large batch goes in slices, so that the copy of the image and every index stay within bounds.
    pixel_bytes = channels.pieces(image.shape[1]) * channels.slot_bytes
    copy_bytes = 0 if channels.in_place else math.prod(window.size) * pixel_bytes
    room = SCRATCH_LIMIT + math.prod(weight.shape) * item_bytes - scratch.nbytes
    largest_index = max(
        item_pixels * ceil_div(padded_filters, tile.pixels), math.prod(window.size) * (not channels.in_place)
    )
    too_long = max(largest_index, packed_bytes // CHUNK_BYTES, pixel_bytes * window.size[1] * bool(copy_bytes))
    if too_long > _INDEX_LIMIT or room < max(copy_bytes - math.prod(image.shape[1:]) * item_bytes, 0):
        return None
    slice_items = max(min(batch, _INDEX_LIMIT // largest_index, room // copy_bytes if copy_bytes else batch), 1)
    copy_at = scratch.take(slice_items * copy_bytes)

    launches: list[Launch | Matmul] = []
    launches.append(_pack_weights(weight, weight_spec, channels, tile, panels, zeros, depth, group_filters))
    for first in range(0, batch, slice_items):
        items = range(first, min(first + slice_items, batch))
        readable = image[items, *map(range, image.shape[1:])]
        if copy_bytes:
            strides = copy_bytes, item_bytes, window.size[1] * pixel_bytes, pixel_bytes
            original, readable = readable, View(copy_at, readable.shape, strides, dtype)
            launches.append(_pack_image(original, readable, channels, card))
        pixels = Pixels.of(len(items), height, width, min(STRIP_WIDTH, width))
        ending, target = describe_output(
            output[items, *map(range, output.shape[1:])], groups, bias, product, fused=True
        )
        kernel = Kernel("fused", (tile, sampler, ending), (tile.threads, tile.blocks), tile.shared_bytes)
        grid = ceil_div(pixels.total, tile.pixels) * groups * per_group, parts
        arguments = source(items, readable, zeros), depth, pixels, panels, target, sums
        launches.append(Launch(kernel, grid, (tile.threads, 1), arguments))
        if parts > 1:
            launches.append(finish_sums(sums, pixels, ending, target, groups, per_group * tile.filters // OCTET, True))
    return Program("fused", instruction, launches, scratch.nbytes)
