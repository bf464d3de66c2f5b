"""Times each GPU kernel that doubles a more general one, with it on and off, on the layers that it is meant for."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch

import numbadcn.torch
from benchmarks.common import TOLERANCE, Layer, checked_error, figure, table, versions
from benchmarks.gpu import LAYERS, device_us
from benchmarks.warps import USES
from numbadcn.cuda.plans import sums, walks, warping
from numbadcn.cuda.plans.backward import depthwise as depthwise_gradients
from numbadcn.cuda.plans.backward import fused, patches, scatter, spreading, window
from numbadcn.cuda.plans.paths import choice, deform_columns, depthwise, direct, narrow, staged
from numbadcn.ops import declaration

ROUNDS = 2
Switch = tuple[object, str, object]  # a planner's module, one of its attributes, and the value that rules a kernel out


class Case(NamedTuple):
    """One public call. A layer with a `depth` is a volume, and a `plain` one has no offsets."""

    layer: Layer
    dtype: torch.dtype = torch.float16
    channels_last: bool = True
    interpolation: str = "linear"
    depth: int = 0
    plain: bool = False

    def __str__(self) -> str:
        words = [str(self.layer), *[f"depth {self.depth}"] * bool(self.depth), *["plain"] * self.plain]
        words += [self.interpolation] * (self.interpolation != "linear") + ["NCHW"] * (not self.channels_last)
        return ", ".join([*words, str(self.dtype).removeprefix("torch.")])

    @property
    def name(self) -> str:
        return f"{'' if self.plain else 'deform_'}conv{3 if self.depth else 2}d"

    def operands(self, device: str) -> dict[str, object]:
        torch.manual_seed(0)
        layer, deep = self.layer, [self.depth] * bool(self.depth)
        kernel, out_size = [layer.kernel] * (2 + len(deep)), (*deep, *layer.out_size)
        samples = layer.offset_groups * math.prod(kernel)
        image = torch.randn(layer.batch, layer.channels, *deep, layer.height, layer.width, device=device)
        weight = torch.randn(layer.filters, layer.channels // layer.groups, *kernel, device=device)
        tensors = {"input": image, "weight": weight / weight[0].numel() ** 0.5}
        if self.channels_last:
            tensors = {name: each.movedim(1, -1).contiguous().movedim(-1, 1) for name, each in tensors.items()}
        if not self.plain:
            tensors["offset"] = 2 * torch.randn(layer.batch, len(kernel) * samples, *out_size, device=device)
            tensors["mask"] = torch.rand(layer.batch, samples, *out_size, device=device)
        options = {"groups": layer.groups} if self.plain else {"interpolation": self.interpolation}
        options |= {"stride": layer.stride, "padding": layer.padding}
        return {name: each.to(self.dtype) for name, each in tensors.items()} | options


class Mixing(NamedTuple):
    """One call of DCNv3's operator, with 3x3 taps, on square images."""

    batch: int
    side: int
    groups: int
    group_channels: int
    dtype: torch.dtype = torch.float16
    spread: float = 2  # the offsets' standard deviation
    name: str = "dcnv3"

    def __str__(self) -> str:
        sizes = f"{self.batch}, {self.side}x{self.side}, {self.groups} groups of {self.group_channels}"
        sizes += f", offsets of {self.spread} px" * (self.spread != 2)
        return f"DCNv3, {sizes}, {str(self.dtype).removeprefix('torch.')}"

    def operands(self, device: str) -> dict[str, object]:
        torch.manual_seed(0)
        pixels = self.batch, self.side, self.side
        tensors = {
            "input": torch.randn(*pixels, self.groups * self.group_channels, device=device),
            "offset": self.spread * torch.randn(*pixels, self.groups * 18, device=device),
            "mask": torch.rand(*pixels, self.groups * 9, device=device),
        }
        options = {"kernel_size": 3, "padding": 1, "groups": self.groups}
        return {name: each.to(self.dtype) for name, each in tensors.items()} | options


