"""Plans pooling."""

from numbadcn.core.geometry import ceil_div
from numbadcn.core.specs import Spec
from numbadcn.cuda.plans.finishing import describe_output
from numbadcn.cuda.plans.layout import padding_before
from numbadcn.cuda.records.forward import FRAGMENT, Pool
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
from numbadcn.problems import Operands, Pooling, Product
from numbadcn.problems.parts import chunks_of

_THREADS = 128
_LEAST_SHARED_TAPS = 32  # of a window that a warp shares


def plan(problem: Pooling, specs: Operands[Spec], card: Card, path: str | None) -> Program:
    image, output, window = operand_views(specs).input, View.of(Pointer(OUTPUT), problem.output), problem.window
    if not output.nbytes:
        return Program("direct", None, [], 0)
    channels, fragments = output.shape[1], ceil_div(output.shape[1], FRAGMENT)
    few = output.pixels * fragments < window.taps * 16 * card.multiprocessors
    shared = window.taps >= _LEAST_SHARED_TAPS and card.select("few windows", few)
    together = image.byte_strides[1] == image.item_bytes
    lanes = 32 if shared else min(8, 1 << (fragments - 1).bit_length()) if together else 1
    columns, steps = fragments if shared else ceil_div(fragments, lanes), []
    for chunk in chunks_of((output.shape[0], *window.out_size), INDEX_LIMIT // fragments):
        source, part = image[chunk[0],], output[chunk[0], range(channels), *chunk[1:]]
        finishing, target = describe_output(card, Product(channels, 1, None, None), None, part, 1)
        dense = channels % FRAGMENT == 0 and source.has_whole_vectors(channels)
        counted = [side.start for side in problem.counted], [side.stop for side in problem.counted]
        geometry = window.size, window.kernel, window.stride, padding_before(window, chunk), window.dilation, *counted
        pool = Pool._make([*map(Triple.of, geometry), problem.divisor])
        arguments = Strided.of(source), pool, number_pixels(part, in_strips=together), target, Divisor.of(columns)
        kernel = Kernel("forward.pool", (finishing, problem.largest, dense, shared), (_THREADS, 1))
        grid = ceil_div(part.pixels, _THREADS // lanes) * columns, 1
        steps.append(Launch(kernel, grid, (lanes, _THREADS // lanes), arguments))
    return Program("direct", None, steps, 0)
