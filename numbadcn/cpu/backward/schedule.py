"""How the backward pass shares a batch among threads.

The shapes alone cut the batch into slices. Each has its own input pixels and its own term of the weights' gradient,
and the terms are added in order. So the number of threads decides only the microbatches, which are the runs of
slices that are in hand at once.
"""

from collections.abc import Iterator
from typing import NamedTuple

from numbadcn._geometry import ceil_div
from numbadcn._settings import get_num_threads
from numbadcn.cpu.backward.buffers import Shapes
from numbadcn.cpu.runtime.threads import threads_for
from numbadcn.cpu.samplers.batch import Slice

SLICE_BYTES = 8 * 2**20  # of a slice's copy of the input, and of its gradient's sums
MICROBATCH_BYTES = 64 * 2**20  # likewise, unless one slice takes more
_SLICE_PIXELS = 1024  # of the output, which are worth a term
_TERMS_BYTES = 48 * 2**20
_TERM_BYTES = 3 * 2**20  # a worker goes through the weights and its term for each chunk, so they must stay in cache
_TOGETHER_POWER = 0.6  # n threads that work together gain about n to this power


class Microbatch(NamedTuple):
    inputs: range
    outputs: list[range]  # of the slices that have any
    workers: int  # or 0, if the threads work together


def has_terms(shapes: Shapes) -> bool:
    """If not, the slices take turns to add to the weights' gradient itself."""
    return shapes.weight_bytes <= _TERM_BYTES


def slice_bytes(shapes: Shapes, inputs: int, outputs: int) -> int:
    """For a batch whose input and output have so many values."""
    batch = shapes.operation.taps.items
    items = ceil_div(_SLICE_PIXELS * shapes.operation.filters * batch, outputs)
    nbytes = items * inputs // batch * shapes.like.itemsize
    return min(nbytes, SLICE_BYTES) if has_terms(shapes) else SLICE_BYTES


def _microbatch(shapes: Shapes, slices: list[Slice]) -> Microbatch:
    outputs = [each.outputs for each in slices if each.outputs]
    pixels, longest = sum(map(len, outputs)), max(map(len, outputs), default=0)
    threads = threads_for(pixels * shapes.pixel_cost)
    workers = min(threads, len(outputs), shapes.most_tiles)
    alone = min(workers * longest, pixels) >= longest * threads**_TOGETHER_POWER
    return Microbatch(range(slices[0].inputs.start, slices[-1].inputs.stop), outputs, workers if alone else 0)


def plan_microbatches(shapes: Shapes, slices: list[Slice]) -> Iterator[Microbatch]:
    """Past SLICE_BYTES, a microbatch ends as soon as it would keep all the threads equally busy."""
    threads, pixel_bytes = get_num_threads(), shapes.operation.channels * shapes.like.itemsize
    most = _TERMS_BYTES // max(shapes.weight_bytes, 1) if has_terms(shapes) else 1
    microbatch, longest = slices[:1], 0
    for each in slices[1:]:
        longest, nbytes = (
            max(longest, len(microbatch[-1].outputs)),
            (each.inputs.stop - microbatch[0].inputs.start) * pixel_bytes,
        )
        even = len(microbatch) % threads == 0 and each.outputs.start - microbatch[0].outputs.start >= threads * longest
        if len(microbatch) == most or nbytes > (SLICE_BYTES if even else MICROBATCH_BYTES):
            yield _microbatch(shapes, microbatch)
            microbatch, longest = [], 0
        microbatch.append(each)
    yield _microbatch(shapes, microbatch)
