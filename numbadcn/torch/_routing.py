"""Gets one differentiable call to its kernels by the cheapest way that PyTorch's present state allows."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import flop_counter

from numbadcn._settings import framework_threads
from numbadcn._waiting import foresight
from numbadcn.torch._replay import Replayed

_LIBRARY = torch.library.Library("numbadcn", "IMPL")
in_an_operator = ContextVar("numbadcn_in_an_operator", default=False)
_PLAIN = {torch.Tensor, torch.nn.Parameter, type(None)}


def _is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_watched(tensors: Sequence[Any]) -> bool:
    """Whether a compiler, a tracer, a transform or a subclass must see the call as an operator."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    if _is_transformed() or not _PLAIN.issuperset(map(type, tensors)):
        return True
    return tensors[0].is_meta or torch._C._functorch.is_legacy_batchedtensor(tensors[0])


def needs_gradients(tensors: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any([tensor is not None and tensor.requires_grad for tensor in tensors])  # noqa: C419 (a list is faster)


def _on_pytorchs_threads(run: Callable[..., Any], *arguments: Any) -> Any:
    token = framework_threads.set(torch.get_num_threads())
    try:
        return run(*arguments)
    finally:
        framework_threads.reset(token)


class Registered:
    """`run` as the operator `numbadcn::name`, whose first `count` arguments are tensors or `None`.

    The dispatcher costs more than a small layer's kernels, so a call that nothing watches goes around it.
    Forward-mode derivatives are those of `composite`, which does the same in PyTorch's own operations.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        count: int,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        setup: Callable[..., None],
        backward: Callable[..., Any],
        composite: Callable[..., Any],
        count_flops: Callable[..., int],
        replays: bool,
        build_ahead: Callable[..., None] | None = None,
    ) -> None:
        run = functools.partial(_on_pytorchs_threads, run)
        definition = torch.library.custom_op(f"numbadcn::{name}", run, mutates_args=(), schema=schema)
        definition.register_fake(fake)
        definition.register_autograd(backward, setup_context=setup)
        run = Replayed(run, count) if replays else run
        self._count, self._run, self.operator = count, run, getattr(torch.ops.numbadcn, name).default

        self._composite = composite
        flop_counter.register_flop_formula(getattr(torch.ops.numbadcn, name), get_raw=True)(count_flops)
        for key in ("AutogradCPU", "AutogradCUDA"):  # a registered backward would drop tangents without a word
            _LIBRARY.impl(
                name,
                functools.partial(self._with_tangents, torch.library.get_kernel(self.operator, key)),
                key,
                with_keyset=True,
            )

        def run_and_set_up(ctx: Any, *arguments: Any) -> Any:
            token = foresight.set(build_ahead and (lambda: build_ahead(*arguments)))
            try:
                result = run(*arguments)
            finally:
                foresight.reset(token)
            setup(ctx, arguments, result)
            return result

        def function(forward: Callable[..., Any], **more: Any) -> Any:
            members = {"forward": staticmethod(forward), "backward": staticmethod(backward), **more}
            return type(name, (torch.autograd.Function,), members)

        # `torch.func` takes neither a registered backward nor the cheaper form of a Function.
        self._eager = function(run_and_set_up)
        self._transformed = function(
            lambda *arguments: self.operator(*arguments), setup_context=staticmethod(setup), generate_vmap_rule=True
        )

    def _with_tangents(self, usual: Any, keys: Any, *arguments: Any) -> Any:
        tensors = [each for each in arguments[: self._count] if each is not None]
        if any(forward_ad.unpack_dual(each, level=0).tangent is not None for each in tensors):
            token = in_an_operator.set(True)
            try:
                return self._composite(*arguments)
            finally:
                in_an_operator.reset(token)
        return usual.call_boxed(keys, *arguments)

    def __call__(self, *arguments: Any) -> Any:
        if is_watched(arguments[: self._count]):
            if torch.compiler.is_compiling() or not _is_transformed():
                return self.operator(*arguments)
            return (self._composite if forward_ad._current_level >= 0 else self._transformed.apply)(*arguments)
        return self.unwatched(*arguments)

    def unwatched(self, *arguments: Any) -> Any:
        return (self._eager.apply if needs_gradients(arguments[: self._count]) else self._run)(*arguments)
