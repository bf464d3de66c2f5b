"""Sorts a whole chunk's samples by cell, where a block's own are too scattered to share cells, as in a volume.

It runs twice: to count each bin's samples and, after `count_earlier`, to write each one's record in its place.
"""

from numba import cuda, int32, uint32

from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers import corners
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.records.backward import RECORD_BYTES, Corners
from numbadcn.cuda.runtime.program import INDEX_LIMIT


def numbering(config: Corners) -> Function:
    """Return `sample_at(samples, number)`, which gives the pixel's number, the tap and the cell.

    They are numbered by tap in a run, by pixel in a run, by cell, by run of taps, and then by run of pixels.
    """
    (pixel_run, tap_run), cells = config.runs, config.cells.total

    @device
    def sample_at(samples: Value, number: Value) -> Value:
        rest, taps = uint32(uint32(number) // tap_run), samples.taps.value
        row = uint32(rest // pixel_run)
        run, tap = divide(int32(row // cells), samples.taps)
        if tap_run > 1:
            runs = int32((taps + tap_run - 1) // tap_run)
            run = int32(ptx.quotient(row // cells, runs))
            tap = int32((row // cells - run * runs) * tap_run + uint32(number) % tap_run)
        pixel = int32(run * pixel_run + rest % pixel_run)
        if tap_run > 1 and tap >= taps:
            pixel, tap = int32(INDEX_LIMIT), int32(0)
        return pixel, tap, int32(row % cells)

    return sample_at


def build(config: Corners, places: bool) -> Function:
    (anchor, find, *_), sample_at = corners.build(config), numbering(config)

    def sort_samples(samples: Value, pixels: Value, columns: Value, order: Value) -> None:
        """Count the samples in each bin, or write their records.

        A record is the sample's place in the columns, its cell, its mask and its fractions.
        """
        (number, tap, _), group = sample_at(samples, cuda.grid(1)), int32(cuda.blockIdx.y)
        sample = find(samples, columns, anchor(samples, pixels, number), tap, group, 0)
        first, present, (row,) = sample.corners
        if number >= pixels.total or not present:
            return
        place = ptx.atom_add(order.counts + 4 * (group * (order.bins + 1) + (first & order.bins - 1)), 1)
        if places:
            record, (z, y, x) = order.records + (group * order.capacity + place) * RECORD_BYTES, sample.fractions
            ptx.store_vector(record, (uint32(sample.column), uint32(first), uint32(present), uint32(row)))
            ptx.store_vector(
                record + 16, (ptx.float_bits(sample.mask), ptx.float_bits(z), ptx.float_bits(y), ptx.float_bits(x))
            )

    return sort_samples
