"""Declares deformable pooling of regions of interest: mmcv's, and DCNv2's position-sensitive one."""

import math
from collections.abc import Sequence

import numpy as np

from numbadcn.core.arrays import Array, ArrayT, Native, library_of
from numbadcn.core.arrays.base import check_real
from numbadcn.core.geometry import SIDE_LIMIT, PerAxis, Window, frozen, per_axis, whole_number
from numbadcn.core.specs import Shape, Spec
from numbadcn.core.tables import Table
from numbadcn.ops.backends import chosen_backend
from numbadcn.ops.checks import check_input, checked_scale, shape_of
from numbadcn.ops.declaration import Arguments, Option, declared, run
from numbadcn.ops.gradients import backward_of
from numbadcn.ops.views import Viewed
from numbadcn.problems import Forward, Operands, Operation
from numbadcn.sampling.boxes import Boxes
from numbadcn.sampling.rules import checked_rule
from numbadcn.sampling.taps import Taps

_MOST_SAMPLES = 256  # along a bin's side
_MEETING = 6  # samples along an axis that can read one pixel, when they are over half a pixel apart


def stands_for_zeros(offset: Sequence[int], rois: Sequence[int]) -> bool:
    """Return whether an offset of this shape is a placeholder, and not the offsets of no boxes."""
    return 0 in offset[1:] or (0 in offset and not (len(offset) == 4 and 0 in rois))


def _check_indices(given: dict[str, Native], options: Arguments, backend: str | None) -> dict[str, Table]:
    """Refuse a box whose image is not in the batch, if the boxes can be read without a wait."""
    library, image = library_of("rois", rois := given["boxes"]), shape_of("input", given["input"])
    check_real("rois", (boxes := library.outline("rois", rois)).dtype)
    stay = boxes.device is not None and chosen_backend(backend, boxes.device) == "cuda"
    if boxes.shape[1:] == (5,) and len(image) == 4 and library.has_values(rois) and not stay:
        indices = library.borrow(rois)[:, 0].astype(np.float64)
        if (wrong := np.flatnonzero(~((indices >= 0) & (indices < image[0])))).size:
            raise ValueError(
                f"rois gives box {wrong[0]} the image index {indices[wrong[0]]:g}; "
                f"expected that of one of the input's {image[0]} images"
            )
    return {}


def _checked_samples(name: str, count: int, least: int) -> int:
    if whole_number(name, count, least) > _MOST_SAMPLES:
        raise ValueError(f"{name} is {count}; expected at most {_MOST_SAMPLES}")
    return max(frozen(name, count), 0)


def aligned_boxes(output_size: PerAxis, spatial_scale: float, sampling_ratio: int, gamma: float) -> Boxes:
    bins = per_axis("output_size", output_size, 2)
    samples = _checked_samples("sampling_ratio", sampling_ratio, -SIDE_LIMIT)
    scales = checked_scale(spatial_scale, "spatial_scale"), checked_scale(gamma, "gamma")
    return Boxes(False, bins, bins, (1, 1), samples, *scales)


def sensitive_boxes(
    spatial_scale: float,
    pooled_size: PerAxis,
    output_dim: int,
    group_size: PerAxis,
    part_size: PerAxis | None,
    sample_per_part: int,
    trans_std: float,
) -> tuple[Boxes, int]:
    """Check the options of `deform_psroi_pool`, and return its boxes and its output's channels."""
    bins, maps = per_axis("pooled_size", pooled_size, 2), per_axis("group_size", group_size, 2)
    parts = bins if part_size is None else per_axis("part_size", part_size, 2)
    scales = checked_scale(spatial_scale, "spatial_scale"), checked_scale(trans_std, "trans_std")
    boxes = Boxes(True, bins, parts, maps, _checked_samples("sample_per_part", sample_per_part, 1), *scales)
    return boxes, whole_number("output_dim", output_dim, 1)


