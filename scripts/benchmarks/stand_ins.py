"""What each kind of stand-in costs over our own function, by the wall clock: on the GPU, or else on the CPU."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torchvision

import numbadcn.torch as ours
from benchmarks import attention
from benchmarks.common import Layer, best_ms, checked_error, figure, processor, table
from benchmarks.rules import Place
from numbadcn import compat
from numbadcn.compat._stand_ins import STAND_INS
from numbadcn.torch.conversion.originals import BY_NAME

GEOMETRY = 3, 3, 1, 1, 1, 1, 1, 1
CALLS_ON_A_GPU = 20
compiled = SimpleNamespace(**STAND_INS["_ext"], **STAND_INS["DCNv3"], **STAND_INS["mmcv._ext"])
Pair = tuple[Callable[..., Any], Callable[..., Any], list[torch.Tensor]]  # ours, the stand-in, and their operands


def _wrapped(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """The `autograd.Function` that a codebase puts around its compiled functions."""

    class Wrapper(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: torch.Tensor) -> Any:
            ctx.save_for_backward(*tensors)
            return forward(*tensors)

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor) -> Any:
            return tuple(backward(*ctx.saved_tensors, grad))

    return Wrapper.apply


def _convolutions(device: str, batch: int) -> Iterator[tuple[str, Pair]]:
    operands = Layer(batch, 64, 64, 128, 128).operands(torch.float32, device)
    given = [*(operands[name] for name in ("input", "offset", "mask", "weight")), torch.randn(64, device=device)]

    def by(function: Any, input: Any, offset: Any, mask: Any, weight: Any, bias: Any) -> Any:
        return function(input, offset, weight, bias, (1, 1), (1, 1), (1, 1), mask)

    def by_ext(function: Any, input: Any, offset: Any, mask: Any, weight: Any, bias: Any, *grad: Any) -> Any:
        return function(input, weight, bias, offset, mask, *grad, *GEOMETRY, 1)

    def fill(input: Any, offset: Any, mask: Any, weight: Any, bias: Any, grad: Any = None) -> Any:
        first, numbers = (input, weight, bias, None, offset, mask), (*GEOMETRY, 1, 1, True)
        if grad is None:
            compiled.modulated_deform_conv_forward(*first, output := torch.empty_like(input), None, *numbers)
            return output
        found = [torch.zeros_like(each) for each in (input, weight, bias, offset, mask)]
        compiled.modulated_deform_conv_backward(*first, None, *found, grad, *numbers)
        return [found[at] for at in (0, 3, 4, 1, 2)]

    stand_ins = {
        "torchvision's function": functools.partial(by, torchvision.ops.deform_conv2d),
        "mmcv's, detectron2's and BasicSR's": lambda *given: BY_NAME["ModulatedDeformConv2dFunction"](*given, 1, 1),
        "DCNv2's `_ext`": _wrapped(
            *(functools.partial(by_ext, each) for each in (compiled.dcn_v2_forward, compiled.dcn_v2_backward))
        ),
        "`mmcv._ext` itself, which fills tensors": _wrapped(fill, fill),
    }
    for name, function in stand_ins.items():
        yield name, (functools.partial(by, ours.deform_conv2d), function, given)


def _others(device: str, batch: int) -> Iterator[tuple[str, Pair]]:
    given = [torch.randn(4 * batch, 56, 56, channels, device=device) for channels in (64, 72, 36)]
    numbers = *GEOMETRY, 4, 16, 1.0
    function = _wrapped(
        lambda *given: compiled.dcnv3_forward(*given, *numbers, 256, 0),
        lambda *given: compiled.dcnv3_backward(*given[:3], *numbers, given[3], 256, 0),
    )
    yield "`DCNv3`", (lambda *given: ours.dcnv3(*given, 3, 1, 1, 1, 4), function, given)

    case = attention.CASES["DETR encoder" if device == "cuda" else "DINO decoder"]
    sizes: Any = torch.tensor(case.sizes, device=device)
    starts = sizes.prod(1).cumsum(0) - sizes.prod(1)
    function = _wrapped(
        lambda value, *rest: compiled.ms_deform_attn_forward(value, sizes, starts, *rest, 64),
        lambda value, *rest: compiled.ms_deform_attn_backward(value, sizes, starts, *rest, 64),
    )
    given = case.operands(torch.float32, device)
    yield (
        "`MultiScaleDeformableAttention`",
        (lambda value, *rest: ours.deform_attention(value, sizes, *rest), function, given),
    )


def _on_the_gpu_us(call: Callable[[], Any]) -> float:
    def calls() -> None:
        for _ in range(CALLS_ON_A_GPU):
            call()
        torch.cuda.synchronize()

    return 1e3 * best_ms(calls, 0) / CALLS_ON_A_GPU


def _table(place: Place, batch: int) -> str:
    rows = []
    for name, (direct, stand_in, given) in [*_convolutions(place.device, batch), *_others(place.device, batch)]:
        pairs = list(zip(attention.passes(direct, given), attention.passes(stand_in, given), strict=True))
        for expected, found in zip(*(step() for step in pairs[1]), strict=True):
            checked_error(found, expected, 1e-5)
        times = [place.times(pair) for pair in pairs]
        rows.append([name, *(word for own, other in times for word in (figure(own), f"{other / own:.2f}"))])
    return table(["Stand-in", "Our function", "Stand-in over that", "With backward", "Stand-in over that"], rows)


def sections() -> Iterator[tuple[str, str]]:
    torch.set_num_threads(1)
    compat.install(quiet=True)
    try:
        if torch.cuda.is_available():
            text = _table(Place("cuda", torch.float32, _on_the_gpu_us, [], 3), 16)
            yield "stand-ins gpu", f"{text}\n\n{torch.cuda.get_device_name()}."
        else:
            text = _table(Place("cpu", torch.float32, lambda call: best_ms(call, 0), [], 10), 1)
            yield "stand-ins cpu", f"{text}\n\n{processor()}."
    finally:
        compat.uninstall()
