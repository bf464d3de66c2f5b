"""Builds points (N, G, T, *out, A) for `sample` and `sample_conv`, differentiably and in float32 or better.

What a builder takes for each output is channels-first, as a convolution predicts it. Axes are in the array's order.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from numbadcn.core.geometry import Padding, PerAxis, per_axis
from numbadcn.core.settings import one_of
from numbadcn.ops.points import checked_window


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _indices(sides: Sequence[int], device: torch.device | str | None, dtype: torch.dtype) -> list[Tensor]:
    return list(torch.meshgrid(*(torch.arange(side, device=device, dtype=dtype) for side in sides), indexing="ij"))


def window_points(
    input_size: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Return the points (1, 1, T, *out, A) that a plain convolution reads, as `numbadcn.window_points` does.

    The result has this `device` and `dtype`. The other arguments are those of `numbadcn.window_points`.

    Examples:
        >>> nd.torch.window_points((8, 8), 3, padding=1).shape
        torch.Size([1, 1, 9, 8, 8, 2])
    """
    window = checked_window(input_size, kernel_size, stride, padding, dilation)
    taps, outputs = (_indices(sides, device=device, dtype=dtype) for sides in (window.kernel, window.out_size))
    axes = zip(taps, outputs, window.stride, window.padding, window.dilation, strict=True)
    places = [tap.reshape(-1, *[1] * len(taps)) * gap + (output * step - pad) for tap, output, step, pad, gap in axes]
    return torch.stack(places, -1)[None, None]


def _per_output(name: str, values: Tensor, points: Tensor, each: int) -> Tensor:
    """Reshape values (N, G * each, *out) to (N, G, 1, *out, each). Any of N and `out` may be 1."""
    if points.dim() < 5:
        raise ValueError(f"points has shape {tuple(points.shape)}; expected (N, G, T, *out, A)")
    out = points.shape[3:-1]
    sides = zip(values.shape[2:], out, strict=False)
    if values.dim() != 2 + len(out) or values.shape[1] % each or any(has != 1 and has != side for has, side in sides):
        raise ValueError(f"{name} has shape {tuple(values.shape)}; expected (N, {each} * groups, *{tuple(out)})")
    return _precise(values).unflatten(1, (-1, each)).movedim(2, values.dim())[:, :, None]


def flow_points(points: Tensor, flow: Tensor) -> Tensor:
    """Move all of an output's taps together by `flow` (N, G * A, *out), which for images has dy and then dx.

    The `points` are (N, G, T, *out, A), where N and G may be 1, as `window_points` gives them.

    Examples:
        >>> nd.torch.flow_points(nd.torch.window_points((8, 8), 3, padding=1), torch.ones(4, 2, 8, 8)).shape
        torch.Size([4, 1, 9, 8, 8, 2])
    """
    return points + _per_output("flow", flow, points, points.shape[-1])


def affine_points(points: Tensor, matrix: Tensor) -> Tensor:
    """Multiply each output's taps, about their mean, by a `matrix` (N, G * A * A, *out) in row order.

    The `points` are (N, G, T, *out, A), where N and G may be 1, as `window_points` gives them.

    Examples:
        >>> nd.torch.affine_points(nd.torch.window_points((8, 8), 3, padding=1), torch.rand(4, 2 * 2, 8, 8)).shape
        torch.Size([4, 1, 9, 8, 8, 2])
    """
    axes, centre = points.shape[-1], points.mean(2, keepdim=True)
    rows = _per_output("matrix", matrix, points, axes * axes).unflatten(-1, (axes, axes))
    return centre + (rows * (points - centre)[..., None, :]).sum(-1)  # autocast would round a matrix product


