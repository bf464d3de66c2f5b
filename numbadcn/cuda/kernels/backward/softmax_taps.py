"""Stores the softmax over each group's taps, which DCNv3's backward pass needs in memory."""

import math

from numba import cuda

from numbadcn.cuda.kernels.floats import narrow, unity, widen
from numbadcn.cuda.kernels.lowering import Value, device


@device
def index_of(array: Value, number: Value) -> Value:
    """Return the index of one group at one pixel, from its `number` in an array (N, H, W, groups, taps)."""
    rest, group = divmod(number, array.shape[3])
    rest, x = divmod(rest, array.shape[2])
    item, y = divmod(rest, array.shape[1])
    return item, y, x, group


@cuda.jit
def softmax_taps(logits: Value, masks: Value) -> None:
    for number in range(cuda.grid(1), masks.size // masks.shape[4], cuda.gridsize(1)):
        index = index_of(masks, number)
        given, own, one = logits[index], masks[index], unity(masks)
        most, total = one * widen(given[0]), one - one
        for tap in range(len(own)):
            most = max(most, one * widen(given[tap]))
        for tap in range(len(own)):
            total += math.exp(one * widen(given[tap]) - most)
        for tap in range(len(own)):
            own[tap] = narrow(math.exp(one * widen(given[tap]) - most) / total, masks)
