"""Plans the direct path of a deformable layer whose weight groups have few channels: repack the weights, then sum."""

import math

from numbadcn.core.formulas import upto
from numbadcn.core.geometry import ceil_div
from numbadcn.cuda.plans import launches
from numbadcn.cuda.plans.finishing import describe_output
from numbadcn.cuda.plans.paths.deform_columns import deforming, planar_source
from numbadcn.cuda.records.backward import Rows
from numbadcn.cuda.records.forward import FRAGMENT, Depth
from numbadcn.cuda.records.indexing import Divisor, number_pixels
from numbadcn.cuda.runtime.program import INDEX_LIMIT, Convolution, Kernel, Launch, Program, Scratch
from numbadcn.problems import Operands, Operation

_THREADS = 128
_BLOCKS = 8, 6, 4, 4  # that fit a multiprocessor, with up to 1, 2, 4 and 8 fragments of filters
_MOST_CHANNELS = 4  # of a weight group
_MOST_PRODUCTS = 6  # of its channels and its fragments of filters. More are worth the tensor cores, or cuBLAS
_FEW_TAPS = 16  # with which a stem takes twice as many, as cuBLAS's sums in memory would outweigh the columns
_LEAST_STRIDED_VECTOR = 3  # channels that are better read as one vector, where adjacent threads' samples lie apart
_MOST_TERMS = 1024  # that one running sum in float32 takes accurately
_MOST_SHARING_GROUPS = 7  # that each place the same samples again. With more, the other paths share that work
_LEAST_THREADS = 256  # on a multiprocessor, to hide the wait for each tap


def suits(operation: Operation, convolution: Convolution, path: str | None) -> bool:
    """Return whether this kernel can run a layer and, unless its `path` is named, should be the fastest."""
    (groups, filters, channels, *_), taps, card = convolution.weight.shape, operation.taps, convolution.card
    most = _MOST_PRODUCTS * (2 if groups == 1 and taps.total <= _FEW_TAPS and filters <= 8 * FRAGMENT else 1)
    is_narrow = 0 < channels * ceil_div(filters, FRAGMENT) <= most and channels <= _MOST_CHANNELS
    is_narrow = is_narrow and channels * taps.total <= _MOST_TERMS
    is_taken = path in (None, "direct") and taps.on_images and convolution.image.dtype != "float64"
    if not (is_narrow and is_taken and operation.group_channels <= _MOST_SHARING_GROUPS * channels):
        return False
    if not path and groups == taps.groups == 1 and channels >= _LEAST_STRIDED_VECTOR and taps.window.stride[-1] > 1:
        return False
    threads = convolution.output.pixels * groups
    is_enough = bool(path) or card.select("narrow", threads >= _LEAST_THREADS * card.multiprocessors)
    return is_enough and 0 < threads < INDEX_LIMIT


def plan(operation: Operation, convolution: Convolution, given: Operands) -> Program:
    _, window, _, image, weight, _, output = convolution
    groups, filters, channels = weight.shape[:3]
    unit, fragments, scratch = math.gcd(channels, operation.group_channels), ceil_div(filters, FRAGMENT), Scratch()
    rows = scratch.array((groups, channels // unit, *window.kernel, unit, fragments * FRAGMENT), "float32", packed=True)
    group_bytes, unit_bytes, *tap_strides, channel_bytes, item_bytes = rows.byte_strides
    units = weight.split(2, (channels // unit, unit))
    packed = rows.laid_out(units.shape, (group_bytes, item_bytes, unit_bytes, channel_bytes, *tap_strides))
    packing = launches.copy(units, packed)._replace(packs=rows.nbytes)

    finishing, target = describe_output(*convolution.finish, output, groups)
    source = planar_source(operation, given, tuple(map(upto, (output.shape[0], *output.shape[2:]))))
    depth, pixels = Depth.of(window.kernel, channels // unit, 1), number_pixels(output)
    arguments = source, depth, Rows(rows.start, group_bytes), pixels, target
    divisors = Divisor.of(groups), Divisor.of(operation.group_channels)
    config = image.dtype, deforming(operation.taps, given), finishing, unit, fragments
    kernel, grid = (
        Kernel("forward.narrow", config, (_THREADS, _BLOCKS[(fragments - 1).bit_length()])),
        (ceil_div(pixels.total, _THREADS) * groups, 1),
    )
    return Program(
        "direct", None, [packing, Launch(kernel, grid, (_THREADS, 1), (*arguments, divisors))], scratch.nbytes
    )
