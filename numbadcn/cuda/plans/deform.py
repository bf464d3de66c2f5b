"""Plans deformable convolution: gives the paths its sampler and its im2col kernel."""

import functools
import math
from typing import Any

from numbadcn._problem import Deformation, Operands, Spec
from numbadcn.cuda.plans import launches
from numbadcn.cuda.plans.chunks import arranged, arranged_output
from numbadcn.cuda.plans.paths import by_rows, choice, deform_columns, explicit
from numbadcn.cuda.records.forward import DeformedSource, Sampling
from numbadcn.cuda.records.indexing import Divisor, Strided, Triple
from numbadcn.cuda.runtime.program import OUTPUT, Card, Convolution, Pointer, Program, View, operand_views

_LEAST_SHARED_CHANNELS = 32  # with fewer, im2col does better with its threads on adjacent pixels


@functools.lru_cache(maxsize=1024)
def plan(problem: Deformation, specs: tuple[Any, ...], card: Card, path: str | None) -> Program:
    """The launches for a problem. `specs` are of the image, offset and mask, then any weight and bias."""
    given, output, window = Operands(*operand_views(specs)), View.of(Pointer(OUTPUT), problem.output), problem.window
    im2col = functools.partial(deform_columns.im2col, problem, *given[:3], card)
    if problem.product is None:
        sizes = (problem.batch, problem.channels, *window.kernel, *window.out_size)
        whole = tuple(map(range, (problem.batch, *window.out_size)))
        columns = View.of(output.start, Spec.dense(sizes, output.dtype))
        return Program("explicit", None, [im2col(whole, columns)] if problem.output.nbytes else [], 0)

    sampled = problem.backward(Operands())
    if problem.ragged:
        given, output = arranged(sampled, specs, given), arranged_output(sampled, specs, output)
    image, offset, mask, weight, bias = given

    def source(items: range, readable: View, pieces: int) -> DeformedSource:
        item_bytes, _, *steps = readable.used_strides
        steps = [readable.byte_strides[2]] if problem.ragged else steps
        offsets, masks = Strided.of(offset[items,]), Strided.of((mask or offset)[items,])
        table, group_pieces = image.table.start if problem.ragged else 0, Divisor.of(pieces // problem.offset_groups)
        geometry = map(Triple.of, (window.size, window.stride, window.padding, window.dilation))
        return DeformedSource(
            readable.start, item_bytes, Triple.of(steps), table, offsets, masks, group_pieces, *geometry
        )

    kind = "ragged" if problem.ragged else "image" if problem.on_images else "volume"
    config, corners = (
        (offset.dtype, mask and mask.dtype, problem.logits, kind, problem.moved),
        max(2 ** len(problem.moved), 4),
    )
    sampling = Sampling("samplers.deformed", config, problem.channels // problem.offset_groups, corners, source)
    convolution = Convolution(
        card, window, problem.product, image, weight.in_groups(problem.product.groups), bias, output
    )
    together = problem.on_images and specs[0].channels_last and sampling.channels >= _LEAST_SHARED_CHANNELS

    def explicitly() -> Program:
        if not problem.on_images:
            return by_rows.convolve(sampled, card, given, output)
        program = explicit.plan(convolution, im2col, together)
        if problem.logits:  # the plain im2col kernel knows no sigmoid
            program.steps = [
                launches.over_elements("arrays.sigmoid_array", math.prod(mask.shape), mask),
                *program.steps,
            ]
        return program

    explicit_ns = deform_columns.nanoseconds(problem, convolution, together) if problem.on_images else math.inf
    return choice.choose(convolution, sampling, explicitly, path, explicit_ns)
