"""Finds the old methods that a layer holds on the instance, as under a hook, when the layer changes its class."""

import functools
import itertools
import operator
from collections.abc import Collection, Iterator
from types import CellType, FunctionType, MethodType
from typing import TypeGuard

from torch import nn

from numbadcn.torch.conversion.rebinding import content_of, names_in
from numbadcn.torch.conversion.recognition import Foreign, Unconvertible


def _is_open(value: object) -> TypeGuard[FunctionType]:
    """Return whether `value` is a function that can be copied. One from `torch.compile` has references of its own."""
    return isinstance(value, FunctionType) and not hasattr(value, "_torchdynamo_orig_callable")


def _parts(value: object) -> list[object]:
    """Return what a callable wraps, closes over or has as defaults."""
    if isinstance(value, MethodType):
        return [value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if not _is_open(value):
        return []
    contents = map(content_of, value.__closure__ or ())
    return [*contents, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]


def _with_parts(value: Foreign, parts: Iterator[Foreign], layer: nn.Module) -> object:
    """Return a copy of a callable that has other `_parts`."""
    if isinstance(value, MethodType):
        return MethodType(next(parts), layer)
    if isinstance(value, functools.partial):
        function, *args = itertools.islice(parts, 1 + len(value.args))
        if args and args[0] is layer and function is not value.func:  # as a method, it can still be pickled
            function = MethodType(function, args.pop(0))
        copy = functools.partial(function, *args, **dict(zip(value.keywords, parts, strict=True)))
        vars(copy).update(vars(value))
        return copy
    cells = zip(value.__closure__ or (), parts, strict=False)
    closure = tuple(cell if part is content_of(cell) else CellType(part) for cell, part in cells)
    defaults = tuple(itertools.islice(parts, len(value.__defaults__ or ())))
    function = FunctionType(value.__code__, value.__globals__, None, defaults, closure)
    function.__kwdefaults__ = dict(zip(value.__kwdefaults__ or (), parts, strict=True))
    return functools.update_wrapper(function, value)


def _renewed(value: object, layer: nn.Module, kind: type, seen: tuple[int, ...] = ()) -> object:
    """Return a copy of a callable in which methods of the layer's class are those of `kind`, or else `value` itself."""
    is_subclass = isinstance(value, functools.partial) and type(value) is not functools.partial
    if id(value) in seen or is_subclass or (isinstance(value, MethodType) and value.__self__ is not layer):
        return value
    if isinstance(value, FunctionType) and getattr(type(layer), name := value.__name__, None) is value:
        return getattr(kind, name, value)
    new = [_renewed(part, layer, kind, (*seen, id(value))) for part in _parts(value)]
    return value if all(map(operator.is_, new, _parts(value))) else _with_parts(value, iter(new), layer)


def _functions_in(value: object, seen: set[int]) -> list[FunctionType]:
    """Return the functions among a callable and all its parts, but for any whose identity has been `seen`."""
    if id(value) in seen:
        return []
    seen.add(id(value))
    inner = [function for part in _parts(value) for function in _functions_in(part, seen)]
    return [value, *inner] if _is_open(value) else inner


def renewed_attributes(layer: nn.Module, kind: type, changed: Collection[str]) -> dict[str, object]:
    """Return the attributes to give `layer` when it becomes a `kind`, so that its hooks call the new methods.

    `changed` names the methods and attributes that will run our kernels. `Unconvertible` is raised if the layer holds
    something in place of one of those, or of `forward`, that cannot be shown to lead to them.
    """
    own = vars(layer)
    found = {name: new for name, each in own.items() if (new := _renewed(each, layer, kind)) is not each}
    methods = {name: getattr(kind, name) for name in (*changed, "forward") if hasattr(kind, name)}
    functions = {name: _functions_in(each, set()) for name, each in (own | found).items()}
    leading = {name for name in own if any(each in functions[name] for each in methods.values())}
    leading |= {name for name in changed if name != "forward" and not (name in own and name in methods)}
    for name in methods.keys() & own.keys() - leading:
        if all(leading.isdisjoint(names_in(each)) for each in functions[name]):
            raise Unconvertible(
                f"its {name} has been replaced on the instance by one that would still run the old code; "
                "wrap or compile it afterwards"
            )
    return found


def hidden_by(kind: type, layer: nn.Module) -> list[str]:
    """Return the layer's own attributes whose names mean something to `kind`, and nothing to its present class."""
    names = (*vars(layer), *layer._modules, *layer._parameters, *layer._buffers)
    return [name for name in names if hasattr(kind, name) and not hasattr(type(layer), name)]
