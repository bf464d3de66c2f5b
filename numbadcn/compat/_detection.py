"""Gives the operators that detectors need beside the deformable ones. torchvision does the work wherever it can."""

import importlib
from types import ModuleType

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from numbadcn.compat._rows import Work

_AVERAGE, (_NAIVE, _LINEAR, _GAUSSIAN) = 1, range(3)  # mmcv's numbers for a mode of pooling, and for soft NMS


def _torchvision() -> ModuleType:
    """Return torchvision's operators. They are imported late, so that `install` neither needs nor loads them."""
    return importlib.import_module("torchvision.ops")


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _with_area(boxes: Tensor, offset: int) -> Tensor:
    """Return boxes whose sides are `offset` longer, as codebases that count both end pixels take them to be."""
    boxes = _widened(boxes)
    return torch.cat([boxes[:, :2], boxes[:, 2:4] + offset], 1) if offset else boxes[:, :4]


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Return the boxes that mmcv's non-maximum suppression keeps, from the best score down."""
    boxes = _with_area(boxes, offset)
    return _torchvision().nms(boxes, scores.to(boxes.dtype), iou_threshold)


def nms_in_order(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Return the boxes that maskrcnn-benchmark's suppression keeps, in the order in which they came."""
    return nms(boxes, scores, threshold, 1).sort().values


def nms_by_label(boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Do what `nms_in_order` does, among the boxes of each label."""
    boxes = _with_area(boxes, 1)
    return _torchvision().batched_nms(boxes, scores.to(boxes.dtype), labels.long(), threshold).sort().values


def _overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the intersection over union of a box with others. A loop over boxes is far quicker in NumPy."""
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    return np.divide(shared, union, np.zeros_like(shared), where=union != 0)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Return the boxes that soft suppression keeps, and write each with its lowered score into the first `dets`."""
    corners, lowered = _with_area(boxes, offset).numpy(force=True), _widened(scores).numpy(force=True).copy()
    left, kept = np.arange(len(corners)), []
    while left.size:
        kept.append(best := left[lowered[left].argmax()])
        left = left[left != best]
        overlap = _overlaps(corners[best], corners[left])
        if method == _GAUSSIAN:
            lowered[left] *= np.exp(-(overlap**2) / sigma)
        else:
            lowered[left] *= np.where(overlap < iou_threshold, 1, 1 - overlap if method == _LINEAR else 0)
        left = left[lowered[left] >= min_score]
    order = torch.tensor(kept, dtype=torch.int64)
    dets[: len(kept), :4], dets[: len(kept), 4] = boxes[order], torch.from_numpy(lowered)[order]
    return order


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """Return a list for each box that suppression keeps: that box, and then those that it suppresses."""
    values, groups = _widened(dets).numpy(force=True), []
    left = np.argsort(-values[:, 4], kind="stable")
    while left.size:
        is_matched = np.append(True, _overlaps(values[left[0], :4], values[left[1:], :4]) >= iou_threshold)
        groups.append(left[is_matched].tolist())
        left = left[~is_matched]
    return groups


def roi_align(
    rois: Tensor,
    input: Tensor,
    pooled: tuple[int, int],
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int = _AVERAGE,
    aligned: bool = False,
    **_: object,
) -> Work:
    if pool_mode != _AVERAGE:
        raise NotImplementedError("roi_align with pool_mode='max' is missing: numbadcn stands in only for 'avg'")

    def align(input: Tensor) -> Tensor:
        wide = _widened(input)  # torchvision would round the boxes to a half type
        options = pooled, spatial_scale, sampling_ratio, bool(aligned)
        return _torchvision().roi_align(wide, rois.to(wide.dtype), *options).to(input.dtype)

    return Work(align, {"input": input})


def focal_loss(
    input: Tensor, target: Tensor, gamma: float, alpha: float, weight: Tensor | None = None, **_: object
) -> Work:
    """Return the work of mmcv's focal loss, whose classes count from 0. Any other target is the background."""

    def losses(input: Tensor) -> Tensor:
        wide, classes = _widened(input), torch.arange(input.shape[1], device=input.device)
        is_target = (target[:, None] == classes).to(wide.dtype)
        found = _torchvision().sigmoid_focal_loss(wide, is_target, alpha, gamma)
        if weight is not None and weight.numel():
            found = found * (1 + (is_target * (weight - 1)).sum(1, keepdim=True))
        return found.to(input.dtype)

    return Work(losses, {"input": input})


def focal_loss_from_one(input: Tensor, target: Tensor, gamma: float, alpha: float, **_: object) -> Work:
    """Return the work of maskrcnn-benchmark's focal loss. Its background is 0, and it ignores a negative target."""
    losses = focal_loss(input, target - 1, gamma, alpha).function
    return Work(lambda input: losses(input) * (target >= 0)[:, None], {"input": input})


def masked_im2col_forward(
    features: Tensor,
    rows: Tensor,
    columns: Tensor,
    output: Tensor,
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
) -> None:
    """Write the im2col matrix of one image, at some of its pixels only."""
    windows = functional.pad(features[0], (pad_w, pad_w, pad_h, pad_h)).unfold(1, kernel_h, 1).unfold(2, kernel_w, 1)
    output.copy_(windows[:, rows, columns].movedim(1, -1).flatten(0, 2))


def masked_col2im_forward(values: Tensor, rows: Tensor, columns: Tensor, output: Tensor, **sizes: int) -> None:
    output[0, :, rows, columns] = values.to(output.dtype)
