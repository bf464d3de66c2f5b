"""Turns a problem into a `Program`, the launches that solve it on a card. No GPU is needed for that."""

from collections.abc import Iterator

from numbadcn.core.specs import Spec
from numbadcn.core.waiting import imported
from numbadcn.cuda.runtime.program import Build, Card, Program
from numbadcn.problems import Operands, Problem


def plan(problem: Problem, specs: Operands[Spec], card: Card, path: str | None = None) -> Program:
    """Return the program for a problem whose operands have these `specs`, on the `path` if one is named."""
    return imported(f"{__name__}.{problem.family}").plan(problem, specs, card, path)


def candidates(problem: Problem, specs: Operands[Spec], card: Card) -> Iterator[Build]:
    """Yield every kernel that the same layer can need, whatever the size of its input."""
    return plan(problem, specs, card).builds(card)
