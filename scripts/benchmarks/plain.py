"""The volumes and ragged batches that both the GPU and the CPU are timed on, and their PyTorch peers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

import numbadcn as nd


def _filters(shape: tuple[int, ...], filters: int, dtype: torch.dtype, device: str) -> list[torch.Tensor]:
    weight, bias = torch.randn(shape, device=device), 0.1 * torch.randn(filters, device=device)
    return [(weight / weight[0].numel() ** 0.5).to(dtype), bias.to(dtype)]


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.ndim > 1 else tensor


class Volume(NamedTuple):
    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: Any = 1
    padding: Any = 1
    groups: int = 1
    transposed: bool = False

    def operands(self, dtype: torch.dtype, device: str) -> list[torch.Tensor]:
        torch.manual_seed(0)
        image = torch.randn(self.input, device=device).to(dtype)
        return [image, *_filters(self.weight, self.weight[self.transposed], dtype, device)]

    def ours(self, *operands: torch.Tensor, **options: Any) -> torch.Tensor:
        operation = nd.conv_transpose3d if self.transposed else nd.conv3d
        return operation(*operands, self.stride, self.padding, groups=self.groups, activation="relu", **options)

    def convolve(self, image: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        operation = torch.conv_transpose3d if self.transposed else torch.conv3d
        return operation(image, weight, bias, self.stride, self.padding, groups=self.groups)

    def peer(self, *operands: torch.Tensor) -> torch.Tensor:
        return self.convolve(*operands).relu_()


VOLUMES = {
    "unet": Volume((2, 32, 96, 96, 96), (32, 32, 3, 3, 3)),
    "r3d-64": Volume((8, 64, 16, 56, 56), (64, 64, 3, 3, 3)),
    "r3d-256": Volume((8, 256, 4, 14, 14), (256, 256, 3, 3, 3)),
    "stem": Volume((8, 3, 16, 112, 112), (64, 3, 3, 7, 7), (1, 2, 2), (1, 3, 3)),
    "depthwise": Volume((8, 64, 16, 56, 56), (64, 1, 3, 3, 3), groups=64),
    "up-2": Volume((2, 64, 48, 48, 48), (64, 32, 2, 2, 2), 2, 0, transposed=True),
    "up-4": Volume((8, 128, 16, 16, 16), (128, 64, 4, 4, 4), 2, 1, transposed=True),
}


class Batch(NamedTuple):
    """Each side is `2 + u**2 * (limit - 2)` for a uniform u."""

    items: int
    limits: tuple[int, int]
    weight: tuple[int, ...]

    def contestants(self, dtype: torch.dtype, device: str, **options: Any) -> dict[str, Callable[[], Any]]:
        """Ours gives a `Ragged`, the loop and `exact` lists, and the padded ones a batch."""
        torch.manual_seed(0)
        sides = 2 + np.random.default_rng(0).random((self.items, 2)) ** 2 * (np.array(self.limits) - 2)
        images = [torch.randn(1, self.weight[1], *size, device=device).to(dtype) for size in sides.astype(int).tolist()]
        weight, padding = _filters(self.weight, 0, dtype, device)[0], self.weight[2] // 2
        batch = nd.Ragged.from_list(image[0] for image in images)
        padded = batch.to_padded()
        last = channels_last(padded), channels_last(weight)
        return {
            "numbadcn": lambda: nd.var_conv2d(batch, weight, **options),
            "loop": lambda: [torch.conv2d(image, weight, padding=padding) for image in images],
            "padded": lambda: torch.conv2d(padded, weight, padding=padding),
            "padded, channels-last": lambda: torch.conv2d(*last, padding=padding),
            "exact": lambda: [torch.conv2d(image.double(), weight.double(), padding=padding) for image in images],
        }


BATCHES = {"text matching": Batch(1024, (32, 256), (16, 8, 5, 5)), "crops": Batch(64, (192, 192), (64, 64, 3, 3))}


def flat(images: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([image.ravel() for image in images])
