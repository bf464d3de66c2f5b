"""Plans `spread_taps`, which takes the place of `scatter` and `dot_taps` for DCNv3 and DCNv4 in half precision."""

from numbadcn.core.geometry import ceil_div
from numbadcn.cuda.plans.backward.scatter import Scatter
from numbadcn.cuda.plans.chunks import Chunks, Numbering
from numbadcn.cuda.plans.layout import moves_of
from numbadcn.cuda.records.backward import SLAB_BYTES, SQUARE_SIDE, THREADS, Columns, Rows, Samples, Slopes, Squares
from numbadcn.cuda.records.indexing import Divisor, Pixels
from numbadcn.cuda.runtime.program import Clear, Kernel, Launch
from numbadcn.problems import Operands

_TAPS = range(8, 26)  # fewer share too little, and the weights of more could overflow
_MOST_SPAN = 5  # of the taps, in pixels. More would leave the window too little room for the offsets
_MOST_RESIDENT = 3  # blocks on a multiprocessor, as the registers allow


def suits(chunks: Chunks, grads: Operands, deterministic: bool) -> bool:
    """Return whether the kernel can find these gradients. Its windows need pixels that are alike in both images."""
    operation, corners = chunks.operation, chunks.corners
    if not (operation.sums_taps and corners.is_image and corners.is_one_quad and not corners.rule.remaps):
        return False
    taps, window = operation.taps, operation.taps.window
    spans = ((side - 1) * gap * abs(taps.scale) + 1 for side, gap in zip(window.kernel, window.dilation, strict=True))
    is_compact = set(window.stride) == {1} and taps.total in _TAPS and max(spans) <= _MOST_SPAN
    has_halves = chunks.output.item_bytes == 2 and chunks.card.capability >= 80 and operation.group_channels in (16, 32)
    return is_compact and has_halves and bool(grads.input) and any(grads.of_samples) and not deterministic


def launch(
    chunks: Chunks, scatter: Scatter, samples: Samples, pixels: Numbering, rows: Columns, image: Rows, grads: Operands
) -> list[Launch | Clear]:
    """Return the steps for one chunk."""
    assert isinstance(pixels, Pixels)
    (_, height, width), groups, channels = samples.out_size, samples.groups.value, samples.group_channels
    down, across = ceil_div(height, SQUARE_SIDE), ceil_div(width, SQUARE_SIDE)
    shape = (pixels.total // (height * width) * down * across * groups, 1), (THREADS, 1)
    shared_bytes = THREADS // 32 * SLAB_BYTES + 2 * SQUARE_SIDE**2 * channels + 128  # with room to align them
    resident = min(_MOST_RESIDENT, chunks.card.shared_bytes // (shared_bytes + 1024))
    config = chunks.corners, scatter.accumulation, channels
    kernel = Kernel("backward.spread_taps", config, (THREADS, resident), shared_bytes)
    arguments = samples, pixels.in_rows(width), rows, image
    rest = Squares(Divisor.of(across), Divisor.of(down)), Slopes(*moves_of(chunks.operation.taps, grads))
    return scatter.summing(lambda totals: Launch(kernel, *shape, (*arguments, totals, *rest)))
