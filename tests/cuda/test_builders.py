"""The cache of GPU kernels, the processes that fill it, and a compiler that does not work."""

import os
import re
import sys
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

import numbadcn as nd
from numbadcn.cli import main
from numbadcn.core.kernel_cache import cache_directory
from numbadcn.core.waiting import foresight
from numbadcn.cuda.runtime import builders, toolchain
from numbadcn.cuda.runtime.program import Build, Kernel
from numbadcn.ops import dispatch
from tests.cuda.test_builds import needs_compiler
from tests.cuda.test_plans import plan
from tests.runners import H100


@pytest.fixture(autouse=True)
def _new_cache_and_pool(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBADCN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(builders, "_IDLE_SECONDS", 1)
    monkeypatch.setattr(builders, "_pool", lambda pool=builders._Pool(): pool)  # noqa: B008


@pytest.fixture
def made(monkeypatch):
    """The kernels that were built rather than found, by a stand-in for the compiler."""
    made = []

    def submit(build, entry):
        made.append(build)
        (future := Future()).set_result(entry.write(repr(build).encode()))
        return future

    monkeypatch.setattr(builders._pool(), "submit", submit)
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


@pytest.mark.parametrize("is_cached", [False, True])
def test_later_kernels_are_foreseen_once(made, monkeypatch, is_cached):
    monkeypatch.setattr(builders, "usable_cores", lambda: 8)
    if is_cached:
        fetch()
    token = foresight.set(lambda: made.append("foreseen"))
    assert fetch() == fetch()
    foresight.reset(token)
    assert made[1:] == ["foreseen"]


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
        ("import os; os._exit(7)", "The compiler's process ended with status 7"),
    ],
)
def test_an_unfit_compiler_gives_one_error_with_the_cure(tmp_path, monkeypatch, capsys, fault, cause):
    (tmp_path / "numba.py").write_text(fault)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with pytest.raises(RuntimeError, match=rf"(?s)\({cause}\).*{re.escape(toolchain.mending_command())}"):
        fetch()
    card = SimpleNamespace(gpu=lambda _: SimpleNamespace(card=H100))
    monkeypatch.setattr(dispatch, "_module", lambda _, name: card if name == "driver" else builders)
    assert not nd.cuda_available()
    assert main(["doctor"]) == 1
    assert "GPU compiler: FAILS" in capsys.readouterr().out


def test_the_cure_keeps_the_environments_cuda_and_matches_its_linker(monkeypatch):
    found = {"cuda-bindings": "12.9.7", "nvidia-cuda-nvcc-cu12": "12.9.86", "nvidia-nvjitlink-cu12": "12.8.93"}
    monkeypatch.setattr(toolchain, "versions", lambda: found)
    assert '"numba-cuda[cu12]' in toolchain.mending_command()
    assert toolchain.mending_command().endswith('"cuda-toolkit[nvjitlink]==12.*"')


def test_compiling_ahead_covers_a_layer_between_the_listed_ones(made):
    assert main(["compile", "--gpu", "sm_90", "--dtype", "float16"]) == 0
    assert set(plan((2, 128, 100, 168), 128)[0].builds(H100)) <= set(made)
    assert len(os.listdir(cache_directory("cuda"))) == len(made)
