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
    """Pool boxes as mmcv does. This is torchvision's `roi_align(aligned=True)`, in which each bin can be moved.

    Gradients are the true ones, where mmcv's differ for samples at the border. Boxes have none. Only samples near the
    image are visited, so a huge box costs no more than the image does.

    A box that is not finite gives NaN, as does a NaN offset, and neither adds to the input's gradient. An image index
    that is out of range is an error. On a GPU, which cannot be asked without a wait, that box gives NaN instead.

    `backend` is as in `deform_conv2d`.

    Args:
        input: The images, (N, C, H, W), with under 2**30 pixels in all.
        rois: The boxes, (R, 5). Each is an image's index, and then x1, y1, x2 and y2.
        offset: A move for each bin, (R, 2, Ph, Pw), with x first. `None` or an empty array stands for zeros.
        output_size: The bins of a box, (Ph, Pw), or an int for a square. All the boxes must have under 2**30 bins.
        spatial_scale: The factor that turns a box's coordinates into the input's pixels.
        sampling_ratio: The samples along each side of a bin, up to 256. With 0 or less there is about one to a pixel.
        gamma: The share of its box's side by which an offset of 1 moves a bin.

    Returns:
        The mean of each bin's samples, (R, C, Ph, Pw).

    Examples:
        >>> ramp, box = np.tile(np.arange(8.0), (1, 1, 8, 1)), np.array([[0, 2.5, 2, 6.5, 6]])
        >>> nd.deform_roi_pool(ramp, box, None, output_size=(1, 2))
        array([[[[3., 5.]]]])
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
    """Pool boxes as DCNv2 does, where each bin reads a channel of its own.

    A box is rounded to whole pixels, and a bin is the mean of those of its samples that lie inside the image. Bin
    (i, j) of output channel o reads input channel `(o * Gh + i * Gh // Ph) * Gw + j * Gw // Pw`, as in Paddle's
    `deformable_roi_pooling`. Its offset is at `(i * Zh // Ph, j * Zw // Pw)`. The slope at a whole pixel is zero.

    Each of the three sizes is (height, width), or an int for a square. See `deform_roi_pool` for the other arguments.

    Args:
        input: The images, (N, output_dim * Gh * Gw, H, W).
        offset: The moves, (R, 2 * classes, Zh, Zw), with x first; or `None`. The classes must divide `output_dim`.
        pooled_size: The bins of a box, (Ph, Pw).
        output_dim: The channels of the result.
        group_size: The regions of a box, (Gh, Gw). A bin reads the channel for its region.
        part_size: The parts of a box, (Zh, Zw), each with its own offset. The default is `pooled_size`.
        sample_per_part: The samples along each side of a bin, up to 256.
        trans_std: The share of its box's side by which an offset of 1 moves a bin. The default turns the offsets off.

    Returns:
        The result, (R, output_dim, Ph, Pw).

    Examples:
        >>> maps, box = np.ones((1, 5 * 3 * 3, 16, 16)), np.array([[0.0, 2, 2, 12, 12]])
        >>> nd.deform_psroi_pool(maps, box, None, 1.0, pooled_size=3, output_dim=5, group_size=3).shape
        (1, 5, 3, 3)
    """
    return run(deform_psroi_pool, locals())


deform_psroi_pool_backward = backward_of(deform_psroi_pool)
