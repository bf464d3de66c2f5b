"""What a slow compile says, where kernels are kept, and how many threads the CPU takes unasked."""

import multiprocessing
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.core import settings, waiting
from numbadcn.core.kernel_cache import cache_directory


@pytest.mark.parametrize(
    ("waits", "quiet", "lines"), [([0], "", 0), ([0.5], "", 1), ([0.15] * 4, "0", 1), ([0.5], "1", 0)]
)
def test_a_long_wait_says_so_once(monkeypatch, capsys, waits, quiet, lines):
    monkeypatch.setattr(waiting, "_PATIENCE", 0.3)
    monkeypatch.setattr(waiting, "_last_wait", -100)
    monkeypatch.setenv("NUMBADCN_QUIET", quiet)
    for seconds in waits:
        waiting.sheltered(lambda seconds=seconds: time.sleep(seconds), "compiling.")
    assert capsys.readouterr() == ("", "numbadcn: compiling. NUMBADCN_QUIET=1 hides this.\n" * lines)


@pytest.fixture
def machine(monkeypatch):
    """Pretend that the machine has 16 cores, and that nothing limits the threads."""
    monkeypatch.setattr(settings, "usable_cores", lambda: 16)
    monkeypatch.setattr(settings, "_threads", None)
    for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


@pytest.mark.parametrize(
    ("openmp", "numba", "threads"),
    [("", "", 16), ("3", "", 3), ("4,2", "5", 4), ("8", " 2", 2), ("99", "0", 16), ("a", "-1", 16)],
)
def test_the_environment_limits_the_threads(machine, openmp, numba, threads):
    machine.setenv("OMP_NUM_THREADS", openmp)
    machine.setenv("NUMBA_NUM_THREADS", numba)
    assert nd.get_num_threads() == threads
    nd.set_num_threads(20)
    assert nd.get_num_threads() == 20


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_pinned_to_one_core_takes_one_thread():
    cores = os.sched_getaffinity(0)
    assert 1 <= settings.usable_cores() <= len(cores)
    with multiprocessing.get_context("fork").Pool(1, os.sched_setaffinity, (0, {min(cores)})) as pool:
        assert pool.apply_async(settings.usable_cores).get(60) == 1


def test_the_cores_are_first_counted_when_needed_even_as_python_ends():
    program = "import atexit, sys, numbadcn as nd; atexit.register(lambda: print(nd.get_num_threads() > 0))\n"
    program += "print({'joblib', 'platformdirs'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["set()", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other folders")
def test_the_cache_is_in_the_users_folder_unless_another_is_named(monkeypatch, tmp_path):
    for name in ("NUMBA_CACHE_DIR", "NUMBADCN_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value, cpu, cuda in (
        ("HOME", tmp_path, ".cache/numbadcn", ".cache/numbadcn"),
        ("XDG_CACHE_HOME", tmp_path / "xdg", "xdg/numbadcn", "xdg/numbadcn"),
        ("NUMBADCN_CACHE_DIR", "~/ours", "ours", "ours"),
        ("NUMBA_CACHE_DIR", tmp_path / "numbas", "numbas/numbadcn", "ours"),
    ):
        monkeypatch.setenv(name, str(value))
        assert (cache_directory("cpu"), cache_directory("cuda")) == (tmp_path / cpu, tmp_path / cuda)


def test_pytorchs_count_limits_its_own_calls(machine, torch):
    from numbadcn.cpu.runtime import threads

    seen = set()
    machine.setattr(torch, "get_num_threads", lambda: 3)
    machine.setattr(threads, "get_num_threads", lambda: seen.add(nd.get_num_threads()) or 1)
    image = torch.ones(1, 2, 4, 4, requires_grad=True)
    nd.torch.deform_conv2d(image, torch.zeros(1, 2, 4, 4), torch.ones(2, 2, 1, 1)).sum().backward()
    assert seen == {3}
    nd.max_pool2d(np.ones((1, 8, 512, 512), np.float32), 2)  # a small job does not ask
    assert seen == {3, 16}
