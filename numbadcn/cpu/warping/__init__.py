"""Computes the derivatives of a `Warp`: `sample` with few channels, `grid_sample`, `splat` and `correlate`."""

import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from numbadcn.core.arrays import library_of
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.core.specs import Spec, sum_type
from numbadcn.cpu.runtime.machine import VECTOR_BYTES
from numbadcn.cpu.runtime.memory import KINDS, Strided, aligned
from numbadcn.cpu.runtime.threads import COPY_COST, Launch, Relative, threads_for
from numbadcn.cpu.runtime.vectors import TILE, TRANSPOSED
from numbadcn.cpu.samplers import layout
from numbadcn.cpu.warping import kernels, planes
from numbadcn.cpu.warping.carries import carry_bytes
from numbadcn.cpu.warping.loops import NARROW
from numbadcn.cpu.warping.patches import patch_of
from numbadcn.cpu.warping.tiles import Input, Located, Operand, Outputs, Tiles
from numbadcn.problems import Operands
from numbadcn.problems.warping import Warp

_LEAST_ROW = 4  # channels of a group that are read as vectors
_CACHED_BYTES = 2**20  # of a group's planes that stay in L2
_MOST_SPAN = 128  # channels that a thread scatters together
_COPY_BYTES = 8 * 2**20  # of a slice of the input, unless one item takes more
_SUMS_BYTES = 32 * 2**20  # of a thread's sums, unless one vector of channels takes more


def _cost(problem: Warp, channels: int) -> float:
    """Return the cost of one output, for some channels of one group."""
    return problem.operation.taps.total * (math.prod(problem.patch) * (40 + 4 * channels) + 100) + COPY_COST * channels


def _takes_rows(problem: Warp, like: np.floating, image: Spec) -> bool:
    """Return whether to read the input in vectors of channels, and not a plane at a time in vectors of pixels.

    Planes cost less for each point, and more for each corner of each channel, above all where that misses the cache.
    """
    taps, channels = problem.operation.taps, problem.operation.group_channels
    (pixels, outs), is_adjacent = taps.item_pixels, image.strides[1] == 1 and image.dtype == like.dtype.name
    is_list = outs == max(taps.window.out_size) and len(taps.moved) > 1  # of points, which may lie anywhere
    is_cached = channels * pixels * like.itemsize <= _CACHED_BYTES
    most_loads = 16 if is_adjacent else 64 if is_cached else 16 if is_list else 32
    if channels < _LEAST_ROW or channels * max(taps.corners, 4) * problem.displacements.total <= most_loads:
        return False
    return is_adjacent or outs * taps.total * math.prod(problem.patch) >= pixels  # which repays a copy


