"""Adds each entry of the columns' gradient to the corners of its sample, which is col2im for any operation.

Atomic additions are what it costs, so a block first sorts its samples by cell, the pixels that they fall between.
A thread then sums a cell's samples in registers, and two of its corners carry over to the cell beside it.
A wide sample counts as one for each of its cells.
The sort only saves additions: any order is right. Samples that are `presorted` come from `sort_samples`.
"""

from typing import Any, NamedTuple

import numba
from numba import cuda, int32, uint16, uint32

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.kernels.backward import totals
from numbadcn.cuda.kernels.backward.count_earlier import sum_of_earlier_lanes
from numbadcn.cuda.kernels.backward.sort_samples import numbering
from numbadcn.cuda.kernels.instructions import adjacent, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, table_row
from numbadcn.cuda.kernels.samplers import corners, rule
from numbadcn.cuda.kernels.samplers.corners import column_of
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.kernels.samplers.rule import Cell
from numbadcn.cuda.records.backward import RECORD_BYTES, THREADS, Accumulation, Corners

# A sample's record in shared memory: its place in the columns, its cell's first pixel, its tag, then its cell's steps.
_COLUMN, _FIRST, _TAG, _STEPS = range(4)
# A sample's bin is its cell's place in a 32 by 32 tiling. Its tag is its corners' bits, its bin, and its rank there.
_BIN_SHIFT, _RANK_SHIFT = 8, 18
_AHEAD = 2  # samples whose loads are under way together


class _Tables(NamedTuple):
    """Tables are a block's arrays in shared memory."""

    records: Any
    weights: Any  # of each sample's corners
    counts: Any  # of the samples in each bin
    order: Any  # the samples' indices, by bin


class _Work(NamedTuple):
    first_sample: Any
    held: Any  # how many samples
    group: Any  # of the offsets


@device
def _counter(tag: Value) -> Value:
    """Return the counter of a tag's bin. Rows of counters are padded, so that each lane sums from its own bank."""
    number = tag >> _BIN_SHIFT & 1023
    return uint32(number + (number >> 5))


@device
def _rank_in_order(records: Value, counts: Value, held: Value) -> None:
    """Rank each bin's samples in their own order, where atomics would rank them in any. One warp calls this."""
    lane = cuda.threadIdx.x
    for first in range(0, held, 32):
        index = uint32(first + lane)
        tag = records[index, _TAG]
        peers, earlier = ptx.match_any(tag >> _BIN_SHIFT), counts[_counter(tag)]
        cuda.syncwarp()  # all have read their counts
        if tag:
            records[index, _TAG] = tag | earlier + cuda.popc(uint32(peers & (1 << lane) - 1)) << _RANK_SHIFT
            if peers >> lane == 1:
                counts[_counter(tag)] = earlier + cuda.popc(peers)
        cuda.syncwarp()  # and see the new ones


@device
def _count_earlier(counts: Value) -> None:
    """Turn each count into the sum of those before it, and the last into the total. One warp calls this."""
    lane, own = cuda.threadIdx.x, int32(0)
    for index in range(32):
        own = int32(own + counts[uint32(33 * lane + index)])
    running = sum_of_earlier_lanes(own)
    for index in range(33):
        at = uint32(33 * lane + index)
        counts[at], running = running, int32(running + counts[at])


