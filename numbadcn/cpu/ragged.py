"""Variable-size convolution and its columns: the grid sampler joined to the product, over a table of items."""

import itertools

import numpy as np

from numbadcn._problem import RaggedGrid, sum_type
from numbadcn.cpu import layout, tiles
from numbadcn.cpu.grid_sampler import Source
from numbadcn.cpu.memory import aligned
from numbadcn.cpu.product import Packed
from numbadcn.cpu.runs import Target, item_cuts


def run(
    problem: RaggedGrid, output: np.ndarray, data: np.ndarray, *rest: np.ndarray, packed: Packed | None = None
) -> None:
    """`rest` is any weight and bias, then the two tables."""
    (table, out_table), packed = rest[-2:], packed or Packed()
    like, items, channels = np.dtype(sum_type(problem.output.dtype)).type(0), problem.items, problem.channels
    filters = packed.filters(rest[0], rest[1], problem.product, like) if problem.product else None
    batch = Target.of_ragged(data, channels, table, items)
    target = Target.of_ragged(output, output.size // problem.out_pixels, out_table, items)

    starts = np.append(table[: 3 * items : 3], problem.pixels)
    out_starts = np.append(out_table[: 3 * items : 3], problem.out_pixels)
    cuts = item_cuts(starts, tiles.COPY_BYTES // (channels * like.itemsize))
    memory = aligned(int(np.diff(starts[cuts]).max()) * channels * like.itemsize)
    window = problem.window.in_3d()._replace(size=(1, 1, 1))
    for cut in itertools.pairwise(cuts):
        readable = layout.relay_ragged(batch, range(*starts[[*cut]]), memory, like, channels)
        source = Source(readable, table.ctypes.data, channels, *window[:5])
        tiles.run(like, source, target, range(*out_starts[[*cut]]), filters)
