"""Plans deformable attention, as DCNv3 from one row of pixels to one row of queries."""

import functools
import math
from typing import Any

from numbadcn._problem import Backward, Forward, Operands, Spec
from numbadcn.cuda.plans import dcn
from numbadcn.cuda.runtime.program import Card, Program


def _as_row(spec: Spec | None) -> Any:
    if spec is None:
        return None
    step = next((step for side, step in zip(spec.shape[:1:-1], spec.strides[:1:-1], strict=True) if side > 1), 1)
    shape = spec.shape[0], 1, spec.shape[1], math.prod(spec.shape[2:])
    return spec._replace(shape=shape, strides=(spec.strides[0], 0, spec.strides[1], step))


@functools.lru_cache(maxsize=1024)
def plan(problem: Forward | Backward, specs: tuple[Any, ...], card: Card, path: str | None) -> Program:
    """Sizes that are on the GPU come last."""
    count = 3 if isinstance(problem, Forward) else 6
    rows = *map(_as_row, specs[:count]), *(spec._replace(dtype="float64") for spec in specs[count:])  # as wide as int64
    if isinstance(problem, Forward):
        return dcn.plan(problem._replace(output=_as_row(problem.output)), rows, card, path)
    return dcn.plan(problem._replace(outputs=Operands(*map(_as_row, problem.outputs))), rows, card, path)
