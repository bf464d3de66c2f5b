"""Plans the general sampler over chunks of the output, with every array's pixels as rows of channels."""

import itertools
import math
from typing import Any

import numpy as np

from numbadcn.core.formulas import larger, length, recomputed, smaller
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.core.specs import sum_type
from numbadcn.cuda.plans.layout import (
    RowReader,
    cut,
    in_rows,
    moves_of,
    of_chunk,
    padding_before,
    rule_for,
    splits_points,
)
from numbadcn.cuda.records.backward import TAP_RUN, THREADS, Columns, Corners, Rows, Samples, Slopes, Teams
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Divisor, Pixels, RaggedPixels, Triple, number_pixels
from numbadcn.cuda.runtime.program import Address, Card, Kernel, Launch, Scratch, View
from numbadcn.problems import Operands, Operation
from numbadcn.problems.parts import Ranges, chunks_of
from numbadcn.sampling.taps import Levels

Numbering = Pixels | RaggedPixels  # how a kernel numbers the pixels of a chunk

CHUNK_BYTES = 128 * 10**6  # of a chunk's columns and its rows of the output. With a slice and `filters`, under 256 MB
_SLICE_BYTES = 64 * 10**6  # of the input's copy and sums, unless one item takes more
_BUNDLE_CHANNELS = 64
_MOST_LANE_BITS = 3
_WIDE_CHANNELS = 512  # of a group, which keep a whole warp busy. So the kernel for few samples serves at any size
_TASK_BYTES = 128  # of a row of the columns that a warp takes together, as L2 is bound by requests
_MOST_NARROW_CHANNELS = 4  # of a group whose offsets and mask outweigh its columns
_WARPS_WANTED = 32  # on a multiprocessor


@recomputed
def _shares(pixels: int, tasks: int, lane_bits: int, together: int, wanted: int, is_one_cell: bool) -> tuple[int, ...]:
    """Return the numbers of `resample`'s `Teams` that give about as many warps as are `wanted`, and then the warps."""
    iterations, teams = 1 << lane_bits, 32 >> lane_bits
    while iterations > 1 and pixels * tasks < iterations * teams * wanted:
        iterations //= 2
    task_bits = min(together, tasks, teams * iterations).bit_length() - 1
    task_sets, runs = ceil_div(tasks, 1 << task_bits), ceil_div(pixels, teams * iterations >> task_bits)
    least = ceil_div(wanted, runs) if is_one_cell else task_sets
    run_warps = next((count for count in range(least, task_sets) if task_sets % count == 0), task_sets)
    return iterations, task_bits, task_sets, run_warps, runs * run_warps


