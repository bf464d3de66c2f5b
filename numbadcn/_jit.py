"""Compiles for the CPU through Numba's cache, which by itself fails if it is damaged or cannot be written."""

import contextlib
import os
import pickle
from typing import Any

from numba import njit
from numba.core.compiler_lock import global_compiler_lock

if hasattr(os, "register_at_fork"):  # a child would wait for ever on the thread that was compiling
    release = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=release, after_in_child=release)


def compiled(function: Any, kinds: tuple[Any, ...], **options: Any) -> Any:
    """Numba's result for `function` on arguments of these `kinds`. It runs without the GIL."""
    dispatcher = njit(function, nogil=True, **options)
    with contextlib.suppress(RuntimeError):  # no folder can be written
        dispatcher.enable_caching()
    try:
        try:
            dispatcher.compile(kinds)
        except (EOFError, pickle.UnpicklingError):
            dispatcher.recompile()  # forgets the damaged files
            dispatcher.compile(kinds)
    except OSError:  # a full disk, or another user's files
        dispatcher = njit(function, nogil=True, **options)
        dispatcher.compile(kinds)
    return dispatcher.overloads[kinds]
