"""Splits float32 into a high and a low bfloat16 part, whose products the tensor cores can take."""

from numba import cuda, float32

from numbadcn.cuda.kernels.instructions import adjacent, elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device
from numbadcn.cuda.kernels.samplers.indexing import walker

_pair = elements.pack_pair("bfloat16")


@device
def _high_part(value: Value) -> Value:
    return ptx.bits_float(_pair(value, value) & 0xFFFF0000)


@device
def high_and_low(value: Value) -> Value:
    """Return a value's high and low bfloat16 parts in one word, with the high part first."""
    return _pair(value, value - _high_part(value))


def build(dtype: str, low_at: int, parts: int, width: int, rank: int, wide: bool) -> Function:
    (fetch, unpack), write, walk = adjacent.reader(dtype, width), adjacent.writer("bfloat16", width), walker(rank, wide)

    def split_array(source: Value, target: Value, axes: Value, total: Value, apart_bytes: Value) -> None:
        """Store each value as two or three `parts`: its low part as number `low_at`, and its high part as the rest.

        An element of the arrays is `width` adjacent values.
        """
        high, low = cuda.local.array(width, float32), cuda.local.array(width, float32)
        for element in range(cuda.grid(1), total, cuda.gridsize(1)):
            source_bytes, target_bytes = walk(axes, element)
            unpack(high, fetch(source + source_bytes, True))
            for index in range(width):
                low[index] = high[index] - _high_part(high[index])
            for number in range(parts):
                write(target + target_bytes + number * apart_bytes, low if number == low_at else high)

    return split_array
