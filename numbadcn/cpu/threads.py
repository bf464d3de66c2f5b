"""Shares tasks among threads.

Kernels release the GIL and run on a pool. Numba's `prange` would not do: under OpenMP it kills a
forked child, and under its fallback it aborts when a second thread calls it.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from numbadcn._geometry import ceil_div
from numbadcn._settings import get_num_threads

# Costs are in multiply-adds.
_THREAD_COST = 2e7  # the least work that is worth waking a thread for
_MOST_TASK = 2e9  # a task is soon over, so that Ctrl-C is heard

_pool: ThreadPoolExecutor


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(max_workers=1024, thread_name_prefix="numbadcn")  # made as they are needed


_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)  # an inherited pool has no threads


def _outlast(tasks: list[Future[None]]) -> None:
    """Wait even through Ctrl-C: kernels hold bare addresses of arrays that only the caller keeps alive."""
    try:
        wait(tasks)
    except KeyboardInterrupt:
        _outlast(tasks)
        raise


def spread(
    count: int, cost: float, make_worker: Callable[[], Callable[[int, int], None]], most_threads: int = 1024
) -> None:
    """Do `count` units of work of `cost` each. Every thread calls its own `make_worker()(first, stop)`."""
    threads = max(min(get_num_threads(), most_threads, int(count * cost / _THREAD_COST)), 1)
    even = ceil_div(count, 2 * threads) if threads > 1 else count
    size = max(min(even, int(_MOST_TASK / cost)), 1)
    if threads == 1:
        alone = make_worker()
        for start in range(0, count, size):
            alone(start, min(start + size, count))
        return
    starts, lock, stop = iter(range(0, count, size)), threading.Lock(), threading.Event()

    def work() -> None:
        try:
            worker = make_worker()
            while not stop.is_set():
                with lock:
                    first = next(starts, None)
                if first is None:
                    break
                worker(first, min(first + size, count))
        finally:
            stop.set()  # every task is taken, or something failed

    others = []
    try:
        for _ in range(min(threads, ceil_div(count, size)) - 1):
            others.append(_pool.submit(work))
        work()
    finally:
        stop.set()
        _outlast(others)
    for other in others:
        other.result()
