"""Applies a traced function to each element of a few strided arrays, a block of rows at a time."""

import functools
import math

import numpy as np

from numbadcn.core.geometry import ceil_div
from numbadcn.core.specs import sum_type
from numbadcn.cpu.forward.functions import function_code
from numbadcn.cpu.forward.tiles import Job
from numbadcn.cpu.runtime.compiler import helper
from numbadcn.cpu.runtime.memory import fill, kind_of, read_matrix, write_matrix
from numbadcn.cpu.runtime.threads import COPY_COST, Kernel
from numbadcn.cpu.runtime.vectors import Value, bytes_of, call, convert, pointer
from numbadcn.problems import Operands
from numbadcn.problems.elementwise import IDENTITY, MOST_OPERANDS, Elementwise, merged_axes

_BLOCK = 1024  # elements of each array, which stay in L1
_BLOCK_BYTES = 8 * _BLOCK
_MOST_COLUMNS = 64  # of a block, where some array's rows are not contiguous


@helper
def _entry(table: Value, axis: Value, column: Value) -> Value:
    """Return an entry of the table: a row of kinds, and for each axis a row of its length and every array's stride."""
    return pointer(table, table)[(axis + 1) * (MOST_OPERANDS + 2) + column]


@helper
def _block_at(table: Value, rank: Value, array: Value, outer: Value, row: Value, column: Value) -> Value:
    skipped = row * _entry(table, 1, array + 1) + column * _entry(table, 0, array + 1)
    for axis in range(2, rank):
        outer, index = divmod(outer, _entry(table, axis, 0))
        skipped += index * _entry(table, axis, array + 1)
    return skipped


@Kernel
def _apply(
    like: Value, starts: Value, table: Value, sizes: Value, code: Value, scratch: Value, first: Value, stop: Value
) -> None:
    """Fill some blocks of the output, which is array 0. With no `code`, it is a copy."""
    (count, rank, most_rows, most_columns), width, height = sizes, _entry(table, 0, 0), _entry(table, 1, 0)
    fill(like, scratch, count * _BLOCK_BYTES // bytes_of(like), convert(like, 0))  # spare lanes could be subnormal
    for unit in range(first, stop):
        rest, column = divmod(unit, -(-width // most_columns))
        outer, row = divmod(rest, -(-height // most_rows))
        row, column = row * most_rows, column * most_columns
        shape = min(most_rows, height - row), min(most_columns, width - column)
        pitch = shape[1] * bytes_of(like)
        for array in range(count, -1, -1):
            at = starts[array] + _block_at(table, rank, array, outer, row, column)
            steps, kind = (_entry(table, 1, array + 1), _entry(table, 0, array + 1)), _entry(table, -1, array + 1)
            if array:
                read_matrix(like, scratch + (array - 1) * _BLOCK_BYTES, pitch, at, steps, shape, kind)
                continue
            if code:
                blocks = scratch, scratch + _BLOCK_BYTES, scratch + 2 * _BLOCK_BYTES, scratch + 3 * _BLOCK_BYTES
                call(code, (blocks, scratch, shape[0] * shape[1]))
            write_matrix(like, at, steps, kind, scratch, pitch, shape)


@functools.lru_cache(1024)
def _walk(shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...], kinds: tuple[int, ...]) -> np.ndarray:
    """Return the kernel's table. Its second axis is one along which some operand is contiguous, if there is one."""
    inner, *others = merged_axes(shape, strides)
    others.sort(key=lambda axis: not any(0 < abs(a) < abs(b) for a, b in zip(axis[1], inner[1], strict=True)))
    rows = [(0, kinds), inner, *(others or [(1, ())])]
    return np.array([[side, *steps, *[0] * (MOST_OPERANDS + 1 - len(steps))] for side, steps in rows], np.int64)


def run(problem: Elementwise, output: np.ndarray, given: Operands[np.ndarray]) -> list[Job]:
    """Fill the output, and return the job that did so."""
    like, count = np.dtype(sum_type(problem.output.dtype)).type(0), len(problem.function.arguments)
    arrays = output, *given[:count]
    kinds = tuple(map(kind_of, arrays))
    table = _walk(output.shape, tuple(each.strides for each in arrays), kinds)
    (width, *steps), (height, *_) = table[1:3].tolist()
    columns = min(width, _BLOCK if max(map(abs, steps)) <= 8 else _MOST_COLUMNS)
    rows = min(height, _BLOCK // columns)
    units = ceil_div(width, columns) * ceil_div(height, rows) * math.prod(table[3:, 0].tolist())
    code = 0 if problem.function == IDENTITY else function_code(problem.function, MOST_OPERANDS, like.itemsize)
    starts = *(each.ctypes.data for each in arrays), *[0] * (MOST_OPERANDS - count)
    sizes, cost = (count, len(table) - 1, rows, columns), COPY_COST * count * rows * columns

    def job() -> None:  # which keeps the table and the code alive
        arguments = like, starts, table.ctypes.data, sizes, int(code)
        _apply.parallel_for(arguments, units, cost, MOST_OPERANDS * _BLOCK_BYTES)

    job()
    return [job]
