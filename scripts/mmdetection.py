"""Trains and tests mmdetection's configs with its own scripts, on generated pictures of shapes.

    python scripts/mmdetection.py dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco.py

Each config that is named takes a step in `tools/train.py`, which validates and saves it, and is then scored by
`tools/test.py`. If none is named, all that use a deformable operator are run, one after another.
"""

import contextlib
import copy
import importlib.util
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from mmengine import Config
from PIL import Image, ImageDraw

SIDES = {"triangle": 3, "square": 4, "disc": 16}  # of each class's polygon
_DEFORMABLE = re.compile(
    r"'(DCN|DCNv2|\w*DeformRoIPoolPack|DyHead|DeformableDETR|DINO|DDQDETR|GroundingDINO|MSDeformAttnPixelDecoder"
    r"|(GARPN|GARetina|RepPoints|VFNet|TOOD|CascadeRPN|NASFCOS|Centripetal|ATSSVLFusion)Head)'"
    r"|'(with_deform|use_deform|use_dcn|dcn_on_last_conv)': True"
)
_DOWNLOADS = "pretrained", "load_from"


def home() -> Path:
    """Return the folder of mmdetection's `tools` and `configs`, which its wheel carries."""
    return Path(importlib.util.find_spec("mmdet").origin).with_name(".mim")


def write_shapes(folder: Path, name: str, count: int, side: int) -> None:
    """Write `count` pictures of one to three shapes on noise, with their boxes, outlines and maps, as in COCO."""
    random, images, annotations = np.random.default_rng(list(name.encode())), [], []
    (folder / name / "maps").mkdir(parents=True)
    for index in range(count):
        picture = Image.fromarray(random.integers(0, 96, (side, side, 3), np.uint8))
        classes = Image.new("L", picture.size, len(SIDES))
        for quarter in random.permutation(4)[: random.integers(1, 4)]:
            kind, radius = int(random.integers(len(SIDES))), random.uniform(0.12, 0.24) * side
            centre = random.uniform(radius, side / 2 - radius, 2) + np.array(divmod(quarter, 2)) * side / 2
            corners = list(SIDES.values())[kind]
            angles = random.uniform(0, math.tau) + math.tau * np.arange(corners) / corners
            outline = centre + radius * np.stack([np.cos(angles), np.sin(angles)], 1)
            ImageDraw.Draw(picture).polygon(outline.ravel().tolist(), tuple(random.integers(128, 256, 3)))
            ImageDraw.Draw(classes).polygon(outline.ravel().tolist(), kind)
            box = [*outline.min(0), *np.ptp(outline, 0)]
            shape = {"bbox": box, "area": box[2] * box[3], "segmentation": [outline.ravel().tolist()], "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "image_id": index, "category_id": kind, **shape})
        picture.save(folder / name / f"{index}.png", compress_level=0)
        classes.save(folder / name / "maps" / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "width": side, "height": side})
    categories = [{"id": index, "name": name} for index, name in enumerate(SIDES)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / f"{name}.json").write_text(json.dumps(content), "utf-8")


def _for_shapes(value: object, classes: int) -> object:
    """Return part of a config for our few classes, with no weights to download and no norm that needs several GPUs."""
    if isinstance(value, list | tuple):
        return type(value)(_for_shapes(each, classes) for each in value)
    if not isinstance(value, dict):
        return "BN" if value == "SyncBN" else value
    changed = {name: len(SIDES) for name in ("num_classes", "num_things_classes") if value.get(name) == classes}
    if len(value.get("class_weight") or ()) > classes:
        changed["class_weight"] = value["class_weight"][classes - len(SIDES) :]
    kept = {name: _for_shapes(each, classes) for name, each in value.items() if name not in _DOWNLOADS}
    return None if value.get("type") == "Pretrained" else kept | changed


