"""Deformable convolution and its columns: a sampler joined to the product."""

import math
from collections.abc import Sequence

import numpy as np

from numbadcn._problem import Deformation, Operands, sum_type
from numbadcn.cpu.forward import few_pixels, tiles
from numbadcn.cpu.forward.product import Filters, Packed
from numbadcn.cpu.runtime.memory import Strided
from numbadcn.cpu.samplers import deformed, layout
from numbadcn.cpu.samplers.batch import Batch
from numbadcn.cpu.samplers.deform_sampler import Source
from numbadcn.cpu.samplers.runs import Target


def run(
    problem: Deformation,
    result: np.ndarray,
    image: np.ndarray,
    offset: np.ndarray,
    mask: np.ndarray | None,
    weight: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    *tables: np.ndarray,
    packed: Packed | None = None,
) -> None:
    like, window, packed = np.dtype(sum_type(problem.output.dtype)).type(0), problem.window, packed or Packed()
    product, pixels = problem.product, problem.batch * math.prod(window.out_size)
    general = problem.spread or not problem.on_images
    if product and weight is not None and not general and few_pixels.suits(product, weight, like, pixels):
        columns = few_pixels.new_columns(like, pixels, problem.channels * window.taps)
        by_item = columns.reshape(problem.batch, -1, columns.shape[1]).swapaxes(1, 2)
        run(problem._replace(product=None), by_item, image, offset, mask)
        few_pixels.multiply(product, result, columns, weight, bias)
        return

    filters = packed.filters(weight, bias, product, like) if product and weight is not None else None
    if general:
        _run_generally(problem, like, Operands(image, offset, mask), result, tables, filters)
        return

    output = result.reshape(*result.shape[:2], *window.out_size)

    group_channels = problem.channels // problem.offset_groups
    reader = layout.Reader(image, like, group_channels, tiles.SPAN if group_channels % tiles.SPAN == 0 else None)
    for items, readable in reader.slices(image, tiles.COPY_BYTES):
        moves = Strided.of(offset[items]), Strided.of(None if mask is None else mask[items])
        source = Source(readable, *moves, problem.logits, problem.channels, group_channels, *window[:5])
        tiles.run(
            like, source, Target.of(output[items]), range(len(output[items]) * math.prod(window.out_size)), filters
        )


def _run_generally(
    problem: Deformation,
    like: np.floating,
    given: Operands,
    result: np.ndarray,
    tables: Sequence[np.ndarray],
    filters: Filters | None,
) -> None:
    batch = Batch(problem.backward(Operands()), like, given, result, tables, tiles.COPY_BYTES)
    samples, reader = batch.samples(), batch.pixel_rows(given.input)
    sizes = problem.channels, problem.channels // problem.offset_groups, (samples.taps,)
    for inputs, pixels in batch.slices:
        reader.move(inputs, stores=False)
        source = deformed.Source(samples._replace(skipped=inputs.start), reader.rows(inputs), *sizes)
        if pixels:
            tiles.run(like, source, samples.output, pixels, filters)
