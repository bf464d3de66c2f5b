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
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from ctypes import c_int64
from typing import Any, NamedTuple

import numpy as np
from numba import typeof

from numbadcn.core.geometry import ceil_div, round_up
from numbadcn.core.settings import get_num_threads
from numbadcn.core.waiting import sheltered
from numbadcn.cpu.runtime import atomics
from numbadcn.cpu.runtime.compiler import compiled, helper, holder
from numbadcn.cpu.runtime.memory import aligned
from numbadcn.cpu.runtime.vectors import Value, call, pointer
from numbadcn.sampling.graph import leaves

# Costs are in multiply-adds.
COPY_COST = 30  # of one element
_THREAD_COST = 1e6  # the least work that is worth a thread
MOST_COST = 2e9  # of a thread's share of a job, so that Ctrl-C is soon heard
_SCRATCH_BYTES = 128 * 2**20  # of all threads together
_KEPT_BYTES = 16 * 2**20  # of scratch that is kept for the next job
_SPINS = 5_000 if atomics.HAS_PAUSE else 125_000
_MOST_THREADS = 1024

# The queue's cache lines. A ticket is the job's threads, times 2**32, plus the tasks left to take.
# From _LOCKS on, each worker has a word: the lock that it sleeps on, or 0 while it is awake.
_TICKET, _DONE, _JOB, _WORKERS, _LOCKS = 0, 64, 128, 192, 256

_put_word = struct.Struct("q").pack_into
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


class _Job(NamedTuple):
    body: int  # the addresses of a kernel and of its arguments
    held: int
    scratch: int
    scratch_bytes: int  # of each thread
    first: int  # of the units of work
    units: int
    tasks: int  # into which the units are cut
    float_mode: int  # the caller's, so that the result does not depend on which thread takes a task


