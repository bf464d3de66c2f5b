"""Runs a call that nothing watches. It goes around PyTorch's dispatcher, which costs more than a small layer."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from numbadcn.core.settings import framework_threads
from numbadcn.ops.calls import Call, Wanted
from numbadcn.ops.declaration import Arguments, Declaration
from numbadcn.ops.passes import gate
from numbadcn.torch.binding import foresight
from numbadcn.torch.binding.routing import is_watched

# Takes the gradient before any activation, the forward arguments, and the names of some. Returns their gradients.
Differentiate = Callable[[Tensor, Arguments, Sequence[str]], dict[str, Tensor]]

_MATMUL = torch.backends.cuda.matmul


def matmul_precision() -> str | None:
    """Return the `precision` that PyTorch's switch for float32 matrix products stands for."""
    return "tf32" if _MATMUL.fp32_precision == "tf32" else None


def switched_call(declaration: Declaration, arguments: Arguments) -> Call:
    """Return a call that follows PyTorch's switches for TF32 in matrix products, and for determinism."""
    is_unset = arguments[declaration.names["input"]].dtype is torch.float32 and arguments.get("precision", "") is None
    if is_unset and (precision := matmul_precision()):
        arguments = arguments | {"precision": precision}
    if "deterministic" in arguments and torch.are_deterministic_algorithms_enabled():
        arguments = arguments | {"deterministic": True}
    return declaration.call(arguments)


def outputs_of(call: Call, wanted: Wanted | None = None) -> dict[str, Tensor]:
    """Run a call, with as many of the CPU's threads as PyTorch may use."""
    if call.given["input"].is_cuda:
        return call.run(wanted)
    token = framework_threads.set(torch.get_num_threads())
    try:
        return call.run(wanted)
    finally:
        framework_threads.reset(token)


def run(call: Call, differentiate: Differentiate) -> Tensor:
    """Return a call's result, which autograd follows. `differentiate` serves a backward pass that is itself watched."""
    if torch.is_grad_enabled():
        for tensor in call.given.values():
            if tensor is not None and tensor.requires_grad:
                return _node(call.declaration.name).apply((call, differentiate), *call.given.values())
    return outputs_of(call)["result"]


@functools.cache
def _node(name: str) -> type["_Node"]:
    """Return a kind of node that has an operation's name, for profilers and error messages."""
    return type(name, (_Node,), {})


class _Node(torch.autograd.Function):
    """Every eager call that needs gradients is one autograd node of this kind."""

    @staticmethod
    def forward(ctx: FunctionCtx, work: tuple[Call, Differentiate], *tensors: Tensor) -> Tensor:
        call, differentiate = work
        wanted = tuple(itertools.compress(call.given, ctx.needs_input_grad[1:]))
        if tensors[0].is_cuda:
            foresight.foresee(call, wanted)
        outputs = outputs_of(call)
        result = outputs["result"] if call.options.get("activation") else outputs.pop("result")
        ctx.save_for_backward(*tensors, *outputs.values())
        ctx.work = call.declaration, call[2:], (*call.given,), (*call.given, *outputs), wanted, differentiate
        return result

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        declaration, options, places, saved, wanted, differentiate = ctx.work
        call = Call(declaration, given := dict(zip(saved, ctx.saved_tensors, strict=True)), *options)
        if "result" in given:
            grad = gate(str(call.options["activation"]), torch, grad, given.pop("result"))
        if torch.is_grad_enabled() or is_watched((grad,)):
            names = declaration.names
            found = differentiate(grad, call.arguments(), [names[place] for place in wanted])
            return None, *[found.get(names[place]) for place in places]
        given["grad"] = grad
        return None, *map(outputs_of(call, Wanted(wanted, torch.are_deterministic_algorithms_enabled())).get, places)
