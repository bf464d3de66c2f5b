"""Joins the grid sampler to the product over a table of items, for variable-size convolution and its columns."""

import numpy as np

from numbadcn.core.specs import sum_type
from numbadcn.cpu.forward import tiles
from numbadcn.cpu.forward.product import Packed
from numbadcn.cpu.samplers import addresses
from numbadcn.cpu.samplers.batch import Batch
from numbadcn.cpu.samplers.grid import Source
from numbadcn.problems import Forward, Operands


def run(problem: Forward, output: np.ndarray, given: Operands[np.ndarray], packed: Packed | None = None) -> None:
    like, operation, tables = np.dtype(sum_type(problem.output.dtype)).type(0), problem.operation, given.ragged_tables
    packed = packed or Packed()  # which owns the filters' memory
    filters, product = None, problem.product
    if product:
        filters = packed.filters(
            given.weight, given.bias, product, like, by_tap=addresses.is_worth_reordering(product, output.size)
        )
    batch, window = Batch(operation, like, given.input, output, tables, tiles.COPY_BYTES), operation.taps.window.in_3d()
    for image, pixels in batch.ragged_images():
        source = Source.of(image, tables[0].ctypes.data, operation.channels, window._replace(size=(1, 1, 1)))
        source, own = addresses.in_place(source, filters, like)
        tiles.run(like, source, batch.output, pixels, own)
