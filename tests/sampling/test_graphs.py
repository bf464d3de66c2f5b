"""Traced functions, against the NumPy that they were traced from, in each form that a backend takes them."""

import ctypes

import numpy as np
import pytest

from numbadcn.cpu.runtime.rowwise import compile_rowwise
from numbadcn.cpu.runtime.vectors import TILE
from numbadcn.sampling import corners, rules
from numbadcn.sampling.derivatives import derivative
from numbadcn.sampling.graph import INT32, REAL
from numbadcn.sampling.source import as_python
from numbadcn.sampling.tracing import trace

REALS = {
    "polynomial": lambda t: (1.25 * np.abs(t) - 2.25) * t**2 + 1,
    "pieces": lambda t: np.where((t > -0.5) & ~(t >= 0.8), np.maximum(t, 0.1), np.clip(-t, -0.9, 0.7)),
    "quotient": lambda t: np.sin(t) / (2 + np.cos(t)) - np.tanh(t),
    "powers": lambda t: np.exp(-t * t) + np.sqrt(t + 3) * np.log(t + 4) + (t + 3) ** 1.5 + 2.0**t,
    "steps": lambda t: t - np.floor(t) + t % 0.7,
    "constant": lambda t: 0.5 + 0 * t,
}
BORDERS = {
    "circular": lambda index, size: index % size,
    "replicate": lambda index, size: np.clip(index, 0, size - 1),
    "reflect": lambda index, size: size - 1 - np.abs(index % np.maximum(2 * size - 2, 1) - (size - 1)),
    "with NumPy's own numbers": lambda index, size: index | np.where(False, 4, np.int64(1)),
    "divided by zero": lambda index, size: index // (size - 3),
}
POINTS = np.random.default_rng(0).uniform(-2, 2, TILE)
CASTS = {"real": float, "int32": int, "int64": int, "uint32": lambda value: value % 2**32}
CASTS["floor_divide"] = lambda a, b: b and a // b


def on_the_cpu(function, kind, values, *uniforms):
    graph = trace("f", lambda shared, own: ((function(*own, *shared),),), (INT32,) * len(uniforms), (kind,))
    result = np.empty_like(values)
    compiled = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (3 + len(uniforms)))(
        compile_rowwise(graph, 4 if values.dtype == np.float32 else 8)
    )
    compiled(*uniforms, values.ctypes.data, result.ctypes.data, TILE)
    return result


@pytest.mark.parametrize("function", REALS.values(), ids=REALS)
def test_a_real_function(function):
    graph, expected = trace("f", function, REAL), function(POINTS)
    scalar = as_python(graph, CASTS)
    for found in (graph(POINTS), [scalar(point) for point in POINTS], on_the_cpu(function, REAL, POINTS)):
        np.testing.assert_allclose(found, expected, 1e-13, 1e-14)


@pytest.mark.parametrize("function", REALS.values(), ids=REALS)
def test_its_first_and_second_derivatives(function):
    graph = trace("f", function, REAL)
    for _ in range(2):
        differences, graph = (graph(POINTS + 1e-6) - graph(POINTS - 1e-6)) / 2e-6, derivative(graph)
        np.testing.assert_allclose(graph(POINTS), differences, 1e-6, 1e-7)


@pytest.mark.parametrize("size", [1, 3, 7])
@pytest.mark.parametrize("function", BORDERS.values(), ids=BORDERS)
def test_a_border(function, size):
    indices, graph = np.arange(TILE, dtype=np.int32) - TILE // 2, trace("f", function, INT32, INT32)
    with np.errstate(divide="ignore"):
        expected = function(indices, size)
    scalar = as_python(graph, CASTS)
    np.testing.assert_array_equal(graph(indices, size), expected)
    np.testing.assert_array_equal([scalar(int(index), size) for index in indices], expected)
    np.testing.assert_array_equal(on_the_cpu(function, INT32, indices, size), expected)


def test_a_graph_is_keyed_by_its_content():
    def scaled(factor):
        return rules.interpolation(lambda t: factor * t)

    assert scaled(2) == scaled(2)
    assert repr(scaled(2)) == repr(scaled(2)) != repr(scaled(3))


def test_linear_weights_are_the_fraction_itself():
    """Through `1 - abs(fraction - 1)`, a tiny fraction would be lost."""
    around = corners.neighbours_graph(rules.DEFAULT, 2)(3, np.float64(1e-300), 9)
    assert (*around.indices, *around.weights) == (3, 4, 1, 1e-300)


@pytest.mark.parametrize(
    "function", [np.sin, np.cos, np.exp, np.log, np.tanh, lambda x: x**1.5, lambda x: 0.7**x, lambda x: x**21]
)
def test_a_series_in_float32(function):
    values = np.float32([0, 1e-20, 80, -200, np.inf, -np.inf, np.nan, *np.linspace(-13, 13, TILE - 7)])
    with np.errstate(all="ignore"):
        expected = function(values.astype(np.float64)).astype(np.float32)
    told = np.isinf(expected) | (np.abs(expected) < 1e30) & np.isfinite(values) | np.isnan(expected)
    np.testing.assert_allclose(on_the_cpu(function, REAL, values)[told], expected[told], 1e-5, 1e-37)
