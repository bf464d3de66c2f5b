"""Fits polynomials to a costly interpolation, for use where half precision cannot tell the difference."""

import functools
from typing import Any

import numpy as np

from numbadcn.sampling.graph import REAL, Graph
from numbadcn.sampling.tracing import polynomial, trace

_COSTLY = "truediv", "pow", "sqrt", "exp", "log", "sin", "cos", "tanh"
_MOST_DEGREE = 10
_TOLERANCE = 2e-5  # of the largest result


@functools.lru_cache(maxsize=256)
def fitted(graph: Graph, low: float) -> Graph:
    """Return polynomials, exact at 0, that fit a `graph` of a fraction in [low, low + 1); or else the graph itself."""
    if not any(step.operation in _COSTLY for step in graph.steps):
        return graph
    fractions = low + np.arange(2**14) / 2**14
    exact = np.array(np.broadcast_arrays(fractions, *graph(fractions))[1:])
    if not np.isfinite(exact).all():
        return graph
    at_zero = exact[:, fractions == 0]

    def polynomials(rows: list[list[float]], fraction: Any) -> tuple[Any, ...]:
        return tuple(polynomial(fraction, row) for row in rows)

    for degree in range(1, _MOST_DEGREE + 1):
        rest = np.linalg.lstsq(fractions[::16, None] ** np.arange(1, degree + 1), (exact - at_zero)[:, ::16].T)[0]
        found = trace(graph.name, functools.partial(polynomials, np.hstack([at_zero, rest.T]).tolist()), REAL)
        errors = np.array(np.broadcast_arrays(fractions, *found(fractions, bits=32))[1:]) - exact
        if np.abs(errors).max() <= _TOLERANCE * np.abs(exact).max():
            return found
    return graph
