"""Plans the columns of a deformed image, with the plain kernel or, for narrow offset groups, a tuned one."""

import math
from dataclasses import replace

from numbadcn._geometry import Window, ceil_div
from numbadcn._parts import Ranges
from numbadcn._problem import Deformation
from numbadcn.cuda.plans.paths import explicit
from numbadcn.cuda.records.forward import DeformedSource, Depth, NarrowShape
from numbadcn.cuda.records.indexing import Divisor, Strided, Triple, number_pixels
from numbadcn.cuda.runtime.program import INDEX_LIMIT, Card, Convolution, Kernel, Launch, View

_MOST_NARROW_CHANNELS = 4
_THREADS_WANTED = 4096  # of the narrow kernel, on a multiprocessor
_LEAST_SHARE = 3  # of samples, that repays a thread's start

# Nanoseconds on an H100, as in `tiling`: the launches, then the work on one multiprocessor.
_LAUNCHES_NS, _ENTRY_NS, _SAMPLE_NS, _OUTPUT_NS = 14000, 1.0, 0.5, 0.8
_NARROW_LAUNCHES_NS, _NARROW_BYTE_NS = 5500, 0.17
_MULTIPLY_ADD_NS = {2: 0.0004, 4: 0.006}  # by the bytes of a value
_LEAST_PIXELS = 48  # with fewer, the product takes as long as reading the weights does


def is_narrow(problem: Deformation, image: View) -> bool:
    reach = sum(abs(step) * size for step, size in zip(image.used_strides[2:], image.shape[2:], strict=True))
    fits = max(reach, image.longest_step, problem.batch * math.prod(problem.window.out_size)) < INDEX_LIMIT
    return problem.channels <= _MOST_NARROW_CHANNELS * problem.offset_groups and image.dtype != "float64" and fits


def nanoseconds(problem: Deformation, convolution: Convolution, channels_together: bool) -> float:
    """An estimate for the whole explicit path. It wins with narrow groups, or where large weights meet few pixels."""
    card, window, product, image, weight, _, output = convolution
    if is_narrow(problem, image):
        launches, entry_ns = _NARROW_LAUNCHES_NS, _NARROW_BYTE_NS * image.item_bytes
    elif image.dtype == "float64" or explicit.weight_copy(convolution, channels_together):
        return math.inf
    else:
        launches, entry_ns = _LAUNCHES_NS, _ENTRY_NS
    pixel_ns = window.taps * (problem.offset_groups * _SAMPLE_NS + problem.channels * entry_ns)
    products = max(output.pixels, _LEAST_PIXELS) * math.prod(weight.shape) * _MULTIPLY_ADD_NS[image.item_bytes]
    return launches + (products + output.pixels * (pixel_ns + product.filters * _OUTPUT_NS)) / card.multiprocessors


def im2col(
    problem: Deformation, image: View, offset: View, mask: View | None, card: Card, chunk: Ranges, columns: View
) -> Launch:
    """Fills the `columns` (N, C, *kernel, *size) of a chunk of the output."""
    window, (items, *patch) = problem.window, chunk
    image, offset = image[items,], offset[items, range(offset.shape[1]), *patch]
    mask = mask and mask[items, range(mask.shape[1]), *patch]
    padding, group_channels = explicit.padding_before(window, chunk), problem.channels // problem.offset_groups

    if is_narrow(problem, image):
        return _narrow(card, window._replace(padding=padding), image, offset, mask, columns)

    # Threads share a sample where its channels are adjacent, or where samples alone cannot fill the card.
    samples, most_sharing = math.prod(offset.shape) // 2, 1 << max(group_channels // 8, 1).bit_length() - 1
    lanes = min(most_sharing, 16) if columns.byte_strides[1] == columns.item_bytes else 1
    blocks = ceil_div(samples, 256 // lanes)
    grid = min(blocks, 2**20), min(ceil_div(8 * card.multiprocessors, blocks), most_sharing // lanes)
    mask = mask or replace(offset, shape=(0, 0, 0, 0))
    arguments = image, offset, mask, columns, window.stride, padding, window.dilation
    return Launch(Kernel("deform_im2col"), grid, (lanes, 256 // lanes), arguments)


def _narrow(card: Card, window: Window, image: View, offset: View, mask: View | None, columns: View) -> Launch:
    (item_bytes, channel_bytes, *steps), samples = image.used_strides, offset.shape[1] // 2
    offsets, masks, groups = Strided.of(offset), Strided.of(mask or offset), samples // window.taps
    geometry = map(Triple.of, (window.size, window.stride, window.padding, window.dilation))
    source = DeformedSource(image.start, item_bytes, Triple.of(steps), 0, offsets, masks, Divisor.of(1), *geometry)

    share = ceil_div(samples, ceil_div(_THREADS_WANTED * card.multiprocessors, offset.pixels))
    share = max(share, ceil_div(samples, 2**15), min(samples, _LEAST_SHARE))
    item_bytes, entries_bytes, _, tap_bytes, *steps = columns.byte_strides
    target, shape = (
        Strided(columns.start, item_bytes, tap_bytes, 0, *steps),
        NarrowShape(share, channel_bytes, entries_bytes),
    )
    kernel = Kernel("forward.narrow_im2col", (image.dtype, offset.dtype, mask and mask.dtype, image.shape[1] // groups))
    arguments = source, Depth.of(window, groups, 1), number_pixels(offset), target, shape
    return Launch(kernel, (ceil_div(offset.pixels, 256), ceil_div(samples, share)), (256, 1), arguments)
