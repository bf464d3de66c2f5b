"""Plans DCNv3 and DCNv4: one kernel forward, and the convolutions' backward pass without its products."""

import functools
import math
from dataclasses import replace
from typing import Any

from numbadcn._geometry import ceil_div
from numbadcn._parts import Ranges
from numbadcn._problem import ITEM_BYTES, Backward, Deformation, Operands, Spec, sum_type
from numbadcn.cuda.plans import backward, launches
from numbadcn.cuda.plans.chunks import Chunks, cut
from numbadcn.cuda.records.backward import THREADS, Columns, Rows, Teams
from numbadcn.cuda.records.indexing import Divisor, Strided
from numbadcn.cuda.runtime.program import OUTPUT, Card, Clear, Kernel, Launch, Pointer, Program, View, operand_views

_LINE_BYTES = 128  # of a pixel's groups that a block takes together
_PATCH_PIXELS = 128  # that a block takes at most, so that their samples share lines in L1
_BLOCKS_WANTED = 8  # on a multiprocessor


@functools.lru_cache(maxsize=1024)
def plan(problem: Deformation | Backward, specs: tuple[Any, ...], card: Card, path: str | None) -> Program:
    views = operand_views(specs)
    if isinstance(problem, Deformation):
        sampled, output = problem.backward(Operands()), _channels_first(View.of(Pointer(OUTPUT), problem.output))
        return _forward(Chunks(sampled, card, _arranged(sampled, Operands(*views)), output))

    grads = backward.gradient_views(problem, specs)
    if not (views[5].nbytes and any(grads)):
        return backward.all_zero(grads)
    assert problem.spread
    given, grad = _arranged(problem, Operands(*views[:3])), _channels_first(views[5])
    planner = (_ThroughSoftmax if problem.spread.softmax else backward.Planner)(
        Chunks(problem, card, given, grad), _arranged(problem, grads)
    )
    if grads.offset and grads.offset.shape[3] > problem.offset_groups * problem.group_steps[0]:
        planner.steps.append(Clear(grads.offset.start, grads.offset.nbytes))  # for its ignored end
    return planner.program([grad, None, None if problem.spread.softmax else _by_tap(problem, given.mask)])


def _channels_first(view: Any) -> Any:
    return view and view.swapped(2, 3).swapped(1, 2).with_axes(5, 2)


def _arranged(problem: Backward, views: Operands) -> Operands:
    """A packed mask starts after the first group's offsets."""
    image, offset, mask = map(_channels_first, views[:3])
    if offset and problem.spread and problem.spread.packed:
        mask = offset[range(offset.shape[0]), range(2 * problem.taps, offset.shape[1])]
    return Operands(image, offset, mask)


def _by_tap(problem: Backward, mask: View, group_step: int = 0) -> View:
    """(N, Ho, Wo, groups, taps)."""
    (items, _, _, *size), (item, channel, _, *steps) = mask.shape, mask.byte_strides
    strides = item, *steps, (group_step or problem.group_steps[1]) * channel, channel
    return replace(mask, shape=(items, *size, problem.offset_groups, problem.taps), byte_strides=strides)


def _forward(chunks: Chunks) -> Program:
    problem, card, output, width = chunks.problem, chunks.card, chunks.output, chunks.width
    if not output.nbytes:
        return Program("direct", None, [], 0)
    assert problem.spread
    chunks.lay_out(
        has_columns=False, reads_image=True, output_bytes=ceil_div(problem.channels, 16)
    )  # for 32-bit indices
    vectors = chunks.unit // width
    lane_bits = min((vectors - 1).bit_length(), 4)
    group_bits = (
        min(
            ceil_div(_LINE_BYTES, chunks.unit * output.item_bytes), problem.offset_groups, THREADS >> lane_bits
        ).bit_length()
        - 1
    )
    group_sets, slices = ceil_div(problem.offset_groups, 1 << group_bits), ceil_div(vectors, 1 << lane_bits)
    kernel = Kernel(
        "forward.aggregate",
        (chunks.corners, width, problem.spread.softmax, lane_bits),
        chunks.bounds(4),
    )

    steps: list[Any] = []
    for _, image, own in chunks.slices(steps):
        for chunk in own:
            (samples, pixels), together = chunks.samples(chunk), THREADS >> lane_bits + group_bits
            runs = ceil_div(pixels.total, together)
            iterations = max(
                min(_PATCH_PIXELS // together, runs * group_sets * slices // (_BLOCKS_WANTED * card.multiprocessors)), 1
            )
            rows = chunks.columns._replace(start=cut(output, chunk).start, pitch=problem.channels)
            arguments = (
                samples,
                pixels,
                rows,
                image,
                Teams(iterations, group_bits, group_sets, Divisor.of(group_sets)),
            )
            steps.append(Launch(kernel, (ceil_div(runs, iterations) * group_sets, slices), (THREADS, 1), arguments))
    return Program("direct", None, steps, chunks.scratch.nbytes)


class _ThroughSoftmax(backward.Planner):
    """Keeps a chunk's mask, and its gradient, in scratch."""

    def __init__(self, chunks: Chunks, grads: Operands) -> None:
        self._kind, self._channels = sum_type(chunks.output.dtype), chunks.problem.offset_groups * chunks.problem.taps
        chunks.corners = chunks.corners._replace(mask_dtype=self._kind)
        super().__init__(chunks, grads, more_bytes=2 * self._channels * ITEM_BYTES[self._kind])
        self._rooms = [
            chunks.scratch.take(chunks.chunk_pixels * self._channels * ITEM_BYTES[self._kind]) for _ in range(2)
        ]

    def sample(self, chunk: Ranges, samples: Any, pixels: Any, columns: Columns, image: Rows, grads: Operands) -> None:
        problem, spec = (
            self.chunks.problem,
            Spec.dense((len(chunk[0]), self._channels, *map(len, chunk[1:])), self._kind, True),
        )
        mask, grad_mask = (View.of(room, spec) for room in self._rooms)
        masks, grad_masks = (_by_tap(problem, each, problem.taps) for each in (mask, grad_mask))
        count, logits = math.prod(masks.shape[:4]), _by_tap(problem, cut(self.chunks.given.mask, chunk))
        self.steps.append(launches.over_elements("backward.softmax_taps", count, logits, masks))
        samples = samples._replace(mask=Strided.of(mask), mask_group=problem.taps)
        super().sample(chunk, samples, pixels, columns, image, grads._replace(mask=grads.mask and grad_mask))
        if grads.mask:
            self.steps.append(
                launches.over_elements(
                    "backward.softmax_slopes", count, masks, grad_masks, _by_tap(problem, grads.mask)
                )
            )
