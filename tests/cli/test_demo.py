"""`numbadcn demo`, as people would call it."""

import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from numbadcn.cli import main
from numbadcn.viz import _photographs

RAMP = Image.linear_gradient("L").resize((48, 32))


def test_the_default_photograph(tmp_path):
    target = tmp_path / "figure.png"
    printed = subprocess.check_output([sys.executable, "-m", "numbadcn", "demo", "-o", target], text=True)
    assert re.search(r"backend: (cpu|cuda)", printed)
    assert float(re.search(r"error: +(\S+)", printed)[1]) < 1e-5
    assert np.asarray(Image.open(target)).std() > 20


@pytest.mark.parametrize(
    ("mode", "suffix", "channels"),
    [
        ("L", "png", 1),
        ("LA", "png", 1),
        ("RGBA", "png", 3),
        ("P", "gif", 3),
        ("CMYK", "JPG", 3),
        ("I;16", "png", 1),
        ("F", "tif", 1),
    ],
)
def test_every_kind_of_picture_reads_as_the_same_ramp(tmp_path, mode, suffix, channels):
    path = tmp_path / f"my photo.{suffix}"
    (Image.fromarray(np.asarray(RAMP, np.uint16) * 257) if mode == "I;16" else RAMP.convert(mode)).save(path)
    picture, _ = _photographs.read(path)
    assert picture.shape[2] in (channels, 1)
    np.testing.assert_allclose(picture.mean(axis=2), np.asarray(RAMP) / 255, atol=0.03)


def test_a_phones_photograph_is_upright_and_scaled(tmp_path):
    tags = Image.Exif()
    tags[0x0112] = 6  # taken on its side
    RAMP.resize((4000, 3000)).convert("RGB").save(tmp_path / "phone.jpg", exif=tags)
    picture, remark = _photographs.read(tmp_path / "phone.jpg")
    assert picture.shape == (2048, 1536, 3)
    assert "3000x4000, scaled to 1536x2048" in remark


@pytest.mark.parametrize(("name", "inverts"), [("a.png", False), ("a.tif", False), ("a.pgm", False), ("a.tif", True)])
def test_a_dim_16_bit_picture_reads_as_its_8_bit_copy(tmp_path, name, inverts):
    dim = np.arange(64, dtype=np.uint16).reshape(8, 8)
    stored = Image.fromarray((257 * (255 - dim if inverts else dim)).astype(np.int32 if "pgm" in name else np.uint16))
    stored.save(tmp_path / name, **({"tiffinfo": {262: 0}} if inverts else {}))
    np.testing.assert_allclose(_photographs.read(tmp_path / name)[0][..., 0], dim / 255, atol=1e-6)


def test_the_doctor_tries_each_backend(capsys):
    assert main(["doctor"]) == 0
    assert {"reference: works", "cpu: works,"} < {
        " ".join(line.split()[:2]) for line in capsys.readouterr().out.splitlines()
    }


@pytest.mark.parametrize(("mode", "size"), [("L", (1, 1)), ("RGBA", (300, 2))])
def test_blank_and_thin_pictures(tmp_path, capsys, mode, size):
    Image.new(mode, size).save(tmp_path / "blank.png")
    assert main(["demo", str(tmp_path / "blank.png"), "-o", str(tmp_path / "figure.png"), "--backend", "cpu"]) == 0
    assert "nan" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("notes.jpg", "notes.jpg is not an image"),
        ("missing.png", "cannot read missing.png: No such file"),
        ("cut.png", "cannot read cut.png: .*truncated"),
        (".", "cannot read"),
        ("whole.png -o whole.png", "would replace the image"),
        ("whole.png -o nowhere/figure.png", "there is no folder nowhere"),
        ("whole.png -o figure", "expected a name that ends in"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Image.effect_noise((64, 64), 50).save("whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:999])
    (tmp_path / "notes.jpg").write_text("no picture here")
    assert main(["demo", *arguments.split()]) == 1
    assert re.fullmatch(f"numbadcn: .*{message}.*\n", capsys.readouterr().err)
