"""Plans the direct path, for small weight groups: repack the weights, then sum on the ordinary cores."""

import math

from numbadcn.core.formulas import upto
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.core.specs import sum_type
from numbadcn.cuda.plans import launches
from numbadcn.cuda.plans.finishing import describe_output
from numbadcn.cuda.records.forward import FRAGMENT, DirectFilters, Sampling
from numbadcn.cuda.records.indexing import Divisor, Triple, number_pixels
from numbadcn.cuda.runtime.program import (
    INDEX_LIMIT,
    SCRATCH_LIMIT,
    Convolution,
    Kernel,
    Launch,
    PhasedView,
    Program,
    Scratch,
)

NEEDS = "steps under 2**31 bytes within an item, and weights that fit the scratch"
_THREADS, _THREAD_PIXELS = 128, 4
_MOST_SHORT_TERMS = 1024  # that one running sum in float32 takes accurately


def plan(convolution: Convolution, sampling: Sampling) -> Program | None:
    """Return this path's program, or `None` if the problem is not what this path `NEEDS`."""
    _, window, product, image, weight, _, output = convolution
    (groups, group_filters, group_channels), scratch = weight.shape[:3], Scratch()
    phases, phase_filters = getattr(output, "merged", ()), round_up(product.filters, FRAGMENT)
    fragments = math.prod(phases) * phase_filters // FRAGMENT
    rows = scratch.array((group_channels, *window.kernel, fragments * FRAGMENT), sum_type(image.dtype), packed=True)
    too_long = output.pixels * ceil_div(fragments, 32) > INDEX_LIMIT or image.longest_step > INDEX_LIMIT
    if too_long or scratch.nbytes > SCRATCH_LIMIT:
        return None
    *depth_strides, item_bytes = rows.byte_strides
    packed = rows.laid_out(weight.shape, (group_filters * item_bytes, item_bytes, *depth_strides))
    if isinstance(output, PhasedView):  # each phase has its filters, whose taps are one further than the last one's
        apart = (math.prod(phases[axis + 1 :]) * phase_filters * item_bytes for axis in range(3))
        packed = packed.laid_out((*weight.shape, *phases), (*packed.byte_strides, *apart))
        weight = weight.laid_out(packed.shape, (*weight.byte_strides, *output.whole.weight.used_strides[3:]))
    kernel_size = Triple.of(window.kernel, 1)
    filters = DirectFilters(
        rows.start, item_bytes, depth_strides[-1], Divisor.of(group_filters), group_channels, kernel_size
    )

    dense = group_filters == group_channels == 1 and groups % FRAGMENT == 0 and image.has_whole_vectors(groups)
    lanes = min(8, 1 << (fragments - 1).bit_length()) if image.byte_strides[1] == image.item_bytes else 1
    pixels, columns = number_pixels(output, in_strips=lanes > 1), ceil_div(fragments, lanes)
    finishing, target = describe_output(*convolution.finish, output, 1)
    arguments = sampling.source(upto(image.shape[0]), image, 0), filters, pixels, target, Divisor.of(columns)
    grid = ceil_div(pixels.total, _THREAD_PIXELS * _THREADS // lanes) * columns, 1
    long = image.dtype == "float32" and group_channels * window.taps > _MOST_SHORT_TERMS
    blocks = 4 if item_bytes == 4 and not long else 2
    kernel = Kernel("forward.direct", (sampling.name, image.dtype, finishing, dense, long), (_THREADS, blocks))
    packing = launches.copy(weight, packed)._replace(packs=rows.nbytes)
    steps = packing, Launch(kernel, grid, (lanes, _THREADS // lanes), arguments)
    return Program("direct", None, [*steps], scratch.nbytes)
