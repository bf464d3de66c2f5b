"""Variable-size convolution and its columns: the grid sampler joined to the product, over a table of items."""

import numpy as np

from numbadcn._problem import Backward, Operands, RaggedGrid, sum_type
from numbadcn.cpu.forward import tiles
from numbadcn.cpu.forward.product import Packed
from numbadcn.cpu.samplers.batch import Batch
from numbadcn.cpu.samplers.grid import Source
from numbadcn.cpu.samplers.layout import Image


def run(
    problem: RaggedGrid, output: np.ndarray, data: np.ndarray, *rest: np.ndarray, packed: Packed | None = None
) -> None:
    """`rest` is any weight and bias, then the two tables."""
    items, channels, pixels, out_pixels, window, product, _ = problem
    like, tables, window = np.dtype(sum_type(problem.output.dtype)).type(0), rest[-2:], window.in_3d()
    packed = packed or Packed()
    filters = packed.filters(rest[0], rest[1], product, like) if product else None
    sampled = Backward(items, channels, window, product, Operands(), False, ragged=(pixels, out_pixels))
    batch = Batch(sampled, like, Operands(data), output, tables, tiles.COPY_BYTES)
    reader, target = batch.pixel_rows(data), batch.samples().output
    for inputs, outputs in batch.slices:
        reader.move(inputs, stores=False)
        start, pixel_bytes = reader.rows(inputs)
        image = Image(start - inputs.start * pixel_bytes, 0, 0, 0, 0, pixel_bytes, channels)
        source = Source(image, tables[0].ctypes.data, channels, (1, 1, 1), *window[1:5])
        tiles.run(like, source, target, outputs, filters)
