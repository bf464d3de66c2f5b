"""`grid_sample`, `splat` and RAFT's lookups beside PyTorch's, from NCHW float32."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.optical_flow.raft import CorrBlock

import numbadcn as nd
import numbadcn.torch as ours
from benchmarks.attention import check_step
from benchmarks.common import figure, table
from benchmarks.rules import Place

Sides = tuple[int, ...]
Function = Callable[..., Tensor]
Step = Callable[[], object]


def _off_the_kinks(points: Tensor) -> Tensor:
    """Keep points a little away from whole pixels, where rounding would pick either slope."""
    return points.floor() + (points - points.floor()).clamp(0.01, 0.99)


def _flowed(count: int, size: Sides, device: str) -> Tensor:
    """Return each pixel plus a smooth flow of about 4 pixels, which turns every 32 pixels: (count, *size, A)."""
    knots = 4 * torch.randn(count, len(size), *(side // 32 + 2 for side in size), device=device)
    flow = functional.interpolate(knots, size, mode="bicubic" if len(size) == 2 else "trilinear")
    return _off_the_kinks(flow.movedim(1, -1) + ours.window_points(size, 1, device=device)[0, 0])


def passes(function: Function, operands: Sequence[Tensor], trained: Sequence[int]) -> list[Step]:
    """Return the forward pass, and that with the backward one, which gives the gradients of the `trained` operands."""
    leaves = [each.detach().requires_grad_(at in trained) for at, each in enumerate(operands)]
    torch.manual_seed(1)
    grad = torch.randn((like := function(*operands)).shape, device=like.device).to(like.dtype)

    def step() -> tuple[Tensor, ...]:
        return (result := function(*leaves)).detach(), *torch.autograd.grad(
            result, [leaves[at] for at in trained], grad
        )

    return [functools.partial(function, *operands), step]


class Use(NamedTuple):
    """A use of `grid_sample` has the input's shape, the output's sides, and the operands that have gradients."""

    image: Sides
    out: Sides
    trained: tuple[str, ...]
    is_scattered: bool = False

    def operands(self, device: str) -> list[Tensor]:
        torch.manual_seed(0)
        batch, _, *size = self.image
        sides = torch.tensor(size, device=device)
        if not self.is_scattered:
            points = _flowed(batch * self.out[0] // size[0], tuple(size), device).reshape(batch, *self.out, -1)
        elif self.out[0] == 1:
            points = _off_the_kinks(torch.rand(batch, *self.out, 2, device=device) * sides)
        else:  # a window anywhere
            corners = _off_the_kinks(torch.rand(batch, 1, 1, 2, device=device) * sides - 4)
            points = corners + ours.window_points(self.out, 1, device=device)[0, 0]
        return [torch.randn(self.image, device=device), ((2 * points + 1) / sides - 1).flip(-1).contiguous()]

    def build(self, device: str) -> None:
        given = self.operands(device)
        nd.grid_sample_backward(nd.grid_sample(*given), *given, only=self.trained)


class Splat(NamedTuple):
    shape: Sides

    def operands(self, device: str) -> list[Tensor]:
        torch.manual_seed(0)
        points = _flowed(self.shape[0], self.shape[2:], device).contiguous()
        return [torch.randn(self.shape, device=device), points[:, None, None]]

    def build(self, device: str) -> None:
        given = *self.operands(device), self.shape[2:]
        nd.splat_backward(nd.splat(*given), *given)


class Raft(NamedTuple):
    """This is RAFT's twelve lookups, of radius 4 on four levels, with the pyramid that they read."""

    shape: Sides
    trains: bool
    noise: float = 0  # the deviation of each point from the flow

    def operands(self, device: str) -> list[Tensor]:
        torch.manual_seed(0)
        points = _flowed(self.shape[0], self.shape[2:], device).flip(-1).movedim(-1, 1).contiguous()
        return [*torch.randn(2, *self.shape, device=device), points + self.noise * torch.randn_like(points)]

    def build(self, device: str) -> None:
        self.passes(ours.convert(CorrBlock()), self.operands(device), 1)[-1]()

    def passes(self, block: CorrBlock, operands: list[Tensor], lookups: int = 12) -> list[Step]:
        """Return the passes. Each lookup's costs are dropped at once, so the peak is the block's own."""
        torch.manual_seed(1)
        *maps, coords = operands
        grad = torch.randn(len(coords), block.out_channels, *coords.shape[2:], device=coords.device).to(coords.dtype)

        def run(trains: bool) -> tuple[Tensor, ...]:
            leaves, losses = [each.detach().requires_grad_(trains) for each in maps], []
            block.build_pyramid(*leaves)
            for _ in range(lookups):
                costs = block.index_pyramid(coords)
                losses += [_Loss.apply(costs, grad)] * trains
            block.corr_pyramid = []
            return costs.detach(), *(torch.autograd.grad(losses, leaves) if trains else ())

        return [functools.partial(run, trains) for trains in (False, True)[: 1 + self.trains]]


