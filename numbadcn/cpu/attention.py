"""Deformable attention, as DCNv3 from one row of pixels to one row of queries."""

import math
from typing import Any

from numbadcn._problem import Backward, Forward, Operands
from numbadcn.cpu import dcn


def _as_row(array: Any) -> Any:
    return None if array is None else array.reshape(len(array), 1, array.shape[1], math.prod(array.shape[2:]))


def run(problem: Forward | Backward, result: Any, *arrays: Any) -> None:
    results = Operands(*map(_as_row, result)) if isinstance(problem, Backward) else _as_row(result)
    dcn.run(problem, results, *map(_as_row, arrays))
