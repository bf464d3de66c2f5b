"""Wraps memory, shuffle and integer instructions that numba.cuda lacks, each above its twin.

A twin says in Python what the instruction does; the emulator runs it in the instruction's place.
"""

import functools

import numpy as np

from numbadcn.cuda.kernels.lowering import Function, Value, instruction, registers
from numbadcn.cuda.records.forward import STAGED_SLOT_BYTES


@instruction("{.reg .b32 t; mul.hi.u32 t, $1, $2; shr.u32 $0, t, $3;}", "r", "rrr", pure=True)
def mul_hi_shift(thread: Value, a: int, b: int, shift: int) -> int:
    return (a % 2**32) * (b % 2**32) >> 32 + shift


@instruction("div.u32 $0, $1, $2;", "r", "rr", pure=True)
def quotient(thread: Value, number: int, divisor: int) -> int:
    return number // divisor


@instruction(
    "{.reg .s32 q,r,s; .reg .pred p; setp.ge.s32 p, $1, $2; shr.s32 q, $1, 31; selp.s32 q, 1, q, p;"
    "mul.lo.s32 r, q, $2; sub.s32 r, $1, r; max.s32 s, $2, 0; setp.lt.u32 p, r, s; @p bra DONE;"
    "div.s32 q, $1, $2; mul.lo.s32 r, q, $2; sub.s32 r, $1, r; xor.b32 s, r, $2; setp.ne.s32 p, r, 0;"
    "setp.lt.and.s32 p, s, 0, p; @p sub.s32 q, q, 1; setp.eq.s32 p, $2, 0; selp.s32 q, 0, q, p; DONE: mov.b32 $0, q;}",
    "r",
    "rr",
    pure=True,
)
def floor_divide(thread: Value, number: int, divisor: int) -> int:
    """Floor-divide int32 values, giving 0 by 0. Near an image the result is -1, 0 or 1, which needs no division."""
    return number // divisor if divisor else 0


@instruction(
    "{.reg .b32 t; mov.b32 t, $1; bfe.u32 t, t, 23, 8; sub.s32 t, t, 127; cvt.rn.f32.s32 $0, t;}", "f", "f", pure=True
)
def exponent(thread: Value, value: float) -> np.float32:
    return np.float32((int(np.float32(value).view(np.uint32)) >> 23 & 255) - 127)


@instruction(
    "{.reg .b32 t; cvt.rzi.s32.f32 t, $1; add.s32 t, t, 127; shl.b32 t, t, 23; mov.b32 $0, t;}", "f", "f", pure=True
)
def power_of_two(thread: Value, whole: float) -> np.float32:
    """Return 2 to the power of a `whole` number from -126 to 127."""
    return np.exp2(np.float32(whole))


@instruction("{.reg .f32 t; mul.f32 t, $1, 0f3FB8AA3B; ex2.approx.ftz.f32 $0, t;}", "f", "f", pure=True)  # log2(e)
def quick_exp(thread: Value, power: float) -> np.float32:
    """Return an exponential, to within `abs(power)` + 2 units in its last place, or 0 if that is subnormal."""
    return np.exp(np.float32(power))


