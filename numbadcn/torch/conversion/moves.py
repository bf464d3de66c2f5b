"""Reads a convolution's offsets and mask as other codebases' kernels do, which look at neither's shape."""

import warnings

import torch
from torch import Tensor

from numbadcn.core.geometry import PerAxis
from numbadcn.torch.binding.twins import ArgumentError


def _check_groups(input: Tensor, offset: Tensor, weight: Tensor, groups: int | None, offset_groups: int | None) -> None:
    _, own, height, width = weight.shape
    if groups is not None and input.shape[-3] != groups * own:
        raise ArgumentError(f"input has {input.shape[-3]} channels; expected {groups * own}, as groups is {groups}")
    if offset_groups is not None and offset.shape[-3] != (moves := 2 * offset_groups * height * width):
        raise ArgumentError(
            f"offset has {offset.shape[-3]} channels; expected {moves}, as deformable_groups is {offset_groups}"
        )


def _out_size(input: Tensor, weight: Tensor, steps: tuple[PerAxis, PerAxis, PerAxis]) -> tuple[int, ...] | None:
    """Return the result's size, or `None` unless the steps are whole numbers or pairs, as the originals' are."""
    size = []
    for axis in (-2, -1):
        stride, padding, dilation = (
            each[axis] if isinstance(each, tuple | list) and each[1:] else each for each in steps
        )
        if not type(stride) is type(padding) is type(dilation) is int or stride < 1:
            return None
        size.append((input.shape[axis] + 2 * padding - dilation * (weight.shape[axis] - 1) - 1) // stride + 1)
    return tuple(size)


def _first_values(moves: Tensor, size: tuple[int, ...]) -> Tensor:
    """Return planes of `size` from the start of each image's values. Too few values are left for the usual error."""
    if moves.dim() != 4 or moves.shape[2:] == size or size[0] * size[1] > moves.shape[2] * moves.shape[3]:
        return moves
    items, channels = moves.shape[:2]
    return moves.flatten(1)[:, : channels * size[0] * size[1]].reshape(items, channels, *size)


def as_read(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    steps: tuple[PerAxis, PerAxis, PerAxis],
    groups: int | None = None,
    offset_groups: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return the offset and the mask that an original's kernel reads, for a stride, a padding and a dilation.

    Of planes that are larger than the result, it reads each image's first values in memory, which is not a crop. DyHead
    and GLIP are trained that way. A number of groups that the shapes contradict is refused.
    """
    if not (isinstance(input, Tensor) and isinstance(offset, Tensor) and isinstance(weight, Tensor)):
        return offset, mask  # FX's proxies have no shapes
    if min(input.dim(), offset.dim()) < 3 or weight.dim() != 4:
        return offset, mask
    if torch.jit.is_tracing():
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            return _of_size(offset, mask, _out_size(input, weight, steps))
    _check_groups(input, offset, weight, groups, offset_groups)
    return _of_size(offset, mask, _out_size(input, weight, steps))


def _of_size(offset: Tensor, mask: Tensor | None, size: tuple[int, ...] | None) -> tuple[Tensor, Tensor | None]:
    if size is None or min(size) < 1:
        return offset, mask
    return _first_values(offset, size), _first_values(mask, size) if isinstance(mask, Tensor) else mask
