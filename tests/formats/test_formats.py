"""Weight files: as people save them, and as they break."""

import io
import os
import random
import re
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

from numbadcn.formats import read_weights, write_wts

CLEAN = "3\nconv.weight 4  3f800000 c0200000 00000000 0000001a\nfc 0\nbn.bias 2 7fc00001 be99999a\n"
BITS = {"conv.weight": [0x3F800000, 0xC0200000, 0, 0x1A], "fc": [], "bn.bias": [0x7FC00001, 0xBE99999A]}
WORD = r"\b[0-9a-f]{8}\b"
SPELLINGS = {
    "clean": CLEAN,
    "CRLF and a byte order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "spaces and tabs": CLEAN.replace(" ", " \t ").replace("\n", "  \n"),
    "upper case with 0X": re.sub(WORD, lambda word: "0X" + word[0].upper(), CLEAN),
    "short words with 0x": re.sub(WORD, lambda word: hex(int(word[0], 16)), CLEAN).rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n"),
    "no final newline": CLEAN.rstrip(),
    "wrapped lines": CLEAN.replace(" c02", "\nc02"),
}


def bits(weights):
    assert all(array.dtype == np.float32 and array.ndim == 1 for array in weights.values())
    return {name: array.view(np.uint32).tolist() for name, array in weights.items()}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_one_wts_file(tmp_path, spelling):
    (path := tmp_path / "net.WTS").write_bytes(SPELLINGS[spelling].encode())
    assert bits(read_weights(str(path))) == BITS


BROKEN = [
    ("", "the first line: its count of entries is the end of the file"),
    ("conv 1 0\n", "the first line: its count of entries is 'conv'"),
    (CLEAN.replace("3\n", "4\n", 1), "entry 'bn.bias': the file ends here, with 3 of the 4 entries"),
    (CLEAN.replace("3\n", "2\n", 1), "entry 'fc': 'bn.bias' follows"),
    (CLEAN.replace(" 4 ", " 3 "), "entry 'conv.weight': after its 3 values comes '0000001a'"),
    (CLEAN.replace(" 4 ", " 5 "), "entry 'conv.weight': after its 5 values comes '0'"),  # "fc" is a hex word
    (CLEAN.replace("fc 0", "fc 1"), "entry 'fc': after 0 of its 1 values comes 'bn.bias'"),
    (CLEAN.replace("c0200000", "c02000000"), "entry 'conv.weight': after 1 of its 4 values comes 'c02000000'"),
    (CLEAN.replace("c0200000", "-2.50000"), "entry 'conv.weight': after 1 of its 4 values comes '-2.50000'"),
    (CLEAN.replace("fc 0", "fc -1"), "entry 'fc': its count of values is '-1'"),
    (CLEAN.replace("fc 0", f"fc {10**15}"), f"entry 'fc': it claims {10**15} values, and only"),
    (f"{10**18}\nfc 0\n", f"the first line: it claims {10**18} entries"),
]


@pytest.mark.parametrize(("text", "message"), BROKEN, ids=[row[1] for row in BROKEN])
def test_a_broken_wts_file_is_named_with_its_entry(tmp_path, text, message):
    (path := tmp_path / "net.wts").write_text(text)
    with pytest.raises(ValueError, match=re.escape(f"{path}: {message}")):
        read_weights(path)


@pytest.mark.parametrize("word", ["3f80", "3f80000", "0", "0000", "0x3f", "0x"])
@pytest.mark.parametrize("before", ["0", "0x1a", "3f800000"])
def test_a_cut_inside_the_last_word_is_told_whatever_the_other_words(tmp_path, before, word):
    (path := tmp_path / "net.wts").write_text(f"1\nbias 2 {before} {word}")
    with pytest.raises(ValueError, match=r"entry 'bias': .*(cut short.*add a newline|expected a hex word)"):
        read_weights(path)


@pytest.mark.parametrize("end", ["\n", "\r\n", " "])
def test_a_short_last_word_is_whole_once_something_follows_it(tmp_path, end):
    (path := tmp_path / "net.wts").write_bytes(f"1\nbias 2 3f800000 0{end}".encode())
    assert bits(read_weights(path)) == {"bias": [0x3F800000, 0]}


