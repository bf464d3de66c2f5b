"""Deformable convolution and its columns: the deformed sampler joined to the product."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from numbadcn._geometry import ceil_div
from numbadcn._problem import Deformation, sum_type
from numbadcn.cpu import layout
from numbadcn.cpu.deform_sampler import TABLE_BYTES, Source, begin_tile, gather
from numbadcn.cpu.memory import Strided, aligned
from numbadcn.cpu.product import BLOCK_DEPTH, PITCH, finish, multiply, pack, store
from numbadcn.cpu.threads import spread
from numbadcn.cpu.vectors import ROWS, TILE, Value, bytes_of, kernel

_SPAN = 64  # the channels that are sampled together
_COPY_BYTES = 16 * 2**20  # a batch is re-laid in slices of about this size, which stay in cache
_SCRATCH_BYTES = 128 * 2**20  # of all threads together
_SAMPLE_COST = 20  # of one entry of a column, in multiply-adds


@kernel
def _convolve(
    like: Value,
    source: Value,
    blocking: Value,
    output: Value,
    filters: Value,
    pitch: Value,
    scratch: Value,
    first: Value,
    stop: Value,
) -> None:
    table, columns, sums, tile = scratch
    taps, plane = source.kernel[0] * source.kernel[1], source.out_size[0] * source.out_size[1]
    for start in range(first, stop, tile):
        pixels = min(tile, stop - start)
        begin_tile(like, table, source, start, pixels)
        for channel in range(0, source.channels, blocking[0]):
            for tap in range(0, taps, blocking[1]):
                block = (channel, min(blocking[0], source.channels - channel), tap, min(blocking[1], taps - tap))
                gather(like, columns, table, source, pixels, block)
                multiply(like, sums, pitch, columns, pixels, filters, block)
        finish(like, sums, pitch, filters, output, plane, start, pixels)


@kernel
def _im2col(
    like: Value, source: Value, blocking: Value, output: Value, scratch: Value, first: Value, stop: Value
) -> None:
    table, columns, _, tile = scratch
    taps, plane = source.kernel[0] * source.kernel[1], source.out_size[0] * source.out_size[1]
    for start in range(first, stop, tile):
        pixels = min(tile, stop - start)
        begin_tile(like, table, source, start, pixels)
        for channel in range(0, source.channels, blocking[0]):
            channels = min(blocking[0], source.channels - channel)
            for tap in range(taps):
                gather(like, columns, table, source, pixels, (channel, channels, tap, 1))
                target, step = output.start + (channel * taps + tap) * output.channel, taps * output.channel
                store(like, output, target, step, columns, PITCH * bytes_of(like), channels, plane, start, pixels)


def _sources(
    problem: Deformation, like: np.floating, image: np.ndarray, offset: np.ndarray, mask: np.ndarray | None
) -> Iterator[tuple[slice, Source]]:
    """The batch in slices, each with what the sampler reads."""
    window, group_channels = problem.window, problem.channels // problem.offset_groups
    width = window.out_size[1]
    flat = all(array is None or array.strides[2] == width * array.strides[3] for array in (offset, mask))
    sizes = problem.channels, group_channels, math.prod(window.out_size) if flat else width
    in_place = layout.readable_in_place(image, like, group_channels)
    step = problem.batch if in_place else max(_COPY_BYTES // max(image[0].size * like.itemsize, 1), 1)
    span = _SPAN if group_channels % _SPAN == 0 else group_channels
    memory = aligned(0 if in_place else image[:step].size * like.itemsize)
    for first in range(0, problem.batch, step):
        items = slice(first, first + step)
        readable = (
            layout.in_place(image, group_channels) if in_place else layout.relay(image[items], memory, like, span)
        )
        moves = Strided.of(offset[items]), Strided.of(None if mask is None else mask[items])
        yield items, Source(readable, *moves, *sizes, *window)


def _run_tiles(call: Callable[..., None], pixels: int, pixel_cost: int, like: np.floating, sums_pitch: int) -> None:
    """Share `call(scratch, first, stop)` over the pixels, giving each thread its own scratch."""
    tile = TILE if TILE * sums_pitch < _SCRATCH_BYTES // 8 else ROWS
    sizes = TABLE_BYTES, tile * PITCH * like.itemsize, tile * sums_pitch

    def make_worker() -> Callable[[int, int], None]:
        memory = [aligned(size) for size in sizes]
        for part in memory[:2]:
            part.fill(0)  # the sampler's zeros, and the unused rows of a last block

        def work(first: int, stop: int) -> None:
            call((*(part.ctypes.data for part in memory), tile), first * ROWS, min(stop * ROWS, pixels))

        return work

    spread(ceil_div(pixels, ROWS), ROWS * pixel_cost, make_worker, max(_SCRATCH_BYTES // sum(sizes), 1))


def run(
    problem: Deformation,
    image: np.ndarray,
    offset: np.ndarray,
    mask: np.ndarray | None,
    weight: np.ndarray | None = None,
    bias: np.ndarray | None = None,
) -> np.ndarray:
    output = problem.output.empty()
    if not output.size:
        return output
    like, taps = np.dtype(sum_type(problem.output.dtype)).type(0), problem.window.taps
    block_channels = min(problem.channels, max(BLOCK_DEPTH // taps // _SPAN, 1) * _SPAN)
    blocking = block_channels, ceil_div(taps, ceil_div(taps, BLOCK_DEPTH // block_channels))
    entry_cost, sums_pitch, filters = _SAMPLE_COST, 0, None
    if problem.product and weight is not None:
        filters, _owner = pack(weight, bias, problem.product, like)
        entry_cost, sums_pitch = _SAMPLE_COST + filters.row_bytes // like.itemsize, filters.sums_pitch

    for items, source in _sources(problem, like, image, offset, mask):
        part = output[items] if filters else output[items, :, None]
        target = Strided.of(part)
        if filters:
            call = functools.partial(_convolve, like, source, blocking, target, filters, sums_pitch)
        else:
            call = functools.partial(_im2col, like, source, blocking, target)
        _run_tiles(call, len(part) * math.prod(part.shape[2:]), problem.channels * taps * entry_cost, like, sums_pitch)
    return output
