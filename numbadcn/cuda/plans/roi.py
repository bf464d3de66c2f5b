"""Plans RoI pooling. A box may read any item, so the batch is taken as one volume with the items along z."""

import functools
import math

import numpy as np

from numbadcn.core.geometry import ceil_div
from numbadcn.core.specs import Spec
from numbadcn.cuda.plans import backward
from numbadcn.cuda.plans.backward.scatter import Scatter
from numbadcn.cuda.plans.chunks import Chunks
from numbadcn.cuda.records.backward import THREADS, Bins, Totals
from numbadcn.cuda.records.indexing import Strided, Triple
from numbadcn.cuda.runtime.program import (
    FIRST_WRITTEN,
    OUTPUT,
    Card,
    Kernel,
    Launch,
    Pointer,
    Program,
    Step,
    View,
    operand_views,
)
from numbadcn.problems import Backward, Forward, Operands
from numbadcn.sampling.taps import Taps

_ABSENT, _NO_TOTALS = Strided(0, 0, 0, 0, 0, 0), Totals(0, 0, 0, 0, 0, 0)


def _as_volume(view: View) -> View:
    return view.swapped(0, 1).with_axes(5, 0)


def _bins(taps: Taps, rois: View, offset: View | None, pooled: View) -> Bins:
    boxes = taps.in_boxes
    arrays = Strided.of(rois), Strided.of(offset) if offset else _ABSENT, Strided.of(pooled)
    sides = Triple(taps.items, *taps.window.size), Triple(taps.groups, *boxes.bins), Triple(taps.groups, *boxes.parts)
    maps = Triple(math.prod(boxes.maps), *boxes.maps)
    counts = rois.shape[0] * math.prod(sides[2]), pooled.shape[1] // taps.groups, boxes.samples
    return Bins._make([*arrays, *sides, maps, *counts, *np.array(boxes[-2:]).view(np.int64).tolist()])


def plan(problem: Forward | Backward, specs: Operands[Spec], card: Card, path: str | None) -> Program:
    views, taps = operand_views(specs), problem.operation.taps
    boxes = taps.in_boxes
    image, rois, offset = views.input, views.boxes, views.offset
    if isinstance(problem, Forward):
        pooled, grads = View.of(Pointer(OUTPUT), problem.output), Operands[View]()
    else:
        pooled, grads = views.grad, operand_views(problem.outputs, FIRST_WRITTEN)
    reads = isinstance(problem, Forward) or bool(grads.offset)
    if not (pooled.nbytes and (reads or grads.input)):
        return backward.all_zero(grads, "direct")

    chunks = Chunks(problem.operation, card, Operands(_as_volume(image), offset, boxes=rois), _as_volume(pooled))
    chunks.unit = chunks.unit if boxes.maps == (1, 1) else 1
    scatter = Scatter(chunks, isinstance(problem, Backward) and problem.deterministic)
    chunks.lay_out(False, reads, 1, scatter.pixel_bytes)
    steps: list[Step] = []
    rows, bins = chunks.image(chunks.cover[0], steps), _bins(taps, rois, offset, pooled)

    def launch(reads: bool, totals: Totals = _NO_TOTALS) -> Launch:
        sums = None if totals is _NO_TOTALS else scatter.accumulation
        config = (
            chunks.corners,
            boxes.sensitive,
            sums.width if sums else chunks.width,
            reads,
            reads and bool(grads.offset),
            sums,
        )
        arguments = bins, rows, totals, Strided.of(grads.offset) if grads.offset else _ABSENT
        grid = ceil_div(bins.tasks, THREADS // 32), 1
        return Launch(Kernel("locate.pool_bins", config, chunks.bounds(2)), grid, (THREADS, 1), arguments)

    if grads.input and image.pixels:
        scatter.begin(chunks, gradient := _as_volume(grads.input))
        for number, part in enumerate(scatter.input_chunks(gradient)):
            summing = scatter.summing(functools.partial(launch, reads and not number))
            steps += [scatter.clear(part), *summing, *scatter.finish(part)]
    elif reads:
        steps.append(launch(True))
    return Program("direct", None, steps, chunks.scratch.nbytes)
