"""Computes the derivatives of a `Warp`: `sample` with few channels, `grid_sample`, `splat` and `correlate`."""

import math
from collections.abc import Iterator

import numpy as np

from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.core.specs import sum_type
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.memory import kind_of
from numbadcn.cpu.runtime.threads import COPY_COST, threads_for
from numbadcn.cpu.runtime.vectors import TILE
from numbadcn.cpu.samplers.layout import Reader
from numbadcn.cpu.warping import kernels
from numbadcn.cpu.warping.carries import carry_bytes
from numbadcn.cpu.warping.kernels import Input, Operand, Tiles
from numbadcn.cpu.warping.loops import NARROW
from numbadcn.cpu.warping.patches import Patch, patch_of
from numbadcn.problems import Operands
from numbadcn.problems.warping import Warp

_LEAST_ROW = 4  # channels of a group that are read as vectors
_MOST_SPAN = 128  # channels that a thread scatters together
_COPY_BYTES = 8 * 2**20  # of a slice of the input, unless one item takes more
_SUMS_BYTES = 32 * 2**20  # of a thread's sums, unless one vector of channels takes more
_ABSENT = Operand(0, 0, 0, 0, 0, 0, 0, 0, 0)


class _Arrays:
    """An instance describes the operands that have a value at each output, with as many of those along x as can be."""

    def __init__(self, problem: Warp, arrays: list[np.ndarray | None]) -> None:
        taps = problem.operation.taps
        self._problem, self._rank = problem, len(taps.window.out_size)
        strides = [self._by_group(each).strides[3:] for each in arrays if each is not None]
        self._axes: list[int] = []  # that remain, from x outward
        self.sides: list[int] = []
        for axis, side in reversed([*enumerate(taps.window.out_size)]):
            if self.sides and all(each[axis] == each[self._axes[-1]] * self.sides[-1] for each in strides):
                self.sides[-1] *= side
            elif side > 1:
                self._axes, self.sides = [*self._axes, axis], [*self.sides, side]
        self.sides = [1] * (3 - len(self.sides)) + self.sides[::-1]

    def _by_group(self, array: np.ndarray) -> np.ndarray:
        is_query, groups = array.ndim == 2 + self._rank, self._problem.operation.taps.groups
        return array.reshape(len(array), groups, -1, *array.shape[2:]) if is_query else array

    def operand(self, array: np.ndarray | None, items: slice = slice(None)) -> Operand:
        if array is None:
            return _ABSENT
        array, axis = self._by_group(array[items]), 0
        if array.ndim > 3 + self._rank:
            array = array[..., ::-1] if self._problem.frame else array
            array, axis = array[..., -1], array.strides[-1]
        z, y, x = (0, 0, 0, *(array.strides[3 + each] for each in self._axes[::-1]))[-3:]
        item, group, row = array.strides[:3]
        return Operand(array.ctypes.data, item, group, row, z, y, x, axis, kind_of(array))

    def tiles(self, pitch: int) -> Tiles:
        operation, (depth, height, width) = self._problem.operation, self.sides
        counts = operation.taps.groups, operation.group_channels, operation.taps.total
        return Tiles(*counts, depth, height, width, ceil_div(width, TILE), pitch)


def _cost(problem: Warp, channels: int) -> float:
    """Return the cost of one output, for some channels of one group."""
    return problem.operation.taps.total * (math.prod(problem.patch) * (40 + 4 * channels) + 100) + COPY_COST * channels


