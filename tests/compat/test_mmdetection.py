"""mmdetection's own `tools/train.py` and `tools/test.py` run to their end, unedited, on the CPU."""

import importlib.util
import re
from pathlib import Path

import pytest

if not importlib.util.find_spec("mmdet"):
    pytest.skip("needs mmdet", allow_module_level=True)

pytestmark = pytest.mark.slow


def train_and_test(title, folder, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    import mmdetection
    from benchmarks.jobs_gpu import JOBS

    mmdetection.write_shapes(folder, "train", 16, 64)
    mmdetection.write_shapes(folder, "test", 2, 64)
    changes = JOBS[title].shrinking | {"default_hooks.logger": {"type": "LoggerHook", "interval": 20}}
    config = mmdetection.write_config(JOBS[title].config, folder, folder / "work", 60, 2, changes)
    printed = mmdetection.run_tool("train", config)
    losses = [float(each) for each in re.findall(r" loss: (\S+)", printed)]
    assert losses[-1] < losses[0]
    assert mmdetection.score(config) == float(re.search(r"coco/bbox_mAP: (\S+)", printed)[1])


def test_faster_rcnn(tmp_path, monkeypatch):
    train_and_test("Faster R-CNN with DCNv2", tmp_path, monkeypatch)


def test_deformable_detr(tmp_path, monkeypatch):
    train_and_test("Deformable DETR", tmp_path, monkeypatch)
