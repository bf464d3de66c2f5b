"""Ends the fused kernel's deformed sampler, for a rule that reads more than two pixels along an axis.

A row of corners, along the last moved axis, is blended in the image's own type. The rows are added in float32.
"""

import math

from numba import cuda, float32, int32, uint32

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put, repeated, table_row
from numbadcn.cuda.kernels.samplers import rule
from numbadcn.cuda.records.forward import Deforming
from numbadcn.cuda.records.indexing import VECTOR_BYTES


def build(dtype: str, config: Deforming) -> tuple[int, Function, Function]:
    """Return the number of a sample's words, `describe` and `fetch`.

    The words are an address and a row's bytes, then the corners' indices along z, y and x, then their weights.
    Those of an axis that is not moved are constants, which are not passed.
    """
    moved, widths = sorted(config.moved), config.rule.widths(config.moved)
    reach = rule.reacher(config.rule, config.moved, 3 if config.kind == "volume" else 2, "float32")
    outer, middle, inner = (3, 3, *moved)[-3:]  # axis 3 stands for none
    deep, down, across = ((*widths, 1)[axis] for axis in (outer, middle, inner))
    has_outer, has_middle, ragged = outer < 3, middle < 3, config.kind == "ragged"
    z_fixed, y_fixed, x_fixed = (axis not in moved for axis in range(3))

    # Where each part of a sample starts. The middle axis has the mask in its weights, so it has at least one.
    inner_at = 2 + ragged
    middle_at = inner_at + across
    outer_at = middle_at + down
    count = across + down + deep * has_outer
    words_count, row_words, channels = inner_at + 2 * count, 4 * across, VECTOR_BYTES // ITEM_BYTES[dtype]
    take, take_sample, unpack = table_row(4), table_row(words_count), adjacent.reader(dtype, channels)[1]
    multiply_add, halves = elements.multiply_add(dtype), dtype != "float32"
    pair = elements.pack_pair(dtype if halves else "float16")

    @device
    def describe(item: Value, positions: Value, moves: Value, mask: Value, channels_at: Value, exists: Value) -> Value:
        found, steps = reach(positions, moves, item.size), item.step_bytes
        indices, weights = found.indices + ((0,),), found.weights + ((float32(1),),)  # noqa: RUF005
        words, factors = cuda.local.array(words_count, uint32), cuda.local.array(count, float32)
        start = ptx.mad_wide(indices[0][0] * z_fixed, steps.z, channels_at)
        start = ptx.mad_wide(indices[2][0] * x_fixed, steps.x, ptx.mad_wide(indices[1][0] * y_fixed, steps.y, start))
        put(words, 0, ptx.split_address(start if found.inside & exists else ptx.zeros()))
        put(words, 2, (steps.y,))
        put(words, inner_at, indices[inner] + indices[middle])
        put(factors, 0, weights[inner] + weights[middle])
        if has_outer:
            put(words, outer_at, indices[outer])
            put(factors, across + down, weights[outer])
        scale = float32(math.nan) if found.is_nan else mask
        for index in range(count):
            factor = factors[index] * scale if across <= index < across + down else factors[index]
            words[inner_at + index] = words[inner_at + index] if exists else uint32(0)
            words[inner_at + count + index] = (
                pair(factor, factor) if halves and index < across else ptx.float_bits(factor)
            )
        return take_sample(words, 0)

    @device
    def add_row(number: Value, words: Value, start: Value, steps: Value, sums: Value) -> None:
        plane, row = outer_at + uint32(number) // down, middle_at + uint32(number) % down
        factor = ptx.bits_float(words[count + row])
        if has_middle:
            start = ptx.mad_wide(words[row], steps[middle], start)
        if has_outer:
            start = ptx.mad_wide(words[plane], steps[outer], start)
            factor = factor * ptx.bits_float(words[count + plane])
        loaded = cuda.local.array(row_words, uint32)
        blended = cuda.local.array(4, uint32)
        values = cuda.local.array(channels, float32)
        for x in range(across):
            put(loaded, 4 * x, ptx.load_vector(ptx.mad_wide(words[inner_at + x], steps[inner], start)))
        for word in range(4):
            blended[word] = 0
            for x in range(across):
                blended[word] = multiply_add(loaded[4 * x + word], words[inner_at + count + x], blended[word])
        unpack(values, take(blended, 0))
        for index in range(channels):
            sums[index] += factor * values[index]

    add_rows = repeated(deep * down, add_row)

    @device
    def fetch(source: Value, sample: Value, skip_bytes: Value) -> Value:
        """Return a vector of the sample, blended now, as so many corners would not fit in registers for long."""
        words = cuda.local.array(words_count, uint32)
        sums = cuda.local.array(8, float32)
        result = cuda.local.array(4, uint32)
        put(words, 0, sample)
        steps = source.step_bytes.z, int32(sample[2]) if ragged else source.step_bytes.y, source.step_bytes.x, int32(0)
        for index in range(8):
            sums[index] = 0
        add_rows(0, words, ptx.join_address(sample[0], sample[1]) + uint32(skip_bytes), steps, sums)
        for word in range(4):
            result[word] = pair(sums[2 * word], sums[2 * word + 1]) if halves else ptx.float_bits(sums[word])
        return take(result, 0)

    return words_count, describe, fetch