def count_classes(image: Shape, rois: Shape, offset: Shape | None, boxes: Boxes, filters: int | None) -> int:
    """Check the three shapes, and return the classes. `filters` are the output's channels, if given."""
    check_input(image, 2)
    if len(rois) != 2 or rois[1] != 5:
        raise ValueError(f"rois has shape {rois}; expected (R, 5): an image's index, x1, y1, x2 and y2 for each box")
    if filters and image[1] != (channels := filters * math.prod(boxes.maps)):
        raise ValueError(
            f"input has shape {image}; expected {channels} channels, "
            f"for output_dim {filters} and group_size {boxes.maps}"
        )
    if offset is None:
        return 1
    classes = max(offset[1] // 2, 1) if filters and len(offset) == 4 else 1
    if offset != (rois[0], 2 * classes, *boxes.parts) or (filters or 1) % classes:
        pairs, divide = ("2 * classes", f", with classes that divide output_dim {filters}") if filters else ("2", "")
        raise ValueError(
            f"offset has shape {offset}; expected ({rois[0]}, {pairs}, {boxes.parts[0]}, {boxes.parts[1]}){divide}"
        )
    return classes


def check(given: Operands[Spec], boxes: Boxes, filters: int | None = None) -> Viewed:
    image, rois = given.input, given.boxes
    if given.offset and stands_for_zeros(given.offset.shape, rois.shape):
        given = Operands(image, boxes=rois, grad=given.grad)
    classes = count_classes(image.shape, rois.shape, given.offset and given.offset.shape, boxes, filters)
    (items, channels, *size), count = image.shape, rois.shape[0]
    sides = count * classes * max(boxes.bins[0], boxes.parts[0]), max(boxes.bins[1], boxes.parts[1])
    if max(items * size[0] * size[1], sides[0] * sides[1], *size) >= SIDE_LIMIT:
        raise ValueError(
            f"input and rois have shapes {image.shape} and {rois.shape}, with {boxes.bins} bins to a box; "
            "expected under 2**30 pixels in the batch, and under 2**30 bins"
        )
    kernel, out_size = (boxes.samples or _MEETING,) * 2, (count * boxes.bins[0], boxes.bins[1])
    window = Window(tuple(size), kernel, (0, 0), (0, 0), (0, 0), out_size)
    taps = Taps(checked_rule("linear", "replicate", 2), items, window, (1, 2), classes, boxes=boxes)
    output = Spec.dense((count, filters or channels, *boxes.bins), image.dtype, image.channels_last)
    return Viewed(Forward(Operation(taps, channels, sums_taps=True), output), given, output.shape)


def _check_aligned(given: Operands[Spec], **options: Option) -> Viewed:
    return check(given, aligned_boxes(**options))


def _check_sensitive(given: Operands[Spec], **options: Option) -> Viewed:
    return check(given, *sensitive_boxes(**options))


@declared(_check_aligned, {"rois": "boxes"}, constants=("rois",), intake=_check_indices)
def deform_roi_pool(
    input: ArrayT,
    rois: Array,
    offset: Array | None,
    output_size: PerAxis,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
    *,
    backend: str | None = None,
) -> ArrayT:
    """Pool as mmcv does: torchvision's `roi_align(aligned=True)`, with each bin moved by `gamma * offset` box sides.

    A box that is not finite gives NaN, as does a NaN offset. An image index that is out of range is an error; on a
    GPU, which cannot be asked without a wait, that box gives NaN.

    Args:
        input: (N, C, H, W).
        rois: (R, 5): an image's index, then x1, y1, x2 and y2, which `spatial_scale` turns into the input's pixels.
        offset: (R, 2, Ph, Pw), x first. `None` or an empty array stands for zeros.
        output_size: The bins, (Ph, Pw).
        sampling_ratio: The samples along each side of a bin, up to 256. 0 or less takes about one to a pixel.

    Returns:
        (R, C, Ph, Pw).
    """
    return run(deform_roi_pool, locals())


deform_roi_pool_backward = backward_of(deform_roi_pool)


@declared(_check_sensitive, {"rois": "boxes"}, constants=("rois",), intake=_check_indices)
def deform_psroi_pool(
    input: ArrayT,
    rois: Array,
    offset: Array | None,
    spatial_scale: float,
    pooled_size: PerAxis,
    output_dim: int,
    group_size: PerAxis = 1,
    part_size: PerAxis | None = None,
    sample_per_part: int = 4,
    trans_std: float = 0.0,
    *,
    backend: str | None = None,
) -> ArrayT:
    """Apply DCNv2's position-sensitive pooling. Boxes are rounded to whole pixels, which have no slope.

    Each of the three sizes is (height, width), or an int for a square. See `deform_roi_pool` for boxes that are wrong.

    Args:
        input: (N, output_dim * Gh * Gw, H, W), with its channels in that order.
        offset: (R, 2 * classes, Zh, Zw), x first, where the classes divide `output_dim`; or `None`.
        pooled_size: The bins, (Ph, Pw).
        group_size: The regions of a box, (Gh, Gw). A bin reads the channel for its region.
        part_size: The parts of a box, (Zh, Zw), each with its own offset. The default is `pooled_size`.
        sample_per_part: The samples along each side of a bin, up to 256.
        trans_std: The box sides by which an offset of 1 moves a bin. The default switches the offsets off.

    Returns:
        (R, output_dim, Ph, Pw).
    """
    return run(deform_psroi_pool, locals())


deform_psroi_pool_backward = backward_of(deform_psroi_pool)
