"""Other sampling rules, and given points: what the GPU's and the CPU's suites share."""

import copy
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

import numbadcn as nd
import numbadcn.torch as ours
from benchmarks.common import TOLERANCE, Layer, channels_last, checked_error, figure, table, training
from benchmarks.variants import variants

RULES: dict[str, dict[str, Any]] = {
    "default": {},
    "replicate": {"border": "replicate"},
    "reflect": {"border": "reflect"},
    "symmetric": {"border": "symmetric"},
    "circular": {"border": "circular"},
    "smoothstep": {"interpolation": nd.interpolation(lambda t: 1 - t * t * (3 - 2 * np.abs(t)))},
    "cosine, circular": {
        "interpolation": nd.interpolation(lambda t: 0.5 + 0.5 * np.cos(np.pi * t)),
        "border": "circular",
    },
    "cubic": {"interpolation": "cubic"},
}

_EDIT = """
import sys, time, numpy as np, torch, numbadcn as nd, numbadcn.torch as ours
dtype = torch.float16 if sys.argv[1] == "cuda" else torch.float32
shapes = (2, 64, 64, 64), (2, 18, 64, 64), (64, 64, 3, 3)
tensors = [torch.randn(shape, dtype=dtype, device=sys.argv[1], requires_grad=True) for shape in shapes]
for width, scale in (2, 1.0), (2, 1.5), (4, 2.0):
    start = time.perf_counter()
    rule = nd.interpolation(lambda t: np.sinc(t) * np.sinc(t / scale), width=width, normalize=True)
    torch.autograd.grad(ours.deform_conv2d(*tensors, padding=1, interpolation=rule).sum(), tensors)[1].cpu()
    print(time.perf_counter() - start)
"""


class Place(NamedTuple):
    device: str
    dtype: torch.dtype
    clock: Callable[[Callable[[], Any]], float]
    layers: list[Layer]
    rounds: int = 1

    def times(self, calls: Iterable[Callable[[], Any]]) -> list[float]:
        """The best of some rounds, taken in turn."""
        listed = list(calls)
        return np.min([list(map(self.clock, listed)) for _ in range(self.rounds)], axis=0).tolist()

    def operands(self, layer: Layer) -> dict[str, Any]:
        operands = layer.operands(self.dtype, self.device)
        return channels_last(operands) if self.device == "cuda" else operands


def places_of(offset: Any, kernel: int, padding: int) -> Any:
    """(N, groups, taps, H, W, 2), in float32 or better."""
    plain = ours.window_points(tuple(offset.shape[2:]), kernel, padding=padding, device=offset.device)
    return plain + offset.unflatten(1, (-1, kernel**2, 2)).movedim(3, -1)


def bicubic_by_grid_sample(input: Any, offset: Any, weight: Any, mask: Any, padding: int, **_: int) -> Any:
    (batch, _, height, width), places = input.shape, places_of(offset, weight.shape[2], padding)
    grid = torch.stack([(2 * places[..., 1] + 1) / width - 1, (2 * places[..., 0] + 1) / height - 1], -1)
    grid = grid.to(input.dtype).flatten(0, 1).flatten(1, 2)
    samples = functional.grid_sample(input.reshape(len(grid), -1, height, width), grid, "bicubic", align_corners=False)
    samples = samples.reshape(len(grid), -1, grid.shape[1] * width) * mask.view(len(grid), 1, -1)
    return (weight.flatten(1) @ samples.reshape(batch, -1, height * width)).unflatten(2, (height, width))


