"""Each convolution, before its activation, in PyTorch's own operations. They are slow, but have every derivative."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from numbadcn._geometry import SIDE_LIMIT, Window, axis_padding, centred_window, make_window, transposed_window


def _finish(sums: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    return (sums if bias is None else sums + bias.view(-1, *[1] * (sums.dim() - 2))).to(like.dtype)


def _samples(window: Window, planes: Tensor, moves: Tensor) -> Tensor:
    """From planes (N, G, C / G, pixels) and moves (N, G, taps, axes, *size), the samples (N, G, C / G, samples)."""
    axes, corners = len(window.size), []
    for axis, (size, _, stride, padding, dilation, _) in enumerate(zip(*window, strict=True)):
        ranges = (torch.arange(side, device=moves.device) for side in window.kernel + window.out_size)
        places = torch.meshgrid(*ranges, indexing="ij")
        move = moves[:, :, :, axis].flatten(2).clamp(-SIDE_LIMIT, SIDE_LIMIT)
        low = (
            places[axes + axis] * stride - padding + places[axis] * dilation
        ).flatten() + move.floor().nan_to_num().long()
        fraction, step = move - move.floor(), math.prod(window.size[axis + 1 :])
        pair = (low, 1 - fraction), (low + 1, fraction)
        corners.append([(at.clamp(0, size - 1) * step, share, (at >= 0) & (at < size)) for at, share in pair])

    total: Any = 0
    for corner in itertools.product(*corners):
        steps, shares, inside = (torch.stack(each)[:, :, :, None] for each in zip(*corner, strict=True))
        values = planes.gather(3, steps.sum(0).expand(*planes.shape[:3], -1))
        total = total + torch.where(inside.all(0), values, 0) * math.prod(shares.unbind())
    return total


def deformed(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    **_: Any,
) -> Tensor:
    window = make_window(tuple(input.shape[2:]), tuple(weight.shape[2:]), tuple(stride), padding, tuple(dilation))
    kind, groups = torch.promote_types(input.dtype, torch.float32), input.shape[1] // weight.shape[1]
    moves = offset.to(kind).unflatten(1, (-1, window.taps, len(window.size)))
    samples = _samples(window, input.to(kind).flatten(2).unflatten(1, (moves.shape[1], -1)), moves)
    if mask is not None:
        samples = samples * mask.to(kind).unflatten(1, (-1, 1, window.taps)).flatten(3)
    columns = samples.reshape(len(input), groups, math.prod(weight.shape[1:]), math.prod(window.out_size))
    sums = weight.to(kind).flatten(1).unflatten(0, (groups, -1)) @ columns
    return _finish(sums.flatten(1, 2).unflatten(2, window.out_size), bias, input)


def pads(input: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> list[tuple[int, int]]:
    """Each axis's padding, before and after. Only "same" at a stride looks at the input's size."""
    axes = enumerate(zip(stride, padding, dilation, strict=True), 2)
    return [
        axis_padding(
            pad,
            int(input.shape[axis]) if pad == "same" and step > 1 else 1,
            gap * (int(weight.shape[axis]) - 1) + 1,
            step,
        )
        for axis, (step, pad, gap) in axes
    ]


def _padded(input: Tensor, pairs: list[tuple[int, int]]) -> Tensor:
    return functional.pad(input, [side for pair in reversed(pairs) for side in pair])


def plain(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int, **_: Any
) -> Tensor:
    convolve = functional.conv2d if len(stride) == 2 else functional.conv3d
    padded = _padded(input, pads(input, weight, stride, padding, dilation))
    return _finish(convolve(padded, weight.to(input.dtype), None, stride, 0, dilation, groups), bias, input)


def transposed(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    output_padding: Any,
    **_: Any,
) -> Tensor:
    size, kernel = (tuple(map(int, each.shape[2:])) for each in (input, weight))
    window = transposed_window(size, kernel, tuple(stride), padding, tuple(dilation), tuple(output_padding))
    whole = functional.conv_transpose3d(input, weight.to(input.dtype), None, stride, 0, 0, groups, dilation)
    ends = zip(window.padding, window.size, whole.shape[2:], strict=True)
    return _finish(_padded(whole, [(-before, before + side - has) for before, side, has in ends]), bias, input)


def ragged(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sizes: Tensor,
    channels: int,
    stride: Any,
    dilation: Any,
    **_: Any,
) -> Tensor:
    window, sides = centred_window(tuple(weight.shape[2:]), tuple(stride), tuple(dilation)), sizes.tolist()
    padding = [
        (before, gap * (side - 1) - before)
        for side, before, gap in zip(window.kernel, window.padding, dilation, strict=True)
    ]
    results = [input[:0]]
    for item, size in zip(input.split([channels * h * w for h, w in sides]), sides, strict=True):
        if all(size):
            image = item.reshape(1, channels, *size)
            results.append(plain(image, weight, bias, stride, padding, dilation, channels // weight.shape[1]).flatten())
    return torch.cat(results)
