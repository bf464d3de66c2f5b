"""Defines what `multiply_matrices` and its plan share."""

from typing import NamedTuple

from numbadcn.cuda.records.forward import STEP_BYTES
from numbadcn.cuda.records.indexing import Divisor
from numbadcn.cuda.runtime.program import Address, Int32

PANEL = 64  # rows, and half-precision values in each, of the matrices that `wgmma` reads from shared memory
TILE_COLUMNS, STAGES = 2 * PANEL, 3


class MatrixTile(NamedTuple):
    """Describes a block's part of a product. Its `rows` are one or two panels."""

    dtype: str
    sums_dtype: str
    transposed: bool  # the left matrix has a row in memory for each index of the depth, as the right one does
    rows: int

    @property
    def threads(self) -> int:
        return 128 * self.rows // PANEL

    @property
    def stage_bytes(self) -> int:
        return (self.rows + TILE_COLUMNS) * STEP_BYTES

    @property
    def shared_bytes(self) -> int:
        """Return the bytes of the stages, and room to align them."""
        return STAGES * self.stage_bytes + 1024


class Stack(NamedTuple):
    """Describes a stack of matrices, whose rows in memory are whole vectors."""

    start: Address
    matrix_bytes: int
    row_bytes: Int32


class MatrixProduct(NamedTuple):
    """Holds the arrays of `multiply_matrices` and their sides, and how many tiles lie `down` and `across` the sums."""

    left: Stack
    right: Stack
    sums: Stack
    rows: Int32
    columns: Int32
    depth: Int32
    down: Divisor
    across: Divisor
    adds: Int32
