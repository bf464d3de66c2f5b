"""Plans an elementwise function of a few strided arrays."""

import math

from numbadcn.core.specs import Spec
from numbadcn.cuda.plans.launches import over_elements
from numbadcn.cuda.records.forward import FRAGMENT, Stride
from numbadcn.cuda.records.indexing import VECTOR_BYTES, Divisor
from numbadcn.cuda.runtime.program import INDEX_LIMIT, OUTPUT, Card, Launch, Pointer, Program, View, operand_views
from numbadcn.problems import Operands
from numbadcn.problems.elementwise import Elementwise, merged_axes
from numbadcn.problems.parts import chunks_of
from numbadcn.sampling.graph import Graph


def plan(problem: Elementwise, specs: Operands[Spec], card: Card, path: str | None) -> Program:
    views = View.of(Pointer(OUTPUT), problem.output), *operand_views(specs)[: len(problem.function.arguments)]
    chunks = chunks_of(problem.output.shape, INDEX_LIMIT) if problem.output.nbytes else ()
    steps = [_launch(problem.function, card, [view[chunk] for view in views]) for chunk in chunks]
    return Program("direct", None, steps, 0)


def _launch(function: Graph, card: Card, views: list[View]) -> Launch:
    """Return a launch in which a thread takes a fragment along the output's innermost axis, or else one element."""
    (side, inner), *outer = merged_axes(views[0].shape, [view.byte_strides for view in views])

    def has_vectors(at: int, view: View) -> bool:
        is_aligned = math.gcd(VECTOR_BYTES, view.start.offset_bytes, *(steps[at] for _, steps in outer)) == VECTOR_BYTES
        return side % FRAGMENT == 0 and inner[at] == view.item_bytes and view.aligned and is_aligned

    dense = tuple(has_vectors(*each) for each in enumerate(views))
    width = FRAGMENT if dense[0] and card.computes_in(views[0].dtype) else 1
    first = Stride(Divisor.of(side // width), tuple(width * step for step in inner))
    axes = first, *(Stride(Divisor.of(count), steps) for count, steps in outer)
    kinds = tuple((view.dtype, own and width > 1) for view, own in zip(views, dense, strict=True))
    total, starts = math.prod(views[0].shape) // width, tuple(view.start for view in views)
    config = function, kinds, len(axes), width
    return over_elements("arrays.apply_function", total, starts, inner, axes, total, config=config)
