"""Plans the general sampler over chunks of the output, with every array's pixels as rows of channels."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from numbadcn._geometry import ceil_div, round_up
from numbadcn._parts import Ranges, chunks_of
from numbadcn._problem import Backward, Operands, Spec, sum_type
from numbadcn.cuda.plans.paths import explicit
from numbadcn.cuda.plans.paths.channels import Channels
from numbadcn.cuda.records.backward import THREADS, Columns, Corners, Rows, Samples, Teams
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Divisor, Strided, Triple, number_pixels
from numbadcn.cuda.runtime.program import Card, Kernel, Launch, RaggedView, Scratch, View, table_view

CHUNK_BYTES = 100 * 10**6  # of a chunk's columns and its rows of the output
_SLICE_BYTES = 64 * 10**6  # of the input's copy and sums, unless one item takes more
_BUNDLE_CHANNELS = 64
_MOST_LANE_BITS = 3
_TASK_BYTES = 128  # of a row of the columns that a warp takes together, as L2 is bound by requests
_MOST_NARROW_CHANNELS = 4  # of a group whose offsets and mask outweigh its columns
_WARPS_WANTED = 32  # on a multiprocessor
_NOWHERE = Strided(0, 0, 0, 0, 0, 0)


def _arranged(problem: Backward, specs: tuple[Any, ...], view: View | None, channels: int, table: int = 1) -> Any:
    """As (N, C, D, H, W), or as a ragged batch of `channels`."""
    if view and problem.ragged:
        return RaggedView.over(view, channels, table_view(specs, table, (problem.items, 3)))
    return view and view.with_axes(5, 2)


def arranged(problem: Backward, specs: tuple[Any, ...], views: Operands) -> Operands:
    """A problem's operands, or their gradients."""
    offsets, masks = (problem.offset_groups * step for step in problem.group_steps)
    moves = _arranged(problem, specs, views.offset, offsets), _arranged(problem, specs, views.mask, masks)
    return Operands(_arranged(problem, specs, views.input, problem.channels, table=0), *moves, *views[3:])


def arranged_output(problem: Backward, specs: tuple[Any, ...], view: View) -> View:
    return _arranged(problem, specs, view, problem.filters)


def cut(view: View, chunk: Ranges) -> View:
    return view[chunk[0], range(view.shape[1]), *chunk[1:]]


def _strided(view: View | None) -> Strided:
    return Strided.of(view) if view else _NOWHERE


def in_rows(view: View, alignment: int = 1) -> bool:
    """Whether the pixels are evenly spaced rows of adjacent channels, as in a dense channels-last array."""
    dense = not isinstance(view, RaggedView) and view.is_laid_out_as(Spec.dense(view.shape, view.dtype, True))
    return dense and view.aligned and view.shape[1] * view.item_bytes % alignment == 0


class RowReader:
    """Gives parts of an array as rows: in place, or else copied. A part has at most `most` pixels."""

    def __init__(self, card: Card, view: View, in_place: bool, most: int, scratch: Scratch) -> None:
        self._card, nbytes = card, view.shape[1] * view.item_bytes
        self._pixel_bytes = nbytes if in_place else round_up(nbytes, VECTOR_BYTES)
        self._copy = None if in_place else scratch.take(most * self._pixel_bytes)

    def read(self, part: View, steps: list[Any]) -> Rows:
        if self._copy and part.pixels:
            packed = View(self._copy, (part.pixels,), (self._pixel_bytes,), part.dtype)
            channels = Channels(False, part.shape[1], self._pixel_bytes, VECTOR_BYTES, False)
            steps.append(channels.pack_image(part, packed, self._card))
        return Rows(self._copy or part.start, self._pixel_bytes)


