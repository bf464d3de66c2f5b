"""The two defaults that a user can change: the backend and the number of CPU threads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from numbadcn._geometry import whole_number

BACKENDS = (None, "cpu", "cuda", "reference")

_process_backend: str | None = None
_block_backend: ContextVar[str | None] = ContextVar("numbadcn_backend")
_threads: int | None = None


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


@contextmanager
def use_backend(backend: str | None) -> Iterator[None]:
    """Set the default backend inside a `with` block, for this thread alone."""
    token = _block_backend.set(one_of("backend", backend, BACKENDS))
    try:
        yield
    finally:
        _block_backend.reset(token)


def get_num_threads() -> int:
    """The number of threads that the `cpu` backend may use."""
    if _threads is not None:
        return _threads
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def set_num_threads(threads: int | None) -> None:
    """Set the number of threads of the `cpu` backend. `None` means every core the process may use."""
    global _threads
    _threads = None if threads is None else whole_number("threads", threads, least=1)
