"""Shares a kernel's tasks among threads.

A caller posts a job on a queue, and it and the workers take its tasks, all without the GIL. A worker
watches the queue for a fraction of a millisecond before it sleeps: waking it costs more than a small layer,
but a longer watch would keep PyTorch's threads, which run the layers between ours, off the cores.
Workers never run Python, not even to sleep: they would hold up the caller by queuing for the GIL.
Numba's `prange` would not do: under OpenMP it kills a forked child, and under its fallback it aborts
when a second thread calls it.
"""

import atexit
import ctypes
import functools
import hashlib
import os
import threading
import time
from collections.abc import Callable
from types import FunctionType
from typing import Any

from numba import typeof, types
from numba.core.compiler_lock import global_compiler_lock

from numbadcn._geometry import ceil_div, round_up
from numbadcn._jit import compiled
from numbadcn._settings import get_num_threads
from numbadcn._sources import source_digest
from numbadcn.cpu.runtime import atomics
from numbadcn.cpu.runtime.memory import aligned
from numbadcn.cpu.runtime.vectors import Value, helper, pointer

# Costs are in multiply-adds.
COPY_COST = 30  # of one element
_THREAD_COST = 1e6  # the least work that is worth a thread
MOST_COST = 2e9  # of a thread's share of a job, so that Ctrl-C is soon heard
_SCRATCH_BYTES = 128 * 2**20  # of all threads together
_KEPT_BYTES = 16 * 2**20  # of scratch that is kept for the next job
_SPINS = 5_000 if atomics.HAS_PAUSE else 125_000
_MOST_THREADS = 1024

# The queue's cache lines. A ticket is the job's threads, times 2**32, plus the tasks left to take.
# A thread's slot is a word: the lock that it sleeps on, or 0 while it is awake.
_TICKET, _DONE, _JOB, _WORKERS, _LOCKS = 0, 64, 128, 192, 256

_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


