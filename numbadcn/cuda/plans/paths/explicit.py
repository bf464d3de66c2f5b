"""Plans every forward pass whose columns go through memory: an im2col kernel, cuBLAS and the finish, chunk by chunk."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from numbadcn.core.formulas import length, upto
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.core.specs import ITEM_BYTES, Spec, sum_type
from numbadcn.cuda.plans import bfloat16, launches
from numbadcn.cuda.plans.finishing import describe_output, finish_sums
from numbadcn.cuda.plans.layout import cut, diagonal_blocks, in_rows
from numbadcn.cuda.records.forward import FRAGMENT, STEP_BYTES, Sums
from numbadcn.cuda.records.indexing import GroupRuns, number_pixels
from numbadcn.cuda.runtime.program import (
    SCRATCH_LIMIT,
    Clear,
    Convolution,
    Launch,
    Matmul,
    Program,
    Scratch,
    Step,
    View,
)
from numbadcn.problems.parts import Ranges, chunks_of

Im2col = Callable[[Ranges, View], Sequence[Step]]  # the launches that fill the columns of a chunk (items, *sides)

# Split-K, by the bytes of a value. cuBLAS splits a lone float32 product by itself, which few parts do not beat.
_PARTS = {2: range(8, 1, -1), 4: range(16, 7, -1), 8: range(0)}
_MOST_TILES = {2: 2, 4: 8}  # of 64x64 sums, on a multiprocessor
_LEAST_PART_DEPTH = 128
_PARTS_WORTH_A_FINISH = 4


def _parts(convolution: Convolution) -> int:
    """Return the number of parts into which to cut the depth, so that a small product still fills the card."""
    card, _, product, image, weight, _, output = convolution
    tiles, item = ceil_div(output.pixels, 64) * ceil_div(product.filters, 64), image.item_bytes
    depth = math.prod(weight.shape[2:])
    cuts = [
        parts
        for parts in (_PARTS[item] if product.groups == 1 else ())
        if depth * item % (parts * STEP_BYTES) == 0 and depth >= parts * _LEAST_PART_DEPTH
    ]
    best = next((parts for parts in cuts if parts * tiles <= _MOST_TILES[item] * card.multiprocessors), 1)
    return card.select("parts of the depth", best, (1, *cuts[:1]))


def pixel_bytes(convolution: Convolution) -> int:
    """Return the bytes of scratch that one output pixel's columns and sums take."""
    _, window, product, image, *_ = convolution
    sums = _parts(convolution) * product.filters * ITEM_BYTES[sum_type(image.dtype)]
    return image.shape[1] * window.taps * image.item_bytes + sums


def weight_copy(convolution: Convolution, channels_last: bool) -> View | None:
    """Return a view of the weight as cuBLAS needs it, or `None` if the weight is laid out so already."""
    weight, dtype = convolution.weight, convolution.image.dtype
    groups, filters, *rest = weight.shape
    wanted = View.of(weight.start, Spec.dense((groups * filters, *rest), dtype, channels_last)).in_groups(groups)
    return None if weight.dtype == dtype and weight.used_strides == wanted.used_strides else wanted


