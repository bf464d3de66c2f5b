"""Writes down the calls that layers make for inputs of one shape, and places what passes between them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from numbadcn.core.geometry import round_up
from numbadcn.core.specs import Spec
from numbadcn.problems import Forward, Grid, Operands, Pooling
from numbadcn.problems.network import ARENA, Call, Fork, Place, Stored


class Tracer:
    def __init__(self, precision: str | None) -> None:
        self.precision = precision
        self.steps: list[Call | Fork] = []
        self.arena_bytes = self._used = 0

    def call(self, problem: Forward | Grid | Pooling, output: Place, **operands: Place | Stored | int | None) -> None:
        """Run `problem`, with `output` in place of the new array that it describes. `operands` are as in `Call`."""
        if output.spec.nbytes:
            self.steps.append(Call(problem._replace(output=output.spec), output, Operands(**operands)))  # type: ignore[arg-type]

    @contextlib.contextmanager
    def room(self, nbytes: int) -> Iterator[Callable[[Spec], Place]]:
        """Reserve part of the arena until the block ends, and yield the function that places an array there."""
        start = self._used
        self._used += round_up(nbytes, 256)
        self.arena_bytes = max(self.arena_bytes, self._used)
        yield lambda spec: Place(ARENA, start, spec)
        self._used = start

    def fork(self, branches: Sequence[Callable[[], None]]) -> None:
        """Trace branches that may run side by side, and so share no room."""
        steps, start, most, traced = self.steps, self._used, self.arena_bytes, []
        self.arena_bytes = start
        for branch in branches:
            self.steps, self._used = [], self.arena_bytes
            branch()
            traced += [self.steps] if self.steps else []
        self.steps, self._used, self.arena_bytes = steps, start, max(most, self.arena_bytes)
        self.steps += [Fork(traced)] if traced else []
