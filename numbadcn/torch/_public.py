"""Makes a function at home in PyTorch: for its function modes and FX, for TorchScript, and for input with no batch."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from numbadcn.sampling.rules import from_text

Function = TypeVar("Function", bound=Callable[..., Any])

_BATCHED = "input", "offset", "mask", "offset_mask", "value", "locations", "weights"
_LIBRARY = torch.library.Library("numbadcn", "FRAGMENT")

# What code that was written for torchvision looks for in an error.
_TORCHVISIONS_WORDS = {"offset has": "the shape of the offset is not valid", "mask has": "mask.shape[1] is not valid"}


class ArgumentError(ValueError, RuntimeError):
    """numbadcn's own functions raise the first, and PyTorch's and torchvision's the second."""


def _register_for_torchscript(function: Callable[..., Any]) -> None:
    """A scripted call is of the operator `numbadcn::scripted_NAME`, which calls the function.

    Saved programs hold its name and the order of its arguments. One that is `None` has the function's default.
    """
    parameters, name, words = inspect.signature(function).parameters, f"scripted_{function.__name__}", list[str]()
    for each in parameters.values():
        kind = "Tensor" if each.annotation is Tensor else "Tensor?" if each.annotation == Tensor | None else "Any?"
        words += ["*"] * (each.kind is each.KEYWORD_ONLY and "*" not in words)
        words.append(f"{kind} {each.name}{'' if each.default is each.empty else '=None'}")

    def run(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        given = {
            key: each
            for key, each in given.items()
            if each is not None or parameters[key].default is inspect.Parameter.empty
        }
        is_stored = str(given.get("interpolation")).startswith("{")  # a module's whole rule, from `as_text`
        return function(**given | (from_text(given["interpolation"]) if is_stored else {}))

    _LIBRARY.define(f"{name}({', '.join(words)}) -> Tensor")
    _LIBRARY.impl(name, run, "CompositeImplicitAutograd")
    with contextlib.suppress(AttributeError):  # it is private, and PyTorch is taking TorchScript away
        torch.jit._builtins._register_builtin(function, f"numbadcn::{name}")


def public(rank: int = 0, scripts: bool = True) -> Callable[[Function], Function]:
    """`rank` is that of the first argument. With one axis less, it and the operands that go with it have no batch."""

    def decorate(function: Any) -> Any:
        names = tuple(inspect.signature(function).parameters)
        words = _TORCHVISIONS_WORDS if function.__name__ == "deform_conv2d" else {}

        def call(*args: Any, **kwargs: Any) -> Any:
            first = args[0] if args else kwargs.get(names[0])
            if isinstance(first, Tensor) and first.dim() == rank - 1:
                given = dict(zip(names, args, strict=False)) | kwargs
                batched = {
                    name: each[None] for name, each in given.items() if name in _BATCHED and hasattr(each, "ndim")
                }
                if names[0] == "value" or all(each.ndim == rank for each in batched.values()):
                    return call(**given | batched).squeeze(0)
            every = (*args, *kwargs.values())
            if has_torch_function(every):
                return handle_torch_function(call, every, *args, **kwargs)
            try:
                return function(*args, **kwargs)
            except ValueError as error:
                if type(error) is not ValueError:
                    raise
                theirs = "".join([f" ({text})" for start, text in words.items() if str(error).startswith(start)])
                raise ArgumentError(f"{error}{theirs}").with_traceback(error.__traceback__) from None

        call.__code__ = call.__code__.replace(co_name=function.__name__)  # `torch.compile` keeps its cache on the code
        functools.update_wrapper(call, function)
        if scripts:
            _register_for_torchscript(call)
        return call

    return decorate
