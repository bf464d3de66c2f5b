"""Deformable volumes and ragged batches, and DCNv4, on the GPU in float16."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torchvision
from torch.nn import functional

import numbadcn as nd
import numbadcn.torch
from benchmarks.common import TOLERANCE, best_ms, checked_error, figure, table, versions
from benchmarks.gpu import device_us
from benchmarks.plain import BATCHES, channels_last, flat

VOLUMES = [((8, 64, 7, 32, 32), 64), ((1, 32, 64, 64, 64), 32)]
# Batch, height, width, groups and a group's channels.
TOKENS = [(64, 56 >> stage, 56 >> stage, 4 << stage, 32) for stage in range(4)]
TOKENS += [(64, 56, 56, 4, 16), (2, 200, 320, 5, 16)]
_HALF = TOLERANCE[torch.float16]


def _random(*shape: int, scale: float = 1) -> torch.Tensor:
    return (scale * torch.randn(shape, device="cuda")).half()


def _coordinates(size: Any, like: torch.Tensor) -> list[torch.Tensor]:
    """Along each axis, where a 3-wide kernel's taps read: (taps, *size), in float32 or better."""
    ranges = [torch.arange(side, device=like.device) for side in (3,) * len(size) + tuple(size)]
    places = torch.meshgrid(*ranges, indexing="ij")
    return [(tap + out - 1).flatten(0, len(size) - 1) for tap, out in zip(places, places[len(size) :], strict=False)]


def _gathered(
    pixels: torch.Tensor, first: torch.Tensor, places: list[torch.Tensor], size: Any, step: int
) -> torch.Tensor:
    """Interpolate rows of `pixels`. An image starts at row `first`, and its pixels are `step` rows apart."""
    total: Any = 0
    for corner in itertools.product((0, 1), repeat=len(size)):
        share, index = 1, 0
        for place, far, side in zip(places, corner, size, strict=True):
            at = place.floor() + far
            share, index = (
                share * (1 - (place - at).abs()) * ((at >= 0) & (at < side)),
                index * side + at.clamp(0, side - 1).long(),
            )
        total = total + share[..., None] * pixels[first + index * step]
    return total


def _grid(places: list[torch.Tensor], size: Any, like: torch.Tensor) -> torch.Tensor:
    return torch.stack([(2 * place + 1) / side - 1 for place, side in zip(places, size, strict=True)][::-1], -1).to(
        like.dtype
    )


def _volume_places(input: torch.Tensor, offset: torch.Tensor) -> list[torch.Tensor]:
    moves = offset.to(torch.promote_types(offset.dtype, torch.float32)).unflatten(1, (27, 3)).unbind(2)
    return [plain + move for plain, move in zip(_coordinates(input.shape[2:], input), moves, strict=True)]


def volume_by_grid_sample(input: Any, offset: Any, weight: Any, mask: Any) -> torch.Tensor:
    grid = _grid(_volume_places(input, offset), input.shape[2:], input).flatten(1, 2)
    samples = functional.grid_sample(input, grid, align_corners=False).unflatten(2, (27, -1)) * mask[:, None]
    return (weight.flatten(1) @ samples.flatten(1, 2).flatten(2)).unflatten(2, input.shape[2:])


def volume_by_gather(input: Any, offset: Any, weight: Any, mask: Any) -> torch.Tensor:
    first = torch.arange(len(input), device=input.device).view(-1, 1, 1, 1, 1) * input[0, 0].numel()
    places = [each.movedim(1, -1) for each in _volume_places(input, offset)]
    samples = (
        _gathered(input.movedim(1, -1).flatten(0, 3), first, places, input.shape[2:], 1)
        * mask.movedim(1, -1)[..., None]
    )
    return (samples.to(input.dtype).flatten(4) @ weight.movedim(1, -1).flatten(1).T).movedim(-1, 1)


