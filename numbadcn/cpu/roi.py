"""Runs RoI pooling, in vectors over channels.

A bin's samples are a grid, so along each axis they merge into one weight for each pixel. NumPy lists those.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import float64, int64
from scipy import sparse

from numbadcn.core.geometry import ceil_div
from numbadcn.core.specs import sum_type
from numbadcn.cpu.runtime.compiler import helper, reassociating
from numbadcn.cpu.runtime.memory import Strided, fill, read_run, write_run
from numbadcn.cpu.runtime.threads import Kernel, threads_for
from numbadcn.cpu.runtime.vectors import Value, bytes_of, convert, pointer, vectorise_freely
from numbadcn.cpu.samplers.batch import Batch
from numbadcn.problems import Backward, Forward, Operands
from numbadcn.sampling.boxes import BinSamples, bin_graph, sample_graph
from numbadcn.sampling.corners import neighbours_graph
from numbadcn.sampling.taps import Taps

_SLICE_BYTES = 32 * 2**20  # of the input's rows
_MOST_BINS, _MOST_SAMPLES = 2**14, 2**18  # that are listed at once
_SPAN = 512  # the channels that are taken together
_TERM_COST = 4  # in multiply-adds
_MOST_FLOAT32_TERMS = 2048  # in one pixel's gradient. With more, the sums are made again in float64
_COUNTED = 17  # one bin in so many is counted for that


class _Terms(NamedTuple):
    """`_Terms` holds the addresses of a sparse matrix along one axis, with a row for each bin."""

    starts: int
    steps: int  # in bytes from the item's start
    factors: int  # a weight and its slope


class _Work(NamedTuple):
    places: int  # for each bin: the bytes to its item's first channel, and to its own in `pooled`
    down: _Terms
    across: _Terms
    bins: int
    channels: int  # of a class
    spacing: int  # of those, in a pixel's row
    pooled: Strided  # the output, or its gradient


@helper
def _add(target: Value, target_step: Value, source: Value, source_step: Value, weight: Value, count: Value) -> None:
    vectorise_freely()
    if target_step == source_step == 1:
        for index in range(count):
            target[index] += weight * source[index]
    else:
        for index in range(count):
            target[index * target_step] += weight * source[index * source_step]


@helper
@reassociating
def _dot(like: Value, grad: Value, pixel: Value, step: Value, count: Value) -> Value:
    total = convert(like, 0)
    if step == 1:
        for index in range(count):
            total += grad[index] * pixel[index]
    else:
        for index in range(count):
            total += grad[index] * pixel[index * step]
    return total


@helper
def _terms(terms: Value, number: Value) -> Value:
    return range(pointer(int64(0), terms.starts)[number], pointer(int64(0), terms.starts)[number + 1])


@helper
def _term(terms: Value, number: Value) -> Value:
    factors = pointer(float64(0), terms.factors + 16 * number)
    return pointer(int64(0), terms.steps)[number], factors[0], factors[1]


@helper
def _places(like: Value, work: Value, number: Value, channel: Value) -> Value:
    places = pointer(int64(0), work.places + 16 * number)
    pooled_at = work.pooled.start + places[1] + channel * work.pooled.channel
    return places[0] + channel * work.spacing * bytes_of(like), pooled_at


@Kernel
def _pool(like: Value, work: Value, image: Value, scratch: Value, first: Value, stop: Value) -> None:
    """Pool some bins. Each row has a sum of its own, so that a large bin keeps its accuracy."""
    sums, row = scratch, scratch + 8 * _SPAN
    for number in range(first, stop):
        for channel in range(0, work.channels, _SPAN):
            count, (skipped, pooled_at) = min(_SPAN, work.channels - channel), _places(like, work, number, channel)
            fill(like, sums, count, convert(like, 0))
            for y in _terms(work.down, number):
                down, y_weight, _ = _term(work.down, y)
                fill(like, row, count, convert(like, 0))
                for x in _terms(work.across, number):
                    across, x_weight, _ = _term(work.across, x)
                    pixel = pointer(like, image + skipped + down + across)
                    _add(pointer(like, row), 1, pixel, work.spacing, convert(like, x_weight), count)
                _add(pointer(like, sums), 1, pointer(like, row), 1, convert(like, y_weight), count)
            write_run(like, pooled_at, work.pooled.channel, work.pooled.kind, sums, count)


@Kernel
def _find_slopes(like: Value, work: Value, image: Value, slopes: Value, grad: Value, first: Value, stop: Value) -> None:
    for number in range(first, stop):
        found = pointer(float64(0), slopes + 16 * number)
        for channel in range(0, work.channels, _SPAN):
            count, (skipped, pooled_at) = min(_SPAN, work.channels - channel), _places(like, work, number, channel)
            read_run(like, grad, pooled_at, work.pooled.channel, count, work.pooled.kind)
            for y in _terms(work.down, number):
                down, y_weight, y_slope = _term(work.down, y)
                for x in _terms(work.across, number):
                    across, x_weight, x_slope = _term(work.across, x)
                    pixel = pointer(like, image + skipped + down + across)
                    dot = _dot(like, pointer(like, grad), pixel, work.spacing, count)
                    found[0] += y_weight * x_slope * dot
                    found[1] += y_slope * x_weight * dot


@Kernel
def _scatter(like: Value, work: Value, sums: Value, span: Value, grad: Value, first: Value, stop: Value) -> None:
    """Add to the input's gradient. A thread takes every bin, for a `span` of channels that no other adds to."""
    for channel in range(first * span, stop * span, span):
        for number in range(work.bins):
            count, (skipped, pooled_at) = min(span, work.channels - channel), _places(like, work, number, channel)
            read_run(like, grad, pooled_at, work.pooled.channel, count, work.pooled.kind)
            for y in _terms(work.down, number):
                down, y_weight, _ = _term(work.down, y)
                for x in _terms(work.across, number):
                    across, x_weight, _ = _term(work.across, x)
                    pixel = pointer(like, sums + skipped + down + across)
                    _add(pixel, work.spacing, pointer(like, grad), 1, convert(like, y_weight * x_weight), count)


