"""The cache of GPU kernels, the processes that fill it, and a compiler that does not work."""

import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import numbadcn as nd
from numbadcn.cli import main
from numbadcn.core.kernel_cache import cache_directory
from numbadcn.cuda.runtime import builders, toolchain
from numbadcn.cuda.runtime.program import Build, Kernel
from numbadcn.ops import backends
from tests.cuda.test_builds import needs_compiler
from tests.cuda.test_plans import plan
from tests.runners import H100


@pytest.fixture(autouse=True)
def _new_cache_and_pool(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBADCN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(builders, "_MOST_BUILDERS", 2)
    builders._pool.cache_clear()
    yield
    if builders._pool.cache_info().currsize:
        builders._pool()._process.stdin.close()
        builders._pool.cache_clear()


@pytest.fixture
def made(monkeypatch):
    """Return a list of the kernels that were built rather than found, by a stand-in for the compiler."""
    made = []

    def submit(build, entry):
        made.append(build)
        (future := Future()).set_result(entry.write(repr(build).encode()))
        return future

    monkeypatch.setattr(builders, "_submit", submit)
    return made


def fetch(config=(1,), signature="int64", architecture="sm_80"):
    return builders.cubins([Build(Kernel("fused.convolve", config), signature, architecture)])


def test_the_cache_is_keyed_on_everything(made, monkeypatch):
    assert fetch() == fetch()
    assert len(made) == 1
    fetch(config=(2,))
    fetch(signature="int32")
    fetch(architecture="sm_90a")
    monkeypatch.setattr(toolchain, "fingerprint", lambda: "edited source, or another compiler")
    fetch()
    assert len(made) == 5


@pytest.mark.parametrize("kept", [0, 10, -1])
def test_a_truncated_file_is_rebuilt(made, kept):
    whole = fetch()
    (file,) = cache_directory("cuda").iterdir()
    file.write_bytes(file.read_bytes()[:kept])
    assert fetch() == fetch() == whole
    assert len(made) == 2


def test_an_unwritable_cache_is_done_without(made):
    cache_directory("cuda").write_text("a file in the folder's place")
    assert fetch() == fetch()
    assert len(made) == 1


@needs_compiler
def test_processes_build_a_program_and_outlive_a_bad_kernel(capfd, monkeypatch):
    monkeypatch.setenv("NUMBADCN_QUIET", "1")
    builds = set(plan((1, 512, 20, 20), 512)[0].builds(H100))
    with pytest.raises(RuntimeError, match=r"No module named 'numbadcn\.cuda\.kernels\.absent'"):
        builders.cubins([Build(Kernel("absent"), "int64", "sm_80")])
    found = builders.cubins(builds)
    assert [content.split(b"\0", 1)[1][:4] for content in found.values()] == [b"\x7fELF"] * 2
    assert builders.request(builds) == found
    assert capfd.readouterr() == ("", "")


@needs_compiler
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise ImportError('no Linker')", "ImportError: no Linker"),
        (r"raise OSError('log:\n  Unsupported .version\nJIT\n\0')", "OSError: log: Unsupported .version JIT"),
        ("import os; os._exit(7)", r"A worker process .* unexpectedly terminated.*EXIT\(7\).*"),
    ],
)
def test_an_unfit_compiler_gives_one_error_with_the_cure(tmp_path, monkeypatch, capsys, fault, cause):
    (tmp_path / "numba.py").write_text(fault)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with pytest.raises(RuntimeError, match=rf"(?s)\({cause}\).*{re.escape(toolchain.mending_command())}"):
        fetch()
    driver = SimpleNamespace(gpu=lambda _: SimpleNamespace(card=H100))
    monkeypatch.setattr(backends, "imported", lambda name: driver if name.endswith("driver") else builders)
    assert not nd.cuda_available()
    assert main(["doctor"]) == 1
    assert "GPU compiler: FAILS" in capsys.readouterr().out


