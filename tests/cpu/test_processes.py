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
import numpy as np, numpy.random
import numbadcn as nd

def work(seed=0):
    image = np.random.default_rng(seed).random((2, 8, 300, 300), np.float32)
    assert (nd.max_pool2d(image, 2) == image.reshape(2, 8, 150, 2, 150, 2).max((3, 5))).all()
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
        command = [sys.executable, "-c", PRELUDE + program]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_processes_share_a_cold_cache_and_mend_a_damaged_one(run, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, ["work()", "work()", "list(ThreadPoolExecutor(8).map(work, range(32)))"]))
    files = list(tmp_path.glob("cache/*/*.bin"))
    assert files
    for damage in (lambda data: data[: len(data) // 2], lambda data: data[:600] + bytes(4096) + data[4696:]):
        for file in files:
            file.write_bytes(damage(file.read_bytes()))
        run("work()")
    assert not run(LOGGED + "work()")


def test_a_cache_that_cannot_be_written_is_done_without(run, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    names = run(LOGGED + "list(ThreadPoolExecutor(8).map(work, range(8)))").split()
    assert 0 < len(names) == len(set(names)), "threads that came together each compiled"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_forks_while_another_thread_imports_and_compiles(run):
    run("""
threading.Thread(target=work).start()
children = [multiprocessing.get_context("fork").Process(target=work, daemon=True) for _ in range(3)]
for child in children:
    time.sleep(0.1)
    child.start()
for child in children:
    child.join(100)
    assert child.exitcode == 0
""")


def test_interrupts_throughout_a_first_call_are_heard_and_spoil_nothing(run):
    heard = run("""
import _thread, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start deaf to it
for count in range(2000):
    timer = threading.Timer(0.04 + 0.004 * count, _thread.interrupt_main)
    try:
        timer.start()
        work()
        timer.cancel()
        timer.join()
        break
    except KeyboardInterrupt:
        print(count)
work()
""")
    assert len(heard.split()) > 5, "too few interrupts to try each stage"


def test_a_cold_cache_says_so_and_after_compiling_ahead_nothing_is_left(run):
    said = run(
        """
from numbadcn.cli import main
sys.stderr = sys.stdout
main(["compile"])
""",
        NUMBADCN_QUIET="0",
    )
    assert "compiling CPU kernels" in said
    assert "happens once" in said
    assert not run(
        LOGGED
        + """
sys.stderr = sys.stdout
from tests.cases import layer, with_grad
from tests.ops.test_dcnv3 import operands
from tests.ops.test_deform3d import volume
work()
halves = layer("float16", batch=9, size=(40, 40))
for operation, given in (nd.deform_conv2d, halves), (nd.deform_conv3d, volume()), operands(4):
    operation(**given)
    getattr(nd, operation.__name__ + "_backward")(**with_grad(operation, given))
""",
        NUMBADCN_QUIET="0",
    )


def test_numba_without_its_compiler_is_named(run):
    program = "try: work()\nexcept RuntimeError as error: print(error)"
    assert "NUMBA_DISABLE_JIT is set" in run(program, NUMBA_DISABLE_JIT="1")