def _along(taps: Taps, axis: int, samples: BinSamples, step_bytes: int) -> list[np.ndarray]:
    """Return the arrays of `_Terms`. A complex number holds a weight and its slope while repeated pixels are merged."""
    size, totals = taps.window.size[axis], samples.total.astype(np.int64)
    bins = np.repeat(np.arange(len(totals)), totals)
    numbers = np.arange(len(bins)) - (totals.cumsum() - totals)[bins]
    whole, move = sample_graph()(samples.first[bins], samples.step[bins], numbers, size)
    around, stretch = neighbours_graph(taps.rule, 1 + axis)(whole, move, size), samples.by_offset[bins]
    stretch, slopes = stretch * (move != 0) if taps.in_boxes.sensitive else stretch, taps.rule.factors(1 + axis, True)
    factors = [
        samples.share[bins] * (weight + 1j * stretch * slope)
        for weight, slope in zip(around.weights, slopes(around.fraction), strict=True)
    ]
    places = np.tile(bins, len(factors)), np.concatenate(around.indices)
    matrix = sparse.csr_array((np.concatenate(factors), places), shape=(len(totals), max(size, 1)))
    return [matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64) * step_bytes, matrix.data]


def _reads(terms: list[np.ndarray], step_bytes: int, firsts: np.ndarray, size: int) -> sparse.csr_array:
    """Return which of `size` rows, or columns, each counted bin reads. A bin's steps are from its own of `firsts`."""
    starts, steps, _ = terms
    indices = steps // step_bytes + np.repeat(firsts, np.diff(starts))
    return sparse.csr_array((np.ones(len(steps)), indices, starts), (len(firsts), size))[::_COUNTED]


