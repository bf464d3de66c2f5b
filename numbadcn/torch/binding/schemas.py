"""Derives an operator's schema from the annotations of a declared function, and converts arguments to it and back.

Exported programs hold these schemas. To change one, give all a new `OVERLOAD`, and the old one to `migrations`.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from numbadcn.core.arrays import Array
from numbadcn.core.geometry import SIDE_LIMIT, Padding, PerAxis, frozen, padding_pairs, whole_number
from numbadcn.ops.checks import checked_scale, flag
from numbadcn.ops.declaration import Arguments, Declaration, Option
from numbadcn.sampling.rules import Borders, Interpolations, as_text, chosen, from_text
from numbadcn.sampling.traced import from_data

OVERLOAD = "v3"
_SAME = -1  # stands for "same" in a padding, which is flat (before, after) pairs


class Coding(NamedTuple):
    """A coding says how an operator takes one kind of option, which may need several of its arguments."""

    words: str  # in the schema, where {} stands for the option's name
    encode: Callable[[str, Option], tuple[Option, ...]]  # takes the option's name and value
    decode: Callable[..., Option] = lambda value: value


def _text(name: str, value: object) -> tuple[str | None]:
    if not (value is None or isinstance(value, str)):
        raise TypeError(f"{name} is {value!r}; expected a string")
    return (value,)


def _numbers(name: str, value: PerAxis) -> tuple[tuple[int, ...]]:
    numbers = frozen(name, value)
    each_axis = numbers if isinstance(numbers, tuple) else (numbers,)
    return (tuple([whole_number(name, each, 0) for each in each_axis]),)


def _flat_padding(name: str, value: Padding) -> tuple[tuple[int, ...]]:
    padding = frozen(name, value)
    pairs = padding_pairs(padding, len(padding) if isinstance(padding, tuple) and padding else 1)
    return (tuple([side for pair in pairs for side in ((_SAME, _SAME) if isinstance(pair, str) else pair)]),)


def _padding(flat: Sequence[int]) -> tuple[int | str | tuple[int, int], ...]:
    pairs = zip(flat[::2], flat[1::2], strict=True)
    return tuple(["same" if one == _SAME else one if one == other else (one, other) for one, other in pairs])


def _table_or_sides(name: str, sizes: Option) -> tuple[Tensor | None, tuple[int, ...]]:
    """Leave a tensor for the operator to read, as a tracer would freeze its values. A list's may be symbolic."""
    if isinstance(sizes, Tensor):
        return sizes, ()
    sizes = sizes if isinstance(sizes, list | tuple) else sizes.tolist()
    if not all(hasattr(size, "__len__") and len(size) == 2 for size in sizes):
        raise ValueError(f"{name} is {sizes!r:.80}; expected (H, W) for each level")
    sides = [side for size in sizes for side in size]
    if any(isinstance(side, Tensor) for side in sides):
        return torch.stack([torch.as_tensor(side) for side in sides]).view(-1, 2), ()
    return None, tuple(sides)


def _levels(table: Tensor | None, sides: Sequence[int]) -> Tensor | list[tuple[int, int]]:
    return list(zip(sides[::2], sides[1::2], strict=True)) if table is None else table


def _named_rules(role: str, name: str, value: Option) -> tuple[str]:
    """Return a name as it is, and anything else as a JSON list. In `grid_sample`, a rule's name has a meaning too."""
    members = value if isinstance(value, tuple | list) else [value]
    rules = [each if each == "reflection" else chosen(role, each, name) for each in members]
    texts = [f'"{each}"' if isinstance(each, str) else rule._text for each, rule in zip(members, rules, strict=True)]
    return (value if isinstance(value, str) else f"[{','.join(texts)}]",)


@functools.lru_cache(maxsize=256)
def _rules_named(text: str) -> Option:
    if not text.startswith("["):
        return text
    return tuple([each if isinstance(each, str) else from_data(each) for each in json.loads(text)])


def _optional(coding: Coding) -> Coding:
    return Coding(
        coding.words.replace(" ", "? "),
        lambda name, value: (None,) if value is None else coding.encode(name, value),
        lambda value: None if value is None else coding.decode(value),
    )


_CODINGS: dict[object, Coding] = {
    int: Coding("int {}", lambda name, value: (whole_number(name, value, -SIDE_LIMIT),)),
    float: Coding("float {}", lambda name, value: (checked_scale(value, name),)),
    bool: Coding("bool {}", lambda name, value: (flag(name, value),)),
    str: Coding("str {}", _text),
    PerAxis: Coding("int[] {}", _numbers, tuple),
    Sequence[int]: Coding("int[] {}", _numbers, tuple),
    Padding: Coding("int[] {}", _flat_padding, _padding),
}
_CODINGS |= {kind | None: _optional(coding) for kind, coding in _CODINGS.items()}  # type: ignore[operator]
_CODINGS[Array | Sequence[Sequence[int]]] = Coding("Tensor? {}, SymInt[] sides", _table_or_sides, _levels)
_CODINGS[Interpolations] = Coding("str {}", functools.partial(_named_rules, "interpolation"), _rules_named)
_CODINGS[Borders] = Coding("str {}", functools.partial(_named_rules, "border"), _rules_named)
_TENSOR = Coding("Tensor {}", lambda name, value: (value,))


class Schema:
    """An operator's schema has the operands, the options, and then one `rule` for any interpolation and border.

    Args:
        more: Arguments that the declaration adds to those of its function, each with its type or its `Coding`.
    """

    def __init__(self, declaration: Declaration, more: Mapping[str, object]) -> None:
        kinds = {name: each.annotation for name, each in declaration.signature.parameters.items()} | dict(more)
        self._has_rule = all([kinds.pop("interpolation", None), kinds.pop("border", None)])
        self._codings = {
            name: _optional(_TENSOR) if name in declaration.optional else _TENSOR for name in declaration.operands
        }
        for name, kind in kinds.items():
            if name not in self._codings:
                self._codings[name] = kind if isinstance(kind, Coding) else _CODINGS[kind]
        words = [coding.words.format(name) for name, coding in self._codings.items()]
        self.words = ", ".join(words + ["str? rule"] * self._has_rule)

    def encode(self, arguments: Arguments) -> list[Option]:
        """Return the operator's arguments, in order, for those of the function."""
        values = [value for name, coding in self._codings.items() for value in coding.encode(name, arguments[name])]
        if self._has_rule:
            rule = arguments["interpolation"], arguments["border"]
            axes = max([min(len(each), 3) if isinstance(each, tuple | list) else 1 for each in rule])
            values.append(as_text(*rule, axes))
        return values

    def decode(self, values: Sequence[Option]) -> Arguments:
        """Return the function's arguments, by name, for those of the operator."""
        take = functools.partial(next, iter(values))
        arguments = {
            name: coding.decode(*[take() for _ in coding.words.split(",")]) for name, coding in self._codings.items()
        }
        if self._has_rule:
            arguments |= {"interpolation": "linear", "border": "zeros"} | from_text(take())
        return arguments
