"""Plans the fused path: pack the weights, re-lay the image if need be, convolve, and add up shared sums."""

import math

from numbadcn._geometry import ceil_div
from numbadcn.cuda import tiling
from numbadcn.cuda.channels import Channels
from numbadcn.cuda.finishing import describe_output, finish_sums
from numbadcn.cuda.program import SCRATCH_LIMIT, Convolution, Kernel, Launch, Matmul, Program, Scratch, View
from numbadcn.cuda.records import (
    CHUNK_BYTES,
    OCTET,
    STEP_BYTES,
    STRIP_WIDTH,
    Depth,
    Divisor,
    PackShape,
    Panels,
    Pixels,
    Sampling,
    Strided,
    Sums,
    Tile,
)

_INDEX_LIMIT = 2**31 - 2**16  # kernels count in 32 bits, and run a little past the end


def _pack_weights(weight: View, channels: Channels, tile: Tile, panels: Panels, depth: Depth, groups: int) -> Launch:
    dense = weight.dtype == tile.dtype and weight.has_whole_chunks(channels.unit)
    row_chunks = panels.steps * STEP_BYTES // CHUNK_BYTES
    slot_chunks, group_filters = channels.slot_bytes // CHUNK_BYTES, weight.shape[0] // groups
    shape = PackShape(Divisor.of(row_chunks), Divisor.of(slot_chunks), Divisor.of(tile.filters), group_filters)
    kernel = Kernel("pack_weights", (weight.dtype, tile.dtype, tile.split, dense))
    grid = ceil_div(panels.total.value * tile.filters * row_chunks, 256), 1
    return Launch(kernel, grid, (256, 1), (Strided.of(weight), panels, depth, channels.units, shape))


def plan(convolution: Convolution, sampling: Sampling, unit: int, instruction: str) -> Program | None:
    """The program, or `None` if one item or the weights would break the limits on scratch or indices."""
    card, window, product, image, weight, _, output = convolution
    (batch, _, height, width), dtype, groups = output.shape, image.dtype, product.groups
    channels, group_filters = Channels.of(image, unit), product.filters // groups
    pieces, group_pieces = channels.pieces(image.shape[1]), channels.pieces(weight.shape[1])
    fill_a_line = (
        count for count in range(STEP_BYTES // channels.slot_bytes, group_pieces) if group_pieces % count == 0
    )
    depth = Depth.of(window, group_pieces, next(fill_a_line, group_pieces))
    steps = ceil_div(depth.slots * channels.slot_bytes, STEP_BYTES)
    split = dtype == "float32" and product.precision != "tf32"
    work = tiling.Work(dtype, split, batch * height * width, groups, group_filters, steps, channels.slot_bytes)
    tile, parts = tiling.choose(card, instruction, work)
    block_steps, per_group = ceil_div(steps, parts), ceil_div(group_filters, tile.filters)
    parts, panel_count = ceil_div(steps, block_steps), groups * per_group

    scratch = Scratch()
    packed_bytes, sum_bytes = panel_count * steps * tile.stage_bytes, panel_count * tile.filters * 4
    panels = Panels(scratch.take(packed_bytes), Divisor.of(panel_count), Divisor.of(per_group), steps, block_steps)
    part_bytes = work.pixels * sum_bytes if parts > 1 else 0
    sums = Sums(scratch.take(parts * part_bytes), parts, part_bytes, sum_bytes, 4)

    # A large batch goes in slices, so that the copy of the image and every index stay within bounds.
    pixel_bytes = 0 if channels.in_place else pieces * channels.slot_bytes
    row_bytes, copy_bytes = window.size[1] * pixel_bytes, math.prod(window.size) * pixel_bytes
    room = SCRATCH_LIMIT + weight.nbytes - scratch.nbytes
    item_indices = max(height * width * ceil_div(panel_count, 16), copy_bytes // CHUNK_BYTES)
    too_long = max(item_indices, packed_bytes // CHUNK_BYTES, row_bytes) > _INDEX_LIMIT
    if too_long or room < max(copy_bytes - image.nbytes // batch, 0):
        return None
    slice_items = max(min(batch, _INDEX_LIMIT // item_indices, room // copy_bytes if copy_bytes else batch), 1)
    copy_at = scratch.take(slice_items * copy_bytes)

    launches: list[Launch | Matmul] = [_pack_weights(weight, channels, tile, panels, depth, groups)]
    for first in range(0, batch, slice_items):
        items = range(first, min(first + slice_items, batch))
        readable = image[items,]
        if not channels.in_place:
            readable = View(copy_at, readable.shape, (copy_bytes, image.item_bytes, row_bytes, pixel_bytes), dtype)
        if copy_bytes:
            launches.append(channels.pack_image(image[items,], readable, card))
        pixels = Pixels.of(len(items), height, width, min(STRIP_WIDTH, width))
        ending, target = describe_output(convolution, output[items,], groups)
        config = tile, sampling.sampler(channels.slot_bytes), ending
        kernel = Kernel("fused", config, (tile.threads, tile.blocks), tile.shared_bytes)
        grid = ceil_div(pixels.total, tile.pixels) * panel_count, parts
        arguments = sampling.source(items, readable, pieces), depth, pixels, panels, target, sums
        launches.append(Launch(kernel, grid, (tile.threads, 1), arguments))
        if parts > 1:
            launches.append(
                finish_sums(sums, "fused", pixels, ending, target, groups, per_group * tile.filters // OCTET)
            )
    return Program("fused", instruction, launches, scratch.nbytes, tiling.nanoseconds(card, work, tile, parts))