@pytest.mark.parametrize("block", [1, 7, 2**13])
def test_spellings_mix_across_blocks(tmp_path, monkeypatch, block):
    monkeypatch.setattr("numbadcn.formats._wts._READ_TOGETHER", block)
    pick, path = random.Random(0), tmp_path / "net.wts"
    values = [pick.getrandbits(pick.choice([1, 12, 32, 32])) for _ in range(600)]
    forms = " {:08x}", " {:x}", "\t0x{:08X}", "\r\n0X{:x}", " " * 100 + "{:08x}"
    words = [(pick.choice(forms) if number % 200 < 100 else forms[0]).format(v) for number, v in enumerate(values)]
    path.write_bytes(f"1\nw 600{''.join(words)}\n".encode())
    assert bits(read_weights(path)) == {"w": values}
    for bad in ("0x", "g", "0x0x1", "1" * 9, "0x" + "1" * 9, "1234567\0", "1" * 500):
        at = pick.randrange(600)
        path.write_bytes(f"1\nw 600{''.join(words[:at])} {bad}{''.join(words[at + 1 :])}\n".encode())
        with pytest.raises(ValueError, match=re.escape(f"after {at} of its 600 values comes {bad[:40]!r}")):
            read_weights(path)


def npz(path, arrays, save=np.savez):
    with path.open("wb") as file:
        save(file, **arrays)


WRITERS = {
    "net.wts": write_wts,
    "net.safetensors": lambda path, arrays: save_file(arrays, path),
    "net.npz": npz,
    "packed.NPZ": lambda path, arrays: npz(path, arrays, np.savez_compressed),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_truncation_is_refused(tmp_path, name):
    arrays, path = {"a.weight": np.float32([1, -2.5]), "b": np.float32([3])}, tmp_path / name
    WRITERS[name](path, arrays)
    np.testing.assert_equal(dict(read_weights(path)), arrays)
    whole = path.read_bytes().removesuffix(b"\n" * name.endswith("wts"))
    for kept in range(len(whole)):
        path.write_bytes(whole[:kept])
        with pytest.raises(ValueError, match=name):
            read_weights(path)


def test_wts_keeps_every_bit(tmp_path, monkeypatch):
    monkeypatch.setattr("numbadcn.formats._wts._WRITTEN_TOGETHER", 700)
    words = np.random.default_rng(0).integers(2**32, size=(50, 40), dtype=np.uint32)
    words[0, :3] = 0x7F800001, 0x80000000, 1  # a signalling NaN, -0 and a subnormal
    arrays = {"größe": words.view("f4").T, "steps": np.int64(2), "half": np.float16([[0.5]]), "none": np.zeros((0, 3))}
    write_wts(path := tmp_path / "net.wts", arrays)
    assert bits(read_weights(path)) == {
        "größe": words.T.ravel().tolist(),
        "steps": [2**30],
        "half": [0x3F000000],
        "none": [],
    }


@pytest.mark.parametrize("bad", [{"two words": np.ones(1)}, {"b": "text"}, {"c": np.ones(1, complex)}], ids=str)
def test_a_failed_write_leaves_the_old_file(tmp_path, bad):
    (path := tmp_path / "net.wts").write_text(CLEAN)
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        write_wts(path, {"a": np.ones(5)} | bad)
    assert (path.read_text(), os.listdir(tmp_path)) == (CLEAN, ["net.wts"])


def test_a_rewrite_keeps_the_link_and_the_mode(tmp_path):
    (real := tmp_path / "real.wts").touch(0o640)
    (link := tmp_path / "link.wts").symlink_to(real)
    write_wts(link, {})
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "0\n", 0o640)


def test_safetensors_from_pytorch(tmp_path, torch):
    from safetensors.torch import save_file

    save_file({"w": torch.tensor([[1.5, -3]], dtype=torch.bfloat16), "n": torch.tensor(7)}, tmp_path / "a.safetensors")
    code = "import sys, numbadcn; w = numbadcn.formats.read_weights(sys.argv[1]); print(w['w'].dtype, w['w'], w['n'])"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.safetensors"], text=True)
    assert printed == "bfloat16 [[1.5 -3]] 7\n"  # in a process that has not yet met bfloat16


def test_pickles_are_never_read(tmp_path):
    np.savez(tmp_path / "a.npz", state=np.array([{}]))
    with pytest.raises(ValueError, match=r"a\.npz: entry 'state' .* pickles are never read"):
        read_weights(tmp_path / "a.npz")
    with pytest.raises(ValueError, match=r"a\.pth: the suffix is '\.pth'"):
        read_weights(tmp_path / "a.pth")


def test_a_header_that_claims_a_petabyte_is_refused(tmp_path):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (2**48,)}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("w.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"entry 'w' .* takes 1125899906842624 bytes, and it holds 0"):
        read_weights(tmp_path / "a.npz")
    text = b'{"w":{"dtype":"F32","shape":[%d],"data_offsets":[0,%d]}}' % (2**48, 2**50)
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    with pytest.raises(ValueError, match=r"a\.safetensors: "):
        read_weights(tmp_path / "a.safetensors")


@pytest.mark.parametrize("name", WRITERS)
def test_a_missing_file_is_named(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=name):
        read_weights(tmp_path / name)
    with pytest.raises(FileNotFoundError, match=name):
        write_wts(tmp_path / "nowhere" / name, {})
