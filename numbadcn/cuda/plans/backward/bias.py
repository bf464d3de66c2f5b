"""Plans sums over a matrix's rows, which give the bias's gradient."""

from numbadcn.core.formulas import smaller
from numbadcn.core.geometry import ceil_div
from numbadcn.core.specs import ITEM_BYTES, sum_type
from numbadcn.cuda.records.backward import SUM_LANES, SUM_ROWS, Rows
from numbadcn.cuda.records.indexing import VECTOR_BYTES
from numbadcn.cuda.runtime.program import Card, Kernel, Launch, Pointer, Scratch, View


def sum_rows(
    config: tuple[str, str, int],
    source: Rows,
    rows: int,
    columns: int,
    target: Pointer,
    parts: int = 1,
    adds: bool = False,
) -> Launch:
    """Return the launch that sums a matrix's rows into so many `parts`. The `config` is that of its kernel."""
    grid, arguments = (ceil_div(columns, SUM_LANES * config[2]), parts), (source, rows, columns, target, int(adds))
    return Launch(Kernel("arrays.sum_rows", config, (SUM_LANES * SUM_ROWS, 1)), grid, (SUM_LANES, SUM_ROWS), arguments)


class BiasGradient:
    """Plans the bias's gradient. Blocks keep partial sums from chunk to chunk, and one more launch adds those."""

    def __init__(self, card: Card, filters: int, dtype: str, pixels: int, scratch: Scratch) -> None:
        """Take scratch for chunks of at most so many `pixels`, which lie in rows of whole vectors."""
        self._dtype, self._adds, self._width = dtype, False, VECTOR_BYTES // ITEM_BYTES[dtype]
        parts = smaller(
            ceil_div(2 * card.multiprocessors, ceil_div(filters, SUM_LANES * self._width)), ceil_div(pixels, 256)
        )
        self._parts = scratch.array((parts, filters), sum_type(dtype))

    def add(self, grad: Rows, pixels: int) -> Launch:
        parts, adds, self._adds = self._parts, self._adds, True
        config, (count, filters) = (self._dtype, parts.dtype, self._width), parts.shape
        return sum_rows(config, grad, pixels, filters, parts.start, count, adds)

    def store(self, target: View) -> Launch:
        parts = self._parts
        rows = Rows(parts.start, parts.byte_strides[0])
        return sum_rows((parts.dtype, target.dtype, 1), rows, parts.shape[0], parts.shape[1], target.start)
