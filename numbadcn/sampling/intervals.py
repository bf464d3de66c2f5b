"""Works out in advance, for the tracer, the affine functions of a variable whose range is known."""

import math
import operator
from typing import NamedTuple


class Interval(NamedTuple):
    low: float
    high: float
    closed: bool  # if not, the variable reaches `high` only by rounding, and then counts as just under it


class Affine(NamedTuple):
    """Stands for the function `slope * variable + intercept`."""

    slope: float
    intercept: float

    def at_ends(self, interval: Interval) -> tuple[float, float]:
        return self.slope * interval.low + self.intercept, self.slope * interval.high + self.intercept


def _is_negative(difference: Affine, interval: Interval, or_zero: bool) -> bool | None:
    first, last = difference.at_ends(interval)
    last = last if last or interval.closed else first
    answers = {end <= 0 if or_zero else end < 0 for end in (first, last)}
    return answers.pop() if len(answers) == 1 else None


def combined(operation: str, interval: Interval, a: Affine, b: Affine | None = None) -> Affine | bool | None:
    """Return an operation's result if it is affine, or is a comparison with one answer throughout; or else `None`."""
    if not all(map(math.isfinite, (*a, *(b or ())))):
        return None
    if b is None:
        if operation == "neg" or (operation == "abs" and max(a.at_ends(interval)) <= 0):
            return Affine(-a.slope, -a.intercept)
        return a if operation == "abs" and min(a.at_ends(interval)) >= 0 else None
    if operation in ("add", "sub"):
        return Affine(*map(getattr(operator, operation), a, b))
    if operation in ("lt", "le"):
        return _is_negative(Affine(*map(operator.sub, a, b)), interval, operation == "le")
    if operation == "ne" and a == b:  # a test for NaN
        return False
    if operation == "mul" and not (a.slope and b.slope):
        return Affine(a.slope * b.intercept + b.slope * a.intercept, a.intercept * b.intercept)
    if operation == "truediv" and b.intercept and not b.slope:
        return Affine(a.slope / b.intercept, a.intercept / b.intercept)
    return None
