"""Trains two of mmdetection's detectors with its own scripts to find shapes, on our kernels and on the peers'."""

import os
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import mmdetection
import torch

from benchmarks.common import table

SEEDS, BATCH, SIDE = range(3), 8, 128
WAYS = {"peer": "The peer's", "ours": "Ours", "amp": "Ours, with `--amp`"}
_FROM_SCRATCH = {
    "model.backbone.frozen_stages": -1,
    "model.backbone.norm_eval": False,
    "model.backbone.norm_cfg.requires_grad": True,
    "optim_wrapper": {
        "_delete_": True,
        "type": "OptimWrapper",
        "optimizer": {"type": "AdamW", "lr": 1e-3},
        "clip_grad": {"max_norm": 1.0},
    },
}
_ATTENTION = {"embed_dims": 128, "num_heads": 4, "dropout": 0.0}
_FEED = {"embed_dims": 128, "feedforward_channels": 256, "ffn_drop": 0.0}


class Job(NamedTuple):
    config: str
    steps: int
    shrinking: Mapping[str, object]


JOBS = {
    "Faster R-CNN with DCNv2": Job(
        "dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py",
        300,
        _FROM_SCRATCH
        | {
            "model.backbone.base_channels": 16,
            "model.neck": {"in_channels": [64, 128, 256, 512], "out_channels": 64},
            "model.rpn_head": {"in_channels": 64, "feat_channels": 64},
            "model.roi_head.bbox_roi_extractor.out_channels": 64,
            "model.roi_head.bbox_head": {"in_channels": 64, "fc_out_channels": 256},
            "model.train_cfg.rpn_proposal": {"nms_pre": 200, "max_per_img": 100},
            "model.train_cfg.rcnn.sampler.num": 32,
            "model.test_cfg.rpn": {"nms_pre": 200, "max_per_img": 50},
        },
    ),
    "Deformable DETR": Job(
        "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py",
        600,
        _FROM_SCRATCH
        | {
            "model.backbone": {"depth": 18, "base_channels": 16},
            "model.neck": {"in_channels": [32, 64, 128], "out_channels": 128, "norm_cfg": {"num_groups": 8}},
            "model.encoder": {"num_layers": 1, "layer_cfg": {"self_attn_cfg": _ATTENTION, "ffn_cfg": _FEED}},
            "model.decoder.num_layers": 2,
            "model.decoder.layer_cfg": {"self_attn_cfg": _ATTENTION, "cross_attn_cfg": _ATTENTION, "ffn_cfg": _FEED},
            "model.positional_encoding.num_feats": 64,
            "model.bbox_head.embed_dims": 128,
            "model.num_queries": 12,
            "model.test_cfg.max_per_img": 12,
        },
    ),
}


class Outcome(NamedTuple):
    score: float
    seconds: float  # of a step
    peak_mb: int


def _outcome(job: Job, folder: Path, way: str, seed: int) -> Outcome:
    """Train and test in one `way`, which is "ours", "peer" or "amp". The costs are those that mmengine logs."""
    changes = {**job.shrinking, "randomness.seed": seed, "default_hooks.logger": {"type": "LoggerHook", "interval": 10}}
    if way == "peer":
        changes["custom_imports"] = {"imports": ["benchmarks.mmcv_peers"]}
    work = Path(tempfile.mkdtemp(dir=folder))
    config = mmdetection.write_config(job.config, folder, work, job.steps, BATCH, changes)
    printed = mmdetection.run_tool("train", config, *["--amp"] * (way == "amp"))
    times, peaks = zip(*re.findall(r"Iter\(train\).* time: ([\d.]+) .* memory: (\d+)", printed)[1:], strict=True)
    return Outcome(mmdetection.score(config), statistics.median(map(float, times)), max(map(int, peaks)))


def _row(title: str, folder: Path, way: str) -> list[str]:
    """Run a job for each seed, one after another: processes that share a GPU slow each other down badly."""
    outcomes = [_outcome(JOBS[title], folder, way, seed) for seed in SEEDS[: 1 if way == "amp" else None]]
    scores, seconds, peaks = zip(*outcomes, strict=True)
    listed = ", ".join(f"{score:.3f}" for score in scores)
    return [title, WAYS[way], listed, f"{statistics.median(seconds):.3f}", str(max(peaks))]


def sections() -> Iterator[tuple[str, str]]:
    os.environ |= {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as name:
        mmdetection.write_shapes(folder := Path(name), "train", 2000, SIDE)
        mmdetection.write_shapes(folder, "test", 100, SIDE)
        rows = [_row(title, folder, way) for title in JOBS for way in WAYS]
    text = table(["Detector", "Operator", "mAP of each seed", "Seconds a step", "Peak MB"], rows)
    yield "jobs gpu", f"{text}\n\n{torch.cuda.get_device_name()}."