# In these programs, builders have a quick stand-in for the compiler, which a kernel's name can stall or crash.
STAND_IN = """
import os, sys, time, types
def build(kernel, *_):
    os._exit(9) if kernel.name == "crash" else time.sleep(600 if kernel.name == "stall" else 0)
    print("noise")
    return types.SimpleNamespace(entry=kernel.name, cubin=b"%d" % os.getpid())
import numbadcn.cuda.runtime as runtime
runtime.compiler = sys.modules["numbadcn.cuda.runtime.compiler"] = types.SimpleNamespace(build=build)
"""
PRELUDE = """
import atexit, multiprocessing, os, signal, threading, time
from numbadcn.cuda.runtime import builders
from numbadcn.cuda.runtime.program import Build, Kernel
builders.usable_cores = lambda: 2

def fetch(name):
    (content,) = builders.cubins([Build(Kernel(name), "int64", "sm_80")]).values()
    print(content.replace(b"\\0", b" ").decode(), flush=True)

def stall():
    return builders.request([Build(Kernel("stall"), "int64", "sm_80")])
"""
PROGRAMS = {
    "a script with no guard, and a build that nobody awaits": "stall(); fetch('a'); fetch('b')",
    "a thread that outlives the main one": """
threading.Thread(target=lambda: (threading.main_thread().join(), fetch('a'), fetch('b'))).start()
""",
    "a forked daemon": """
stall(); fetch('a')
(child := multiprocessing.get_context('fork').Process(target=fetch, args='b', daemon=True)).start()
child.join()
""",
    "Ctrl-C": """
signal.signal(signal.SIGINT, signal.default_int_handler)
fetch('a')
try:
    threading.Timer(0.2, os.killpg, (0, signal.SIGINT)).start()
    fetch('stall')
except KeyboardInterrupt:
    fetch('b')
""",
    "a crashed builder": """
fetch('a')
try:
    fetch('crash')
except RuntimeError as error:
    assert 'EXIT(9)' in str(error)
    fetch('b')
""",
    "a killed pool": """
(future,) = stall().values()
os.killpg(builders._pool()._process.pid, signal.SIGTERM)
try:
    future.result()
except RuntimeError as error:
    assert 'ended with status -15' in str(error)
    fetch('a'); fetch('b')
""",
    "a killed owner": "stall(); fetch('a'); fetch('b'); os.kill(os.getpid(), signal.SIGKILL)",
}


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork or process groups")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gets_its_kernels_ends_at_once_and_leaves_no_builder(tmp_path, name):
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif '-m' in sys.orig_argv: import stand_in"
    )  # in loky's workers
    (script := tmp_path / "script.py").write_text(PRELUDE + PROGRAMS[name])
    paths = os.pathsep.join(map(str, [tmp_path, Path(__file__).parents[2], os.environ.get("PYTHONPATH", "")]))
    variables = os.environ | {
        "PYTHONPATH": paths,
        "NUMBADCN_QUIET": "1",
        "PYTHONWARNINGS": "ignore::DeprecationWarning",
    }
    done = subprocess.run(
        [sys.executable, script], env=variables, capture_output=True, text=True, timeout=120, start_new_session=True
    )
    assert (done.returncode, done.stderr) == (-signal.SIGKILL * (name == "a killed owner"), "")
    words, deadline = done.stdout.split(), time.monotonic() + 15
    assert words[::2] == ["a", "b"]
    while any(map(psutil.pid_exists, map(int, words[1::2]))):
        assert time.monotonic() < deadline, "a builder has outlived its program"
        time.sleep(0.05)


def test_the_cure_keeps_the_environments_cuda_and_matches_its_linker(monkeypatch):
    found = {"cuda-bindings": "12.9.7", "nvidia-cuda-nvcc-cu12": "12.9.86", "nvidia-nvjitlink-cu12": "12.8.93"}
    monkeypatch.setattr(toolchain, "versions", lambda: found)
    assert '"numba-cuda[cu12]' in toolchain.mending_command()
    assert toolchain.mending_command().endswith('"cuda-toolkit[nvjitlink]==12.*"')


def test_compiling_ahead_covers_a_layer_between_the_listed_ones(made):
    assert main(["compile", "--gpu", "sm_90", "--dtype", "float16"]) == 0
    assert set(plan((2, 128, 100, 168), 128)[0].builds(H100)) <= set(made)
    assert len(os.listdir(cache_directory("cuda"))) == len(made)