@instruction("rcp.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def quick_reciprocal(thread: Value, value: float) -> np.float32:
    """Return a reciprocal, to within one unit in its last place. A subnormal number counts as 0."""
    return 1 / np.float32(value)


@instruction(
    "{.reg .b32 a, b; mov.b64 {a,b}, $3; mad.lo.cc.s32 a, $1, $2, a; madc.hi.s32 b, $1, $2, b; mov.b64 $0, {a,b};}",
    "l",
    "rrl",
    pure=True,
)
def mad_wide(thread: Value, count: int, stride: int, address: int) -> int:
    """Return `address + count * stride`. These halves assemble to one instruction, where `mad.wide` may be three."""
    return address + count * stride


@instruction("mov.b64 {$0,$1}, $2;", "rr", "l", pure=True)
def split_address(thread: Value, address: int) -> tuple[int, int]:
    return address % 2**32, (address >> 32) % 2**32


@instruction("mov.b64 $0, {$1,$2};", "l", "rr", pure=True)
def join_address(thread: Value, low: int, high: int) -> int:
    return high << 32 | low % 2**32


@instruction("mov.b64 $0, $1;", "l", "l")
def keep(thread: Value, value: int) -> int:
    """Return `value`, worked out here. The compiler would rather keep all its ingredients until it is used."""
    return value


@instruction("mov.b32 $0, $1;", "r", "f", pure=True)
def float_bits(thread: Value, value: float) -> int:
    return int(np.float32(value).view(np.uint32))


@instruction("mov.b64 $0, $1;", "d", "l", pure=True)
def bits_double(thread: Value, bits: int) -> np.float64:
    return np.uint64(bits % 2**64).view(np.float64)


@instruction("mov.b32 $0, $1;", "f", "r", pure=True)
def bits_float(thread: Value, bits: int) -> np.float32:
    return np.uint32(bits).view(np.float32)


@instruction(
    "{.reg .b32 pick; mad.lo.u32 pick, $16, 0x4444, 0x3210;"
    + "".join(f"prmt.b32 ${i}, ${8 + i}, ${8 + (i ^ 4)}, pick;" for i in range(8))
    + "}",
    "r" * 8,
    "r" * 9,
    pure=True,
)
def swap_vectors(thread: Value, words: tuple[int, ...], swaps: int) -> tuple[int, ...]:
    """Return two vectors, exchanged if `swaps` is 1. A conditional expression costs twice the instructions."""
    return words[4:] + words[:4] if swaps else words


@functools.cache
def shuffle(count: int) -> Function:
    text = "".join(f"shfl.sync.idx.b32 ${i}, ${count + i}, ${2 * count}, 31, -1;" for i in range(count))

    @instruction(text, "r" * count, "r" * (count + 1))
    def shfl(thread: Value, words: tuple[int, ...], lane: int) -> tuple[int, ...]:
        """Return the `words` that another `lane` of the warp passed."""
        return thread.meet_warp(words, list)[lane]

    return shfl


@functools.cache
def butterfly(dtype: str) -> Function:
    single = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    double = "{.reg .b32 a,b; mov.b64 {a,b}, $1; shfl.sync.bfly.b32 a, a, $2, 31, -1;"
    double += "shfl.sync.bfly.b32 b, b, $2, 31, -1; mov.b64 $0, {a,b};}"
    text, letter = (double, "d") if dtype == "float64" else (single, "f")

    @instruction(text, letter, letter + "r")
    def shfl(thread: Value, value: float, flipped: int) -> float:
        """Return the `value` of the lane whose number differs in the `flipped` bits."""
        return thread.meet_warp(value, list)[thread.lane ^ flipped]

    return shfl


@instruction("match.any.sync.b32 $0, $1, -1;", "r", "r")
def match_any(thread: Value, word: int) -> int:
    """Return a bit for each lane of the warp that has the same word."""
    return sum(1 << lane for lane, other in enumerate(thread.meet_warp(word, list)) if other == word)


@instruction("prefetch.global.L2 [$0];", takes="l")
def prefetch(thread: Value, address: int) -> None:
    thread.memory.view(address, 1)


@instruction(f"ld.global.nc.v4.u32 {registers(0, 4)}, [$4];", "rrrr", "l", pure=True)
def load_vector(thread: Value, address: int) -> tuple[int, ...]:
    return thread.memory.read(address, "4I")


@instruction(f"ld.global.cg.v4.u32 {registers(0, 4)}, [$4];", "rrrr", "l", pure=True)
def load_vector_past_l1(thread: Value, address: int) -> tuple[int, ...]:
    return thread.memory.read(address, "4I")


@instruction(
    "{.reg .b64 at,step; cvt.u64.u32 step, $5; ld.global.nc.u32 $0, [$4]; mov.b64 at, $4;"
    + "".join(f"add.s64 at, at, step; ld.global.nc.u32 ${index}, [at];" for index in (1, 2, 3))
    + "}",
    "rrrr",
    "lr",
    pure=True,
)
def load_spaced_words(thread: Value, address: int, step: int) -> tuple[int, ...]:
    return tuple(thread.memory.read(address + index * step, "I")[0] for index in range(4))


@instruction("ld.global.nc.s64 $0, [$1];", "l", "l", pure=True)
def load_long(thread: Value, address: int) -> int:
    return thread.memory.read(address, "q")[0]


@instruction(f"{{.global .align 128 .b8 zeros[{STAGED_SLOT_BYTES}]; mov.u64 $0, zeros;}}", "l", pure=True)
def zeros(thread: Value) -> int:
    """Return the address of a slot's worth of zeros, which come with the kernel."""
    return thread.memory.start


@instruction(f"st.global.v4.u32 [$0], {registers(1, 4)};", "", "lrrrr")
def store_vector(thread: Value, address: int, words: tuple[int, ...]) -> None:
    thread.memory.write(address, "4I", *words)


@instruction(f"st.global.v4.f32 [$0], {registers(1, 4)};", "", "lffff")
def store_float_vector(thread: Value, address: int, values: tuple[float, ...]) -> None:
    thread.memory.view(address, 16).view(np.float32)[:] = values


@instruction("ld.global.u32 $0, [$1];", "r", "l")
def load_word(thread: Value, address: int) -> int:
    return thread.memory.read(address, "I")[0]


@instruction("atom.global.add.u32 $0, [$1], $2;", "r", "lr")
def atom_add(thread: Value, address: int, term: int) -> int:
    """Add `term` atomically to the count at `address`, and return the count from before."""
    (count,) = thread.memory.read(address, "I")
    thread.memory.write(address, "I", count + term)
    return count


@instruction("st.global.u32 [$0], $1;", "", "lr")
def store_word(thread: Value, address: int, word: int) -> None:
    thread.memory.write(address, "I", word)


@instruction("{.reg .u64 t; cvta.to.shared.u64 t, $1; cvt.u32.u64 $0, t;}", "r", "l", pure=True)
def shared_address(thread: Value, array: Value) -> int:
    return thread.shared.start


@instruction("st.shared.u32 [$0], $1;", "", "rr")
def store_shared_word(thread: Value, word_smem: int, word: int) -> None:
    thread.shared.write(word_smem, "I", word)


@instruction(f"st.shared.v4.u32 [$0], {registers(1, 4)};", "", "rrrrr")
def store_shared_vector(thread: Value, vector_smem: int, words: tuple[int, ...]) -> None:
    thread.shared.write(vector_smem, "4I", *words)


@instruction(f"st.shared.v4.f32 [$0], {registers(1, 4)};", "", "rffff")
def store_shared_floats(thread: Value, vector_smem: int, values: tuple[float, ...]) -> None:
    thread.shared.view(vector_smem, 16).view(np.float32)[:] = values


@instruction(f"ld.shared.v4.f32 {registers(0, 4)}, [$4];", "ffff", "r")
def load_shared_floats(thread: Value, vector_smem: int) -> tuple[np.float32, ...]:
    return tuple(thread.shared.view(vector_smem, 16).view(np.float32))


@instruction("atom.shared.inc.u32 $0, [$1], $2;", "r", "rr")
def atom_inc(thread: Value, counter_smem: int, last: int) -> int:
    """Count up, back to 0 after `last`, and return the count from before."""
    (count,) = thread.shared.read(counter_smem, "I")
    thread.shared.write(counter_smem, "I", 0 if count >= last else count + 1)
    return count


# An asynchronous copy's twin poisons its target and delivers at the wait, so a missing wait gives NaN.


@instruction("cp.async.cg.shared.global [$0], [$1], 16;", "", "rl")
def cp_async(thread: Value, target_smem: int, source: int) -> None:
    thread.copies.issue(thread.start_copy(target_smem, source, 16))


@instruction("{.reg .pred p; setp.eq.u32 p, $2, 0; cp.async.cg.shared.global [$0], [$1], 16, p;}", "", "rlr")
def cp_async_or_zeros(thread: Value, target_smem: int, source: int, exists: int) -> None:
    thread.copies.issue(thread.start_copy(target_smem, source if exists else thread.memory.start, 16))


@instruction("cp.async.commit_group;")
def cp_async_commit(thread: Value) -> None:
    thread.copies.commit()


@functools.cache
def cp_async_wait(pending: int) -> Function:
    @instruction(f"cp.async.wait_group {pending};")
    def wait_group(thread: Value) -> None:
        for deliver in thread.copies.retire(pending):
            deliver()

    return wait_group


@instruction("fence.proxy.async.shared::cta;")
def fence_for_wgmma(thread: Value) -> None:
    """Show this thread's writes to shared memory to the tensor cores. It waits for the thread's loads too."""


@instruction("mbarrier.init.shared.b64 [$0], 1;", "", "r")
def mbarrier_init(thread: Value, barrier_smem: int) -> None:
    """Set up a barrier that completes a phase for each bulk copy."""
    thread.shared.write(barrier_smem, "Q", 0)


@instruction("fence.mbarrier_init.release.cluster;")
def fence_mbarrier_init(thread: Value) -> None:
    """Show new barriers to the copy engine; the emulator has nothing to order."""


@instruction(
    "mbarrier.arrive.expect_tx.shared.b64 _, [$3], $2;"
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];",
    takes="rlrr",
)
def cp_async_bulk(thread: Value, target_smem: int, source: int, nbytes: int, barrier_smem: int) -> None:
    assert barrier_smem not in thread.bulk_copies, "nobody waited for this barrier's last copy"
    thread.bulk_copies[barrier_smem] = thread.start_copy(target_smem, source, nbytes)


@instruction(
    "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [$0], $1; @!done bra AGAIN;}", "", "rr"
)
def mbarrier_wait(thread: Value, barrier_smem: int, parity: int) -> None:
    """Wait until the barrier's phase of this `parity` is over."""
    while (phase := thread.shared.read(barrier_smem, "Q")[0]) % 2 == parity:
        if barrier_smem in thread.bulk_copies:
            thread.bulk_copies.pop(barrier_smem)()
            thread.shared.write(barrier_smem, "Q", phase + 1)
        else:
            thread.pause()
