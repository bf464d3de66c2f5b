"""Makes a subclass whose methods call our operations, where those of a class call another codebase's.

A method keeps its bytecode and its globals. Only the name by which it finds the operation is changed, to one that is
added to those globals. So the class itself, and other models of it, go on as before.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Collection, Iterator
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace

from torch import nn

from numbadcn.torch.conversion import warps
from numbadcn.torch.conversion.recognition import Unconvertible, is_untried, tried_for

Callers = tuple[FunctionType, ...]  # the functions through which one was reached

_PREFIX = "_numbadcn_"
_converted: dict[tuple[object, ...], type] = {}  # by a class and what it had then, as it may be patched later


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def names_in(function: FunctionType) -> set[str]:
    return {name for code in codes_in(function.__code__) for name in code.co_names}


def _renamed(code: CodeType, names: Collection[str]) -> CodeType:
    constants = tuple(_renamed(each, names) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(
        co_names=tuple(_PREFIX + name if name in names else name for name in code.co_names), co_consts=constants
    )


@functools.cache
def _view_of(module: ModuleType) -> ModuleType:
    """Return a module that has the members of `module`, but for those that it is given."""
    view = ModuleType(module.__name__)
    view.__getattr__ = lambda name: getattr(module, name)  # type: ignore[method-assign]
    return view


def _replacement(value: object, user: FunctionType, callers: Callers, replaced: list[object], grids: bool) -> object:
    """Return what `user` is to call in place of `value`, if anything. Each operation is added to `replaced`."""
    if isinstance(value, ModuleType):
        members = {name: vars(value)[name] for name in names_in(user) & vars(value).keys()}
        found = {
            name: ours
            for name, each in members.items()
            if (not isinstance(each, ModuleType) or each.__name__.startswith(f"{value.__name__}."))
            and (ours := _replacement(each, user, callers, replaced, grids))
        }
        if found:
            vars(_view_of(value)).update(found)
        return _view_of(value) if found else None
    if ours := warps.grid_sample if grids and value is nn.functional.grid_sample else tried_for(value):
        replaced.append(value)
        return SimpleNamespace(apply=ours) if inspect.isclass(value) else ours
    if not isinstance(value, FunctionType) or value in (*callers, user):
        return None
    is_helper = value.__globals__ is user.__globals__ or value is getattr(user, "__wrapped__", None)
    is_helper = is_helper or (grids and "grid_sample" in names_in(value) and value is not warps.grid_sample)
    return _rebound(value, (*callers, user), replaced, grids) if is_helper else None


def content_of(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # it is not yet assigned
        return None


def _rebound(function: FunctionType, callers: Callers, replaced: list[object], grids: bool) -> FunctionType | None:
    """Return a copy of a function that calls our operations, or `None` if it and its helpers call no known one."""
    scope, cells = function.__globals__, function.__closure__ or ()
    found = {
        name: ours
        for name in names_in(function) & scope.keys()
        if (ours := _replacement(scope[name], function, callers, replaced, grids))
    }
    for code in codes_in(function.__code__) if found else ():  # a name that is also an attribute's cannot be changed
        for step in dis.get_instructions(code):
            if step.opcode in dis.hasname and step.opname != "LOAD_GLOBAL":
                found.pop(step.argval, None)
    contents = [_replacement(content_of(cell), function, callers, replaced, grids) for cell in cells]
    if not (found or any(contents)):
        return None
    scope.update({_PREFIX + name: ours for name, ours in found.items()})
    closure = tuple(CellType(ours) if ours else cell for cell, ours in zip(cells, contents, strict=True))
    rebound = FunctionType(_renamed(function.__code__, found), scope, function.__name__, function.__defaults__, closure)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(rebound, function, updated=())  # type: ignore[return-value]


def methods_of(kind: type) -> dict[str, FunctionType]:
    """Return the methods that a class itself defines, or none if the class is PyTorch's or ours."""
    if kind.__module__.partition(".")[0] in ("torch", "builtins", "numbadcn"):
        return {}
    members = {name: getattr(each, "__func__", each) for name, each in vars(kind).items() if name != "__init__"}
    return {name: each for name, each in members.items() if isinstance(each, FunctionType)}


def _is_reached(name: str, kind: type) -> bool:
    """Return whether a base's method can run in a `kind`, which it cannot if that overrides it with no `super`."""
    methods = methods_of(kind)
    return name not in methods or any({"super", name} <= names_in(inspect.unwrap(each)) for each in methods.values())


def converted_class(kind: type[nn.Module], grids: bool = False) -> type[nn.Module] | None:
    """Return a subclass of the same name, or `None` if neither `kind` nor its bases call a known operation.

    Its `_converted_methods` names those that call ours, and `_is_untried` says whether some operation could not be
    compared with ours. `Unconvertible` is raised if an operation only has the name of a known one. With `grids`,
    PyTorch's `grid_sample` is known too.
    """
    if hasattr(kind, "_converted_from"):
        return None
    members: dict[str, object] = {}
    replaced: list[object] = []
    for name, method in methods_of(kind).items():
        if rebound := _rebound(method, (), replaced, grids):
            members[name] = rebound if vars(kind)[name] is method else type(vars(kind)[name])(rebound)
    bases = list(filter(None, (converted_class(base, grids) for base in kind.__bases__)))
    inherited = {name for base in bases for name in base._converted_methods if _is_reached(name, kind)}
    if not (members or inherited):
        return None
    members["_converted_methods"] = frozenset({*members, *inherited})
    members["_is_untried"] = any(map(is_untried, replaced)) or any(base._is_untried for base in bases)
    members["_has_grids"] = has_grids = nn.functional.grid_sample in replaced or any(base._has_grids for base in bases)

    def reduce(layer: nn.Module, protocol: int) -> tuple[object, ...]:
        return _new_converted, (kind, *[True] * has_grids), layer.__getstate__()

    members |= {"__reduce_ex__": reduce, "__module__": __name__, "__doc__": kind.__doc__, "_converted_from": kind}
    if (key := (kind, *methods_of(kind).values(), *bases, *replaced)) not in _converted:
        _converted[key] = type(kind.__name__, (kind, *bases), members)
    return _converted[key]


def _new_converted(kind: type[nn.Module], grids: bool = False) -> nn.Module:
    with contextlib.suppress(Unconvertible):
        kind = converted_class(kind, grids) or kind
    return object.__new__(kind)
