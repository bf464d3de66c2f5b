"""Writing to places that cannot simply be replaced, and archives that lie."""

import io
import os
import struct
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from numbadcn import formats, viz

WEIGHTS, TEXT = {"a": np.float32([1])}, b"1\na 1 3f800000\n"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe_is_written_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "net.wts")
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(pipe.read_bytes)
        formats.write_wts(pipe, WEIGHTS)
        assert read.result(10) == TEXT
    assert pipe.is_fifo()


@pytest.mark.skipif(not hasattr(os, "seteuid"), reason="no users")
def test_permissions_are_the_files_not_the_folders(tmp_path):
    program = """
import os, numpy as np
from numbadcn.formats import write_wts
write_wts("warm.wts", {"a": np.float32([1])})
os.geteuid() or os.setuid(65534)  # root may write anything
os.path.realpath = lambda path, strict=False: path  # and the folders above are root's alone
write_wts("locked/open.wts", {"a": np.float32([1])})
write_wts("locked.wts", {"a": np.float32([1])})
"""
    (tmp_path / "locked").mkdir()
    for name, mode in (("locked.wts", 0o444), ("locked/open.wts", 0o666)):
        (tmp_path / name).write_text("old")
        (tmp_path / name).chmod(mode)
    (tmp_path / "locked").chmod(0o555)
    tmp_path.chmod(0o777)
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.stderr.endswith("PermissionError: [Errno 13] Permission denied: 'locked.wts'\n")
    assert [(tmp_path / name).read_bytes() for name in ("locked.wts", "locked/open.wts")] == [b"old", TEXT]


def test_a_failed_save_leaves_the_old_page(tmp_path):
    resource, zeros = pytest.importorskip("resource"), np.zeros((1, 2, 4, 4))
    explorer, limits = viz.explore(zeros, viz.Layer(zeros, 1)), resource.getrlimit(resource.RLIMIT_FSIZE)
    (page := tmp_path / "page.html").write_text("old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            explorer.save(page)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def archive(method):
    with zipfile.ZipFile(whole := io.BytesIO(), "w", method) as file:
        for name in "ab":
            with file.open(f"{name}.npy", "w") as member:
                np.save(member, np.arange(5.0))
    return whole.getvalue()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_no_damaged_byte_loses_an_entry_or_gives_another_error(tmp_path, method):
    whole, path, messages = archive(method), tmp_path / "net.npz", []
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x4E]) + whole[at + 1 :])
        try:
            assert {name: each.tolist() for name, each in formats.read_weights(path).items()} == {
                name: [0, 1, 2, 3, 4] for name in "ab"
            }
        except ValueError as error:
            messages.append(str(error))
    assert all("net.npz" in each for each in messages)
    assert any("should have 2 entries, and has 1" in each for each in messages)


def test_an_archive_may_end_in_a_long_comment(tmp_path):
    (path := tmp_path / "net.npz").write_bytes(archive(zipfile.ZIP_STORED))
    with zipfile.ZipFile(path, "a") as file:
        file.comment = b"x" * 65535
    assert list(formats.read_weights(path)) == ["a", "b"]


def test_a_claim_out_of_all_proportion_is_refused(tmp_path):
    whole = bytearray(archive(zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", whole, whole.index(b"PK\1\2") + 24, 4 * 10**9)
    (tmp_path / "net.npz").write_bytes(whole)
    with pytest.raises(ValueError, match=r"net\.npz.*claims 4000000168 bytes"):
        formats.read_weights(tmp_path / "net.npz")
