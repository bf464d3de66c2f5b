"""Gets kernels from the cache, or has other processes build them, side by side.

Compiling is mostly Python, so threads would not help. Nor can Ctrl-C, a crash of the compiler, or the CUDA libraries
that PyTorch has loaded then cross between the caller and the build.
"""

import contextlib
import functools
import os
import pickle
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from numbadcn.core.kernel_cache import Entry
from numbadcn.core.settings import usable_cores
from numbadcn.core.waiting import result_of
from numbadcn.cuda.runtime import toolchain
from numbadcn.cuda.runtime.program import Build, Kernel

_MOST_BUILDERS = 14  # each takes about 400 MB
_FIRST_BUILDERS = 6  # that start together, as a start takes as long as a build and more kernels usually follow
_IDLE_SECONDS = 20
_MOST_JOBS = 100  # for one process, as Numba keeps all that it has compiled
_START = "import sys; sys.path[:] = sys.argv[1:]; from numbadcn.cuda.runtime.compiler import serve; serve()"


class _Pool:
    """Each thread feeds one process."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Build, Entry, Future[bytes]]] = queue.SimpleQueue()
        self._lock, self._threads = threading.Lock(), 0
        self._pending: dict[Build, Future[bytes]] = {}

    def submit(self, build: Build, entry: Entry) -> "Future[bytes]":
        with self._lock:
            if build not in self._pending:
                self._pending[build] = Future()
                self._jobs.put((build, entry, self._pending[build]))
            while self._threads < min(max(len(self._pending), _FIRST_BUILDERS), _MOST_BUILDERS, usable_cores()):
                threading.Thread(target=self._feed, name="numbadcn-builder", daemon=True).start()
                self._threads += 1
            return self._pending[build]

    def _feed(self) -> None:
        process, jobs = None, 0
        with contextlib.suppress(OSError):  # the first job reports it
            process = _start()
        while job := self._next():
            build, entry, future = job
            try:
                process = process if process and process.poll() is None else _start()
                future.set_result(entry.write(_ask(process, build)))
            except Exception as error:
                future.set_exception(error)
            with self._lock:
                self._pending.pop(build, None)
            if (jobs := jobs + 1) % _MOST_JOBS == 0:
                _stop(process)
                process = None
        _stop(process)

    def _next(self) -> Any:
        """A job; or after a while without one, `None`, and this thread no longer counts."""
        while True:
            with contextlib.suppress(queue.Empty):
                return self._jobs.get(timeout=_IDLE_SECONDS)
            with self._lock:
                if self._jobs.empty():
                    self._threads -= 1
                    return None


def _start() -> Any:
    variables = os.environ | {"NUMBA_DISABLE_JIT": "0", "NUMBA_ENABLE_CUDASIM": "0", "OPENBLAS_NUM_THREADS": "1"}
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    apart: Any = {"start_new_session": True, "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}
    return subprocess.Popen([sys.executable, "-c", _START, *map(str, sys.path)], env=variables, **pipes, **apart)


def _stop(process: "subprocess.Popen[bytes] | None") -> None:
    if process:
        process.kill()
        process.communicate()


def _ask(process: Any, build: Build) -> bytes:
    try:
        pickle.dump(build, process.stdin)
        process.stdin.flush()
        content, failure = pickle.load(process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        content, failure = None, f"The compiler's process ended with status {process.wait()}"
    if failure:
        raise RuntimeError(failure)
    return content


_pool = functools.cache(_Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def entry_of(build: Build) -> Entry:
    return Entry("cuda", build.kernel.name, (toolchain.fingerprint(), build))


def request(builds: Iterable[Build]) -> dict[Build, "bytes | Future[bytes]"]:
    """Start building those that the cache lacks."""
    entries = {build: entry_of(build) for build in builds}
    return {build: entry.read() or _pool().submit(build, entry) for build, entry in entries.items()}


def _awaited(build: Build, found: "bytes | Future[bytes]") -> bytes:
    return found if isinstance(found, bytes) else result_of(found, entry_of(build).announcement())


def check_compiler(architecture: str) -> None:
    """Raise an error that says what to install, unless a small kernel builds."""
    probe = Build(Kernel("arrays.probe"), (tuple, ("int64",)), architecture)
    try:
        _awaited(probe, request([probe])[probe])
    except (OSError, RuntimeError) as error:
        cause = re.split(r"(?m)^  File .*\n(?:    .*\n)*", str(error))[-1]  # what follows the traceback's frames
        raise toolchain.unfit(" ".join(cause.replace("\0", "").split())) from None


def cubins(builds: Iterable[Build]) -> dict[Build, bytes]:
    """For each: the name of its entry, a zero byte, and its cubin."""
    found = request(builds)
    try:
        return {build: _awaited(build, each) for build, each in found.items()}
    except RuntimeError as error:
        failure = error
    check_compiler(next(iter(found)).architecture)
    raise failure
