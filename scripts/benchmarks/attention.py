"""Deformable attention, RoI pooling, and the transposed and 1D layers: what the GPU's and the CPU's suites share."""

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torchvision.ops import roi_align

import numbadcn.torch as ours
from benchmarks.common import TOLERANCE, Layer, checked_error, figure, table
from benchmarks.rules import Place

_DETR = [(100, 167), (50, 84), (25, 42), (13, 21)]


class Case(NamedTuple):
    batch: int
    queries: int  # 0 for one at each pixel
    sizes: list[tuple[int, int]]

    def operands(self, dtype: torch.dtype, device: str) -> list[torch.Tensor]:
        torch.manual_seed(0)
        centres = [torch.cartesian_prod(*((torch.arange(side) + 0.5) / side for side in size)) for size in self.sizes]
        pixels = torch.cat(centres).flip(1)
        references = torch.rand(self.batch, self.queries, 2) if self.queries else pixels.expand(self.batch, -1, -1)
        taps = *references.shape[:2], 8, len(self.sizes), 4
        moves = 2 * torch.randn(*taps, 2) / torch.tensor(self.sizes).flip(1)[:, None]
        value, weights = torch.randn(self.batch, len(pixels), 8, 32), torch.randn(taps).flatten(3).softmax(3).view(taps)
        return [
            value.to(device, dtype),
            (references[:, :, None, None, None] + moves).to(device),
            weights.to(device, dtype),
        ]


CASES = {
    "DETR encoder": Case(2, 0, _DETR),
    "DINO decoder": Case(2, 900, _DETR),
    "RT-DETR decoder": Case(16, 300, [(80, 80), (40, 40), (20, 20)]),
    "Mask2Former": Case(2, 0, [(32, 32), (64, 64), (128, 128)]),
}


def composed(value: Any, locations: Any, weights: Any, sizes: Any) -> Any:
    """One `grid_sample` a level, whose samples are stacked, weighted and summed."""
    levels, grids = value.split([height * width for height, width in sizes], 1), 2 * locations - 1
    samples = [
        functional.grid_sample(
            level.permute(0, 2, 3, 1).reshape(-1, value.shape[3], *size),
            grid.transpose(1, 2).flatten(0, 1),
            align_corners=False,
        )
        for level, size, grid in zip(levels, sizes, grids.unbind(3), strict=True)
    ]
    terms = torch.stack(samples, 3).flatten(3) * weights.transpose(1, 2).flatten(0, 1).flatten(2)[:, None]
    return terms.sum(3).view(len(value), -1, locations.shape[1]).transpose(1, 2).contiguous()


def passes(function: Callable[..., Any], operands: list[torch.Tensor]) -> list[Callable[[], Any]]:
    """The forward pass, and that with the backward one, which gives the result and every gradient."""
    leaves, like = [each.detach().requires_grad_() for each in operands], function(*operands)
    grad = torch.empty_like(like).copy_(torch.randn(like.shape, generator=torch.Generator().manual_seed(1)).bfloat16())

    def step() -> Any:
        return (result := function(*leaves)).detach(), *torch.autograd.grad(result, leaves, grad)

    return [functools.partial(function, *operands), step]


def check_step(own: Callable[[], Any], exact: Callable[[], Any]) -> None:
    found = own()
    for number, (each, expected) in enumerate(zip(found, exact(), strict=False)):
        checked_error(each, expected, TOLERANCE[found[0].dtype] * (4 if number else 1))


