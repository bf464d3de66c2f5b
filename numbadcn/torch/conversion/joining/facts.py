"""Records what a trace has read from real objects. The trace stands for the code only while all of that holds."""

from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import NamedTuple

import torch
from torch import nn

_CONSTANT = bool | int | float | str | torch.dtype | torch.device | torch.memory_format | None


class Untraceable(Exception):
    """Code does something that a trace cannot stand for."""


def is_constant(value: object) -> bool:
    """Return whether a value cannot change, and so can be written into a trace."""
    if isinstance(value, tuple) and type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))
    return isinstance(value, _CONSTANT)


class Facts:
    """These are the attributes that were read from one object: the type of each, and its value or its own facts.

    They refer to no layer and no tensor, so they can be tested on any layer, and keep none alive.
    """

    def __init__(self) -> None:
        self._types: dict[str, type] = {}
        self._values: dict[str, object] = {}
        self._inner: dict[str, Facts] = {}
        self.tables: dict[str, str] = {}  # where a module keeps each of its parts, as `getattr` is slow to look there

    def read(self, owner: object, name: str) -> tuple[object, "Facts"]:
        """Return an attribute of the object that these facts are of, and the attribute's own facts."""
        if isinstance(getattr(type(owner), name, None), property):
            raise Untraceable(f"{name} is a property, which may do anything")
        value = getattr(owner, name)
        self._types[name] = type(value)
        if getattr(type(owner), "__getattr__", None) is nn.Module.__getattr__ and not hasattr(type(owner), name):
            self.tables[name] = next((each for each in ("_parameters", "_modules") if name in vars(owner)[each]), "")
        if is_constant(value) or isinstance(value, FunctionType | BuiltinFunctionType | type):
            self._values[name] = value
        return value, self._inner.setdefault(name, Facts())

    def expect(self, owner: object, name: str, value: object) -> None:
        """Note that an attribute equals `value`, or raise `Untraceable`."""
        if self.read(owner, name)[0] != value:
            raise Untraceable(f"{name} is not {value!r}")
        self._values[name] = value

    def reads(self, owner: str) -> Iterator["_Read"]:
        """Yield the facts as expressions about the variable `owner`. An attribute comes before its own attributes."""
        for place, (name, kind) in enumerate(self._types.items()):
            own, table = f"{owner}_{place}", self.tables.get(name)
            text, inner = f"{owner}.{table}[{name!r}]" if table else f"{owner}.{name}", [*self._inner[name].reads(own)]
            if inner or name not in self._values:
                yield _Read(f"({own} := {text})", kind)
                text = own
            if name in self._values:
                yield _Read(text, kind, (self._values[name],))
            yield from inner


class _Read(NamedTuple):
    expression: str
    kind: type
    value: tuple[object, ...] = ()  # has what the expression must equal, if its type is not enough


def as_test(facts: Facts, outside: Iterable[tuple[object, Facts]]) -> Callable[[nn.Module], bool]:
    """Return a function that says whether `facts` hold of a layer, and those `outside` it of their own objects.

    It is one expression, which compares all the values at once, since every call of the layer pays for it.
    It raises an error if an attribute has gone.
    """
    constants: dict[str, object] = {}

    def named(value: object) -> str:
        constants[name := f"constant{len(constants)}"] = value
        return name

    reads = [*facts.reads("layer"), *(each for owner, own in outside for each in own.reads(named(owner)))]
    tests = [f"type({each.expression}) is {named(each.kind)}" for each in reads if not each.value]
    exact = [each for each in reads if each.value]
    found = "".join(f"{each.expression}, " for each in exact)
    tests.append(f"[*map(type, found := [{found}])] == {named([each.kind for each in exact])}")
    tests.append(f"found == {named([each.value[0] for each in exact])}")
    return eval(f"lambda layer: {' and '.join(tests)}", constants)
