"""float32 as a high and a low bfloat16 part, whose products the tensor cores can take."""

from numba import cuda

from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction
from numbadcn.cuda.kernels.samplers.indexing import walker

_pair = elements.pack_pair("bfloat16")


@device
def high_and_low(value: Value) -> Value:
    """A word with the high part first."""
    return _pair(value, value - ptx.bits_float(_pair(value, value) & 0xFFFF0000))


@instruction("st.global.u16 [$0], $1;", takes="lr")
def _store_half(thread: Value, address: int, word: int) -> None:
    thread.memory.write(address, "H", word & 0xFFFF)


def build(dtype: str, low_at: int, rank: int, wide: bool) -> Function:
    load, walk = elements.load(dtype), walker(rank, wide)

    def split_array(source: Value, target: Value, axes: Value, total: Value, apart_bytes: Value) -> None:
        """Store each value three times: its low part as number `low_at`, and its high part twice."""
        for element in range(cuda.grid(1), total, cuda.gridsize(1)):
            source_bytes, target_bytes = walk(axes, element)
            parts = high_and_low(load(source + source_bytes))
            for number in range(3):
                _store_half(target + target_bytes + number * apart_bytes, parts >> 16 if number == low_at else parts)

    return split_array
