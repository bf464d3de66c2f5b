"""Plans pooling."""

import functools

from numbadcn._geometry import ceil_div
from numbadcn._parts import boxes
from numbadcn._problem import Pooling, Product, Spec
from numbadcn.cuda.plans.finishing import describe_output
from numbadcn.cuda.plans.paths.explicit import padding_before
from numbadcn.cuda.records.forward import OCTET, Pool
from numbadcn.cuda.records.indexing import Divisor, Strided, Triple, number_pixels
from numbadcn.cuda.runtime.program import (
    INDEX_LIMIT,
    OUTPUT,
    Card,
    Kernel,
    Launch,
    Pointer,
    Program,
    View,
    operand_views,
)

_THREADS = 128
_LEAST_SHARED_TAPS = 32  # of a window that a warp shares


@functools.lru_cache(maxsize=1024)
def plan(problem: Pooling, specs: tuple[Spec], card: Card, path: str | None) -> Program:
    (image,), output, window = operand_views(specs), View.of(Pointer(OUTPUT), problem.output), problem.window
    if not output.nbytes:
        return Program("direct", None, [], 0)
    channels, octets = output.shape[1], ceil_div(output.shape[1], OCTET)
    shared = window.taps >= _LEAST_SHARED_TAPS and output.pixels * octets < window.taps * 16 * card.multiprocessors
    together = image.byte_strides[1] == image.item_bytes
    lanes = 32 if shared else min(8, 1 << (octets - 1).bit_length()) if together else 1
    columns, steps = octets if shared else ceil_div(octets, lanes), []
    for box in boxes((output.shape[0], *window.out_size), INDEX_LIMIT // octets):
        source, part = image[box[0],], output[box[0], range(channels), *box[1:]]
        ending, target = describe_output(card, Product(channels, 1, None, None), None, part, 1)
        dense = channels % OCTET == 0 and source.has_whole_chunks(channels)
        counted = [side.start for side in problem.counted], [side.stop for side in problem.counted]
        geometry = window.size, window.kernel, window.stride, padding_before(window, box), window.dilation, *counted
        pool = Pool._make([*map(Triple.of, geometry), problem.divisor])
        arguments = Strided.of(source), pool, number_pixels(part, in_strips=together), target, Divisor.of(columns)
        kernel = Kernel("forward.pool", (ending, problem.largest, dense, shared), (_THREADS, 1))
        grid = ceil_div(part.pixels, _THREADS // lanes) * columns, 1
        steps.append(Launch(kernel, grid, (lanes, _THREADS // lanes), arguments))
    return Program("direct", None, steps, 0)
