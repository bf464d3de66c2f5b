"""Holds what the kernels have in common in which a team of lanes shares the channels of each sample."""

from typing import NamedTuple

from numba import cuda, int32

from numbadcn.cuda.kernels.instructions import adjacent, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.kernels.samplers import corners
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.records.backward import Corners

_butterfly = ptx.butterfly("float32")


class Seat(NamedTuple):
    """A seat says what a team works on. A block takes a patch of pixels for a set of groups."""

    patch: Value
    team: Value  # among those of its group
    group: Value  # which is the last one, if the team has none
    exists: Value


@device
def seat_of(samples: Value, sets: Value, lane_bits: Value) -> Value:
    patch, group_set = divide(cuda.blockIdx.x, sets.total)
    team, own = divide(cuda.threadIdx.x >> lane_bits, sets.groups)
    group, groups = int32(group_set * sets.groups.value + own), samples.groups.value
    return Seat(patch, team, min(group, int32(groups - 1)), (group < groups) & (team < sets.teams))


def summer(dtype: str, bits: range) -> Function:
    """Return `total(value)`, which gives every lane the sum over those whose numbers differ only in these `bits`."""
    butterfly, first, stop = ptx.butterfly(dtype), bits.start, bits.stop

    @device
    def total(value: Value) -> Value:
        for bit in range(first, stop):
            value += butterfly(value, 1 << bit)
        return value

    return total


@device
def traded(first: Value, second: Value, flipped: Value) -> Value:
    """Return the sum of a pair of lanes' `first` floats, or in the one with the `flipped` bit, of their `second`."""
    kept, sent = (second, first) if cuda.threadIdx.x & flipped else (first, second)
    return kept + _butterfly(sent, flipped)


def quad_fetcher(config: Corners, width: int) -> Function:
    """Return `fetch_quad(fetched, samples, image, cell, owner)`, which loads the four corners of a lane's cell.

    `image` has the address of the calling lane's channels in the first pixel, and the bytes of a pixel.
    """
    corner_step, fetch = corners.build(config).corner_step, adjacent.reader(config.dtype, width)[0]
    shuffle, shuffle_steps = ptx.shuffle(2), ptx.shuffle(config.step_words)
    own_steps = device(lambda steps, owner: steps)  # adjacent corners are the same steps apart in every lane
    shared_steps = device(lambda steps, owner: shuffle_steps(steps, owner))
    shared_step = device(lambda steps, owner: (shuffle_steps(steps[0], owner),))
    vary = config.rule.remaps or config.in_levels
    steps_of = (shared_steps if config.step_words > 1 else shared_step) if vary else own_steps

    @device
    def fetch_quad(fetched: Value, samples: Value, image: Value, cell: Value, owner: Value) -> None:
        (image_at, pixel_bytes), (start, present) = image, shuffle((cell.first, cell.present), owner)
        top, steps = ptx.mad_wide(start, pixel_bytes, image_at), steps_of(cell.steps, owner)
        for corner in range(4):
            address = ptx.mad_wide(corner_step(samples, steps, corner), pixel_bytes, top) if corner else top
            put(fetched, 4 * corner, fetch(address, present & 1 << corner))

    return fetch_quad
