"""Writes each operation, before its activation, in PyTorch's own. They are slow, but have every derivative.

A composite takes its operation's arguments by name. It names those that it reads itself, and passes the `rest` on.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from numbadcn.core.geometry import SIDE_LIMIT, Window, axis_padding, ceil_div, centred_padding, centred_window
from numbadcn.ops import attention, roi
from numbadcn.ops.declaration import Arguments, Option
from numbadcn.ops.ragged import unfolded
from numbadcn.ops.transposed import count_filters
from numbadcn.problems import CLAMPS
from numbadcn.sampling.boxes import Boxes, bin_graph, sample_graph
from numbadcn.torch.binding.gathers import (
    Along,
    along_window,
    blend,
    evaluate,
    parameter_like,
    rule_in,
    scatter,
    unflatten,
)

Sides = Sequence[int]  # one for each axis, each of which may be traced

_STEPS = "stride", "padding", "dilation"
_PER_AXIS = "kernel_size", *_STEPS, "output_padding"


def on_each_axis(input: Tensor, arguments: Arguments) -> Arguments:
    """Return an operator's decoded arguments as composites take them, with steps for each of the input's axes."""
    axes = max(input.dim() - 2, 0) or 2
    steps = {name: arguments[name] for name in _PER_AXIS if arguments.get(name)}
    return arguments | {name: each * axes if len(each) == 1 else each for name, each in steps.items()}


def _finish(sums: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    return (sums if bias is None else sums + bias.view(-1, *[1] * (sums.dim() - 2))).to(like.dtype)


def activated(sums: Tensor, activation: str | None) -> Tensor:
    return sums.relu() if activation == "relu" else sums.clamp(*CLAMPS[activation]) if activation else sums


def _window(size: Sides, kernel: Sides, out_size: Sides, rest: Arguments) -> Window:
    """Return a window without looking at any size, which would fix one that an export is to leave free."""
    before = tuple(pair[0] for pair in pads(size, kernel, rest))
    return Window(tuple(size), tuple(map(int, kernel)), rest["stride"], before, rest["dilation"], tuple(out_size))


def _transposed_window(input: Tensor, weight: Tensor, rest: Arguments) -> Window:
    """Return the window, over a transposed convolution's output, of the plain convolution that is its adjoint."""
    kernel, steps, size = tuple(map(int, weight.shape[2:])), (rest[name] for name in _STEPS), []
    for side, taps, step, pad, gap, more in zip(input.shape[2:], kernel, *steps, rest["output_padding"], strict=True):
        uncropped = (side - 1) * step + gap * (taps - 1) + 1 + more
        size.append(side * step if pad == "same" or side == 0 else uncropped - sum(axis_padding(pad, 0, 1, 1)))
    return _window(size, kernel, input.shape[2:], rest)


def _masked(samples: Tensor, mask: Tensor | None) -> Tensor:
    return samples if mask is None else samples * mask.to(samples.dtype).flatten(2)[:, :, None]


def _along(window: Window, moves: Tensor, moved: Sides, rest: Arguments) -> list[Along]:
    """Return where the samples lie, for `moves` (N, G, taps, A, *size), with any parameter among the `rest`."""
    last = moves.dim() - 1  # the ONNX exporter that traces gets a negative axis of `movedim` wrong
    parameter = parameter_like(moves.movedim(3, last), rest) if rest.get("parameter") is not None else None
    return along_window(window, moves, moved, None if parameter is None else parameter.movedim(last, 3))


def _masked_samples(
    window: Window, input: Tensor, moves: Tensor, mask: Tensor | None, moved: Sides, rest: Arguments
) -> Tensor:
    """Return the samples (N, C, taps, pixels), in the type of the `moves`, times any mask (N, G, taps, *size)."""
    planes = unflatten(input.to(moves.dtype).flatten(2), 1, (moves.shape[1], -1))
    found = _masked(blend(planes, rule_in(rest, len(window.size)), _along(window, moves, moved, rest)), mask)
    return unflatten(found.flatten(1, 2), 2, (window.taps, math.prod(window.out_size)))


def _multiplied(columns: Tensor, weight: Tensor) -> Tensor:
    groups = columns.shape[1] // weight.shape[1]
    filters = unflatten(weight.to(columns.dtype).flatten(1), 0, (groups, -1))
    return (filters @ unflatten(columns, 1, (groups, -1)).flatten(2, 3)).flatten(1, 2)


