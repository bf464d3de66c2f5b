"""Wraps the instructions on each float type, with their twins. Half-precision values travel as bits, two a word."""

import functools
import math

import numpy as np
from numba import float64

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.kernels.instructions import ptx
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction

PTX_TYPE = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}


def as_floats(words: Value, dtype: str) -> np.ndarray:
    """Return the values of type `dtype` in some words, as float32. Only twins call this."""
    return np.array(words, np.uint32, ndmin=1).view(dtype).astype(np.float32)


def as_word(values: Value, dtype: str) -> int:
    return np.array(values, dtype, ndmin=1).view(np.uint32).item()


@device
def unchanged(value: Value) -> Value:
    return value


@functools.cache
def load_bits(dtype: str, once: bool = False) -> Function:
    """Return an instruction that loads one element's bits.

    `widen` is a later step, so that a thread can work while the load is under way. What is read only `once` is the
    first to leave L1.
    """
    if dtype == "float64":

        @instruction("{.reg .f64 t; ld.global.nc.f64 t, [$1]; cvt.rn.f32.f64 $0, t;}", "r", "l", pure=True)
        def load_narrowed(thread: Value, address: int) -> int:
            return as_word(thread.memory.read(address, "d"), "float32")

        return load_narrowed

    @instruction(f"ld.global.nc{'.L1::evict_first' * once}.u{8 * ITEM_BYTES[dtype]} $0, [$1];", "r", "l", pure=True)
    def load(thread: Value, address: int) -> int:
        return thread.memory.read(address, "I" if dtype == "float32" else "H")[0]

    return load


@functools.cache
def widen(dtype: str, high: bool = False) -> Function:
    """Return an instruction that gives the float32 of `load_bits`' result, or of the `high` half in a word."""
    if ITEM_BYTES[dtype] > 2:
        return ptx.bits_float
    half = f"{{.reg .b16 a,b; mov.b32 {{a,b}}, $1; cvt.f32.f16 $0, {'b' if high else 'a'};}}"
    bfloat = "and.b32 $0, $1, 0xffff0000;" if high else "shl.b32 $0, $1, 16;"

    @instruction(half if dtype == "float16" else bfloat, "f", "r", pure=True)
    def cvt(thread: Value, bits: int) -> np.float32:
        return as_floats(bits, dtype)[int(high)]

    return cvt


@instruction("ld.global.nc.f64 $0, [$1];", "d", "l", pure=True)
def _load_float64(thread: Value, address: int) -> np.float64:
    return np.float64(thread.memory.read(address, "d")[0])


@functools.cache
def load(dtype: str, as_type: str = "float32") -> Function:
    """Return a function that loads one element of `dtype`, and gives its value in `as_type`."""
    if dtype == as_type == "float64":
        return _load_float64
    read, to_float = load_bits(dtype), widen(dtype)

    @device
    def load_value(address: Value) -> Value:
        return to_float(read(address))

    return load_value


@instruction(
    "{.reg .f64 v,w; .reg .pred near; ld.global.nc.f64 v, [$2]; abs.f64 w, v;"
    "setp.lt.f64 near, w, 0d41D0000000000000; selp.f64 w, v, 0d0000000000000000, near;"  # 2**30, and 0
    "cvt.rzi.s32.f64 $0, w; cvt.rn.f64.s32 w, $0; sub.f64 v, v, w; cvt.rn.f32.f64 $1, v;}",
    "rr",
    "l",
    pure=True,
)
def load_point(thread: Value, address: int) -> tuple[int, int]:
    """Load a float64 coordinate as a whole part and the float32 bits of the rest, so that its fraction is kept."""
    (point,) = thread.memory.read(address, "d")
    whole = int(point) if abs(point) < 2**30 else 0
    return whole % 2**32, as_word(point - whole, "float32")


def split_load(dtype: str, as_type: str) -> tuple[Function, Function]:
    """Return `load` as two functions, between which a thread can work: one reads, and one gives the value."""
    return (load(dtype, as_type), unchanged) if as_type == "float64" else (load_bits(dtype), widen(dtype))


@functools.cache
def store(dtype: str) -> Function:
    """Return an instruction that rounds one value to `dtype` and stores it."""
    text = {
        "float64": "st.global.f64 [$0], $1;",
        "float32": "st.global.f32 [$0], $1;",
        "float16": "{.reg .b16 t; cvt.rn.f16.f32 t, $1; st.global.b16 [$0], t;}",
        # To nearest even by hand, as sm_75 has no conversion. A GPU's NaN would overflow into the sign.
        "bfloat16": "{.reg .b32 t,odd; .reg .pred nan; mov.b32 t, $1; bfe.u32 odd, t, 16, 1; add.u32 t, t, odd;"
        "add.u32 t, t, 0x7fff; shr.u32 t, t, 16; setp.nan.f32 nan, $1, $1; @nan mov.b32 t, 0x7fff;"
        "st.global.b16 [$0], t;}",
    }

    @instruction(text[dtype], takes="ld" if dtype == "float64" else "lf")
    def st(thread: Value, address: int, value: float) -> None:
        thread.memory.view(address, ITEM_BYTES[dtype]).view(dtype)[0] = value

    return st