class Warping(NamedTuple):
    """One call of `grid_sample`, named as among the `USES`."""

    use: str
    dtype: torch.dtype = torch.float32
    name: str = "grid_sample"

    def __str__(self) -> str:
        return self.use

    def operands(self, device: str) -> dict[str, object]:
        return dict(zip(("input", "grid"), USES[self.use].operands(device), strict=True))


class Mechanism(NamedTuple):
    """A special kernel. Each of the `switches` is one way to do without it, and the fastest way counts."""

    switches: list[Switch]
    cases: list[Case] | list[Mixing] | list[Warping]
    backward: bool = False

    def call(self, case: Case | Mixing | Warping) -> Callable[[], tuple[torch.Tensor, ...]]:
        function, operands = getattr(numbadcn.torch, case.name), case.operands("cuda")
        if not self.backward:
            return lambda: (function(**operands),)
        leaves = [each.requires_grad_() for each in operands.values() if torch.is_tensor(each)]
        grad = torch.randn_like(function(**operands))
        return lambda: torch.autograd.grad(function(**operands), leaves, grad)


def _never(*_: object) -> None:
    return None


def _cases(*layers: str | Layer, **settings: object) -> list[Case]:
    return [Case(LAYERS.get(layer, layer), **settings) for layer in layers]


_NO_TENSOR_CORES = choice, "tries_tensor_cores", _never
MECHANISMS = {
    "`stage_columns`": Mechanism(
        [(staged, "plan", _never), _NO_TENSOR_CORES],
        _cases(
            "centernet-top",
            "rcnn-c5",
            Layer(1, 128, 256, 32, 32),
            Layer(1, 256, 256, 32, 32),
            Layer(8, 512, 512, 14, 14),
        )
        + _cases("rcnn-c5", interpolation="cubic")
        + _cases(Layer(1, 512, 512, 14, 14), plain=True),
    ),
    "`planar_im2col`": Mechanism(
        [(deform_columns, "_by_pixel", lambda *_: True)],
        _cases(Layer(8, 3, 16, 256, 256, 3), Layer(1, 64, 64, 64, 64, 32), channels_last=False)
        + _cases(Layer(1, 512, 512, 7, 7), dtype=torch.float32, channels_last=False),
    ),
    "`depthwise`": Mechanism(
        [(depthwise, "plan", _never)],
        _cases(Layer(1, 64, 64, 32, 32, groups=64), Layer(8, 256, 256, 56, 56, groups=256)),
    ),
    "`direct`": Mechanism(
        [(direct, "plan", _never)],
        _cases(Layer(1, 64, 64, 32, 32, groups=64), Layer(8, 256, 256, 56, 56, groups=256), plain=True),
    ),
    "`narrow`": Mechanism(
        [(narrow, "suits", _never)],
        _cases(Layer(8, 3, 16, 256, 256), Layer(8, 1, 64, 256, 256), channels_last=False)
        + _cases(Layer(8, 128, 128, 56, 56, 8, groups=32), dtype=torch.float32, channels_last=False),
    ),
    "`samplers/wide`": Mechanism(
        [_NO_TENSOR_CORES],
        _cases("centernet-1", "centernet-16", "rcnn-c3", interpolation="cubic")
        + _cases("rcnn-c3", dtype=torch.float32, interpolation="cubic"),
    ),
    "`collect`": Mechanism(
        [(patches, "suits", _never)],
        _cases("centernet-16", "rcnn-c3", "rcnn-c4", "rcnn-c5", Layer(2, 128, 128, 200, 336, stride=2)),
        backward=True,
    ),
    "`resample_window`": Mechanism(
        [(window, "_suits", _never)],
        _cases("edvr", "basicvsr", Layer(5, 64, 64, 64, 64, 8), Layer(20, 128, 128, 64, 64, 8)),
        backward=True,
    ),
    "`resample_fused`": Mechanism(
        [(fused, "fusion_of", _never)],
        _cases("centernet-1", "centernet-16", "rcnn-c3", "rcnn-c4", Layer(8, 256, 256, 50, 84))
        + _cases("centernet-16", "rcnn-c3", "edvr", dtype=torch.float32),
        backward=True,
    ),
    "`resample_depthwise`": Mechanism(
        [(depthwise_gradients, "suits", _never)],
        _cases(
            Layer(8, 256, 256, 56, 56, groups=256),
            Layer(8, 256, 256, 56, 56, 1, 7, groups=256),
            Layer(2, 96, 96, 56, 56, 1, 5, groups=96),
            Layer(8, 128, 128, 56, 56, 8, groups=128),
        )
        + _cases(Layer(4, 384, 384, 28, 28, 1, 7, groups=384), dtype=torch.float32, channels_last=False),
        backward=True,
    ),
    "Runs of outputs": Mechanism(
        [(walks, "_LEAST_RUNNING", math.inf)], [Warping("Frame warp"), Warping("Registration")]
    ),
    "Blocks across strips": Mechanism([(walks, "_TALL_BLOCKS", math.inf)], [Warping("Plane sweep")], backward=True),
    "Stacked sums": Mechanism(
        [(warping, "_LEAST_STACKED", math.inf)], [Warping("Feature warp"), Warping("Plane sweep")], backward=True
    ),
    "`dot_taps`": Mechanism(
        [(sums, "slopes", _never)],
        [Mixing(64, 28, 4, 64), Mixing(64, 56, 4, 32, torch.float32)],
        backward=True,
    ),
    "`spread_taps`": Mechanism(
        [(spreading, "suits", _never)],
        [Mixing(64, 56, 4, 32), Mixing(64, 14, 16, 32), Mixing(8, 128, 5, 16), Mixing(64, 56, 4, 32, spread=8)],
        backward=True,
    ),
    "`sort_samples`": Mechanism(
        [(scatter, "_LEAST_PRESORTED", math.inf)],
        _cases(Layer(1, 32, 32, 32, 32), Layer(2, 64, 64, 32, 32), depth=16)
        + _cases(Layer(2, 64, 64, 32, 32), depth=16, dtype=torch.float32),
        backward=True,
    ),
}


