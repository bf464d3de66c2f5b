"""Wraps the tensor-core instructions, with their twins.

All of them multiply 16 rows of a warp by 32 bytes of depth. Lane 4 * r + q gives four words: word q
of rows r and r + 8, then word q + 4 of the same rows. Of each 8 columns it gets 2 * q and 2 * q + 1,
for row r and then for row r + 8.
"""

import functools

import numpy as np
from numba import int64, uint32

from numbadcn.core.specs import ITEM_BYTES
from numbadcn.cuda.kernels.instructions.elements import PTX_TYPE, as_floats
from numbadcn.cuda.kernels.lowering import Function, Value, device, instruction, registers

PANEL_BYTES = 64 * 128  # of the rows that a matrix in shared memory has for each 64 of its columns
ROWS_16 = 16 * 128 // 16  # an instruction's depth in such rows, as a descriptor counts it
_LAYOUT = 1 << 62 | (1024 // 16) << 32 | (PANEL_BYTES // 16) << 16  # of every matrix: see `matrix_descriptor`


def _operands(dtype: str) -> tuple[int, str]:
    """Return the depth of one tensor-core instruction on `dtype`, and the PTX names of its types."""
    name = "tf32" if dtype == "float32" else PTX_TYPE[dtype]
    return 32 // ITEM_BYTES[dtype], f"f32.{name}.{name}"


def _product(fragments: Value, right_words: np.ndarray, dtype: str) -> np.ndarray:
    """Return each lane's sums for a twin, from the lanes' left words and the right matrix (columns, 8 words)."""
    left_words = np.array(fragments, np.uint32).reshape(8, 4, 2, 2).transpose(3, 0, 2, 1).reshape(16, 8)
    kept = np.uint32(0xFFFFE000 if dtype == "float32" else 0xFFFFFFFF)
    return _by_lane(as_floats(left_words & kept, dtype) @ as_floats(right_words & kept, dtype).T)


def _by_lane(sums: np.ndarray) -> np.ndarray:
    return sums.reshape(2, 8, -1, 4, 2).transpose(1, 3, 2, 0, 4).reshape(32, -1)


@instruction(f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {registers(0, 4)}, [$4];", "rrrr", "r")
def ldmatrix(thread: Value, row_smem: int) -> tuple[int, ...]:
    """Load four 8x8 matrices of halves from shared memory.

    Lanes 8 * m to 8 * m + 7 name the rows of matrix m. Lane 4 * r + q gets word q of each row r.
    """
    rows = thread.meet_warp(thread.shared.read(row_smem, "4I"), list)
    return tuple(rows[8 * matrix + thread.lane // 4][thread.lane % 4] for matrix in range(4))


@instruction("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "r", "r")
def movmatrix(thread: Value, word: int) -> int:
    """Transpose 8x8 halves, of which lane 4 * r + q has word q of row r."""

    def transposed(words: list[int]) -> list[int]:
        return np.array(words, np.uint32).view(np.uint16).reshape(8, 8).T.ravel().view(np.uint32).tolist()

    return thread.meet_warp(word, transposed)[thread.lane]


@functools.cache
def mma(dtype: str, sm_75: bool = False) -> Function:
    """Return `mma.sync` for `dtype`. sm_75 takes half of the depth at a time: words q, and then words q + 4."""
    (depth, kinds), totals, parts = _operands(dtype), registers(0, 4), 2 if sm_75 else 1
    text = "".join(
        f"mma.sync.aligned.m16n8k{depth // parts}.row.col.{kinds}.f32 {totals}, "
        f"{registers(8 + 2 * part, 4 // parts)}, {registers(12 + part, 2 // parts)}, {totals};"
        for part in range(parts)
    )

    def multiply(lanes: list[Value]) -> np.ndarray:
        left, right = zip(*lanes, strict=True)
        return _product(left, np.array(right, np.uint32).reshape(8, 4, 2).swapaxes(1, 2).reshape(8, 8), dtype)

    @instruction(text, takes="r" * 6, updates=4)
    def mma_sync(thread: Value, sums: Value, first: int, left: Value, right: Value) -> None:
        """Add a product to 8 columns. Lane 4 * c + q gives words q and q + 4 of the right matrix's column c."""
        sums[first : first + 4] += thread.meet_warp((left, right), multiply)[thread.lane]

    return mma_sync


@device
def matrix_descriptor(matrix_smem: Value) -> Value:
    """Return the `wgmma` descriptor of a matrix in shared memory.

    The matrix has rows of 128 bytes, swizzled, in groups of eight that are 1024 bytes apart. Its address counts in 16
    bytes.
    """
    return _LAYOUT | int64(uint32(matrix_smem >> 4) & 0x3FFF)


def _issue(thread: Value, sums: np.ndarray, left: Value, multiply: Function, adds: bool) -> None:
    """Queue a twin's product, which reaches `sums` only when the thread waits for it."""

    def complete() -> None:
        sums[:] = thread.meet_warp(left, multiply)[thread.lane] + (sums if adds else 0)

    thread.products.issue(complete)


@functools.cache
def wgmma(dtype: str, columns: int, adds: bool = True) -> Function:
    depth, kinds = _operands(dtype)
    count = columns // 2
    text = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{kinds} {registers(0, count)}, "
    text += f"{registers(2 * count, 4)}, ${2 * count + 4}, {int(adds)}, 1, 1{'' if dtype == 'float32' else ', 0'};"

    @instruction(text, takes="rrrrl", updates=count)
    def mma_async(thread: Value, sums: Value, first: int, left: Value, descriptor: int) -> None:
        """Start a product with a matrix in shared memory: columns 128 bytes apart, swizzled."""
        assert descriptor >> 16 == _LAYOUT >> 16, "the twin knows one layout"

        def multiply(lanes: list[Value]) -> np.ndarray:
            at = (descriptor & 0x3FFF) * 16 + np.arange(columns)[:, None] * 128 + np.arange(0, 32, 4)
            return _product(lanes, thread.shared.words(at ^ (at >> 3 & 0x70)), dtype)

        _issue(thread, sums[first : first + count], left, multiply, adds)

    return mma_async


@functools.cache
def wgmma_shared(dtype: str, columns: int, transposed: bool, adds: bool = True) -> Function:
    """Return the `wgmma` instruction for two half-precision matrices in shared memory.

    Both matrices are in swizzled rows of 128 bytes, and the right one has a row for each index of the depth. So has the
    left one, if it is `transposed`. Past 64 columns, the right one goes on 64 rows later.
    """
    (depth, kinds), count = _operands(dtype), columns // 2
    # A descriptor's high word is always the same. Saying so here saves the carries of 64-bit additions.
    text = "{.reg .b64 a, b;" + "".join(
        f"mov.b64 {name}, {{${2 * count + index}, {_LAYOUT >> 32}}};" for index, name in enumerate("ab")
    )
    text += f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{kinds} {registers(0, count)}, "
    text += f"a, b, {int(adds)}, 1, 1, {int(transposed)}, 1;}}"

    def matrix(thread: Value, descriptor: int, rows: np.ndarray, words: np.ndarray) -> np.ndarray:
        at = (descriptor & 0x3FFF) * 16 + 128 * rows[:, None] + words // 32 * 8192 + words % 32 * 4
        return as_floats(thread.shared.words(at ^ (at >> 3 & 0x70)), dtype)

    @instruction(text, takes="rr", updates=count)
    def mma_async(thread: Value, sums: Value, first: int, left: int, right: int) -> None:
        def multiply(_: list[Value]) -> np.ndarray:
            rows, words, warp = np.arange(16), np.arange(8), thread.warp % 4
            own = (rows, 8 * warp + words) if transposed else (16 * warp + rows, words)
            values = matrix(thread, left, *own)
            return _by_lane((values.T if transposed else values) @ matrix(thread, right, rows, np.arange(count)))

        _issue(thread, sums[first : first + count], None, multiply, adds)

    return mma_async


@functools.cache
def wgmma_fence(count: int, words: int) -> Function:
    @instruction("wgmma.fence.sync.aligned;", takes="r" * words, updates=count)
    def fence(thread: Value, sums: Value, first: int, left: Value) -> None:
        """Order register writes before the products. Naming them keeps the compiler from moving them."""

    return fence


@instruction("wgmma.commit_group.sync.aligned;")
def wgmma_commit(thread: Value) -> None:
    thread.products.commit()


@functools.cache
def wgmma_wait(columns: int) -> Function:
    @instruction("wgmma.wait_group.sync.aligned 0;", updates=columns // 2)
    def wait_group(thread: Value, sums: Value, first: int) -> None:
        """Wait for the warpgroup's products. It names `sums` so that the compiler keeps their readers behind it."""
        for complete in thread.products.retire(0):
            complete()
        thread.meet_warpgroup()

    return wait_group
