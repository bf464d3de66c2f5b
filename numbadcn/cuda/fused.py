"""Plans the fused path: pack the weights, re-lay the image if need be, convolve, and add up shared sums."""

import math

from numbadcn._geometry import ceil_div
from numbadcn._problem import Spec
from numbadcn.cuda import tiling
from numbadcn.cuda.channels import Channels
from numbadcn.cuda.finishing import describe_output, finish_sums
from numbadcn.cuda.program import (
    INDEX_LIMIT,
    SCRATCH_LIMIT,
    Convolution,
    Kernel,
    Launch,
    Matmul,
    PhasedView,
    Program,
    Scratch,
    View,
)
from numbadcn.cuda.records import (
    CHUNK_BYTES,
    OCTET,
    STEP_BYTES,
    Depth,
    Divisor,
    PackShape,
    Panels,
    Phases,
    Sampling,
    Strided,
    Sums,
    Tile,
    number_pixels,
)

NEEDS = "each image and the weights to fit the limit on scratch"


def _pack_weights(convolution: Convolution, channels: Channels, tile: Tile, panels: Panels, depth: Depth) -> Launch:
    weight, output = convolution.weight.first(), convolution.output
    phase_bytes = output.whole.weight.used_strides[3:] if isinstance(output, PhasedView) else (0, 0, 0)
    group_bytes, phases = convolution.weight.used_strides[0], Phases.of(output, weight.shape[0])
    dense = weight.dtype == tile.dtype and weight.has_whole_chunks(channels.unit)
    dense = dense and math.gcd(CHUNK_BYTES, group_bytes, *phase_bytes) == CHUNK_BYTES
    row_chunks = panels.steps * STEP_BYTES // CHUNK_BYTES
    sizes = Divisor.of(row_chunks), Divisor.of(channels.slot_bytes // CHUNK_BYTES), Divisor.of(tile.filters)
    shape = PackShape(*sizes, weight.shape[0], group_bytes, phases, phase_bytes)
    kernel = Kernel("pack_weights", (weight.dtype, tile.dtype, tile.split, dense, phases.total > 1))
    grid = ceil_div(panels.total.value * tile.filters * row_chunks, 256), 1
    arguments = Strided.of(weight), panels._replace(block_steps=0), depth, channels.units, shape
    nbytes = panels.total.value * panels.steps * tile.stage_bytes
    return Launch(kernel, grid, (256, 1), arguments, nbytes)


def plan(convolution: Convolution, sampling: Sampling, unit: int, instruction: str) -> Program | None:
    """The program, or `None` if the problem is not what this path `NEEDS`."""
    card, window, product, image, weight, _, output = convolution
    batch, dtype, groups = output.shape[0], image.dtype, product.groups
    channels, phases = (
        Channels.of(image, unit, sampling.corners, window.taps),
        Phases.of(output, product.filters // groups),
    )
    group_filters = phases.total * phases.filters.value
    pieces, group_pieces = channels.pieces(image.shape[1]), channels.pieces(weight.shape[2])
    fill_a_line = (
        count for count in range(STEP_BYTES // channels.slot_bytes, group_pieces) if group_pieces % count == 0
    )
    depth = Depth.of(window, group_pieces, next(fill_a_line, group_pieces))
    steps = ceil_div(depth.slots * channels.slot_bytes, STEP_BYTES)
    split = dtype == "float32" and product.precision != "tf32"
    work = tiling.Work(dtype, split, output.pixels, groups, group_filters, steps, channels.slot_bytes, sampling.corners)
    tile, parts = tiling.choose(card, instruction, work)
    block_steps, per_group = ceil_div(steps, parts), ceil_div(group_filters, tile.filters)
    parts, panel_count = ceil_div(steps, block_steps), groups * per_group

    packed_bytes, sum_bytes = panel_count * steps * tile.stage_bytes, panel_count * tile.filters * 4
    part_bytes = work.pixels * sum_bytes if parts > 1 else 0

    # A large batch goes in slices, so that the copy of the image and every index stay within bounds.
    padded = 0 if channels.in_place else pieces * channels.slot_bytes // image.item_bytes
    copy = Spec.dense((1, padded, *image.shape[2:]), dtype, channels_last=True)
    copy_bytes, room = copy.nbytes, SCRATCH_LIMIT + weight.nbytes - packed_bytes - parts * part_bytes
    item_indices = max(output.pixels // batch * ceil_div(panel_count, 16), copy_bytes // CHUNK_BYTES)
    longest_step = View.of(image.start, copy).longest_step if copy_bytes else 0
    too_long = max(item_indices, packed_bytes // CHUNK_BYTES, longest_step) > INDEX_LIMIT
    if too_long or room < max(copy_bytes - image.nbytes // batch, 0):
        return None
    slice_items = max(min(batch, INDEX_LIMIT // item_indices, room // copy_bytes if copy_bytes else batch), 1)

    scratch = Scratch()
    copy_at = scratch.take(slice_items * copy_bytes)  # first, where the next part of a problem will look for it
    panels = Panels(
        scratch.take(packed_bytes, packed=True), Divisor.of(panel_count), Divisor.of(per_group), steps, block_steps
    )
    sums = Sums(scratch.take(parts * part_bytes), parts, part_bytes, sum_bytes, 4)

    launches: list[Launch | Matmul] = [_pack_weights(convolution, channels, tile, panels, depth)]
    for first in range(0, batch, slice_items):
        items = range(first, min(first + slice_items, batch))
        readable = image[items,]
        if not channels.in_place:
            readable = View(copy_at, readable.shape, copy.byte_strides, dtype)
        if copy_bytes:
            launches.append(channels.pack_image(image[items,], readable, card))
        ending, target = describe_output(*convolution.finish, output[items,], groups)
        in_rows = sampling.corners == 1 and (ending.planar or channels.planar)  # long runs gain more than patches
        pixels = number_pixels(output[items,], in_strips=not in_rows)
        config = tile, sampling.sampler(channels.slot_bytes, channels.planar), ending
        kernel = Kernel("fused", config, (tile.threads, tile.blocks), tile.shared_bytes)
        grid = ceil_div(pixels.total, tile.pixels) * panel_count, parts
        arguments = sampling.source(items, readable, pieces), depth, pixels, panels, target, sums
        launches.append(Launch(kernel, grid, (tile.threads, 1), arguments))
        if parts > 1:
            launches.append(
                finish_sums(sums, "fused", pixels, ending, target, groups, per_group * tile.filters // OCTET)
            )
    nanoseconds = tiling.nanoseconds(card, work, tile, parts) + (0 if product.stored else tiling.packing(card, work))
    return Program("fused", instruction, launches, scratch.nbytes, nanoseconds)
