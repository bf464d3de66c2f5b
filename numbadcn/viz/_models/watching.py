"""Catches the sampling calls of a PyTorch model as it runs, and names each after the module that makes it."""

import collections
import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from numbadcn.torch._convert import attention_converted
from numbadcn.torch._originals import _AttentionCore
from numbadcn.viz._models.calls import Call, call_of


class Running(NamedTuple):
    name: str
    module: nn.Module
    references: Any  # its argument `reference_points`, or that of a module around it


def check_model(model: Any, expected: str = "") -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model is a {type(model).__name__}; expected {expected}a torch.nn.Module that is not scripted")


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Each module's own `train` is passed by, as some do more than set the flag."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        yield


class _Hook:
    """In a copy or a pickle of a module, which is another model's, it does nothing."""

    def __init__(self, run: Any = None) -> None:
        self._run = run

    def __call__(self, *arguments: Any) -> None:
        if self._run:
            self._run(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: list[Running] = []
        self.calls = collections.Counter[str]()


class Watcher(torch.overrides.TorchFunctionMode):
    """Sees every operation while a module of the model runs, and none of other models'."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self._thread = model, _Thread()

    def on_call(self, name: str, call: Call) -> Any:
        """Gives a sampling call's result. A module's later calls in one run are named as "conv (call 2)"."""
        return call.run()

    def on_other(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Is told of any other operation."""

    @property
    def running(self) -> list[Running]:
        """From the outermost module in."""
        return self._thread.running

    @property
    def innermost(self) -> Running:
        return next(
            (each for each in self.running[::-1] if not isinstance(each.module, _AttentionCore)), self.running[0]
        )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.running:
            return function(*args, **kwargs)
        if call := call_of(function, args, kwargs, self.running[-1].references):
            name = self.innermost.name
            self._thread.calls[name] += 1
            return self.on_call(name + f" (call {self._thread.calls[name]})" * (self._thread.calls[name] > 1), call)
        result = function(*args, **kwargs)
        self.on_other(function, args, kwargs, result)
        return result

    def _hook(self, name: str, module: nn.Module, undo: contextlib.ExitStack) -> None:
        parameters = list(inspect.signature(module.forward).parameters) if inspect.ismethod(module.forward) else []

        def enter(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            around = self.running[-1].references if self.running else None
            references = (dict(zip(parameters, args, strict=False)) | kwargs).get("reference_points", around)
            if not self.running:
                self._thread.calls.clear()
                self.__enter__()
            self.running.append(Running(name, module, references))

        def leave(module: nn.Module, *_: Any) -> None:
            if self.running and self.running[-1].module is module:
                self._unwind(len(self.running) - 1)

        undo.enter_context(module.register_forward_pre_hook(_Hook(enter), prepend=True, with_kwargs=True))
        undo.enter_context(module.register_forward_hook(_Hook(leave), always_call=True))

    def _unwind(self, depth: int) -> None:
        if self.running and not depth:
            self.__exit__(None, None, None)
        del self.running[depth:]

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(attention_converted(self.model))
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            for name, module in self.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    self._hook(name or type(module).__name__, module, undo)
            undo.callback(self._unwind, 0)  # PyTorch calls no hook after Ctrl-C
            yield
