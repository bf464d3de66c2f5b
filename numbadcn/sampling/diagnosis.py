"""Traces a function that a user wrote. If it cannot be a rule, the error shows the line and what to write instead."""

import functools
import inspect
import itertools
import linecache
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from numbadcn.sampling.graph import BOOL, INT32, REAL, Graph, Step
from numbadcn.sampling.tracing import EXPECTED, MEANT, Symbol, Tape, Traced, Untraceable, cast, kind_of, refusal, trace

MOST_STEPS = 256  # distinct operations and constants; a sinc is 30
_MOST_RECORDED = 16 * MOST_STEPS  # with repeats and unused steps

Line = tuple[str, int]  # a file, and a number in it


def _users_line(frames: Iterable[tuple[FrameType, int]]) -> Line | None:
    """Return the line of the first of the `frames` that is outside numbadcn and NumPy."""
    for frame, number in frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("numbadcn", "numpy"):
            return frame.f_code.co_filename, number
    return None


def _last_line(function: Any) -> Line | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and (code.co_filename, max(number or 0 for _, _, number in code.co_lines()))


def _shown(line: Line | None) -> str:
    return f'\n  File "{line[0]}", line {line[1]}\n    {linecache.getline(*line).strip()}'.rstrip() if line else ""


class _TooLong(ValueError):
    def __str__(self) -> str:
        return f"it has over {MOST_STEPS} operations and constants; expected a shorter formula, such as a polynomial"


class _Diary(Tape):
    """This tape also notes each step as it comes, with the line of the user's code that made it."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[tuple[str, Line | None]] = []

    def number(self, step: Step) -> int:
        if len(self.entries) > _MOST_RECORDED:
            raise _TooLong
        self.entries.append((repr(step), _users_line(traceback.walk_stack(sys._getframe()))))
        return super().number(step)


def _wrong_result(result: Any, kind: str) -> str | None:
    try:
        found = kind_of(result)
    except Untraceable:
        return (
            f"it returns {'None' if result is None else 'a ' + type(result).__name__}; expected `return` and one value"
        )
    if kind != REAL and found == REAL:
        return "it returns a real number; expected a whole index, so // in place of /, and no constant such as 1.0"
    if kind != REAL and found == BOOL:
        return "it returns a truth value; expected an index, as in np.where(test, index, -1)"
    return None


def _required(function: Callable[..., Traced]) -> list[inspect.Parameter]:
    """Return a function's arguments that have no default, or none if it has no signature."""
    try:
        arguments = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each for each in arguments if each.default is each.empty and "VAR" not in each.kind.name]


def traced_weight(role: str, function: Callable[..., Traced]) -> Graph:
    """Trace a user's function of `t`, or of `t` and a parameter if it has a second argument with no default."""
    required = _required(function)
    if len(required) != 2:
        return traced(role, function, REAL)
    if required[1].kind is not required[1].KEYWORD_ONLY:
        return traced(role, function, REAL, REAL)
    return traced(role, functools.wraps(function)(lambda t, own: function(t, **{required[1].name: own})), REAL, REAL)


def _cause(error: Exception, frames: list[tuple[FrameType, int]], signature: str) -> str:
    """Return what went wrong and what to write instead, for an error that passed through these `frames`."""
    if isinstance(error, NameError):
        return f"{error}; expected it to be defined or imported first, and NumPy's functions, as np.sin for math.sin"
    for frame, _ in frames:  # NumPy takes the second argument of `np.max(0, t)` for an axis, and never asks the symbol
        if frame.f_globals.get("__name__", "").startswith("numpy.") and frame.f_code.co_name in MEANT:
            return refusal(frame.f_code.co_name)
    if isinstance(error, Untraceable | _TooLong):
        return str(error)
    return f"{error}; {EXPECTED if _users_line(frames) else f'expected a function of {signature}'}"


def traced(role: str, function: Callable[..., Any], *kinds: str) -> Graph:
    """Trace a user's `function`, whose result is of the same kind as its arguments. Errors call it by its `role`."""
    if not callable(function):
        raise TypeError(f"{role} is {function!r:.80}; expected a function")
    name, graphs, diaries = str(getattr(function, "__name__", role)), [], [_Diary(), _Diary()]

    def call(*arguments: Symbol) -> Any:
        result = function(*arguments)
        if wrong := _wrong_result(result, kinds[0]):
            raise Untraceable(wrong)
        return cast(result, REAL) if kinds[0] == REAL else result

    for diary in diaries:
        try:
            graphs.append(trace(name, call, *kinds, tape=diary))
            if len(graphs[-1].steps) > MOST_STEPS:
                raise _TooLong
        except (TypeError, ValueError, AttributeError, NameError) as error:
            frames, ours = list(traceback.walk_tb(error.__traceback__)), isinstance(error, Untraceable | _TooLong)
            cause = _cause(error, frames, "(index, size)" if INT32 in kinds else "(t), or of (t, parameter)")
            shown = _shown(_users_line(reversed(frames)) or _last_line(function))
            message = f"{role} {name!r} cannot be traced: {cause}{shown}"
            raise (ValueError if isinstance(error, _TooLong) else TypeError)(message) from (None if ours else error)
    if graphs[0] != graphs[1]:
        pairs = itertools.zip_longest(*(diary.entries for diary in diaries), fillvalue=("", None))
        line = next((first[1] for first, second in pairs if first[0] != second[0]), None)
        own = line and line[0] == (_last_line(function) or [""])[0] and line[1] <= (_last_line(function) or line)[1]
        shown = _shown(line if own else _last_line(function))
        raise ValueError(
            f"{role} {name!r} differs from one call to the next, as with a random number; expected that number to be "
            f"drawn once, outside it, or noise to be added to the offsets{shown}"
        )
    return graphs[0]
