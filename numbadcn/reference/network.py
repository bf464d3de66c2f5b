"""Runs layers, call by call."""

import numpy as np

from numbadcn._network import Network
from numbadcn._waiting import imported


def run(problem: Network, output: np.ndarray, *inputs: np.ndarray) -> None:
    for call, arrays in problem.on_host(output, inputs):
        imported(f"numbadcn.reference.{call.family}").run(call.problem, *arrays)
