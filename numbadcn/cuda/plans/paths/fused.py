"""Plans the fused path: pack the weights, repack the image if need be, convolve, and add up shared sums."""

import math
from typing import NamedTuple

from numbadcn.core.formulas import cached, length
from numbadcn.core.geometry import ceil_div
from numbadcn.cuda.plans.costs import NS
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
    PhasedView,
    Program,
    Scratch,
    Step,
    View,
)

_MOST_LINE_PIECES = 4  # as many as one load takes; with more, far samples leave L1 before they meet
NEEDS = "each image and the weights to fit the limit on scratch"


class _Layer(NamedTuple):
    """Holds what the fused path needs to know of a layer. None of it depends on the input's size."""

    instruction: str
    dtype: str
    split: bool
    weight: View
    channels: Channels
    corners: int
    phases: Phases
    phase_bytes: tuple[int, ...]  # from the weights of one merged phase to the next, along each axis


@cached
def _select(layer: _Layer) -> tuple[tiling.Work, Depth]:
    """Return a layer's matrix product, and the order of its depth."""
    (groups, _, group_channels, *kernel), slot_bytes = layer.weight.shape, layer.channels.slot_bytes
    group_pieces, together = layer.channels.pieces(group_channels), min(STEP_BYTES // slot_bytes, _MOST_LINE_PIECES)
    fill_a_line = (count for count in range(together, group_pieces) if group_pieces % count == 0)
    depth = Depth.of(kernel, group_pieces, next(fill_a_line, group_pieces))
    sides = groups, layer.phases.total * layer.phases.filters.value, ceil_div(depth.slots * slot_bytes, STEP_BYTES)
    return tiling.Work(layer.instruction, layer.dtype, layer.split, *sides, slot_bytes, layer.corners), depth


@cached
def _pack_weights(layer: _Layer, tile: Tile, panels: Panels, depth: Depth) -> Launch:
    *_, weights, channels, _, phases, phase_bytes = layer
    weight, group_bytes = weights.first(), weights.used_strides[0]
    dense = weight.dtype == tile.dtype and weight.has_whole_vectors(channels.unit)
    dense = dense and math.gcd(VECTOR_BYTES, group_bytes, *phase_bytes) == VECTOR_BYTES
    row_vectors = panels.steps * STEP_BYTES // VECTOR_BYTES
    sizes = Divisor.of(row_vectors), Divisor.of(channels.slot_bytes // VECTOR_BYTES), Divisor.of(tile.filters)
    shape = PackShape(*sizes, weight.shape[0], group_bytes, phases, phase_bytes)
    kernel = Kernel("fused.pack_weights", (weight.dtype, tile.dtype, tile.split, dense, phases.total > 1))
    grid = ceil_div(panels.total.value * tile.filters * row_vectors, 256), 1
    arguments = Strided.of(weight), panels, depth, channels.units, shape
    nbytes = panels.total.value * panels.steps * tile.stage_bytes
    return Launch(kernel, grid, (256, 1), arguments, nbytes)


def plan(
    convolution: Convolution, sampling: Sampling, unit: int, instruction: str, most_bytes: int | None = None
) -> Program | None:
    """Return this path's program, or `None` if the problem is not what this path `NEEDS` in `most_bytes`."""
    card, window, product, image, weight, bias, output = convolution
    batch, groups, count = output.shape[0], product.groups, output.pixels
    channels, split = Channels.of(image, unit, sampling.corners, window.taps), product.precision != "tf32"
    phase_bytes = output.whole.weight.used_strides[3:] if isinstance(output, PhasedView) else (0, 0, 0)
    reading = channels, sampling.corners, Phases.of(output, product.filters // groups), phase_bytes
    layer = _Layer(instruction, image.dtype, split and image.dtype == "float32", weight, *reading)
    work, depth = _select(layer)
    (tile, parts), steps = tiling.choose(card, work, count, image.pixels // batch), work.steps
    block_steps = ceil_div(steps, parts)
    per_group = ceil_div(work.group_filters, tile.filters)
    parts, panel_count = ceil_div(steps, block_steps), groups * per_group

    packed_bytes, sum_bytes = panel_count * steps * tile.stage_bytes, panel_count * tile.filters * 4
    part_bytes = count * sum_bytes if parts > 1 else 0

    room = (most_bytes or SCRATCH_LIMIT) + weight.nbytes - packed_bytes - parts * part_bytes
    slices = Slices(channels, image, count // batch * ceil_div(panel_count, 16), room)
    if not slices.fit or packed_bytes // VECTOR_BYTES > INDEX_LIMIT:
        return None

    scratch = Scratch()
    copy_at = scratch.take(slices.copy_bytes)  # first, where the next part of a problem will look for it
    packed = scratch.take(packed_bytes, packed=True), Divisor.of(panel_count), Divisor.of(per_group), steps
    panels, pieces = Panels(*packed, block_steps), channels.pieces(image.shape[1])
    sums = Sums(scratch.take(parts * part_bytes), parts, part_bytes, sum_bytes, 4)

    launches: list[Step] = [_pack_weights(layer, tile, Panels(*packed, 0), depth)]
    for items, readable in slices.read(copy_at, card, launches):
        part = output if length(items) == batch else output[items,]
        finishing, target = describe_output(card, product, bias, part, groups)
        in_rows = sampling.corners == 1 and (finishing.planar or channels.planar)  # long runs gain more than patches
        pixels = number_pixels(part, in_strips=not in_rows)
        config = tile, sampling.sampler(channels.slot_bytes, channels.planar, channels.spare_bytes), finishing
        kernel = Kernel("fused.convolve", config, (tile.threads, tile.blocks), tile.shared_bytes)
        grid = ceil_div(pixels.total, tile.pixels) * panel_count, parts
        arguments = sampling.source(items, readable, pieces), depth, pixels, panels, target, sums
        launches.append(Launch(kernel, grid, (tile.threads, 1), arguments))
        if parts > 1:
            launches.append(
                finish_sums(sums, "fused", pixels, finishing, target, groups, per_group * tile.filters // FRAGMENT)
            )

    weight_bytes = groups * work.group_filters * steps * STEP_BYTES * (1 + work.split)
    nanoseconds = tiling.nanoseconds(card, work, count, tile, parts)
    nanoseconds += (
        0 if product.stored else NS["packing launch"] + NS["packed byte"] * weight_bytes / card.multiprocessors
    )
    nanoseconds += 0 if channels.in_place else NS["copy launch"]
    nanoseconds += NS["planar byte"] * output.nbytes / card.multiprocessors if finishing.planar else 0
    return Program("fused", instruction, launches, scratch.nbytes, nanoseconds)
