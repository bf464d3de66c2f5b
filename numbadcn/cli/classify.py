"""`numbadcn classify` prints Inception-v4's top classes for a photograph."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy import special

import numbadcn as nd
from numbadcn.viz import _photographs

SIDE = 299
_RESIZED = 341  # the shorter side, of which the crop keeps 0.875


def prepare(picture: np.ndarray) -> np.ndarray:
    """Return a picture as (1, 3, 299, 299) in [-1, 1], after timm's bicubic resize and centre crop."""
    image = Image.fromarray(
        np.rint(255 * np.broadcast_to(picture.clip(0, 1), (*picture.shape[:2], 3))).astype(np.uint8)
    )
    resized = np.array([_RESIZED * side // min(image.size) for side in image.size])
    corner, scale = np.rint((resized - SIDE) / 2), image.size / resized
    crop = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, (*corner * scale, *(corner + SIDE) * scale))
    return np.asarray(crop, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1


def _read_labels(path: Path, classes: int) -> list[str]:
    try:
        labels = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start})") from None
    if len(labels) != classes:
        raise ValueError(
            f"{path} has {len(labels)} labels; expected {classes}, one a line for each of the weights' classes"
        )
    return labels


def run(path: Path, weights: Path, labels: Path | None, top: int, count_include_pad: bool, backend: str) -> None:
    if top < 1:
        raise ValueError(f"--top is {top}; expected at least 1")
    images = prepare(_photographs.read(path)[0])
    model = nd.models.InceptionV4(nd.formats.read_weights(weights), count_include_pad)
    names = _read_labels(labels, model.classes) if labels else [""] * model.classes
    logits = model(images, backend=backend)[0].astype(np.float64)
    if not np.isfinite(logits).all():
        raise ValueError(f"{weights} gives scores that are not finite; expected trained weights")
    shares = special.softmax(logits)
    for number in np.argsort(-logits, kind="stable")[:top]:
        print(f"{shares[number]:7.2%}  class {number:<4}  {names[number]}".rstrip())
