"""Records the arithmetic that a pure function does on some sizes, so that it can be redone on others without the rest.

Checking and planning a call is mostly choices that come out the same at every size. So they run once on `Size`s, which
note each sum and product, and each comparison as a condition. Any use of a `Size` is safe: one that is not arithmetic,
such as `range(size)`, makes its exact value a condition. `span`, `upto`, `length`, `smaller`, `larger`, `gcd` and
`recomputed` are the ways to avoid a condition that other sizes would often fail.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, ParamSpec, TypeVar, cast

Result = TypeVar("Result", covariant=True)
Answer = TypeVar("Answer")
Arguments = ParamSpec("Arguments")


class UnhashableSizeError(TypeError):
    """A `Size` cannot be a key, since a cache would hand it on to other calls."""


class Size:
    """A size stands for a number that differs from call to call, and is `value` in the call that is being recorded."""

    __slots__ = "formula", "place", "value"

    def __init__(self, formula: "Formula[object]", place: int, value: float) -> None:
        self.formula, self.place, self.value = formula, place, value

    def __bool__(self) -> bool:
        return self.formula.require(bool, self)

    def __index__(self) -> int:
        return self.formula.require(operator.index, self)

    def __float__(self) -> float:
        return self.formula.require(float, self)

    def __hash__(self) -> int:
        raise UnhashableSizeError

    def __neg__(self) -> "Size":
        return self.formula.compute(operator.neg, self)

    def __abs__(self) -> "Size":
        return self.formula.compute(abs, self)

    def __ceil__(self) -> "Size":
        return self.formula.compute(math.ceil, self)

    def bit_length(self) -> "Size":
        return self.formula.compute(int.bit_length, self)


def _operator(name: str, order: int, is_comparison: bool = False) -> Callable[[Size, object], object]:
    function, neutral = getattr(operator, name), {"add": 0, "mul": 1}.get(name)

    def method(size: Size, other: object) -> object:
        if not isinstance(other, Size | int | float):
            return NotImplemented
        if is_comparison:
            return size.formula.require(function, size, other)
        if isinstance(other, int) and (other == neutral or (other == 0 and name == "mul")):
            return size if other == neutral else 0
        return size.formula.compute(function, *(size, other)[::order])

    return method


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift":
    setattr(Size, f"__{_name}__", _operator(_name, 1))
    setattr(Size, f"__r{_name}__", _operator(_name, -1))
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    setattr(Size, f"__{_name}__", _operator(_name, 1, is_comparison=True))


class _Step(NamedTuple):
    """A step calls a function on the values at some places. It stores the answer, or else compares it, at `place`."""

    function: Callable[..., object]
    arguments: tuple[int, ...]
    place: int
    is_condition: bool


class Formula(Generic[Result]):
    """A formula gives what `function(numbers)` would for other numbers, if they meet its conditions.

    The function's result may be any nest of tuples, lists, dicts and dataclasses, and nothing else may hide a `Size`.

    Args:
        varying: The indices of the numbers that may differ.
    """

    def __init__(
        self, function: Callable[[list[int]], Result], numbers: Sequence[int], varying: Collection[int]
    ) -> None:
        self._values: list[object] = [*numbers]
        self._recorded: dict[Hashable, _Step] = {}
        self._fixed = [(at, number) for at, number in enumerate(numbers) if at not in varying]
        sizes = [Size(self, at, number) if at in varying else number for at, number in enumerate(numbers)]
        self._result = self._place(self._rebuilt(function(cast(list[int], sizes))))

        needed, self._steps = {self._result}, []
        for step in reversed(self._recorded.values()):
            if step.is_condition or step.place in needed:
                needed.update(places := step.arguments)
                pick = operator.itemgetter(*(places if places[1:] else [slice(places[0], places[0] + 1)]))
                self._steps.append((step.function, pick, step.place, step.is_condition))
        self._steps.reverse()
        del self._recorded

    def __call__(self, numbers: Sequence[int]) -> Result | None:
        if any(numbers[at] != number for at, number in self._fixed):
            return None
        values = self._values.copy()
        values[: len(numbers)] = numbers
        for function, pick, place, is_condition in self._steps:
            if not is_condition:
                values[place] = function(*pick(values))
            elif function(*pick(values)) != values[place]:
                return None
        return cast(Result, values[self._result])

    def _place(self, value: object) -> int:
        if isinstance(value, Size):
            return value.place
        self._values.append(value)
        return len(self._values) - 1

    def _step(self, function: Callable[..., object], arguments: tuple[object, ...], is_condition: bool) -> _Step:
        """Record a step, unless the same one has been already."""
        keys = [each.place if isinstance(each, Size) else _constant_key(each) for each in arguments]
        if (key := (function, is_condition, *keys)) not in self._recorded:
            places = tuple(map(self._place, arguments))
            answer = function(*[self._values[place] for place in places])
            self._recorded[key] = _Step(function, places, self._place(answer), is_condition)
        return self._recorded[key]

    def compute(self, function: Callable[..., object], *arguments: object) -> Size:
        """Return `function(*arguments)` as a `Size`, which is worked out anew for other numbers."""
        place = self._step(function, arguments, False).place
        return Size(self, place, cast(float, self._values[place]))

    def require(self, function: Callable[..., Answer], *arguments: object) -> Answer:
        """Return `function(*arguments)`, and make it a condition that other numbers give the same."""
        return cast(Answer, self._values[self._step(function, arguments, True).place])

    def _rebuilt(self, value: object) -> object:
        """Return a nest that has any `Size` as one `Size`, whose step makes the nest again."""
        if isinstance(value, tuple):
            members, make = [*value], functools.partial(_as_tuple, type(value))
        elif isinstance(value, list):
            members, make = value, functools.partial(_as_list)
        elif isinstance(value, dict):
            members, make = [*value.values()], functools.partial(_as_dict, [*value])
        elif dataclasses.is_dataclass(kind := type(value)):
            names = [field.name for field in dataclasses.fields(kind)]
            members, make = (
                [getattr(value, name) for name in names],
                functools.partial(_as_instance, kind, names),
            )
        else:
            return value
        members = [self._rebuilt(member) for member in members]
        return self.compute(make, *members) if any(isinstance(member, Size) for member in members) else value


def _constant_key(value: object) -> tuple[type, int]:
    return type(value), value if type(value) is int else id(value)


def _as_tuple(kind: type[tuple[object, ...]], *members: object) -> object:
    return tuple.__new__(kind, members)


def _as_list(*members: object) -> object:
    return [*members]


def _as_dict(keys: list[Hashable], *members: object) -> object:
    return dict(zip(keys, members, strict=True))


def _as_instance(kind: Callable[..., object], names: list[str], *members: object) -> object:
    return kind(**dict(zip(names, members, strict=True)))


def recomputed(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a pure function one step of a formula, so that its own branches are no conditions.

    Its arguments may be `Size`s, but not hold them. It returns a number, or a tuple of which only the numbers may vary.
    """

    def call(*arguments: Arguments.args, **_: Arguments.kwargs) -> Result:
        for each in arguments:
            if type(each) is Size:
                answer = each.formula.compute(function, *arguments)
                return cast(Result, _members(answer) if isinstance(answer.value, tuple) else answer)
        return function(*arguments, **_)

    return call