def by_gather(
    neighbours: Callable[[Any, int], Iterable[tuple[Any, Any]]],
    input: Any,
    offset: Any,
    weight: Any,
    mask: Any,
    padding: int,
) -> Any:
    """For `torch.compile`, on a channels-last image. `neighbours(place, axis)` gives each pixel's index and share."""
    (batch, channels, height, width), places = input.shape, places_of(offset, weight.shape[2], padding)
    groups, count = places.shape[1], functools.partial(torch.arange, device=input.device)

    def inside(place: Any, axis: int, side: int) -> Iterator[tuple[Any, Any]]:
        for index, share in neighbours(place, axis):
            yield index.clamp(0, side - 1).long(), share * ((index >= 0) & (index < side))

    y, x = places.permute(5, 0, 3, 4, 2, 1)
    pixels, columns = input.permute(0, 2, 3, 1).reshape(-1, channels // groups), 0
    for row, down in inside(y, 0, height):
        for column, across in inside(x, 1, width):
            index = ((count(batch).view(-1, 1, 1, 1, 1) * height + row) * width + column) * groups + count(groups)
            columns = columns + (down * across)[..., None] * pixels[index]
    columns = columns * mask.unflatten(1, (groups, -1)).permute(0, 3, 4, 2, 1)[..., None]
    sums = columns.to(input.dtype).reshape(batch * height * width, -1) @ weight.permute(0, 2, 3, 1).flatten(1).T
    return sums.view(batch, height, width, -1).permute(0, 3, 1, 2)


def _cubic(place: Any, axis: int) -> Iterator[tuple[Any, Any]]:
    for step in (-1, 0, 1, 2):
        s = (place - (index := place.floor() + step)).abs()
        yield index, (1.25 * s - 2.25) * s * s + 1 if step in (0, 1) else -0.75 * (s - 1) * (s - 2) * (s - 2)


def bicubic_by_gather(input: Any, offset: Any, weight: Any, mask: Any, padding: int, **_: int) -> Any:
    return by_gather(_cubic, input, offset, weight, mask, padding)


def widened(operands: dict[str, Any]) -> dict[str, Any]:
    return {name: each.double() if torch.is_tensor(each) else each for name, each in operands.items()}


def rules_table(place: Place) -> str:
    """Each result is checked against our own in float64, which the tests hold to the reference."""
    times = []
    for operands in map(place.operands, place.layers):
        calls = []
        for rule in RULES.values():
            calls.append(call := functools.partial(ours.deform_conv2d, **operands, **rule))
            checked_error(call(), ours.deform_conv2d(**widened(operands), **rule), TOLERANCE[place.dtype])
            calls.append(training(ours.deform_conv2d, operands | rule))
        times.append(np.reshape(place.times(calls), (-1, 2)))
    ratios = np.array(times) / np.array(times)[:, :1]
    rows = [
        [name, *(f"{each:.2f}" for own in ratios[:, at].T for each in (statistics.geometric_mean(own), own.max()))]
        for at, name in enumerate(RULES)
    ]
    return table(["Time over the default rule's", "Forward", "worst layer", "With backward", "worst layer"], rows[1:])


def bicubic_table(place: Place) -> str:
    rows, speeds, own = [], [], functools.partial(ours.deform_conv2d, interpolation="cubic")
    for layer in place.layers:
        operands, plain = place.operands(layer), layer.operands(place.dtype, place.device)
        torch.compiler.reset()
        contestants = [(own, operands), (bicubic_by_grid_sample, plain)]
        contestants += [(torch.compile(bicubic_by_gather, dynamic=False), channels_last(plain))]
        checked_error(own(**operands), expected := bicubic_by_grid_sample(**widened(plain)), TOLERANCE[place.dtype])
        checked_error(bicubic_by_gather(**widened(plain)), expected, 1e-12)
        forwards = [functools.partial(function, **given) for function, given in contestants]
        times = place.times([*forwards, *(training(*each) for each in contestants[:2])])
        speeds.append([min(times[1:3]) / times[0], times[4] / times[3]])
        rows.append([str(layer), *map(figure, times)])
    forward, both = (f"**{statistics.geometric_mean(each):.1f}x**" for each in zip(*speeds, strict=True))
    rows.append(["**Mean speed against the best**", forward, "", "", both, ""])
    return table(
        ["Layer", "numbadcn", "grid_sample", "compiled gather", "With backward: numbadcn", "grid_sample"], rows
    )


def _step(function: Callable[..., Any], image: Any, leaves: list[Any]) -> Callable[[], Any]:
    def forward() -> Any:
        with torch.autocast(image.device.type, enabled=image.is_cuda):
            return function(image)

    grad = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), [each for each in (image, *leaves) if each.requires_grad], grad)


def _layouts(place: Place, image: Any) -> list[Any]:
    kinds = torch.channels_last, torch.contiguous_format
    moved = image.detach().to(place.device, place.dtype)
    return [moved.contiguous(memory_format=kind).detach().requires_grad_(image.requires_grad) for kind in kinds]


def _warp_times(place: Place, batch: int, side: int) -> list[float]:
    """`grid_sample` gets a grid of the image's own type, which is its fastest."""
    images = _layouts(place, torch.randn(batch, 64, side, side, requires_grad=True))
    points = (ours.window_points((side, side), 1) + 2 * torch.randn(batch, 1, 1, side, side, 2)).to(place.device)
    grid = (2 * points[:, 0, 0].flip(-1).double() + 1) / side - 1
    expected = functional.grid_sample(images[0].double(), grid, align_corners=False)
    checked_error(ours.sample(images[0], points).detach(), expected.detach(), TOLERANCE[place.dtype])

    def step(function: Callable[..., Any], image: Any, where: Any) -> Callable[[], Any]:
        grad = torch.randn_like(function(image, where.requires_grad_()))
        return lambda: torch.autograd.grad(function(image, where), (image, where), grad)

    theirs = functools.partial(functional.grid_sample, align_corners=False)
    peers = [step(theirs, each, grid.to(place.dtype)) for each in images]
    own, *others = place.times([step(ours.sample, images[0], points), *peers])
    return [own, min(others)]


def points_table(place: Place, batch: int, side: int) -> str:
    times = {}
    for name, (module, image) in variants(batch, side).items():
        module, images = module.to(place.device), _layouts(place, image)
        with torch.no_grad():
            exact, wide = copy.deepcopy(module).double(), images[0].double()
            checked_error(exact(wide), exact.by_grid_sample(wide), 1e-12)
        functions, leaves = (module, module.by_grid_sample), list(module.parameters())
        spent = place.times(_step(function, each, leaves) for function in functions for each in images)
        times[name] = [min(spent[:2]), min(spent[2:])]
    mean = statistics.geometric_mean(theirs / own for own, theirs in times.values())
    times = {"One tap, 64 channels": _warp_times(place, batch, side), **times}
    rows = [[name, figure(own), figure(theirs), f"{theirs / own:.1f}x"] for name, (own, theirs) in times.items()]
    rows.append(["**Mean of the five**", "", "", f"**{mean:.1f}x**"])
    return table([f"With backward; batch {batch}, {side}x{side}", "numbadcn", "grid_sample", "Speed"], rows)


def edit_line(device: str) -> str:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBADCN_CACHE_DIR": cache, "NUMBA_CACHE_DIR": cache, "NUMBADCN_QUIET": "1"}
        command, root = [sys.executable, "-c", _EDIT, device], Path(nd.__file__).parent.parent
        _, narrow, wide = map(float, subprocess.check_output(command, env=environment, cwd=root).split())
    return f"From editing a Lanczos rule to its first gradient: {narrow:.1f} s at width 2, and {wide:.1f} s at width 4."