class _Loss(torch.autograd.Function):
    """This loss hands its input a given gradient, and does no work on it."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, costs: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return costs.new_empty(())

    @staticmethod
    def backward(ctx: torch.autograd.function.BackwardCFunction, _: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0], None


USES = {
    "Frame warp": Use((6, 3, 448, 832), (448, 832), ("grid",)),
    "Feature warp": Use((6, 48, 120, 208), (120, 208), ("input", "grid")),
    "Registration": Use((1, 1, 144, 176, 208), (144, 176, 208), ("grid",)),
    "Cost lookup": Use((14000, 1, 46, 62), (9, 9), ("input",), True),
    "Tri-plane": Use((6, 32, 256, 256), (1, 300000), ("input", "grid"), True),
    "Plane sweep": Use((2, 32, 128, 160), (48 * 128, 160), ("input",)),
}
SPLATS = Splat((2, 4, 1088, 1920)), Splat((6, 36, 256, 448))
RAFTS = {
    "Training": Raft((5, 256, 46, 96), True),
    "1080p": Raft((1, 256, 136, 240), False),
    "Training, points off by 4 pixels each": Raft((5, 256, 46, 96), True, 4),
}


def _cells(own: float, peer: float) -> list[str]:
    return [figure(own), figure(peer), f"{peer / own:.2f}x"]


def _sides(shape: Sides) -> str:
    return "x".join(map(str, shape))


def _compared(
    place: Place, peer: str, functions: Sequence[Function], cases: dict[str, tuple[Use | Splat, Sides]]
) -> str:
    """Tabulate ours and the peer, after a check against the third of the `functions` in float64."""
    rows, speeds = [], []
    for name, (case, trained) in cases.items():
        operands = case.operands(place.device)
        own, theirs = (passes(function, operands, trained) for function in functions[:2])
        check_step(own[1], passes(functions[2], [each.double() for each in operands], trained)[1])
        times = place.times([*own, *theirs])
        speeds.append([times[2] / times[0], times[3] / times[1]])
        rows.append([name, *_cells(*times[::2]), *_cells(*times[1::2])])
    forward, both = (f"**{statistics.geometric_mean(each):.2f}x**" for each in zip(*speeds, strict=True))
    header = ["Case", "numbadcn", peer, "Speed", "With backward: numbadcn", peer, "Speed"]
    return table(header, [*rows, ["**Mean**", "", "", forward, "", "", both]])


def grid_table(place: Place, uses: dict[str, Use]) -> str:
    theirs = functools.partial(functional.grid_sample, align_corners=False)
    cases = {
        f"{name}: {_sides(use.image)} → {_sides(use.out)}; {', '.join(use.trained)}": (
            use,
            tuple(map(("input", "grid").index, use.trained)),
        )
        for name, use in uses.items()
    }
    return _compared(place, "PyTorch", [ours.grid_sample, theirs, theirs], {**cases})


def by_scatter_add(values: Tensor, points: Tensor) -> Tensor:
    (height, width), sums, (y, x) = values.shape[2:], torch.zeros_like(values).flatten(2), points[:, 0].unbind(-1)
    for down, across in ((0, 0), (0, 1), (1, 0), (1, 1)):
        row, column = y.detach().floor() + down, x.detach().floor() + across
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        terms = values * ((1 - (y - row).abs()) * (1 - (x - column).abs()) * inside)
        places = (row.long() * width + column.long()) * inside
        sums = sums.scatter_add(2, places.expand_as(terms).flatten(2), terms.flatten(2))
    return sums.view_as(values)


def splat_table(place: Place, splats: Sequence[Splat], compiles: bool) -> str:
    def own(values: Tensor, points: Tensor) -> Tensor:
        return ours.splat(values, points, values.shape[2:])

    peer = torch.compile(by_scatter_add, dynamic=False) if compiles else by_scatter_add
    name = "`scatter_add`" + ", compiled" * compiles
    return _compared(place, name, [own, peer, by_scatter_add], {_sides(each.shape): (each, (0, 1)) for each in splats})


def raft_table(place: Place, rafts: dict[str, Raft], peak_mb: Callable[[Step], float] | None = None) -> str:
    rows, blocks = [], (ours.convert(CorrBlock()), CorrBlock())
    for name, raft in rafts.items():
        operands = raft.operands(place.device)
        exact = raft.passes(CorrBlock(), [each.double() for each in operands], 1)[-1]
        check_step(raft.passes(blocks[0], operands, 1)[-1], exact)
        for trains, steps in enumerate(zip(*(raft.passes(block, operands) for block in blocks), strict=True)):
            peaks = [figure(peak_mb(step)) for step in steps] if peak_mb else []
            label = f"{name}: {_sides(raft.shape)}" + ", with backward" * trains
            rows.append([label, *_cells(*place.times(steps)), *peaks])
    header = ["Twelve lookups", "numbadcn", "All pairs", "Speed", "Peak MB: numbadcn", "All pairs"]
    return table(header[: None if peak_mb else 4], rows)