def _moves(
    window: Window, input: Tensor, offset: Tensor, mask: Tensor | None, axes: str = "", **_: Option
) -> tuple[Tensor, Tensor | None, list[int]]:
    """Return a convolution's offset and mask with an axis for groups and one for taps, and the axes that move."""
    axes = axes or "zyx"[-len(window.size) :]
    moves = unflatten(offset.to(torch.promote_types(input.dtype, torch.float32)), 1, (-1, window.taps, len(axes)))
    mask = None if mask is None else unflatten(mask, 1, (-1, window.taps))
    return moves, mask, ["zyx".index(each) - 3 for each in axes]


def _columns(input: Tensor, offset: Tensor, kernel_size: Sides, **rest: Option) -> Tensor:
    window = _window(input.shape[2:], kernel_size, offset.shape[2:], rest)
    return _masked_samples(window, input, *_moves(window, input, offset, **rest), rest)


def columns(input: Tensor, **rest: Option) -> Tensor:
    return _columns(input, **rest).flatten(1, 2).to(input.dtype)


def deformed(input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, **rest: Option) -> Tensor:
    sums = _multiplied(_columns(input, offset, kernel_size=weight.shape[2:], **rest), weight)
    return _finish(unflatten(sums, 2, offset.shape[2:]), bias, input)


