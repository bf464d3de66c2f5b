"""Keeps a splat's running sums short, as any pixel may receive a million terms.

About one addition in `PERIOD`, chosen by lot, moves its pixel's sums to that pixel's carry, in float64, and leaves
zero. The lots do not depend on how the channels are shared among threads, so neither does the result.
"""

from typing import NamedTuple

from numba import float64, int32, uint64

from numbadcn.cpu.runtime.compiler import helper, never_inlined
from numbadcn.cpu.runtime.memory import fill
from numbadcn.cpu.runtime.vectors import Value, convert, pointer
from numbadcn.cpu.warping.patches import row

PERIOD = 256


class Carries(NamedTuple):
    """`Carries` has a thread's list of carries, each a place and then its sums, and the state of the lottery."""

    numbers: int  # the address of an int32 for each place: its carry's number from 1, or 0
    start: int
    total: int
    ahead: int  # the additions until the next lot
    seed: int


def carry_bytes(pixels: int, additions: int, lanes: int) -> int:
    """Return the bytes of the numbers and the list, for so many `additions` to sums of so many `lanes`."""
    return 8 * (pixels // 2 + 1) + min(pixels, 2 * additions // PERIOD) * 8 * (1 + lanes)


@helper
def no_carries(address: Value, pixels: Value, clears: Value) -> Value:
    """Return an empty list. `put_back` leaves the numbers clear, so only a thread's first list `clears` them."""
    fill(int32(0), address, pixels if clears else 0, int32(0))
    return Carries(address, address + 8 * (pixels // 2 + 1), 0, PERIOD, 1)


@helper
@never_inlined
def carry_some(like: Value, work: Value, carries: Value) -> Value:
    """Draw lots among the additions that a tile has just made, and return the `Carries` for the next tile."""
    numbers, (start, count, ahead, seed) = pointer(int32(0), carries.numbers), carries[1:]
    while ahead < work.entries * work.pixels:
        entry, pixel = divmod(ahead, work.pixels)
        place = row(int32(0), work.places, entry)[pixel]
        if place >= 0:
            is_new, sums = numbers[place] == 0, pointer(like, work.image + place * work.place_bytes)
            count += is_new
            numbers[place] = count if is_new else numbers[place]
            own = start + (numbers[place] - 1) * 8 * (1 + work.channels)
            pointer(own, own)[0], carry = place, pointer(float64(0), own + 8)
            for channel in range(work.channels):
                carry[channel], sums[channel] = (0.0 if is_new else carry[channel]) + sums[channel], 0
        seed = convert(0, uint64(seed) * uint64(6364136223846793005) + uint64(1442695040888963407))
        ahead += PERIOD // 2 + (seed >> 40) % PERIOD
    return Carries(carries.numbers, start, count, ahead - work.entries * work.pixels, seed)


@helper
@never_inlined
def put_back(like: Value, sums_at: Value, pitch: Value, lanes: Value, carries: Value) -> None:
    for own in range(carries.start, carries.start + carries.total * 8 * (1 + lanes), 8 * (1 + lanes)):
        place, carry = pointer(own, own)[0], pointer(float64(0), own + 8)
        pointer(int32(0), carries.numbers)[place], sums = 0, pointer(like, sums_at + place * pitch)
        for channel in range(lanes):
            sums[channel] += carry[channel]
