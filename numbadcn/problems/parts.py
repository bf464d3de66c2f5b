"""Turns a plain or transposed convolution into plain ones on views, each reading a slab of bounded size.

A transposed convolution of stride s has s phases along an axis: the outputs r, r + s, r + 2s and so
on. Each phase is a plain convolution with every s-th tap, so no zero is ever inserted.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from numbadcn.core.formulas import larger, length, smaller, span, upto
from numbadcn.core.geometry import Window, ceil_div

Ranges = tuple[range, ...]

_MOST_OVERLAP = 4  # slabs overlap by the kernel's reach; past this many times the input, cutting does not pay


class Line(NamedTuple):
    """Describes one axis of a plain convolution. Output i reads input `first + i * stride + j * dilation` at tap j."""

    taps: range  # of the weights
    outputs: range
    first: int
    stride: int
    dilation: int
    merged: int = 1  # phases that read these same inputs; `taps` and `outputs` are the first one's

    @property
    def stop(self) -> int:
        """Return the index just past the last input that is read."""
        return self.first + (length(self.outputs) - 1) * self.stride + (len(self.taps) - 1) * self.dilation + 1

    def cut(self, start: int, count: int) -> "Line":
        step, stop = self.outputs.step, smaller(start + count, length(self.outputs))
        outputs = span(self.outputs.start + start * step, self.outputs.start + stop * step, step)
        return self._replace(outputs=outputs, first=self.first + start * self.stride)


class Part(NamedTuple):
    window: Window  # over the slab; its padding may be negative
    taps: Ranges
    outputs: Ranges
    merged: tuple[int, ...]


class Slab(NamedTuple):
    items: range
    inputs: Ranges
    parts: list[Part]


def phases(window: Window, transposed: bool, merge: bool = False) -> list[list[Line]]:
    """Return the `Line`s of each axis. A transposed convolution's window lies over its output.

    Phases with equally many taps can `merge`. The next one's taps are then one further and its outputs
    a dilation further, and near the ends, only some of them have an output.
    """
    axes = []
    for size, kernel, stride, padding, dilation, out_size in zip(*window, strict=True):
        if not transposed:
            axes.append([Line(range(kernel), upto(out_size), -padding, stride, dilation)])
            continue
        common, lines = math.gcd(stride, dilation), []
        period = stride // common
        starts = sorted({0, kernel % period, min(kernel, period)}) if merge else range(min(kernel, period) + 1)
        for first_tap, next_tap in itertools.pairwise(starts):
            taps, early = range(first_tap, kernel, period)[::-1], (next_tap - first_tap - 1) * dilation
            outputs = span((first_tap * dilation - padding + early) % stride - early, size, stride)
            first = (outputs.start + padding - taps[0] * dilation) // stride
            lines += [Line(taps, outputs, first, 1, dilation // common, next_tap - first_tap)] if outputs else []
        axes.append(lines)
    return axes


def leave_gaps(axes: list[list[Line]], out_size: tuple[int, ...]) -> bool:
    """Return whether some outputs belong to no phase, and so are the bias alone."""
    return any(sum(length(line.outputs) for line in lines) < size for lines, size in zip(axes, out_size, strict=True))


def _most_outputs(lines: list[Line]) -> int:
    return larger(0, *(length(line.outputs) for line in lines))


def _cut_axis(lines: list[Line], size: int, count: int) -> list[tuple[range, list[Line]]]:
    """Cut every line into runs of `count` outputs, and return each run with the inputs that it reads."""
    runs = []
    for start in span(0, _most_outputs(lines), count):
        cut = [line.cut(start, count) for line in lines if start < length(line.outputs)]
        first = min(max(min(line.first for line in cut), 0), size)
        runs.append((span(first, smaller(larger(first, *(line.stop for line in cut)), size)), cut))
    return runs


def _counts(axes: list[list[Line]], sizes: tuple[int, ...], most: int) -> list[int]:
    """Return how many outputs of each axis a slab takes. Outer axes are cut first."""
    uncut = list(map(_most_outputs, axes))
    counts, sides, overlap = list(uncut), list(sizes), 1.0
    for axis, lines in enumerate(axes):
        if math.prod(sides) <= most:
            break
        reach = max(line.cut(0, 1).stop for line in lines) - min(line.first for line in lines)
        room, stride = most // math.prod(sides[:axis] + sides[axis + 1 :]), lines[0].stride
        cuts = ceil_div(uncut[axis], max((room - reach) // stride + 1, 1))
        counts[axis] = ceil_div(uncut[axis], cuts)
        sides[axis] = min((counts[axis] - 1) * stride + reach, sizes[axis])
        overlap *= cuts * sides[axis] / sizes[axis]
    return counts if overlap <= _MOST_OVERLAP else uncut


def _part(inputs: Ranges, lines: tuple[Line, ...]) -> Part:
    taps, outputs, firsts, stride, dilation, merged = zip(*lines, strict=True)
    padding = tuple(side.start - first for side, first in zip(inputs, firsts, strict=True))
    size, kernel, out_size = (tuple(map(length, chunk)) for chunk in (inputs, taps, outputs))
    return Part(Window(size, kernel, stride, padding, dilation, out_size), taps, outputs, merged)


def slabs(axes: list[list[Line]], batch: int, size: tuple[int, ...], most: int) -> Iterator[Slab]:
    """Cover a batch of inputs of `size` with slabs of at most `most` pixels, unless the kernel reaches too far."""
    if not all(axes):
        return
    runs = list(map(_cut_axis, axes, size, _counts(axes, size, most)))
    step = ceil_div(batch, ceil_div(batch, max(most // max(math.prod(size), 1), 1)))
    for first in span(0, batch, step):
        for chunk in itertools.product(*runs):
            inputs, lines = zip(*chunk, strict=True)
            parts = [_part(inputs, each) for each in itertools.product(*lines)]
            yield Slab(span(first, min(first + step, batch)), inputs, parts)


def chunks_of(shape: tuple[int, ...], most: int) -> Iterator[Ranges]:
    """Cover `shape` with chunks of at most `most` elements, cutting the outer axes first."""
    sides: list[int] = []
    for size in reversed(shape):
        fits = larger(most // math.prod(sides), 1)
        sides.insert(0, ceil_div(size, ceil_div(size, fits)))
    cuts = [
        [span(at, smaller(at + side, size)) for at in span(0, size, side)]
        for size, side in zip(shape, sides, strict=True)
    ]
    return itertools.product(*cuts)


def slices(*chunk: range) -> tuple[slice, ...]:
    """Return a chunk of ranges as a NumPy index."""
    return tuple(slice(side.start, None if side.stop < 0 else side.stop, side.step) for side in chunk)
