"""Provides what threads need to pass tasks without the GIL: atomic words, locks and the floating-point mode."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbadcn.cpu.runtime.machine import TRIPLE
from numbadcn.cpu.runtime.vectors import emit_call

_WORD = ir.IntType(64)
_WAIT = ir.IntType(32)(1)
HAS_PAUSE = _IS_X86 = TRIPLE.startswith("x86_64")
_IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))


def _on_words(count: int, emit: Callable[..., Any]) -> Any:
    """Return an intrinsic from `count` int64 to one, which `emit(builder, *words)` may leave out."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> Any:
        result = emit(builder, *cgutils.unpack_tuple(builder, packed[0], count))
        return result if result.type == _WORD else _WORD(0)

    def typer(typing_context: Any, *words: Any) -> Any:
        return types.int64(types.StarArgTuple.from_types([types.int64] * count)), lower

    return intrinsic(typer)


def _at(builder: ir.IRBuilder, address: Any) -> Any:
    return builder.inttoptr(address, _WORD.as_pointer())


def _pause(builder: ir.IRBuilder, word: Any) -> Any:
    if HAS_PAUSE:
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    return word


def _swap_if(builder: ir.IRBuilder, address: Any, expected: Any, new: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(_at(builder, address), expected, new, "acq_rel", "acquire"), 0)


def _float_mode(builder: ir.IRBuilder) -> Any:
    if _IS_ARM:
        return emit_call(builder, "llvm.aarch64.get.fpcr", _WORD)
    word = cgutils.alloca_once_value(builder, _WORD(0))
    if _IS_X86:
        emit_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), word)
    return builder.load(word)


def _set_float_mode(builder: ir.IRBuilder, mode: Any) -> Any:
    if _IS_ARM:
        emit_call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
    elif _IS_X86:
        emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), cgutils.alloca_once_value(builder, mode))
    return mode


# A thread's control register, which says whether subnormal values are flushed to zero.
float_mode, set_float_mode = _on_words(0, _float_mode), _on_words(1, _set_float_mode)

load = _on_words(1, lambda builder, address: builder.load_atomic(_at(builder, address), "acquire", 8))
add = _on_words(2, lambda builder, address, value: builder.atomic_rmw("add", _at(builder, address), value, "acq_rel"))
swap_if = _on_words(3, _swap_if)  # gives what was there
pause = _on_words(1, _pause)

# Python's own locks, by their addresses. Any thread may release one.
new_lock = _on_words(0, lambda builder: emit_call(builder, "PyThread_allocate_lock", _WORD))
acquire = _on_words(1, lambda builder, lock: emit_call(builder, "PyThread_acquire_lock", _WAIT.type, lock, _WAIT))
release = _on_words(1, lambda builder, lock: emit_call(builder, "PyThread_release_lock", ir.VoidType(), lock))
