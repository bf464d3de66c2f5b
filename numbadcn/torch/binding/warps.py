"""Writes `grid_sample`, `splat` and `correlate` in PyTorch's own operations. See `composites` for what those are."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from numbadcn.ops.declaration import Arguments, Option
from numbadcn.problems.warping import Displacements
from numbadcn.sampling.frames import checked_frame, placing_graph
from numbadcn.sampling.rules import Borders, Interpolations
from numbadcn.torch.binding.composites import Sides, sampled
from numbadcn.torch.binding.gathers import Along, blend, evaluate, parameter_like, rule_in, scatter, unflatten


def _precise_type(input: Tensor, points: Tensor) -> torch.dtype:
    return torch.promote_types(torch.promote_types(input.dtype, points.dtype), torch.float32)


def _on_each_axis(sides: Sides, axes: int) -> tuple[int, ...]:
    return tuple(sides) * (axes // len(sides))


def _along(points: Tensor, size: Sides, steps: Sequence[Sides], rest: Arguments) -> list[Along]:
    """Return where the samples lie, for points (N, G, T, *out, A). They are in the order (T, steps, *out)."""

    def displaced(values: Tensor) -> Tensor:
        return values.flatten(3, -2)[:, :, :, None].expand(-1, -1, -1, len(steps), -1, -1)

    shifts = torch.tensor(steps, device=points.device)[:, None].expand(displaced(points).shape[2:]).flatten(0, 2)
    moves, parameter = displaced(points).flatten(2, 4)[:, :, None], parameter_like(points, rest)
    parameters = [None] * len(size) if parameter is None else displaced(parameter).flatten(2, 4)[:, :, None].unbind(4)
    return [
        Along(shifts[:, axis], moves[..., axis], True, side, math.prod(size[axis + 1 :]), parameters[axis])
        for axis, side in enumerate(size)
    ]


def _for_each_item(input: Tensor, points: Tensor, groups: int, rest: Arguments) -> Tensor:
    """Return the points in their precise type. Beside a parameter they are expanded to all items and groups."""
    own = points.to(_precise_type(input, points))
    return own if rest["parameter"] is None else own.expand(input.shape[0], groups, *points.shape[2:])


def on_a_grid(
    input: Tensor, grid: Tensor, mode: Interpolations, padding_mode: Borders, align_corners: bool | None, **rest: Option
) -> Tensor:
    axes, grid, points = input.dim() - 2, grid.to(_precise_type(input, grid)), []
    rule, frame = checked_frame(mode, padding_mode, bool(align_corners), axes)
    for axis, (convention, side) in enumerate(zip(frame.conventions[-axes:], input.shape[2:], strict=True)):
        found = evaluate(placing_graph(frame.aligned, convention), grid, own := grid[..., axes - 1 - axis], side)
        points.append(torch.where(own.isnan(), math.nan, found.whole + found.fraction))
    options: Arguments = {"interpolation": rule.interpolations[-axes:], "border": rule.borders[-axes:]}
    if (parameter := parameter_like(grid, rest)) is not None:
        options["parameter"] = parameter.flip(-1)[:, None, None]
    return sampled(input, torch.stack(points, -1)[:, None, None], None, **options)


def splatted(input: Tensor, points: Tensor, size: Sides, mask: Tensor | None, **rest: Option) -> Tensor:
    kind, size = _precise_type(input, points), _on_each_axis(size, int(points.shape[-1]))
    groups = points.shape[1] if mask is None else max(points.shape[1], mask.shape[1])
    values = unflatten(input.to(kind).flatten(2), 1, (groups, -1))[:, :, :, None]
    values = values if mask is None else values * mask.to(kind).flatten(3)[:, :, None]
    values = values.expand(-1, -1, -1, points.shape[2], -1).flatten(3)
    axes = _along(_for_each_item(input, points, groups, rest), size, [(0,) * len(size)], rest)
    return unflatten(scatter(values, math.prod(size), rule_in(rest, len(size)), axes).flatten(1, 2), 2, size).to(
        input.dtype
    )


def correlated(query: Tensor, input: Tensor, points: Tensor, radius: Sides, dilation: Sides, **rest: Option) -> Tensor:
    kind, axes, by_group = _precise_type(input, points), input.dim() - 2, (points.shape[1], -1)
    steps = Displacements((0, 0, *_on_each_axis(radius, axes))[-3:], (1, 1, *dilation)[-3:]).steps(axes)
    planes, queries = (unflatten(each.to(kind).flatten(2), 1, by_group) for each in (input, query))
    places = _along(_for_each_item(input, points, points.shape[1], rest), input.shape[2:], steps, rest)
    samples = blend(planes, rule_in(rest, axes), places)
    dots = (unflatten(samples, 3, (points.shape[2] * len(steps), queries.shape[3])) * queries[:, :, :, None]).sum(2)
    return unflatten(dots, 3, query.shape[2:]).to(input.dtype)
