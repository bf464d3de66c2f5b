"""What a slow compile says, and how many threads the CPU takes unasked."""

import os
import time

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.core import settings, waiting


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
    """Of 16 cores, with nothing set."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(settings, "_threads", None)
    monkeypatch.setattr(settings, "_known_quota", lambda: float("inf"))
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


@pytest.mark.parametrize(
    ("line", "files", "threads"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "50000 100000\n"}, 1),
        (
            "4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_containers_quota_limits_them(machine, tmp_path, line, files, threads):
    for name, text in (files | {"own": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    machine.setattr(settings, "_OWN_GROUPS", tmp_path / "own")
    machine.setattr(settings, "_GROUPS", tmp_path)
    machine.setattr(settings, "_known_quota", settings._cpu_quota)
    assert nd.get_num_threads() == threads


def test_pytorchs_count_limits_its_own_calls(machine, torch):
    from numbadcn.cpu.runtime import threads

    seen = set()
    machine.setattr(torch, "get_num_threads", lambda: 3)
    machine.setattr(threads, "get_num_threads", lambda: seen.add(nd.get_num_threads()) or 1)
    image = torch.ones(1, 2, 4, 4, requires_grad=True)
    nd.torch.deform_conv2d(image, torch.zeros(1, 2, 4, 4), torch.ones(2, 2, 1, 1)).sum().backward()
    assert seen == {3}
    nd.max_pool2d(np.ones((1, 1, 2, 2), np.float32), 2)
    assert seen == {3, 16}
