"""Trains two of mmdetection's detectors with its own scripts to find shapes, on our kernels and on the peers'."""

import os
import re
import statistics
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import mmdetection
import torch

from benchmarks.common import table, versions

SEEDS, BATCH, SIDE, TIMED_STEPS = range(3), 8, 128, 60
_WRITING = threading.Lock()  # mmengine cannot read two configs at once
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


class Run(NamedTuple):
    title: str
    way: str
    seed: int = 0

    def train(self, folder: Path, steps: int) -> tuple[Path, str]:
        """Return the run's config, and what `tools/train.py` printed."""
        changes = {
            **JOBS[self.title].shrinking,
            "randomness.seed": self.seed,
            "default_hooks.logger": {"type": "LoggerHook", "interval": 10},
            "custom_imports": {"imports": ["benchmarks.turns", *["benchmarks.mmcv_peers"] * (self.way == "peer")]},
            "custom_hooks": [{"type": "TakeTurns", "path": str(folder / "turn")}],
        }
        with _WRITING:
            work = Path(tempfile.mkdtemp(dir=folder))
            config = mmdetection.write_config(JOBS[self.title].config, folder, work, steps, BATCH, changes)
        return config, mmdetection.run_tool("train", config, *["--amp"] * (self.way == "amp"))

    def costs(self, folder: Path) -> list[str]:
        """Return the seconds of a step and the peak megabytes, as mmengine logs them in a short run."""
        logged = re.findall(r"Iter\(train\).* time: ([\d.]+) .* memory: (\d+)", self.train(folder, TIMED_STEPS)[1])
        times, peaks = zip(*logged[1:], strict=True)
        return [f"{statistics.median(map(float, times)):.3f}", max(peaks, key=int)]

    def score(self, folder: Path) -> str:
        found = f"{mmdetection.score(self.train(folder, JOBS[self.title].steps)[0]):.3f}"
        print(self, "has an mAP of", found, flush=True)
        return found


def sections() -> Iterator[tuple[str, str]]:
    os.environ |= {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    firsts = [Run(title, way) for title in JOBS for way in WAYS]
    runs = [*firsts, *(run._replace(seed=seed) for seed in SEEDS[1:] for run in firsts if run.way != "amp")]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(runs)) as threads:
        mmdetection.write_shapes(folder := Path(name), "train", 2000, SIDE)
        mmdetection.write_shapes(folder, "test", 100, SIDE)
        costs = dict(zip(firsts, threads.map(lambda run: run.costs(folder), firsts), strict=True))
        print("Costs:", costs, flush=True)
        scores = dict(zip(runs, threads.map(lambda run: run.score(folder), runs), strict=True))
    rows = [
        [first.title, WAYS[first.way], ", ".join(scores[run] for run in runs if run[:2] == first[:2]), *costs[first]]
        for first in firsts
    ]
    text = table(["Detector", "Operator", "mAP of each seed", "Seconds a step", "Peak MB"], rows)
    yield "jobs gpu", f"{text}\n\n{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch', 'mmdet')}."
