"""Plans a deformable layer together with its predictor, as one program for each pass."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from numbadcn._geometry import round_up
from numbadcn._problem import PREDICTOR_UNIT, Grid, Operands, Operation, Predicted, Product
from numbadcn.cuda.plans import backward, deform, grid, launches
from numbadcn.cuda.plans.backward.filters import BiasGradient
from numbadcn.cuda.records.backward import Rows
from numbadcn.cuda.runtime.program import OUTPUT, Card, Clear, Launch, MovesView, Program, Scratch, View, operand_views
from numbadcn.sampling.rules import PLAIN
from numbadcn.sampling.taps import Steps, Taps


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


def _filter_runs(taps: Taps) -> list[tuple[range, int]]:
    """The predictor's filters for the offsets and those for the mask, each with how many a sample has."""
    axes, samples = len(taps.moved), taps.groups * taps.total
    return [(range(axes * samples), axes), (range(axes * samples, (axes + 1) * samples), 1)]


def _by_tap(taps: Taps, moves: View) -> tuple[View, View]:
    """The offsets' and the mask's gradients, each with a tap's groups adjacent, as a warp stores those together."""
    axes, (offsets, masks) = len(taps.moved), (moves[range(moves.shape[0]), run] for run, _ in _filter_runs(taps))
    return (
        MovesView(**vars(offsets), steps=Steps(axes, axes * taps.groups, 1)),
        MovesView(**vars(masks), steps=Steps(1, taps.groups, 0)),
    )


def _matched(taps: Taps, usual: View, by_tap: View) -> Iterator[tuple[View, View]]:
    """The same values in two arrays, whose first axis is the predictor's filters in those orders."""
    if taps.groups == 1:
        yield usual, by_tap
        return
    for run, count in _filter_runs(taps):
        swapped = by_tap[run,].split(0, (taps.total, taps.groups, count)).swapped(0, 1)
        yield usual[run,].split(0, swapped.shape[:3]), swapped


def _in_usual_order(taps: Taps, source: View, target: View) -> list[Launch]:
    return [launches.copy(by_tap, usual) for usual, by_tap in _matched(taps, target, source)]


def _backward(problem: Predicted, card: Card, given: Operands, both: View, grad: View, grads: Operands) -> Program:
    """The layer's backward pass, and then the predictor's from the gradient of its result, `moves`."""
    (items, count, *size), kept, weight = both.shape, Scratch(OUTPUT), given.offset
    padded, operation, window = round_up(count, PREDICTOR_UNIT), problem.layer.operation, problem.predictor.window
    filters = kept.array((padded, operation.channels, *window.kernel), both.dtype, channels_last=True)
    moves = kept.array((items, padded, *size), both.dtype, channels_last=True)
    programs = [_alone(Clear(filters.start, kept.nbytes))] * (padded > count)

    offsets, masks = _by_tap(taps := operation.taps, moves)
    own = given._replace(offset=both, mask=None), grads._replace(offset=offsets, mask=masks)
    programs.append(backward.over_views(operation, card, *own, grad))
    if grads.input:
        more = View.of(kept.take(grads.input.nbytes), problem.outputs.input)
        adjoint = Grid(window, True, Product(operation.channels, 1, None, None), problem.outputs.input)
        copies = itertools.starmap(launches.copy, _matched(taps, weight, filters[tuple(map(range, weight.shape))]))
        add = launches.add(card, more, grads.input)
        programs += [_alone(*copies), grid.over_views(adjoint, card, moves, filters, None, more), _alone(add)]
    if grads.offset:
        programs += _grad_filters(problem, card, given.input, moves, grads.offset, kept)
    if grads.mask:
        bias = BiasGradient(card, count, moves.dtype, moves.pixels, scratch := Scratch())
        sums = grads.mask if taps.groups == 1 else kept.array((count,), grads.mask.dtype)
        steps = [bias.add(Rows(moves.start, padded * moves.item_bytes), moves.pixels), bias.store(sums)]
        steps += _in_usual_order(taps, sums, grads.mask) if taps.groups > 1 else []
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
    return [program, _alone(*_in_usual_order(problem.layer.operation.taps, sums[range(target.shape[0]),], target))]
