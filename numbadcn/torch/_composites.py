"""Each convolution, before its activation, in PyTorch's own operations. They are slow, but have every derivative."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from numbadcn._geometry import (
    Window,
    axis_padding,
    ceil_div,
    centred_padding,
    centred_window,
    make_window,
    transposed_window,
)
from numbadcn._problem import CLAMPS
from numbadcn.sampling import corners, rules
from numbadcn.sampling.graph import BOOL, INT32, INT64, REAL, Graph
from numbadcn.sampling.tracing import trace


def _finish(sums: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    return (sums if bias is None else sums + bias.view(-1, *[1] * (sums.dim() - 2))).to(like.dtype)


def activated(sums: Tensor, activation: str | None) -> Tensor:
    return sums.relu() if activation == "relu" else sums.clamp(*CLAMPS[activation]) if activation else sums


@functools.cache
def _unmoved_graph(rule: rules.Rule) -> Graph:
    return trace("unmoved", lambda position, _, size: corners.unmoved(rule, position, size), INT32, REAL, INT32)


def _samples(window: Window, planes: Tensor, moves: Tensor, moved: Sequence[int]) -> Tensor:
    """From planes (N, G, C / G, pixels) and moves (N, G, taps, moved, *size), the samples (N, G, C / G, samples).

    The `moved` axes count from the end.
    """
    types = {BOOL: torch.bool, INT32: torch.int64, INT64: torch.int64, REAL: moves.dtype}

    def cast(value: Any, kind: str) -> Tensor:
        return value.to(types[kind]) if isinstance(value, Tensor) else moves.new_full((), +value, dtype=types[kind])

    ranges = (torch.arange(side, device=moves.device) for side in window.kernel + window.out_size)
    places, axes, choices = torch.meshgrid(*ranges, indexing="ij"), len(window.size), []
    undefined, reached = cast(False, BOOL), cast(True, BOOL)
    for axis, (size, _, stride, padding, dilation, _) in enumerate(zip(*window, strict=True)):
        is_moved, step = axis - axes in moved, math.prod(window.size[axis + 1 :])
        move = moves[:, :, :, moved.index(axis - axes) if is_moved else 0].flatten(2)[:, :, None]
        position = (places[axes + axis] * stride - padding + places[axis] * dilation).flatten()
        graph = (corners.neighbours_graph if is_moved else _unmoved_graph)(rules.DEFAULT)
        around = graph.on_arrays(torch, cast, position, move, cast(size, INT32))
        ends = (around.low, around.has_low, around.low_weight), (around.high, around.has_high, around.high_weight)
        choices.append([(at.clamp(0, size - 1) * step, inside, weight) for at, inside, weight in ends[: 1 + is_moved]])
        undefined, reached = undefined | around.is_nan, reached & (around.touches | around.is_nan)

    total = torch.where(undefined & reached, cast(math.nan, REAL), cast(0, REAL))
    for corner in itertools.product(*choices):
        steps, inside, weights = zip(*corner, strict=True)
        values = planes.gather(3, functools.reduce(operator.add, steps).expand(*planes.shape[:3], -1))
        total = total + torch.where(functools.reduce(operator.and_, inside), values, 0) * math.prod(weights)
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
    axes: str = "yx",
    **_: Any,
) -> Tensor:
    window = make_window(tuple(input.shape[2:]), tuple(weight.shape[2:]), tuple(stride), padding, tuple(dilation))
    kind, groups = torch.promote_types(input.dtype, torch.float32), input.shape[1] // weight.shape[1]
    moves = offset.to(kind).unflatten(1, (-1, window.taps, len(axes)))
    samples = _samples(
        window,
        input.to(kind).flatten(2).unflatten(1, (moves.shape[1], -1)),
        moves,
        ["zyx".index(each) - 3 for each in axes],
    )
    if mask is not None:
        samples = samples * mask.to(kind).unflatten(1, (-1, 1, window.taps)).flatten(3)
    columns = samples.reshape(input.shape[0], groups, math.prod(weight.shape[1:]), math.prod(window.out_size))
    sums = weight.to(kind).flatten(1).unflatten(0, (groups, -1)) @ columns
    return _finish(sums.flatten(1, 2).unflatten(2, window.out_size), bias, input)


def dcnv3(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    **rest: Any,
) -> Tensor:
    window = make_window(tuple(input.shape[1:3]), tuple(kernel_size), tuple(stride), padding, tuple(dilation))
    (height, width), kind = window.kernel, torch.promote_types(input.dtype, torch.float32)
    taps = [
        (i, j)
        for j in range(width)
        for i in range(height)
        if not rest["remove_center"] or (i, j) != (height // 2, width // 2)
    ]
    centre = [gap * (side - 1) // 2 for side, gap in zip(window.kernel, dilation, strict=True)]
    places = torch.tensor(
        [[i * dilation[0] - centre[0], j * dilation[1] - centre[1]] for i, j in taps], device=input.device
    )
    moves = (offset.to(kind).unflatten(3, (groups, len(taps), 2)).flip(5) + places) * rest["offset_scale"]

    # All taps start at the centre, as those of a kernel with no dilation.
    before = tuple(pad - middle for pad, middle in zip(window.padding, centre, strict=True))
    centred = window._replace(kernel=(len(taps), 1), padding=before, dilation=(0, 0))
    planes = input.to(kind).flatten(1, 2).transpose(1, 2).unflatten(1, (groups, -1))
    samples = _samples(centred, planes, moves.permute(0, 3, 4, 5, 1, 2), (-2, -1)).unflatten(
        3, (len(taps), *window.out_size)
    )
    masks = mask.to(kind).unflatten(3, (groups, len(taps)))
    masks = (masks.softmax(4) if rest["softmax"] else masks).permute(0, 3, 4, 1, 2)
    return (samples * masks[:, :, None]).sum(3).flatten(1, 2).movedim(1, 3).to(input.dtype)


def dcnv4(offset_mask: Tensor, **rest: Any) -> Tensor:
    groups, taps = rest["groups"], math.prod(rest["kernel_size"]) - rest["remove_center"]
    offset, mask = offset_mask[..., : 3 * groups * taps].unflatten(3, (groups, -1)).split([2 * taps, taps], 4)
    return dcnv3(offset=offset.flatten(3), mask=mask.flatten(3), **rest)


def pads(input: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> list[tuple[int, int]]:
    """Each axis's padding, before and after. Only "same" at a stride looks at the input's size, which may be traced."""
    pairs = []
    for axis, (step, pad, gap) in enumerate(zip(stride, padding, dilation, strict=True), 2):
        extent = gap * (int(weight.shape[axis]) - 1) + 1
        if pad == "same" and step > 1:
            lacking = extent - 1 - (input.shape[axis] + step - 1) % step
            total = (lacking + abs(lacking)) // 2  # a trace would keep just one branch of `max`
            pairs.append((total // 2, total - total // 2))
        else:
            pairs.append(axis_padding(pad, 1, extent, step))
    return pairs


def padded(input: Tensor, pairs: list[tuple[int, int]]) -> Tensor:
    return functional.pad(input, [side for pair in reversed(pairs) for side in pair])


def plain(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int, **_: Any
) -> Tensor:
    convolve = functional.conv2d if len(stride) == 2 else functional.conv3d
    whole = padded(input, pads(input, weight, stride, padding, dilation))
    return _finish(convolve(whole, weight.to(input.dtype), None, stride, 0, dilation, groups), bias, input)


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
    size, kernel = tuple(input.shape[2:]), tuple(map(int, weight.shape[2:]))
    window = transposed_window(size, kernel, tuple(stride), padding, tuple(dilation), tuple(output_padding))
    whole = functional.conv_transpose3d(input, weight.to(input.dtype), None, stride, 0, 0, groups, dilation)
    ends = zip(window.padding, window.size, whole.shape[2:], strict=True)
    return _finish(padded(whole, [(-before, before + side - has) for before, side, has in ends]), bias, input)


def ragged_moves(weight: Tensor, offset_groups: int, **_: Any) -> tuple[int, int]:
    """The channels of a ragged offset and mask."""
    samples = offset_groups * math.prod(weight.shape[2:])
    return 2 * samples, samples


def _items(data: Tensor | None, channels: int, sides: list[list[int]]) -> list[Any]:
    if data is None:
        return [None] * len(sides)
    return [
        each.reshape(1, channels, *size)
        for each, size in zip(data.split([channels * h * w for h, w in sides]), sides, strict=True)
    ]


def ragged(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sizes: Tensor,
    channels: int,
    stride: Any,
    dilation: Any,
    **rest: Any,
) -> Tensor:
    window, sides = centred_window(tuple(weight.shape[2:]), tuple(stride), tuple(dilation)), sizes.tolist()
    geometry = stride, centred_padding(window), dilation
    out_sides = [list(map(ceil_div, size, stride)) for size in sides]
    moves = map(_items, (rest["offset"], rest["mask"]), ragged_moves(weight, rest["offset_groups"]), [out_sides] * 2)
    results = [input[:0]]
    for image, offset, mask in zip(_items(input, channels, sides), *moves, strict=True):
        if image.numel() and offset is None:
            results.append(plain(image, weight, bias, *geometry, channels // weight.shape[1]).flatten())
        elif image.numel():
            results.append(deformed(image, offset, weight, bias, mask, *geometry).flatten())
    return torch.cat(results)
