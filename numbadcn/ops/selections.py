"""Binds the kernels that were selected for a layer at one size of input to a new size, with no check and no plan."""

import contextlib
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from numbadcn.core.formulas import Formula, UnhashableSizeError
from numbadcn.core.specs import Spec
from numbadcn.ops.prepared import Prepared

if TYPE_CHECKING:
    from numbadcn.cuda.runtime.program import Card

Specs = dict[str, Spec]
Check = Callable[[Specs], object]  # returns a `Prepared`, for any specs that have once given one

_MOST_FORMULAS = 12  # a layer that needs more has conditions on its exact size, and is planned anew for each


def _numbers(specs: Specs) -> list[int]:
    return [number for spec in specs.values() for number in spec.shape + spec.strides]


def _resized(specs: Specs, numbers: list[int]) -> Specs:
    """Return the specs with other `_numbers`."""
    each = iter(numbers)

    def taken(spec: Spec) -> tuple[int, ...]:
        return tuple(itertools.islice(each, len(spec.shape)))

    return {name: spec._replace(shape=taken(spec), strides=taken(spec)) for name, spec in specs.items()}


class Selections:
    """An instance holds a formula for each selection of kernels that one pass of one layer has needed on a GPU.

    The layer's sizes are those sides and strides of its operands that have been seen to change. So nothing is recorded
    for a layer that only ever meets one size.
    """

    def __init__(self, first: Specs) -> None:
        self._first, self._varying, self.formulas = _numbers(first), set[int](), list[Formula[Prepared]]()

    def bound(self, specs: Specs) -> Prepared | None:
        """Return the pass for some specs, planned already, unless they need a selection that has not been recorded."""
        numbers = _numbers(specs)
        for formula in reversed(self.formulas):
            if prepared := formula(numbers):
                return prepared
        return None

    def record(self, check: Check, specs: Specs, card: "Card") -> None:
        """Record the formula of a pass that has just been checked and planned for these specs."""

        def plan(numbers: list[int]) -> Prepared:
            return cast(Prepared, check(_resized(specs, numbers))).packed(card)

        numbers = _numbers(specs)
        varying = self._varying = self._varying | {at for at, first in enumerate(self._first) if numbers[at] != first}
        if varying and len(self.formulas) < _MOST_FORMULAS:
            with contextlib.suppress(UnhashableSizeError):
                self.formulas.append(Formula(plan, numbers, varying))
