"""Makes a declared function's twin, which is at home in PyTorch: differentiable, and known to autocast, function modes,
FX and TorchScript. It also takes an input with no batch.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from numbadcn.core.ragged import Ragged
from numbadcn.ops.declaration import DECLARED, Arguments, Declaration, Function, Option, binder, differentiable
from numbadcn.ops.ragged import OnRagged
from numbadcn.sampling.rules import from_text
from numbadcn.torch.binding.operators import Operator
from numbadcn.torch.binding.ragged import RaggedOperator
from numbadcn.torch.binding.routing import LIBRARY

OPERATORS: dict[Callable[..., object], Operator] = {}  # by the twin

# What code that was written for torchvision looks for in an error.
_TORCHVISIONS_WORDS = {"offset has": "the shape of the offset is not valid", "mask has": "mask.shape[1] is not valid"}


class ArgumentError(ValueError, RuntimeError):
    """A bad argument raises this, which is both numbadcn's usual `ValueError` and PyTorch's `RuntimeError`."""


def _can_autocast(input: Tensor) -> bool:
    return torch.amp.is_autocast_available(input.device.type)


def computed_as(input: object, name: str = "input") -> Tensor:
    """Return the input in the type of the result. Other operands keep theirs, so offsets keep their precision."""
    if not isinstance(input, Tensor):
        raise TypeError(f"{name} is a {type(input).__name__}; expected a tensor, or a call of numbadcn's own function")
    kind = "cuda" if input.is_cuda else "cpu" if input.is_cpu or not _can_autocast(input) else input.device.type
    if torch.is_autocast_enabled(kind) and input.dtype != torch.float64 and not input.is_complex():
        return input.to(torch.get_autocast_dtype(kind))
    return input if input.is_floating_point() or input.is_complex() else input.float()


def _signature(declaration: Declaration, defaults: Arguments) -> inspect.Signature:
    """Return the function's signature, with tensors for its arrays and with other `defaults`."""
    parameters = []
    for name, each in declaration.signature.parameters.items():
        if name in declaration.operands and each.annotation not in (Ragged, Ragged | None):
            each = each.replace(annotation=Tensor | None if name in declaration.optional else Tensor)
        parameters.append(each.replace(default=defaults.get(name, each.default)))
    return inspect.Signature(parameters, return_annotation=parameters[0].annotation)


def _batched(declaration: Declaration, arguments: Arguments) -> Arguments | None:
    """Return the arguments with a batch of one, if the input and the operands that go with it have no batch."""
    names = [name for name, place in declaration.operands.items() if place in ("input", "offset", "mask")]
    batched = {name: arguments[name][None] for name in names if hasattr(arguments[name], "ndim")}
    is_meant = "sizes" in arguments or all(each.ndim == declaration.rank for each in batched.values())
    return arguments | batched if is_meant else None  # attention's operands differ in rank, so they cannot tell


def _register_for_torchscript(function: Callable[..., object], signature: inspect.Signature) -> None:
    """Make a scripted call one of the operator `numbadcn::scripted_NAME`, which calls the function.

    Saved programs hold its name and the order of its arguments. One that is `None` has the function's default.
    """
    parameters, name, words = signature.parameters, f"scripted_{function.__name__}", list[str]()
    for each in parameters.values():
        kind = "Tensor" if each.annotation is Tensor else "Tensor?" if each.annotation == Tensor | None else "Any?"
        words += ["*"] * (each.kind is each.KEYWORD_ONLY and "*" not in words)
        words.append(f"{kind} {each.name}{'' if each.default is each.empty else '=None'}")
    required = {name for name, each in parameters.items() if each.default is each.empty}

    def run(*args: Option, **kwargs: Option) -> object:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        given = {key: each for key, each in given.items() if each is not None or key in required}
        is_stored = str(given.get("interpolation")).startswith("{")  # a module's whole rule, from `as_text`
        return function(**given | (from_text(given["interpolation"]) if is_stored else {}))

    LIBRARY.define(f"{name}({', '.join(words)}) -> Tensor")
    LIBRARY.impl(name, run, "CompositeImplicitAutograd")
    with contextlib.suppress(AttributeError):  # it is private, and PyTorch is taking TorchScript away
        torch.jit._builtins._register_builtin(function, f"numbadcn::{name}")


def twin(function: Function, composite: Callable[..., Tensor] | None = None, **defaults: object) -> Function:
    """Register a declared function's operators, and return its twin. See `Operator` for `composite`."""
    declaration = DECLARED[function]
    is_ragged, name, first = isinstance(declaration, OnRagged), declaration.name, declaration.names["input"]
    operator = (RaggedOperator if is_ragged else Operator)(declaration, composite)
    signature = _signature(declaration, defaults)
    bind, words = binder(name, signature), _TORCHVISIONS_WORDS if name == "deform_conv2d" else {}
    constants = [each for each in declaration.operands if each not in declaration.variables]

    def call(*args: Option, **kwargs: Option) -> Option:
        arguments = bind(*args, **kwargs)
        lacks_an_axis = isinstance(input := arguments[first], Tensor) and input.ndim == declaration.rank - 1
        if lacks_an_axis and (batched := _batched(declaration, arguments)):
            return call(**batched).squeeze(0)
        if has_torch_function(every := (*args, *kwargs.values())):
            return handle_torch_function(call, every, *args, **kwargs)
        try:
            arguments = declaration.unwrapped(arguments)
            arguments[first] = computed_as(arguments[first], first)
            for each in constants:
                arguments[each] = (
                    arguments[each].detach() if getattr(arguments[each], "requires_grad", False) else arguments[each]
                )
            return declaration.wrapped(operator(arguments), arguments)
        except ValueError as error:
            if type(error) is not ValueError:
                raise
            theirs = "".join([f" ({text})" for start, text in words.items() if str(error).startswith(start)])
            raise ArgumentError(f"{error}{theirs}").with_traceback(error.__traceback__) from None

    call.__code__ = call.__code__.replace(co_name=name)  # `torch.compile` keeps its cache on the code
    call.__name__, call.__qualname__, call.__module__ = name, name, "numbadcn.torch"
    call.__doc__ = f"Do what `numbadcn.{name}` does, on tensors and with gradients.\n\n    {function.__doc__}"
    call.__signature__ = signature  # type: ignore[attr-defined]
    OPERATORS[call] = operator
    if not is_ragged:
        _register_for_torchscript(call, signature)
    return cast(Function, call)


def declared_twin(name: str) -> Callable[..., object]:
    """Return the twin of an operation that has gradients. One that `functions` does not list has no composite."""
    declaration = differentiable(name, "numbadcn.torch")
    known = (function for function, operator in OPERATORS.items() if operator.declaration is declaration)
    return next(known, None) or twin(declaration.function)
