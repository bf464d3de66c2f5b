"""Gives a backward pass's products to `multiply_matrices`, where that is better than cuBLAS.

A call of cuBLAS costs the host about 40 microseconds, and cannot join the graph of the launches around it.
"""

from numbadcn.core.formulas import gcd
from numbadcn.core.geometry import ceil_div
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Divisor
from numbadcn.cuda.records.matrices import PANEL, MatrixProduct, MatrixTile, Stack
from numbadcn.cuda.runtime.program import Card, Kernel, Launch, Matmul, View

_MOST_MULTIPLY_ADDS = 25 * 10**9  # a larger product takes the GPU longer than cuBLAS takes the host
_OTHER_REGISTERS = 40  # of a thread, besides its sums


def _shape(rows: int, transposed: bool) -> tuple[int, int, int]:
    """Return a tile's rows, columns and stages. Only a `transposed` left matrix has as many `rows` at every size."""
    return PANEL if transposed and rows <= PANEL else 2 * PANEL, 2 * PANEL, 3


def _has_whole_vectors(matrices: View) -> bool:
    """Return whether a stack's rows can be moved 16 bytes at a time."""
    (*steps, item_bytes), columns = matrices.byte_strides, matrices.shape[2]
    whole = gcd(VECTOR_BYTES, matrices.start.offset_bytes, columns * item_bytes, *steps) == VECTOR_BYTES
    return matrices.aligned and item_bytes == matrices.item_bytes and whole and steps[1] < 2**31


def step_for(card: Card, product: Matmul, transposed: bool) -> Launch | Matmul:
    """Return the step that does a `product`, whose left matrices are `transposed` in memory or not."""
    left, right, sums = product.left.swapped(1, 2) if transposed else product.left, product.right, product.sums
    (count, rows, columns), depth = sums.shape, right.shape[1]
    if not (left.item_bytes == 2 and all(map(_has_whole_vectors, (left, right, sums)))):
        return product
    if not card.select("own product", count * rows * columns * depth <= _MOST_MULTIPLY_ADDS):
        return product
    tile = MatrixTile(left.dtype, sums.dtype, transposed, *_shape(rows, transposed))
    registers = tile.threads * (tile.columns // 2 + _OTHER_REGISTERS)
    blocks = min(card.shared_bytes // (tile.shared_bytes + 1024), 2**16 // registers)
    kernel = Kernel("backward.multiply_matrices", (tile,), (tile.threads, blocks), tile.shared_bytes)
    down, across = ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)
    stacks = (Stack(each.start, *each.byte_strides[:2]) for each in (left, right, sums))
    tiles = Divisor.of(down), Divisor.of(across)
    arguments = MatrixProduct._make([*stacks, rows, columns, depth, *tiles, int(product.adds)])
    return Launch(kernel, (count * down * across, 1), (tile.threads, 1), (arguments,))