def _members(answer: Size) -> tuple[object, ...]:
    values, formula = cast(tuple[object, ...], answer.value), answer.formula
    notes = [formula.compute if type(value) in (int, float) else formula.require for value in values]
    return tuple.__new__(type(values), [note(operator.getitem, answer, at) for at, note in enumerate(notes)])


def cached(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep a pure function's recent results, except while a formula follows its work on `Size`s."""
    remembering = cast(Callable[Arguments, Result], functools.lru_cache(1024)(function))

    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return remembering(*arguments, **keywords)
        except UnhashableSizeError:
            return function(*arguments, **keywords)

    return call


smaller, larger, gcd = recomputed(min), recomputed(max), recomputed(math.gcd)


@dataclasses.dataclass(frozen=True, eq=False)
class _Span:
    """A span is an ascending `range` whose ends are `Size`s."""

    start: int
    count: int
    step: int

    def __bool__(self) -> bool:
        return self.count > 0

    def __len__(self) -> int:
        return operator.index(self.count)

    def __iter__(self) -> Iterator[int]:
        return (self.start + at * self.step for at in range(self.count))

    def __eq__(self, other: object) -> bool:
        other = cast(range, other)
        return (self.start, self.count, self.step) == (other.start, length(other), other.step)

    @property
    def stop(self) -> int:
        return self.start + self.count * self.step


def span(start: int, stop: int, step: int = 1) -> range:
    """Return `range(start, stop, step)` for a positive step, or its like if any of those is a `Size`."""
    if type(start) is type(stop) is type(step) is int:
        return range(start, stop, step)
    return cast(range, _Span(start, max(-((start - stop) // step), 0), step))


def upto(count: int) -> range:
    """Return `range(count)`, or its like if that is a `Size`."""
    return range(count) if type(count) is int else cast(range, _Span(0, count, 1))


def length(indices: range) -> int:
    """Return the length of a `range` or of a `span`."""
    return indices.count if isinstance(indices, _Span) else len(indices)
