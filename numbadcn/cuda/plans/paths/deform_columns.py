"""Plans the explicit path of deformed samples, and its choice of im2col kernel.

`resample` reads a sample's channels as vectors, from a channels-last image or copy. `planar_im2col` reads an image of
any strides where it lies, and suits narrow offset groups and weights that are not channels-last.
"""

import functools
import math

from numbadcn.core.geometry import SIDE_LIMIT, ceil_div
from numbadcn.core.specs import Spec
from numbadcn.cuda.plans.chunks import Chunks
from numbadcn.cuda.plans.costs import NS
from numbadcn.cuda.plans.layout import arranged, cut, moves_of, of_chunk, padding_before, rule_for, splits_points
from numbadcn.cuda.plans.paths import explicit
from numbadcn.cuda.records.forward import Deforming, Depth, PlanarShares, PlanarSource
from numbadcn.cuda.records.indexing import Divisor, Strided, Triple, number_pixels
from numbadcn.cuda.runtime.program import INDEX_LIMIT, Card, Convolution, Kernel, Launch, Program, Step, View
from numbadcn.problems import Operands, Operation
from numbadcn.problems.parts import Ranges, chunks_of
from numbadcn.sampling.taps import Taps

_MOST_NARROW_CHANNELS = 4  # in an offset group
_LEAST_VECTOR_CHANNELS = 32  # with fewer, threads do better on adjacent pixels than on adjacent channels
_THREADS, _THREADS_WANTED = 256, 4096  # of the planar kernel: in a block, and on a multiprocessor
_LEAST_SHARE, _LEAST_RUN = 3, 8  # of a narrow group's samples, or of a wide one's channels, that repay a thread's start
_LEAST_PIXELS = 48  # with fewer, the product takes as long as reading the weights does


def deforming(taps: Taps, given: Operands) -> Deforming:
    kind = "ragged" if taps.ragged else "image" if taps.on_images else "volume"
    mask_dtype, sigmoid = given.mask and given.mask.dtype, taps.mask_activation == "sigmoid"
    points = taps.points, splits_points(taps, given)
    return Deforming(rule_for(taps, given.input), kind, taps.moved, given.offset.dtype, mask_dtype, sigmoid, *points)


def loaded_corners(taps: Taps) -> int:
    """Return the number of pixels that the fused kernel loads for one sample, which is `Sampling.corners`."""
    return max(taps.corners, 16) if taps.rule.is_wide(taps.moved) else max(2 ** len(taps.moved), 4)


def _by_pixel(operation: Operation, convolution: Convolution) -> bool:
    if not operation.taps.on_images:
        return True
    image = convolution.image
    wide = operation.group_channels >= _LEAST_VECTOR_CHANNELS and convolution.product.groups == 1
    return wide and image.byte_strides[1] == image.item_bytes and 0 < operation.taps.item_pixels[0] < SIDE_LIMIT


def nanoseconds(operation: Operation, convolution: Convolution) -> float:
    """Estimate the explicit path's time. That path wins with narrow groups, or where large weights meet few pixels."""
    card, window, product, image, weight, _, output = convolution
    if image.dtype == "float64" or not operation.taps.on_images:
        return math.inf
    if operation.group_channels <= _MOST_NARROW_CHANNELS:
        launches, entry_ns = NS["narrow launches"], NS["narrow byte"] * image.item_bytes
    elif weight.dtype != image.dtype or explicit.weight_copy(convolution, _by_pixel(operation, convolution)):
        return math.inf
    else:
        launches, entry_ns = NS["explicit launches"], NS["explicit entry"]
    pixel_ns = window.taps * (operation.taps.groups * NS["explicit sample"] + operation.channels * entry_ns)
    pixel_ns *= loaded_corners(operation.taps) / 4
    multiply_add_ns = max(NS["explicit multiply-add", image.item_bytes], card.multiply_add_ns)
    products = max(output.pixels, _LEAST_PIXELS) * math.prod(weight.shape) * multiply_add_ns
    pixel_ns += product.filters * NS["explicit sum"]
    return launches + (products + output.pixels * pixel_ns) / card.multiprocessors


