"""`backend="emulator"`: a GPU's plan for a problem, run on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numbadcn._arrays.base import NumpyLibrary
from numbadcn._problem import Backward, Predicted, Spec
from numbadcn.cuda.emulator import launcher
from numbadcn.cuda.runtime.program import Card, Program

# One multiprocessor of an H100, so that a small layer is not cut into many blocks.
CARD = Card(90, 1, 228 * 1024, 50 * 2**20)


def spec_of(array: np.ndarray | None) -> Spec | None:
    return None if array is None else NumpyLibrary().describe("", array)._replace(aligned=array.ctypes.data % 16 == 0)


def run(program: Program, problem: Any, result: Any, arrays: Sequence[np.ndarray | None]) -> None:
    """`arrays` are the operands, then any tables. What the program does not write is NaN."""
    if isinstance(problem, Backward | Predicted):
        for gradient in result:
            if gradient is not None:
                gradient[...] = np.nan
        launcher.run(program, Spec.dense((program.kept_bytes // 4,), "float32"), [*arrays, *result])
    else:
        result[...] = launcher.run(program, problem.output, arrays)
