"""`numbadcn bench`. These tests are skipped, with those of the files, without the onnx package."""

import re

import pytest

from numbadcn.cli import main
from tests.layers.test_onnx_files import WEIGHTS, model_of

BODY = """
    offsets = Conv(x, moves)  moved = DeformConv<pads=[1, 1, 1, 1]>(x, w3, offsets)  s = Add(moved, x)  r = Relu(s)
    pool = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)  up = Resize<mode="linear">(pool, , twice)  y = Tanh(up)
"""


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model_of(BODY, "float[1, 4, H, W] x", **WEIGHTS).SerializeToString())
    return str(path)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_row_for_each_layer_and_for_the_whole(path, capsys, backend):
    assert main(["bench", path, "--batch", "2", "--size", "6", "8", "--dtype", "float16", "--backend", backend]) == 0
    title, _, *rows, total, whole = (re.split("  +", line) for line in capsys.readouterr().out.splitlines())
    assert "float16 (2, 4, 6, 8)" in title[0]
    assert [row[:3] for row in rows] == [
        ["offsets", "convolution 1x1", "2x18x6x8"],
        ["moved", "deformable 3x3 + residual", "2x4x6x8"],
        ["pool", "max pool", "2x4x3x4"],
        ["up", "sample", "2x4x6x8"],
        ["y", "elementwise", "2x4x6x8"],
    ]
    assert float(total[1]) == pytest.approx(sum(float(row[3]) for row in rows), abs=0.004)
    assert whole[0] == "Whole" and float(whole[1]) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--size has 0 numbers; expected 2"),
        (["--size", "6", "0"], "--size"),
        (["--size", "6", "6", "--batch", "0"], "--batch"),
        (["--size", "1", "1"], "MaxPool 'pool'"),
    ],
)
def test_a_bad_size_is_one_line(path, capsys, arguments, message):
    assert main(["bench", path, "--backend", "cpu", *arguments]) == 1
    assert re.fullmatch(f"numbadcn: .*{message}.*\n", capsys.readouterr().err)


def test_a_file_that_is_no_model(capsys):
    assert main(["bench", __file__]) == 1
    assert "is damaged, or is not an ONNX file" in capsys.readouterr().err
