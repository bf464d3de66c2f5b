"""Plans the derivatives of a `Warp`, a slice of the batch at a time.

A thread takes an output and a few of its channels, and reads planes in place. Where channels are adjacent, or where
the points are likely to be scattered, a team of lanes shares rows of channels. Wide windows go to the tensor cores.
"""

import math
from collections.abc import Callable
from typing import cast

from numbadcn.core.formulas import gcd, larger, length, smaller, span, upto
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.core.specs import Spec, sum_type
from numbadcn.cuda.plans import backward, walks
from numbadcn.cuda.plans.backward.scatter import Scatter
from numbadcn.cuda.plans.chunks import Chunks
from numbadcn.cuda.plans.layout import RowReader, in_rows
from numbadcn.cuda.records.backward import THREADS, Totals
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Divisor, Triple
from numbadcn.cuda.records.warping import MOST_CORNERS, QUERIES, Access, Image, Operand, Patching, Sampling, Work
from numbadcn.cuda.runtime.program import (
    FIRST_WRITTEN,
    Card,
    Kernel,
    Launch,
    Program,
    Scratch,
    Step,
    View,
    operand_views,
)
from numbadcn.problems import Operands
from numbadcn.problems.warping import Warp
from numbadcn.sampling.corners import Cells

_SLICE_BYTES = 128 * 10**6  # of the input's copy and sums, unless one item takes more
_MOST_COUNT = 2**30  # of a slice's outputs, and of the pixels of its sums
_THREADS_WANTED = 4096  # on a multiprocessor
_LEAST_ROW = 8  # channels that repay a copy, for scattered points. Narrower outputs than this are a list
_LEAST_WINDOW, _LEAST_DEPTH = 9, 16  # the displacements, and a group's channels, that repay the tensor cores
_LEAST_STACKED = 2**19  # values to scatter. Fewer do not repay the launch that unstacks their sums
_STATIC_SHARED_BYTES = 48 * 2**10
_NO_TOTALS = Totals(0, 0, 0, 0, 0, 0)


def plan(problem: Warp, specs: Operands[Spec], card: Card, path: str | None) -> Program:
    given = operand_views(specs)
    written: Operands = operand_views(problem.outputs, FIRST_WRITTEN)
    written = written if written.input and written.input.nbytes else written._replace(input=None)
    if not (given.offset.nbytes and any(written)):
        return backward.all_zero(written, "direct")
    if not (written.input and problem.operation.taps.total > 1 and problem.derivative != "mask"):
        return _Planner(problem, card, given, written).program()
    # The taps of neighbouring outputs meet in the same cells, which the convolutions' scatter sums before it adds.
    operands = Operands(written.input, given.offset, given.mask, parameter=given.parameter, grad=given.query)
    programs = [backward.over_views(problem.operation, card, operands, Operands(written.input), problem.deterministic)]
    if any(rest := written._replace(input=None)):
        programs.append(_Planner(problem, card, given, rest).program())
    return Program.join(programs)


def _patching(problem: Warp, card: Card) -> Patching | None:
    """Return how the tensor cores take a problem, if they can."""
    (taps, channels), around = (problem.operation.taps, problem.operation.group_channels), problem.displacements
    is_plain = taps.moved == (1, 2) and taps.total == 1 and not taps.rule.remaps and problem.output.dtype != "float64"
    if not is_plain or card.capability < 80 or around.total < _LEAST_WINDOW or channels < _LEAST_DEPTH or channels % 4:
        return None
    _, height, width = (2 * each * gap + side for each, gap, side in zip(*around, problem.widths, strict=True))
    choices = (Patching(height, width, 32 if channels <= 32 else 64, warps) for warps in (4, 2, 1))
    return next((each for each in choices if each.shared_bytes <= _STATIC_SHARED_BYTES), None)


def _pixel_step(image: View) -> int | None:
    """Return the bytes from each pixel to the next, if that is the same throughout an item and fits 32 bits."""
    step, count = 0, 1
    for side, stride in zip(image.shape[:1:-1], image.byte_strides[:1:-1], strict=True):
        step = stride if count == 1 else step
        if side > 1 and stride != step * count:
            return None
        count *= side
    return step if abs(step) < 2**31 else None


