"""Gives a backward pass's products to `multiply_matrices`, where that is better than cuBLAS.

A call of cuBLAS costs the host about 40 microseconds, and cannot join the graph of the launches around it.
"""

from numbadcn.core.formulas import gcd
from numbadcn.core.geometry import ceil_div
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Divisor
from numbadcn.cuda.records.matrices import PANEL, TILE_COLUMNS, MatrixProduct, MatrixTile, Stack
from numbadcn.cuda.runtime.program import Card, Kernel, Launch, Matmul, View

# The most multiply-adds of a pass's product. The kernel takes a third longer than cuBLAS's, which a small one hides.
# So does a layer with its predictor, as that is a part of a network, whose pace the host sets.
MOST_ALONE, MOST_PREDICTED = 10**9, 9 * 10**9
_MOST_ENTRIES = 5 * 10**7  # of a pass's columns. More keep the GPU busy while the host calls cuBLAS
_LEAST_SPLIT = 2 * 10**7  # multiply-adds in float32. Fewer are not worth a split, and keep all their bits
HELD_SUMS = 2 * (2 * PANEL) ** 2  # that the resident blocks have on one multiprocessor


def suits(card: Card, dtype: str, shape: tuple[int, int, int], pixels: int, most: int) -> bool:
    """Return whether the kernel is to take a pass whose weights are (bundles, filters, depth); in float32, split."""
    (bundles, filters, depth), is_split = shape, dtype == "float32"
    if not (most and card.capability == 90 and dtype != "float64" and filters % 8 == 0 == depth % 8):
        return False
    work = pixels * bundles * filters * depth
    is_small = _LEAST_SPLIT <= work <= most // 4 if is_split else work <= most
    return card.select("own products", is_small and pixels * bundles * depth <= _MOST_ENTRIES)


def _has_whole_vectors(matrices: View) -> bool:
    """Return whether a stack's rows can be moved 16 bytes at a time."""
    (*steps, item_bytes), columns = matrices.byte_strides, matrices.shape[2]
    whole = gcd(VECTOR_BYTES, matrices.start.offset_bytes, columns * item_bytes, *steps) == VECTOR_BYTES
    return matrices.aligned and item_bytes == matrices.item_bytes and whole and steps[1] < 2**31


def step_for(card: Card, product: Matmul, transposed: bool) -> Launch | Matmul:
    """Return the launch for a `product` whose left matrices may be `transposed`, or the product if it is unaligned."""
    left, right, sums = product.left.swapped(1, 2) if transposed else product.left, product.right, product.sums
    (count, rows, columns), depth = sums.shape, right.shape[1]
    if not all(map(_has_whole_vectors, (left, right, sums))):
        return product
    is_short = transposed and rows <= PANEL  # only then are the rows the same at every size
    tile = MatrixTile(left.dtype, sums.dtype, transposed, PANEL if is_short else 2 * PANEL)
    blocks = card.shared_bytes // (tile.shared_bytes + 1024)
    kernel = Kernel("backward.multiply_matrices", (tile,), (tile.threads, blocks), tile.shared_bytes)
    down, across = ceil_div(rows, tile.rows), ceil_div(columns, TILE_COLUMNS)
    stacks = (Stack(each.start, *each.byte_strides[:2]) for each in (left, right, sums))
    tiles = Divisor.of(down), Divisor.of(across)
    arguments = MatrixProduct._make([*stacks, rows, columns, depth, *tiles, int(product.adds)])
    return Launch(kernel, (count * down * across, 1), (tile.threads, 1), (arguments,))