def attention_table(place: Place, names: list[str]) -> str:
    rows, speeds = [], []
    for name in names:
        operands, sizes = CASES[name].operands(place.dtype, place.device), CASES[name].sizes
        own = passes(lambda value, *rest, sizes=sizes: ours.deform_attention(value, sizes, *rest), operands)
        peer = functools.partial(composed, sizes=sizes)
        check_step(own[1], passes(peer, [each.double() for each in operands])[1])
        times = place.times([*own, *passes(peer, [each.to(place.dtype) for each in operands])])
        speeds.append([times[2] / times[0], times[3] / times[1]])
        rows.append([name, *(cell for at in (0, 1) for cell in (*map(figure, times[at::2]), f"{speeds[-1][at]:.1f}x"))])
    forward, both = (f"**{statistics.geometric_mean(each):.1f}x**" for each in zip(*speeds, strict=True))
    header = [
        str(place.dtype).removeprefix("torch."),
        "numbadcn",
        "composed",
        "Speed",
        "With backward: numbadcn",
        "composed",
        "Speed",
    ]
    return table(header, [*rows, ["**Mean**", "", "", forward, "", "", both]])


def roi_table(place: Place, count: int) -> str:
    """Boxes of 4 to 64 pixels a side, on two images of 256 channels and 100x168, from NCHW."""
    torch.manual_seed(0)
    sides, rows = 2 ** (2 + 4 * torch.rand(count, 1)) * (0.7 + 0.6 * torch.rand(count, 2)), []
    corners = torch.rand(count, 2) * (torch.tensor([168, 100]) - sides)
    rois = torch.cat([(torch.arange(count) * 2 // count)[:, None], corners, corners + sides], 1).to(place.device)
    image, offset = (
        torch.randn(shape).to(place.device, place.dtype) for shape in ((2, 256, 100, 168), (count, 2, 7, 7))
    )
    for ratio in (2, 0):

        def own(image: Any, offset: Any, ratio: int = ratio) -> Any:
            return ours.deform_roi_pool(image, rois, offset, 7, 1.0, ratio)

        def peer(image: Any, ratio: int = ratio) -> Any:
            return roi_align(image, rois.to(image.dtype), 7, 1.0, ratio, aligned=True)

        check_step(passes(own, [image, 0 * offset])[1], passes(peer, [image.double()])[1])
        times = place.times([*passes(own, [image, offset]), *passes(peer, [image])])
        cells = (cell for at in (0, 1) for cell in (*map(figure, times[at::2]), f"{times[at + 2] / times[at]:.1f}x"))
        rows.append([f"`sampling_ratio={ratio}`", *cells])
    label = f"{count} boxes, {str(place.dtype).removeprefix('torch.')}"
    return table([label, "numbadcn", "roi_align", "Speed", "With backward: numbadcn", "roi_align", "Speed"], rows)


def _masked(function: Callable[..., Any], padding: int) -> Callable[..., Any]:
    return lambda input, offset, weight, mask: function(input, offset, weight, padding=padding, mask=mask)


def variants_table(place: Place) -> str:
    """The signal has the image's pixels in one row, and a kernel of as many taps."""
    rows = []
    for layer in place.layers:
        image, offset, weight, mask = map(place.operands(layer).get, ("input", "offset", "weight", "mask"))
        contestants = [
            (_masked(ours.deform_conv2d, 1), [image, offset, weight, mask]),
            (_masked(ours.deform_conv_transpose2d, 1), [image, offset, weight, mask]),
            (
                _masked(ours.deform_conv1d, 4),
                [each.flatten(2) for each in (image, offset[:, ::2].contiguous(), weight, mask)],
            ),
        ]
        steps = [passes(*each) for each in contestants]
        for (function, operands), (_, step) in zip(contestants[1:], steps[1:], strict=True):
            check_step(step, passes(function, [each.double() for each in operands])[1])
        times = place.times(call for pair in steps for call in pair)
        rows.append(
            [str(layer), *map(figure, times[:2]), *(f"{each / times[at % 2]:.2f}" for at, each in enumerate(times[2:]))]
        )
    return table(
        ["Layer", "2D", "with backward", "Transposed, over 2D", "with backward", "1D, over 2D", "with backward"], rows
    )


VARIANT_LAYERS = [Layer(16, 64, 64, 128, 128), Layer(2, 256, 256, 50, 84), Layer(20, 64, 64, 64, 64, 8)]
