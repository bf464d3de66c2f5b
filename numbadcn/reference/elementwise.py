"""Applies a traced function to each element, in float64."""

import numpy as np

from numbadcn.problems import Operands
from numbadcn.problems.elementwise import Elementwise


@np.errstate(over="ignore")
def run(problem: Elementwise, output: np.ndarray, given: Operands[np.ndarray]) -> None:
    output[...] = problem.function(*given[: len(problem.function.arguments)])
