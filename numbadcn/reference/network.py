"""Runs a network of layers on the reference backend, call by call."""

import numpy as np

from numbadcn.core.waiting import imported
from numbadcn.problems import Operands
from numbadcn.problems.network import Call, Network


@np.errstate(over="ignore")
def run_call(call: Call, result: np.ndarray, operands: Operands[np.ndarray]) -> None:
    """Run one call. A function in a convolution's store is a step of its own here."""
    function = getattr(getattr(call.problem, "product", None), "function", None)
    sums = np.empty(result.shape) if function else result
    imported(f"numbadcn.reference.{call.problem.family}").run(call.problem, sums, operands)
    if function:
        result[...] = function(*(sums, operands.residual)[: len(function.arguments)])


def run(problem: Network, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    for each in problem.on_host(output, given):
        run_call(*each)
