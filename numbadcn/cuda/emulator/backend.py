"""Serves `backend="emulator"`, by running a GPU's plan for a problem on NumPy arrays."""

import numpy as np

from numbadcn.core.arrays.base import NumpyLibrary
from numbadcn.core.specs import Spec
from numbadcn.cuda import plans
from numbadcn.cuda.emulator import launcher
from numbadcn.cuda.runtime.program import Card
from numbadcn.problems import Operands, Solvable

# One multiprocessor of an H100, so that a small layer is not cut into many blocks.
CARD = Card(90, 1, 228 * 1024, 50 * 2**20)


def spec_of(array: np.ndarray) -> Spec:
    """Return an array's spec with its true alignment."""
    return NumpyLibrary().describe("", array)._replace(aligned=array.ctypes.data % 16 == 0)


def run(
    problem: Solvable, result: np.ndarray | Operands[np.ndarray], given: Operands[np.ndarray], path: str | None = None
) -> None:
    """Plan a problem for these arrays as they lie, and run it. What the program does not write is NaN."""
    specs = {name: spec_of(each) for name, each in given._asdict().items() if each is not None and "table" not in name}
    if "sizes" in specs:  # the plans know the width of floats alone
        specs["sizes"] = specs["sizes"]._replace(dtype="float64")
    program = plans.plan(problem, Operands(**specs), CARD, path)
    if isinstance(result, Operands):
        for gradient in result:
            if gradient is not None:
                gradient[...] = np.nan
        launcher.run(program, Spec.dense((program.kept_bytes // 4,), "float32"), [*given, *result])
    else:
        result[...] = launcher.run(program, problem.output, [*given, *Operands()])