def rotate_points(points: Tensor, angle: Tensor | float, scale: Tensor | float = 1.0) -> Tensor:
    """Turn each output's taps about their mean, from x toward y, and stretch them.

    `angle`, in radians, and `scale` are numbers or (N, G, *out).

    The `points` are (N, G, T, *out, A), where N and G may be 1, as `window_points` gives them.

    Examples:
        >>> nd.torch.rotate_points(nd.torch.window_points((8, 8), 3, padding=1), torch.rand(4, 1, 8, 8)).shape
        torch.Size([4, 1, 9, 8, 8, 2])
    """
    if points.shape[-1] != 2:
        raise ValueError(f"points has shape {tuple(points.shape)}; expected an image's, which end in (y, x)")
    turn, size = (
        _per_output(name, each, points, 1)[..., 0] if isinstance(each, Tensor) else points.new_full((), each)
        for name, each in (("angle", angle), ("scale", scale))
    )
    centre, cos, sin = points.mean(2, keepdim=True), size * turn.cos(), size * turn.sin()
    y, x = (points - centre).unbind(-1)
    return centre + torch.stack([cos * y + sin * x, cos * x - sin * y], -1)


def snake_points(moves: Tensor, axis: str = "x") -> Tensor:
    """Return Dynamic Snake's taps: a line along `axis` through each pixel, whose moves add up from its centre.

    `moves` is (N, T, H, W), with T odd, and holds each tap's sideways move. The middle tap's is not used.

    Examples:
        >>> nd.torch.snake_points(torch.zeros(4, 9, 8, 8)).shape
        torch.Size([4, 1, 9, 8, 8, 2])
    """
    if moves.dim() != 4 or moves.shape[1] % 2 == 0:
        raise ValueError(f"moves has shape {tuple(moves.shape)}; expected (N, T, H, W), with an odd number of taps")
    steps, half = _precise(moves), moves.shape[1] // 2
    before, after = steps[:, :half].flip(1).cumsum(1).flip(1), steps[:, half + 1 :].cumsum(1)
    sideways = torch.cat([before, torch.zeros_like(steps[:, :1]), after], 1)
    tap, y, x = _indices(moves.shape[1:], device=moves.device, dtype=steps.dtype)
    dy, dx = (sideways, tap - half) if one_of("axis", axis, ("x", "y")) == "x" else (tap - half, sideways)
    return torch.stack(torch.broadcast_tensors(y + dy, x + dx), -1)[:, None]


def sphere_points(
    input_size: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    scale: Tensor | float = 1.0,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Return a grid of taps on the sphere's tangent plane, at every `stride`-th pixel of an equirectangular panorama.

    At the equator its taps are `scale` pixels apart. Sample them with `border=("replicate", "circular")`.

    The panorama has the `input_size` (H, W). The other arguments are those of `window_points`.

    Examples:
        >>> nd.torch.sphere_points((16, 32), 3, stride=2).shape
        torch.Size([1, 1, 9, 8, 16, 2])
    """
    (height, width), kernel = per_axis("input_size", input_size, 2, least=3), per_axis("kernel_size", kernel_size, 2)
    steps = per_axis("stride", stride, 2)
    place = {"device": scale.device if isinstance(scale, Tensor) else device, "dtype": dtype}
    row, column = (
        each.reshape(-1, 1, 1) - (side - 1) / 2 for each, side in zip(_indices(kernel, **place), kernel, strict=True)
    )
    y, x = (torch.arange(0, side, step, **place) for side, step in zip((height, width), steps, strict=True))
    polar = (y[:, None] + 0.5) * (math.pi / height)  # the angle from the north pole
    south, east = scale * row * math.tan(math.pi / height), scale * column * math.tan(2 * math.pi / max(width, 5))
    up, outward = polar.cos() - south * polar.sin(), polar.sin() + south * polar.cos()
    rows = torch.atan2(torch.hypot(outward, east), up) * (height / math.pi) - 0.5
    columns = x + torch.atan2(east, outward) * (width / (2 * math.pi))
    return torch.stack(torch.broadcast_tensors(rows, columns), -1)[None, None]
