"""Runs loky's pool of compiler processes, in a helper process that `builders` starts.

The pool lives apart from the user's process because loky cannot start in a daemon process or once the main thread
has ended, finishes its whole queue before Python exits, and shares its owner's Ctrl-C and stderr.
"""

import contextlib
import functools
import gc
import os
import pickle
import threading
import traceback
from concurrent.futures import Future
from pathlib import Path

from joblib.externals.loky import get_reusable_executor

from numbadcn.cuda.runtime import compiler
from numbadcn.cuda.runtime.program import Kernel

_IDLE_SECONDS = 20


def _warm_up() -> None:
    """Get the compiler's slow start over before a job needs it. A failure is left for that job to report."""
    gc.set_threshold(200_000)  # collecting would take a fifth of the time
    with contextlib.suppress(Exception):
        compiler.build(Kernel("arrays.probe"), (tuple, ("int64",)), "sm_80")


def _compile(job: bytes) -> bytes | str:
    """Return the cache's content for a pickled `Build`, or the traceback of its failure."""
    try:
        built = compiler.build(*pickle.loads(job))
    except Exception:
        return traceback.format_exc()
    return built.entry.encode() + b"\0" + built.cubin


def serve(workers: int) -> None:
    """Answer each pickled (path, job) on stdin with a pickled (path, content or failure), until stdin closes."""
    jobs, answers, lock = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), threading.Lock()
    for inherited in (0, 1):  # whatever a compiler prints is no answer
        os.dup2(os.open(os.devnull, os.O_RDWR), inherited)

    def answer(path: Path, done: Future[bytes | str]) -> None:
        with lock:
            pickle.dump((path, str(done.exception()) if done.exception() else done.result()), answers)
            answers.flush()

    # loky replaces a pool in which a worker has crashed and, given psutil, a worker that has grown by 300 MB.
    pool = functools.partial(get_reusable_executor, workers, timeout=_IDLE_SECONDS, initializer=_warm_up)
    try:
        while jobs.peek(1):
            path, job = pickle.load(jobs)
            pool().submit(_compile, job).add_done_callback(functools.partial(answer, path))
    finally:
        pool().shutdown(kill_workers=True)
