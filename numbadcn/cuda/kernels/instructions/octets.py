"""Reads eight adjacent channels, for the kernels that work on the ordinary cores."""

from numba import cuda, uint32

from numbadcn._problem import ITEM_BYTES, sum_type
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, put
from numbadcn.cuda.records.forward import OCTET
from numbadcn.cuda.records.indexing import CHUNK_BYTES


def octet_reader(dtype: str) -> Function:
    """`read(values, address)`: eight adjacent values, 16 bytes at a time."""
    chunks, widen, widen_high = (
        OCTET * ITEM_BYTES[dtype] // CHUNK_BYTES,
        elements.widen(dtype),
        elements.widen_high(dtype),
    )
    doubles, load = dtype == "float64", elements.load(dtype, sum_type(dtype))

    @device
    def read_words(values: Value, address: Value) -> None:
        words = cuda.local.array(OCTET, uint32)
        for chunk in range(chunks):
            put(words, 4 * chunk, ptx.load_chunk(address + chunk * CHUNK_BYTES))
        for index in range(OCTET):
            word = words[index * chunks // 2]
            values[index] = widen_high(word) if chunks == 1 and index % 2 else widen(word)

    @device
    def read_doubles(values: Value, address: Value) -> None:
        for index in range(OCTET):
            values[index] = load(address + 8 * index)

    return read_doubles if doubles else read_words
