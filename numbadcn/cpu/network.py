"""Runs layers, whose weights are packed once."""

from typing import cast

import numpy as np

from numbadcn.core.waiting import imported
from numbadcn.cpu.forward.product import Packed
from numbadcn.problems import Forward, Grid, Operands, Product
from numbadcn.problems.network import Call, Network, Stored


def run_call(call: Call, result: np.ndarray, operands: Operands[np.ndarray]) -> None:
    family, weight = imported(f"numbadcn.cpu.{call.problem.family}"), call.operands.weight
    if not isinstance(weight, Stored):
        family.run(call.problem, result, operands)
        return
    product = cast(Product, cast(Forward | Grid, call.problem).product)
    key = "cpu", getattr(call.operands.bias, "constant", None), product.activation
    residual = 0 if operands.residual is None else operands.residual.ctypes.data - result.ctypes.data
    family.run(call.problem, result, operands, Packed(weight.constant.derived.setdefault(key, {}), residual))


def run(problem: Network, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    for each in problem.on_host(output, given):
        run_call(*each)
