"""Registers a function as one of PyTorch's operators, and finds the way to it that each transform can follow."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx
from torch.utils import flop_counter

from numbadcn.ops.declaration import Option

Result = TypeVar("Result")

LIBRARY = torch.library.Library("numbadcn", "FRAGMENT")
in_an_operator = ContextVar("numbadcn_in_an_operator", default=False)
PLAIN = {Tensor, torch.nn.Parameter, type(None)}


def _is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_watched(tensors: Sequence[Option]) -> bool:
    """Return whether a compiler, a tracer, a transform or a subclass must see a call on `tensors` as an operator."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    if _is_transformed() or not PLAIN.issuperset(map(type, tensors)):
        return True
    return tensors[0].is_meta or torch._C._functorch.is_legacy_batchedtensor(tensors[0])


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else contextlib.nullcontext()


class Registered(Generic[Result]):
    """This is the operator `numbadcn::name`. All the functions that define it take its arguments, in order.

    Args:
        run: Gives the result.
        fake: Gives tensors like the result, with no values.
        composite: Gives the result in PyTorch's own operations, for forward-mode derivatives and for ONNX.
        differentiate: Takes the arguments, which of them need gradients, any result that `keeps_result` asked for,
            and the result's gradients. Returns those of the first arguments.
        count_flops: Also takes the result, as `out_val`.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        run: Callable[..., Result],
        fake: Callable[..., Result],
        composite: Callable[..., Result],
        differentiate: Callable[..., Sequence[Tensor | None]],
        count_flops: Callable[..., int],
        keeps_result: Callable[[Sequence[Option]], bool] = lambda _: False,
    ) -> None:
        def save(ctx: FunctionCtx, inputs: Sequence[Option], output: Result) -> None:
            ctx.options = [None if isinstance(each, Tensor) else each for each in inputs]
            tensors = [each if isinstance(each, Tensor) else None for each in inputs]
            ctx.save_for_backward(*tensors, output if keeps_result(inputs) else None)

        def run_backward(ctx: FunctionCtx, *grads: Tensor) -> tuple[Tensor | None, ...]:
            *tensors, result = ctx.saved_tensors
            inputs = [option if each is None else each for each, option in zip(tensors, ctx.options, strict=True)]
            found = differentiate(inputs, ctx.needs_input_grad, result, *grads)
            return *found, *[None] * (len(inputs) - len(found))

        definition = torch.library.custom_op(f"numbadcn::{name}", run, mutates_args=(), schema=schema)
        definition.register_fake(fake)
        definition.register_autograd(run_backward, setup_context=save)
        packet, _, overload = name.partition(".")
        self.operator, self._composite = getattr(getattr(torch.ops.numbadcn, packet), overload), composite
        flop_counter.register_flop_formula(self.operator.overloadpacket, get_raw=True)(count_flops)
        for key in ("AutogradCPU", "AutogradCUDA"):  # a registered backward would drop tangents without a word
            usual = torch.library.get_kernel(self.operator, key)
            LIBRARY.impl(name, functools.partial(self._with_tangents, usual), key, with_keyset=True)

        class Transformed(torch.autograd.Function):  # `torch.func` does not take a registered backward
            generate_vmap_rule = True
            forward = staticmethod(lambda *inputs: self.operator(*inputs))
            setup_context, backward = staticmethod(save), staticmethod(run_backward)

        self._transformed = Transformed

    def _with_tangents(self, usual: Option, keys: torch.DispatchKeySet, *inputs: Option) -> Result:
        if torch.onnx.is_in_onnx_export():  # of a program that was captured with the operator in it
            return self._composite(*inputs)
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        if all(forward_ad.unpack_dual(each, level=0).tangent is None for each in tensors):
            return usual.call_boxed(keys, *inputs)
        token = in_an_operator.set(True)
        try:
            return self._composite(*inputs)
        finally:
            in_an_operator.reset(token)

    def __call__(self, *inputs: Option) -> Result:
        if torch.compiler.is_compiling() or not _is_transformed():
            return self.operator(*inputs)
        return (self._composite if forward_ad._current_level >= 0 else self._transformed.apply)(*inputs)