def _is_channels_last(view: View) -> bool:
    return view.shape[1] > 1 and view.byte_strides[1] == view.item_bytes and math.prod(view.shape[2:]) > 1


class _Planner:
    def __init__(self, problem: Warp, card: Card, given: Operands[View], written: Operands[View]) -> None:
        self._problem, self._card, self._scratch = problem, card, Scratch()
        self._given, self._written = self._by_group(given), self._by_group(written)
        operation, taps, image = problem.operation, problem.operation.taps, given.input or written.input
        (pixels, outs), channels = taps.item_pixels, operation.group_channels
        self._real, self._patching = sum_type(problem.output.dtype), _patching(problem, card)
        sides = [side for side in taps.window.out_size if side > 1]
        is_list = len(taps.moved) > 1 and (len(sides) < 2 or sides[-1] < _LEAST_ROW)
        vector = math.gcd(channels, 2 if self._real == "float64" else 4)
        repays = is_list and channels >= _LEAST_ROW and outs * taps.total * taps.corners >= pixels
        self._in_rows = vector > 1 and bool(self._patching or _is_channels_last(image) or repays)
        if self._in_rows:  # a warp's loads and stores take whole sectors of a planar query too
            query = given.query or written.query
            most_bits = 3 if _is_channels_last(query) else 2
            self._width, self._lane_bits = vector, min(int(channels // vector - 1).bit_length(), most_bits)
        else:
            most = MOST_CORNERS // Cells.of_at_most(MOST_CORNERS, taps.rule, taps.moved).corners
            self._width, self._lane_bits = max(each for each in range(1, min(most, 4) + 1) if channels % each == 0), 0
        self._lane_bits = 1 if self._patching else self._lane_bits
        is_planar = not (self._in_rows or _is_channels_last(written.input or image))
        self._stack = self._stacked_planes() if is_planar and operation.channels * pixels <= _MOST_COUNT else 0
        reads = any(written._replace(input=None))  # type: ignore[arg-type]
        self._copies = reads and (_pixel_step(image) is None or (self._in_rows and not in_rows(image)))
        self._run = 1 if written.input or self._patching else walks.run_for(operation, card)
        self._lay_out(image)

    def _stacked_planes(self) -> int:
        """Return how many planes of the input's gradient are summed side by side, as the channels of one image.

        Atomic additions cost by the sector, and a vector of them fills more of each. Several must then be unstacked.
        """
        operation, (pixels, outs) = self._problem.operation, self._problem.operation.taps.item_pixels
        has_vectors = self._card.capability >= 90 and self._real == "float32" and not self._problem.deterministic
        repays = 2 * outs >= pixels and operation.taps.items * operation.channels * outs >= _LEAST_STACKED
        return self._width if has_vectors and self._written.input and repays else 1

    def _by_group(self, views: Operands[View]) -> Operands[View]:
        """Return the views with the points, the mask, the parameter and the query as (N, G, rows, D, H, W)."""
        counts = self._problem.operation.taps.groups, self._problem.operation.group_channels
        points, mask, parameter = (
            view and view.with_axes(rank, 3) for view, rank in zip(views.of_samples, (7, 6, 7), strict=True)
        )
        query = views.query and views.query.split(1, counts).with_axes(6, 3)
        return views._replace(offset=points, mask=mask, parameter=parameter, query=query)

    def _as_summed(self, view: View) -> View:
        """Return an array as the sums see it, which for planes is as a batch of their stacks."""
        if self._stack:
            shape = view.shape[0] * view.shape[1] // self._stack, self._stack, *view.shape[2:]
            view = view.laid_out(shape, Spec.dense(shape, view.dtype).byte_strides)
        return view.with_axes(5, 2)

    def _chunks(self, gradient: View) -> Chunks:
        """Describe the sums of some items' `gradient` as the convolutions' scatter takes them."""
        operation, taps, sums = self._problem.operation, self._problem.operation.taps, self._as_summed(gradient)
        kernel = *taps.window.kernel[:-1], taps.total * self._problem.displacements.total
        channels = self._stack + (self._stack == 3) or sums.shape[1]  # no instruction adds three
        summed = operation._replace(taps=taps._replace(window=taps.window._replace(kernel=kernel)), channels=channels)
        terms = sums.laid_out((*sums.shape[:2], *Triple.of(taps.window.out_size, 1)), sums.byte_strides)
        chunks = Chunks(summed, self._card, Operands(sums, self._given.offset), terms)
        chunks.unit, chunks.scratch = channels if self._stack else self._width, self._scratch
        return chunks

    def _lay_out(self, image: View) -> None:
        """Choose the size of a slice, and take the scratch for its copy and its sums."""
        operation, gradient = self._problem.operation, self._written.input
        taps, (pixels, outs) = operation.taps, operation.taps.item_pixels
        planes = operation.channels // self._stack if self._stack and gradient else 1
        item_bytes = pixels * round_up(operation.channels * image.item_bytes, VECTOR_BYTES) * self._copies
        if gradient:
            options = {"sorts": False, "is_result": self._problem.derivative == "input"}
            self._scatter = scatter = Scatter(self._chunks(gradient), self._problem.deterministic, **options)
            item_bytes += 0 if scatter.sums_in(self._as_summed(gradient)) else planes * pixels * scatter.pixel_bytes
        most = smaller(
            _SLICE_BYTES // larger(item_bytes, 1), _MOST_COUNT // larger(pixels * planes, outs * taps.groups)
        )
        self._items = ceil_div(taps.items, ceil_div(taps.items, larger(most, 1)))
        self._images = RowReader(self._card, image, not self._copies, self._items * pixels, self._scratch)
        if gradient:
            chunks = self._chunks(gradient[upto(self._items),])
            chunks.lay_out(False, False, 1, items=self._items * planes)
            chunks.spare_bytes = larger(chunks.spare_bytes, _SLICE_BYTES)
            scatter.begin(chunks, chunks.given.input)

    def _access(self, view: View | None, axis: int | None = None, count: int = 1) -> Access | None:
        """Return how a thread takes `count` values along an `axis` of an array."""
        if not view or axis is None or count not in (2, 4):
            return Access(view.dtype) if view else None
        strides, nbytes = list(view.used_strides), count * view.item_bytes
        is_own_type = sum_type(view.dtype) == self._real and self._card.computes_in(view.dtype)
        is_dense = is_own_type and view.aligned and strides.pop(axis) == view.item_bytes and nbytes <= VECTOR_BYTES
        return Access(view.dtype, is_dense and gcd(nbytes, *strides) == nbytes)

    def _sampling(self, query: View, reads: bool, writes: bool = False) -> Sampling:
        """Configure a kernel that `reads` the input, and `writes` the dots and the slopes."""
        problem, given, written, width = self._problem, self._given, self._written, self._width
        taps, axes = problem.operation.taps, len(problem.operation.taps.moved)
        image = Access(given.input.dtype, self._in_rows) if reads else None
        placing = taps.rule, problem.frame, axes, self._real, problem.displacements.total > 1, query.shape[3] > 1
        arrays = self._access(given.offset, -1, axes), self._access(given.mask), image, self._access(query, 2, width)
        derivatives = (
            self._access(written.mask),
            *(self._access(each, -1, axes) for each in (written.offset, written.parameter)),
        )
        return Sampling._make(
            [*placing, width, self._lane_bits, self._run, *arrays, *(derivatives if writes else [None] * 3)]
        )

    @property
    def _threads(self) -> int:
        return 32 * self._patching.warps if self._patching else THREADS

    def _work(self, items: range, image: Image, query: View) -> Work:
        problem, taps, given, written = self._problem, self._problem.operation.taps, self._given, self._written
        around, (_, height, width) = problem.displacements, (size := Triple.of(taps.window.size, 1))
        strip = QUERIES // 2 if self._patching else 32 >> self._lane_bits
        walk = walks.walk((length(items), *query.shape[3:]), self._run, strip, self._threads >> self._lane_bits)
        counts = problem.operation.group_channels, taps.total, around.total, *map(Divisor.of, around.sides[:0:-1])
        steps = Triple(0, self._patching.width, 1) if self._patching else Triple(height * width, width, 1)
        *arrays, parameter, slopes = (
            Operand.of(view and view[items,])
            for view in (
                given.offset,
                given.mask,
                query,
                written.mask,
                written.offset,
                given.parameter,
                written.parameter,
            )
        )
        own = (parameter, slopes) if given.parameter else ()
        return Work._make(
            [walk, Divisor.of(taps.groups), *counts, *map(Triple.of, around), size, steps, image, *arrays, own]
        )

    def _launch(self, name: str, config: tuple[object, ...], shares: int, work: Work, *more: Totals) -> Launch:
        """Return a launch with as many blocks along y as fill the card, out of so many equal `shares` of the work."""
        threads, blocks = self._threads, work.walk.columns.value * work.walk.column_tiles * work.groups.value
        wanted = ceil_div(_THREADS_WANTED * self._card.multiprocessors, blocks * threads)
        sampling = cast(Sampling, config[0])
        is_light = self._real == "float32" and self._width * sampling.cells.corners <= MOST_CORNERS
        is_light = is_light and not (self._problem.deterministic or sampling.rule.is_wide(sampling.moved))
        does_both = bool(sampling.image and more and more[0] is not _NO_TOTALS)
        resident = 4 - does_both - sampling.displaces if is_light else 1  # as many blocks as spill nothing
        bounds = threads, 2 * THREADS // threads if self._patching else resident
        grid = blocks, ceil_div(shares, ceil_div(shares, wanted))
        return Launch(Kernel(f"warping.{name}", config, bounds), grid, (threads, 1), (work, *more))

    def _gather(self, items: range, image: Image) -> Launch:
        config, work = self._sampling(self._written.query, True), self._work(items, image, self._written.query)
        if self._patching:
            return self._launch("patch_gather", (config, self._patching), 1, work)
        is_single = work.taps * work.displacements * config.cells.total == 1
        return self._launch(
            "gather", (config, is_single), ceil_div(work.channels, self._width << self._lane_bits), work
        )

    def _multiplier(self, items: range, image: Image, reads: bool, scatters: bool) -> Callable[[Totals], Launch]:
        config, work = self._sampling(self._given.query, reads, reads), self._work(items, image, self._given.query)
        sums, patching = self._scatter.accumulation if scatters else None, self._patching
        if patching and scatters:
            return lambda totals: self._launch("patch_scatter", (config, patching, sums), 1, work, totals)
        if patching:
            return lambda _: self._launch("patch_dots", (config, patching), 1, work)
        shared, shares = "channels", ceil_div(work.channels, self._width << self._lane_bits)
        if reads:
            by_displacement = config.displaces and not config.has_slopes
            shared, shares = ("displacements", work.displacements) if by_displacement else ("taps", work.taps)
        own = config, sums, self._stack * scatters, shared
        return lambda totals: self._launch("multiply", own, shares, work, totals)

    def _image(self, items: range, steps: list[Step]) -> Image:
        if not (whole := self._given.input):
            return Image()
        part = whole[items,]
        if not self._copies:
            return Image(part.start, part.byte_strides[0], part.byte_strides[1], _pixel_step(part) or 0)
        start, pixel_bytes = self._images.read(part, steps)
        return Image(start, math.prod(part.shape[2:]) * pixel_bytes, part.item_bytes, pixel_bytes)

    def program(self) -> Program:
        written, batch, steps = self._written, self._problem.operation.taps.items, list[Step]()
        has_dots = any(written.of_samples)
        joins = has_dots and bool(written.input) and not (self._patching or self._problem.deterministic)
        for items in (span(first, smaller(first + self._items, batch)) for first in span(0, batch, self._items)):
            image = self._image(items, steps)
            steps += [self._gather(items, image)] if written.query else []
            steps += [self._multiplier(items, image, True, False)(_NO_TOTALS)] if has_dots and not joins else []
            for part in self._scatter.input_chunks(self._as_summed(written.input[items,])) if written.input else ():
                summing = self._scatter.summing(self._multiplier(items, image, joins, True))
                steps += [self._scatter.clear(part), *summing, *self._scatter.finish(part)]
        return Program("direct", "mma" if self._patching else None, steps, self._scratch.nbytes)