class _Bins:
    """`_Bins` holds some bins, each as its box, class, row and column, with their samples down and across."""

    def __init__(
        self, taps: Taps, rois: np.ndarray, offset: np.ndarray | None, chosen: np.ndarray, numbers: np.ndarray
    ) -> None:
        boxes = taps.in_boxes
        box, own, *place = np.unravel_index(numbers, (len(chosen), taps.groups, *boxes.bins))
        self.box, self.own, self.place, self.taps = chosen[box], own, place, taps
        self.part = [index * parts // bins for index, parts, bins in zip(place, boxes.parts, boxes.bins, strict=True)]
        self.samples = []
        for axis in (0, 1):
            move = 0 if offset is None else offset[self.box, 2 * own + 1 - axis, *self.part]
            edges = rois[self.box, 2 - axis], rois[self.box, 4 - axis]
            sizes = boxes.bins[axis], taps.window.size[axis]
            self.samples.append(bin_graph(boxes.sensitive)(*edges, move, place[axis], *sizes, *boxes[-3:]))
        self.is_nan = np.isnan(self.samples[0].share * self.samples[1].share)

    def works(
        self, items: np.ndarray, channels: int, item_bytes: int, pooled: np.ndarray, hits: np.ndarray | None
    ) -> Iterator[tuple[_Work, slice, int]]:
        """Yield runs of the bins, each with its cost for a bin. `items` has each box's place in the slice, or -1.

        It adds to any `hits`, (items * height, width), an estimate of how many bins read each pixel.
        """
        boxes = self.taps.in_boxes
        height, width = self.taps.window.size
        own_channels, maps = pooled.shape[1] // self.taps.groups, math.prod(boxes.maps)
        item = items[self.box]
        y, x = (index * side // bins for index, side, bins in zip(self.place, boxes.maps, boxes.bins, strict=True))
        first = item * height * width * channels + self.own * own_channels * maps + y * boxes.maps[1] + x
        pooled_at = np.stack([self.box, self.own * own_channels, *self.place], axis=1) @ pooled.strides
        places, exists = np.stack([first * item_bytes, pooled_at], axis=1), item >= 0
        samples = [each._replace(total=each.total * exists) for each in self.samples]
        runs = (samples[0].total + samples[1].total).cumsum() // _MOST_SAMPLES
        for start, count in zip(*np.unique(runs, return_index=True, return_counts=True)[1:], strict=True):
            run, steps = slice(start, start + count), (width * channels * item_bytes, channels * item_bytes)
            arrays = [
                _along(self.taps, axis, BinSamples(*(field[run] for field in samples[axis])), steps[axis])
                for axis in (0, 1)
            ]
            if hits is not None:
                rows = _reads(arrays[0], steps[0], item[run] * height, len(hits))
                found = (rows.T @ _reads(arrays[1], steps[1], 0 * item[run], width)).tocoo()
                hits[found.coords] += _COUNTED * found.data
            down, across = (_Terms(*(array.ctypes.data for array in own)) for own in arrays)
            work = _Work(places[run].ctypes.data, down, across, int(count), own_channels, maps, Strided.of(pooled))
            terms = np.mean(np.diff(arrays[0][0]) * np.diff(arrays[1][0]) + 1)
            yield work, run, int(_TERM_COST * terms * own_channels)

    @classmethod
    def of_boxes(cls, taps: Taps, rois: np.ndarray, offset: np.ndarray | None, chosen: np.ndarray) -> Iterator["_Bins"]:
        total = len(chosen) * taps.groups * taps.in_boxes.bins[0] * taps.in_boxes.bins[1]
        for first in range(0, total, _MOST_BINS):
            yield cls(taps, rois, offset, chosen, np.arange(first, min(first + _MOST_BINS, total)))


@np.errstate(invalid="ignore", over="ignore")
def run(problem: Forward | Backward, result: Any, given: Operands[np.ndarray]) -> None:
    kind = sum_type(given.input.dtype.name)
    if _run_in(np.dtype(kind).type(0), problem, result, given) > _MOST_FLOAT32_TERMS and kind == "float32":
        _run_in(np.float64(0), problem, Operands(sums := np.empty_like(result.input, np.float64)), given)
        result.input[...] = sums


def _run_in(like: np.floating, problem: Forward | Backward, result: Any, given: Operands[np.ndarray]) -> float:
    """Run a pass with sums of the type of `like`. Return about how many terms the longest sum of a gradient had."""
    (taps, channels), is_backward = problem.operation[:2], isinstance(problem, Backward)
    image, rois, offset = given.input, given.boxes, given.offset
    grads, pooled = (result, given.grad) if is_backward else (Operands(), result)
    rois, item_pixels, most_hits = rois.astype(np.float64), taps.item_pixels[0], 0.0
    batch = Batch(problem.operation, like, image, image, (), _SLICE_BYTES)
    grad_offset = np.zeros(np.shape(grads.offset))
    slices = [each.inputs for each in batch.slices if each.inputs] or [range(0)]
    reader = batch.pixel_rows(image if grads.offset is not None or not is_backward else None, max(map(len, slices)))
    writer = batch.pixel_rows(grads.input, max(map(len, slices)))
    rois[~((rois[:, 0] >= 0) & (rois[:, 0] < len(image)))] = -1, np.nan, 0, 0, 0  # which gives NaN
    items = np.where(item_pixels > 0, rois[:, 0], -1).astype(np.int64)

    for pixels in slices:  # the first also takes the boxes that have no pixels to read
        own = np.where(
            (pixels.start <= items * item_pixels) & (items * item_pixels < pixels.stop),
            items - pixels.start // max(item_pixels, 1),
            -1,
        )
        chosen = np.flatnonzero((own >= 0) | ((items < 0) & (pixels is slices[0])))
        reader.move(pixels if len(chosen) else pixels[:0], stores=False)
        writer.clear(pixels)
        counts = grads.input is not None and pixels and len(chosen) * math.prod(pooled.shape[2:]) > _MOST_FLOAT32_TERMS
        hits = np.zeros((len(pixels) // image.shape[3], image.shape[3])) if counts else None
        for bins in _Bins.of_boxes(taps, rois, offset, chosen):
            slopes = np.zeros((len(bins.box), 2))
            for work, part, cost in bins.works(own, channels, like.itemsize, pooled, hits):
                if not is_backward:
                    _pool.parallel_for((like, work, reader.rows(pixels).start), work.bins, cost, 16 * _SPAN)
                if grads.offset is not None:
                    arguments = like, work, reader.rows(pixels).start, slopes[part].ctypes.data
                    _find_slopes.parallel_for(arguments, work.bins, cost, 8 * _SPAN)
                if grads.input is not None:
                    span = min(ceil_div(work.channels, 16 * threads_for(work.bins * cost)) * 16, _SPAN)
                    arguments, spans = (like, work, writer.rows(pixels).start, span), ceil_div(work.channels, span)
                    _scatter.parallel_for(arguments, spans, work.bins * cost / spans, 8 * _SPAN)
            slopes[bins.is_nan] = np.nan
            if grads.offset is not None:
                np.add.at(
                    grad_offset,
                    (bins.box[:, None], 2 * bins.own[:, None] + [0, 1], *(each[:, None] for each in bins.part)),
                    slopes,
                )
            elif not is_backward:
                box, group, row, column = (each[bins.is_nan] for each in (bins.box, bins.own, *bins.place))
                pooled.reshape(len(rois), taps.groups, -1, *pooled.shape[2:])[box, group, :, row, column] = np.nan
        writer.move(pixels, stores=True)
        most_hits = most_hits if hits is None else max(most_hits, hits.max())
    if grads.offset is not None:
        grads.offset[...] = grad_offset
    return most_hits
