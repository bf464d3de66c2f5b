"""Runs a network of layers on the reference backend, call by call."""

import numpy as np

from numbadcn.core.waiting import imported
from numbadcn.problems import Operands
from numbadcn.problems.network import Network


def run(problem: Network, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    for call, result, operands in problem.on_host(output, given):
        imported(f"numbadcn.reference.{call.problem.family}").run(call.problem, result, operands)
