"""A formula gives what its function would, or nothing."""

import dataclasses
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from numbadcn.core.formulas import Formula, UnhashableSizeError, cached, larger, length, recomputed, span
from numbadcn.core.geometry import ceil_div


@dataclasses.dataclass
class Cut:
    parts: list
    rest: dict


@recomputed
def halved(count):
    return ("even", count // 2) if count % 2 == 0 else ("odd", count // 2 + 1)


@cached
def area(height, width):
    return height * width


def work(numbers):
    height, width, step = numbers
    rows = span(1, height, step)
    parts = [ceil_div(area(height, width), step), larger(height - width, 0), length(rows), rows.stop > height + 9]
    if width > 20:
        parts.append(math.ceil(width / 3) << 2)
    return Cut(parts, {"half": halved(height), "bits": (7 % width).bit_length(), "fixed": "text"})


NUMBERS = st.tuples(st.integers(1, 40), st.integers(1, 40), st.integers(1, 3))


@given(NUMBERS, NUMBERS)
def test_a_formula_agrees_with_its_function_exactly_where_it_took_the_same_branches(recorded, other):
    branches = [(height % 2, width > 20, step) for height, width, step in (recorded, other)]
    expected = work(other) if branches[0] == branches[1] else None
    assert Formula(work, recorded, varying={0, 1})(other) == expected


@pytest.mark.parametrize("use", [lambda size: [*range(size)], lambda size: "x" * size, float, int])
def test_any_other_use_of_a_size_fixes_it(use):
    formula = Formula(lambda numbers: [use(numbers[0]), numbers[1] + 1], [3, 5], varying={0, 1})
    assert formula([3, 9]) == [use(3), 10]
    assert formula([4, 5]) is None


def test_a_size_cannot_get_into_a_cache():
    with pytest.raises(UnhashableSizeError):
        Formula(lambda numbers: {numbers[0]: 1}, [3], varying={0})
