"""Turns a problem into a `Program`, the launches that solve it on a card. No GPU is needed for that.

Most of a layer's kernels follow from its weights, types, layouts and options. Wherever the input's size has a say too,
a planner asks `Card.select`, naming all that it might have chosen. That is how `candidates` can list a layer's kernels.
A planner may be given the `Size`s of `core.formulas` for numbers, so that its plan can be bound to other sizes.
"""

from collections.abc import Hashable, Iterator
from typing import cast

from numbadcn.core.specs import Spec
from numbadcn.core.waiting import imported
from numbadcn.cuda.runtime.program import Build, Card, Choice, Program
from numbadcn.problems import Operands, Problem

Choices = dict[tuple[str, tuple[Hashable, ...]], Hashable]  # the answer to each `select`, by its name and options


def plan(problem: Problem, specs: Operands[Spec], card: Card, path: str | None = None) -> Program:
    """Return the program for a problem whose operands have these `specs`, on the `path` if one is named."""
    return imported(f"{__name__}.{problem.family}").plan(problem, specs, card, path)


class _Steered(Card):
    """This card gives the `forced` answers in place of the planners' own, and notes every answer in `made`."""

    forced: Choices
    made: Choices

    def select(self, name: str, best: Choice, options: tuple[Hashable, ...] = (False, True)) -> Choice:
        answer = self.forced.get(key := (name, options), best)
        self.made[key] = answer if self.made.get(key, answer) == answer else None  # two parts of a plan may disagree
        return cast(Choice, answer)


def steered(problem: Problem, specs: Operands[Spec], card: Card, forced: Choices) -> tuple[Program, Choices]:
    """Plan with some choices forced, and return the program and all its choices. It may not be fit to run."""
    steering = _Steered(*card)
    steering.forced, steering.made = forced, {}
    return plan(problem, specs, steering), steering.made


def candidates(problem: Problem, specs: Operands[Spec], card: Card) -> Iterator[Build]:
    """Yield every kernel that the same layer can need at any size of input, beginning with those for this size.

    Each choice is changed in turn, and a plan that shows a new kernel or a new choice is varied further. Left out are
    kernels that only extreme sizes need: a side of a few pixels, or an item too large for the limit on scratch.
    """
    queue, found, asked = [Choices()], set[Build](), set[Hashable]()
    for forced in queue:  # which grows
        program, made = steered(problem, specs, card, forced)
        new = [build for build in dict.fromkeys(program.builds(card)) if build not in found]
        if new or not asked.issuperset(made):
            changes = ({key: option} for key in made if key not in forced for option in key[1] if option != made[key])
            queue += [wider for change in changes if (wider := forced | change) not in queue]
            found.update(new)
            asked.update(made)
            yield from new