def _slices(
    image: np.ndarray, like: np.floating, together: int, channels: int
) -> Iterator[tuple[slice, Input, tuple[int, ...]]]:
    """Yield slices of the input with so many channels `together`, each with the steps between its places."""
    size = (1, *image.shape[2:])[-3:]
    reach = sum(abs(step) * (side - 1) for step, side in zip(image.strides[2:], image.shape[2:], strict=True))
    reader = Reader(image, like, together)
    reader.in_place = reader.in_place and reach < 2**31 * like.itemsize  # places have 32 bits
    for items, found in reader.slices(image, _COPY_BYTES):
        steps = [step * (side > 1) for step, side in zip(found[3:6], size, strict=True)]
        unit = like.itemsize if together == 1 else math.gcd(*steps) or 1
        lowest = found.start + sum(min(step * (side - 1), 0) for step, side in zip(steps, size, strict=True))
        own = Input(lowest, found.item, found.span * (channels // together), found.span, unit)
        yield items, own, tuple(step // unit for step in steps)


def _read(problem: Warp, like: np.floating, arrays: _Arrays, given: Operands, outputs: Operands) -> None:
    """Write the derivatives that read the input: by the query, the points, the mask and the parameter."""
    operation, image, is_wide = problem.operation, given.input, given.offset.itemsize == 8
    (pixels, outs), channels = operation.taps.item_pixels, operation.group_channels
    repays = outs * operation.taps.total * math.prod(problem.patch) >= pixels  # a copy
    in_rows = channels >= _LEAST_ROW and (repays or image.strides[1] == like.itemsize == image.itemsize)
    tiles = arrays.tiles(round_up(channels * like.itemsize, VECTOR_BYTES) * in_rows)
    tile_bytes, cost = (
        TILE * (tiles.pitch or channels * like.itemsize),
        min(TILE, tiles.width) * _cost(problem, channels),
    )
    jobs = [(kernels.gather, [outputs.query])] * (outputs.query is not None)
    if any(each is not None for each in outputs.of_samples):
        jobs.append((kernels.multiply, [given.query, *outputs.of_samples]))
    if not pixels:  # no entry exists, but each reads place 0
        image = np.broadcast_to(np.zeros(image.shape[1], like.dtype)[:, None, None], (*image.shape[:2], 1, 1))
    for items, readable, steps in _slices(image, like, channels if in_rows else 1, channels) if jobs else ():
        count = len(image[items]) * tiles.groups * tiles.depth * tiles.height * tiles.across
        for kernel, own in jobs:
            patch = patch_of(problem, like, is_wide, steps, kernel is kernels.multiply)
            operands = tuple(arrays.operand(each, items) for each in (*given.of_samples, *own))
            kernel.parallel_for((like, patch, tiles, readable, operands), count, cost, patch.end + tile_bytes)


def _span(problem: Warp, like: np.floating) -> tuple[int, int]:
    """Return how many channels a thread scatters together, and how many lanes their sums take."""
    taps, channels = problem.operation.taps, problem.operation.group_channels
    (pixels, outs), vector, volumes = taps.item_pixels, VECTOR_BYTES // like.itemsize, taps.items * taps.groups
    shares = ceil_div(threads_for(volumes * outs * _cost(problem, channels)), volumes)
    most = min(max(_SUMS_BYTES // (pixels * like.itemsize), 1), _MOST_SPAN)
    span = ceil_div(channels, max(shares, ceil_div(channels, most)))
    if span == 1 or outs * taps.total * math.prod(problem.patch) < pixels:  # storing the sums would take the longest
        return 1, 1
    return (span, NARROW) if span <= NARROW else (round_up(span, max(vector, NARROW)),) * 2


def _scatter(problem: Warp, like: np.floating, arrays: _Arrays, given: Operands, result: np.ndarray) -> None:
    taps, channels, (span, lanes) = problem.operation.taps, problem.operation.group_channels, _span(problem, like)
    (_, height, width), (pixels, outs) = taps.window.in_3d().size, taps.item_pixels
    patch: Patch = patch_of(problem, like, given.offset.itemsize == 8, (height * width, width, 1), False)
    tiles, flat = arrays.tiles(lanes * like.itemsize), result.reshape(len(result), taps.groups, channels, pixels)
    target = Operand._make([flat.ctypes.data, *flat.strides[:3], 0, 0, flat.strides[3], 0, kind_of(flat)])
    operands = *map(arrays.operand, (*given.of_samples, given.query)), target
    nbytes = (
        patch.end + (TILE + pixels) * tiles.pitch + 8 + carry_bytes(pixels, outs * taps.total * patch.entries, lanes)
    )
    units, cost = taps.items * taps.groups * ceil_div(channels, span), outs * _cost(problem, span) + pixels * span * 8
    kernels.scatter.parallel_for((like, patch, tiles, span, operands), units, cost, nbytes)


def run(problem: Warp, outputs: Operands[np.ndarray], given: Operands[np.ndarray]) -> None:
    like = np.dtype(sum_type(problem.output.dtype)).type(0)
    if not given.offset.size:
        if outputs.input is not None:
            outputs.input[...] = 0
        return
    arrays = _Arrays(problem, [each for own in (given, outputs) for each in (*own.of_samples, own.query)])
    _read(problem, like, arrays, given, outputs) if given.input is not None else None
    if outputs.input is not None and outputs.input.size:
        _scatter(problem, like, arrays, given, outputs.input)