def _token_places(input: torch.Tensor, offset_mask: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
    """(y, x) and the mask, each (N, H, W, groups, taps)."""
    groups = offset_mask.shape[3] // 27
    both = (
        offset_mask[..., : 27 * groups].unflatten(3, (groups, 27)).to(torch.promote_types(input.dtype, torch.float32))
    )
    plain = [
        each.unflatten(0, (3, 3)).permute(2, 3, 1, 0).flatten(2)[:, :, None]
        for each in _coordinates(input.shape[1:3], input)
    ]
    return [plain[0] + both[..., 1:18:2], plain[1] + both[..., 0:18:2]], both[..., 18:]


def tokens_by_grid_sample(input: Any, offset_mask: Any) -> torch.Tensor:
    (places, mask), size = _token_places(input, offset_mask), input.shape[1:3]
    grid = _grid(places, size, input).movedim(3, 1).flatten(0, 1).flatten(1, 2)
    samples = functional.grid_sample(input.movedim(3, 1).reshape(len(grid), -1, *size), grid, align_corners=False)
    sums = (samples * mask.to(input.dtype).movedim(3, 1).reshape(len(samples), 1, -1, 9)).sum(3)
    return sums.view(len(input), -1, *size).movedim(1, 3).contiguous()


def tokens_by_gather(input: Any, offset_mask: Any) -> torch.Tensor:
    (places, mask), groups = _token_places(input, offset_mask), offset_mask.shape[3] // 27
    count, channels = functools.partial(torch.arange, device=input.device), input.shape[3] // groups
    first = count(len(input)).view(-1, 1, 1, 1, 1) * (input[0].numel() // channels) + count(groups)[:, None]
    samples = _gathered(input.reshape(-1, channels), first, places, input.shape[1:3], groups)
    return (samples * mask[..., None]).sum(4).flatten(3).to(input.dtype)


def _passes(
    function: Callable[..., torch.Tensor], operands: list[torch.Tensor], grad: torch.Tensor
) -> list[Callable[[], Any]]:
    """Forward alone, and with backward."""
    leaves = [each.detach().requires_grad_() for each in operands]
    return [lambda: function(*operands), lambda: torch.autograd.grad(function(*leaves), leaves, grad)]


def _rows(
    name: str,
    ours: Callable[..., Any],
    peers: list[Callable[..., Any]],
    operands: list[torch.Tensor],
    last: list[torch.Tensor],
) -> list[list[str]]:
    """`peers` are by `grid_sample` and by a gather; ours and the gather have the operands channels-`last`."""
    grad = torch.randn_like(ours(*last))
    exact = _passes(peers[0], [each.double() for each in operands], grad.double())
    own, expected = _passes(ours, last, grad), exact[0]()
    checked_error(own[0](), expected, _HALF)
    for found, other in zip(own[1](), exact[1](), strict=True):
        # At a whole offset the slope jumps, and `grid_sample`'s rounding picks either side.
        smooth = operands[1] != operands[1].round() if found.shape == operands[1].shape else 1
        checked_error(found * smooth, other * smooth, 4 * _HALF)
    times = [[device_us(call) for call in own]]
    torch.compiler.reset()
    for peer, given in zip(peers, (operands, last), strict=True):
        for function in (peer, torch.compile(peer, dynamic=False)):
            calls = _passes(function, given, grad)
            checked_error(calls[0](), expected, 0.1)  # `grid_sample` rounds its coordinates to float16
            times.append([device_us(call, calls=2) for call in calls[: 1 if function is peers[1] else 2]])
    rows = []
    for number, title in enumerate((name, "with backward")):
        spent = [each[number] if each[number:] else None for each in times]
        speed = min(filter(None, spent[1:])) / spent[0]
        rows.append([title, *(figure(each) if each else "" for each in spent), f"**{speed:.1f}x**"])
    return rows


_HEADER = ["Case", "numbadcn", "grid_sample", "compiled", "gather", "compiled", "Speed"]


def volume_rows(shape: tuple[int, ...], filters: int) -> list[list[str]]:
    torch.manual_seed(0)
    moves, weight = (shape[0], 27, *shape[2:]), _random(filters, shape[1], 3, 3, 3, scale=(27 * shape[1]) ** -0.5)
    operands = [_random(*shape), _random(shape[0], 81, *shape[2:], scale=2), weight, _random(*moves).sigmoid()]
    last = [channels_last(operands[0]), operands[1], channels_last(weight), operands[3]]

    def ours(input: Any, offset: Any, weight: Any, mask: Any) -> torch.Tensor:
        return numbadcn.torch.deform_conv3d(input, offset, weight, padding=1, mask=mask)

    return _rows(f"{shape}→{filters}", ours, [volume_by_grid_sample, volume_by_gather], operands, last)


def token_rows(batch: int, height: int, width: int, groups: int, channels: int) -> list[list[str]]:
    torch.manual_seed(0)
    pixels, name = (batch, height, width), f"{batch}, {height}x{width}, {groups}x{channels}"
    both = torch.cat([_random(*pixels, groups, 18, scale=2), _random(*pixels, groups, 9).sigmoid()], 4).flatten(3)
    operands = [_random(*pixels, groups * channels), functional.pad(both, (0, -27 * groups % 8))]
    ours = functools.partial(numbadcn.torch.dcnv4, kernel_size=3, padding=1, groups=groups)
    rows = _rows(name, ours, [tokens_by_grid_sample, tokens_by_gather], operands, operands)
    floor = (2 * operands[0].nbytes + operands[1].nbytes) / _bytes_per_us()
    return [[*rows[0], figure(floor), f"{float(rows[0][1]) / floor:.1f}x"], [*rows[1], "", ""]]


@functools.cache
def _bytes_per_us() -> float:
    """Read plus written, by a copy far larger than L2."""
    source = torch.zeros(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_us(lambda: target.copy_(source))


def ragged_table() -> str:
    torch.manual_seed(0)
    items, limits, shape = BATCHES["crops"]
    sizes = (2 + np.random.default_rng(0).random((items, 2)) ** 2 * (np.array(limits) - 2)).astype(int).tolist()
    lists = [
        [_random(1, channels, *size, scale=scale) for size in sizes] for channels, scale in ((64, 1), (18, 2), (9, 1))
    ]
    batch, offset, mask = (nd.Ragged.from_list(each[0] for each in images) for images in lists)
    weight, padded = channels_last(_random(*shape, scale=1 / 24)), [each.to_padded() for each in (batch, offset, mask)]
    padded[0], plain = channels_last(padded[0]), weight.contiguous()

    def loop(convert: Callable[..., Any] = lambda each: each) -> list[torch.Tensor]:
        convolve = functools.partial(torchvision.ops.deform_conv2d, weight=convert(plain), padding=1)
        return [
            convolve(convert(image), convert(moves), mask=convert(scales))
            for image, moves, scales in zip(*lists, strict=True)
        ]

    def wall_us(call: Callable[[], Any]) -> float:
        return 1e3 * best_ms(lambda: (call(), torch.cuda.synchronize()))

    ours = functools.partial(nd.var_conv2d, batch, weight, offset=offset, mask=mask)
    checked_error(ours().data, flat(loop(torch.Tensor.double)), _HALF)
    walls = wall_us(ours), wall_us(loop)
    times = (
        device_us(ours),
        device_us(functools.partial(nd.deform_conv2d, *padded[:2], weight, padding=1, mask=padded[2])),
    )
    row = [cell for own, other in (times, walls) for cell in (figure(own), figure(other), f"**{other / own:.1f}x**")]
    return table(["numbadcn", "our padded call", "Speed", "numbadcn, wall", "torchvision loop, wall", "Speed"], [row])


def sections() -> Iterator[tuple[str, str]]:
    yield (
        "family ragged",
        f"{ragged_table()}\n\n{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch', 'torchvision')}.",
    )
    yield "family volumes", table(_HEADER, [row for case in VOLUMES for row in volume_rows(*case)])
    yield (
        "family dcnv4",
        table([*_HEADER, "Memory", "Ours over that"], [row for case in TOKENS for row in token_rows(*case)]),
    )
