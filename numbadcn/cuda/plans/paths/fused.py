"""Plans the fused path: pack the weights, repack the image if need be, convolve, and add up shared sums."""

import math

from numbadcn.core.geometry import ceil_div
from numbadcn.cuda.plans.finishing import describe_output, finish_sums
from numbadcn.cuda.plans.paths import tiling
from numbadcn.cuda.plans.paths.channels import Channels, Slices
from numbadcn.cuda.records.forward import FRAGMENT, STEP_BYTES, Depth, PackShape, Panels, Phases, Sampling, Sums, Tile
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Divisor, Strided, number_pixels
from numbadcn.cuda.runtime.program import (
    INDEX_LIMIT,
    SCRATCH_LIMIT,
    Convolution,
    Kernel,
    Launch,
    Matmul,
    PhasedView,
    Program,
    Scratch,
)

_MOST_LINE_PIECES = 4  # as many as one load takes; with more, far samples leave L1 before they meet
NEEDS = "each image and the weights to fit the limit on scratch"


def _pack_weights(convolution: Convolution, channels: Channels, tile: Tile, panels: Panels, depth: Depth) -> Launch:
    weight, output = convolution.weight.first(), convolution.output
    phase_bytes = output.whole.weight.used_strides[3:] if isinstance(output, PhasedView) else (0, 0, 0)
    group_bytes, phases = convolution.weight.used_strides[0], Phases.of(output, weight.shape[0])
    dense = weight.dtype == tile.dtype and weight.has_whole_vectors(channels.unit)
    dense = dense and math.gcd(VECTOR_BYTES, group_bytes, *phase_bytes) == VECTOR_BYTES
    row_vectors = panels.steps * STEP_BYTES // VECTOR_BYTES
    sizes = Divisor.of(row_vectors), Divisor.of(channels.slot_bytes // VECTOR_BYTES), Divisor.of(tile.filters)
    shape = PackShape(*sizes, weight.shape[0], group_bytes, phases, phase_bytes)
    kernel = Kernel("fused.pack_weights", (weight.dtype, tile.dtype, tile.split, dense, phases.total > 1))
    grid = ceil_div(panels.total.value * tile.filters * row_vectors, 256), 1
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
    together = min(STEP_BYTES // channels.slot_bytes, _MOST_LINE_PIECES)
    fill_a_line = (count for count in range(together, group_pieces) if group_pieces % count == 0)
    depth = Depth.of(window, group_pieces, next(fill_a_line, group_pieces))
    steps = ceil_div(depth.slots * channels.slot_bytes, STEP_BYTES)
    split = dtype == "float32" and product.precision != "tf32"
    samples = channels.slot_bytes, sampling.corners, image.pixels // batch
    work = tiling.Work(dtype, split, output.pixels, groups, group_filters, steps, *samples)
    tile, parts = tiling.choose(card, instruction, work)
    block_steps = ceil_div(steps, parts)
    per_group = ceil_div(group_filters, tile.filters)
    parts, panel_count = ceil_div(steps, block_steps), groups * per_group

    packed_bytes, sum_bytes = panel_count * steps * tile.stage_bytes, panel_count * tile.filters * 4
    part_bytes = work.pixels * sum_bytes if parts > 1 else 0

    room = SCRATCH_LIMIT + weight.nbytes - packed_bytes - parts * part_bytes
    slices = Slices(channels, image, output.pixels // batch * ceil_div(panel_count, 16), room)
    if not slices.fit or packed_bytes // VECTOR_BYTES > INDEX_LIMIT:
        return None

    scratch = Scratch()
    copy_at = scratch.take(slices.copy_bytes)  # first, where the next part of a problem will look for it
    panels = Panels(
        scratch.take(packed_bytes, packed=True), Divisor.of(panel_count), Divisor.of(per_group), steps, block_steps
    )
    sums = Sums(scratch.take(parts * part_bytes), parts, part_bytes, sum_bytes, 4)

    launches: list[Launch | Matmul] = [_pack_weights(convolution, channels, tile, panels, depth)]
    for items, readable in slices.read(copy_at, card, launches):
        finishing, target = describe_output(*convolution.finish, output[items,], groups)
        in_rows = sampling.corners == 1 and (finishing.planar or channels.planar)  # long runs gain more than patches
        pixels = number_pixels(output[items,], in_strips=not in_rows)
        config = tile, sampling.sampler(channels.slot_bytes, channels.planar, channels.spare_bytes), finishing
        kernel = Kernel("fused.convolve", config, (tile.threads, tile.blocks), tile.shared_bytes)
        grid = ceil_div(pixels.total, tile.pixels) * panel_count, parts
        arguments = sampling.source(items, readable, pieces), depth, pixels, panels, target, sums
        launches.append(Launch(kernel, grid, (tile.threads, 1), arguments))
        if parts > 1:
            launches.append(
                finish_sums(sums, "fused", pixels, finishing, target, groups, per_group * tile.filters // FRAGMENT)
            )
    nanoseconds = tiling.nanoseconds(card, work, tile, parts) + (0 if product.stored else tiling.packing(card, work))
    nanoseconds += tiling.repacking(card, not channels.in_place, output.nbytes if finishing.planar else 0)
    return Program("fused", instruction, launches, scratch.nbytes, nanoseconds)
