"""Plans a deformable layer together with its predictor, as one program for each pass."""

import functools
from typing import Any

from numbadcn._geometry import round_up
from numbadcn._problem import Grid, Operands, Operation, Predicted, Product
from numbadcn.cuda.plans import backward, deform, grid, launches
from numbadcn.cuda.plans.backward.filters import BiasGradient
from numbadcn.cuda.records.backward import Rows
from numbadcn.cuda.runtime.program import OUTPUT, Card, Clear, Program, Scratch, View, operand_views
from numbadcn.sampling.rules import PLAIN
from numbadcn.sampling.taps import Taps

_FILTER_UNIT = 32  # the predictor's filters are padded with zeros to a multiple of this, for whole slots and tiles


@functools.lru_cache(maxsize=1024)
def plan(problem: Predicted, specs: tuple[Any, ...], card: Card, path: str | None) -> Program:
    views, outputs = operand_views(specs), backward.gradient_views(problem.layer.operation, problem.outputs, specs)
    given, (layer, predictor) = Operands(*views[:5]), problem[:2]
    if views[5:]:
        return _backward(problem, card, given, views[5], views[6], outputs)
    result, both = outputs[:2]
    return Program.join(
        [
            grid.over_views(predictor, card, given.input, given.offset, given.mask, both),
            deform.over_views(layer.operation, card, given._replace(offset=both, mask=None), result),
        ]
    )


def _alone(*steps: Any, scratch_bytes: int = 0) -> Program:
    return Program("explicit", None, steps, scratch_bytes)


def _backward(problem: Predicted, card: Card, given: Operands, both: View, grad: View, grads: Operands) -> Program:
    """The layer's backward pass, and then the predictor's from the gradient of its result, `moves`."""
    (items, count, *size), kept, weight = both.shape, Scratch(OUTPUT), given.offset
    padded, operation, window = round_up(count, _FILTER_UNIT), problem.layer.operation, problem.predictor.window
    # With as many taps in each, the phases of a strided predictor's transpose are one launch.
    window = window._replace(kernel=tuple(map(round_up, window.kernel, window.stride)))
    filters = kept.array((padded, operation.channels, *window.kernel), both.dtype, channels_last=True)
    moves = kept.array((items, padded, *size), both.dtype, channels_last=True)
    programs = [_alone(Clear(filters.start, kept.nbytes))] * (filters.shape != weight.shape)

    own = given._replace(offset=both, mask=None), grads._replace(offset=moves[range(items), range(count)], mask=None)
    programs.append(backward.over_views(operation, card, *own, grad))
    if grads.input:
        more = View.of(kept.take(grads.input.nbytes), problem.outputs.input)
        adjoint = Grid(window, True, Product(operation.channels, 1, None, None), problem.outputs.input)
        copy = launches.copy(weight, filters[tuple(map(range, weight.shape))])
        add = launches.add(card, more, grads.input)
        programs += [_alone(copy), grid.over_views(adjoint, card, moves, filters, None, more), _alone(add)]
    if grads.offset:
        programs += _grad_filters(problem, card, given.input, moves, grads.offset, kept)
    if grads.mask:
        bias = BiasGradient(card, count, moves.dtype, moves.pixels, scratch := Scratch())
        steps = bias.add(Rows(moves.start, padded * moves.item_bytes), moves.pixels), bias.store(grads.mask)
        programs.append(_alone(*steps, scratch_bytes=scratch.nbytes))
    return Program.join(programs).keeping(kept.nbytes)


def _grad_filters(
    problem: Predicted, card: Card, image: View, moves: View, target: View, kept: Scratch
) -> list[Program]:
    """It is a product with the columns of the image. At a stride of 1 those of `moves` will do, if they are fewer."""
    window = problem.predictor.window
    if swaps := max(window.stride) == 1 and moves.shape[1] < image.shape[1]:
        reaches = zip(window.kernel, window.dilation, window.padding, strict=True)
        padding = tuple(gap * (side - 1) - before for side, gap, before in reaches)
        image, moves = moves, image
        window = window._replace(size=window.out_size, padding=padding, out_size=window.size)
    (items, channels), filters = image.shape[:2], moves.shape[1]
    operation = Operation(Taps(PLAIN, items, window), channels, Product(filters, 1, None, None))
    sums = kept.array((filters, channels, *window.kernel), "float32", channels_last=True)
    program = backward.over_views(operation, card, Operands(image), Operands(weight=sums), moves)
    if swaps:
        sums = sums.swapped(0, 1)[range(channels), range(filters), *(range(side)[::-1] for side in window.kernel)]
    return [program, _alone(launches.copy(sums[range(target.shape[0]),], target))]
