"""Catches the sampling calls of a PyTorch model as it runs, and names each after the module that makes it."""

import collections
import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from numbadcn.ops.declaration import Arguments
from numbadcn.torch.conversion.convert import Swap, attention_swaps, swapped
from numbadcn.torch.conversion.originals import _AttentionCore
from numbadcn.viz._models.calls import Args, Call, Edit, Function, Kwargs, call_of
from numbadcn.viz._models.checkpoints import KeptEdit, cut_off, open_checkpoints, present_pass, run_again_inside

_REFERENCES = "reference_points", "refer_bbox"  # the second is ultralytics' name


class Running(NamedTuple):
    name: str
    module: nn.Module
    references: object  # its reference points, or those of a module around it


class _Step(NamedTuple):
    """Remembers a sampling call of a checkpoint's first run."""

    module: nn.Module
    references: object
    edit: KeptEdit | None


def check_model(model: object, expected: str = "") -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model is a {type(model).__name__}; expected {expected}a torch.nn.Module that is not scripted")


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode for a block. Each module's own `train` is passed by, as some do more than that."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        yield


class _Hook:
    """This hook does nothing in a copy or a pickle of its module, which belongs to another model."""

    def __init__(self, run: Callable[..., None] | None = None) -> None:
        self._run = run

    def __call__(self, *arguments: object) -> None:
        if self._run:
            self._run(*arguments)

    def __reduce__(self) -> tuple[object, ...]:
        return _Hook, ()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: list[Running] = []
        self.calls = collections.Counter[str]()
        self.mode = contextlib.ExitStack()  # holds the watcher while the outermost module runs
        self.around = weakref.WeakSet[object]()  # the checkpoints that were open when the outermost module began


class _UndoneInBackward(torch.overrides.TorchFunctionMode):
    """Undoes swaps during a backward pass, where a checkpoint from before the block must run its own code again."""

    def __init__(self, back: list[Swap]) -> None:
        super().__init__()
        self._back = back

    def __torch_function__(self, function: Function, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        is_backward = function in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
        with swapped(self._back if is_backward else ()):
            return function(*args, **kwargs or {})


class Watcher(torch.overrides.TorchFunctionMode):
    """Sees every operation while a module of the model runs, and none of other models'.

    A checkpoint's second run, in the backward pass, is not seen. It repeats the first, whenever it happens.
    """

    _is_always_on = False

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self._thread = model, _Thread()
        self._pass = present_pass()
        self._older = weakref.WeakSet(open_checkpoints())  # their second runs make a watcher of their own
        self._steps = weakref.WeakKeyDictionary[object, list[_Step]]()

    def on_call(self, name: str, call: Call) -> torch.Tensor:
        """Run a sampling call, and return its result. A module's later calls in a run are named as "conv (call 2)"."""
        return self.run_call(call)

    def run_call(self, call: Call, edit: Edit | None = None) -> torch.Tensor:
        """Run a sampling call with any `edit`, and remember it for the second run of each open checkpoint."""
        if points := [each for each in open_checkpoints() if each not in self._older]:
            edit = KeptEdit(edit, points) if edit and not isinstance(edit, KeptEdit) else edit
            has_graph = isinstance(call.references, torch.Tensor) and torch.is_grad_enabled()  # it would hold the step
            step = _Step(self.innermost.module, cut_off(call.references) if has_graph else call.references, edit)
            for point in points:
                if point not in self._steps:
                    self._steps[point], is_inside = [], point not in self._thread.around
                    run_again_inside(point, functools.partial(_repeating, self.model, self._steps[point], is_inside))
                self._steps[point].append(step)
        return call.run_edited(edit) if edit else call.run()

    def on_other(self, function: Function, args: Args, kwargs: Arguments, result: object) -> None:
        """Take note of an operation that is no sampling call."""

    @property
    def running(self) -> list[Running]:
        """Return the modules that are running on this thread, from the outermost in."""
        return self._thread.running

    @property
    def innermost(self) -> Running:
        return next(
            (each for each in self.running[::-1] if not isinstance(each.module, _AttentionCore)), self.running[0]
        )

    def __torch_function__(self, function: Function, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        kwargs = kwargs or {}
        if not self.running or self._is_in_a_later_pass():
            return function(*args, **kwargs)
        if call := call_of(function, args, kwargs):
            name, call.references = self.innermost.name, self.running[-1].references
            self._thread.calls[name] += 1
            return self.on_call(name + f" (call {self._thread.calls[name]})" * (self._thread.calls[name] > 1), call)
        result = function(*args, **kwargs)
        self.on_other(function, args, kwargs, result)
        return result

    def _hook(self, name: str, module: nn.Module, undo: contextlib.ExitStack) -> None:
        parameters = list(inspect.signature(module.forward).parameters) if inspect.ismethod(module.forward) else []

        def enter(module: nn.Module, args: Args, kwargs: Arguments) -> None:
            if self._is_in_a_later_pass():
                return
            around = self.running[-1].references if self.running else None
            given = dict(zip(parameters, args, strict=False)) | kwargs
            references = next((given[each] for each in _REFERENCES if each in given), around)
            if not self.running:
                self._thread.calls.clear()
                self._thread.around = weakref.WeakSet(open_checkpoints())
                self._thread.mode.enter_context(contextlib.nullcontext() if self._is_always_on else self)
            self.running.append(Running(name, module, references))

        def leave(module: nn.Module, *_: object) -> None:
            if self.running and self.running[-1].module is module and not self._is_in_a_later_pass():
                self._unwind(len(self.running) - 1)

        undo.enter_context(module.register_forward_pre_hook(_Hook(enter), prepend=True, with_kwargs=True))
        undo.enter_context(module.register_forward_hook(_Hook(leave), always_call=True))

    def _is_in_a_later_pass(self) -> bool:
        return present_pass() not in ((-1, -1), self._pass)

    def _unwind(self, depth: int) -> None:
        if not depth:
            self._thread.mode.close()
        del self.running[depth:]

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if back := undo.enter_context(swapped(attention_swaps(self.model))):
                undo.enter_context(_UndoneInBackward(back))
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            for name, module in self.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    self._hook(name or type(module).__name__, module, undo)
            undo.callback(self._unwind, 0)  # PyTorch calls no hook after Ctrl-C
            yield


class _Repeater(Watcher):
    """Runs the sampling calls of a checkpoint as they ran the first time."""

    _is_always_on = True  # it is a mode for its whole run, which keeps nested blocks' edits in order

    def __init__(self, model: nn.Module, steps: list[_Step]) -> None:
        super().__init__(model)
        self._left = list(steps)

    def on_call(self, name: str, call: Call) -> torch.Tensor:
        """Repeat the module's own next step, as a reversible network runs its modules in another order."""
        inner = self.innermost
        places = (at for at, step in enumerate(self._left) if not inner.name or step.module is inner.module)
        if (place := next(places, None)) is None:
            raise RuntimeError(f"a checkpoint ran {name or 'a sampling call'} more often than in its forward pass")
        step = self._left.pop(place)
        call.references = step.references if call.references is None else call.references
        return self.run_call(call, step.edit)


@contextlib.contextmanager
def _repeating(model: nn.Module, steps: list[_Step], is_inside: bool) -> Iterator[None]:
    """Repeat `steps` in a block. If `is_inside`, the model opened the checkpoint, so all its calls are the model's."""
    with (repeater := _Repeater(model, steps)).attached(), repeater:
        repeater.running.extend([Running("", nn.Module(), None)] * is_inside)
        yield
