"""Cold, damaged and read-only caches of CPU kernels, with threads and forks in the way. Each case starts Python."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PRELUDE = """
import multiprocessing, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import numbadcn as nd

def work(seed=0):
    image = np.random.default_rng(seed).random((2, 8, 300, 300), np.float32)
    assert (nd.max_pool2d(image, 2) == image.reshape(2, 8, 150, 2, 150, 2).max((3, 5))).all()

def read():
    nd.formats.write_wts(sys.argv[1], {"a": np.float32([1.5, 2])})
    assert nd.formats.read_weights(sys.argv[1])["a"].tolist() == [1.5, 2]
"""


@pytest.fixture
def run(tmp_path):
    def run(program, **variables):
        variables |= {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(Path(__file__).parents[2])}
        command = [sys.executable, "-c", PRELUDE + program, tmp_path / "net.wts"]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_processes_share_a_cold_cache_and_mend_a_truncated_one(run, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, ["work()", "work()", "list(ThreadPoolExecutor(8).map(work, range(32))); read()"]))
    for pattern, share in (("*.nbc", 0.5), ("*.nbi", 0)):
        files = list(tmp_path.rglob(pattern))
        assert files
        for file in files:
            os.truncate(file, int(share * file.stat().st_size))
        run("work(); read()")
    assert "saved" not in run("work(); read()", NUMBA_DEBUG_CACHE="1")


def test_a_cache_that_cannot_be_written_is_done_without(run, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    program = """
from numba.core import event
with event.install_recorder("numba:compile") as compiles:
    list(ThreadPoolExecutor(8).map(work, range(8)))
read()
print(*(each.data["dispatcher"].py_func.__qualname__ for _, each in compiles.buffer if each.is_start))
"""
    names = run(program, NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator").split()
    runs = [name for name in names if name.startswith("_run_")]
    assert 0 < len(runs) == len(set(runs)), "threads that came together each compiled"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_fork_while_another_thread_compiles(run):
    run("""
from numba.core.compiler_lock import global_compiler_lock
import numbadcn.cpu.pool
threading.Thread(target=work).start()
while global_compiler_lock._lock.acquire(blocking=False):
    global_compiler_lock._lock.release()
    time.sleep(0.01)
child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
child.start()
child.join(100)
assert child.exitcode == 0
""")
