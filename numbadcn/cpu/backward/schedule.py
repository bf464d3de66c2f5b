"""Decides how the backward pass shares a batch among threads.

The shapes alone cut the batch into slices. Each has its own input pixels and its own term of the weights' gradient,
and the terms are added in order. So the number of threads decides only the microbatches, which are the runs of
slices that are in hand at once. A few large slices are cut again into bands of the output, each with its own term.
"""

from collections.abc import Iterator
from typing import NamedTuple

from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.core.settings import get_num_threads
from numbadcn.cpu.backward.buffers import Shapes
from numbadcn.cpu.runtime.threads import threads_for
from numbadcn.cpu.runtime.vectors import TILE
from numbadcn.cpu.samplers.batch import Slice

SLICE_BYTES = 8 * 2**20  # of a slice's copy of the input, and of its gradient's sums
MICROBATCH_BYTES = 64 * 2**20  # likewise, unless one slice takes more
_SLICE_PIXELS = 1024  # of the output, which are worth a term
_TERMS_BYTES = 48 * 2**20
_TERM_BYTES = 3 * 2**20  # a worker goes through the weights and its term for each chunk, so they must stay in cache
_LEAST_BANDS, _MOST_BANDS = 8, 16  # in a batch. Fewer would not keep many threads apart
_BANDS_BYTES = 128 * 10**6  # of their sums
_BAND_VALUE_COST = 120  # multiply-adds that a band needs for each value of its slice's input, as it may reach them all
_TOGETHER_POWER = 0.6  # n threads that work together gain about n to this power


class Microbatch(NamedTuple):
    inputs: range
    outputs: list[range]  # of the slices that have any, or of their bands
    band_inputs: list[range]  # if there are bands: the pixels of each one's slice, counted from the first of `inputs`
    workers: int  # or 0, if the threads work together

    @property
    def at_once(self) -> int:
        """Return how many of the `outputs` are in hand at once. Bands take turns with their terms and sums."""
        return self.workers or 1 if self.band_inputs else max(len(self.outputs), 1)


def has_terms(shapes: Shapes) -> bool:
    """Return whether each slice has its own term of the weights' gradient. If not, they take turns to add to it."""
    return shapes.weight_bytes <= _TERM_BYTES


def slice_bytes(shapes: Shapes, inputs: int, outputs: int) -> int:
    """Return the bytes of input in one slice, for a batch whose input and output have so many values."""
    batch = shapes.operation.taps.items
    items = ceil_div(_SLICE_PIXELS * shapes.operation.filters * batch, outputs)
    nbytes = items * inputs // batch * shapes.like.itemsize
    return min(nbytes, SLICE_BYTES) if has_terms(shapes) else SLICE_BYTES


def _count_bands(shapes: Shapes, slices: list[Slice]) -> int:
    """Return the bands in each slice. Given points and attention have one, as a band would reach all of the input."""
    taps, (inputs, outputs) = shapes.operation.taps, (max(map(len, each)) for each in zip(*slices, strict=True))
    if taps.points or taps.levels or not has_terms(shapes):
        return 1
    values = max(inputs * shapes.operation.channels, 1)
    fitting = min(_MOST_BANDS, _BANDS_BYTES // (values * shapes.like.itemsize)) // len(slices)
    count = min(fitting, outputs // _SLICE_PIXELS, outputs * shapes.pixel_cost // (values * _BAND_VALUE_COST))
    return count if count * len(slices) >= _LEAST_BANDS else 1


def _microbatch(shapes: Shapes, slices: list[Slice], bands: int) -> Microbatch:
    inputs, outputs, band_inputs = range(slices[0].inputs.start, slices[-1].inputs.stop), [], []
    for own, pixels in slices:
        step = round_up(max(ceil_div(len(pixels), bands), 1), TILE)
        for first in range(0, len(pixels), step):
            outputs.append(pixels[first : first + step])
            band_inputs += [range(own.start - inputs.start, own.stop - inputs.start)] * (bands > 1)
    total, longest = sum(map(len, outputs)), max(map(len, outputs), default=0)
    threads = threads_for(total * shapes.pixel_cost)
    workers = min(threads, len(outputs), shapes.most_tiles)
    alone = min(workers * longest, total) >= longest * threads**_TOGETHER_POWER
    return Microbatch(inputs, outputs, band_inputs, workers if alone else 0)


def plan_microbatches(shapes: Shapes, slices: list[Slice]) -> Iterator[Microbatch]:
    """Group slices into microbatches. Past SLICE_BYTES, one ends as soon as it would keep all threads equally busy."""
    threads, pixel_bytes = get_num_threads(), shapes.operation.channels * shapes.like.itemsize
    most = _TERMS_BYTES // max(shapes.weight_bytes, 1) if has_terms(shapes) else 1
    microbatch, longest, bands = slices[:1], 0, _count_bands(shapes, slices)
    for each in slices[1:]:
        longest = max(longest, len(microbatch[-1].outputs))
        nbytes = (each.inputs.stop - microbatch[0].inputs.start) * pixel_bytes
        even = len(microbatch) % threads == 0 and each.outputs.start - microbatch[0].outputs.start >= threads * longest
        if len(microbatch) == most or nbytes > (SLICE_BYTES if even else MICROBATCH_BYTES):
            yield _microbatch(shapes, microbatch, bands)
            microbatch, longest = [], 0
        microbatch.append(each)
    yield _microbatch(shapes, microbatch, bands)
