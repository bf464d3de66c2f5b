"""Plans layers: joins their calls' programs into one, and takes out the packing of weights, which is done once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numbadcn._geometry import round_up
from numbadcn._network import Call, Fork, Network, Place, Stored
from numbadcn._waiting import imported
from numbadcn.cuda.runtime.program import FIRST_OPERAND, OUTPUT, SCRATCH, Card, Launch, Pointer, Program, Resident, View


def plan(problem: Network, specs: tuple[Any, ...], card: Card, path: str | None) -> Program:
    """A network's buffers are numbered as a program's are. Its arena starts the scratch."""
    if (card, path) not in problem.programs:
        joiner = _Joiner(card, path, FIRST_OPERAND + len(specs) + problem.tables)
        steps, scratch_bytes = joiner.join(problem.steps, round_up(problem.arena_bytes, 256))
        paths = "+".join(sorted({each.path for each in joiner.programs}))
        instruction = next((each.instruction for each in joiner.programs if each.instruction), None)
        problem.programs[card, path] = Program(paths, instruction, steps, scratch_bytes, residents=joiner.residents)
    return problem.programs[card, path]


def _moved(value: Any, move: Callable[[Pointer], Pointer]) -> Any:
    """A step, or an argument, with other pointers."""
    if isinstance(value, Pointer):
        return move(value)
    if isinstance(value, View):
        return replace(value, start=move(value.start))
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_moved(member, move) for member in value)
    return value


class _Joiner:
    def __init__(self, card: Card, path: str | None, first_resident: int) -> None:
        self._card, self._path, self._first_resident = card, path, first_resident
        self.residents: list[Resident] = []
        self.programs: list[Program] = []

    def join(self, steps: Sequence[Call | Fork], scratch_at: int) -> tuple[list[Any], int]:
        """The launches, and where their scratch ends. Calls reuse it, but branches may run together."""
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
                specs = tuple(operand and operand.spec for operand in step.operands)
                family = imported(f"numbadcn.cuda.plans.{step.family}")
                self.programs.append(program := family.plan(step.problem, specs, self._card, self._path))
                launches += self._relocated(program, step, scratch_at)
                end = scratch_at + program.scratch_bytes
            most = max(most, end)
        return launches, most

    def _resident(self, resident: Resident) -> Pointer:
        if resident not in self.residents:
            self.residents.append(resident)
        return Pointer(self._first_resident + self.residents.index(resident))

    def _relocated(self, program: Program, call: Call, scratch_at: int) -> list[Any]:
        buffers = [call.output, Pointer(SCRATCH, scratch_at), *call.operands, *map(Pointer, call.tables)]
        packed = Pointer(SCRATCH)

        def move(pointer: Pointer) -> Pointer:
            if pointer.packed:
                return packed
            start: Any = buffers[pointer.buffer]
            if isinstance(start, Place):
                start = Pointer(start.buffer, start.offset_bytes)
            return (self._resident(Resident(start)) if isinstance(start, Stored) else start) + pointer.offset_bytes

        launches = []
        for step in program.steps:
            if isinstance(step, Launch) and step.packs:
                packed = self._resident(Resident(call.weight, _alone(step), step.packs))
            else:
                launches.append(_moved(step, move))
        return launches


def _alone(packing: Launch) -> Launch:
    """A packing as a program of its own, from its first operand to its output."""
    return _moved(packing, lambda at: Pointer(OUTPUT) if at.packed else Pointer(FIRST_OPERAND, at.offset_bytes))
