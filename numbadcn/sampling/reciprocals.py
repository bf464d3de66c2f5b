"""Turns a weight's divisions by its parameter into products with a reciprocal, which a sample's pixels then share."""

import itertools

import numpy as np

from numbadcn.sampling.graph import COMPARISONS, Graph, Step
from numbadcn.sampling.tracing import Traced, replay, trace

_DECIDING = *COMPARISONS, "abs", "floor", "cast"  # whose value or slope can turn on an operand's last bit


def _operands(step: Step) -> tuple[int, ...]:
    return () if step.operation in ("argument", "constant") else step.operands


def with_reciprocals(graph: Graph) -> Graph:
    """Return a graph of `t` and a parameter, with `a * (1 / b)` for `a / b` wherever `b` does not depend on `t`.

    A quotient that decides something stays as it is: in `t / radius < 1`, a product could be on the other side of 1.
    """
    steps, varying, deciding = list(enumerate(graph.steps)), {0}, set[int]()
    for number, step in steps:
        if varying.intersection(_operands(step)):
            varying.add(number)
    for number, step in reversed(steps):
        if step.operation in _DECIDING or number in deciding:
            deciding.update(_operands(step))

    def rewritten(*arguments: Traced) -> Traced:
        numbers = itertools.count(len(arguments))

        def apply(step: Step, *operands: Traced) -> Traced:
            if next(numbers) in deciding or step.operation != "truediv" or step.operands[1] in varying:
                return replay(step, *operands)
            return operands[0] * np.divide(1.0, operands[1])

        return graph.interpret(apply, *arguments)

    return trace(graph.name, rewritten, *graph.arguments)
