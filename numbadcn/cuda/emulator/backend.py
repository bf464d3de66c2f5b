"""Serves `backend="emulator"`, by running a GPU's plan for a problem on NumPy arrays."""

from typing import Any

import numpy as np

from numbadcn.core.arrays.base import NumpyLibrary
from numbadcn.core.specs import Spec
from numbadcn.cuda import plans
from numbadcn.cuda.emulator import launcher
from numbadcn.cuda.runtime.program import Card
from numbadcn.problems import Operands

# One multiprocessor of an H100, so that a small layer is not cut into many blocks.
CARD = Card(90, 1, 228 * 1024, 50 * 2**20)


def spec_of(array: np.ndarray | None) -> Spec | None:
    return None if array is None else NumpyLibrary().describe("", array)._replace(aligned=array.ctypes.data % 16 == 0)


def run(problem: Any, result: Any, given: Operands[np.ndarray], path: str | None = None) -> None:
    """Plan a problem for these arrays as they lie, and run it. What the program does not write is NaN."""
    specs = Operands._make(map(spec_of, given._replace(table=None, output_table=None)))
    program = plans.plan(
        problem, specs._replace(sizes=specs.sizes and specs.sizes._replace(dtype="float64")), CARD, path
    )
    if isinstance(result, Operands):
        for gradient in result:
            if gradient is not None:
                gradient[...] = np.nan
        launcher.run(program, Spec.dense((program.kept_bytes // 4,), "float32"), [*given, *result])
    else:
        result[...] = launcher.run(program, problem.output, [*given, *Operands()])
