"""Runs layers, call by call."""

import importlib

import numpy as np

from numbadcn._network import Network


def run(problem: Network, output: np.ndarray, *inputs: np.ndarray) -> None:
    for call, arrays in problem.on_host(output, inputs):
        importlib.import_module(f"numbadcn.reference.{call.family}").run(call.problem, *arrays)
