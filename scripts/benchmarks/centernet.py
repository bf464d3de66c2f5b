"""Defines CenterNet's two networks in PyTorch, from the papers, with random weights and batch-norm statistics."""

import copy
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn

import numbadcn.torch

HEADS = {"heatmap": 80, "size": 2, "shift": 2}


class Deformed(nn.Module):
    """This is a deformable layer as its users write it, around torchvision's, and then a batch norm and a ReLU."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.predictor = nn.Conv2d(channels, 27, 3, padding=1)
        self.deformed = torchvision.ops.DeformConv2d(channels, filters, 3, padding=1)
        self.norm = nn.BatchNorm2d(filters)

    def forward(self, images: Tensor) -> Tensor:
        first, second, mask = self.predictor(images).chunk(3, dim=1)
        return self.norm(self.deformed(images, torch.cat((first, second), dim=1), mask.sigmoid())).relu()


def _unit(channels: int, filters: int, kernel: int, stride: int = 1, relu: bool = True) -> nn.Sequential:
    convolution = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters), *[nn.ReLU()] * relu)


class _Block(nn.Module):
    def __init__(self, channels: int, filters: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(_unit(channels, filters, 3, stride), _unit(filters, filters, 3, relu=False))

    def forward(self, images: Tensor, residual: Tensor) -> Tensor:
        return (self.body(images) + residual).relu()


class _Pair(nn.Module):
    """Runs two residual blocks, and a root that joins their results with `more` channels from earlier ones."""

    def __init__(self, channels: int, filters: int, stride: int, more: int) -> None:
        super().__init__()
        self.first, self.second = _Block(channels, filters, stride), _Block(filters, filters)
        self.shortcut = _unit(channels, filters, 1, relu=False) if channels != filters else nn.Identity()
        self.root = _unit(2 * filters + more, filters, 1)

    def forward(self, images: Tensor, pooled: Tensor, *earlier: Tensor) -> Tensor:
        first = self.first(images, self.shortcut(pooled))
        return self.root(torch.cat((self.second(first, first), first, *earlier), dim=1))


class _Level(nn.Module):
    """This is a level of deep layer aggregation, with one or two pairs of blocks. It halves the size."""

    def __init__(self, channels: int, filters: int, is_deep: bool, keeps_input: bool) -> None:
        super().__init__()
        self.keeps_input, more = keeps_input, channels * keeps_input
        self.early = _Pair(channels, filters, 2, 0 if is_deep else more)
        self.late = _Pair(filters, filters, 1, more + filters) if is_deep else None

    def forward(self, images: Tensor) -> Tensor:
        pooled = nn.functional.max_pool2d(images, 2)
        kept = [pooled] * self.keeps_input
        if self.late is None:
            return self.early(images, pooled, *kept)
        early = self.early(images, pooled)
        return self.late(early, early, *kept, early)


class _Merge(nn.Module):
    """Enlarges a coarse map and merges it with a finer one."""

    def __init__(self, channels: int, filters: int, factor: int) -> None:
        super().__init__()
        self.project, self.node = Deformed(channels, filters), Deformed(filters, filters)
        self.enlarge = nn.ConvTranspose2d(filters, filters, 2 * factor, factor, factor // 2, groups=filters, bias=False)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.node(self.enlarge(self.project(coarse)) + fine)


class _Dla34(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_unit(3, 16, 7), _unit(16, 16, 3), _unit(16, 32, 3, 2))
        levels = (32, 64, False, False), (64, 128, True, True), (128, 256, True, True), (256, 512, False, True)
        self.levels = nn.ModuleList(_Level(*each) for each in levels)
        self.rounds = nn.ModuleList(
            nn.ModuleList(_Merge(2 * filters, filters, 2) for _ in range(count))
            for count, filters in enumerate((256, 128, 64), 1)
        )
        self.last = nn.ModuleList([_Merge(128, 64, 2), _Merge(256, 64, 4)])

    def forward(self, images: Tensor) -> Tensor:
        maps, ends = [self.stem(images)], []
        for level in self.levels:
            maps.append(level(maps[-1]))
        for merges in self.rounds:
            for at, merge in enumerate(merges, -len(merges)):
                maps[at] = merge(maps[at], maps[at - 1])
            ends.insert(0, maps[-1])
        merged = ends[0]
        for merge, coarse in zip(self.last, ends[1:], strict=True):
            merged = merge(coarse, merged)
        return merged


class _Detector(nn.Module):
    def __init__(self, trunk: nn.Module, width: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Conv2d(64, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, count, 1))
            for count in HEADS.values()
        )

    def forward(self, images: Tensor) -> Sequence[Tensor]:
        features = self.trunk(images)
        heatmap, size, shift = (head(features) for head in self.heads)
        return heatmap.sigmoid(), size, shift


def _resnet18() -> nn.Module:
    stages = list(torchvision.models.resnet18().children())[:-2]
    for filters in (256, 128, 64):
        enlarge = nn.ConvTranspose2d(filters, filters, 4, 2, 1, bias=False)
        stages += [Deformed(2 * filters, filters), enlarge, nn.BatchNorm2d(filters), nn.ReLU()]
    return _Detector(nn.Sequential(*stages), 64)


NETWORKS: dict[str, Callable[[], nn.Module]] = {"ResNet-18": _resnet18, "DLA-34": lambda: _Detector(_Dla34(), 256)}


@torch.no_grad()
def detector(name: str) -> nn.Module:
    """Return a network in eval mode, whose norms suit its activations, and whose offsets are about a pixel."""
    torch.manual_seed(0)
    model = NETWORKS[name]().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.uniform_(0.5, 1), module.bias.normal_(0.5, 0.1)
        elif isinstance(module, Deformed):
            module.predictor.weight.normal_(0, 0.25 * module.predictor.weight[0].numel() ** -0.5)
            module.predictor.bias.normal_(0, 1)
    model(torch.randn(2, 3, 128, 128))
    return model.eval()


def export(model: nn.Module, path: Path, side: int) -> Path:
    """Write a network's ONNX file. It is converted first, as torchvision's layer has no ONNX form of its own."""
    example = (torch.zeros(1, 3, side, side),)
    options = {"opset_version": 19, "dynamo": False, "output_names": list(HEADS), "verbose": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(numbadcn.torch.convert(copy.deepcopy(model)), example, path, **options)
    return path