class Chunks:
    """A slice of the batch has its own copy of the image, and is covered with chunks that share one room for columns.

    `given` and `output` are `arranged`. A pixel of a chunk needs `output_bytes` beside its columns, and one of a slice
    needs `input_bytes` beside its copy.
    """

    def __init__(self, problem: Backward, card: Card, given: Operands, output: View) -> None:
        self.problem, self.card, self.given, self.output, self.scratch = problem, card, given, output, Scratch()
        offset, mask = (view and view.dtype for view in (given.offset, given.mask))
        self.corners = Corners(output.dtype, output.placement, problem.moved, offset, mask, bool(problem.spread))
        self.bundles = problem.bundles(_BUNDLE_CHANNELS)
        self.unit = math.gcd(problem.channels // self.bundles, problem.channels // problem.offset_groups)

    def lay_out(self, has_columns: bool, reads_image: bool, output_bytes: int, input_bytes: int = 0) -> None:
        problem, image, output = self.problem, self.given.input, self.output
        pitch = round_up(problem.channels * problem.taps, VECTOR_BYTES // output.item_bytes) * has_columns
        copies, most = (
            reads_image and not in_rows(image),
            max(CHUNK_BYTES // (pitch * output.item_bytes + output_bytes), 1),
        )
        copy_bytes = round_up(problem.channels * image.item_bytes, VECTOR_BYTES)
        input_bytes += copies * copy_bytes
        item_pixels, item_outputs = (math.prod(view.shape[2:]) for view in (image, output))
        slice_items = _SLICE_BYTES // max(item_pixels * max(input_bytes, 1), 1)
        self.cover = list(
            chunks_of((output.shape[0], *output.shape[2:]), min(most, max(slice_items, 1) * item_outputs))
        )
        self.chunk_pixels, self.slice_pixels = math.prod(map(len, self.cover[0])), len(self.cover[0][0]) * item_pixels

        # Scratch may be as large as the operands. That holds the sums of most items' gradients at once.
        operands = sum(view.nbytes for view in (*self.given[:3], output) if view)
        self.spare_bytes = _SLICE_BYTES + max(operands - copies * self.slice_pixels * copy_bytes, 0)

        self._images = RowReader(self.card, image, not copies, self.slice_pixels, self.scratch)
        room, channels = (
            self.scratch.take(self.chunk_pixels * pitch * output.item_bytes),
            problem.channels // self.bundles,
        )
        self.columns = Columns(
            room, pitch, 0 if problem.spread else channels, Divisor.of(channels), channels * problem.taps
        )

    def slices(self, steps: list[Any]) -> Iterator[tuple[range, Rows, list[Ranges]]]:
        """Each slice's items, its image, and its chunks."""
        for items, own in itertools.groupby(self.cover, key=lambda chunk: chunk[0]):
            yield items, self._images.read(self.given.input[items,], steps), list(own)

    def samples(self, chunk: Ranges) -> tuple[Samples, Any]:
        """The chunk's samples, and its pixels."""
        problem, window, image = self.problem, self.problem.window, self.given.input
        offset, mask = (_strided(view and cut(view, chunk)) for view in (self.given.offset, self.given.mask))
        padding = window.padding if problem.ragged else explicit.padding_before(window, chunk)
        geometry = map(Triple.of, (window.size, [*map(len, chunk[1:])], window.stride, padding, window.dilation))
        divisors = map(Divisor.of, (problem.taps, *window.kernel[1:], problem.offset_groups))
        scale = np.array(problem.spread.scale if problem.spread else 1, sum_type(image.dtype))
        spread = problem.skipped_tap, Triple.of(problem.centre), int(scale.view("i8" if scale.itemsize == 8 else "u4"))
        fields: Any = *geometry, *divisors, problem.channels // problem.offset_groups, *problem.group_steps, *spread
        samples = Samples(offset, mask, image.table.start if problem.ragged else 0, *fields)
        return samples, number_pixels(cut(self.output, chunk), in_strips=True)

    def bounds(self, blocks: int) -> tuple[int, int]:
        """For a kernel of which that many `blocks` fit a multiprocessor. Some variants need more registers."""
        halvings = (self.output.item_bytes == 8) + (self.corners.total == 8) + (self.card.capability < 80)
        return THREADS, max(ceil_div(blocks, 2**halvings), 1)

    @property
    def width(self) -> int:
        """The channels that a thread takes at once."""
        packs = self.output.item_bytes > 2 or self.card.capability >= 80  # rounding two halves at once needs sm_80
        return math.gcd(self.unit, VECTOR_BYTES // self.output.item_bytes if packs else 1)

    def resample(
        self, arguments: tuple[Samples, Any, Columns, Rows], slopes: tuple[Any, Any], writes: bool, split: bool = False
    ) -> Launch:
        """`slopes` are the chunk's gradients of the offsets and of the mask, or `None`."""
        (samples, pixels, *_), size, width = arguments, self.output.item_bytes, self.width
        vectors, tasks = samples.group_channels // width, samples.taps.value * samples.groups.value
        wanted = _WARPS_WANTED * self.card.multiprocessors

        # Few samples get larger teams and fewer iterations, to fill the card. Many keep their warp for several tasks.
        few = pixels.total * tasks << _MOST_LANE_BITS < 32 * wanted
        lane_bits = min((vectors - 1).bit_length(), 5 if few or width * size < VECTOR_BYTES else _MOST_LANE_BITS)
        iterations, teams = 1 << lane_bits, 32 >> lane_bits
        while iterations > 1 and pixels.total * tasks < iterations * teams * wanted:
            iterations //= 2
        together = ceil_div(_TASK_BYTES, samples.group_channels * size)
        if samples.group_channels <= _MOST_NARROW_CHANNELS and width * size < VECTOR_BYTES:
            together = 2 if samples.groups.value == 1 else 4  # each task has its own planes, read best at many pixels
        task_bits = min(together, tasks, teams * iterations).bit_length() - 1
        task_sets, runs = ceil_div(tasks, 1 << task_bits), ceil_div(pixels.total, teams * iterations >> task_bits)
        run_warps = next(
            (count for count in range(ceil_div(wanted, runs), task_sets) if task_sets % count == 0), task_sets
        )

        config = self.corners, width, lane_bits, any(slopes), writes, writes and split
        kernel = Kernel("backward.resample", config, self.bounds(3))
        more = Teams(iterations, task_bits, task_sets, Divisor.of(run_warps)), tuple(map(_strided, slopes))
        return Launch(kernel, (ceil_div(runs * run_warps, THREADS // 32), 1), (THREADS, 1), (*arguments, *more))
