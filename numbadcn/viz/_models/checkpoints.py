"""Finds the activation checkpoints that are open, and keeps what their second run needs in order to repeat an edit."""

import contextlib
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes

from numbadcn.viz._models.calls import Edit

Pair = tuple[Tensor, Tensor | None]  # an offset and a mask

_repeated = ContextVar("numbadcn_repeated_checkpoint", default=-1)


def present_pass() -> tuple[int, int]:
    """Return numbers for the backward pass that is running and the checkpoint that it runs again, or -1 for none."""
    return torch._C._current_graph_task_id(), _repeated.get()


def open_checkpoints() -> list[object]:
    """Return the checkpoints whose first run is in progress on this thread.

    A reentrant one, PyTorch's or another library's, is the context of an `autograd.Function` whose `forward` is on
    the stack. Any other is the record that PyTorch keeps in a generator, and in its hooks for saved tensors.
    """
    held: list[object] = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            held.append(frame.f_locals.get(code.co_varnames[0]))
        elif frame.f_globals is vars(checkpoint):
            for generator in filter(inspect.isgenerator, frame.f_locals.values()):
                held += inspect.getgeneratorlocals(generator).values()
    for hook in filter(inspect.isfunction, torch._C._autograd._top_saved_tensors_default_hooks(False) or ()):
        held += inspect.getclosurevars(hook).nonlocals.values() if hook.__globals__ is vars(checkpoint) else ()
    return list(
        dict.fromkeys(each for each in held if isinstance(each, BackwardCFunction | checkpoint._CheckpointFrame))
    )


def run_again_inside(point: object, block: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Make each later run of one of `open_checkpoints` happen inside a new `block()`."""
    name = "apply" if isinstance(point, BackwardCFunction) else "recompute_fn"
    earlier, weak = vars(point).get(name), weakref.ref(point)  # weakly, so that the graph is freed as soon as ever

    def run(*arguments: object) -> object:
        with contextlib.ExitStack() as undo:
            undo.callback(_repeated.reset, _repeated.set(id(weak())))
            undo.enter_context(block())
            return earlier(*arguments) if earlier else getattr(type(weak()), name)(weak(), *arguments)

    setattr(point, name, run)


def _random_states(like: Tensor) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(like.device)] if like.is_cuda else [])]


def cut_off(tensor: Tensor) -> Tensor:
    """Return a tensor with the same values and the same need of a gradient, but no graph."""
    return tensor.detach().requires_grad_(tensor.requires_grad)


class _Joined(torch.autograd.Function):
    """Gives the results of an edit's first run, and takes their gradients through that run's graph."""

    @staticmethod
    def forward(ctx: BackwardCFunction, kept: "KeptEdit", *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.kept, pairs = kept, [(each, None if each is None else each.detach().clone()) for each in kept.results]
        ctx.mark_non_differentiable(*(new for old, new in pairs if old is not None and not old.requires_grad))
        return tuple(new for _, new in pairs)

    @staticmethod
    def backward(ctx: BackwardCFunction, *grads: Tensor) -> tuple[Tensor | None, ...]:
        for leaf in filter(torch.is_tensor, ctx.kept.leaves):
            leaf.grad = None
        pairs = [pair for pair in zip(ctx.kept.results, grads, strict=True) if getattr(pair[0], "requires_grad", False)]
        torch.autograd.backward(*zip(*pairs, strict=True), retain_graph=True)
        return None, *(getattr(leaf, "grad", None) for leaf in ctx.kept.leaves), None, None


class KeptEdit:
    """Wraps an edit inside a checkpoint. It runs once, as it may be random or have state, and is then replayed."""

    def __init__(self, edit: Edit, points: list[object]) -> None:
        # A reentrant checkpoint keeps no graph of its first run, so the edit then has one of its own.
        self._is_apart = any(isinstance(point, BackwardCFunction) for point in points)
        self._edit: Edit | None = edit
        self._states: list[Tensor] = []  # of the random numbers after the edit, if it drew any
        self.leaves: Sequence[Tensor | None] = ()  # what it was given, if its graph is apart from the model's
        self.results: Sequence[Tensor | None] = ()

    def __call__(self, offset: Tensor, mask: Tensor | None, axes: Sequence[int]) -> Pair:
        with _disable_current_modes():  # a selective checkpoint expects the same operations each time
            if self._edit:
                edit, self._edit = self._edit, None
                results = self._run_first(edit, offset, mask, axes)
            else:
                results = _each(cut_off, self.results)  # they only refill the first run's graph
                if self._states:
                    torch.set_rng_state(self._states[0])
                if self._states[1:]:
                    torch.cuda.set_rng_state(self._states[1], offset.device)
            return _Joined.apply(self, offset, mask, *_each(cut_off, results)) if self._is_apart else results

    def _run_first(self, edit: Edit, offset: Tensor, mask: Tensor | None, axes: Sequence[int]) -> Pair:
        before = _random_states(offset)
        if self._is_apart:
            offset, mask = self.leaves = _each(lambda each: each.detach().clone().requires_grad_(), (offset, mask))
        with (
            torch.set_grad_enabled(self._is_apart or torch.is_grad_enabled()),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),  # not the checkpoint's
        ):
            results = edit(offset, mask, axes)
        self.results = results if self._is_apart else _each(cut_off, results)
        after = _random_states(offset)
        self._states = [] if all(map(torch.equal, before, after)) else after
        return results


def _each(function: Callable[[Tensor], Tensor], pair: Sequence[Tensor | None]) -> Pair:
    return function(pair[0]), None if pair[1] is None else function(pair[1])
