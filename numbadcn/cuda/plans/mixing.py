"""Plans DCNv3, DCNv4 and attention: one kernel forward, and the convolutions' backward pass without its products."""

import math

from numbadcn.core.formulas import length, upto
from numbadcn.core.specs import ITEM_BYTES, Spec, sum_type
from numbadcn.cuda.plans import backward, launches, steered, sums
from numbadcn.cuda.plans.backward import patches
from numbadcn.cuda.plans.backward.filters import Filters
from numbadcn.cuda.plans.chunks import Chunks
from numbadcn.cuda.plans.layout import cut
from numbadcn.cuda.records.backward import Columns, Rows, Samples
from numbadcn.cuda.records.indexing import Moves, Pixels, RaggedPixels
from numbadcn.cuda.runtime.program import (
    FIRST_WRITTEN,
    OUTPUT,
    Card,
    Clear,
    MovesView,
    Pointer,
    Program,
    View,
    operand_views,
)
from numbadcn.problems import Backward, Forward, Operands
from numbadcn.problems.parts import Ranges
from numbadcn.sampling.taps import Steps, Taps


def plan(problem: Forward | Backward, specs: Operands[Spec], card: Card, path: str | None) -> Program:
    views, operation, taps = operand_views(specs), problem.operation, problem.operation.taps
    given = _arranged(taps, views)
    if isinstance(problem, Forward):
        output = _channels_first(View.of(Pointer(OUTPUT), problem.output))
        return sums.plan(Chunks(operation, card, given, output, views.sizes))

    grads = operand_views(problem.outputs, FIRST_WRITTEN)
    grad = _channels_first(views.grad)
    softmax = bool(taps.mask_activation)
    if not (grad.nbytes and any(grads)):
        return backward.all_zero(grads, "direct")
    chunks = Chunks(operation, card, given, grad, views.sizes)
    kind = _ThroughSoftmax if softmax else backward.Planner
    planner = kind(Filters(chunks, "direct"), _arranged(taps, grads), problem.deterministic)
    if grads.offset and grads.offset.shape[3] > taps.groups * taps.group_steps[0]:
        planner.steps.append(Clear(grads.offset.start, grads.offset.nbytes))  # for its ignored end
    if grads.input and grads.input.nbytes and taps.levels and not taps.levels.sizes:
        planner.last_steps.append(chunks.spoil_unless_levels_fit(grads.input))
    program, gradient = planner.program(), not problem.deterministic and planner.grads.input
    if taps.levels and gradient and patches.can_sum(chunks, gradient) and type(card) is Card:  # and not a steered one
        other, _ = steered(problem, specs, card, patches.choices(not planner.collects))
        program.spares = tuple(other.builds(card))  # so that attention compiles nothing at a new size
    return program


def _channels_first(view: View) -> View:
    return view and view.moved(3, 1).with_axes(5, 2)


def _arranged(taps: Taps, views: Operands) -> Operands:
    """Return the input, offsets and mask as (N, C, 1, H, W). A packed mask starts after the first group's offsets."""
    image, offset, mask = map(_channels_first, views[:3])
    if offset and taps.packed:
        mask = offset[upto(offset.shape[0]), range(2 * taps.total, offset.shape[1])]
    if (parameter := views.parameter) and taps.levels:  # attention's is (x, y), as its locations are
        *strides, axis_bytes = parameter.byte_strides
        parameter = parameter.laid_out(parameter.shape, (*strides, -axis_bytes), axis_bytes)
    return Operands(image, offset, mask, parameter=parameter and MovesView.of_points(parameter, True).with_axes(5, 2))


def _by_tap(taps: Taps, mask: View, group_step: int = 0) -> View:
    """Return a view of a mask with the shape (N, Ho, Wo, groups, taps)."""
    (items, _, _, *size), (item, channel, _, *steps) = mask.shape, mask.byte_strides
    strides = item, *steps, (group_step or taps.group_steps[1]) * channel, channel
    return mask.laid_out((items, *size, taps.groups, taps.total), strides)


class _ThroughSoftmax(backward.Planner):
    """Plans the gradients where the mask goes through a softmax. A chunk's mask and its gradient are in scratch."""

    def __init__(self, filters: Filters, grads: Operands, deterministic: bool) -> None:
        chunks = filters.chunks
        self._kind, self._taps = sum_type(chunks.output.dtype), chunks.operation.taps
        chunks.corners = chunks.corners._replace(mask_dtype=self._kind)
        mask_bytes = self._taps.groups * self._taps.total * ITEM_BYTES[self._kind]
        super().__init__(filters, grads, deterministic, more_bytes=2 * mask_bytes)
        self._buffers = [chunks.scratch.take(chunks.chunk_pixels * mask_bytes) for _ in range(2)]

    def sample(
        self,
        chunk: Ranges,
        samples: Samples,
        pixels: Pixels | RaggedPixels,
        columns: Columns,
        image: Rows,
        grads: Operands,
    ) -> None:
        taps = self._taps
        spec = Spec.dense((length(chunk[0]), taps.groups * taps.total, *map(length, chunk[1:])), self._kind, True)
        steps = Steps(taps.total, 1, 0)
        mask, grad_mask = (
            MovesView(start, spec.shape, spec.byte_strides, spec.dtype, steps=steps) for start in self._buffers
        )
        masks, grad_masks = (_by_tap(taps, each, taps.total) for each in (mask, grad_mask))
        count, logits = math.prod(masks.shape[:4]), _by_tap(taps, cut(self.chunks.given.mask, chunk))
        self.steps.append(launches.over_elements("backward.softmax_taps", count, logits, masks))
        samples = samples._replace(mask=Moves.of(mask, mask.steps))
        super().sample(chunk, samples, pixels, columns, image, grads._replace(mask=grads.mask and grad_mask))
        if grads.mask:
            grad_logits = _by_tap(taps, grads.mask)
            self.steps.append(launches.over_elements("backward.softmax_slopes", count, masks, grad_masks, grad_logits))
