"""Gets kernels from the cache, or has other processes build them, side by side.

Compiling is mostly Python, so threads would not help. Nor can Ctrl-C, a crash of the compiler, or the CUDA libraries
that PyTorch has loaded then cross between the caller and the build.
"""

import contextlib
import functools
import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import IO

from numbadcn.core.kernel_cache import Entry
from numbadcn.core.settings import usable_cores
from numbadcn.core.waiting import result_of, sheltered
from numbadcn.cuda.runtime import toolchain
from numbadcn.cuda.runtime.program import Build, Kernel

_MOST_BUILDERS = 14  # each takes about 400 MB
_START = "import sys; sys.path[:] = sys.argv[1:]; from numbadcn.cuda.runtime.pool import serve; serve({})"


class _Pool:
    """Sends builds to a process that runs `pool.serve`, which ends when this one does. Calls must be `sheltered`."""

    def __init__(self) -> None:
        self._pending: dict[Path, tuple[Entry, Future[bytes]]] = {}
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START.format(min(usable_cores(), _MOST_BUILDERS)), *map(str, sys.path)],
            env=os.environ | {"NUMBA_DISABLE_JIT": "0", "NUMBA_ENABLE_CUDASIM": "0", "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # this and the next keep Ctrl-C from it
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        threading.Thread(target=self._collect, args=[self._process.stdout], name="numbadcn-builds", daemon=True).start()

    def submit(self, build: Build, entry: Entry) -> Future[bytes]:
        """Start a build, unless it is under way already."""
        job, future = pickle.dumps((entry.path, pickle.dumps(build))), Future[bytes]()
        if (found := self._pending.setdefault(entry.path, (entry, future))[1]) is future:
            assert self._process.stdin
            self._process.stdin.write(job)
            self._process.stdin.flush()
        return found

    def _collect(self, answers: IO[bytes]) -> None:
        with answers, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._finish(*pickle.load(answers))
        _pool.cache_clear()
        failure = f"The compilers' pool ended with status {self._process.wait()}"
        for path in list(self._pending):
            self._finish(path, failure)

    def _finish(self, path: Path, answer: bytes | str) -> None:
        entry, future = self._pending[path]
        if isinstance(answer, bytes):
            entry.write(answer)  # while it is still pending, or a request in between would build it again
        del self._pending[path]
        if isinstance(answer, bytes):
            future.set_result(answer)
        else:
            future.set_exception(RuntimeError(answer))


_pool = functools.cache(_Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def _submit(build: Build, entry: Entry) -> Future[bytes]:
    return sheltered(lambda: _pool().submit(build, entry))


def entry_of(build: Build) -> Entry:
    return Entry("cuda", build.kernel.name, (toolchain.fingerprint(), build))


def request(builds: Iterable[Build]) -> dict[Build, bytes | Future[bytes]]:
    """Return each build's content from the cache or, if it is missing there, start it and return its future."""
    entries = {build: entry_of(build) for build in builds}
    return {build: entry.read() or _submit(build, entry) for build, entry in entries.items()}


def _awaited(build: Build, found: bytes | Future[bytes]) -> bytes:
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
    """Wait for some builds, and return for each the name of its entry point, a zero byte, and its cubin."""
    found = request(builds)
    try:
        return {build: _awaited(build, each) for build, each in found.items()}
    except RuntimeError as error:
        failure = error
    check_compiler(next(iter(found)).architecture)
    raise failure