def plan(operation: Operation, convolution: Convolution, given: Operands) -> Program:
    if not _by_pixel(operation, convolution):
        return explicit.by_plane(convolution, functools.partial(_planar, operation, convolution.card, given))

    if not operation.taps.ragged:
        given = arranged(operation, given)
        convolution = convolution._replace(output=convolution.output.with_axes(5, 2))
    chunks = Chunks(operation, convolution.card, given, convolution.output)
    chunks.lay_out(has_columns=False, reads_image=True, output_bytes=explicit.pixel_bytes(convolution))

    def resample(chunk: Ranges, rows: View) -> list[Step]:
        steps: list[Step] = []
        image, columns = chunks.image(chunk, steps), chunks.columns._replace(start=rows.start, pitch=rows.shape[1])
        return [*steps, chunks.resample(*chunks.samples(chunk), columns, image, Operands(), writes=True)]

    return explicit.by_pixel(convolution, resample, chunks.bundles, chunks.cover, chunks.scratch)


def columns_alone(operation: Operation, card: Card, given: Operands, output: View) -> Program:
    """Plan `deform_im2col`, whose result is the columns themselves."""
    window, items, steps = operation.taps.window, operation.taps.items, []
    shape = items, operation.channels, *window.kernel, *window.out_size
    columns, taps = View.of(output.start, Spec.dense(shape, output.dtype)), tuple(map(range, shape[1:4]))
    for chunk in chunks_of((items, *window.out_size), INDEX_LIMIT) if output.nbytes else ():
        steps += _planar(operation, card, given, chunk, columns[chunk[0], *taps, *chunk[1:]])
    return Program("explicit", None, steps, 0)


def planar_source(operation: Operation, given: Operands, chunk: Ranges) -> PlanarSource:
    window, moves = operation.taps.window, moves_of(operation.taps, of_chunk(operation.taps, given, chunk))
    geometry = map(Triple.of, (window.size, window.stride, padding_before(window, chunk), window.dilation))
    return PlanarSource._make([Strided.of(given.input[chunk[0],]), *moves, *geometry])


def _planar(operation: Operation, card: Card, given: Operands, chunk: Ranges, columns: View) -> list[Launch]:
    """Return the launch of `planar_im2col`. Threads take fewer samples, then fewer channels, to fill the card."""
    window, channels, offset = operation.taps.window, operation.group_channels, cut(given.offset, chunk)
    samples = operation.taps.groups * window.taps
    pieces = ceil_div(_THREADS_WANTED * card.multiprocessors, offset.pixels)
    least_share = min(samples, _LEAST_SHARE if channels < _LEAST_RUN else 1)
    share = max(ceil_div(samples, pieces), ceil_div(samples, 2**15), least_share)
    run = max(ceil_div(channels, ceil_div(pieces, ceil_div(samples, share))), _LEAST_RUN)
    runs, (item_bytes, channel_bytes, _, tap_bytes, *steps) = ceil_div(channels, run), columns.byte_strides

    shares = PlanarShares(channels, run, Divisor.of(runs), share, channel_bytes)
    target = Strided(columns.start, item_bytes, tap_bytes, 0, *steps)
    config = given.input.dtype, deforming(operation.taps, given), channels * (channels <= _MOST_NARROW_CHANNELS)
    grid = ceil_div(offset.pixels, _THREADS) * runs, ceil_div(samples, share)
    source, depth = planar_source(operation, given, chunk), Depth.of(window.kernel, operation.taps.groups, 1)
    arguments = source, shares, depth, number_pixels(offset), target
    return [Launch(Kernel("forward.planar_im2col", config), grid, (_THREADS, 1), arguments)]