def scattered(input: Tensor, weight: Tensor, bias: Tensor | None, groups: int | None, **rest: Option) -> Tensor:
    """Return the adjoint of `deformed`."""
    groups = groups or int(count_filters(weight.shape, None if bias is None else bias.shape, None) // weight.shape[1])
    window = _transposed_window(input, weight, rest)
    size, (moves, mask, moved) = window.size, _moves(window, input, **rest)
    filters = unflatten(weight.to(moves.dtype).flatten(1), 0, (groups, -1)).transpose(1, 2)
    columns = filters @ unflatten(input.to(moves.dtype).flatten(2), 1, (groups, -1))
    values = columns.reshape(
        input.shape[0], moves.shape[1], groups * weight.shape[1] // moves.shape[1], window.taps * columns.shape[3]
    )
    sums = scatter(_masked(values, mask), math.prod(size), rule_in(rest, len(size)), _along(window, moves, moved, rest))
    return _finish(unflatten(sums.flatten(1, 2), 2, size), bias, input)


def by_level(
    kind: torch.dtype, locations: Tensor, weights: Tensor, points: Sides | None, softmax: bool, **_: Option
) -> list[tuple[Tensor, Tensor]]:
    """Return attention's locations (N, heads, Q, P, 2) and weights (N, heads, Q, P) in each level, as `kind`."""
    counts = list(points or [int(locations.shape[4])] * int(locations.shape[3]))
    places, masks = locations.to(kind).flatten(3, -2).transpose(1, 2), weights.to(kind).flatten(3).transpose(1, 2)
    return list(zip(places.split(counts, 3), (masks.softmax(3) if softmax else masks).split(counts, 3), strict=True))


def attended(value: Tensor, sizes: Tensor | Sequence[Sides], locations: Tensor, **rest: Option) -> Tensor:
    kind = torch.promote_types(torch.promote_types(value.dtype, locations.dtype), torch.float32)
    rule, shift = attention.rule_of(rest["method"], rule_in(rest, 2))
    planes, levels = value.to(kind).permute(0, 2, 3, 1), by_level(kind, locations, **rest)
    if isinstance(sizes, Tensor):  # as in the kernels, levels that do not fit the value give NaN
        sides = sizes.to(value.device, torch.int64)
        fit = ((sides >= 0) & (sides < SIDE_LIMIT)).all() & ((sides[:, 0] * sides[:, 1]).sum() == value.shape[1])
        sizes, spoiled = torch.where(fit, sides, 0), torch.where(fit, 1.0, math.nan).to(kind)
        planes, levels = planes * spoiled, [(own, mask * spoiled) for own, mask in levels]
    if (parameter := parameter_like(locations.to(kind), rest)) is not None:
        parameters = [each.flatten(2, 3)[:, :, None].unbind(4) for each, _ in by_level(kind, parameter, **rest)]
    # These are tensors, as the exporter that traces fails on `+ 0` and `* 1` inside a codebase's `autograd.Function`.
    first = still = planes.new_zeros((), dtype=torch.int64)
    total, one = planes.new_zeros(()), still + 1
    for level, (own, mask) in enumerate(levels):
        (height, width), (x, y) = sizes[level], own.flatten(2, 3)[:, :, None].unbind(4)
        along_x, along_y = (None, None) if parameter is None else parameters[level]
        axes = (
            Along(still, y * height - shift, True, height, width, along_y),
            Along(still, x * width - shift, True, width, one, along_x),
        )
        total = total + (unflatten(blend(planes, rule, axes, first), 3, mask.shape[2:]) * mask[:, :, None]).sum(4)
        first = first + height * width
    return total.flatten(1, 2).transpose(1, 2).to(value.dtype)


def _pooled(input: Tensor, rois: Tensor, offset: Tensor | None, boxes: Boxes) -> Tensor:
    """Pool by sampling a volume whose slices are the maps of all items. Each bin takes as many as the fullest."""
    (_, channels, *size), maps, device = input.shape, boxes.maps[0] * boxes.maps[1], input.device
    offset = None if offset is None or roi.stands_for_zeros(offset.shape, rois.shape) else offset
    rois = rois.to(torch.float32 if input.is_mps else torch.float64)[:, :, None, None]
    i, j = torch.meshgrid(*(torch.arange(side, device=device) for side in boxes.bins), indexing="ij")
    moves = rois.new_zeros(1, 2, *boxes.parts) if offset is None else offset.to(rois.dtype)
    moves = moves[:, :, i * boxes.parts[0] // boxes.bins[0], j * boxes.parts[1] // boxes.bins[1]]
    moves, places, kept, share = unflatten(moves, 1, (-1, 2)).permute(2, 1, 0, 3, 4), [], [], 1
    for axis, index in enumerate((i, j)):
        where = rois[:, 2 - axis], rois[:, 4 - axis], moves[1 - axis], index, boxes.bins[axis], size[axis]
        found = evaluate(bin_graph(boxes.sensitive), rois, *where, *boxes[-3:])
        count = boxes.samples or max([1, *found.total.flatten().tolist()])
        numbers = torch.arange(count, device=device).view(-1, *[1] * (5 - axis))
        whole, move = evaluate(sample_graph(), rois, found.first, found.step, numbers, size[axis])
        places.append(
            whole + move if boxes.sensitive else (whole + move).detach() + (found.first - found.first.detach())
        )
        kept.append(numbers < found.total)
        share = share * found.share
    share = torch.where((rois[:, 0] >= 0) & (rois[:, 0] < input.shape[0]), share, math.nan)
    own_map = i * boxes.maps[0] // boxes.bins[0] * boxes.maps[1] + j * boxes.maps[1] // boxes.bins[1]
    z = torch.where(kept[0] & kept[1] & (rois[:, 0] >= 0), rois[:, 0].floor() * maps + own_map, -2)
    points = torch.stack(torch.broadcast_tensors(z, *places), -1).flatten(0, 1).transpose(0, 1)[None]
    volume = unflatten(input, 1, (channels // maps, -1)).transpose(0, 1).flatten(1, 2)[None].to(rois.dtype)
    sums = sampled(
        volume, points, None, interpolation=("nearest", "linear", "linear"), border=("zeros", "replicate", "replicate")
    )
    return (unflatten(sums[0], 0, (points.shape[1], -1)) * share[:, None]).flatten(0, 1).transpose(0, 1).to(input.dtype)


def aligned_pool(input: Tensor, rois: Tensor, offset: Tensor | None, backend: str | None, **rest: Option) -> Tensor:
    return _pooled(input, rois, offset, roi.aligned_boxes(**rest))


def sensitive_pool(input: Tensor, rois: Tensor, offset: Tensor | None, backend: str | None, **rest: Option) -> Tensor:
    return _pooled(input, rois, offset, roi.sensitive_boxes(**rest)[0])


def sampled(
    input: Tensor,
    points: Tensor,
    mask: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **rest: Option,
) -> Tensor:
    kind = torch.promote_types(torch.promote_types(input.dtype, points.dtype), torch.float32)
    axes, groups = input.dim() - 2, points.shape[1] if mask is None else max(points.shape[1], mask.shape[1])
    moves = points.to(kind).flatten(3, -2).transpose(3, 4).expand(input.shape[0], groups, -1, -1, -1)
    still, ones = (0,) * axes, (1,) * (axes - 1)
    window = Window(tuple(input.shape[2:]), (*ones, moves.shape[2]), still, still, still, (*ones, moves.shape[4]))
    if rest.get("parameter") is not None:
        whole = points.expand(input.shape[0], groups, *points.shape[2:])
        rest["parameter"] = rest["parameter"].expand_as(whole).flatten(3, -2)
    found = _masked_samples(window, input, moves, mask, list(range(-axes, 0)), rest)
    sums = found.sum(2) if weight is None else _multiplied(found, weight)
    return _finish(unflatten(sums, 2, points.shape[3:-1]), bias, input)


def dcnv3(input: Tensor, offset: Tensor, mask: Tensor, groups: int, **rest: Option) -> Tensor:
    window, dilation = _window(input.shape[1:3], rest["kernel_size"], offset.shape[1:3], rest), rest["dilation"]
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
    moves = (unflatten(offset.to(kind), 3, (groups, len(taps), 2)).flip(5) + places) * rest["offset_scale"]

    # All taps start at the centre, as those of a kernel with no dilation.
    before = tuple(pad - middle for pad, middle in zip(window.padding, centre, strict=True))
    centred = window._replace(kernel=(len(taps), 1), padding=before, dilation=(0, 0))
    masks = unflatten(mask.to(kind), 3, (groups, len(taps)))
    masks = (masks.softmax(4) if rest["softmax"] else masks).permute(0, 3, 4, 1, 2)
    found = _masked_samples(centred, input.permute(0, 3, 1, 2), moves.permute(0, 3, 4, 5, 1, 2), masks, (-2, -1), rest)
    return unflatten(found.sum(2), 2, window.out_size).permute(0, 2, 3, 1).to(input.dtype)


def dcnv4(offset_mask: Tensor, **rest: Option) -> Tensor:
    groups, taps = rest["groups"], math.prod(rest["kernel_size"]) - rest["remove_center"]
    offset, mask = unflatten(offset_mask[..., : 3 * groups * taps], 3, (groups, -1)).split([2 * taps, taps], 4)
    return dcnv3(offset=offset.flatten(3), mask=mask.flatten(3), **rest)


def pads(size: Sides, kernel: Sides, rest: Arguments) -> list[tuple[int, int]]:
    """Return each axis's padding, before and after. Only "same" at a stride looks at the size, which may be traced."""
    pairs = []
    for side, taps, step, pad, gap in zip(size, kernel, *(rest[name] for name in _STEPS), strict=True):
        extent = gap * (int(taps) - 1) + 1
        if pad == "same" and step > 1:
            lacking = extent - 1 - (side + step - 1) % step
            total = (lacking + abs(lacking)) // 2  # a trace would keep just one branch of `max`
            pairs.append((total // 2, total - total // 2))
        else:
            pairs.append(axis_padding(pad, 1, extent, step))
    return pairs


def padded(input: Tensor, pairs: list[tuple[int, int]]) -> Tensor:
    return functional.pad(input, [side for pair in reversed(pairs) for side in pair])


def plain(input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, **rest: Option) -> Tensor:
    convolve = functional.conv2d if len(rest["stride"]) == 2 else functional.conv3d
    whole = padded(input, pads(input.shape[2:], weight.shape[2:], rest))
    sums = convolve(whole, weight.to(input.dtype), None, rest["stride"], 0, rest["dilation"], groups)
    return _finish(sums, bias, input)


def transposed(input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, **rest: Option) -> Tensor:
    window, weight = _transposed_window(input, weight, rest), weight.to(input.dtype)
    whole = functional.conv_transpose3d(input, weight, None, window.stride, 0, 0, groups, window.dilation)
    ends = zip(window.padding, window.size, whole.shape[2:], strict=True)
    return _finish(padded(whole, [(-before, before + side - has) for before, side, has in ends]), bias, input)


def _items(data: Tensor | None, channels: int, sides: list[list[int]]) -> Sequence[Tensor | None]:
    if data is None:
        return [None] * len(sides)
    return [
        each.reshape(1, channels, *size)
        for each, size in zip(data.split([channels * h * w for h, w in sides]), sides, strict=True)
    ]


def _item_parameters(parameter: Tensor | None, samples: Sides, sides: list[list[int]]) -> Sequence[Tensor | None]:
    if parameter is None:
        return [None] * len(sides)
    counts = [h * w for h, w in sides]
    parts = parameter.expand(*samples, 1, sum(counts), 2).split(counts, 4)
    return [each.reshape(*samples, *size, 2) for each, size in zip(parts, sides, strict=True)]


def ragged(batch: Tensor, offset: Tensor | None, mask: Tensor | None, weight: Tensor, **rest: Option) -> Tensor:
    weight = weight.reshape(unfolded(tuple(weight.shape), rest.pop("kernel_size")))
    channels, sides = rest["channels"], rest["sizes"].tolist()
    window = centred_window(tuple(weight.shape[2:]), rest["stride"], rest["dilation"])
    out_sides = [list(map(ceil_div, size, window.stride)) for size in sides]
    samples = rest["offset_groups"] * window.taps
    items = _items(batch, channels, sides), _items(offset, 2 * samples, out_sides), _items(mask, samples, out_sides)
    rest |= {"weight": weight, "padding": centred_padding(window), "groups": channels // weight.shape[1]}
    parameters = _item_parameters(rest.pop("parameter"), (1, rest["offset_groups"], window.taps), out_sides)
    results = [
        (
            plain(image, **rest) if moves is None else deformed(image, moves, mask=factors, parameter=own, **rest)
        ).flatten()
        for image, moves, factors, own in zip(*items, parameters, strict=True)
        if image is not None and image.numel()
    ]
    return torch.cat([batch[:0], *results])
