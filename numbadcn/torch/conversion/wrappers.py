"""Finds the old methods that a layer holds on the instance, as under a hook, when the layer changes its class."""

import functools
from collections.abc import Collection
from types import CellType, FunctionType, MethodType

from torch import nn

from numbadcn.torch.conversion.originals import Foreign, Unconvertible
from numbadcn.torch.conversion.rebinding import content_of, names_in


def _is_compiled(function: FunctionType) -> bool:
    """Return whether a function came from `torch.compile`, which keeps references of its own to what it wraps."""
    return hasattr(function, "_torchdynamo_orig_callable")


def _renewed(value: object, layer: nn.Module, kind: type, seen: tuple[int, ...] = ()) -> object:
    """Return a copy of a callable in which methods of the layer's class are those of `kind`, or else `value` itself."""
    if id(value) in seen:
        return value

    def renewed(part: object) -> object:
        return _renewed(part, layer, kind, (*seen, id(value)))

    if isinstance(value, MethodType) and value.__self__ is layer:
        function = renewed(value.__func__)
        return MethodType(function, layer) if callable(function) and function is not value.__func__ else value
    if type(value) is functools.partial:
        is_bound = bool(value.args) and value.args[0] is layer  # as a method, it can still be pickled
        old = [MethodType(value.func, layer) if is_bound else value.func, *value.args[is_bound:]]
        new, keywords = list(map(renewed, old)), {name: renewed(each) for name, each in value.keywords.items()}
        if all(a is b for a, b in zip([*new, *keywords.values()], [*old, *value.keywords.values()], strict=True)):
            return value
        parts: Foreign = [value.func, layer, *new[1:]] if is_bound and new[0] is old[0] else new
        vars(copy := functools.partial(*parts, **keywords)).update(vars(value))
        return copy
    if not isinstance(value, FunctionType):
        return value
    if getattr(type(layer), name := value.__name__, None) is value:
        return getattr(kind, name, value)
    if _is_compiled(value):
        return value
    cells, defaults, named = value.__closure__ or (), value.__defaults__ or (), value.__kwdefaults__ or {}
    old = [*map(content_of, cells), *defaults, *named.values()]
    new = list(map(renewed, old))
    if all(a is b for a, b in zip(new, old, strict=True)):
        return value
    closure = tuple(cell if a is b else CellType(a) for cell, a, b in zip(cells, new, old, strict=False))
    end = len(cells) + len(defaults)
    function = FunctionType(value.__code__, value.__globals__, None, tuple(new[len(cells) : end]), closure)
    function.__kwdefaults__ = dict(zip(named, new[end:], strict=True))
    return functools.update_wrapper(function, value)


def _functions_in(value: object) -> list[FunctionType]:
    """Return a callable's own function, and those that it wraps, closes over or has as defaults."""
    found, pending, seen = [], [value], set[int]()
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            if isinstance(each, MethodType):
                pending.append(each.__func__)
            elif isinstance(each, functools.partial):
                pending += [each.func, *each.args, *each.keywords.values()]
            elif isinstance(each, FunctionType) and not _is_compiled(each):
                found.append(each)
                pending += map(content_of, each.__closure__ or ())
                pending += [*(each.__defaults__ or ()), *(each.__kwdefaults__ or {}).values()]
    return found


def renewed_attributes(layer: nn.Module, kind: type, changed: Collection[str]) -> dict[str, object]:
    """Return the attributes to give `layer` when it becomes a `kind`, so that its hooks call the new methods.

    `changed` names the methods and attributes that will run our kernels. `Unconvertible` is raised if the layer holds
    something in place of one of those, or of `forward`, that cannot be shown to lead to them.
    """
    own = vars(layer)
    found = {name: new for name, each in own.items() if (new := _renewed(each, layer, kind)) is not each}
    methods = {name: getattr(kind, name) for name in (*changed, "forward") if hasattr(kind, name)}
    functions = {name: _functions_in(each) for name, each in (own | found).items()}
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
