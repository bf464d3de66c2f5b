"""Ends every GPU convolution with the scale, bias, activation, any function and the store, a fragment at a time."""

import numba
from numba import cuda, int32

from numbadcn.core.specs import ITEM_BYTES, sum_type
from numbadcn.cuda.kernels.graphs import as_device_function
from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, unrolled
from numbadcn.cuda.kernels.samplers.placement import PLACEMENTS
from numbadcn.cuda.records.forward import FRAGMENT, Finish
from numbadcn.cuda.records.indexing import VECTOR_BYTES


@device
def _compare_and_clamp(value: Value, low: Value, high: Value) -> Value:
    value = low if value < low else value
    return high if value > high else value


def residual_reader(config: Finish) -> Function:
    """Return `read(values, output, place, group, first)`, which loads a fragment's residual, or else zeros.

    It has no branch, so that several fragments' loads overlap. They are plain loads, as it may be the output itself.
    """
    _, _, channels, own_filter = PLACEMENTS[config.placement]
    item_bytes, kind, dense = ITEM_BYTES[config.dtype], sum_type(config.dtype), config.dense
    width = VECTOR_BYTES // item_bytes if dense else 1
    (fetch, unpack), real = adjacent.reader(config.dtype, width), getattr(numba, kind)

    @device
    def read(values: Value, output: Value, place: Value, group: Value, first: Value) -> None:
        (pixel_at, step), own = channels(output.array, place, first), own_filter(output.array, first)
        address = pixel_at + int32(group * output.group_filters + own) * step + (output.residual - output.origin)
        piece = cuda.local.array(width, real)
        for done in range(FRAGMENT // width):
            exists = (pixel_at != 0) & (own + done * width < output.group_filters)
            unpack(piece, fetch(address + done * (VECTOR_BYTES if dense else step), exists))
            for index in range(width):
                values[done * width + index] = piece[index]

    return read


def _function_of(config: Finish) -> Function:
    """Return `apply(values, residual)`, which applies the finish's function, if it has one, to a fragment."""
    if not config.function:
        return device(lambda values, residual: None)
    function = as_device_function(config.function, sum_type(config.dtype))

    @device
    def of_one(index: Value, values: Value, residual: Value) -> None:
        values[index] = function(values[index])

    @device
    def of_two(index: Value, values: Value, residual: Value) -> None:
        values[index] = function(values[index], residual[index])

    each = unrolled(FRAGMENT, of_two if config.has_residual else of_one)
    return device(lambda values, residual: each(0, values, residual))


def build_parts(config: Finish) -> tuple[Function, Function]:
    """Return `bias_of`, and a finish that is given the fragment's residual as its last argument."""
    biased, dense, halves = config.bias_dtype is not None, config.dense, config.dtype != "float32"
    _, _, channels, own_filter = PLACEMENTS[config.placement]
    clamp, apply = elements.clamp if config.fast_clamp else _compare_and_clamp, _function_of(config)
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
    def finish(
        output: Value, place: Value, group: Value, first: Value, values: Value, bias: Value, residual: Value
    ) -> None:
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
        apply(values, residual)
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


def build(config: Finish) -> tuple[Function, Function]:
    """Return `bias_of` and a finish that loads any residual itself."""
    (bias_of, finish), read_residual = build_parts(config), residual_reader(config)
    real = getattr(numba, sum_type(config.dtype))

    @device
    def alone(output: Value, place: Value, group: Value, first: Value, values: Value, bias: Value) -> None:
        finish(output, place, group, first, values, bias, values)

    @device
    def with_residual(output: Value, place: Value, group: Value, first: Value, values: Value, bias: Value) -> None:
        residual = cuda.local.array(FRAGMENT, real)
        read_residual(residual, output, place, group, first)
        finish(output, place, group, first, values, bias, residual)

    return bias_of, with_residual if config.has_residual else alone


@device
def store_floats(address: Value, apart_bytes: Value, values: Value) -> None:
    """Store a fragment as float32, in two vectors."""
    for half in range(2):
        a, b, c, d = values[4 * half], values[4 * half + 1], values[4 * half + 2], values[4 * half + 3]
        ptx.store_float_vector(address + half * apart_bytes, (a, b, c, d))