def _weights(convolution: Convolution, bundles: int, channels_last: bool, scratch: Scratch, steps: list[Step]) -> View:
    """Return a matrix (filters, depth) for each bundle of weight groups, adding any copying launches to `steps`."""
    _, window, product, image, weight, *_ = convolution
    spec = Spec.dense((bundles, product.filters // bundles, image.shape[1] // bundles * window.taps), image.dtype)
    if bundles < product.groups:
        matrices = View.of(scratch.take(spec.nbytes), spec)
        steps += [Clear(matrices.start, spec.nbytes), launches.copy(*diagonal_blocks(weight, matrices))]
        return matrices
    if copy := weight_copy(convolution, channels_last):
        weight = replace(copy, start=scratch.take(copy.nbytes, packed=True))
        steps.append(launches.copy(convolution.weight, weight)._replace(packs=copy.nbytes))
    return View.of(weight.start, spec)


def _along_depth(matrices: View, axis: int, parts: int) -> View:
    """Return a stack of one matrix as a stack of its `parts`."""
    if parts == 1:
        return matrices
    split = matrices.first().split(axis - 1, (parts, matrices.shape[axis] // parts))
    return split.swapped(0, 1) if axis == 2 else split


def _finish(convolution: Convolution, part: View, sums: Sums, in_fragments: bool) -> Launch:
    finishing, target = describe_output(*convolution.finish, part, 1)
    layout, fragments = "rows" if in_fragments else "strided", ceil_div(part.shape[1], FRAGMENT)
    return finish_sums(sums, layout, number_pixels(part), finishing, target, 1, fragments)


def by_plane(convolution: Convolution, im2col: Im2col) -> Program:
    """Plan the explicit path for an `im2col` that fills columns (N, C, *kernel, *size)."""
    _, window, product, image, _, _, output = convolution
    groups, filters, kind, parts = product.groups, product.filters, sum_type(image.dtype), _parts(convolution)
    most = (SCRATCH_LIMIT - 2**20) // pixel_bytes(convolution) // 8 * 8
    cover, scratch, steps = list(chunks_of((output.shape[0], *output.shape[2:]), most)), Scratch(), list[Step]()
    pitch = math.prod(map(length, cover[0]))
    pitch = round_up(pitch, 8) if pitch > 8 else pitch  # aligned sizes let cuBLAS use its best kernels

    weights = _weights(convolution, groups, False, scratch, steps)
    columns = scratch.array((groups, weights.shape[2], pitch), image.dtype)
    sums = scratch.array((groups * parts, filters // groups, pitch), kind)
    workspace = scratch.workspace(pitch * filters)
    part_bytes, row_bytes, item_bytes = sums.byte_strides
    for chunk in cover:
        items, *size = map(length, chunk)
        planes = View.of(columns.start, Spec.dense((image.shape[1], *window.kernel, pitch), image.dtype))
        count = min(round_up(items * math.prod(size), 8), pitch)  # the sums of the spare pixels are never read
        right, target = (replace(each, shape=(*each.shape[:2], count)) for each in (columns, sums))
        steps += im2col(chunk, planes.split(len(planes.shape) - 1, (items, *size)).moved(1 + len(window.kernel), 0))
        steps.append(
            Matmul(
                _along_depth(weights, 2, parts),
                _along_depth(right, 1, parts),
                target,
                product.precision == "tf32",
                workspace,
            )
        )
        steps.append(
            _finish(convolution, cut(output, chunk), Sums(sums.start, parts, part_bytes, item_bytes, row_bytes), False)
        )
    return Program("explicit", None, bfloat16.for_card(convolution.card, steps, scratch), scratch.nbytes)


def by_pixel(convolution: Convolution, im2col: Im2col, bundles: int, cover: list[Ranges], scratch: Scratch) -> Program:
    """Plan the explicit path for an `im2col` that fills a row for each pixel, by bundle, then tap, then channel.

    The first chunk of `cover` is the largest.
    """
    _, window, product, image, _, bias, output = convolution
    filters, parts, most, steps = product.filters, _parts(convolution), math.prod(map(length, cover[0])), list[Step]()
    weights = _weights(convolution, bundles, True, scratch, steps)
    columns = scratch.array((most, image.shape[1] * window.taps), image.dtype)
    workspace = scratch.workspace(most * filters)
    # With nothing to finish, cuBLAS writes the output itself.
    finishes = bool(
        bias
        or product.activation
        or parts >= _PARTS_WORTH_A_FINISH
        or output.dtype != image.dtype
        or not in_rows(output)
    )
    parts = parts if finishes else 1
    sums = scratch.array((parts, most * finishes, filters), sum_type(image.dtype))
    right = _along_depth(weights, 2, parts).swapped(1, 2)
    depth = GroupRuns(weights.shape[2], image.shape[1] // bundles, image.shape[1] // product.groups)
    own_filters = GroupRuns(filters // bundles, filters // bundles, filters // product.groups)
    for chunk in cover:
        part = cut(output, chunk)
        rows = columns[upto(part.pixels),]
        target = (
            sums[range(parts), upto(part.pixels)]
            if finishes
            else View.of(part.start, Spec.dense((1, part.pixels, filters), part.dtype))
        )
        target = target.first().split(1, weights.shape[:2]).swapped(0, 1) if bundles > 1 else target
        left = _along_depth(rows.split(1, (bundles, weights.shape[2])).swapped(0, 1), 2, parts)
        multiply = Matmul(left, right, target, product.precision == "tf32", workspace)
        steps += [*im2col(chunk, rows), multiply, *launches.separate_groups(multiply[:3], depth, own_filters)]
        if finishes:
            in_fragments = filters % FRAGMENT == 0 and sums.dtype == "float32"
            steps.append(_finish(convolution, part, Sums(sums.start, parts, *sums.byte_strides), in_fragments))
    return Program("explicit", None, bfloat16.for_card(convolution.card, steps, scratch), scratch.nbytes)
