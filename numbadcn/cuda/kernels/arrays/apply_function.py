"""Applies a traced function to each element of a few arrays of any strides and float types."""

import numba
from numba import cuda, int32, int64

from numbadcn.core.specs import ITEM_BYTES, sum_type
from numbadcn.cuda.kernels.graphs import as_device_function
from numbadcn.cuda.kernels.instructions import adjacent, elements
from numbadcn.cuda.kernels.lowering import Function, Value, device, unrolled
from numbadcn.cuda.kernels.samplers.indexing import divide
from numbadcn.cuda.records.indexing import VECTOR_BYTES
from numbadcn.sampling.graph import REAL, Graph
from numbadcn.sampling.tracing import inline, trace

Kind = tuple[str, bool]  # an array's type, and whether a thread's elements are whole, aligned vectors


def _walker(axis: int, rank: int, array: int) -> Function:
    """Return `walk(axes, number)`, which gives the bytes into one `array` of a numbered element."""
    if axis == rank - 1:
        return device(lambda axes, number: int64(number) * axes[axis].step_bytes[array])
    outer = _walker(axis + 1, rank, array)

    @device
    def walk(axes: Value, number: Value) -> Value:
        rest, index = divide(number, axes[axis].side)
        return outer(axes, rest) + index * axes[axis].step_bytes[array]

    return walk


def _reader(kinds: tuple[Kind, ...], array: int, rank: int, width: int) -> Function:
    """Return a function that loads a thread's elements of this `array` and of all later ones."""
    if array == len(kinds):
        return device(lambda values, starts, inner, axes, number: None)
    (dtype, dense), later, walk = kinds[array], _reader(kinds, array + 1, rank, width), _walker(0, rank, array)
    kind = sum_type(kinds[0][0])
    dense, read_vectors = dense and sum_type(dtype) == kind, adjacent.fragment_reader(dtype)
    load, real = elements.load(dtype, kind), getattr(numba, kind)

    @device
    def read_apart(own: Value, address: Value, step: Value) -> None:
        for index in range(width):
            own[index] = real(load(address + index * step))

    read_own = device(lambda own, address, step: read_vectors(own, address)) if dense else read_apart

    @device
    def read(values: Value, starts: Value, inner: Value, axes: Value, number: Value) -> None:
        read_own(values[array - 1], starts[array] + walk(axes, number), inner[array])
        later(values, starts, inner, axes, number)

    return read


def build(function: Graph, kinds: tuple[Kind, ...], rank: int, width: int) -> Function:
    """Return the `apply_function` kernel, in which a thread takes `width` elements. The output's kind is first."""
    dtype, count = kinds[0][0], len(kinds) - 1
    real, stored = getattr(numba, sum_type(dtype)), min(width, VECTOR_BYTES // ITEM_BYTES[dtype])
    of_array = trace(function.name, lambda given: inline(function, *given), (REAL,) * count)
    evaluate, write = as_device_function(of_array, sum_type(dtype)), adjacent.writer(dtype, stored)
    read, walk, pieces = _reader(kinds, 1, rank, width), _walker(0, rank, 0), width // stored

    @device
    def apply_one(index: Value, results: Value, values: Value) -> None:
        arguments = cuda.local.array(count, real)
        for array in range(count):
            arguments[array] = values[array, index]
        results[index // stored, index % stored] = evaluate(arguments)

    apply = unrolled(width, apply_one)

    def apply_function(starts: Value, inner: Value, axes: Value, total: Value) -> None:
        values, results = cuda.local.array((count, width), real), cuda.local.array((pieces, stored), real)
        for number in range(cuda.grid(1), total, cuda.gridsize(1)):
            read(values, starts, inner, axes, int32(number))
            apply(0, results, values)
            address = starts[0] + walk(axes, int32(number))
            for piece in range(pieces):
                write(address + piece * VECTOR_BYTES, results[piece])

    return apply_function
