"""Plans deformable convolution: gives the paths its sampler and its im2col kernel."""

import functools
import math
from dataclasses import replace
from typing import Any

from numbadcn._geometry import ceil_div
from numbadcn._parts import Box
from numbadcn._problem import Deformation, Spec, Wanted
from numbadcn.cuda import by_rows, explicit, launches, paths
from numbadcn.cuda.boxes import arranged, arranged_output
from numbadcn.cuda.program import OUTPUT, Card, Convolution, Kernel, Launch, Pointer, Program, View, operand_views
from numbadcn.cuda.records import Deformed, Divisor, Sampling, Strided, Triple

_LEAST_SHARED_CHANNELS = 32  # with fewer, im2col does better with its threads on adjacent pixels


@functools.lru_cache(maxsize=1024)
def plan(problem: Deformation, specs: tuple[Any, ...], card: Card, path: str | None) -> Program:
    """The launches for a problem. `specs` are of the image, offset and mask, then any weight and bias."""
    given, output, window = Wanted(*operand_views(specs)), View.of(Pointer(OUTPUT), problem.output), problem.window
    im2col = functools.partial(_im2col, problem, *given[:3], card)
    if problem.product is None:
        sizes = (problem.batch, problem.channels, *window.kernel, *window.out_size)
        whole = tuple(map(range, (problem.batch, *window.out_size)))
        columns = View.of(output.start, Spec.dense(sizes, output.dtype))
        return Program("explicit", None, [im2col(whole, columns)] if problem.output.nbytes else [], 0)

    sampled = problem.backward(Wanted())
    if problem.ragged:
        given, output = arranged(sampled, specs, given), arranged_output(sampled, specs, output)
    image, offset, mask, weight, bias = given

    def source(items: range, readable: View, pieces: int) -> Deformed:
        item_bytes, _, *steps = readable.used_strides
        steps = [readable.byte_strides[2]] if problem.ragged else steps
        offsets, masks = Strided.of(offset[items,]), Strided.of((mask or offset)[items,])
        table, group_pieces = image.table.start if problem.ragged else 0, Divisor.of(pieces // problem.offset_groups)
        geometry = map(Triple.of, (window.size, window.stride, window.padding, window.dilation))
        return Deformed(readable.start, item_bytes, Triple.of(steps), table, offsets, masks, group_pieces, *geometry)

    kind = "ragged" if problem.ragged else "image" if problem.on_images else "volume"
    config, corners = (
        (offset.dtype, mask and mask.dtype, problem.logits, kind, problem.moved),
        max(2 ** len(problem.moved), 4),
    )
    sampling = Sampling("deform_sampler", config, problem.channels // problem.offset_groups, corners, source)
    convolution = Convolution(
        card, window, problem.product, image, weight.in_groups(problem.product.groups), bias, output
    )

    def explicitly() -> Program:
        if not problem.on_images:
            return by_rows.convolve(sampled, card, given, output)
        together = specs[0].channels_last and sampling.channels >= _LEAST_SHARED_CHANNELS
        program = explicit.plan(convolution, im2col, together)
        if problem.logits:  # the plain im2col kernel knows no sigmoid
            program.steps = [launches.over_elements("sigmoid_array", math.prod(mask.shape), mask), *program.steps]
        return program

    return paths.choose(convolution, sampling, explicitly, path)


def _im2col(
    problem: Deformation, image: View, offset: View, mask: View | None, card: Card, box: Box, columns: View
) -> Launch:
    window, (items, *patch) = problem.window, box
    offset = offset[items, range(offset.shape[1]), *patch]
    mask = mask[items, range(mask.shape[1]), *patch] if mask else replace(offset, shape=(0, 0, 0, 0))
    padding = explicit.padding_before(window, box)

    # Threads share a sample where its channels are adjacent, or where samples alone cannot fill the card.
    samples, group_channels = math.prod(offset.shape) // 2, problem.channels // problem.offset_groups
    most_sharing = 1 << max(group_channels // 8, 1).bit_length() - 1
    lanes = min(most_sharing, 16) if columns.byte_strides[1] == columns.item_bytes else 1
    blocks = ceil_div(samples, 256 // lanes)
    grid = min(blocks, 2**20), min(ceil_div(8 * card.multiprocessors, blocks), most_sharing // lanes)
    arguments = image[items,], offset, mask, columns, window.stride, padding, window.dilation
    return Launch(Kernel("deform_im2col"), grid, (lanes, 256 // lanes), arguments)
