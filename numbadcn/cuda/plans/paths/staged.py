"""Plans the staged path: the fused kernel's sampler writes the columns, and cuBLAS multiplies them.

With few pixels and many filters this beats the fused path, which would gather the same samples for
each panel of filters and pack large weights for little work. The columns then fit in L2.
"""

import math
from dataclasses import replace

from numbadcn.core.formulas import length, upto
from numbadcn.core.geometry import ceil_div
from numbadcn.cuda.plans.costs import NS
from numbadcn.cuda.plans.paths import explicit
from numbadcn.cuda.records.forward import FRAGMENT, STAGED_SLOT_BYTES, Depth, Sampling
from numbadcn.cuda.records.indexing import Strided, number_pixels
from numbadcn.cuda.runtime.program import Convolution, Kernel, Launch, Matmul, Program, Scratch, View
from numbadcn.problems.parts import Ranges

NEEDS = (
    "half precision, dense channels-last input and weight, one weight group, multiples of 8 filters "
    "and of 128 channels in an offset group, and at most 64 MB of columns"
)
_MOST_BYTES = 64 * 10**6
_BLOCK_SAMPLES = 32
# Columns of more than so many times L2 are written to memory and read back, which by data sheets is so much slower.
_MOST_CACHES, _UNCACHED = 1.25, 3


def plan(convolution: Convolution, sampling: Sampling) -> Program | None:
    """Return this path's program, or `None` if the problem is not what this path `NEEDS`."""
    card, window, product, image, weight, _, output = convolution
    dtype, filters, depth = image.dtype, product.filters, math.prod(weight.shape[2:])
    sized = product.groups == 1 and filters % FRAGMENT == 0 and 2 * sampling.channels % STAGED_SLOT_BYTES == 0
    if not (sized and image.item_bytes == 2 and weight.dtype == dtype and image.has_whole_vectors(sampling.channels)):
        return None
    count, row_bytes, weight = output.pixels, 2 * depth, weight.first()
    laid_out = weight.is_dense_channels_last and output.is_dense_channels_last and output.dtype == dtype
    fits = count * max(row_bytes, 4 * filters) <= _MOST_BYTES
    if not (laid_out and weight.has_whole_vectors(FRAGMENT) and card.select("columns fit", fits)):
        return None

    pieces = 2 * image.shape[1] // STAGED_SLOT_BYTES
    iterations = ceil_div(count * window.taps, _BLOCK_SAMPLES)
    block_iterations = ceil_div(iterations * pieces, 8 * card.multiprocessors)
    kernel = Kernel("forward.stage_columns", (dtype, sampling.sampler(STAGED_SLOT_BYTES)), (256, 4))
    everything = tuple(map(upto, (output.shape[0], *output.shape[2:])))

    def stage(chunk: Ranges, rows: View) -> list[Launch]:
        source, columns = (
            sampling.source(chunk[0], image, pieces),
            rows.split(0, tuple(map(length, chunk))).moved(-1, 1),
        )
        pixels, order = number_pixels(output, in_strips=True), Depth.of(window.kernel, pieces, pieces)
        arguments = source, order, pixels, Strided.of(columns), block_iterations
        return [Launch(kernel, (ceil_div(iterations, block_iterations), pieces), (8, _BLOCK_SAMPLES), arguments)]

    program, share = explicit.by_pixel(convolution, stage, 1, [everything], Scratch()), count / card.multiprocessors
    column_ns = row_bytes * NS["staged byte"] * max(sampling.corners / 8, 1)  # past 8, the loads outweigh the store
    column_ns *= 1 if count * row_bytes <= _MOST_CACHES * card.cache_bytes else _UNCACHED
    product_ns = depth * filters * max(NS["staged multiply-add"], card.multiply_add_ns)
    nanoseconds = NS["staged launches"] + share * (column_ns + product_ns)
    if not isinstance(program.steps[-1], Matmul):
        nanoseconds += NS["staged finish"] + share * filters * NS["staged sum"]
    return replace(program, path="staged", nanoseconds=nanoseconds)
