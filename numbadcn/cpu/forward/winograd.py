"""Runs a layer's 3x3 convolution by Winograd's F(2x2, 3x3), in which a square of 4 outputs takes 16 products, not 36.

Each square's 4x4 inputs are transformed, each of the 16 results meets its own matrix of transformed weights, and the
sums are transformed back. Larger squares would save more, but only in this one does every output combine just the
inputs that it depends on, so that a loud or infinite value stays where it belongs.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbadcn.core.geometry import Window, ceil_div, round_up
from numbadcn.cpu.forward import tiles
from numbadcn.cpu.forward.functions import LANES
from numbadcn.cpu.forward.product import Filters, Panels, finish, next_vectors, weights_at
from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.memory import fill
from numbadcn.cpu.runtime.threads import Kernel, threads_for
from numbadcn.cpu.runtime.vectors import (
    AHEAD_BYTES,
    ROWS,
    TILE,
    VECTORS,
    WIDE_PANEL_BYTES,
    WIDE_VECTORS,
    Emitter,
    Loop,
    Value,
    bytes_of,
    convert,
    multiplier,
    pointer,
)
from numbadcn.cpu.samplers.layout import Image
from numbadcn.cpu.samplers.runs import (
    ADDRESS,
    CHANNEL_BYTES,
    COUNT,
    ITEM,
    RUNS_BYTES,
    Target,
    X,
    Y,
    count_runs,
    list_runs,
    run_at,
)
from numbadcn.problems import Product

_OF_INPUTS = (1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)
_OF_WEIGHTS = (1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)
_OF_SUMS = (1, 1, 1, 0), (0, 1, -1, -1)

_LEAST_SQUARES = 32  # with fewer, reading 16 weights for every 9 costs what the products save
_MOST_CHANNELS = 2048
_MOST_UNEVEN = 16  # a filter's strongest tap over its weakest; up to 10 in timm's ResNets
_MOST_PRUNED = 0.01  # of the weights
_COLUMNS_BYTES = 400_000  # of a block of squares, which then stay in L2
_TRANSFORM_COST = 10  # of an entry, in multiply-adds
_SPARE_BYTES = 4096  # for the tables of addresses, and for the finish

_multiply_wide, _multiply_pair, _multiply_one = (multiplier(vectors, LANES) for vectors in (WIDE_VECTORS, VECTORS, 1))


def _transformer(matrix: Sequence[Sequence[int]]) -> Value:
    """Return `transform(like, targets, target_skip, sources, source_skip)`, which gives `matrix @ square @ matrix.T`.

    Each entry of the square and of the result is LANES values, some bytes past an address in a table.
    """

    def combined(builder: ir.IRBuilder, signs: Sequence[int], values: Sequence[ir.Value]) -> ir.Value:
        terms = sorted((pair for pair in zip(signs, values, strict=True) if pair[0]), key=lambda pair: -pair[0])
        total = terms[0][1]
        for sign, value in terms[1:]:
            total = (builder.fadd if sign > 0 else builder.fsub)(total, value)
        return total

    @intrinsic
    def transform(
        typing_context: Value, like: Value, targets: Value, after: Value, sources: Value, skip: Value
    ) -> Value:
        def emit(context: Value, builder: ir.IRBuilder, signature: Value, values: Value) -> None:
            v, (targets, after, sources, skip) = Emitter(builder, values[0].type, LANES), values[1:]
            square = [v.load(v.load(sources, 8 * at, kind=cgutils.intp_t), skip) for at in range(16)]
            rows = [[combined(builder, signs, square[x::4]) for x in range(4)] for signs in matrix]
            for at, (row, signs) in enumerate(itertools.product(rows, matrix)):
                v.store(combined(builder, signs, row), v.load(targets, 8 * at, kind=cgutils.intp_t), after)

        return types.void(like, *[types.int64] * 4), emit

    return transform


_transform_inputs, _transform_sums = _transformer(_OF_INPUTS), _transformer(_OF_SUMS)


class _Layout(NamedTuple):
    """A unit of work is one of `parts` of the filters, at one `block` of the squares. The rest is a map of scratch."""

    squares: int
    block: int
    parts: int
    plane_bytes: int  # of one of the 16 planes of columns, which is (channels / LANES, block, LANES)
    sums_bytes: int  # of one of the 16 planes of a panel's sums


@helper
@never_inlined
def _fill_columns(like: Value, source: Value, runs: Value, zeros: Value, tables: Value, block: Value) -> None:
    """Transform the inputs of some runs of squares. The first of the `tables` has the planes of columns."""
    (image, channels, (height, width), (top, left)), run_bytes, square = source, LANES * bytes_of(like), 0
    addresses = pointer(zeros, tables + 256)
    for number in range(count_runs(runs)):
        run = run_at(runs, number)
        for first in range(2 * run[X] - left, 2 * (run[X] + run[COUNT]) - left, 2):
            for i in range(4):
                y = 2 * run[Y] - top + i
                row_at = image.start + run[ITEM] * image.item + y * image.y
                for j in range(4):
                    is_inside = (y >= 0) & (y < height) & (first + j >= 0) & (first + j < width)
                    addresses[4 * i + j] = row_at + (first + j) * image.x if is_inside else zeros
            for piece in range(channels // LANES):
                _transform_inputs(like, tables, (piece * block + square) * run_bytes, tables + 256, piece * run_bytes)
            square += 1
    for plane in range(16):  # the product takes ROWS squares at a time, and stray subnormal values would slow it
        for piece in range(channels // LANES if square % ROWS else 0):
            spare = pointer(zeros, tables)[plane] + (piece * block + square) * run_bytes
            fill(like, spare, -square % ROWS * LANES, convert(like, 0))


@helper
@never_inlined
def _multiply(like: Value, filters: Value, place: Value, tables: Value, squares: Value, block: Value) -> None:
    """Multiply each plane of columns by its weights in one panel. The second of the `tables` has the planes of sums."""
    channels, size = filters.group_channels, bytes_of(like)
    for plane in range(16):
        weights, width_bytes = weights_at(filters, 0, place, plane * channels)
        columns, sums, done = pointer(place, tables)[plane], pointer(place, tables + 128)[plane], 0
        outer = Loop(channels // LANES, block * LANES * size, LANES * width_bytes)
        inner = Loop(LANES, size, width_bytes)
        while done < width_bytes:
            taken, step = next_vectors(width_bytes - done)
            for square in range(0, squares, step):
                at, rows = sums + square * WIDE_PANEL_BYTES + done, columns + square * LANES * size
                ahead = weights + channels * (width_bytes + square // step * AHEAD_BYTES)
                if taken == WIDE_PANEL_BYTES:
                    _multiply_wide(like, at, WIDE_PANEL_BYTES, True, rows, weights, ahead, outer, inner)
                elif taken == VECTOR_BYTES:
                    _multiply_one(like, at, WIDE_PANEL_BYTES, True, rows, weights + done, ahead, outer, inner)
                else:
                    _multiply_pair(like, at, WIDE_PANEL_BYTES, True, rows, weights + done, ahead, outer, inner)
            done += taken


@helper
@never_inlined
def _unfold(like: Value, target: Value, runs: Value, lines: Value, rows: Value, tables: Value, nbytes: Value) -> None:
    """Transform a panel's sums into `rows`, one for each output, and list the outputs' runs in `lines`."""
    (_, height, width), targets, square, count = target.size, pointer(rows, tables + 256), 0, 0
    nowhere = tables + 512
    for number in range(count_runs(runs)):
        run = run_at(runs, number)
        pixels, tall = min(2 * run[COUNT], width - 2 * run[X]), min(2, height - 2 * run[Y])
        for x in range(0, pixels, 2):
            for at in range(4):
                y, own = at >> 1, x + (at & 1)
                targets[at] = rows + (y * pixels + own) * WIDE_PANEL_BYTES if (y < tall) & (own < pixels) else nowhere
            for done in range(0, nbytes, LANES * bytes_of(like)):
                _transform_sums(like, tables + 256, done, tables + 128, square * WIDE_PANEL_BYTES + done)
            square += 1
        for y in range(tall):
            line, count = run_at(lines, count), count + 1
            line[COUNT], line[CHANNEL_BYTES] = pixels, run[CHANNEL_BYTES]
            line[ADDRESS] = run[ADDRESS] + y * target.array.y
        rows += tall * pixels * WIDE_PANEL_BYTES
    pointer(rows, lines)[0] = count


@Kernel
def _convolve(
    like: Value, source: Value, targets: Value, layout: Value, filters: Value, scratch: Value, first: Value, stop: Value
) -> None:
    """Fill some units of the output. The `targets` are its pixels, and the first pixel of each of its squares."""
    tables, runs, lines = scratch, scratch + _SPARE_BYTES, scratch + _SPARE_BYTES + RUNS_BYTES
    zeros, panels = lines + RUNS_BYTES, -(-filters.row_bytes // WIDE_PANEL_BYTES)
    columns = zeros + filters.group_channels * bytes_of(like)
    sums = columns + 16 * layout.plane_bytes
    rows = sums + 16 * layout.sums_bytes
    fill(like, zeros, filters.group_channels, convert(like, 0))
    for plane in range(16):
        pointer(rows, tables)[plane] = columns + plane * layout.plane_bytes
        pointer(rows, tables + 128)[plane] = sums + plane * layout.sums_bytes
    for unit in range(first, stop):
        number, share = divmod(unit, layout.parts)
        squares = min(layout.block, layout.squares - number * layout.block)
        list_runs(runs, targets[1], number * layout.block, squares)
        _fill_columns(like, source, runs, zeros, tables, layout.block)
        for panel in range(panels * share // layout.parts, panels * (share + 1) // layout.parts):
            part = Panels(panel * WIDE_PANEL_BYTES, min((panel + 1) * WIDE_PANEL_BYTES, filters.row_bytes))
            _multiply(like, filters, part.start, tables, squares, layout.block)
            _unfold(like, targets[0], runs, lines, rows, tables, part.stop - part.start)
            finish(like, rows - part.start, WIDE_PANEL_BYTES, filters, part, lines, targets[0].array, tables + 1024)


def suits(window: Window, product: Product, items: int, channels: int) -> bool:
    """Return whether a plain convolution is one that gains. Its weights must be kept, as transforming them is slow."""
    fits = (window.kernel, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1)) and product.groups == 1
    squares = items * (window.out_size[0] // 2) * (window.out_size[1] // 2)
    is_large = channels % LANES == 0 and channels <= _MOST_CHANNELS and squares >= _LEAST_SQUARES
    return fits and product.stored and is_large


@np.errstate(invalid="ignore", over="ignore")
def has_even_taps(weight: np.ndarray) -> bool:
    """Return whether each filter weighs its nine taps about alike, as trained ones do.

    A loud pixel leaves its rounding error in every output beside it. That would drown one whose tap there is zero.
    """
    squares = np.einsum("ocyx,ocyx->oyx", weight, weight, dtype=np.result_type(weight, np.float32))
    is_even = (squares.min(axis=(1, 2)) * _MOST_UNEVEN**2 >= squares.max(axis=(1, 2))).all()
    return bool(is_even and np.isfinite(squares).all() and (weight == 0).mean() <= _MOST_PRUNED)


@np.errstate(invalid="ignore", over="ignore")
def transformed(weight: np.ndarray, like: np.floating) -> np.ndarray:
    """Return a weight (O, C, 3, 3) as the one of 16 taps that `run` takes."""
    by_tap = np.moveaxis(weight, 1, -1).reshape(len(weight), 9, -1)
    return (np.kron(_OF_WEIGHTS, _OF_WEIGHTS).astype(like.dtype) @ by_tap).swapaxes(1, 2)


def run(like: np.floating, image: Image, window: Window, output: np.ndarray, filters: Filters) -> tiles.Job:
    channels, width, corners = filters.group_channels, filters.row_bytes // like.itemsize, output[:, :, ::2, ::2]
    squares, panels = corners.size // corners.shape[1], ceil_div(filters.row_bytes, WIDE_PANEL_BYTES)
    most = min(max(_COLUMNS_BYTES // (16 * channels * like.itemsize), TILE // 4), TILE // 2) // ROWS * ROWS
    threads = threads_for(16 * squares * channels * (_TRANSFORM_COST + width))
    block, parts = tiles.cut_work(squares, most, panels, width, _TRANSFORM_COST, threads)
    planes = (round_up(block * nbytes, 64) | 64 for nbytes in (channels * like.itemsize, WIDE_PANEL_BYTES))
    layout = _Layout(squares, block, parts, *planes)
    scratch_bytes = _SPARE_BYTES + 2 * RUNS_BYTES + channels * like.itemsize + 16 * layout.plane_bytes
    scratch_bytes += 20 * layout.sums_bytes
    source, targets = (image, channels, window.size, window.padding), (Target.of(output), Target.of(corners))
    units, cost = ceil_div(squares, block) * parts, 16 * block * channels * (_TRANSFORM_COST + width / parts)
    return tiles.done(_convolve, (like, source, targets, layout, filters), units, cost, scratch_bytes)
