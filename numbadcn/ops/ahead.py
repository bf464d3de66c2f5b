"""Finds the GPU kernels that training a deformable layer will need, from specs alone."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numbadcn._problem import Backward, Operands, Spec
from numbadcn._waiting import imported
from numbadcn.ops.deform import check_convolution
from numbadcn.ops.joined import check_joined
from numbadcn.ops.predicted import check_predicted


def training_builds(
    calls: Iterable[tuple[Spec | None, ...]],
    options: tuple[Any, ...],
    card: Any,
    wanted: Sequence[bool] = (True,) * 5,
    deterministic: bool = False,
    joined: bool = False,
) -> Iterator[Any]:
    """A `Build` for each kernel of those calls, as `check_convolution` takes them, and of their `wanted` gradients."""
    # Without their caches, out of which guesses would push real calls.
    forward, backward = (imported(f"numbadcn.cuda.plans.{name}").plan.__wrapped__ for name in ("deform", "backward"))

    def programs(specs: tuple[Any, ...]) -> list[Any]:
        problem = (check_joined if joined else check_convolution).__wrapped__(specs, *options)
        outputs = Operands(*(spec.like() if spec and wanted[at] else None for at, spec in enumerate(specs)))
        gradients = Backward(problem.operation, outputs, deterministic)
        return [forward(problem, specs, card, None), backward(gradients, (*specs, problem.output), card, None)]

    return _new_builds(map(programs, calls), card)


def predicted_builds(calls: Iterable[tuple[tuple[Any, ...], Any]], card: Any, wanted: Sequence[bool]) -> Iterator[Any]:
    """The same for layers with their predictors. A call is the specs and the options that `check_predicted` takes."""
    plan, check = imported("numbadcn.cuda.plans.predicted").plan.__wrapped__, check_predicted.__wrapped__

    def programs(specs: tuple[Any, ...], options: Any) -> Iterator[Any]:
        yield plan(problem := check(specs, options), specs, card, None)
        if any(has := tuple([bool(spec) and asked for spec, asked in zip(specs, wanted, strict=True)])):
            specs = *specs, problem.predictor.output, problem.layer.output
            yield plan(check(specs, options, has), specs, card, None)

    return _new_builds(itertools.starmap(programs, calls), card)


def _new_builds(programs: Iterable[Iterable[Any]], card: Any) -> Iterator[Any]:
    seen: set[Any] = set()
    for program in itertools.chain.from_iterable(programs):
        kernels = {step.kernel for step in program.steps if hasattr(step, "kernel")}
        if not kernels <= seen:
            seen |= kernels
            yield from program.builds(card)