@helper
def _take_tasks(queue: Value, number: Value) -> Value:
    """Do tasks as thread `number`, and return whether there were any. The job cannot change while a task is taken."""
    worked = False
    while True:
        ticket = atomics.load(queue + _TICKET)
        left = ticket & 0xFFFFFFFF
        if not left or number >= ticket >> 32:
            return worked
        if atomics.swap_if(queue + _TICKET, ticket, ticket - 1) == ticket:
            job, threads = pointer(_Job(0, 0, 0, 0, 0, 0, 0, 0), queue + _JOB)[0], ticket >> 32
            later, owner = divmod(job.tasks - left, threads)  # threads work far apart, and so on their own pages
            share = owner * (job.tasks // threads) + later
            start, stop = job.first + job.units * share // job.tasks, job.first + job.units * (share + 1) // job.tasks
            if start < stop:
                atomics.set_float_mode(job.float_mode)
                call(job.body, (job.held, job.scratch + number * job.scratch_bytes, start, stop))
            atomics.add(queue + _DONE, 1)
            worked = True


def _work(queue: Value) -> None:
    """Serve the queue for ever. A job that comes just as this worker goes to sleep is left to the others."""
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


def _post(
    body: Value, held: Value, queue: Value, threads: Value, scratch: Value, nbytes: Value, first: Value, count: Value
) -> None:
    """Post a job, help with it, and wait until it is done."""
    tasks = threads * min(-(-count // threads), 16)
    job = _Job(body, held, scratch, nbytes, first, count, tasks, atomics.float_mode())
    pointer(job, queue + _JOB)[0] = job
    pointer(queue, queue + _DONE)[0] = 0
    atomics.add(queue + _TICKET, (threads << 32) + tasks - atomics.load(queue + _TICKET))
    _wake(queue, threads)
    _take_tasks(queue, 0)
    while atomics.load(queue + _DONE) < tasks:
        atomics.pause(tasks)


@functools.cache
def _worker() -> int:
    return compiled(_work)


@functools.cache
def _poster() -> Any:
    return ctypes.CFUNCTYPE(None, c_int64, ctypes.c_char_p, *[c_int64] * 6)(compiled(_post))


class _Scratch(NamedTuple):
    """Scratch memory is kept with its address, as NumPy takes a microsecond to give that."""

    owner: np.ndarray
    address: int

    @classmethod
    def of(cls, nbytes: int) -> "_Scratch":
        return cls(owner := aligned(nbytes), owner.ctypes.data)


class _Pool:
    def __init__(self) -> None:
        self.lock, self._queue, self._scratch = threading.Lock(), aligned(_LOCKS + 8 * _MOST_THREADS), _Scratch.of(0)
        self._queue[:] = 0
        self.queue, self._threads = self._queue.ctypes.data, 1

    def scratch(self, nbytes: int) -> _Scratch:
        if len(self._scratch.owner) < nbytes <= _KEPT_BYTES:
            self._scratch = _Scratch.of(nbytes)
        return self._scratch if nbytes <= _KEPT_BYTES else _Scratch.of(nbytes)

    def grow(self, threads: int) -> None:
        """Start workers until, with the caller, there are so many `threads`, or the system refuses."""
        while self._threads < threads:
            if _start_thread(_worker(), self.queue) == -1:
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
    return min(get_num_threads(), most) if (most := int(cost / _THREAD_COST)) > 1 else 1


class _Build:
    """A build is a kernel compiled for one signature."""

    def __init__(self, body: Callable[..., None], kinds: Any) -> None:
        self.address, self.hold = compiled(body, kinds), holder(kinds)
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_char_p, c_int64, c_int64, c_int64)(self.address)

    def run(self, held: bytes, units: int, cost: float, scratch_bytes: int, most_threads: int = _MOST_THREADS) -> None:
        """Do `units` of work, of `cost` each. While the workers serve another caller, this one works alone."""
        pool, nbytes = _pool, round_up(scratch_bytes, 64)
        threads = min(threads_for(units * cost), most_threads, units, max(_SCRATCH_BYTES // (nbytes or 1), 1))
        step = ceil_div(units, ceil_div(units, threads * max(int(MOST_COST / cost), 1)))
        for first in range(0, units, step):
            count = min(step, units - first)
            if pool.lock.locked():
                scratch = _Scratch.of(nbytes)
                self.call(held, scratch.address, first, first + count)
                continue
            with pool.lock:
                scratch = pool.scratch(threads * nbytes)
                if threads == 1:
                    self.call(held, scratch.address, first, first + count)
                else:
                    pool.grow(threads)
                    _poster()(self.address, held, pool.queue, threads, scratch.address, nbytes, first, count)


class Relative(int):
    """A relative address is so many bytes into one of the arrays that a `Launch` is given, which has this number."""

    array: int

    @classmethod
    def to(cls, array: int, offset_bytes: int = 0) -> "Relative":
        (address := cls(offset_bytes)).array = array
        return address

    def __add__(self, offset_bytes: int) -> "Relative":
        return self.to(self.array, int(self) + offset_bytes)


class Launch:
    """A launch is a kernel's job with its arguments packed once. Each call fills in their `Relative` addresses."""

    def __init__(self, build: _Build, arguments: Value, units: int, cost: float, scratch_bytes: int) -> None:
        self._build, self._held, self._work = build, build.hold(arguments), (units, cost, scratch_bytes)
        self._numbers = [*leaves(arguments)]  # among them is any `Code`, which must outlive the launch
        self._blanks = [
            (8 * at, each.array, int(each)) for at, each in enumerate(self._numbers) if type(each) is Relative
        ]

    def __call__(self, addresses: Sequence[int]) -> None:
        held = bytearray(self._held)
        for place, array, offset_bytes in self._blanks:
            _put_word(held, place, addresses[array] + offset_bytes)
        self._build.run(bytes(held), *self._work)


class Kernel:
    """Decorates `body(*arguments, scratch, first, stop)`, which does some units of work with a thread's scratch.

    The arguments are numbers, or nested tuples of them. Their types must follow from those of the first two, as
    working them all out would take longer than many a job.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._builds: dict[tuple[type, type], _Build] = {}

    def _build(self, arguments: Any) -> _Build:
        if (key := (type(arguments[0]), type(arguments[1]))) not in self._builds:
            self._builds[key] = _Build(self._body, sheltered(lambda: typeof(arguments)))
        return self._builds[key]

    def address(self, arguments: Any) -> int:
        """Return the address of `f(hold(arguments), scratch, first, stop)`, for `vectors.call`."""
        return self._build(arguments).address

    def parallel_for(
        self, arguments: Any, units: int, cost: float, scratch_bytes: int = 0, most_threads: int = _MOST_THREADS
    ) -> None:
        """Do `units` of work, of `cost` each."""
        if units:
            build = self._build(arguments)
            build.run(build.hold(arguments), units, cost, scratch_bytes, most_threads)

    def launch(self, arguments: Value, units: int, cost: float, scratch_bytes: int = 0) -> Launch:
        """Return a job of one or more `units` that can be done many times, on the arrays at any addresses."""
        return Launch(self._build(arguments), arguments, units, cost, scratch_bytes)
