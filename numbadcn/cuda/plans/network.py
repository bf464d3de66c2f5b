"""Plans layers: joins their calls' programs into one, and takes out the packing of weights, which is done once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from numbadcn.core.geometry import round_up
from numbadcn.core.specs import Spec
from numbadcn.core.waiting import imported
from numbadcn.cuda.runtime.program import (
    FIRST_OPERAND,
    FIRST_RESIDENT,
    FIRST_WRITTEN,
    OUTPUT,
    SCRATCH,
    Card,
    Launch,
    Pointer,
    Program,
    Resident,
    View,
)
from numbadcn.problems import Operands
from numbadcn.problems.network import Call, Fork, Network, Place, Stored


def plan(problem: Network, specs: Operands[Spec], card: Card, path: str | None) -> Program:
    """Plan a network as one program. Its buffers are numbered as a program's are, and its arena starts the scratch."""
    joiner = _Joiner(card, path)
    steps, scratch_bytes = joiner.join(problem.steps, round_up(problem.arena_bytes, 256))
    paths = "+".join(sorted({each.path for each in joiner.programs}))
    instruction = next((each.instruction for each in joiner.programs if each.instruction), None)
    return Program(paths, instruction, steps, scratch_bytes, residents=list(joiner.residents))


def _moved(value: Any, move: Callable[[Pointer], Pointer]) -> Any:
    """Return a step, or an argument, with `move` applied to each of its pointers."""
    if isinstance(value, Pointer):
        return move(value)
    if isinstance(value, View):
        return replace(value, start=move(value.start))
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_moved(member, move) for member in value)
    return value


class _Joiner:
    def __init__(self, card: Card, path: str | None) -> None:
        self._card, self._path = card, path
        self.residents: dict[Resident, int] = {}  # each with its number
        self.programs: list[Program] = []

    def join(self, steps: Sequence[Call | Fork], scratch_at: int) -> tuple[list[Any], int]:
        """Return the steps' launches, and where their scratch ends. Calls share scratch, but branches do not."""
        launches: list[Any] = []
        most = scratch_at
        for step in steps:
            if isinstance(step, Fork):
                branches, end = [], scratch_at
                for branch in step.branches:
                    joined, end = self.join(branch, end)
                    branches.append(joined)
                launches.append(Fork(branches))
            else:
                specs: Operands[Spec] = Operands._make(getattr(operand, "spec", None) for operand in step.operands)
                family = imported(f"numbadcn.cuda.plans.{step.problem.family}")
                self.programs.append(program := family.plan(step.problem, specs, self._card, self._path))
                launches += self._relocated(program, step, scratch_at)
                end = scratch_at + program.scratch_bytes
            most = max(most, end)
        return launches, most

    def _resident(self, resident: Resident) -> Pointer:
        return Pointer(FIRST_RESIDENT + self.residents.setdefault(resident, len(self.residents)))

    def _start(self, buffer: int | Stored) -> Pointer:
        return self._resident(Resident(buffer)) if isinstance(buffer, Stored) else Pointer(buffer)

    def _relocated(self, program: Program, call: Call, scratch_at: int) -> list[Any]:
        buffers, packed = [call.output, Pointer(SCRATCH, scratch_at), *call.operands], Pointer(SCRATCH)

        def move(pointer: Pointer) -> Pointer:
            if pointer.packed:
                return packed
            start: Any = buffers[pointer.buffer] if pointer.buffer < FIRST_WRITTEN else call.output
            if isinstance(start, Place):
                return self._start(start.buffer) + (start.offset_bytes + pointer.offset_bytes)
            return (start if isinstance(start, Pointer) else self._start(start)) + pointer.offset_bytes

        launches = []
        for step in program.steps:
            if isinstance(step, Launch) and step.packs:
                packed = self._resident(Resident(cast(Stored, call.operands.weight), _alone(step), step.packs))
            else:
                launches.append(_moved(step, move))
        return launches


def _alone(packing: Launch) -> Launch:
    """Return a packing launch that stands alone, reading its first operand and writing its output."""
    return _moved(packing, lambda at: Pointer(OUTPUT) if at.packed else Pointer(FIRST_OPERAND, at.offset_bytes))
