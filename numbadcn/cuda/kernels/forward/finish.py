"""Ends every GPU convolution with the scale, bias, activation and the store, for a fragment of filters."""

import numba
from numba import int32

from numbadcn.core.specs import sum_type
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS
from numbadcn.cuda.records.forward import FRAGMENT, Finish
from numbadcn.cuda.records.indexing import VECTOR_BYTES


@device
def _compare_and_clamp(value: Value, low: Value, high: Value) -> Value:
    value = low if value < low else value
    return high if value > high else value


def build(config: Finish) -> tuple[Function, Function]:
    biased, dense, halves = config.bias_dtype is not None, config.dense, config.dtype != "float32"
    _, _, channels, own_filter = PLACEMENTS[config.placement]
    clamp = elements.clamp if config.fast_clamp else _compare_and_clamp
    scaled, real = config.scaled, getattr(numba, sum_type(config.dtype))
    load = elements.load(config.bias_dtype or config.dtype, sum_type(config.dtype))
    store, pair = elements.store(config.dtype), elements.pack_pair(config.dtype if halves else "float16")

    @device
    def bias_of(output: Value, group: Value, number: Value) -> Value:
        """Return the bias and the scale of a group's filter, apart from `finish` so that they can load early."""
        number = own_filter(output.array, number)
        if biased and number < output.group_filters:
            address = output.bias + (group * output.group_filters + number) * output.bias_stride
            return load(address), load(address + output.scale_bytes) if scaled else real(1)
        return real(0), real(1)

    @device
    def store_dense(address: Value, v: Value) -> None:
        if halves:
            ptx.store_vector(address, (pair(v[0], v[1]), pair(v[2], v[3]), pair(v[4], v[5]), pair(v[6], v[7])))
        else:
            store_floats(address, VECTOR_BYTES, v)

    @device
    def finish(output: Value, place: Value, group: Value, first: Value, values: Value, bias: Value) -> None:
        """Finish `values`, the sums of a group's filters from `first` on, at the `place` of a pixel in the output."""
        (pixel_at, step), own = channels(output.array, place, first), own_filter(output.array, first)
        left = output.group_filters - own
        if left <= 0 or not pixel_at:
            return
        for index in range(FRAGMENT):
            values[index] = (values[index] * bias[1, index] if scaled else values[index]) + bias[0, index]
        if output.clamps:
            for index in range(FRAGMENT):
                values[index] = clamp(values[index], output.low, output.high)
        address = pixel_at + int32(group * output.group_filters + own) * step
        if dense:
            store_dense(address, values)
        elif left >= FRAGMENT:
            for index in range(FRAGMENT):
                store(address + index * step, values[index])
        else:
            for index in range(FRAGMENT):
                if index < left:
                    store(address + index * step, values[index])

    return bias_of, finish


@device
def store_floats(address: Value, apart_bytes: Value, values: Value) -> None:
    """Store a fragment as float32, in two vectors."""
    for half in range(2):
        a, b, c, d = values[4 * half], values[4 * half + 1], values[4 * half + 2], values[4 * half + 3]
        ptx.store_float_vector(address + half * apart_bytes, (a, b, c, d))
