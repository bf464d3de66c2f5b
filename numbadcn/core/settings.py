"""The two defaults that a user can change: the backend and the number of CPU threads."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from numbadcn.core.geometry import whole_number

BACKENDS = (None, "cpu", "cuda", "reference", "emulator")

_process_backend: str | None = None
_block_backend: ContextVar[str | None] = ContextVar("numbadcn_backend")
_threads: int | None = None
framework_threads = ContextVar("numbadcn_threads", default=0)  # PyTorch's count, which stands for OpenMP's in its calls
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def one_of(name: str, value: str | None, choices: tuple[str | None, ...]) -> str | None:
    """Return `value`, or raise an error that lists the `choices` for the argument `name`."""
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
    return value


def get_backend() -> str | None:
    """The backend of calls that name none. `None` means that work runs where the arrays are."""
    return _block_backend.get(_process_backend)


def set_backend(backend: str | None) -> None:
    """Set the default backend of the process, such as a whole notebook. `None` undoes it."""
    global _process_backend
    _process_backend = one_of("backend", backend, BACKENDS)


@contextlib.contextmanager
def use_backend(backend: str | None) -> Iterator[None]:
    """Set the default backend inside a `with` block, for this thread alone."""
    token = _block_backend.set(one_of("backend", backend, BACKENDS))
    try:
        yield
    finally:
        _block_backend.reset(token)


def _cpu_quota() -> float:
    """In cores: the least that this process's control group or one above it allows, as a container's does."""
    quotas = [math.inf]
    with contextlib.suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # versions 1 and 2
            for folder in (Path(group[1:]), *Path(group[1:]).parents):
                with contextlib.suppress(OSError, ValueError):
                    limit, period = " ".join(
                        (_GROUPS / controllers / folder / name).read_text() for name in names
                    ).split()
                    quotas += [int(limit) / int(period)] * (int(limit) > 0)
    return min(quotas)


_known_quota = functools.cache(_cpu_quota)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, _known_quota()))


def _thread_limit(variable: str) -> float:
    first = os.environ.get(variable, "").partition(",")[0].strip()  # OpenMP has a count for each level of nesting
    return int(first) or math.inf if first.isdecimal() else math.inf


def get_num_threads() -> int:
    """The number of threads that the `cpu` backend may use."""
    if _threads is not None:
        return _threads
    openmp = framework_threads.get() or _thread_limit("OMP_NUM_THREADS")
    return int(min(usable_cores(), openmp, _thread_limit("NUMBA_NUM_THREADS")))


def set_num_threads(threads: int | None) -> None:
    """Set the number of threads of the `cpu` backend.

    `None` means the process's cores, within its CPU quota, `OMP_NUM_THREADS` and `NUMBA_NUM_THREADS`.
    """
    global _threads
    _threads = None if threads is None else whole_number("threads", threads, least=1)
