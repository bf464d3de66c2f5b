"""Runs the general sampler's inner loop for a sample of any width, a row of corners at a time.

A corner's weight is a product over the axes, so a team shares a few factors for each axis and not one for each corner.
A backward pass finds the gradient of each factor. The rule's slopes come afterwards, and so hold no registers here.
"""

from typing import NamedTuple

import numba
from numba import cuda, int32, uint32

from numbadcn.core.specs import sum_type
from numbadcn.cuda.kernels.instructions import adjacent, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, repeated, table_row
from numbadcn.cuda.kernels.samplers import rule
from numbadcn.cuda.kernels.samplers.teams import summer
from numbadcn.cuda.records.backward import Corners


class Factors(NamedTuple):
    """Factors are local arrays, with an entry for each of a sample's `rule.Terms`."""

    terms: Value
    weights: Value


class SeparableCode(NamedTuple):
    entries: int  # of each array of `Factors`
    prepare: Function
    visit: Function


def build(config: Corners, width: int, reads: bool, lane_bits: int = 0) -> SeparableCode:
    """Return the loop for `width` channels a thread. If it `reads` their gradient, it also finds the factors'.

    Those are summed over a team of 2**lane_bits lanes.
    """
    kind, (deep, down, across) = sum_type(config.dtype), config.rule.widths(config.moved)
    real, first_x, entries = getattr(numba, kind), deep + down, deep + down + across
    (fetch, unpack), take, row_words = adjacent.reader(config.dtype, width), table_row(4), 4 * across
    weights_of, shuffle, butterfly = rule.factor_finder(config), ptx.shuffle(1), ptx.butterfly(kind)
    moves_z, team_total = 0 in config.moved, summer(kind, range(lane_bits))

    @device
    def prepare(own: Value, sample: Value) -> None:
        put(own.terms, 0, sample.corners.terms)
        put(own.weights, 0, weights_of(sample.fractions))
        for index in range(deep):
            own.terms[index] = int32(-1) if sample.is_outside and not reads else own.terms[index]

    @device
    def add_row(number: Value, turn: Value, image: Value, grads: Value, sums: Value, gradients: Value) -> None:
        ((own, owner, exists), (terms, weights)), (channels_at, pixel_bytes) = turn, image
        z, y, apart = uint32(number) // down, deep + uint32(number) % down, owner ^ cuda.threadIdx.x & 31
        row = int32(shuffle(own.terms[z] + own.terms[y] if int32(own.terms[z] | own.terms[y]) >= 0 else -1, owner))
        fetched, values = cuda.local.array(row_words, uint32), cuda.local.array(width, real)
        for x in range(across):
            is_inside = exists & (int32(row | terms[x]) >= 0)
            put(fetched, 4 * x, fetch(ptx.mad_wide(int32(row + terms[x]), pixel_bytes, channels_at), is_inside))
        (by_factor, by_column), factor, row_dot = gradients, butterfly(own.weights[z] * own.weights[y], apart), real(0)
        for x in range(across):
            unpack(values, take(fetched, x))
            weight, dot = factor * weights[x], real(0)
            for index in range(width):
                sums[index] += weight * values[index]
                dot += grads[index] * values[index]
            row_dot, by_column[x] = row_dot + weights[x] * dot, by_column[x] + factor * dot
        row_dot = team_total(row_dot) if reads else row_dot
        if reads and not apart:
            by_factor[y] += own.weights[z] * row_dot
            if moves_z:
                by_factor[z] += own.weights[y] * row_dot

    add_rows = repeated(deep * down, add_row)

    @device
    def visit(
        own: Value, owner: Value, image: Value, exists: Value, grads: Value, sums: Value, by_factor: Value
    ) -> None:
        """Fill `sums` with the lane `owner`'s sample. That lane adds to `by_factor` the gradient of each weight.

        `image` is the address of the thread's channels at pixel 0, and a pixel's bytes. The whole warp calls this.
        A loop over the rows keeps `own` in memory, so only the factors along x are copied, and those to registers.
        """
        columns = Factors(cuda.local.array(across, int32), cuda.local.array(across, real))
        by_column, apart = cuda.local.array(across, real), owner ^ cuda.threadIdx.x & 31
        for x in range(across):
            columns.terms[x] = int32(shuffle(own.terms[first_x + x], owner))
            columns.weights[x], by_column[x] = butterfly(own.weights[first_x + x], apart), 0
        for index in range(width):
            sums[index] = 0
        add_rows(0, ((own, owner, exists), columns), image, grads, sums, (by_factor, by_column))
        for x in range(across if reads else 0):
            total = team_total(by_column[x])
            if not apart:
                by_factor[first_x + x] += total

    return SeparableCode(entries, prepare, visit)
