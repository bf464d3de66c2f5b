"""Five published ways of sampling, each as a module that runs on numbadcn or on `grid_sample`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import numbadcn.torch as ours


def _grid(points: Tensor, size: Any) -> Tensor:
    """From (..., 2) in pixels as (y, x)."""
    return torch.stack([(2 * points[..., axis] + 1) / size[axis] - 1 for axis in (1, 0)], -1)


class Variant(nn.Module):
    """A subclass says where its taps lie, and may have a `weight`."""

    border: Any = "zeros"
    weight: Tensor | None

    def __init__(self, channels: int = 0, taps: int = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels, channels, taps) / (channels * taps) ** 0.5) if taps else None

    def locate(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        """The points, and any mask."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        points, mask = self.locate(input)
        if self.weight is None:
            return ours.sample(input, points, mask, border=self.border)
        return ours.sample_conv(input, points, self.weight, border=self.border)

    def by_grid_sample(self, input: Tensor) -> Tensor:
        (points, mask), batch = self.locate(input), len(input)
        taps, height, width = points.shape[2:5]
        if self.border == ("replicate", "circular"):
            input = torch.cat([input, input[..., :1]], 3)
            points = torch.stack([points[..., 0], points[..., 1] % (input.shape[3] - 1)], -1)
        grid = _grid(points, input.shape[2:]).expand(batch, *points.shape[1:]).reshape(-1, taps * height, width, 2)
        planes, padding = (
            input.reshape(len(grid), -1, *input.shape[2:]),
            "zeros" if self.border == "zeros" else "border",
        )
        samples = functional.grid_sample(planes, grid, padding_mode=padding, align_corners=False)
        samples = samples.reshape(batch, -1, taps, height, width)
        if self.weight is not None:
            return functional.conv2d(samples.flatten(1, 2), self.weight.flatten(1)[..., None, None])
        return samples[:, :, 0] if mask is None else (samples * mask).sum(2)


class Snake(Variant):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, 9)
        self.moves = nn.Conv2d(channels, 9, 3, padding=1)

    def locate(self, input: Tensor) -> tuple[Tensor, None]:
        return ours.snake_points(self.moves(input).tanh()), None


class LDConv(Variant):
    border = "replicate"

    def __init__(self, channels: int, side: int) -> None:
        super().__init__(channels, 5)
        self.moves = nn.Conv2d(channels, 10, 3, padding=1)
        self.register_buffer("plain", ours.window_points((side, side), (3, 2), padding="same")[:, :, :5])

    def locate(self, input: Tensor) -> tuple[Tensor, None]:
        return self.plain + self.moves(input).unflatten(1, (1, 5, 2)).movedim(3, -1), None


class Spherical(Variant):
    border = "replicate", "circular"

    def __init__(self, channels: int, side: int) -> None:
        super().__init__(channels, 9)
        self.register_buffer("points", ours.sphere_points((side, side), 3))

    def locate(self, input: Tensor) -> tuple[Tensor, None]:
        return self.points, None


class DySample(Variant):
    border = "replicate"

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.moves = nn.Conv2d(channels, 4 * 2 * 4, 1)
        self.register_buffer("plain", ours.window_points((2 * side, 2 * side), 1) / 2 - 0.25)

    def locate(self, input: Tensor) -> tuple[Tensor, None]:
        return ours.flow_points(self.plain, functional.pixel_shuffle(self.moves(input) / 4, 2)), None


class AdaCoF(Variant):
    """Its moves and weights stand for those that a U-Net would predict."""

    border = "replicate"

    def __init__(self, batch: int, side: int) -> None:
        super().__init__()
        plain = ours.window_points((side, side), 5, padding=2)
        self.points = nn.Parameter(plain + 2 * torch.randn(batch, *plain.shape[1:]))
        self.mask = nn.Parameter(torch.randn(self.points.shape[:-1]).softmax(2))

    def locate(self, input: Tensor) -> tuple[Tensor, Tensor]:
        return self.points, self.mask


def variants(batch: int, side: int) -> dict[str, tuple[Variant, Tensor]]:
    """Each with its input. AdaCoF warps frames, which need no gradient."""
    torch.manual_seed(0)
    features = torch.randn(batch, 64, side, side, requires_grad=True)
    return {
        "Dynamic Snake, 9 taps": (Snake(64), features),
        "LDConv, 5 taps": (LDConv(64, side), features),
        "Spherical, 3x3": (Spherical(64, side), features),
        "DySample, 4 groups": (DySample(64, side), features),
        "AdaCoF, 5x5": (AdaCoF(batch, 2 * side), torch.randn(batch, 3, 2 * side, 2 * side)),
    }
