"""Plans the input's gradient: sums in memory, the kernel that scatters into them, and their store."""

import math
from collections.abc import Callable, Iterator

from numbadcn.core.formulas import larger, smaller
from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.core.specs import sum_type
from numbadcn.cuda.plans.chunks import Chunks, Numbering
from numbadcn.cuda.plans.finishing import describe_output, over_fragments
from numbadcn.cuda.plans.layout import cut, in_rows
from numbadcn.cuda.records.backward import (
    CARRY_BYTES,
    COUNT_BYTES,
    RECORD_BYTES,
    THREADS,
    Accumulation,
    Carries,
    Columns,
    Order,
    Samples,
    Shares,
    Totals,
)
from numbadcn.cuda.records.forward import FRAGMENT
from numbadcn.cuda.records.indexing import Divisor, number_pixels
from numbadcn.cuda.runtime.program import Clear, Kernel, Launch, View
from numbadcn.problems import Product, parts

_MOST_LANE_BITS = 4
_MOST_RESIDENT, _BLOCK_SHARED_BYTES = 4, 49 * 2**10  # blocks on a multiprocessor, and what each takes of its memory
_SAMPLES_WANTED = 700  # in a block: with fewer, so few share a cell that fewer blocks are faster
_LEAST_PRESORTED = 2**17  # samples; fewer do not repay the launches
_SUM_BITS = 62  # see `kernels.backward.totals`
_RANGE_BITS = 8  # how far a usual term lies below the largest of its sum, at most
_ACCURATE_BITS = {"float64": 46, "float32": 20, "float16": 12, "bfloat16": 10}
# A float sum is carried once in 2**bits additions. So many equal terms put it off by under half of the type's bound.
_PERIOD_BITS = {"float64": 14, "float32": 9, "float16": 14, "bfloat16": 14}
_MOST_CARRIES = 32 * 10**6 // CARRY_BYTES
_MOST_LISTS, _LEAST_LIST = 64, 2048  # of carries. A shorter list might overflow by chance