class Chunks:
    """Cuts the output into chunks, whose columns fit one buffer, and describes each one's samples.

    The chunks of the same items are a slice of the batch, and share any copy of its input. `given` and `output` are
    as `layout.arranged` gives them. `sizes` are those of any levels that are on the GPU.
    """

    def __init__(
        self, operation: Operation, card: Card, given: Operands, output: View, sizes: View | None = None
    ) -> None:
        self.operation, self.card, self.given, self.output, self.scratch = operation, card, given, output, Scratch()
        taps, dtypes = operation.taps, (view and view.dtype for view in (given.offset, given.mask or given.boxes))
        locating = rule_for(taps, output), taps.moved, taps.order, len(taps.window.kernel)
        self.corners = Corners._make(
            [
                output.dtype,
                output.placement,
                *locating,
                *dtypes,
                taps.mask_activation == "sigmoid",
                splits_points(taps, given),
                taps.levels.shift if taps.levels else None,
            ]
        )
        self.bundle(operation.bundles(_BUNDLE_CHANNELS))
        self._item_pixels = math.prod(given.input.shape[2:]), math.prod(output.shape[2:])
        self._held: tuple[range, Rows] | None = None
        self._table: Address = given.input.table.start if taps.ragged else 0
        self._order: Address = 0
        self.first_steps = [self._index_levels(taps.levels, sizes)] if taps.levels else []

    def bundle(self, count: int) -> None:
        """Keep the columns in so many bundles of weight groups. A `unit` of channels shares a bundle and offsets."""
        self.bundles, self.unit = count, math.gcd(self.operation.channels // count, self.operation.group_channels)

    def _index_levels(self, levels: Levels, sizes: View | None) -> Launch:
        """Return the launch of `index_levels`. With a query for each pixel, queries are taken to lie as pixels do."""
        (pixels, queries), taps = self.operation.taps.item_pixels, sum(levels.counts)
        self._table, self._order = (
            self.scratch.take(16 * taps),
            self.scratch.take(4 * pixels) if pixels == queries else 0,
        )
        in_memory = sizes and (sizes.start, *sizes.byte_strides)
        given = tuple(itertools.chain(*levels.sizes)) if levels.sizes else in_memory
        arguments = levels.counts, given, pixels, self._table, self._order
        kernel = Kernel("locate.index_levels", (len(levels.counts), not levels.sizes))
        return Launch(kernel, (ceil_div(max(taps, pixels if self._order else 0), THREADS), 1), (THREADS, 1), arguments)

    def spoil_unless_levels_fit(self, gradient: View) -> Launch:
        """Return the launch that fills the value's dense gradient with NaN, if the sizes on the GPU were wrong."""
        kernel, total = Kernel("locate.spoil_gradient", (gradient.dtype,)), math.prod(gradient.shape)
        grid = min(ceil_div(total, THREADS), self.card.multiprocessors), 1
        return Launch(kernel, grid, (THREADS, 1), (self._table, gradient.start, total))

    def _pixel_bytes(self, has_columns: bool, reads_image: bool) -> tuple[int, int]:
        """Return the bytes of an output pixel's columns, and of an input pixel's copy."""
        image, channels = self.given.input, self.operation.channels
        row_bytes = round_up(channels * self.operation.taps.total * self.output.item_bytes, VECTOR_BYTES)
        copies = reads_image and not in_rows(image)
        return row_bytes * has_columns, round_up(channels * image.item_bytes, VECTOR_BYTES) * copies

    def whole_items(self, has_columns: bool, reads_image: bool, output_bytes: int, input_bytes: int) -> int:
        """Return how many whole items fit in scratch, as `lay_out` counts it, if each slice is one chunk."""
        (row_bytes, copy_bytes), (pixels, outputs) = self._pixel_bytes(has_columns, reads_image), self._item_pixels
        return (CHUNK_BYTES + _SLICE_BYTES) // (
            outputs * (row_bytes + output_bytes) + pixels * (copy_bytes + input_bytes)
        )

    def lay_out(
        self, has_columns: bool, reads_image: bool, output_bytes: int, input_bytes: int = 0, items: int = 0
    ) -> None:
        """Cut the output into chunks, and take their scratch.

        An output pixel needs `output_bytes` of scratch beside its columns, and an input pixel `input_bytes`. Chunks are
        of so many whole `items`, if that is given.
        """
        operation, image, output, taps = self.operation, self.given.input, self.output, self.operation.taps.total
        row_bytes, copy_bytes = self._pixel_bytes(has_columns, reads_image)
        item_pixels, item_outputs = self._item_pixels
        slice_items = items or larger(_SLICE_BYTES // max(item_pixels * max(input_bytes + copy_bytes, 1), 1), 1)
        most = slice_items * item_outputs
        most = most if items else smaller(max(CHUNK_BYTES // (row_bytes + output_bytes), 1), most)
        self.cover = list(chunks_of((output.shape[0], *output.shape[2:]), most))
        self.chunk_pixels, self.slice_pixels = (
            math.prod(map(length, self.cover[0])),
            length(self.cover[0][0]) * item_pixels,
        )

        # Scratch may be as large as the operands. That holds the sums of most items' gradients at once.
        operands = sum(view.nbytes for view in (*self.given[:3], output) if view)
        self.spare_bytes = _SLICE_BYTES + larger(operands - self.slice_pixels * copy_bytes, 0)

        self._images = RowReader(self.card, image, not copy_bytes, self.slice_pixels, self.scratch)
        start, channels = self.scratch.take(self.chunk_pixels * row_bytes), operation.channels // self.bundles
        pitch = row_bytes // output.item_bytes
        self.columns = Columns(
            start, pitch, 0 if operation.sums_taps else channels, Divisor.of(channels), channels * taps
        )

    def slices(self) -> list[list[Ranges]]:
        return [list(own) for _, own in itertools.groupby(self.cover, key=lambda chunk: chunk[0])]

    def image(self, chunk: Ranges, steps: list[Any]) -> Rows:
        """Return the input of a chunk's items. If a new slice must be copied, that launch is added to `steps`."""
        if not self._held or self._held[0] != chunk[0]:
            self._held = chunk[0], self._images.read(self.given.input[chunk[0],], steps)
        return self._held[1]

    def samples(self, chunk: Ranges) -> tuple[Samples, Numbering]:
        """Return the records that describe a chunk's samples and number its pixels."""
        taps, window, image = self.operation.taps, self.operation.taps.window.in_3d(), self.given.input
        moves = moves_of(taps, of_chunk(taps, self.given, chunk))
        padding = window.padding if taps.ragged else padding_before(window, chunk)
        geometry = map(Triple.of, (window.size, [*map(length, chunk[1:])], window.stride, padding, window.dilation))
        divisors = map(Divisor.of, (taps.total, *taps.shape[1:], taps.groups))
        scale = np.array(taps.scale, sum_type(image.dtype))
        scaling = Triple.of(taps.centre), int(scale.view("i8" if scale.itemsize == 8 else "u4"))
        fields: Any = *geometry, *divisors, self.operation.group_channels, taps.skipped, *scaling
        order = self._order if self._order and length(chunk[-1]) == window.out_size[2] else 0
        samples = Samples(*moves, self._table, order, *fields)
        return samples, number_pixels(cut(self.output, chunk), in_strips=True)

    def bounds(self, blocks: int, wide: bool = False) -> tuple[int, int]:
        """Return the launch bounds for so many `blocks` on a multiprocessor, or fewer if registers are short."""
        halvings = (self.output.item_bytes == 8) + (self.corners.total == 8 or wide)
        return THREADS, max(ceil_div(blocks, 2**halvings), 1)

    @property
    def width(self) -> int:
        """Return how many channels a thread takes at once."""
        packs = self.card.computes_in(self.output.dtype)
        return math.gcd(self.unit, VECTOR_BYTES // self.output.item_bytes if packs else 1)

    def resample(
        self,
        samples: Samples,
        pixels: Numbering,
        columns: Columns,
        image: Rows,
        grads: Operands,
        writes: bool,
        split: bool = False,
    ) -> Launch:
        """Return the launch of `resample`, which stores any `grads` of the samples, and columns if `writes`."""
        size, width, slopes = self.output.item_bytes, self.width, grads.of_samples
        vectors, tasks = samples.group_channels // width, samples.taps.value * samples.groups.value
        wanted = _WARPS_WANTED * self.card.multiprocessors

        # Few samples get larger teams and fewer iterations, to fill the card. Many keep their warp for several tasks.
        few, is_wide = pixels.total * tasks << _MOST_LANE_BITS < 32 * wanted, samples.group_channels >= _WIDE_CHANNELS
        few = is_wide or (not self.corners.in_levels and self.card.select("few samples", few))
        lane_bits = min((vectors - 1).bit_length(), 5 if few or width * size < VECTOR_BYTES else _MOST_LANE_BITS)
        together = ceil_div(_TASK_BYTES, samples.group_channels * size)
        if samples.group_channels <= _MOST_NARROW_CHANNELS:  # each task has its own planes, best taken in long runs
            pixels = pixels.in_rows(samples.out_size.x) if isinstance(pixels, Pixels) else pixels
            together = 1 if self.operation.channels == 1 else 2 if tasks < 16 else 4
        together = TAP_RUN if self.corners.in_levels else together
        is_one_cell = self.corners.cells.total == 1
        *shares, run_warps, warps = _shares(pixels.total, tasks, lane_bits, together, wanted, is_one_cell)

        config = self.corners, width, lane_bits, any(slopes), writes, writes and split
        kernel = Kernel("backward.resample", config, self.bounds(3, self.corners.cells.total > 1))
        teams = Teams._make([*shares, Divisor.of(run_warps)])
        arguments = samples, pixels, columns, image, teams, Slopes(*moves_of(self.operation.taps, grads))
        return Launch(kernel, (ceil_div(warps, THREADS // 32), 1), (THREADS, 1), arguments)
