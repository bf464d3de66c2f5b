"""Finds the GPU kernels that training a deformable layer will need, from specs alone."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numbadcn._problem import Backward, Operands, Spec
from numbadcn._waiting import imported
from numbadcn.ops.deform import check_convolution
from numbadcn.ops.joined import check_joined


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
    seen: set[Any] = set()
    for specs in calls:
        problem = (check_joined if joined else check_convolution).__wrapped__(specs, *options)
        outputs = Operands(*(spec.like() if spec and wanted[at] else None for at, spec in enumerate(specs)))
        gradients = Backward(problem.operation, outputs, deterministic)
        for program in forward(problem, specs, card, None), backward(gradients, (*specs, problem.output), card, None):
            kernels = {step.kernel for step in program.steps if hasattr(step, "kernel")}
            if not kernels <= seen:
                seen |= kernels
                yield from program.builds(card)
