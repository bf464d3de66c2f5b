"""Finds the GPU kernels that training a deformable layer will need, from specs alone."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numbadcn._problem import ITEM_BYTES, Backward, Operands, Spec
from numbadcn._waiting import imported
from numbadcn.ops.deform import check_convolution
from numbadcn.ops.grid import check_plain
from numbadcn.ops.joined import check_joined


def _of_predictor(image: Spec, both: Spec, _: None, weight: Spec, bias: Spec | None) -> tuple[Spec, ...]:
    shape = both.shape[1], image.shape[1], *weight.shape[2:]
    return image, Spec.dense(shape, weight.dtype, weight.channels_last), Spec.dense(shape[:1], weight.dtype)


def training_builds(
    calls: Iterable[tuple[Any, ...]],
    options: tuple[Any, ...],
    card: Any,
    wanted: Sequence[bool] = (True,) * 5,
    deterministic: bool = False,
    joined: bool = False,
) -> Iterator[Any]:
    """A `Build` for each kernel of those calls, as `check_convolution` takes them, and of their `wanted` gradients."""
    # Without their caches, out of which guesses would push real calls.
    families = "deform", "backward", "grid"
    forward, backward, plain = (imported(f"numbadcn.cuda.plans.{name}").plan.__wrapped__ for name in families)
    seen: set[Any] = set()
    for specs in calls:
        problem = (check_joined if joined else check_convolution).__wrapped__(specs, *options)
        outputs = Operands(*(spec.like() if spec and wanted[at] else None for at, spec in enumerate(specs)))
        gradients = Backward(problem.operation, outputs, deterministic)
        programs = [forward(problem, specs, card, None), backward(gradients, (*specs, problem.output), card, None)]
        if joined and ITEM_BYTES[specs[0].dtype] == 2:  # `DCN` then runs its predictor on our kernels too
            operands = _of_predictor(*specs)
            programs.append(
                plain(check_plain.__wrapped__(operands, 2, options[:3], 1, None, None), operands, card, None)
            )
        for program in programs:
            kernels = {step.kernel for step in program.steps if hasattr(step, "kernel")}
            if not kernels <= seen:
                seen |= kernels
                yield from program.builds(card)
