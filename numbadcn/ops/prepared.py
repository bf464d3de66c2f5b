"""Holds a checked call without its arrays, so that it can run on any arrays of the same specs."""

import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from numbadcn.core.arrays import Library, Native, library_of
from numbadcn.core.arrays.base import CallbackLibrary, GpuLibrary
from numbadcn.core.specs import Spec
from numbadcn.core.tables import Table
from numbadcn.core.waiting import imported
from numbadcn.ops.backends import PLANNING
from numbadcn.ops.parameters import Spread
from numbadcn.ops.passes import Pass, Task
from numbadcn.problems import Backward, Operands, Predicted
from numbadcn.problems.warping import Warp

if TYPE_CHECKING:
    from numbadcn.cuda.runtime.driver import Gpu
    from numbadcn.cuda.runtime.program import Build, Card, Program

Pick = Callable[[list[int]], tuple[int, ...]]  # takes all of a pass's addresses, and returns one program's
_TABLES = "table", "output_table"


@dataclass(frozen=True)
class Route:
    """A route says how a call would run. The fields after `backend` are `None` except on the GPU and its emulator."""

    backend: str
    path: str | None = None  # "fused", "staged", "direct" or "explicit"; several are joined by "+"
    instruction: str | None = None  # "wgmma" or "mma", on the fused path
    scratch_bytes: int | None = None  # device memory beyond the result, repacked operands included


class _Planned(NamedTuple):
    """A pass that is planned for one card has a program for each task, and they share their scratch."""

    programs: list[tuple["Program", Pick]]
    scratch_bytes: int


def _has_several_outputs(task: Task) -> bool:
    return isinstance(task.problem, Backward | Predicted | Warp)


def _as_seen(array: np.ndarray, spec: Spec) -> np.ndarray:
    """Return a host array in the shape that the kernels see."""
    if array.shape == spec.shape:
        return array
    if array.size == math.prod(spec.shape):
        return array.reshape(spec.shape)
    return np.broadcast_to(array.reshape(*array.shape[:2], *spec.shape[2:]), spec.shape)


