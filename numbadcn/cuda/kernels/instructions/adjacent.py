"""Loads and stores a few adjacent channels at once, as values of the type in which they are summed."""

import functools

import numba
import numpy as np
from numba import cuda, uint32

from numbadcn.core.specs import ITEM_BYTES, sum_type
from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction, put, registers, table_row
from numbadcn.cuda.records.forward import FRAGMENT
from numbadcn.cuda.records.indexing import VECTOR_BYTES


def _operands(nbytes: int, first: int) -> tuple[int, str, str]:
    """Return the number of words that hold `nbytes`, an instruction's type for them, and their registers."""
    words = max(nbytes // 4, 1)
    return words, f"v{words}.u32" if words > 1 else f"u{8 * nbytes}", registers(first, words)


@functools.cache
def _load(nbytes: int) -> Function:
    words, kind, targets = _operands(nbytes, 0)
    zeros = "".join(f"mov.b32 ${index}, 0;" for index in range(4))
    text = f"{{.reg .pred p; setp.ne.u32 p, $5, 0; {zeros} @p ld.global.{kind} {targets}, [$4];}}"

    @instruction(text, "rrrr", "lr")
    def ld(thread: Value, address: int, exists: int) -> tuple[int, ...]:
        return (*(thread.memory.read(address, f"{words}I" if nbytes > 2 else "H") if exists else ()), 0, 0, 0, 0)[:4]

    return ld


@functools.cache
def storer(nbytes: int) -> Function:
    """Return `store(address, words)`, which stores the first `nbytes` of four words."""
    words, kind, sources = _operands(nbytes, 1)

    @instruction(f"st.global.{kind} [$0], {sources};", takes="lrrrr")
    def st(thread: Value, address: int, values: tuple[int, ...]) -> None:
        thread.memory.write(address, f"{words}I", *values[:words])

    return st


@instruction("mov.b64 {$0,$1}, $2;", "rr", "d", pure=True)
def _split_double(thread: Value, value: float) -> tuple[int, ...]:
    return tuple(np.array([value]).view(np.uint32).tolist())


def reader(dtype: str, width: int) -> tuple[Function, Function]:
    """Return `fetch(address, exists)`, which loads `width` channels or zeros, and `unpack(values, fetched)`."""
    size, widen, widen_high = ITEM_BYTES[dtype], elements.widen(dtype), elements.widen(dtype, high=True)
    real = getattr(numba, sum_type(dtype))

    @device
    def unpack(values: Value, fetched: Value) -> None:
        words = cuda.local.array(4, uint32)
        put(words, 0, fetched)
        for index in range(width):
            word = words[index * size // 4]
            if size == 8:
                values[index] = ptx.bits_double(ptx.join_address(word, words[2 * index + 1]))
            else:
                values[index] = real(widen_high(word) if size == 2 and index % 2 else widen(word))

    return _load(width * size), unpack


def writer(dtype: str, width: int) -> Function:
    """Return `write(address, values)`, which rounds `width` values to `dtype` and stores them side by side."""
    size, take = ITEM_BYTES[dtype], table_row(4)
    pair, store_one = elements.pack_pair(dtype if size == 2 else "float16"), elements.store(dtype)
    store = storer(max(width * size, 4))

    @device
    def write_one(address: Value, values: Value) -> None:
        store_one(address, values[0])

    @device
    def write(address: Value, values: Value) -> None:
        words = cuda.local.array(4, uint32)
        put(words, 0, (0, 0, 0, 0))
        for index in range(width * size // max(size, 4)):
            if size == 8:
                put(words, 2 * index, _split_double(values[index]))
            elif size == 4:
                words[index] = ptx.float_bits(values[index])
            else:
                words[index] = pair(values[2 * index], values[2 * index + 1])
        store(address, take(words, 0))

    return write if width > 1 else write_one


def fragment_reader(dtype: str) -> Function:
    """Return `read(values, address)`, which loads eight adjacent values, 16 bytes at a time."""
    vectors = FRAGMENT * ITEM_BYTES[dtype] // VECTOR_BYTES
    widen = elements.widen(dtype)
    widen_high = elements.widen(dtype, high=True)
    doubles, load = dtype == "float64", elements.load(dtype, sum_type(dtype))

    @device
    def read_words(values: Value, address: Value) -> None:
        words = cuda.local.array(FRAGMENT, uint32)
        for vector in range(vectors):
            put(words, 4 * vector, ptx.load_vector(address + vector * VECTOR_BYTES))
        for index in range(FRAGMENT):
            word = words[index * vectors // 2]
            values[index] = widen_high(word) if vectors == 1 and index % 2 else widen(word)

    @device
    def read_doubles(values: Value, address: Value) -> None:
        for index in range(FRAGMENT):
            values[index] = load(address + 8 * index)

    return read_doubles if doubles else read_words
