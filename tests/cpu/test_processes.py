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

LOGGED = """
from numbadcn.cpu.runtime import compiler
build = compiler._build
compiler._build = lambda function, kinds: print(function.__name__) or build(function, kinds)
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


def test_processes_share_a_cold_cache_and_mend_a_damaged_one(run, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, ["work()", "work()", "list(ThreadPoolExecutor(8).map(work, range(32))); read()"]))
    files = list(tmp_path.glob("cache/*/*.bin"))
    assert files
    for damage in (lambda data: data[: len(data) // 2], lambda data: data[:600] + bytes(4096) + data[4696:]):
        for file in files:
            file.write_bytes(damage(file.read_bytes()))
        run("work(); read()")
    assert not run(LOGGED + "work(); read()")


def test_a_cache_that_cannot_be_written_is_done_without(run, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    names = run(LOGGED + "list(ThreadPoolExecutor(8).map(work, range(8))); read()").split()
    assert 0 < len(names) == len(set(names)), "threads that came together each compiled"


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
