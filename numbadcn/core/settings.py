"""Holds the two defaults that a user can change: the backend and the number of CPU threads."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from contextvars import ContextVar

from numbadcn.core.geometry import whole_number
from numbadcn.core.waiting import imported

BACKENDS = (None, "cpu", "cuda", "reference", "emulator")

_process_backend: str | None = None
_block_backend: ContextVar[str | None] = ContextVar("numbadcn_backend")
_threads: int | None = None
framework_threads = ContextVar("numbadcn_threads", default=0)  # PyTorch's count, which stands for OpenMP's in its calls


def one_of(name: str, value: str | None, choices: tuple[str | None, ...]) -> str | None:
    """Return `value`, or raise an error that lists the `choices` for the argument `name`."""
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
    return value


def get_backend() -> str | None:
    """Return the backend of calls that name none. `None` means that work runs where the arrays are.

    Examples:
        >>> print(nd.get_backend())
        None
    """
    return _block_backend.get(_process_backend)


def set_backend(backend: str | None) -> None:
    """Set the default backend of the process, such as a whole notebook. `None` undoes it.

    The `backend` is "cpu", "cuda", "reference" or "emulator".

    Examples:
        >>> nd.set_backend("reference")
        >>> nd.get_backend()
        'reference'
        >>> nd.set_backend(None)
    """
    global _process_backend
    _process_backend = one_of("backend", backend, BACKENDS)


@contextlib.contextmanager
def use_backend(backend: str | None) -> Iterator[None]:
    """Set the default backend inside a `with` block, for this thread alone.

    The `backend` is one of those that `set_backend` takes.

    Examples:
        >>> with nd.use_backend("reference"):
        ...     nd.get_backend()
        'reference'
    """
    token = _block_backend.set(one_of("backend", backend, BACKENDS))
    try:
        yield
    finally:
        _block_backend.reset(token)


@functools.cache
def usable_cores() -> int:
    """Return the cores that this process may use, by its affinity and its container's quota when first asked."""
    return imported("joblib").cpu_count()


if hasattr(os, "register_at_fork"):  # a child may be given cores of its own
    os.register_at_fork(after_in_child=usable_cores.cache_clear)


def _thread_limit(variable: str) -> float:
    first = os.environ.get(variable, "").partition(",")[0].strip()  # OpenMP has a count for each level of nesting
    return int(first) or math.inf if first.isdecimal() else math.inf


def get_num_threads() -> int:
    """Return the number of threads that the `cpu` backend may use.

    Examples:
        >>> nd.get_num_threads() >= 1
        True
    """
    if _threads is not None:
        return _threads
    openmp = framework_threads.get() or _thread_limit("OMP_NUM_THREADS")
    return int(min(usable_cores(), openmp, _thread_limit("NUMBA_NUM_THREADS")))


def set_num_threads(threads: int | None) -> None:
    """Set the number of `threads` of the `cpu` backend.

    `None` means the process's cores, within its CPU quota, `OMP_NUM_THREADS` and `NUMBA_NUM_THREADS`.

    Examples:
        >>> nd.set_num_threads(1)
        >>> nd.get_num_threads()
        1
        >>> nd.set_num_threads(None)
    """
    global _threads
    _threads = None if threads is None else whole_number("threads", threads, least=1)
