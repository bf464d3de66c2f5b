"""Turns the counts of `sort_samples` or `list_samples` into the places where their bins start."""

from numba import cuda, int32, uint32

from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Value, device

_shuffle = ptx.shuffle(1)


@device
def sum_of_earlier_lanes(own: Value) -> Value:
    lane, running = cuda.threadIdx.x & 31, int32(own)
    for shift in range(5):
        before = int32(_shuffle(running, lane - (1 << shift) & 31))
        running = int32(running + (before if lane >> shift else 0))
    return int32(running - own)


@cuda.jit
def count_earlier(order: Value) -> None:
    """Replace each count with its bin's start.

    A warp claims room for 256 bins from the counter after the last, as any order of those runs will do.
    """
    group_at = order.counts + 4 * cuda.blockIdx.y * (order.bins + 1)
    first, counts, own = group_at + 32 * cuda.grid(1), cuda.local.array(8, uint32), int32(0)
    for index in range(8):
        counts[index] = ptx.load_word(first + 4 * index)
        own = int32(own + counts[index])
    place, claimed = sum_of_earlier_lanes(own), uint32(0)
    if cuda.threadIdx.x & 31 == 31:
        claimed = ptx.atom_add(group_at + 4 * order.bins, place + own)
    place = int32(place + _shuffle(claimed, 31))
    for index in range(8):
        ptx.store_word(first + 4 * index, place)
        place = int32(place + counts[index])
