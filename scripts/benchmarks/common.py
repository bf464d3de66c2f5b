"""Layers, their operands, checks and tables."""

import platform
import re
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torchvision.ops import deform_conv2d

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


class Layer(NamedTuple):
    batch: int
    channels: int
    filters: int
    height: int
    width: int
    offset_groups: int = 1
    kernel: int = 3
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    def __str__(self) -> str:
        words = [f"{self.batch}, {self.channels}→{self.filters}, {self.height}x{self.width}, {self.offset_groups}"]
        words += [f"{self.kernel}x{self.kernel}"] * (self.kernel != 3)
        words += [f"{name} {value}" for name, value in zip(self._fields[7:], self[7:], strict=True) if value > 1]
        return ", ".join(words)

    @property
    def padding(self) -> int:
        return self.dilation * (self.kernel - 1) // 2

    @property
    def out_size(self) -> tuple[int, ...]:
        spare = 2 * self.padding - self.dilation * (self.kernel - 1) - 1
        return tuple((side + spare) // self.stride + 1 for side in (self.height, self.width))

    def operands(self, dtype: torch.dtype, device: str, sigma: float = 2) -> dict[str, Any]:
        torch.manual_seed(0)
        samples = self.offset_groups * self.kernel**2
        weight = torch.randn(self.filters, self.channels // self.groups, self.kernel, self.kernel, device=device)
        tensors = {
            "input": torch.randn(self.batch, self.channels, self.height, self.width, device=device),
            "offset": sigma * torch.randn(self.batch, 2 * samples, *self.out_size, device=device),
            "weight": weight / weight[0].numel() ** 0.5,
            "mask": torch.rand(self.batch, samples, *self.out_size, device=device),
        }
        options = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return {name: tensor.to(dtype) for name, tensor in tensors.items()} | options


def channels_last(operands: dict[str, Any]) -> dict[str, Any]:
    return operands | {
        name: operands[name].contiguous(memory_format=torch.channels_last) for name in ("input", "weight")
    }


def exact(operands: dict[str, Any]) -> torch.Tensor:
    return deform_conv2d(
        **{name: value.double() if torch.is_tensor(value) else value for name, value in operands.items()}
    )


def training(
    function: Callable[..., torch.Tensor], operands: dict[str, Any], forward: bool = True
) -> Callable[[], tuple[torch.Tensor, ...]]:
    """A backward pass, after a `forward` one, which gives every gradient. The output's has the input's layout."""
    leaves = {name: value.detach().requires_grad_() for name, value in operands.items() if torch.is_tensor(value)}
    image, shape = leaves["input"], (len(leaves["input"]), len(leaves["weight"]), *leaves["offset"].shape[2:])
    torch.manual_seed(1)
    grad = torch.randn(shape, device=image.device).bfloat16().to(image.dtype)  # the same values in every type
    grad = grad if image.is_contiguous() else grad.contiguous(memory_format=torch.channels_last)
    if forward:
        return lambda: torch.autograd.grad(function(**operands | leaves), list(leaves.values()), grad)
    result = function(**operands | leaves)
    return lambda: torch.autograd.grad(result, list(leaves.values()), grad, retain_graph=True)


def exact_gradients(operands: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    wide = {name: value.double().contiguous() if torch.is_tensor(value) else value for name, value in operands.items()}
    return training(deform_conv2d, wide)()


def checked_error(result: torch.Tensor, expected: torch.Tensor, tolerance: float) -> float:
    error = float((result.double() - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise SystemExit(f"a result is off by {error:.1e}, over {tolerance:.0e}; nothing wrong is timed")
    return error


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"


def best_ms(call: Callable[[], Any], seconds: float = 0.7) -> float:
    time.sleep(0.2 * (seconds > 0))  # the last contestant's threads spin for a while
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def best_in_turn(timer: Callable[[Any], float], calls: Sequence[Callable[[], Any]], rounds: int = 3) -> list[float]:
    """Each call's best time over several rounds, so that a busy spell of the machine falls on them all."""
    return [min(times) for times in zip(*[list(map(timer, calls)) for _ in range(rounds)], strict=True)]


def host_scratch_mb(call: Callable[[], Any]) -> str:
    """The trace sees NumPy's memory, and not PyTorch's."""
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return figure((peak - (0 if torch.is_tensor(result) else result.nbytes)) / 1e6)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def times_table(times: dict[str, dict[str, float]], baselines: Sequence[str]) -> str:
    """A row for each layer, then each contestant's geometric-mean speed against each baseline."""
    names = list(next(iter(times.values())))
    rows = [[layer, *(figure(row[name]) for name in names)] for layer, row in times.items()]
    for baseline in baselines:
        speeds = (statistics.geometric_mean(row[baseline] / row[name] for row in times.values()) for name in names)
        rows.append([f"**Mean speed against {baseline}**", *(f"**{speed:.2f}x**" for speed in speeds)])
    return table(["Layer", *names], rows)


def processor() -> str:
    details = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    found = re.search(r"model name\s*: (.*)", details)
    return (found[1] if found else platform.processor()) + (", AVX-512" if "avx512f" in details else "")


def versions(*packages: str) -> str:
    return ", ".join([f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in packages)])
