"""Plans the staged path: the fused kernel's sampler writes the columns, and cuBLAS multiplies them.

With few pixels and many filters this beats the fused path, which would gather the same samples for
each panel of filters and pack large weights for little work. The columns then fit in L2.
"""

import math

from numbadcn._geometry import ceil_div
from numbadcn._problem import Spec
from numbadcn.cuda.plans.finishing import describe_output, finish_sums
from numbadcn.cuda.records.forward import FRAGMENT, STAGED_SLOT_BYTES, Depth, Sampling, Sums
from numbadcn.cuda.records.indexing import Strided, number_pixels
from numbadcn.cuda.runtime.program import Convolution, Kernel, Launch, Matmul, Program, Scratch, View

NEEDS = (
    "half precision, dense channels-last input and weight, one weight group, multiples of 8 filters "
    "and of 128 channels in an offset group, and at most 64 MB of columns"
)
_MOST_BYTES = 64 * 10**6
_BLOCK_SAMPLES = 32
_MOST_PARTS = 8  # more cost the finish what they save the product
_PARTS_WORTH_A_FINISH = 4

# Nanoseconds on an H100, as in `tiling`: the launches, then the work on one multiprocessor.
_LAUNCHES_NS, _COLUMN_BYTE_NS, _MULTIPLY_ADD_NS = 5000, 0.066, 0.00036
_FINISH_NS, _SUM_NS = 1200, 0.25


def _parts(multiprocessors: int, pixels: int, filters: int, steps: int) -> int:
    """How many ways to cut the depth, so that a small product still fills the card."""
    most = multiprocessors // (ceil_div(pixels, 64) * ceil_div(filters, 128))
    return max(parts for parts in range(1, max(min(most, steps // 4, _MOST_PARTS), 1) + 1) if steps % parts == 0)


def plan(convolution: Convolution, sampling: Sampling) -> Program | None:
    """The program, or `None` if the problem is not what this path `NEEDS`."""
    card, window, product, image, weight, bias, output = convolution
    dtype, filters, depth = image.dtype, product.filters, math.prod(weight.shape[2:])
    count, row_bytes, weight = output.pixels, 2 * depth, weight.first()
    laid_out = weight.is_laid_out_as(Spec.dense(weight.shape, dtype, True)) and weight.has_whole_vectors(FRAGMENT)
    laid_out = laid_out and output.is_laid_out_as(Spec.dense(output.shape, dtype, True))
    sized = product.groups == 1 and filters % FRAGMENT == 0 and 2 * sampling.channels % STAGED_SLOT_BYTES == 0
    small = count * max(row_bytes, 4 * filters) <= _MOST_BYTES
    if not (image.item_bytes == 2 and image.has_whole_vectors(sampling.channels) and laid_out and sized and small):
        return None

    scratch = Scratch()
    columns = scratch.array((output.shape[0], depth, *output.shape[2:]), dtype, channels_last=True)
    pieces = 2 * image.shape[1] // STAGED_SLOT_BYTES
    pixels, order = number_pixels(output, in_strips=True), Depth.of(window, pieces, pieces)
    iterations = ceil_div(count * window.taps, _BLOCK_SAMPLES)
    block_iterations = ceil_div(iterations * pieces, 8 * card.multiprocessors)
    arguments = (
        sampling.source(range(image.shape[0]), image, pieces),
        order,
        pixels,
        Strided.of(columns),
        block_iterations,
    )
    kernel = Kernel("forward.stage_columns", (dtype, sampling.sampler(STAGED_SLOT_BYTES)), (256, 4))
    steps: list[Launch | Matmul] = [
        Launch(kernel, (ceil_div(iterations, block_iterations), pieces), (8, _BLOCK_SAMPLES), arguments)
    ]

    parts = _parts(card.multiprocessors, count, filters, depth // 64)
    finishes = bias or product.activation or parts >= _PARTS_WORTH_A_FINISH
    parts = parts if finishes else 1
    left = View(columns.start, (parts, count, depth // parts), (row_bytes // parts, row_bytes, 2), dtype)
    right = View(weight.start, (parts, depth // parts, filters), (row_bytes // parts, 2, row_bytes), dtype)
    share = count / card.multiprocessors
    nanoseconds = _LAUNCHES_NS + share * (row_bytes * _COLUMN_BYTE_NS + depth * filters * _MULTIPLY_ADD_NS)
    if not finishes:
        whole = View.of(output.start, Spec.dense((1, count, filters), dtype))
        steps.append(Matmul(left, right, whole, False, scratch.workspace(count * filters)))
        return Program("staged", None, steps, scratch.nbytes, nanoseconds)

    sums = scratch.array((parts, count, filters), "float32")
    steps.append(Matmul(left, right, sums, False, scratch.workspace(count * filters)))
    finishing, target = describe_output(*convolution.finish, output, 1)
    rows, flat = Sums(sums.start, parts, *sums.byte_strides), number_pixels(output)
    steps.append(finish_sums(rows, "rows", flat, finishing, target, 1, filters // FRAGMENT))
    return Program("staged", None, steps, scratch.nbytes, nanoseconds + _FINISH_NS + share * filters * _SUM_NS)
