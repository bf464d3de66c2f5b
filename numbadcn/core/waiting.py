"""Keeps imports and compiles out of Ctrl-C's way, and announces them when they are slow.

Python raises KeyboardInterrupt in the main thread, wherever that is. Inside an import, Numba or a callback from LLVM,
it would be lost or leave them broken. So they run on another thread, which finishes even if its caller stops waiting.
"""

import contextlib
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable

# `thread` sets its hooks for a fork before ours. `process`, which joblib needs, cannot load once Python is ending.
from concurrent.futures import Future, process, thread, wait  # noqa: F401
from types import ModuleType
from typing import TypeVar

Result = TypeVar("Result")

_PATIENCE, _REMINDER = 1.0, 15.0  # seconds of waiting before the first message, and between messages
_lock = threading.RLock()
_this_thread = threading.local()
_next_message = _last_wait = -_REMINDER

if hasattr(os, "register_at_fork"):  # a child would wait for ever on a lock that a missing thread held
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def announce(message: str) -> None:
    if os.environ.get("NUMBADCN_QUIET", "0") in ("", "0"):
        with contextlib.suppress(OSError):
            print(f"numbadcn: {message} NUMBADCN_QUIET=1 hides this.", file=sys.stderr, flush=True)


def result_of(future: Future[Result], message: str = "") -> Result:
    """Wait for a future and return its result. Waits that follow one another count as one, and share a `message`."""
    global _next_message, _last_wait
    if message and time.monotonic() > _last_wait + _PATIENCE:
        _next_message = time.monotonic() + _PATIENCE
    while not wait([future], 0.1).done:  # on Windows, a wait without a limit would not hear Ctrl-C
        if message and time.monotonic() > _next_message:
            _next_message = time.monotonic() + _REMINDER
            announce(message)
    if message:
        _last_wait = time.monotonic()
    return future.result()


def sheltered(function: Callable[[], Result], message: str = "") -> Result:
    """Return `function()`, with no interrupt, fork or other such call in the middle of it."""
    if getattr(_this_thread, "is_sheltered", False):
        return function()
    future: Future[Result] = Future()

    def run() -> None:
        with _lock:
            _this_thread.is_sheltered = True
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            _this_thread.is_sheltered = False

    try:
        threading.Thread(target=run, name="numbadcn-compiler", daemon=False).start()
    except RuntimeError:  # the interpreter is ending, or has all the threads that it may
        run()
    return result_of(future, message)


_modules: dict[str, ModuleType] = {}


def imported(name: str) -> ModuleType:
    if name not in _modules:
        _modules[name] = sheltered(lambda: importlib.import_module(name))
    return _modules[name]
