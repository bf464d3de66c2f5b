"""Runs the general sampler's inner loop for a sample of any width, a row of corners at a time.

A corner's weight is a product over the axes, so a team shares a few factors for each axis and not one for each corner.
"""

from typing import Any, NamedTuple

import numba
from numba import cuda, int32, uint32

from numbadcn.core.specs import sum_type
from numbadcn.cuda.kernels.instructions import adjacent, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, repeated, table_row
from numbadcn.cuda.kernels.samplers import rule
from numbadcn.cuda.records.backward import Corners


class Factors(NamedTuple):
    """Factors are local arrays, with an entry for each of a sample's `rule.Terms`."""

    terms: Any
    weights: Any
    slopes: Any  # by the point. Where they are read, those by any parameter follow


class SeparableCode(NamedTuple):
    entries: int  # of each array of `Factors`
    prepare: Function
    share: Function
    visit: Function


def build(config: Corners, width: int, reads: bool) -> SeparableCode:
    """Return the loop for `width` channels a thread. If it `reads` their gradient, it also takes dots with that."""
    kind, (deep, down, across) = sum_type(config.dtype), config.rule.widths(config.moved)
    real, first_x, entries = getattr(numba, kind), deep + down, deep + down + across
    weights_of, slopes_of = rule.factor_finder(config, False), rule.factor_finder(config, reads)
    (fetch, unpack), take, row_words = adjacent.reader(config.dtype, width), table_row(4), 4 * across
    take_terms, shuffle, butterfly = table_row(entries), ptx.shuffle(entries), ptx.butterfly(kind)
    by_parameter = reads and config.rule.has_parameter

    @device
    def prepare(own: Value, sample: Value) -> None:
        put(own.terms, 0, sample.corners.terms)
        put(own.weights, 0, weights_of(sample.fractions))
        put(own.slopes, 0, slopes_of(sample.fractions))
        for index in range(deep):
            own.terms[index] = int32(-1) if sample.is_outside and not reads else own.terms[index]

    @device
    def share(shared: Value, own: Value, owner: Value) -> None:
        """Fill `shared` with the lane `owner`'s factors."""
        words = cuda.local.array(entries, uint32)
        put(words, 0, shuffle(take_terms(own.terms, 0), owner))
        for index in range(entries):
            shared.terms[index] = int32(words[index])
            shared.weights[index] = butterfly(own.weights[index], owner ^ cuda.threadIdx.x & 31)
            shared.slopes[index] = butterfly(own.slopes[index], owner ^ cuda.threadIdx.x & 31) if reads else real(0)
        for index in range(entries, 2 * entries if by_parameter else 0):
            shared.slopes[index] = butterfly(own.slopes[index], owner ^ cuda.threadIdx.x & 31)

    @device
    def add_row(
        number: Value, factors: Value, image: Value, exists: Value, grads: Value, sums: Value, dots: Value
    ) -> None:
        (terms, weights, slopes), (channels_at, pixel_bytes) = factors, image
        z, y = uint32(number) // down, deep + uint32(number) % down
        row, has_row = int32(terms[z] + terms[y]), exists & (int32(terms[z] | terms[y]) >= 0)
        fetched, values = cuda.local.array(row_words, uint32), cuda.local.array(width, real)
        for x in range(across):
            term = terms[first_x + x]
            put(fetched, 4 * x, fetch(ptx.mad_wide(int32(row + term), pixel_bytes, channels_at), has_row & (term >= 0)))
        factor, value, slope, parameter_slope = weights[z] * weights[y], real(0), real(0), real(0)
        for x in range(across):
            unpack(values, take(fetched, x))
            weight, dot = factor * weights[first_x + x], real(0)
            for index in range(width):
                sums[index] += weight * values[index]
                if reads:
                    dot += grads[index] * values[index]
            value, slope = value + weights[first_x + x] * dot, slope + slopes[first_x + x] * dot
            if by_parameter:
                parameter_slope += slopes[entries + first_x + x] * dot
        if reads:
            dots[0] += slopes[z] * weights[y] * value
            dots[1] += weights[z] * slopes[y] * value
            dots[2] += factor * slope
            dots[3] += factor * value
        if by_parameter:
            dots[4] += slopes[entries + z] * weights[y] * value
            dots[5] += weights[z] * slopes[entries + y] * value
            dots[6] += factor * parameter_slope

    add_rows = repeated(deep * down, add_row)

    @device
    def visit(factors: Value, image: Value, exists: Value, grads: Value, sums: Value, dots: Value) -> None:
        """Fill `sums` with the sample. Add to `dots` its slopes by z, y and x, and itself, each times `grads`.

        Three more `dots` take its slopes by any parameter along z, y and x.
        `image` is the address of the thread's channels at pixel 0, and a pixel's bytes.
        """
        for index in range(width):
            sums[index] = 0
        add_rows(0, factors, image, exists, grads, sums, dots)

    return SeparableCode(entries, prepare, share, visit)