@contextlib.contextmanager
def switched(switch: Switch | None) -> Iterator[None]:
    """Plan every call anew, under a `switch` if there is one."""
    with mock.patch.object(*switch) if switch else contextlib.nullcontext():
        declaration._PREPARED.cache_clear()
        yield


def microseconds(mechanism: Mechanism, case: Case | Mixing | Warping) -> list[float]:
    """Return a call's time with the mechanism on, and then under each switch. All must give the same results."""
    call, ways = mechanism.call(case), [None, *mechanism.switches]
    expected, best = None, [math.inf] * len(ways)
    for index, switch in list(enumerate(ways)) * ROUNDS:
        with switched(switch):
            expected = expected or call()
            for found, wanted in zip(call(), expected, strict=True):
                checked_error(found, wanted.double(), 4 * TOLERANCE[case.dtype])
            best[index] = min(best[index], device_us(call))
    return best


def row(name: str, case: Case | Mixing | Warping, on: float, *others: float) -> list[str]:
    label = f"{case}{', with backward' * MECHANISMS[name].backward}"
    return [name, label, figure(on), figure(min(others)), f"{min(others) / on:.2f}x"]


def sections() -> Iterator[tuple[str, str]]:
    rows = [row(name, case, *microseconds(each, case)) for name, each in MECHANISMS.items() for case in each.cases]
    machine = f"{torch.cuda.get_device_name()}; {versions('numba-cuda', 'torch')}."
    yield "mechanisms gpu", f"{table(['Kernel', 'Layer', 'On', 'Off', 'Gain'], rows)}\n\n{machine}"
