"""Plans a deformable layer together with its predictor, as one program for each pass."""

import itertools
from collections.abc import Iterator

from numbadcn.core.formulas import upto
from numbadcn.core.geometry import round_up
from numbadcn.core.specs import Spec, sum_type
from numbadcn.cuda.plans import backward, deform, grid, launches
from numbadcn.cuda.plans.backward.bias import BiasGradient
from numbadcn.cuda.plans.backward.multiplying import MOST_PREDICTED
from numbadcn.cuda.plans.paths.channels import RepackedView
from numbadcn.cuda.records.backward import Rows
from numbadcn.cuda.runtime.program import (
    FIRST_WRITTEN,
    OUTPUT,
    Card,
    Clear,
    Launch,
    MovesView,
    Program,
    Scratch,
    Step,
    View,
    operand_views,
)
from numbadcn.problems import Grid, Operands, Operation, Predicted, Product
from numbadcn.sampling.rules import PLAIN
from numbadcn.sampling.taps import Steps, Taps

_FILTER_UNIT = 32  # a backward pass pads the predictor's filters to a multiple of this, for whole slots and tiles
_MOST_PADDING_BYTES = 32 * 10**6  # of the predictor's result's gradient. Past that, it is padded to whole vectors only


def plan(problem: Predicted, specs: Operands[Spec], card: Card, path: str | None) -> Program:
    given, outputs = operand_views(specs), operand_views(problem.outputs, FIRST_WRITTEN)
    if given.grad:
        return _backward(problem, card, given, outputs)
    image, filters = RepackedView(**vars(given.input)), (given.predictor_weight, given.predictor_bias)
    return Program.join(
        [
            grid.over_views(problem.predictor, card, image, *filters, outputs.predicted),
            deform.over_views(problem.layer.operation, card, given._replace(offset=outputs.predicted), outputs.result),
        ]
    )


def _alone(*steps: Step, scratch_bytes: int = 0) -> Program:
    return Program("explicit", None, steps, scratch_bytes)


def _filter_runs(taps: Taps) -> list[tuple[range, int]]:
    """Return the predictor's filters for the offsets and those for the mask, each with how many a sample has."""
    axes, samples = len(taps.moved), taps.groups * taps.total
    return [(range(axes * samples), axes), (range(axes * samples, (axes + 1) * samples), 1)][: 1 + taps.joined]


def _by_tap(taps: Taps, moves: View) -> dict[str, View]:
    """Return the gradients of the offsets and of any mask, each with a tap's groups adjacent, as a warp stores them."""
    return {
        name: MovesView(**vars(moves[upto(moves.shape[0]), run]), steps=Steps(count, count * taps.groups, 1))
        for name, (run, count) in zip(("offset", "mask"), _filter_runs(taps), strict=False)
    }


def _matched(taps: Taps, usual: View, by_tap: View) -> Iterator[tuple[View, View]]:
    """Yield matching parts of two arrays whose first axis is the predictor's filters, in usual order and by tap."""
    if taps.groups == 1:
        yield usual, by_tap
        return
    for run, count in _filter_runs(taps):
        swapped = by_tap[run,].split(0, (taps.total, taps.groups, count)).swapped(0, 1)
        yield usual[run,].split(0, swapped.shape[:3]), swapped


def _in_usual_order(taps: Taps, source: View, target: View) -> list[Launch]:
    return [launches.copy(by_tap, usual) for usual, by_tap in _matched(taps, target, source)]


def _backward(problem: Predicted, card: Card, given: Operands[View], grads: Operands[View]) -> Program:
    """Plan the layer's backward pass, and then the predictor's from the gradient of its result, `moves`."""
    predicted, weight, operation = given.predicted, given.predictor_weight, problem.layer.operation
    if not (predicted.nbytes and given.grad.nbytes):
        return backward.all_zero(grads, "explicit")
    (items, count, *size), kept, taps = predicted.shape, Scratch(OUTPUT), operation.taps
    is_small = -count % _FILTER_UNIT * predicted.nbytes <= _MOST_PADDING_BYTES * count
    counts, window = (round_up(count, 8), round_up(count, _FILTER_UNIT)), problem.predictor.window
    padded = card.select("padded filters", counts[is_small], counts)
    filters = kept.array((padded, operation.channels, *window.kernel), predicted.dtype, channels_last=True)
    moves = kept.array((items, padded, *size), predicted.dtype, channels_last=True)
    programs = [_alone(Clear(filters.start, kept.nbytes))] * (padded > count)
    own = (
        given._replace(offset=predicted),
        Operands(grads.input, weight=grads.weight, bias=grads.bias, **_by_tap(taps, moves)),
    )
    programs.append(backward.over_views(operation, card, *own, problem.deterministic, most_own=MOST_PREDICTED))
    if grads.input and grads.input.nbytes:
        more = View.of(kept.take(grads.input.nbytes), problem.outputs.input)
        adjoint = Grid(window, True, _product(problem, operation.channels), problem.outputs.input)
        copies = itertools.starmap(launches.copy, _matched(taps, weight, filters[tuple(map(range, weight.shape))]))
        add = launches.add(card, more, grads.input)
        programs += [_alone(*copies), grid.over_views(adjoint, card, moves, filters, None, more), _alone(add)]
    if grads.predictor_weight:
        programs += _grad_filters(problem, card, given.input, moves, grads.predictor_weight, kept)
    if target := grads.predictor_bias:
        bias = BiasGradient(card, count, moves.dtype, moves.pixels, scratch := Scratch())
        sums = target if taps.groups == 1 else kept.array((count,), target.dtype)
        steps = [bias.add(Rows(moves.start, padded * moves.item_bytes), moves.pixels), bias.store(sums)]
        steps += _in_usual_order(taps, sums, target) if taps.groups > 1 else []
        programs.append(_alone(*steps, scratch_bytes=scratch.nbytes))
    return Program.join(programs).keeping(kept.nbytes)


def _product(problem: Predicted, filters: int) -> Product:
    """Return a product of the predictor's precision."""
    assert problem.predictor.product
    return problem.predictor.product._replace(filters=filters)


def _grad_filters(
    problem: Predicted, card: Card, image: View, moves: View, target: View, kept: Scratch
) -> list[Program]:
    """Plan the gradient of the predictor's weight, as a product with the image's columns or, if fewer, `moves`'."""
    window = problem.predictor.window
    if swaps := max(window.stride) == 1 and moves.shape[1] < image.shape[1]:
        reaches = zip(window.kernel, window.dilation, window.padding, strict=True)
        padding = tuple(gap * (side - 1) - before for side, gap, before in reaches)
        image, moves = moves, image
        window = window._replace(size=window.out_size, padding=padding, out_size=window.size)
    (items, channels), filters = image.shape[:2], moves.shape[1]
    operation = Operation(Taps(PLAIN, items, window), channels, _product(problem, filters))
    sums = kept.array((filters, channels, *window.kernel), sum_type(moves.dtype), channels_last=True)
    program = backward.over_views(
        operation, card, Operands(image, grad=moves), Operands(weight=sums), most_own=MOST_PREDICTED
    )
    if swaps:
        sums = sums.swapped(0, 1)[range(channels), range(filters), *(range(side)[::-1] for side in window.kernel)]
    return [program, _alone(*_in_usual_order(problem.layer.operation.taps, sums[range(target.shape[0]),], target))]
