"""Plans deformable convolution: gives the paths its sampler and its im2col kernels."""

import functools

from numbadcn.core.specs import Spec
from numbadcn.cuda.plans import sums
from numbadcn.cuda.plans.chunks import Chunks
from numbadcn.cuda.plans.layout import arranged, arranged_output, as_offsets, moves_of, of_chunk
from numbadcn.cuda.plans.paths import choice, deform_columns, narrow
from numbadcn.cuda.records.forward import DeformedSource, Sampling
from numbadcn.cuda.records.indexing import Divisor, Triple
from numbadcn.cuda.runtime.program import OUTPUT, Card, Convolution, Pointer, Program, RaggedView, View, operand_views
from numbadcn.problems import Forward, Operands, Operation


def plan(problem: Forward, specs: Operands[Spec], card: Card, path: str | None) -> Program:
    return over_views(problem.operation, card, operand_views(specs), View.of(Pointer(OUTPUT), problem.output), path)


def over_views(
    operation: Operation, card: Card, given: Operands[View], output: View, path: str | None = None
) -> Program:
    taps, product = operation.taps, operation.product
    given = as_offsets(taps, given)
    if operation.sums_taps:
        return sums.plan(Chunks(operation, card, arranged(operation, given), output.with_axes(5, 2)))
    if product is None:
        return deform_columns.columns_alone(operation, card, given, output)
    if taps.ragged:
        given, output = arranged(operation, given), arranged_output(operation, output)
    image, weight, bias, window = given.input, given.weight, given.bias, taps.window

    def source(items: range, readable: View, pieces: int) -> DeformedSource:
        item_bytes, _, *steps = readable.used_strides
        step_bytes = Triple.of([readable.byte_strides[2]] if taps.ragged else steps)
        table = image.table.start if isinstance(image, RaggedView) else 0
        moves = *moves_of(taps, of_chunk(taps, given, (items,))), Divisor.of(pieces // taps.groups)
        geometry = map(Triple.of, (window.size, window.stride, window.padding, window.dilation))
        return DeformedSource(readable.start, item_bytes, step_bytes, table, *moves, *geometry)

    config = deform_columns.deforming(taps, given)
    sampling = Sampling(
        "samplers.deformed", config, operation.group_channels, deform_columns.loaded_corners(taps), source
    )
    convolution = Convolution(card, window, product, image, weight.in_groups(product.groups), bias, output)
    if narrow.suits(operation, convolution, path):
        return narrow.plan(operation, convolution, given)
    explicitly = functools.partial(deform_columns.plan, operation, convolution, given)
    return choice.choose(convolution, sampling, explicitly, path, deform_columns.nanoseconds(operation, convolution))
