"""Deformable pooling of regions of interest: mmcv's, and DCNv2's position-sensitive one."""

import functools
from typing import Any

import numpy as np

from numbadcn._arrays import Array, library_of
from numbadcn._arrays.base import check_real
from numbadcn._geometry import SIDE_LIMIT, PerAxis, Window, frozen, per_axis, whole_number
from numbadcn._problem import Forward, Operation, Spec
from numbadcn.ops.checks import check_input
from numbadcn.ops.dcn import checked_scale
from numbadcn.ops.dispatch import chosen_backend, dispatch
from numbadcn.ops.gradients import Gradients, Only, Pass, gradients
from numbadcn.sampling.boxes import Boxes
from numbadcn.sampling.rules import checked_rule
from numbadcn.sampling.taps import Taps

_MOST_SAMPLES = 256  # along a bin's side
_MEETING = 6  # samples along an axis that can read one pixel, when they are over half a pixel apart


def deform_roi_pool(
    input: Array,
    rois: Array,
    offset: Array | None,
    output_size: PerAxis,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
    *,
    backend: str | None = None,
) -> Array:
    """mmcv's operator: torchvision's `roi_align(aligned=True)`, with each bin moved by `gamma * offset` box sides.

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
    boxes = aligned_boxes(output_size, spatial_scale, sampling_ratio, gamma)
    return dispatch("roi", check, _operands(input, rois, offset, backend), (boxes, None), backend)


def deform_psroi_pool(
    input: Array,
    rois: Array,
    offset: Array | None,
    spatial_scale: float,
    pooled_size: int,
    output_dim: int,
    group_size: int = 1,
    part_size: int | None = None,
    sample_per_part: int = 4,
    trans_std: float = 0.0,
    *,
    backend: str | None = None,
) -> Array:
    """DCNv2's position-sensitive pooling. Boxes are rounded to whole pixels; see `deform_roi_pool` for bad ones.

    Args:
        input: (N, output_dim * group_size**2, H, W). A bin reads the channel for its place in the box.
        offset: (R, 2 * classes, part_size, part_size), x first, where the classes divide `output_dim`; or `None`.
        pooled_size: The bins along a side, P. It is also the default `part_size`.
        sample_per_part: The samples along each side of a bin, up to 256.
        trans_std: The box sides by which an offset of 1 moves a bin. The default switches the offsets off.

    Returns:
        (R, output_dim, P, P).
    """
    options = sensitive_boxes(spatial_scale, pooled_size, output_dim, group_size, part_size, sample_per_part, trans_std)
    return dispatch("roi", check, _operands(input, rois, offset, backend), options, backend)


def deform_roi_pool_backward(
    grad_output: Array,
    input: Array,
    rois: Array,
    offset: Array | None,
    output_size: PerAxis,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
    *,
    backend: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `deform_roi_pool`, as in `deform_conv2d_backward`: `.input` and `.offset`."""
    boxes, operands = (
        aligned_boxes(output_size, spatial_scale, sampling_ratio, gamma),
        _operands(input, rois, offset, backend),
    )
    call = Pass(lambda specs: check(specs, boxes, None), operands, grad_output, output, only)
    return gradients(call.differentiate("roi", deterministic, backend))


def deform_psroi_pool_backward(
    grad_output: Array,
    input: Array,
    rois: Array,
    offset: Array | None,
    spatial_scale: float,
    pooled_size: int,
    output_dim: int,
    group_size: int = 1,
    part_size: int | None = None,
    sample_per_part: int = 4,
    trans_std: float = 0.0,
    *,
    backend: str | None = None,
    output: Array | None = None,
    only: Only = None,
    deterministic: bool = False,
) -> Gradients:
    """The gradients of `deform_psroi_pool`: `.input` and `.offset`. As in DCNv2, a whole pixel has no slope."""
    options = sensitive_boxes(spatial_scale, pooled_size, output_dim, group_size, part_size, sample_per_part, trans_std)
    call = Pass(
        lambda specs: check(specs, *options), _operands(input, rois, offset, backend), grad_output, output, only
    )
    return gradients(call.differentiate("roi", deterministic, backend))