@functools.cache
def pack_pair(dtype: str) -> Function:
    """Return an instruction that rounds two floats to the half-precision `dtype`, and packs them in a word.

    An sm_75 card rounds one float16 at a time. For later cards the assembler joins the two instructions.
    """
    apart = "{.reg .b16 a,b; cvt.rn.f16.f32 a, $1; cvt.rn.f16.f32 b, $2; mov.b32 $0, {a,b};}"

    @instruction(apart if dtype == "float16" else f"cvt.rn.{PTX_TYPE[dtype]}x2.f32 $0, $2, $1;", "r", "ff", pure=True)
    def cvt(thread: Value, first: float, second: float) -> int:
        return as_word([first, second], dtype)

    return cvt


@instruction("cvt.rna.tf32.f32 $0, $1;", "r", "f", pure=True)
def round_tf32(thread: Value, value: float) -> int:
    """Return the bits of the nearest value with a 10-bit fraction; tensor cores would truncate."""
    bits = as_word(value, "float32")
    return 0x7FFFE000 if np.isnan(value) else bits + 0x1000 & 0xFFFFE000


@instruction("{.reg .f32 t; max.NaN.f32 t, $1, $2; min.NaN.f32 $0, t, $3;}", "f", "fff", pure=True)
def clamp(thread: Value, value: float, low: float, high: float) -> np.float32:
    """Clamp `value` between `low` and `high`, but let NaN pass. This instruction needs sm_80."""
    return np.clip(np.float32(value), low, high)


@instruction(
    "{.reg .f32 t; mul.f32 t, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 t, t; add.f32 t, t, 0f3F800000;"  # -log2(e), and 1
    "rcp.approx.ftz.f32 $0, t;}",
    "f",
    "f",
    pure=True,
)
def _sigmoid(thread: Value, value: float) -> np.float32:
    return 1 / (1 + np.exp(-np.float32(value)))


@device
def _exact_sigmoid(value: Value) -> Value:
    return 1 / (1 + math.exp(-float64(value)))


def mask_activation(sigmoid: bool, dtype: str) -> Function:
    return unchanged if not sigmoid else _exact_sigmoid if dtype == "float64" else _sigmoid


@functools.cache
def add(dtype: str) -> Function:
    """Return an instruction that adds the values of `dtype` in two words."""
    one = {"float16": "0x3c003c00", "bfloat16": "0x3f803f80"}.get(dtype)
    text = (
        f"{{.reg .b32 t; mov.b32 t, {one}; fma.rn.{PTX_TYPE[dtype]}x2 $0, $1, t, $2;}}"
        if one
        else "add.f32 $0, $1, $2;"
    )

    @instruction(text, "r", "rr", pure=True)
    def add_words(thread: Value, first: int, second: int) -> int:
        return as_word(as_floats(first, dtype) + as_floats(second, dtype), dtype)

    return add_words


@functools.cache
def fma(dtype: str) -> Function:
    """Return an instruction for `a * b + c` of float32 or float64 values, rounded once."""
    letter = "d" if dtype == "float64" else "f"

    @instruction(f"fma.rn.{PTX_TYPE[dtype]} $0, $1, $2, $3;", letter, letter * 3, pure=True)
    def fused(thread: Value, a: float, b: float, c: float) -> Value:
        return np.dtype(dtype).type(np.longdouble(a) * b + c)

    return fused


@functools.cache
def round_to_even(dtype: str) -> Function:
    """Return an instruction that rounds a float32 or float64 value to a whole number, with halves to even."""
    letter, kind = "d" if dtype == "float64" else "f", PTX_TYPE[dtype]

    @instruction(f"cvt.rni.{kind}.{kind} $0, $1;", letter, letter, pure=True)
    def nearest(thread: Value, value: float) -> Value:
        return np.rint(np.dtype(dtype).type(value))

    return nearest


@functools.cache
def multiply_add(dtype: str) -> Function:
    """Return an instruction for `first * second + third`, on the values of `dtype` in three words."""

    @instruction(f"fma.rn.{PTX_TYPE[dtype]}{'x2' * (dtype != 'float32')} $0, $1, $2, $3;", "r", "rrr", pure=True)
    def fma(thread: Value, first: int, second: int, third: int) -> int:
        return as_word(as_floats(first, dtype) * as_floats(second, dtype) + as_floats(third, dtype), dtype)

    return fma


@functools.cache
def blend(dtype: str) -> Function:
    """Return an instruction for one word of the weighted sum of four corners. The weights are words of `dtype`."""
    if dtype == "float32":
        takes, text = "r" * 8, "{.reg .f32 t; mul.f32 t, $1, $5;"
        text += "fma.rn.f32 t, $2, $6, t; fma.rn.f32 t, $3, $7, t; fma.rn.f32 $0, $4, $8, t;}"
    else:
        fma = f"fma.rn.{PTX_TYPE[dtype]}x2"
        takes, text = "r" * 6, "{.reg .b16 a,b,c,d; .reg .b32 w,t; mov.b32 {a,b}, $5; mov.b32 {c,d}, $6;"
        text += f"mov.b32 t, 0x80008000; mov.b32 w, {{a,a}}; {fma} t, $1, w, t; mov.b32 w, {{b,b}}; {fma} t, $2, w, t;"
        text += f"mov.b32 w, {{c,c}}; {fma} t, $3, w, t; mov.b32 w, {{d,d}}; {fma} $0, $4, w, t;}}"

    @instruction(text, "r", takes, pure=True)
    def fma4(thread: Value, corners: tuple[int, ...], weights: tuple[int, ...]) -> int:
        values = as_floats(corners + weights, dtype)
        total = np.zeros(4 // ITEM_BYTES[dtype], dtype)
        for term in values[:-4].reshape(4, -1) * values[-4:, None]:
            total = (total + term).astype(dtype)
        return total.view(np.uint32).item()

    return fma4
