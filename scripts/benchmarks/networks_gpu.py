"""Times a training step of whole networks by the wall clock: at one size of input, and at sizes that are new."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

import numbadcn.torch
from benchmarks.common import best_in_turn, checked_error, figure, table, versions
from benchmarks.gpu import device_us

DEVICE = "cuda"
KINDS = "plain", "torchvision", "converted", "DCN"
SIZE, ROUNDS, WARMING_STEPS, STEPS = (800, 1344), 9, 4, 8
NEW_SIZES = [(height, width) for height in (640, 768) for width in (896, 960, 1024, 1088, 1152, 1248, 1312)]


class Modulated(nn.Module):
    """Joins torchvision's layer to an offset convolution, as codebases do. Its keys are `DCN`'s, but for `deform`."""

    def __init__(self, channels: int, filters: int, stride: int, offset_groups: int, bias: bool) -> None:
        super().__init__()
        self.conv_offset_mask = nn.Conv2d(channels, 27 * offset_groups, 3, stride, 1)
        self.deform = torchvision.ops.DeformConv2d(channels, filters, 3, stride, 1, bias=bias)

    def forward(self, features: Tensor) -> Tensor:
        first, second, logits = self.conv_offset_mask(features).chunk(3, dim=1)
        return self.deform(features, torch.cat((first, second), dim=1), logits.sigmoid())


def layer_of(
    kind: str, channels: int, stride: int = 1, offset_groups: int = 1, bias: bool = False, filters: int = 0
) -> nn.Module:
    """Return a layer of some `kind`. All deformable kinds start alike, with a bias of N(0, 2 px) in their offsets."""
    filters = filters or channels
    if kind == "plain":
        return nn.Conv2d(channels, filters, 3, stride, 1, bias=bias)
    with torch.random.fork_rng(devices=[]):
        theirs = Modulated(channels, filters, stride, offset_groups, bias)
        nn.init.normal_(theirs.conv_offset_mask.bias, std=2)
        ours = numbadcn.torch.DCN(channels, filters, 3, stride, 1, 1, offset_groups, bias=bias)
    ours.load_state_dict({key.removeprefix("deform."): value for key, value in theirs.state_dict().items()})
    return ours if kind == "DCN" else numbadcn.torch.convert(theirs) if kind == "converted" else theirs


def resnet(kind: str) -> nn.Module:
    model = torchvision.models.resnet50()
    for block in itertools.chain(model.layer2, model.layer3, model.layer4):
        block.conv2 = layer_of(kind, block.conv2.in_channels, block.conv2.stride[0])
    return model


def alignment(kind: str) -> nn.Module:
    layers = ((layer_of(kind, 64, offset_groups=8, bias=True), nn.LeakyReLU(0.1)) for _ in range(4))
    return nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *itertools.chain(*layers))


def _built(make: Callable[[str], nn.Module], kind: str) -> nn.Module:
    torch.manual_seed(0)
    return make(kind).to(DEVICE, memory_format=torch.channels_last)


def _images(batch: int, size: tuple[int, int]) -> Tensor:
    return torch.randn(batch, 3, *size, device=DEVICE).contiguous(memory_format=torch.channels_last)


def check_agreement(make: Callable[[str], nn.Module]) -> None:
    """Check that the deformable kinds agree. It takes float64, as rounding grows through so many layers."""
    images = _images(2, (64, 64)).double()
    expected, *results = (_built(make, kind).double()(images).detach() for kind in KINDS[1:])
    for result in results:
        checked_error(result, expected, 1e-6)


def stepper(model: nn.Module, autocast: bool = True) -> Callable[[Tensor], None]:
    optimiser = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9)

    def step(images: Tensor) -> None:
        optimiser.zero_grad()
        with torch.autocast(DEVICE, torch.float16, autocast):
            loss = model(images).float().square().mean()
        loss.backward()
        optimiser.step()

    return step


def _wall_ms(call: Callable[[], Any], calls: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / calls


def steady_ms(call: Callable[[], Any]) -> float:
    _wall_ms(call, WARMING_STEPS)
    return _wall_ms(call, STEPS)


def _sizes_table() -> str:
    """Time two steps at each new size. torchvision's model goes first, so that cuDNN and the allocator have met it."""
    warm, batches = stepper(_built(resnet, "torchvision")), [_images(2, size) for size in NEW_SIZES]
    for images in batches:
        warm(images)
    (step := stepper(_built(resnet, "converted")))(_images(2, SIZE))
    pairs = [[_wall_ms(functools.partial(step, images)) for _ in range(2)] for images in batches]
    (new, again), ratio = zip(*pairs, strict=True), statistics.median(first / second for first, second in pairs)
    row = ["converted", *map(figure, (statistics.median(again), statistics.median(new), max(new))), f"**{ratio:.2f}**"]
    return table(["ResNet-50, batch 2", "Repeated size", "New size", "Worst new size", "New over repeated"], [row])


def sections() -> Iterator[tuple[str, str]]:
    yield "networks, new sizes", _sizes_table()
    networks = {
        "ResNet-50, batch 2": (resnet, _images(2, SIZE)),
        "ResNet-50, batch 8": (resnet, _images(8, SIZE)),
        "Alignment": (alignment, _images(40, (64, 64))),
    }
    check_agreement(resnet), check_agreement(alignment)
    steps = {
        name: [functools.partial(stepper(_built(make, kind)), images) for kind in KINDS]
        for name, (make, images) in networks.items()
    }
    # All before the profiler, which slows launches.
    walls = {name: best_in_turn(steady_ms, calls, ROUNDS) for name, calls in steps.items()}
    rows = []
    for name, times in walls.items():
        (plain, theirs, _, ours), busy = times, device_us(steps[name][-1], calls=2) / 1e3
        rows.append([name, *map(figure, (*times, busy)), f"**{ours / plain:.2f}**", f"**{theirs / ours:.1f}x**"])
    header = ["Network", *KINDS, "DCN, device time", "DCN over plain", "Speed against torchvision"]
    machine = f"{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch', 'torchvision')}."
    yield "networks", f"{table(header, rows)}\n\n{machine}"