def build(config: Corners, accumulation: Accumulation, presorted: bool) -> Function:
    real, width, size = getattr(numba, accumulation.dtype), accumulation.width, ITEM_BYTES[config.dtype]
    (anchor, find, _, axis_steps, corner_step, *_), weights_of = corners.build(config), rule.weigher(config)
    add, (fetch, unpack) = totals.build(accumulation).add, adjacent.reader(config.dtype, width)
    most = config.most_samples
    count = config.total
    stable = accumulation.limbs > 0
    record_words = _STEPS + config.step_words
    take, take_record, queue_words, sum_count = table_row(4), table_row(record_words), 4 * _AHEAD, count * width
    lefts = 0x55 & 2**count - 1  # the corners that have another beside them
    slides, ragged, sample_at = 2 in config.moved, config.placement == "ragged", numbering(config)

    @device
    def note(samples: Value, columns: Value, pixels: Value, work: Value, index: Value, tables: Value) -> None:
        """Fill a sample's record and weights."""
        number, tap, own = sample_at(samples, work.first_sample + index)
        sample, tag = find(samples, columns, anchor(samples, pixels, number), tap, work.group, own), int32(0)
        cell, (z, y, x) = sample.corners, sample.low
        if (number < pixels.total) & (cell.present != 0):
            place = cell.first & 1023 if ragged else (11 * z + y & 31) << 5 | x & 31
            tag = int32(cell.present | place << _BIN_SHIFT)
            if stable:
                tag = int32(tag | 1 << 30)  # tells a sample in bin 0 from none
            else:
                tag = int32(tag | cuda.atomic.add(tables.counts, _counter(tag), 1) << _RANK_SHIFT)
        put(tables.records[index], 0, (sample.column, cell.first, tag) + cell.steps)  # noqa: RUF005
        put(tables.weights[index], 0, weights_of(own, sample.mask, sample.fractions))

    @device
    def sort(samples: Value, columns: Value, pixels: Value, sorted_chunk: Value, work: Value, tables: Value) -> Value:
        """Note a block's samples and sort them by bin. Return the number of those that have corners."""
        (records, _, counts, order), held, thread = tables, work.held, int32(cuda.threadIdx.x)
        for index in range(thread, 32 * 33, THREADS):
            counts[uint32(index)] = 0
        cuda.syncthreads()  # the counts start at zero
        for index in range(thread, held, THREADS):
            note(samples, columns, pixels, work, uint32(index), tables)
        cuda.syncthreads()  # every sample is noted
        if thread < 32:
            if stable:
                _rank_in_order(records, counts, held)
            _count_earlier(counts)
        cuda.syncthreads()  # every bin knows where it starts
        for index in range(thread, held, THREADS):
            tag = records[uint32(index), _TAG]
            if tag:
                order[uint32(counts[_counter(tag)] + (tag >> _RANK_SHIFT & 4095))] = index
        cuda.syncthreads()  # the order is whole
        return int32(counts[32 * 33 - 1])

    @device
    def load(samples: Value, columns: Value, pixels: Value, sorted_chunk: Value, work: Value, tables: Value) -> Value:
        """Load a block's samples in the order that `sort_samples` gave them, and return their number."""
        (first, held, group), (records, weights, _, order) = work, tables
        found = int32(ptx.load_word(sorted_chunk.counts + 4 * (group * (sorted_chunk.bins + 1) + sorted_chunk.bins)))
        total = int32(max(min(found - first, held), 0))
        for index in range(cuda.threadIdx.x, total, THREADS):
            at = sorted_chunk.records + (group * sorted_chunk.capacity + first + index) * RECORD_BYTES
            own = uint32(index)
            (column, start, present, row), (mask, z, y, x) = ptx.load_vector(at), ptx.load_vector(at + 16)
            put(records[own], 0, (column, int32(start), present, row))
            fractions, order[own] = (ptx.bits_float(z), ptx.bits_float(y), ptx.bits_float(x)), own
            put(weights[own], 0, weights_of(0, ptx.bits_float(mask), fractions))
        cuda.syncthreads()  # every record is there
        return total

    take_in = load if presorted else sort

    @device
    def cell_of(records: Value, sample: Value, kept_bits: Value) -> Value:
        record = take_record(records[sample], 0)
        return Cell(record[_FIRST], int32(record[_TAG] & kept_bits), record[_STEPS:])

    @device
    def is_beside(samples: Value, last: Value, cell: Value) -> Value:
        """Return whether a cell's low corners along x are the high ones of the `last`."""
        (last_z, last_y, last_x), (z, y, _) = axis_steps(samples, last.steps), axis_steps(samples, cell.steps)
        aligned = (cell.first == int32(last.first + last_x)) & (z == last_z) & (y == last_y)
        return slides & aligned & ((cell.present ^ last.present >> 1) & lefts == 0)

    @device
    def flush(samples: Value, target: Value, cell: Value, chosen: Value, sums: Value, position: Value) -> None:
        (gradient, channel), lot = target, totals.draw_lot(target[0], position)
        for corner in range(count):
            if (cell.present & chosen) >> corner & 1:
                pixel = int32(cell.first + corner_step(samples, cell.steps, corner))
                add(gradient, pixel, channel, sums, corner, lot == corner)

    def scatter(
        samples: Value, pixels: Value, columns: Value, gradient: Value, sorted_chunk: Value, shares: Value
    ) -> None:
        """Add the `columns`' gradient to the input's `gradient`.

        A block takes `held` samples of one offset group, and one of `slices` of its channels. A team of lanes shares
        these channels, and takes a stretch of the sorted samples.
        """
        held, lane_bits, slices = shares
        records = cuda.shared.array((most, record_words), int32, alignment=16)
        weights = cuda.shared.array((most, count), real, alignment=16)
        order, counts = cuda.shared.array(most, uint16), cuda.shared.array(32 * 33, int32)
        rest, own_slice = divide(cuda.blockIdx.x, slices)
        part, group = divide(rest, samples.groups)
        skipped, thread = int32((own_slice << lane_bits) * width), int32(cuda.threadIdx.x)
        first_channel = int32(group * samples.group_channels + skipped)

        work, tables = _Work(int32(part * held), held, group), _Tables(records, weights, counts, order)
        total = take_in(samples, columns, pixels, sorted_chunk, work, tables)

        own = int32((thread & (1 << lane_bits) - 1) * width)
        if skipped + own >= samples.group_channels:
            return
        share = int32(total * (1 << lane_bits))
        position = int32(share * (thread >> lane_bits)) // THREADS
        stop = int32(share * ((thread >> lane_bits) + 1)) // THREADS
        target = gradient, int32(first_channel + own)
        columns_at = columns.start + column_of(columns, first_channel + own) * size
        sums, values = cuda.local.array(sum_count, real), cuda.local.array(width, real)
        for index in range(sum_count):
            sums[index] = 0
        last, queue, queued = cell_of(records, uint32(0), 0), cuda.local.array(queue_words, uint32), int32(0)
        while position < stop:
            if not queued:
                for index in range(_AHEAD):
                    later = uint32(order[uint32(min(int32(position + index), int32(stop - 1)))])
                    put(queue, 4 * index, fetch(ptx.mad_wide(records[later, _COLUMN], size, columns_at), True))
                queued = int32(_AHEAD)
            sample = uint32(order[uint32(position)])
            cell = cell_of(records, sample, 255)
            if (cell.first != last.first) | (cell.present != last.present) | (cell.steps != last.steps):
                beside = is_beside(samples, last, cell)
                flush(samples, target, last, lefts if beside else 255, sums, position)
                for index in range(sum_count):
                    carries = beside & (index // width % 2 == 0)
                    sums[index] = sums[(index + width) % sum_count] if carries else real(0)
                last = cell
            unpack(values, take(queue, 0))
            for index in range(queue_words - 4):
                queue[index] = queue[index + 4]
            for index in range(sum_count):
                sums[index] += weights[sample, index // width] * values[index % width]
            position, queued = int32(position + 1), int32(queued - 1)
        flush(samples, target, last, 255, sums, position)

    return scatter
