"""Runs layers, whose weights are packed once."""

import numpy as np

from numbadcn.core.waiting import imported
from numbadcn.cpu.forward.product import Packed
from numbadcn.problems import Operands
from numbadcn.problems.network import Network, Stored


def run(problem: Network, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    for call, result, operands in problem.on_host(output, given):
        weight = call.operands.weight
        kept = {"packed": weight.constant.derived.setdefault("cpu", Packed())} if isinstance(weight, Stored) else {}
        imported(f"numbadcn.cpu.{call.problem.family}").run(call.problem, result, operands, **kept)
