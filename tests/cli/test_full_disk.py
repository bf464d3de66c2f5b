"""A full disk costs no file that was there, and is told. A limit on the size of files stands in for it."""

import contextlib
import os

import numpy as np
import pytest
from PIL import Image

from numbadcn import formats
from numbadcn.cli import compile as compiling
from numbadcn.cli import main
from numbadcn.core import kernel_cache

resource = pytest.importorskip("resource")


@contextlib.contextmanager
def full_disk(free_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (free_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBADCN_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setattr(kernel_cache, "_unwritten", {})
    return tmp_path


@pytest.mark.parametrize("name", ["figure.png", "figure.SVG"])
def test_the_demo_keeps_the_old_figure(tmp_path, capsys, name):
    Image.linear_gradient("L").resize((16, 16)).save(photograph := tmp_path / "ramp.png")
    (figure := tmp_path / name).write_text("old")
    with full_disk(1000):
        status = main(["demo", str(photograph), "-o", str(figure), "--backend", "reference"])
    assert (status, figure.read_bytes(), len(os.listdir(tmp_path))) == (1, b"old", 2)
    assert "too large" in capsys.readouterr().err


def test_a_file_in_a_read_only_folder_is_kept_too(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write in any folder
    (path := tmp_path / "net.wts").write_text(old := "the old weights, at some length")
    with full_disk(1000), pytest.raises(OSError, match="too large"):
        formats.write_wts(path, {"a": np.ones(1000)})
    assert path.read_text() == old
    for count in (1000, 1):
        formats.write_wts(path, {"a": np.ones(count)})
        assert path.read_text() == f"1\na {count}{' 3f800000' * count}\n"


def test_compile_fails_if_its_kernels_cannot_be_kept(cache, capsys, monkeypatch):
    def build_one(builds):
        kernel_cache.Entry("cuda", "probe", ()).write(bytes(2000))

    monkeypatch.setattr(compiling.builders, "cubins", build_one)
    with full_disk(1000):
        assert main(["compile", "--gpu", "sm_90"]) == 1
    assert f"cannot write kernels to {cache}: File too large" in capsys.readouterr().err


def test_the_cache_drops_its_own_oldest_entries_when_it_is_full(cache, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_MOST_BYTES", 35_000)
    (notes := cache / "cuda-notes.bin").write_bytes(bytes(50_000))
    os.utime(notes, (0, 0))
    entries = [kernel_cache.Entry("cuda", "fused.convolve", number) for number in range(6)]
    for number, entry in enumerate(entries):
        entry.write(bytes(10_000))
        os.utime(entry.path, (number, number))
    assert set(cache.iterdir()) == {notes, *(entry.path for entry in entries[3:])}


def test_a_process_keeps_only_so_many_entries_that_it_could_not_write(cache, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_MOST_UNWRITTEN", 2)
    entries = [kernel_cache.Entry("cuda", "probe", number) for number in range(4)]
    with full_disk(1000):
        for entry in entries:
            entry.write(bytes(2000))
    assert [entry.read() is not None for entry in entries] == [False, False, True, True]