def stands_for_zeros(offset: Any, rois: Any) -> bool:
    """Whether an offset of this shape is a placeholder, and not the offsets of no boxes."""
    return 0 in offset[1:] or (0 in offset and not (len(offset) == 4 and 0 in rois))


def _check_indices(input: Array, rois: Array, backend: str | None) -> None:
    """Refuse a box whose image is not in the batch, unless the boxes stay on a GPU."""
    library = library_of("rois", rois)
    boxes, image = library.outline("rois", rois), library_of("input", input).outline("input", input)
    check_real("rois", boxes.dtype)
    stay = boxes.device is not None and chosen_backend(backend, boxes.device) == "cuda"
    if boxes.shape[1:] == (5,) and len(image.shape) == 4 and not stay:
        indices = library.to_numpy(rois)[:, 0].astype(np.float64)
        if (wrong := np.flatnonzero(~((indices >= 0) & (indices < image.shape[0])))).size:
            raise ValueError(
                f"rois gives box {wrong[0]} the image index {indices[wrong[0]]:g}; "
                f"expected that of one of the input's {image.shape[0]} images"
            )


def _operands(input: Array, rois: Array, offset: Array | None, backend: str | None) -> dict[str, Array]:
    _check_indices(input, rois, backend)
    given = {"input": input, "rois": rois}
    if offset is None:
        return given
    shapes = (library_of(name, each).outline(name, each).shape for name, each in (("offset", offset), ("rois", rois)))
    return given if stands_for_zeros(*shapes) else given | {"offset": offset}


def _checked_samples(name: str, count: Any, least: int) -> int:
    if whole_number(name, count, least) > _MOST_SAMPLES:
        raise ValueError(f"{name} is {count}; expected at most {_MOST_SAMPLES}")
    return max(frozen(name, count), 0)


def aligned_boxes(output_size: Any, spatial_scale: Any, sampling_ratio: Any, gamma: Any) -> Boxes:
    bins, samples = (
        per_axis("output_size", output_size, 2),
        _checked_samples("sampling_ratio", sampling_ratio, -SIDE_LIMIT),
    )
    scales = checked_scale(spatial_scale, "spatial_scale"), checked_scale(gamma, "gamma")
    return Boxes(False, bins, bins, 1, samples, *scales)


def sensitive_boxes(
    spatial_scale: Any,
    pooled_size: Any,
    output_dim: Any,
    group_size: Any,
    part_size: Any,
    sample_per_part: Any,
    trans_std: Any,
) -> tuple[Boxes, int]:
    """And the output's channels."""
    bins, maps = whole_number("pooled_size", pooled_size, 1), whole_number("group_size", group_size, 1)
    parts = bins if part_size is None else whole_number("part_size", part_size, 1)
    scales = checked_scale(spatial_scale, "spatial_scale"), checked_scale(trans_std, "trans_std")
    boxes = Boxes(
        True, (bins, bins), (parts, parts), maps, _checked_samples("sample_per_part", sample_per_part, 1), *scales
    )
    return boxes, whole_number("output_dim", output_dim, 1)


def count_classes(image: Any, rois: Any, offset: Any, boxes: Boxes, filters: int | None) -> int:
    """Check the three shapes. `filters` are the output's channels, where those are an argument."""
    check_input(image, 2)
    if len(rois) != 2 or rois[1] != 5:
        raise ValueError(f"rois has shape {rois}; expected (R, 5): an image's index, x1, y1, x2 and y2 for each box")
    if filters and image[1] != filters * boxes.maps**2:
        raise ValueError(
            f"input has shape {image}; expected output_dim * group_size**2 = {filters * boxes.maps**2} channels"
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


@functools.lru_cache(maxsize=1024)
def check(specs: tuple[Any, ...], boxes: Boxes, filters: int | None) -> Forward:
    (image, rois), offset = specs[:2], specs[2] if specs[2:] else None
    classes = count_classes(image.shape, rois.shape, offset and offset.shape, boxes, filters)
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
    return Forward(Operation(taps, channels, sums_taps=True), output)
