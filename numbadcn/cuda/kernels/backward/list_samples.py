"""Lists, for each patch of the input, the samples that have a corner in it.

It runs twice: to count each list's entries and, after `count_earlier`, to write them. An entry has the sample's place
in the columns, a byte for each corner's pixel in the patch, and the corners' weights in half precision.
"""

from typing import Any, NamedTuple

from numba import cuda, float32, int32, uint32

from numbadcn.cuda.kernels.backward.sort_samples import numbering
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.samplers import corners, rule
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.records.backward import ENTRY_BYTES, STRETCH, THREADS, Corners

_ELSEWHERE = 255  # the pixel of a corner that is not in the patch


class _Places(NamedTuple):
    """Places are local arrays, with a number for each of a cell's corners."""

    patches: Any  # or -1, if it is absent
    pixels: Any  # in its patch
    bins: Any  # the patch's place in a tiling that is at most 16 wide
    listed: Any  # the patch, or -1 if an earlier corner is in it too


@device
def _claim(lists: Value, patch: Value, count: Value) -> Value:
    """Reserve `count` entries in a patch's list, and return the first one's index."""
    return ptx.atom_add(ptx.mad_wide(patch, 8, lists.order.counts) + 4, count)


def build(config: Corners) -> Function:
    anchor, find, _, _, corner_step, *_ = corners.build(config)
    sample_at, weights_of, pair = numbering(config), rule.weigher(config), elements.pack_pair(config.dtype)

    @device
    def place_corners(places: Value, samples: Value, lists: Value, cell: Value, exists: Value) -> None:
        patches, pixels, bins, listed = places
        for corner in range(4):
            row, x = divide(int32(cell.first + corner_step(samples, cell.steps, corner)), lists.width)
            patch = int32(((row >> 2) * lists.across.value + (x >> 2)) * samples.groups.value + cuda.blockIdx.y)
            patches[corner] = listed[corner] = patch if exists & (cell.present >> corner & 1) else -1
            pixels[corner] = 4 * (row & 3) + (x & 3)
            bins[corner] = (row >> 2) * min(lists.across.value, int32(16)) + (x >> 2 & 15) & THREADS - 1
            for earlier in range(4):
                listed[corner] = -1 if (earlier < corner) & (patches[earlier] == patch) else listed[corner]

    @device
    def write(lists: Value, at: Value, patch: Value, places: Value, column: Value, weights: Value) -> None:
        pixel_bytes = uint32(0)
        for corner in range(4):
            pixel_bytes |= (places.pixels[corner] if places.patches[corner] == patch else _ELSEWHERE) << 8 * corner
        entry = uint32(column), uint32(pixel_bytes), pair(weights[0], weights[1]), pair(weights[2], weights[3])
        ptx.store_vector(ptx.mad_wide(at, ENTRY_BYTES, lists.order.records), entry)
        if at & STRETCH - 1 == 0:
            ptx.store_word(ptx.mad_wide(at // STRETCH, 4, lists.owners), patch)

    def list_samples(samples: Value, pixels: Value, columns: Value, lists: Value, writes: Value) -> None:
        """Count each list's entries, or if it `writes`, store them. A thread takes one cell of a sample.

        A block counts its entries in bins, and claims room for each bin's at once. Of the patches that meet in a bin
        one keeps it, and the others' entries each claim their own room.
        """
        keepers, counts = cuda.shared.array(THREADS, int32), cuda.shared.array(THREADS, int32)
        (number, tap, own), thread = sample_at(samples, cuda.grid(1)), uint32(cuda.threadIdx.x)
        sample = find(samples, columns, anchor(samples, pixels, number), tap, int32(cuda.blockIdx.y), own)
        bins, listed, ranks = cuda.local.array(4, uint32), cuda.local.array(4, int32), cuda.local.array(4, int32)
        places = _Places(cuda.local.array(4, int32), cuda.local.array(4, int32), bins, listed)
        place_corners(places, samples, lists, sample.corners, number < pixels.total)
        for corner in range(4):
            if listed[corner] >= 0:
                keepers[bins[corner]] = listed[corner]
        counts[thread] = 0
        cuda.syncthreads()  # each bin that is used has its keeper
        for corner in range(4):
            if listed[corner] >= 0:
                keeps = keepers[bins[corner]] == listed[corner]
                ranks[corner] = cuda.atomic.add(counts, bins[corner], 1) if keeps else _claim(lists, listed[corner], 1)
        cuda.syncthreads()  # and its count
        if counts[thread]:
            counts[thread] = _claim(lists, keepers[thread], counts[thread])
        if writes:
            weights = cuda.local.array(4, float32)
            put(weights, 0, weights_of(own, sample.mask, sample.fractions))
            cuda.syncthreads()  # and its room
            for corner in range(4):
                if listed[corner] >= 0:
                    first = counts[bins[corner]] if keepers[bins[corner]] == listed[corner] else 0
                    write(lists, int32(first + ranks[corner]), listed[corner], places, sample.column, weights)

    return list_samples