class Scatter:
    def __init__(self, chunks: Chunks, deterministic: bool, sorts: bool = True, is_result: bool = False) -> None:
        operation, taps, card, corners = chunks.operation, chunks.operation.taps, chunks.card, chunks.corners
        self._operation, self._card, self._corners = operation, card, corners
        self._resident = min(_MOST_RESIDENT, card.shared_bytes // _BLOCK_SHARED_BYTES)
        self._bounds = chunks.bounds(self._resident)
        kind = sum_type(corners.dtype)
        width = math.gcd(chunks.unit, 2 if kind == "float64" else 4)
        # Deformed samples may all land on one pixel, with all their corners. Of the others, one does for each tap.
        terms = taps.total * corners.total * corners.cells.total
        most_terms = terms * (taps.item_pixels[1] if taps.moved else 1)
        self._limb_bits, self._period_bits = _SUM_BITS - most_terms.bit_length(), _PERIOD_BITS[corners.dtype]
        self._period_bits -= 2 * is_result  # whose bound is a quarter of a gradient's
        limbs = ceil_div(_ACCURATE_BITS[corners.dtype] + _RANGE_BITS, self._limb_bits)
        carries = bool(taps.moved) and not deterministic
        self._pixel_carries = carries * 1.25 * terms * operation.channels / 2**self._period_bits  # with room for chance
        whole = not deterministic and (width == 1 or (kind == "float32" and card.capability >= 90))
        self.accumulation = Accumulation(kind, width, whole, limbs if deterministic else 0)
        # A volume's samples seldom meet in one block's cells. A sample's record must not outweigh its entries,
        # and has no room for a parameter.
        wide = operation.group_channels * chunks.output.item_bytes >= RECORD_BYTES
        fits = kind == "float32" and corners.step_words == corners.cells.total == 1 and taps.groups < 2**16
        can = sorts and wide and fits and corners.total == 8 and not (deterministic or taps.rule.has_parameter)
        self._presorts = can and card.select("presorts", chunks.output.pixels * taps.total >= _LEAST_PRESORTED)
        self.output_bytes = self._presorts * taps.total * taps.groups * (RECORD_BYTES + 1)
        self.output_bytes += math.ceil(self._pixel_carries * CARRY_BYTES)
        self._order, self._in_place = Order(0, 0, 0, 0), False
        self.pixel_bytes = round_up(operation.channels * self.accumulation.channel_bytes, self.accumulation.item_bytes)
        self.passes: tuple[int, ...] = (1, 0) if deterministic else (0,)  # whether each `measures`

    def sums_in(self, gradient: View) -> bool:
        """Return whether the sums are made in the `gradient` itself, and need no scratch."""
        return self.accumulation.whole and gradient.dtype == self.accumulation.dtype and in_rows(gradient)

    def begin(self, chunks: Chunks, gradient: View) -> None:
        """Take scratch for the sums of the input's `gradient`, for their carries, and for any sorted samples."""
        scratch, pixels, groups = chunks.scratch, chunks.slice_pixels, self._operation.taps.groups
        if self._presorts:
            capacity = chunks.chunk_pixels * self._operation.taps.total
            bins = larger(1 << smaller(pixels, capacity // 8).bit_length(), 256)
            self._order = Order(
                scratch.take(4 * groups * (bins + 1)), bins, scratch.take(groups * capacity * RECORD_BYTES), capacity
            )
        self._in_place = self.sums_in(gradient)
        room = max(chunks.spare_bytes // self.pixel_bytes, 1)
        self._input_chunk_pixels = pixels if self._in_place else min(pixels, room)
        partial = self._input_chunk_pixels < pixels  # float sums are cut only in a huge item, but wider ones sooner
        partial = self._card.select("input is cut", partial) if self.accumulation.limbs else partial
        self.accumulation = accumulation = self.accumulation._replace(partial=partial)
        apart_bytes = self._operation.channels // accumulation.width * accumulation.item_bytes
        start = scratch.take(0 if self._in_place else self._input_chunk_pixels * self.pixel_bytes)
        self.totals = Totals(start, 0, 0, self.pixel_bytes, apart_bytes, self._limb_bits, 0, self._carries(chunks))

    def _carries(self, chunks: Chunks) -> Carries:
        """Take scratch for the carries of one chunk."""
        expected = math.ceil(self._pixel_carries * chunks.chunk_pixels)
        total = smaller(expected + 16 * self._operation.channels, _MOST_CARRIES) if expected else 0
        lists = smaller(1 << (total // (2 * _LEAST_LIST)).bit_length(), _MOST_LISTS)
        capacity = round_up(ceil_div(total, lists), 4)
        counts, start = chunks.scratch.take(lists * COUNT_BYTES), chunks.scratch.take(lists * capacity * CARRY_BYTES)
        return Carries(counts, start, lists, capacity, self._period_bits)

    def summing(self, launch: Callable[[Totals], Launch]) -> list[Launch | Clear]:
        """Return the steps of a kernel that adds to the totals: a launch for each pass, then one for any carries."""
        steps, carries = [launch(self.totals._replace(measures=each)) for each in self.passes], self.totals.carries
        if not carries.capacity:
            return [*steps]
        blocks = ceil_div(smaller(carries.capacity, 1024 * self._card.multiprocessors // carries.lists), THREADS)
        kernel = Kernel("backward.add_carries", (self.accumulation.dtype,))
        adding = Launch(kernel, (blocks, carries.lists), (THREADS, 1), (carries,))
        return [Clear(carries.counts, carries.lists * COUNT_BYTES), *steps, adding]

    def input_chunks(self, gradient: View) -> Iterator[View]:
        """Yield the parts of a slice's gradient that are summed in turn. Only a huge item has several."""
        first = 0
        for chunk in parts.chunks_of((gradient.shape[0], *gradient.shape[2:]), self._input_chunk_pixels):
            input_chunk = cut(gradient, chunk)
            start = input_chunk.start if self._in_place else self.totals.start
            self.totals = self.totals._replace(start=start, first=first, pixels=input_chunk.pixels)
            yield input_chunk
            first += input_chunk.pixels

    def clear(self, gradient: View) -> Clear:
        return Clear(self.totals.start, gradient.pixels * self.pixel_bytes)

    def launch(self, samples: Samples, pixels: Numbering, columns: Columns) -> list[Launch | Clear]:
        """Return a chunk's scatter. Blocks hold as many samples as whole waves allow, as many share more cells."""
        vectors = samples.group_channels // self.accumulation.width
        lane_bits = min((vectors - 1).bit_length(), _MOST_LANE_BITS)
        slices, cells = ceil_div(vectors, 1 << lane_bits), self._corners.cells.total
        count = math.prod(map(round_up, (pixels.total, samples.taps.value), self._corners.runs)) * cells
        copies, multiprocessors = samples.groups.value * slices, self._card.multiprocessors
        wave = (
            smaller(larger(count * copies // (multiprocessors * _SAMPLES_WANTED), 2), self._resident) * multiprocessors
        )
        waves = ceil_div(ceil_div(count, self._corners.most_samples) * copies, wave)
        held = larger(round_up(ceil_div(count, larger(waves * wave // copies, 1)), 32), 128)
        most = self._corners.most_samples
        held = most if self._corners.in_levels and waves > 1 else smaller(held, most)
        arguments, rest = (samples, pixels, columns), (self._order, Shares(held, lane_bits, Divisor.of(slices)))
        kernel = Kernel("backward.scatter", (self._corners, self.accumulation, self._presorts), self._bounds)
        grid = ceil_div(count, held) * copies, 1
        scatter = self.summing(lambda totals: Launch(kernel, grid, (THREADS, 1), (*arguments, totals, *rest)))
        if not self._presorts:
            return scatter
        order, groups = self._order, samples.groups.value
        counting, placing = (
            Launch(
                Kernel("backward.sort_samples", (self._corners, places)),
                (ceil_div(count, THREADS), groups),
                (THREADS, 1),
                (*arguments, order),
            )
            for places in (False, True)
        )
        starts = Launch(Kernel("backward.count_earlier"), (order.bins // 256, groups), (32, 1), (order,))
        return [Clear(order.counts, 4 * groups * (order.bins + 1)), counting, starts, placing, *scatter]

    def finish(self, gradient: View) -> list[Launch]:
        """Return the launch that stores the sums as `gradient`, or none if they were made in that array."""
        if self._in_place:
            return []
        finishing, output = describe_output(self._card, Product(gradient.shape[1], 1, None, None), None, gradient, 1)
        pixels, kernel = number_pixels(gradient), Kernel("backward.finish_totals", (finishing, self.accumulation))
        grid, block, columns = over_fragments(pixels, finishing, output, ceil_div(gradient.shape[1], FRAGMENT))
        return [Launch(kernel, grid, block, (self.totals, pixels, output, columns))]
