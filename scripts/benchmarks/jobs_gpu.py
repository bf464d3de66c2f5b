"""Trains two of mmdetection's detectors with its own scripts to find shapes, on our kernels and on the peers'."""

import os
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import mmdetection
import torch

from benchmarks.common import table

SEEDS, AT_ONCE, TIMED_STEPS, BATCH, SIDE = range(3), 14, 40, 8, 128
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


def _trained(job: Job, folder: Path, way: str, seed: int, steps: int) -> tuple[Path, str]:
    """Train in one `way`, which is "ours", "peer" or "amp". Return the config, and what the script printed."""
    changes = {**job.shrinking, "randomness.seed": seed, "default_hooks.logger": {"type": "LoggerHook", "interval": 10}}
    if way == "peer":
        changes["custom_imports"] = {"imports": ["benchmarks.mmcv_peers"]}
    work = Path(tempfile.mkdtemp(dir=folder))
    config = mmdetection.write_config(job.config, folder, work, steps, BATCH, changes)
    return config, mmdetection.run_tool("train", config, *["--amp"] * (way == "amp"))


def _learned(job: Job, folder: Path, way: str, seed: int) -> float:
    return mmdetection.score(_trained(job, folder, way, seed, job.steps)[0])


def _cost(job: Job, folder: Path, way: str) -> list[str]:
    """Return the seconds of a step and the peak MB, as mmengine logs them, of a run that has the GPU to itself."""
    logged = re.findall(r" time: ([\d.]+) .* memory: (\d+)", _trained(job, folder, way, 0, TIMED_STEPS)[1])[1:]
    return [f"{statistics.median(float(time) for time, _ in logged):.3f}", str(max(int(peak) for _, peak in logged))]


def sections() -> Iterator[tuple[str, str]]:
    os.environ |= {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(AT_ONCE) as pool:
        mmdetection.write_shapes(folder := Path(name), "train", 2000, SIDE)
        mmdetection.write_shapes(folder, "test", 100, SIDE)
        runs = {
            (title, way): [
                pool.submit(_learned, job, folder, way, seed) for seed in SEEDS[: 1 if way == "amp" else None]
            ]
            for title, job in JOBS.items()
            for way in WAYS
        }
        scores = {key: ", ".join(f"{each.result():.3f}" for each in found) for key, found in runs.items()}
        rows = [[title, WAYS[way], found, *_cost(JOBS[title], folder, way)] for (title, way), found in scores.items()]
    text = table(["Detector", "Operator", "mAP of each seed", "Seconds a step", "Peak MB"], rows)
    yield "jobs gpu", f"{text}\n\n{torch.cuda.get_device_name()}."