@dataclass(eq=False)
class Prepared:
    """A prepared pass of an operation is for known specs. It can run, give its route, or list its kernels.

    Arrays go in and come out in dicts, under the names of `Operands`.

    Attributes:
        seen: The spec of each array that it takes, in the shape that the kernels see.
        outputs: The spec of each array that the kernels write, as it is to be allocated.
        results: The spec of each array that comes out. It differs only for a gradient that is summed afterwards.
        spread: Says how the kernels see the rule's parameter, if there is one.
        reads: The names of the arrays that it takes, in order.
        on_planning: Is called with the card, when the pass is first planned in order to run.
    """

    work: Pass
    libraries: dict[str, Library]
    seen: Operands[Spec]
    outputs: dict[str, Spec]
    results: dict[str, Spec]
    backend: str
    path: str | None
    spread: Spread | None = None
    _planned: dict["Card", _Planned] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tasks, self.device, self.reads = self.work.tasks, self.seen.input.device, tuple(self.libraries)
        self.on_planning: Callable[[Card], None] | None = None
        self.derived: dict[str, object] = {}  # what a binding makes of it, such as a compiled function
        self._host_plan: weakref.ref[Callable[..., None]] | None = None
        self._programs: dict[Card, list[Program]] = {}
        library = self._library = self.libraries["input"]
        self._gpu_library = library if self.backend == "cuda" and isinstance(library, GpuLibrary) else None
        self._callback_library = library if isinstance(library, CallbackLibrary) else None
        self._has_one_stream = {*self.libraries.values()} == {library} and not getattr(library, "arrays_own_streams", 1)

    def _specs_of(self, task: Task) -> Operands[Spec]:
        return Operands(**{place: getattr(self.seen, name) for place, name in task.reads.items()})

    def _path_of(self, task: Task) -> str | None:
        """Return a task's forced path. The plain convolution that gives a gradient chooses its own."""
        return None if task.problem.family == "grid" and self.seen.grad else self.path

    def _gpu(self) -> "Gpu":
        return imported("numbadcn.cuda.runtime.driver").gpu(self.device)

    def programs(self, card: "Card") -> list["Program"]:
        """Return each task's program for a card. They are planned once."""
        if card not in self._programs:
            plan = imported("numbadcn.cuda.plans").plan
            self._programs[card] = [
                plan(task.problem, self._specs_of(task), card, self._path_of(task)) for task in self.tasks
            ]
        return self._programs[card]

    def candidates(self, card: "Card") -> Iterator["Build"]:
        """Yield every kernel that the same layer can need on a card, whatever the size of its input."""
        for task in self.tasks:
            yield from imported("numbadcn.cuda.plans").candidates(task.problem, self._specs_of(task), card)

    def route(self) -> Route:
        if self.backend not in PLANNING:
            return Route(self.backend)
        is_real = self.backend == "cuda"
        programs = self.programs(self._gpu().card if is_real else imported("numbadcn.cuda.emulator.backend").CARD)
        paths = "+".join(sorted({program.path for program in programs}))
        instruction = next((program.instruction for program in programs if program.instruction), None)
        return Route(self.backend, paths, instruction, max(program.scratch_bytes for program in programs))

    def run(self, given: dict[str, Native], tables: dict[str, Table]) -> dict[str, Native]:
        """Return new arrays of the input's kind, where the input is."""
        library = self._library
        read = given | {"parameter": self.spread.readable(given["parameter"])} if self.spread else given
        if self._gpu_library:
            outputs = self._run_beside(given["input"], self._gpu_library, read, tables)
        elif self._callback_library:
            outputs = self._callback_library.run(self, read, tables)
        else:
            outputs = self._run_by_way_of_the_host(library, read, tables)
        for name, finish in self.work.finishes.items():
            outputs[name] = finish(library, outputs[name], given)
        return outputs

    def _run_by_way_of_the_host(
        self, library: Library, given: dict[str, Native], tables: dict[str, Table]
    ) -> dict[str, Native]:
        if self.device is not None:
            hosted = {name: spec.empty() for name, spec in self.outputs.items()}
            self.run_on_host(self._borrowed(given, tables), hosted)
            return {name: library.from_numpy(array, self.device) for name, array in hosted.items()}
        outputs = {name: library.new_on_host(spec) for name, spec in self.outputs.items()}
        if not self._run_by_addresses(given, outputs):
            self.run_on_host(self._borrowed(given, tables), self._borrowed(outputs, {}))
        return outputs

    def _borrowed(self, arrays: dict[str, Native], tables: dict[str, Table]) -> dict[str, np.ndarray]:
        borrowed = {name: library_of(name, array).borrow(array) for name, array in arrays.items()}
        return borrowed | {name: table.host for name, table in tables.items()}

    def _run_by_addresses(self, given: dict[str, Native], outputs: dict[str, Native]) -> bool:
        """Fill the `outputs` from a plan that is made once, and return whether the pass and the arrays allow that.

        The CPU has such a plan for a `Warp`, whose work on a small image takes less time than describing its arrays.
        """
        if self.backend != "cpu" or not isinstance((task := self.tasks[0]).problem, Warp):
            return False
        addresses = [self.libraries[name].host_address(given[name]) for name in task.reads.values()]
        addresses += [self._library.host_address(outputs[name]) for name in task.writes.values()]
        if None in addresses:
            return False
        if not (plan := self._host_plan and self._host_plan()):
            reads = tuple((place, getattr(self.seen, name)) for place, name in task.reads.items())
            writes = tuple((place, getattr(self.work.outputs, name)) for place, name in task.writes.items())
            plan = imported("numbadcn.cpu.warping").plan_of(task.problem, reads, writes)
            self._host_plan = weakref.ref(plan)  # the backend keeps only so many, as each holds its rule's code
        plan(addresses)
        return True

    def _on_host(self, name: str, arrays: dict[str, np.ndarray], seen: Operands[Spec]) -> np.ndarray:
        if self.spread and name == "parameter":
            return self.spread.on_host(arrays[name])
        return _as_seen(arrays[name], getattr(seen, name))

    def run_on_host(self, given: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> None:
        """Fill the caller's `outputs`. `given` also has any tables."""
        tables = {name: given[name] for name in _TABLES if name in given}
        for task in self.tasks:
            read = {place: self._on_host(name, given, self.seen) for place, name in task.reads.items()}
            written = {place: self._on_host(name, outputs, self.work.outputs) for place, name in task.writes.items()}
            result = Operands(**written) if _has_several_outputs(task) else written["result"]
            if self.backend == "emulator":
                emulator = imported("numbadcn.cuda.emulator.backend")
                emulator.run(task.problem, result, Operands(**read, **tables), self._path_of(task))
            elif isinstance(result, Operands) or result.size:
                backend = "reference" if self.backend == "reference" else "cpu"
                imported(f"numbadcn.{backend}.{task.problem.family}").run(
                    task.problem, result, Operands(**read, **tables)
                )

    def _run_beside(
        self, like: Native, library: GpuLibrary, given: dict[str, Native], tables: dict[str, Table]
    ) -> dict[str, Native]:
        # The outputs come first, as planning a call whose result is far too large would take hours.
        gpu, outputs = self._gpu(), {}
        for name, spec in self.outputs.items():
            outputs[name] = library.empty(like, spec)
        planned = self._planned.get(gpu.card) or self._plan(gpu.card)
        if not planned.programs:
            return outputs
        if self._has_one_stream:
            addresses = [*map(library.address, (*given.values(), *outputs.values()))]
            streams = [library.stream(like, gpu.number)]
        else:
            owned = list(zip(cast(Iterable[GpuLibrary], self.libraries.values()), given.values(), strict=True))
            addresses = [*(owner.address(array) for owner, array in owned), *map(library.address, outputs.values())]
            streams = [library.stream(like, gpu.number), *(owner.stream(array, gpu.number) for owner, array in owned)]
        for table in tables.values():
            addresses.append(table.address(library, gpu.number))
        scratch, _owner = library.scratch(like, planned.scratch_bytes)
        first, residents = planned.programs[0][0], ()
        if first.residents:
            residents = tuple(imported("numbadcn.cuda.runtime.residents").addresses(first, gpu, library, like))
        self.run_on_gpu(gpu, addresses, scratch, streams, residents)
        return outputs

    def scratch_bytes(self, card: "Card") -> int:
        return (self._planned.get(card) or self._plan(card)).scratch_bytes

    def run_on_gpu(
        self, gpu: "Gpu", arrays: list[int], scratch: int, streams: Sequence[int], residents: tuple[int, ...] = ()
    ) -> None:
        """Queue the pass on the first of the `streams`.

        `arrays` has the addresses of the `reads`, of the `outputs`, and then of any `table` and `output_table`.
        """
        for program, pick in (self._planned.get(gpu.card) or self._plan(gpu.card)).programs:
            kept = scratch + program.scratch_bytes - program.kept_bytes
            gpu.run(program, pick([0, scratch, kept, *arrays, 0, 0]) + residents, streams)

    def packed(self, card: "Card") -> "Prepared":
        """Plan the pass with its launches as plain numbers, which a formula makes again quickly, and return it."""
        self._programs[card] = [*map(imported("numbadcn.cuda.runtime.parameters").packed_program, self.programs(card))]
        self._plan(card)
        return self

    def _plan(self, card: "Card") -> _Planned:
        """Plan each task, and find where in the list of `run_on_gpu` each of its program's buffers will be."""
        reading = {name: place for place, name in enumerate(self.reads, 3)}
        writing = {name: place for place, name in enumerate(self.outputs, 3 + len(reading))}
        tables = {name: place for place, name in enumerate(_TABLES, 3 + len(reading) + len(writing))}
        programs, planned = self.programs(card), list[tuple["Program", Pick]]()
        for task, program in zip(self.tasks, programs, strict=True):
            reads = {place: reading[name] for place, name in task.reads.items()} | tables
            writes = {place: writing[name] for place, name in task.writes.items()}
            buffers = [2 if _has_several_outputs(task) else writes["result"], 1]
            buffers += [places.get(name, 0) for places in (reads, writes) for name in Operands._fields]
            planned += [(program, operator.itemgetter(*buffers))] * bool(program.steps)
        on_planning, self.on_planning = self.on_planning, None
        if on_planning:
            on_planning(card)
        return self._planned.setdefault(card, _Planned(planned, max(each.scratch_bytes for each in programs)))
