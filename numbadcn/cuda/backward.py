"""Plans the gradients of any convolution, a box of the output at a time, in one buffer of columns:

1. cuBLAS multiplies the output's gradient by the weights, which gives the columns' gradient.
2. `scatter` adds that to the input's gradient.
3. `resample` reduces it to the offsets' and the mask's gradients, and overwrites it with the columns.
4. cuBLAS multiplies those by the output's gradient, and adds the result to the weight's gradient.
"""

import functools
import itertools
import math
from typing import Any

from numbadcn._geometry import ceil_div, round_up
from numbadcn._parts import Box, boxes
from numbadcn._problem import Backward, Spec, Wanted, sum_type
from numbadcn.cuda import explicit
from numbadcn.cuda.backward_filters import BiasGradient, Filters, is_split
from numbadcn.cuda.backward_records import THREADS, Columns, Corners, Rows, Samples, Teams
from numbadcn.cuda.channels import Channels
from numbadcn.cuda.program import (
    FIRST_OPERAND,
    Card,
    Clear,
    Kernel,
    Launch,
    Pointer,
    Program,
    RaggedView,
    Scratch,
    View,
    operand_views,
    table_view,
)
from numbadcn.cuda.records import CHUNK_BYTES, Divisor, Strided, Triple, number_pixels
from numbadcn.cuda.scatter import Scatter

COLUMNS_BYTES = 100 * 10**6  # of a box's columns and its rows of the output's gradient
_SLICE_BYTES = 64 * 10**6  # of the input's copy and sums, unless one item takes more
_BUNDLE_CHANNELS = 64
_MOST_LANE_BITS = 3
_TASK_BYTES = 128  # of a row of the columns that a warp takes together, as L2 is bound by requests
_WARPS_WANTED = 32  # on a multiprocessor
_NOWHERE = Strided(0, 0, 0, 0, 0, 0)


@functools.lru_cache(maxsize=1024)
def plan(problem: Backward, specs: tuple[Any, ...], card: Card, path: str | None) -> Program:
    """The launches for a problem. The gradients' buffers come after the operands and tables."""
    first = FIRST_OPERAND + len(specs) + len(problem.ragged)
    grads = Wanted(*(spec and View.of(Pointer(first + index), spec) for index, spec in enumerate(problem.outputs)))
    if not (specs[5].nbytes and problem.channels and any(grads)):
        return Program("staged", None, [Clear(view.start, view.nbytes) for view in grads if view and view.nbytes], 0)
    planner = _Planner(problem, specs, card, grads)
    return Program("staged", None, planner.steps(), planner.scratch.nbytes)


def _in_rows(view: View, alignment: int) -> bool:
    """Whether the pixels are evenly spaced rows of adjacent channels, as in a dense channels-last array."""
    dense = not isinstance(view, RaggedView) and view.is_laid_out_as(Spec.dense(view.shape, view.dtype, True))
    return dense and view.aligned and view.shape[1] * view.item_bytes % alignment == 0


class _Rows:
    """Gives parts of an array as rows: in place, or else copied. A part has at most `most` pixels."""

    def __init__(self, card: Card, view: View, in_place: bool, most: int, scratch: Scratch) -> None:
        self._card, nbytes = card, view.shape[1] * view.item_bytes
        self.pixel_bytes = nbytes if in_place else round_up(nbytes, CHUNK_BYTES)
        self._copy = None if in_place else scratch.take(most * self.pixel_bytes)

    def read(self, part: View, steps: list[Any]) -> Rows:
        if self._copy and part.pixels:
            packed = View(self._copy, (part.pixels,), (self.pixel_bytes,), part.dtype)
            channels = Channels(False, part.shape[1], self.pixel_bytes, CHUNK_BYTES, False)
            steps.append(channels.pack_image(part, packed, self._card))
        return Rows(self._copy or part.start, self.pixel_bytes)


