"""Records what a trace has read from real objects. The trace stands for the code only while all of that holds."""

import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType

import torch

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

    def read(self, owner: object, name: str) -> tuple[object, "Facts"]:
        """Return an attribute of the object that these facts are of, and the attribute's own facts."""
        if isinstance(getattr(type(owner), name, None), property):
            raise Untraceable(f"{name} is a property, which may do anything")
        value = getattr(owner, name)
        self._types[name] = type(value)
        if is_constant(value) or isinstance(value, FunctionType | BuiltinFunctionType | type):
            self._values[name] = value
        return value, self._inner.setdefault(name, Facts())

    def expect(self, owner: object, name: str, value: object) -> None:
        """Note that an attribute equals `value`, or raise `Untraceable`."""
        if self.read(owner, name)[0] != value:
            raise Untraceable(f"{name} is not {value!r}")
        self._values[name] = value

    def test(self) -> Callable[[object], bool]:
        """Return a function that says whether the facts hold of an object. It raises if an attribute has gone."""
        if not self._types:
            return lambda _: True
        names, values = [*(self._values | self._types)], tuple(self._values.values())
        get, types, count = operator.attrgetter(*names, "__class__"), [self._types[name] for name in names], len(values)
        inner = [(place, self._inner[name].test()) for place, name in enumerate(names) if self._inner[name]._types]

        def hold(owner: object) -> bool:
            found = get(owner)
            if [*map(type, found[:-1])] != types or found[:count] != values:
                return False
            for place, inner_hold in inner:  # noqa: SIM110 (faster)
                if not inner_hold(found[place]):
                    return False
            return True

        return hold
