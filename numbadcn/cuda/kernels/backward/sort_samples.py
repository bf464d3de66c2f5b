"""Sorts a whole chunk's samples by cell, where a block's own are too scattered to share cells, as in a volume.

It runs twice: to count each bin's samples and, after `count_earlier`, to write each one's record in its place.
"""

from numba import cuda, int32, uint32

from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers import corners
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.records.backward import PIXEL_RUN, RECORD_BYTES, Corners


@device
def sample_at(samples: Value, number: Value, cells: Value) -> Value:
    """The pixel's number, the tap and the cell, which are numbered by pixel in a run, by cell, by tap, then by run."""
    row = uint32(uint32(number) // PIXEL_RUN)
    run, tap = divide(int32(row // uint32(cells)), samples.taps)
    return int32(run * PIXEL_RUN + uint32(number) % PIXEL_RUN), tap, int32(row % uint32(cells))


def build(config: Corners, places: bool) -> Function:
    anchor, find, *_ = corners.build(config)

    def sort_samples(samples: Value, pixels: Value, columns: Value, order: Value) -> None:
        """A record is the sample's place in the columns, its cell, its mask and its fractions."""
        (number, tap, _), group = sample_at(samples, cuda.grid(1), 1), int32(cuda.blockIdx.y)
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