def _loader(folder: Path, name: str, batch: int, original: Config) -> dict[str, object]:
    is_training, model = name == "train", str(original.model)
    has_maps = bool(re.search("semantic_head|'num_stuff_classes': [1-9]", model))
    keys = "img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "text", "custom_entities", "border"
    pipeline = [{"type": "LoadImageFromFile", "to_float32": True}, {"type": "Resize", "scale_factor": 1.0}]
    if is_training:
        pipeline.insert(1, {"type": "LoadAnnotations", "with_mask": "mask" in model.lower(), "with_seg": has_maps})
    else:  # detectors of centres and corners read the border that this adds
        pipeline += [each for each in original.get("test_pipeline", []) if each["type"] == "RandomCenterCropPad"]
    dataset = {
        "type": "CocoDataset",
        "metainfo": {"classes": tuple(SIDES)},
        "ann_file": str(folder / f"{name}.json"),
        "data_prefix": {"img": str(folder / name), "seg": str(folder / name / "maps")},
        "pipeline": [*pipeline, {"type": "PackDetInputs", "meta_keys": keys}],
        "test_mode": not is_training,
        "return_classes": "language_model" in model,
    }
    sampler = {"type": "InfiniteSampler"} if is_training else {"type": "DefaultSampler", "shuffle": False}
    return {"batch_size": batch, "num_workers": 0, "dataset": dataset, "sampler": sampler}


def write_config(name: str, shapes: Path, work: Path, steps: int, batch: int, changes: Mapping[str, object]) -> Path:
    """Write one of mmdetection's configs again, for the pictures in `shapes` and a short run, with dotted `changes`."""
    original = Config.fromfile(home() / "configs" / name)
    model = original.model.to_dict()
    classes = re.search(r"'num_(?:things_)?classes': (\d+)", str(model))
    evaluator = {"type": "CocoMetric", "ann_file": str(shapes / "test.json")}
    config = {
        "default_scope": "mmdet",
        "work_dir": str(work),
        "model": _for_shapes(model, int(classes[1]) if classes else 0),
        "optim_wrapper": original.optim_wrapper.to_dict(),
        "param_scheduler": [
            {"type": "LinearLR", "start_factor": 1e-3, "by_epoch": False, "end": 50},
            {"type": "CosineAnnealingLR", "by_epoch": False, "end": steps},
        ],
        "train_cfg": {"type": "IterBasedTrainLoop", "max_iters": steps, "val_interval": steps},
        "train_dataloader": _loader(shapes, "train", batch, original),
        "log_processor": {"by_epoch": False},
        "default_hooks": {"checkpoint": {"type": "CheckpointHook", "by_epoch": False, "save_optimizer": False}},
        "randomness": {"seed": 0},
    }
    for stage in ("val", "test"):
        config |= {f"{stage}_cfg": {}, f"{stage}_evaluator": evaluator}
        config[f"{stage}_dataloader"] = _loader(shapes, "test", 1, original)
    (config := Config(config)).merge_from_dict(copy.deepcopy(changes))  # which takes `_delete_` out of what it is given
    work.mkdir(parents=True, exist_ok=True)
    config.dump(work / "config.py")
    return work / "config.py"


def run_tool(name: str, *arguments: object, **variables: str) -> str:
    """Run one of mmdetection's scripts under `numbadcn run`, and return what it printed."""
    command = [sys.executable, "-m", "numbadcn", "run", home() / "tools" / f"{name}.py", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)
    if done.returncode:
        raise RuntimeError(f"{name}.py failed:\n{done.stderr[-3000:]}")
    return done.stdout


def score(config: Path) -> float:
    """Return the mAP that `tools/test.py` gives a config's last checkpoint. One with no detections has 0."""
    checkpoint = config.with_name("last_checkpoint").read_text("utf-8")
    # mmengine's checkpoints hold objects that PyTorch's safe loading refuses. We have just written this one.
    printed = run_tool("test", config, checkpoint, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
    found = re.search(r"coco/bbox_mAP: ([\d.]+)", printed)
    return float(found[1]) if found else 0.0


def deformable_configs() -> Iterator[str]:
    for path in sorted((folder := home() / "configs").glob("[!_]*/**/*.py")):
        with contextlib.suppress(FileNotFoundError, ImportError):  # a few name files or packages that are not there
            if _DEFORMABLE.search(str(Config.fromfile(path, import_custom_modules=False).get("model"))):
                yield path.relative_to(folder).as_posix()


def main() -> None:
    with tempfile.TemporaryDirectory() as shapes:
        write_shapes(Path(shapes), "train", 8, 256)
        write_shapes(Path(shapes), "test", 1, 256)
        for name in sys.argv[1:] or deformable_configs():
            with tempfile.TemporaryDirectory() as work:
                try:
                    run_tool("train", config := write_config(name, Path(shapes), Path(work), 1, 2, {}))
                    print(name, "has an mAP of", score(config), flush=True)
                except (RuntimeError, AttributeError) as error:
                    print(name, "failed:", str(error).splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
