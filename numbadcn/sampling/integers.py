"""Decides whether a graph's whole numbers fit in 32 bits. NumPy's have 64, which cost a kernel far more."""

import itertools
import operator
from collections.abc import Sequence

from numbadcn.core.geometry import SIDE_LIMIT
from numbadcn.sampling.graph import BOOL, INT32, INT64, REAL, Graph, Step, tree_map

Range = tuple[int, int]  # the least value and the greatest

_NARROW, _WIDE = (1 - 2**31, 2**31 - 1), (-(2**63), 2**63 - 1)
_OF_ARGUMENTS = _NARROW, (0, SIDE_LIMIT - 1)  # a border's index and size
_WRAPPING = "add", "sub", "mul", "neg", "where", "and_", "or_"  # their low bits depend only on their operands' low bits


def _is_within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _divisor(steps: Sequence[Step], step: Step) -> int | None:
    """Return the number of `b`, if the step is `a - a // b * b`, which is how a remainder is traced."""
    if step.operation != "sub" or (product := steps[step.operands[1]]).operation != "mul":
        return None
    quotient, divisor = product.operands
    return divisor if steps[quotient][:2] == ("floordiv", (step.operands[0], divisor)) else None


def _range_of_remainder(divisor: Range) -> Range:
    return min(divisor[0] + 1, 0), max(divisor[1] - 1, 0)


def _range_of_choice(steps: Sequence[Step], known: Sequence[Range], test: Step, a: int, b: int) -> Range:
    """Return the range of `where(test, a, b)`, which may be a minimum, a maximum or a remainder."""
    if test.operation == "lt" and test.operands in ((a, b), (b, a)):
        choose = min if test.operands == (a, b) else max
        return choose(known[a][0], known[b][0]), choose(known[a][1], known[b][1])
    if (divisor := _divisor(steps, steps[b])) is not None and test[:2] == ("eq", (divisor, a)) and known[a] == (0, 0):
        return _range_of_remainder(known[divisor])
    return min(known[a][0], known[b][0]), max(known[a][1], known[b][1])


def _range_of(steps: Sequence[Step], known: Sequence[Range], step: Step) -> Range:
    """Return the range of a step of whole numbers, from the `known` ranges of the steps before it."""
    name, operands = step.operation, step.operands
    if name == "constant":
        return operands[0], operands[0]
    if name == "argument":
        return _OF_ARGUMENTS[operands[0]]
    if name == "where":
        return _range_of_choice(steps, known, steps[operands[0]], *operands[1:])
    if (divisor := _divisor(steps, step)) is not None and not _is_within((0, 0), known[divisor]):
        return _range_of_remainder(known[divisor])
    ranges = [known[at] for at in operands]
    (low, high), largest = ranges[0], max(map(abs, ranges[0]))
    if name in ("add", "sub", "mul", "neg"):
        ends = list(itertools.starmap(getattr(operator, name), itertools.product(*ranges)))
        return min(ends), max(ends)
    if name == "abs":
        return 0, largest
    if name == "floordiv":
        return (min(low, 0), max(high, 0)) if ranges[1][0] >= 0 else (-largest, largest)
    if name in ("and_", "or_"):
        masks = [each[1] for each in ranges if each[0] >= 0]
        top = 2 ** max(abs(end).bit_length() for each in ranges for end in each)
        return (0, min(masks)) if masks and name == "and_" else (0 if len(masks) == 2 else -top, top - 1)
    return low, high  # of a cast


def ranges_of(steps: Sequence[Step]) -> list[Range]:
    """Return bounds on each step's value in 64 bits, for the steps of a rule. Those of a real say nothing."""
    known: list[Range] = []
    for step in steps:
        found = (0, 1) if step.kind == BOOL else _WIDE if step.kind == REAL else _range_of(steps, known, step)
        known.append(found if _is_within(found, _WIDE) else _WIDE)
    return known


def is_exact_in_32_bits(graph: Graph) -> bool:
    """Return whether a rule gives NumPy's values in 32 bits. A sum may wrap around, if it comes back before use."""
    known, used = ranges_of(graph.steps), [graph.result]
    for step in graph.steps:
        used += () if step.operation in (*_WRAPPING, "constant", "argument") else step.operands
    fit = all(graph.steps[at].kind != INT32 or _is_within(known[at], _NARROW) for at in used)
    return fit and all(step.kind != INT64 for step in graph.steps)


def widened(graph: Graph) -> Graph:
    """Return the graph with 64 bits for each of its whole numbers."""

    def wide(kind: str) -> str:
        return INT64 if kind == INT32 else kind

    steps = tuple(step._replace(kind=wide(step.kind)) for step in graph.steps)
    return Graph(graph.name, tree_map(wide, graph.arguments), steps, graph.result)
