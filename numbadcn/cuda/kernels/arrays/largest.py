"""Finds a power of two above every finite value of an array."""

import math

import numba
from numba import cuda, int32

from numbadcn._problem import sum_type
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, instruction
from numbadcn.cuda.kernels.samplers.indexing import walker

EXPONENT_BIAS = 2048  # so that cleared memory is below any exponent


@instruction("red.global.max.s64 [$0], $1;", takes="ll")
def raise_long(thread: Value, address: int, least: int) -> None:
    thread.memory.write(address, "q", max(thread.memory.read(address, "q")[0], least))


def build(dtype: str, rank: int, wide: bool) -> Function:
    kind, walk = sum_type(dtype), walker(rank, wide)
    real, load, butterfly = getattr(numba, kind), elements.load(dtype, kind), ptx.butterfly(kind)

    def largest(source: Value, exponent_at: Value, axes: Value, total: Value) -> None:
        most, step = real(0), cuda.gridsize(1)
        for first in range(cuda.grid(1), total, 8 * step):
            for iteration in range(8):  # loads that overlap
                size = abs(load(source + walk(axes, min(first + iteration * step, total - 1))[0]))
                most = size if (size > most) & (size < real(math.inf)) else most
        for shift in range(5):
            most = max(most, butterfly(most, 1 << shift))
        if cuda.threadIdx.x & 31 == 0 and most > real(0):
            raise_long(exponent_at, int32(math.floor(math.log2(most))) + 2 + EXPONENT_BIAS)  # a bit for log2's error

    return largest
