"""Runs a block's threads as greenlets, which switch only where they must wait for one another."""

from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from greenlet import greenlet

from numbadcn.cuda.emulator.memory import POISON, Memory

Extent = SimpleNamespace  # with an x, a y and a z, as `cuda.blockDim` has
_SHARED_START = 16  # aligned no better than a GPU promises


class Groups:
    """Holds a thread's asynchronous work of one kind, in the groups that it has committed and then the open one."""

    def __init__(self) -> None:
        self._groups: list[list[Callable[[], None]]] = [[]]

    def issue(self, work: Callable[[], None]) -> None:
        self._groups[-1].append(work)

    def commit(self) -> None:
        self._groups.append([])

    def retire(self, pending: int) -> list[Callable[[], None]]:
        """Remove and return the work of all but the `pending` latest committed groups."""
        due, self._groups = self._groups[: -pending - 1], self._groups[-pending - 1 :]
        return [work for group in due for work in group]


class Thread(greenlet):
    """Runs one thread of a block, and holds what an instruction's twin sees of it."""

    def __init__(self, block: "Block", number: int, body: Callable[[], None]) -> None:
        super().__init__(body)
        self.block, self.warp, self.lane = block, number // 32, number % 32
        self.index = SimpleNamespace(x=number % block.size.x, y=number // block.size.x, z=0)
        self.memory, self.shared, self.bulk_copies = block.memory, block.shared, block.bulk_copies
        self.copies, self.products = Groups(), Groups()

    def meet_warp(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Wait for the whole warp; every lane gets `combine` of the lanes' values."""
        return self.block.meet(self, self.warp, 32, value, combine)

    def meet_warpgroup(self) -> None:
        self.block.meet(self, ("warpgroup", self.warp // 4), 128, None, len)

    def meet_block(self) -> None:
        self.block.meet(self, "block", self.block.size.x * self.block.size.y, None, len)

    def pause(self) -> None:
        """Let the others run, in a loop that polls."""
        self.block.polls += 1
        if self.block.polls > 10**5:
            raise RuntimeError("deadlock: threads poll for something that never happens")
        self.block.ready.appendleft(self)
        self.block.scheduler.switch()

    def start_copy(self, target_smem: int, source: int, nbytes: int) -> Callable[[], None]:
        target, data = self.shared.view(target_smem, nbytes), self.memory.view(source, nbytes)
        target[:] = POISON
        return lambda: np.copyto(target, data)


class Block:
    def __init__(self, memory: Memory, shared_bytes: int, index: Extent, size: Extent, grid: Extent) -> None:
        self.memory, self.index, self.size, self.grid = memory, index, size, grid
        self.shared = Memory([(_SHARED_START, np.full(shared_bytes, POISON, np.uint8))])
        self.arrays: dict[int, np.ndarray] = {}  # static shared memory
        self.bulk_copies: dict[int, Callable[[], None]] = {}
        self.scheduler = greenlet.getcurrent()
        self.ready: deque[Thread] = deque()
        self.polls = 0
        self._meetings: dict[Any, SimpleNamespace] = {}

    def meet(self, thread: Thread, key: Any, count: int, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        if key not in self._meetings:
            self._meetings[key] = SimpleNamespace(threads=[], values=[None] * 32)
        meeting = self._meetings[key]
        meeting.values[thread.lane] = value
        if len(meeting.threads) + 1 < count:
            meeting.threads.append(thread)
            self.scheduler.switch()
        else:
            del self._meetings[key]
            meeting.result, self.polls = combine(meeting.values), 0
            self.ready.extend(meeting.threads)
        return meeting.result

    def run(self, body: Callable[[], None]) -> None:
        """Run `body` in each thread. The last to wake runs first, so a warp gets as far ahead as the kernel lets it."""
        self.ready.extend(Thread(self, number, body) for number in reversed(range(self.size.x * self.size.y)))
        while self.ready:
            self.ready.pop().switch()
        if self._meetings:
            raise RuntimeError("deadlock: threads wait for others that have left")
        if self.bulk_copies:
            raise RuntimeError("the block ended with a copy into its shared memory under way")
