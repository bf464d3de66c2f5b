"""Turns sampled columns and weights into tensor-core operands.

For float32's accuracy, a value is a TF32 high part plus a low part. high * high is one TF32 product.
The two cross terms are small enough for bfloat16, so they are one more product, of the pairs
(low, whole) and (whole, low). That is a third less work than three TF32 products.
"""

from numba import float32

from numbadcn.cuda.kernels.instructions import elements, ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device

_bfloat_pair = elements.pack_pair("bfloat16")


@device
def high_part(word: Value) -> Value:
    return elements.round_tf32(ptx.bits_float(word))


@device
def _parts(word: Value) -> Value:
    whole = ptx.bits_float(word)
    return whole, whole - ptx.bits_float(high_part(word))


@device
def _column_cross_terms(word: Value) -> Value:
    whole, low = _parts(word)
    return _bfloat_pair(low, whole)


@device
def weight_cross_terms(word: Value) -> Value:
    whole, low = _parts(word)
    return _bfloat_pair(whole, low)


@device
def _nudged(word: Value) -> Value:
    """Move a float away from zero by half a TF32 step on average, and never by a whole one.

    Tensor cores then truncate it to nearly the nearest value. That is one instruction where rounding is three.
    """
    return ptx.float_bits(ptx.bits_float(word) * float32(1.00034))


def weight_main_term(dtype: str) -> Function:
    return high_part if dtype == "float32" else elements.unchanged


def column_terms(dtype: str, split: bool) -> tuple[Function, Function]:
    """Return the functions that turn a step's columns into the main product's operands, and into the cross terms'."""
    main = _nudged if dtype == "float32" and not split else weight_main_term(dtype)
    return _fragments(main), _fragments(_column_cross_terms)


def _fragments(convert: Function) -> Function:
    """Return a function that gives the left operands of a step's four instructions: a word of each vector."""

    @device
    def words(columns: Value, part: Value) -> Value:
        near = convert(columns[0, 0, part]), convert(columns[1, 0, part])
        return near + (convert(columns[0, 1, part]), convert(columns[1, 1, part]))  # noqa: RUF005

    @device
    def step(columns: Value) -> Value:
        return words(columns, 0), words(columns, 1), words(columns, 2), words(columns, 3)

    return step
