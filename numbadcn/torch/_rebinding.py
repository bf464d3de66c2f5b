"""Makes a subclass whose methods call our operations, where those of a class call another codebase's.

A method keeps its bytecode and its globals. Only the name by which it finds the operation is changed, to one that is
added to those globals. So the class itself, and other models of it, go on as before.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from numbadcn.torch._originals import ours_for

_PREFIX = "_numbadcn_"
_converted: dict[type, type] = {}


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def names_in(function: FunctionType) -> set[str]:
    return {name for code in _codes(function.__code__) for name in code.co_names}


def _renamed(code: CodeType, names: Any) -> CodeType:
    constants = tuple(_renamed(each, names) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(
        co_names=tuple(_PREFIX + name if name in names else name for name in code.co_names), co_consts=constants
    )


def _members(module: ModuleType, names: set[str]) -> Iterator[Any]:
    """What `names` reach in a module and its submodules."""
    for member in [vars(module)[name] for name in names & vars(module).keys()]:
        is_part = isinstance(member, ModuleType) and member.__name__.startswith(f"{module.__name__}.")
        yield from _members(member, names) if is_part else [member]


def ours_in_place_of(value: Any) -> Any:
    ours = ours_for(value)
    return SimpleNamespace(apply=ours) if ours and inspect.isclass(value) else ours


@functools.cache
def _view_of(module: ModuleType) -> ModuleType:
    """The same members, but with our operations."""

    def member(name: str) -> Any:
        value = getattr(module, name)
        return _view_of(value) if isinstance(value, ModuleType) else ours_in_place_of(value) or value

    view = ModuleType(module.__name__)
    view.__getattr__ = member  # type: ignore[method-assign]
    return view


def _replacement(value: Any, user: FunctionType, callers: tuple[Any, ...]) -> Any:
    if isinstance(value, ModuleType):
        return _view_of(value) if any(map(ours_for, _members(value, names_in(user)))) else None
    is_helper = isinstance(value, FunctionType) and (
        value.__globals__ is user.__globals__ or value is getattr(user, "__wrapped__", None)
    )
    return ours_in_place_of(value) or (
        _rebound(value, (*callers, user)) if is_helper and value not in (*callers, user) else None
    )


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is not yet assigned
        return None


def _rebound(function: FunctionType, callers: tuple[Any, ...] = ()) -> FunctionType | None:
    """`None` if it calls no known operation: itself, or through helpers in its own file."""
    scope, cells = function.__globals__, function.__closure__ or ()
    found = {
        name: ours
        for name in names_in(function) & scope.keys()
        if (ours := _replacement(scope[name], function, callers))
    }
    for code in _codes(function.__code__) if found else ():  # a name that is also an attribute's cannot be changed
        for step in dis.get_instructions(code):
            if step.opcode in dis.hasname and step.opname != "LOAD_GLOBAL":
                found.pop(step.argval, None)
    contents = [_replacement(_content(cell), function, callers) for cell in cells]
    if not (found or any(contents)):
        return None
    scope.update({_PREFIX + name: ours for name, ours in found.items()})
    closure = tuple(CellType(ours) if ours else cell for cell, ours in zip(cells, contents, strict=True))
    rebound = FunctionType(_renamed(function.__code__, found), scope, function.__name__, function.__defaults__, closure)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(rebound, function, updated=())  # type: ignore[return-value]


def methods_of(kind: type) -> dict[str, FunctionType]:
    """Its own, unless it is PyTorch's or ours."""
    if kind.__module__.partition(".")[0] in ("torch", "builtins", "numbadcn"):
        return {}
    members = {name: getattr(each, "__func__", each) for name, each in vars(kind).items() if name != "__init__"}
    return {name: each for name, each in members.items() if isinstance(each, FunctionType)}


def converted_class(kind: Any) -> Any:
    """A subclass of the same name; or `None` if neither `kind` nor its bases call a known operation."""
    if kind in _converted or hasattr(kind, "_converted_from"):
        return _converted.get(kind)
    members: dict[str, Any] = {}
    for name, method in methods_of(kind).items():
        if rebound := _rebound(method):
            members[name] = rebound if vars(kind)[name] is method else type(vars(kind)[name])(rebound)
    bases = list(filter(None, map(converted_class, kind.__bases__)))
    if not (members or bases):
        return None

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        return _new_converted, (kind,), layer.__getstate__()

    members |= {"__reduce_ex__": reduce, "__module__": __name__, "__doc__": kind.__doc__, "_converted_from": kind}
    return _converted.setdefault(kind, type(kind)(kind.__name__, (kind, *bases), members))


def _new_converted(kind: Any) -> Any:
    return object.__new__(converted_class(kind) or kind)