def _input_of(
    found: layout.Image, size: tuple[int, ...], spans: int, place_bytes: int = 0
) -> tuple[Input, tuple[int, ...]]:
    """Return an input with so many `spans` in a group, and the steps between its places along (z, y, x)."""
    steps = [step * (side > 1) for step, side in zip(found[3:6], size, strict=True)]
    unit = place_bytes or math.gcd(*steps) or 1
    lowest = found.start + sum(min(step * (side - 1), 0) for step, side in zip(steps, size, strict=True))
    return Input(lowest, found.item, found.span * spans, found.span, unit), tuple(step // unit for step in steps)


class Plan:
    """A plan has all of a problem's work that follows from the specs, so that a call only gives it addresses.

    Both dicts go by the names of `Operands`. A call lists the addresses of their arrays, in the same order.
    """

    def __init__(self, problem: Warp, reads: dict[str, Spec], writes: dict[str, Spec]) -> None:
        self._problem, self._like = problem, np.dtype(sum_type(problem.output.dtype)).type(0)
        self._given, self._wanted = (
            Operands(**{name: Located(Relative.to(at), own[name]) for at, name in enumerate(own, first)})
            for own, first in ((reads, 0), (writes, len(reads)))
        )
        self._copy, self._copy_bytes = Relative.to(len(reads) + len(writes)), 0
        arrays = [each for own in (self._given, self._wanted) for each in (*own.of_samples, own.query) if each]
        self._outputs, has_points = Outputs(problem, arrays), 0 not in reads["offset"].shape
        self._launches = [*self._reading()] if has_points and "input" in reads else []
        self._scatters = "input" in writes and 0 not in writes["input"].shape
        self._scatterings: dict[int, Launch] = {}  # by the number of threads
        taps, channels = problem.operation.taps, problem.operation.group_channels
        self._scatter_cost = taps.items * taps.groups * taps.item_pixels[1] * _cost(problem, channels)

    def __call__(self, addresses: list[int]) -> None:
        if self._copy_bytes:
            copy = aligned(self._copy_bytes)
            addresses = [*addresses, copy.ctypes.data]
        for launch in self._launches:
            launch(addresses)
        if self._scatters:
            if (threads := threads_for(self._scatter_cost)) not in self._scatterings:
                self._scatterings[threads] = self._scattering(threads)
            self._scatterings[threads](addresses)

    def _slices(self, together: int) -> Iterator[tuple[slice, layout.Image, list[Launch]]]:
        """Yield slices of the input with so many channels `together`, each with any launch that copies it."""
        like, (start, spec) = self._like, self._given.input
        source = Strided.at(start, spec)
        # Places have 32 bits.
        reach = sum(abs(step) * (side - 1) for step, side in zip(spec.strides[2:], spec.shape[2:], strict=True))
        if 0 in spec.shape[2:]:  # no entry exists, but each reads place 0
            self._copy_bytes = together * like.itemsize
            yield slice(0, spec.shape[0]), layout.Image(self._copy, 0, 0, 0, 0, 0, together), []
        elif spec.dtype == like.dtype.name and 1 in (spec.strides[1], together) and reach < 2**31 - 1:
            yield slice(0, spec.shape[0]), layout.in_place(source, together), []
        else:
            for items in layout.batch_slices(spec.shape, like, _COPY_BYTES):
                own, shape = source._replace(start=start + items.start * source.item), spec.shape[1:]
                image, job = layout.repacking(like, own, (items.stop - items.start, *shape), together, self._copy)
                self._copy_bytes = max(self._copy_bytes, (items.stop - items.start) * image.item)
                yield items, image, [layout.repack_rows.launch(*job)]

    def _operands(self, arrays: Iterable[Located | None], first_item: int = 0) -> tuple[Operand, ...]:
        return tuple(self._outputs.operand(each, first_item) for each in arrays)

    def _reading(self) -> Iterator[Launch]:
        """Yield the launches for the derivatives that read the input, which are all but that by the input."""
        problem, like, given, wanted = self._problem, self._like, self._given, self._wanted
        jobs = [(False, [wanted.query])] * bool(wanted.query)
        jobs += [(True, [given.query, *wanted.of_samples])] * any(wanted.of_samples)
        channels, size = problem.operation.group_channels, problem.operation.taps.window.in_3d().size
        in_rows = _takes_rows(problem, like, given.input.spec)
        for items, found, copying in self._slices(channels if in_rows else 1) if jobs else ():
            yield from copying
            image, steps = _input_of(found, size, 1) if in_rows else _input_of(found, size, channels, like.itemsize)
            for multiplies, own in jobs:
                arrays, count = self._operands((*given.of_samples, *own), items.start), items.stop - items.start
                if in_rows:
                    patch = patch_of(problem, like, given.offset.spec.dtype == "float64", steps, multiplies)
                    kernel, tiles = kernels.multiply if multiplies else kernels.gather, self._outputs.tiles(TILE)
                    nbytes = patch.end + TILE * round_up(channels * like.itemsize, VECTOR_BYTES)
                    yield kernel.launch((like, patch, tiles, image, arrays), *self._work(tiles, count), nbytes)
                else:
                    sweep = planes.sweep_of(problem, like, steps, arrays)
                    tiles = self._outputs.tiles(sweep.length)
                    yield planes.sweep_tiles.launch((like, sweep, tiles, image), *self._work(tiles, count), sweep.end)

    def _work(self, tiles: Tiles, items: int) -> tuple[int, float]:
        """Return how many tiles so many `items` have, and the cost of each."""
        count = items * tiles.groups * tiles.depth * tiles.height * tiles.across
        return count, min(tiles.length, tiles.width) * _cost(self._problem, tiles.channels)

    def _span(self, threads: int) -> tuple[int, int]:
        """Return how many channels a thread scatters together, and how many lanes their sums take."""
        problem, like = self._problem, self._like
        taps, channels = problem.operation.taps, problem.operation.group_channels
        (pixels, outs), vector = taps.item_pixels, VECTOR_BYTES // like.itemsize
        most = min(max(_SUMS_BYTES // (pixels * like.itemsize), 1), _MOST_SPAN)
        span = ceil_div(channels, max(ceil_div(threads, taps.items * taps.groups), ceil_div(channels, most)))
        if span == 1 or outs * taps.total * math.prod(problem.patch) < pixels:  # storing the sums would take longest
            return 1, 1
        if span < TRANSPOSED:  # so few channels would be moved to and from wider sums one value at a time
            return ceil_div(span, ceil_div(span, NARROW)), NARROW
        return (round_up(span, max(vector, NARROW)),) * 2

    def _scattering(self, threads: int) -> Launch:
        """Return the launch for the derivative by the input."""
        problem, like, given, (start, result) = self._problem, self._like, self._given, self._wanted.input
        taps, channels, (span, lanes) = problem.operation.taps, problem.operation.group_channels, self._span(threads)
        (_, height, width), (pixels, outs) = taps.window.in_3d().size, taps.item_pixels
        patch = patch_of(problem, like, given.offset.spec.dtype == "float64", (height * width, width, 1), False)
        flat = result.viewed((taps.items, taps.groups, channels, pixels))
        assert flat
        item, group, row, x = flat.byte_strides
        target = Operand(start, item, group, row, 0, 0, x, 0, KINDS[flat.dtype])
        operands = *self._operands((*given.of_samples, given.query)), target
        nbytes = patch.end + (TILE + pixels) * lanes * like.itemsize + 8
        nbytes += carry_bytes(pixels, outs * taps.total * patch.entries, lanes)
        units, cost = (
            taps.items * taps.groups * ceil_div(channels, span),
            outs * _cost(problem, span) + pixels * span * 8,
        )
        return kernels.scatter.launch(
            (like, patch, self._outputs.tiles(TILE), (span, lanes), operands), units, cost, nbytes
        )


@functools.lru_cache(maxsize=256)
def plan_of(problem: Warp, reads: tuple[tuple[str, Spec], ...], writes: tuple[tuple[str, Spec], ...]) -> Plan:
    """Return the plan for arrays of these names and specs. A caller that holds it keeps its code from being freed."""
    return Plan(problem, dict(reads), dict(writes))


def run(problem: Warp, outputs: Operands[np.ndarray], given: Operands[np.ndarray]) -> None:
    """Fill the `outputs`, for a caller that holds no `Plan`."""
    named = [[(name, each) for name, each in own._asdict().items() if each is not None] for own in (given, outputs)]
    specs = (tuple((name, library_of(name, each).describe(name, each)) for name, each in own) for own in named)
    plan_of(problem, *specs)([each.ctypes.data for own in named for _, each in own])
