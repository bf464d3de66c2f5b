"""Deformable convolution and its columns: the deformed sampler joined to the product."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from numbadcn._geometry import ceil_div
from numbadcn._problem import Deformation, sum_type
from numbadcn.cpu import layout
from numbadcn.cpu.deform_sampler import TABLE_BYTES, Source, begin_tile, gather
from numbadcn.cpu.memory import Strided, aligned
from numbadcn.cpu.product import BLOCK_DEPTH, PITCH, clear_spare_rows, finish, multiply, pack, store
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
    """`blocking` is a tile's pixels, and a block's channels and taps."""
    tile, block_channels, block_taps = blocking
    table, columns = scratch, scratch + TABLE_BYTES
    sums = columns + tile * PITCH * bytes_of(like)
    taps, plane = source.kernel[0] * source.kernel[1], source.out_size[0] * source.out_size[1]
    for start in range(first, stop, tile):
        pixels = min(tile, stop - start)
        begin_tile(like, table, source, start, pixels)
        clear_spare_rows(like, columns, pixels)
        for channel in range(0, source.channels, block_channels):
            for tap in range(0, taps, block_taps):
                block = (channel, min(block_channels, source.channels - channel), tap, min(block_taps, taps - tap))
                gather(like, columns, table, source, pixels, block)
                multiply(like, sums, pitch, columns, pixels, filters, block)
        finish(like, sums, pitch, filters, output, plane, start, pixels)


@kernel
def _im2col(
    like: Value, source: Value, blocking: Value, output: Value, scratch: Value, first: Value, stop: Value
) -> None:
    tile, block_channels, _ = blocking
    table, columns = scratch, scratch + TABLE_BYTES
    taps, plane = source.kernel[0] * source.kernel[1], source.out_size[0] * source.out_size[1]
    for start in range(first, stop, tile):
        pixels = min(tile, stop - start)
        begin_tile(like, table, source, start, pixels)
        for channel in range(0, source.channels, block_channels):
            channels = min(block_channels, source.channels - channel)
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


def _run_tiles(call: Callable[..., None], pixels: int, pixel_cost: int, scratch_bytes: int) -> None:
    """Share `call(scratch, first, stop)` over the pixels, giving each thread its own scratch."""
    owned = []

    def make_worker() -> Callable[[int, int], None]:
        owned.append(memory := aligned(scratch_bytes))
        scratch = memory.ctypes.data
        return lambda first, stop: call(scratch, first * ROWS, min(stop * ROWS, pixels))

    spread(ceil_div(pixels, ROWS), ROWS * pixel_cost, make_worker, max(_SCRATCH_BYTES // scratch_bytes, 1))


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
    entry_cost, sums_pitch, filters = _SAMPLE_COST, 0, None
    if problem.product and weight is not None:
        filters, _owner = pack(weight, bias, problem.product, like)
        entry_cost, sums_pitch = _SAMPLE_COST + filters.row_bytes // like.itemsize, filters.sums_pitch
    tile = TILE if TILE * sums_pitch < _SCRATCH_BYTES // 8 else ROWS
    block_channels = min(problem.channels, max(BLOCK_DEPTH // taps // _SPAN, 1) * _SPAN)
    blocking = tile, block_channels, ceil_div(taps, ceil_div(taps, BLOCK_DEPTH // block_channels))
    scratch_bytes = TABLE_BYTES + tile * (PITCH * like.itemsize + sums_pitch)

    for items, source in _sources(problem, like, image, offset, mask):
        if filters:
            call = _convolve(like, source, blocking, Strided.of(output[items]), filters, sums_pitch)
        else:
            call = _im2col(like, source, blocking, Strided.of(output[items, :, None]))
        pixels = len(output[items]) * math.prod(problem.window.out_size)
        _run_tiles(call, pixels, problem.channels * taps * entry_cost, scratch_bytes)
    return output
