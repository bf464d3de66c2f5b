"""Stores a traced function as JSON data, for pickles and exported programs. Reading it runs nothing that it holds.

The data is a list of steps, each [operation, kind, *operands], whose last is the result. An operand is the number of an
earlier step, counting the arguments first; or a constant's value. The steps of an interpolation that has
a parameter begin with that argument, which a release with no parameters refuses.
"""

from collections.abc import Callable
from typing import Any

from numbadcn.sampling.graph import BOOL, INT32, INT64, OPERATIONS, REAL, Graph, Step
from numbadcn.sampling.tracing import kind_of, replay

_ALLOWED = {"constant", "cast", *OPERATIONS} - {"is_below", "fma", "round", "exponent", "power_of_two"}


def as_data(graph: Graph, usual_arguments: int) -> list[list[Any]]:
    steps = [*graph.steps[usual_arguments:], Step("cast", (graph.result,), graph.steps[graph.result].kind)]
    return [[step.operation, step.kind, *step.operands] for step in steps]


def as_function(name: str, data: list[list[Any]]) -> Callable[..., Any]:
    """Return stored steps as a function to trace, which checks every step anew."""

    has_parameter = data[:1] == [["argument", REAL, 1]]

    def function(*arguments: Any) -> Any:
        values = list(arguments)
        for operation, kind, *operands in data[has_parameter:]:
            given = [] if operation == "constant" else [values[at] for at in operands]
            whole = operation == "floordiv" or (operation == "cast" and kind in (INT32, INT64))
            if (
                operation not in _ALLOWED
                or kind not in (BOOL, INT32, INT64, REAL)
                or (whole and REAL in map(kind_of, given))
            ):
                raise ValueError(f"{operation!r:.40} of {kind!r:.40} is no step of a rule")
            values.append(replay(Step(operation, tuple(operands), kind), *given))
        return values[-1]

    signed = (lambda t, parameter: function(t, parameter)) if has_parameter else function
    signed.__name__ = name
    return signed
