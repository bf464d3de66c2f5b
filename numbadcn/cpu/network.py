"""Runs layers, whose weights are packed once."""

import numpy as np

from numbadcn._network import Network
from numbadcn._waiting import imported
from numbadcn.cpu.forward.product import Packed


def run(problem: Network, output: np.ndarray, *inputs: np.ndarray) -> None:
    for call, arrays in problem.on_host(output, inputs):
        kept = {} if call.family == "pool" else {"packed": call.weight.constant.derived.setdefault("cpu", Packed())}
        imported(f"numbadcn.cpu.{call.family}").run(call.problem, *arrays, **kept)