class _Planner:
    def __init__(self, problem: Backward, specs: tuple[Any, ...], card: Card, grads: Wanted) -> None:
        self.problem, self.card, self.scratch = problem, card, Scratch()
        *operands, grad = operand_views(specs)
        given, self.factors = Wanted(*operands), [grad, operands[3], operands[2]]
        if not problem.product:
            given, grad = given._replace(input=grads.input), grad.split(2, problem.window.out_size)
        tables = [table_view(specs, number, (problem.items, 3)) for number in range(len(problem.ragged))]
        self.table = tables[0].start if tables else 0

        def in_3d(view: View | None, channels: int = 0, table: int = 1) -> Any:
            return view and (RaggedView.over(view, channels, tables[table]) if tables else view.with_axes(5, 2))

        self.given, self.grads = (
            each._replace(
                input=in_3d(each.input, problem.channels, 0), offset=in_3d(each.offset), mask=in_3d(each.mask)
            )
            for each in (given, grads)
        )
        self.grad = in_3d(grad, problem.filters)
        if not self.given.input.pixels:
            self.grads = self.grads._replace(input=None)
        offset, mask = (view and view.dtype for view in (given.offset, given.mask))
        self.corners = Corners(grad.dtype, self.grad.placement, problem.moved, offset, mask)
        self.bundles = problem.bundles(_BUNDLE_CHANNELS)
        self.split = is_split(problem, card, grad.dtype, self.bundles, self.grad.pixels)
        self.unit = math.gcd(problem.channels // self.bundles, problem.channels // problem.offset_groups)

    def steps(self) -> list[Any]:
        problem, card, scratch, grads, grad, image = (
            self.problem, self.card, self.scratch, self.grads, self.grad, self.given.input,
        )  # fmt: skip
        reads, depth = bool(grads.offset or grads.mask), problem.channels * problem.window.taps
        resamples = reads or grads.weight
        pitch = round_up(depth, CHUNK_BYTES // grad.item_bytes) if resamples or grads.input else 0
        scatter = Scatter(
            problem, card, self.corners, self.unit, problem.filters // self.bundles if problem.product else 1
        )

        # A slice of the batch has its own copy of the image and its own sums, and is covered with boxes.
        item_pixels, item_outputs = (math.prod(view.shape[2:]) for view in (image, grad))
        copies = bool(resamples) and not _in_rows(image, 1)
        input_bytes = copies * round_up(problem.channels * image.item_bytes, CHUNK_BYTES)
        input_bytes += scatter.pixel_bytes if grads.input else 0
        most = max(COLUMNS_BYTES // ((pitch + problem.filters * (1 + 2 * self.split)) * grad.item_bytes), 1)
        slice_items = min(most // item_outputs, _SLICE_BYTES // max(item_pixels * max(input_bytes, 1), 1))
        cover = list(boxes((grad.shape[0], *grad.shape[2:]), min(most, max(slice_items, 1) * item_outputs)))
        box_pixels, slice_pixels = math.prod(map(len, cover[0])), len(cover[0][0]) * item_pixels

        images = _Rows(card, image, not copies, slice_pixels, scratch)
        rows = _Rows(card, grad, _in_rows(grad, CHUNK_BYTES), box_pixels, scratch)
        bundle_channels = problem.channels // self.bundles
        room = scratch.take(box_pixels * pitch * grad.item_bytes * bool(problem.product))
        columns = Columns(room, pitch, Divisor.of(bundle_channels), bundle_channels * problem.window.taps)
        steps = scatter.begin(scratch, slice_pixels, self.factors) if grads.input else []
        filters = (
            Filters(problem, self.bundles, grad.dtype, self.split, columns, scratch)
            if problem.product and pitch
            else None
        )
        if filters and (reads or grads.input):
            steps += filters.read(self.given.weight)
        bias = BiasGradient(card, problem.filters, grad.dtype, box_pixels, scratch) if grads.bias else None

        for items, own in itertools.groupby(cover, key=lambda box: box[0]):
            readable = images.read(image[items,], steps)
            for number, box in enumerate(own):
                part = _cut(grad, box)
                matrix, samples, pixels = (
                    rows.read(part, steps),
                    self._samples(box),
                    number_pixels(part, in_strips=True),
                )
                steps += [bias.add(matrix, part.pixels)] if bias else []
                if not problem.product:
                    columns = columns._replace(start=matrix.start, pitch=matrix.pixel_bytes // grad.item_bytes)
                if filters:
                    steps += filters.take(matrix, part.pixels) + ([filters.spread()] if reads or grads.input else [])
                steps += [scatter.clear(grads.input[items,])] if grads.input and not number else []  # late, to stay in L2
                steps += [scatter.launch(samples, pixels, columns)] if grads.input else []
                steps += [self._resample(box, samples, pixels, columns, readable)] if resamples else []
                steps += filters.gather(card, grads.weight, len(cover)) if filters and grads.weight else []
            steps += [scatter.finish(grads.input[items,])] if grads.input else []
        return (
            steps
            + (filters.store(grads.weight) if filters and grads.weight else [])
            + ([bias.store(grads.bias)] if bias else [])
        )

    def _samples(self, box: Box) -> Samples:
        problem, window = self.problem, self.problem.window
        moves = (Strided.of(_cut(view, box)) if view else _NOWHERE for view in (self.given.offset, self.given.mask))
        padding = window.padding if problem.ragged else explicit.padding_before(window, box)
        geometry = map(Triple.of, (window.size, [*map(len, box[1:])], window.stride, padding, window.dilation))
        divisors = map(Divisor.of, (window.taps, *window.kernel[1:], problem.offset_groups))
        return Samples(*moves, self.table, *geometry, *divisors, problem.channels // problem.offset_groups)  # type: ignore[call-arg, arg-type]

    def _resample(self, box: Box, samples: Samples, pixels: Any, columns: Columns, image: Rows) -> Launch:
        size, grads = self.grad.item_bytes, self.grads
        packs = size > 2 or self.card.capability >= 80  # rounding two halves at once needs sm_80
        width = math.gcd(self.unit, CHUNK_BYTES // size if packs else 1)
        vectors, tasks = samples.group_channels // width, samples.taps.value * samples.groups.value

        # Few samples get larger teams and fewer turns, to fill the card.
        few = pixels.total * tasks << _MOST_LANE_BITS < 32 * _WARPS_WANTED * self.card.multiprocessors
        lane_bits = min((vectors - 1).bit_length(), 5 if few or width * size < CHUNK_BYTES else _MOST_LANE_BITS)
        turns, teams = 1 << lane_bits, 32 >> lane_bits
        while turns > 1 and pixels.total * tasks < turns * teams * _WARPS_WANTED * self.card.multiprocessors:
            turns //= 2
        task_bits = min(ceil_div(_TASK_BYTES, samples.group_channels * size), tasks, teams * turns).bit_length() - 1
        task_sets = ceil_div(tasks, 1 << task_bits)
        runs = ceil_div(pixels.total, teams * turns >> task_bits)
        least = ceil_div(_WARPS_WANTED * self.card.multiprocessors, runs)
        run_warps = next((count for count in range(least, task_sets) if task_sets % count == 0), task_sets)
        warps = runs * run_warps

        targets = tuple(Strided.of(_cut(view, box)) if view else _NOWHERE for view in (grads.offset, grads.mask))
        config = (
            self.corners,
            width,
            bool(grads.offset or grads.mask),
            bool(grads.weight),
            bool(grads.weight) and self.split,
        )
        kernel = Kernel("resample", config, (THREADS, 3 if sum_type(self.grad.dtype) == "float32" else 2))
        arguments = (
            samples,
            pixels,
            columns,
            image,
            Teams(lane_bits, turns, task_bits, task_sets, Divisor.of(run_warps)),
            targets,
        )
        return Launch(kernel, (ceil_div(warps, THREADS // 32), 1), (THREADS, 1), arguments)


def _cut(view: View, box: Box) -> View:
    return view[box[0], range(view.shape[1]), *box[1:]]
