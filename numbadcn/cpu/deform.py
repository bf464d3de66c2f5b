"""Joins the deformed sampler to the product, for deformable convolution, its columns and their sum over the taps."""

import numpy as np

from numbadcn.core.specs import sum_type
from numbadcn.cpu.forward import few_pixels, tiles
from numbadcn.cpu.forward.product import Packed
from numbadcn.cpu.samplers.batch import Batch
from numbadcn.cpu.samplers.corners import Locator, Moves, SampleMoves, tables_of
from numbadcn.cpu.samplers.deformed import Source, blend_of
from numbadcn.cpu.samplers.layout import Image, Reader
from numbadcn.cpu.samplers.runs import Target
from numbadcn.problems import Forward, Operands, Operation, Product

_MOST_SUMMED = 1024  # taps that one running sum adds accurately


def run(
    problem: Forward, result: np.ndarray, given: Operands[np.ndarray], packed: Packed | None = None
) -> list[tiles.Job] | None:
    """Fill the result. Return the jobs that did so, if they alone would fill it again from the same arrays."""
    image, weight, bias, tables = given.input, given.weight, given.bias, given.ragged_tables
    if problem.operation.sums_taps and problem.operation.taps.total > _MOST_SUMMED:  # as a depthwise layer of ones
        taps, channels = problem.operation[:2]
        problem = problem.with_product(Product(channels, channels, None, None))
        weight = np.ones((channels, 1, taps.total))
    like, operation, product = np.dtype(sum_type(problem.output.dtype)).type(0), problem.operation, problem.product
    taps, item_pixels, group_channels = operation.taps, operation.taps.item_pixels[1], operation.group_channels
    if (
        product
        and weight is not None
        and not tables
        and few_pixels.suits(product, weight, like, len(image) * item_pixels)
    ):
        columns = few_pixels.new_columns(like, len(image) * item_pixels, operation.channels * taps.total)
        by_item = columns.reshape(len(image), -1, columns.shape[1]).swapaxes(1, 2)
        sampled = Operands(image, given.offset, given.mask, parameter=given.parameter)
        run(problem._replace(operation=Operation(taps, operation.channels)), by_item, sampled)
        few_pixels.multiply(product, result, columns, weight, bias)
        return None

    packed, located = packed or Packed(), tables_of(taps, tables)  # which own memory
    jobs: list[tiles.Job] = []
    filters = packed.filters(weight, bias, product, like) if product and weight is not None else None

    def convolve(readable: Image, moves: SampleMoves, output: Target, pixels: range) -> None:
        locator = Locator.of(taps, like, readable, located[0].ctypes.data if located else 0, moves, False)
        sums = operation.sums_taps and not product
        source = Source(locator, operation.channels, group_channels, sums, blend_of(taps, like.itemsize))
        jobs.append(tiles.run(like, source, output, pixels, filters, sums))

    if tables:
        batch = Batch(operation, like, image, result, tables, tiles.COPY_BYTES)
        for readable, pixels in batch.ragged_images():
            convolve(readable, batch.moves(*given.of_samples), batch.output, pixels)
        return None
    output = result.reshape(*result.shape[:2], *taps.window.out_size)
    reader = Reader(image, like, group_channels, tiles.SPAN if group_channels % tiles.SPAN == 0 else None)
    for items, readable in reader.slices(image, tiles.COPY_BYTES):
        moves = Moves.of(taps, *(None if each is None else each[items] for each in given.of_samples))
        convolve(readable, moves, Target.of(output[items]), range(len(output[items]) * item_pixels))
    return jobs if reader.in_place and not located else None