@helper
def _take_tasks(queue: Value, number: Value) -> Value:
    """As thread `number`. The job cannot change between the taking of a task and its being done."""
    worked, job = False, pointer(queue, queue + _JOB)
    while True:
        ticket = atomics.load(queue + _TICKET)
        left = ticket & 0xFFFFFFFF
        if not left or number >= ticket >> 32:
            return worked
        if atomics.swap_if(queue + _TICKET, ticket, ticket - 1) == ticket:
            task, arguments, scratch, scratch_bytes, first, count = job[0], job[1], job[2], job[3], job[4], job[5]
            turn, stretch = divmod(job[6] - left, ticket >> 32)  # threads work far apart, and so on their own pages
            share = stretch * (job[6] // (ticket >> 32)) + turn
            start, stop = first + count * share // job[6], first + count * (share + 1) // job[6]
            if start < stop:
                atomics.call_task(task, arguments, scratch + number * scratch_bytes, start, stop)
            atomics.add(queue + _DONE, 1)
            worked = True


def _work(queue: Value) -> None:
    """Never returns. A job that comes just as the worker lies down is left to the others."""
    number, lock = atomics.add(queue + _WORKERS, 1) + 1, atomics.new_lock()
    while lock:
        atomics.acquire(lock)
        idle = 0
        while idle < _SPINS:
            idle = 0 if _take_tasks(queue, number) else idle + 1
            atomics.pause(idle)
        atomics.add(queue + _LOCKS + 8 * number, lock)


@helper
def _wake(queue: Value, threads: Value) -> None:
    for slot in range(queue + _LOCKS + 8, queue + _LOCKS + 8 * threads, 8):
        lock = atomics.load(slot)
        if lock:
            atomics.add(slot, -lock)
            atomics.release(lock)


def _run(
    body: Value,
    arguments: Value,
    queue: Value,
    threads: Value,
    scratch: Value,
    nbytes: Value,
    first: Value,
    count: Value,
) -> None:
    task, held = atomics.make_task(body, arguments)
    if threads == 1:
        atomics.call_task(task, held, scratch, first, first + count)
        return
    job, tasks = pointer(queue, queue + _JOB), threads * min(-(-count // threads), 16)
    job[0], job[1], job[2], job[3], job[4], job[5], job[6] = task, held, scratch, nbytes, first, count, tasks
    pointer(queue, queue + _DONE)[0] = 0
    atomics.add(queue + _TICKET, (threads << 32) + tasks - atomics.load(queue + _TICKET))
    _wake(queue, threads)
    _take_tasks(queue, 0)
    while atomics.load(queue + _DONE) < tasks:
        atomics.pause(tasks)


def _compiled(function: Any, *kinds: Any, for_c: bool = False) -> Any:
    """Each signature gets its own name in Numba's cache: processes that add to one name can mix up its files."""
    copy = FunctionType(function.__code__, function.__globals__)
    copy.__qualname__ += "_" + hashlib.sha256(f"{source_digest('cpu')} {kinds}".encode()).hexdigest()[:16]
    return compiled(copy, kinds, error_model="numpy", no_cfunc_wrapper=not for_c, _nrt=False)


@functools.cache
def _worker() -> Any:
    return _compiled(_work, types.int64, for_c=True)


class _Pool:
    def __init__(self) -> None:
        self.lock, self._queue, self._scratch = threading.Lock(), aligned(_LOCKS + 8 * _MOST_THREADS), aligned(0)
        self._queue[:] = 0
        self.queue, self._threads = self._queue.ctypes.data, 1

    def scratch(self, nbytes: int) -> Any:
        if len(self._scratch) < nbytes <= _KEPT_BYTES:
            self._scratch = aligned(nbytes)
        return self._scratch if nbytes <= _KEPT_BYTES else aligned(nbytes)

    def grow(self, threads: int) -> None:
        """Start workers until, with the caller, there are so many `threads`, or the system refuses."""
        while self._threads < threads:
            address = _worker().library.get_pointer_to_function(_worker().fndesc.llvm_cfunc_wrapper_name)
            if _start_thread(address, self.queue) == -1:
                return
            self._threads += 1

    def asleep(self) -> bool:
        return bool(self._queue[_LOCKS:].view("int64")[1 : self._threads].all())

    def settle(self) -> None:
        """Give workers time to stop running compiled code before the interpreter ends."""
        deadline = time.monotonic() + 1
        while not self.asleep() and time.monotonic() < deadline:
            time.sleep(0.001)


def _new_pool() -> None:
    global _pool
    _pool = _Pool()


_pool = _Pool()
atexit.register(lambda: _pool.settle())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)  # an inherited pool has no threads


def threads_for(cost: float) -> int:
    return max(min(get_num_threads(), int(cost / _THREAD_COST)), 1)


@functools.cache
def _runner(kinds: Any) -> Any:
    return _compiled(_run, types.int64, kinds, *[types.int64] * 6)


class _Build:
    """A kernel for one signature. Kernels with the same signature share the code that posts their jobs."""

    def __init__(self, body: Callable[..., None], kinds: Any) -> None:
        self._kinds, self._body = kinds, _compiled(body, *kinds, *[types.int64] * 3)
        self.address: int = self._body.library.get_pointer_to_function(self._body.fndesc.llvm_func_name)
        self._entry: Callable[..., None] | None = None

    @property
    def entry(self) -> Callable[..., None]:
        if self._entry is None:
            with global_compiler_lock:
                self._entry = functools.partial(_runner(self._kinds).entry_point, self.address)
        return self._entry


class Kernel:
    """Decorates `body(*arguments, scratch, first, stop)`, which does some units of work with a thread's scratch.

    The types of the arguments must follow from those of the first two. Numba's dispatcher would work
    them out on every call, which takes longer than many a job.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._builds: dict[tuple[type, type], _Build] = {}

    def _build(self, arguments: Any) -> _Build:
        if (key := (type(arguments[0]), type(arguments[1]))) not in self._builds:
            with global_compiler_lock:  # threads that come together compile once
                self._builds[key] = self._builds.get(key) or _Build(self._body, typeof(arguments))
        return self._builds[key]

    def address(self, arguments: Any) -> int:
        """Of the body for such `arguments`, as `atomics.make_task` takes it."""
        return self._build(arguments).address

    def parallel_for(
        self, arguments: Any, units: int, cost: float, scratch_bytes: int = 0, most_threads: int = _MOST_THREADS
    ) -> None:
        """Do `units` of work, of `cost` each. While the workers serve another caller, this one works alone."""
        if not units:
            return
        entry, pool, nbytes = self._build(arguments).entry, _pool, round_up(scratch_bytes, 64)
        threads = min(threads_for(units * cost), most_threads, units, max(_SCRATCH_BYTES // (nbytes or 1), 1))
        step = ceil_div(units, ceil_div(units, threads * max(int(MOST_COST / cost), 1)))
        for first in range(0, units, step):
            if pool.lock.locked():
                scratch = aligned(nbytes)
                entry(arguments, 0, 1, scratch.ctypes.data, 0, first, min(step, units - first))
                continue
            with pool.lock:
                scratch = pool.scratch(threads * nbytes)
                pool.grow(threads)
                entry(arguments, pool.queue, threads, scratch.ctypes.data, nbytes, first, min(step, units - first))
