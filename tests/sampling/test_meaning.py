"""A rule has the values that NumPy gives its function, and the slope to the right, wherever it runs."""

import json
import pickle
import random
import shutil
import subprocess

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.sampling import rules
from numbadcn.sampling.corners import neighbours_graph
from numbadcn.sampling.graph import INT64
from numbadcn.sampling.source import as_javascript
from tests.runners import runner_params
from tests.sampling.test_writing import drawn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

WEIGHTS = {
    "a power past 32 bits": lambda t: np.where(t > 0, 100, 3) ** 5,
    "a power past 64 bits": lambda t: np.where(t > 0, 7, -3) ** 41 % 11,
    "a whole exponent": lambda t: 3 ** np.where(t > 0, 30, 17) % 7 + t,
    "a sum past 32 bits": lambda t: ((t > 0) * (2**31 - 1) + 1 + (t < 0.5)) / 2**31,
    "products of truth values": lambda t: (t > 0) * (t < 0.6) + np.abs(t < 0.3) * (t > -0.6) + t,
    "a root of a square": lambda t: 1 - np.sqrt(t * t),
    "a moved root": lambda t: ((t - 0.5) ** 2) ** 0.5 + ((t + 1) ** 4) ** 0.25,
    "a root of a cosine": lambda t: np.sqrt(1 - np.cos(2 * t)),
    "a root of zero": lambda t: t + np.sqrt(np.maximum(-t - 0.125, 0)) ** 3,
    "a value at one point": lambda t: np.where(t == 0, 1, 1 - np.abs(t)),
    "a filled hole": lambda t: np.where(t == 0, 1, (np.exp(t) - 1) / t),
    "a spline with a logarithm": lambda t: np.where(t != 0, t * t * np.log(np.abs(t)), 0) + t,
    "a bump": lambda t: t + np.exp(-1 / np.maximum(1 - 4 * t * t, 0)),
    "a tie of slopes": lambda t: np.where(t * t > 0, t, 0),
    "a ceiling": lambda t: t * np.ceil(t),
    "kinks that pi blurs": lambda t: np.abs(np.sin(2 * np.pi * t)) + np.maximum(np.sinc(t), 0),
}
BORDERS = {
    "a square": lambda index, size: index * index % size,
    "a multiple": lambda index, size: 3 * index % size,
    "a power of constants": lambda index, size: (np.where(index < 0, 100, 3) ** 5 + index) % size,
    "a hash": lambda index, size: (index * 6364136223846793005 | 5) // -(2**20) % size,
    "a sign by a power": lambda index, size: (-1) ** (index % 4) * index % size,
}
_WHOLE_STEPS = [
    *(np.add, np.subtract, np.multiply, np.remainder, np.floor_divide, np.maximum, np.bitwise_and, np.bitwise_or),
    *(lambda a, b, power=power: a**power + b for power in (2, 5, 19)),
    lambda a, b: np.where(a < b, 70000, -9) * abs(a),
    lambda a, b: np.sign(a) - b,
]
_KINKED_STEPS = [
    *(np.add, np.subtract, np.multiply, np.minimum, np.maximum),
    lambda a, b: np.abs(a - b),
    lambda a, b: np.sqrt(a * a) - b,
    lambda a, b: np.sqrt(a * a + b * b),
    lambda a, b: np.where(a == b, a, 2 * a - b),
    lambda a, b: a * np.ceil(2 * b),
]
FRACTIONS = np.array([0, 0.25, 0.5, 0.8125])
INDICES = np.array([-(2**30) + 64, -(2**24), -50000, -8, -1, 0, 3, 7, 50000, 2**29 + 2**20, 2**30 - 64])
RUNNERS = runner_params("reference", "cpu", "emulated-explicit", "gpu-explicit")


def whole_function(seed):
    return drawn(seed, _WHOLE_STEPS, lambda each: each.choice([-3, 2, 1000, 2**31 - 1, 2**40 + 1]))


def random_weight(seed):
    whole, kinked = whole_function(seed), drawn(seed, _KINKED_STEPS, lambda each: each.choice([0, 0.25, -0.5, 1]))
    return lambda t: whole(np.where(t < 0.25, 46341, -5)) % 5 + kinked(t)


def random_border(seed):
    return lambda index, size: whole_function(seed)(index, size) % (size + 1)


def slopes_to_the_right(weight, t, step=2.0**-14):
    """A one-sided difference of second order, which leaves out `t` itself, where the weight may jump."""
    return (-5 * weight(t + step) + 8 * weight(t + 2 * step) - 3 * weight(t + 3 * step)) / (2 * step)


def for_both_pixels(function):
    return np.stack([function(FRACTIONS), function(FRACTIONS - 1)]).astype(float)


def check_weight(weight, values, slopes, tolerance=1e-12):
    np.testing.assert_allclose(values, for_both_pixels(weight), tolerance, tolerance)
    np.testing.assert_allclose(slopes, for_both_pixels(lambda t: slopes_to_the_right(weight, t)), 1e-3, 1e-3)


def sampled(runner, weight, dtype="float64"):
    """Each pixel's weight and its slope, as the samples of one image for each pixel, and their gradient."""
    images, points = np.eye(2, dtype=dtype)[:, None], np.tile(FRACTIONS.astype(dtype)[:, None], (2, 1, 1, 1, 1))
    given = {"input": images, "points": points, "interpolation": nd.interpolation(weight)}
    values = runner(nd.sample, **given)
    return values[:, 0], runner(nd.sample_backward, grad_output=np.ones_like(values), **given).points.reshape(2, -1)


def check_border(runner, read):
    image, points = np.arange(1.0, 8)[None, None], INDICES.reshape(1, 1, 1, -1, 1).astype(float)
    found = runner(nd.sample, input=image, points=points, interpolation="nearest", border=nd.border(read))
    np.testing.assert_array_equal(found.ravel(), (read(INDICES, np.int64(7)) + 1) % 8)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("weight", WEIGHTS.values(), ids=WEIGHTS)
def test_a_weight_on_each_backend(runner, weight, dtype):
    check_weight(weight, *sampled(runner, weight, dtype), 1e-5 if dtype == "float32" else 1e-12)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("read", BORDERS.values(), ids=BORDERS)
def test_a_border_on_each_backend(runner, read):
    check_border(runner, read)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("seed", range(12))
def test_a_random_rule_on_each_backend(runner, seed):
    check_weight(random_weight(seed), *sampled(runner, random_weight(seed)))
    check_border(runner, random_border(seed))


def test_random_rules_as_the_kernels_take_them():
    for seed in range(100, 250):
        weight, read = random_weight(seed), random_border(seed)
        rule, size = pickle.loads(pickle.dumps(nd.interpolation(weight))), random.Random(seed).choice([1, 7, 2**30 - 1])
        graphs = rule._factors(None), rule._factors(0)
        check_weight(weight, *(np.broadcast_arrays(FRACTIONS, *each(FRACTIONS, bits=32))[1:] for each in graphs), 1e-5)
        check_weight(weight, for_both_pixels(rule), for_both_pixels(rule.slope))
        found, expected = nd.border(read)._read(INDICES, size, bits=32), read(INDICES, np.int64(size))
        assert (np.where(found < 0, size, found) == expected).all()


@pytest.mark.parametrize("weight", WEIGHTS.values(), ids=WEIGHTS)
def test_a_weight_in_pytorchs_own_operations(torch, weight):
    from numbadcn import torch as nt

    def sample(points):
        return nt.sample(torch.eye(2).double()[:, None], points, interpolation=nd.interpolation(weight))[:, 0]

    points = torch.tensor(FRACTIONS)[:, None].repeat(2, 1, 1, 1, 1)
    check_weight(weight, *torch.func.jvp(sample, (points,), (torch.ones_like(points),)))


@pytest.mark.skipif(not shutil.which("node"), reason="no Node.js")
def test_rules_in_the_pages_javascript():
    weights = [*WEIGHTS.values(), *map(random_weight, range(40))]
    borders = [*BORDERS.values(), *map(random_border, range(40))]

    def run(interpolation, border, moves, field):
        function = as_javascript(neighbours_graph(rules.checked_rule(interpolation, border, 2), 2))
        return f"{moves.tolist()}.map((move) => ({function})(0, move, 7).{field})"

    calls = [run(nd.interpolation(each), "zeros", FRACTIONS, "weights") for each in weights]
    calls += [run("nearest", nd.border(each), INDICES, "indices[0]") for each in borders]
    script = f"console.log(JSON.stringify([{', '.join(calls)}]))"
    found = json.loads(subprocess.check_output(["node"], input=script, text=True))
    for weight, values in zip(weights, found, strict=False):
        np.testing.assert_allclose(np.transpose(values), for_both_pixels(weight), 1e-12, 1e-12)
    for read, indices in zip(borders, found[len(weights) :], strict=True):
        np.testing.assert_array_equal(np.mod(indices, 8), read(INDICES, np.int64(7)))


@pytest.mark.parametrize("function", [np.minimum, np.maximum])
def test_nan_passes_as_it_does_in_numpy(function):
    t = np.array([-1, 0.25, 4])
    for weight in (
        lambda t: function(np.sqrt(t), 1),
        lambda t: function(1, np.sqrt(t)),
        lambda t: function(np.sqrt(t), np.sqrt(1 - t)),
        lambda t: np.sign(np.sqrt(t)),
    ):
        np.testing.assert_array_equal(nd.interpolation(weight)(t), weight(t))


def test_a_kink_at_a_constant_and_a_slope_that_is_infinite():
    assert nd.interpolation(lambda t: np.sqrt((t - 0.123) ** 2)).slope(0.123) == pytest.approx(1)
    assert nd.interpolation(lambda t: np.sqrt(np.abs(t))).slope(0.0) == 0


@pytest.mark.parametrize("name", rules.BUILT_IN["border"])
def test_a_built_in_border_keeps_to_32_bits(name):
    assert all(step.kind != INT64 for step in nd.border(name)._read.steps)


def test_a_rule_stored_with_narrow_integers_has_numpys_values():
    steps = [["constant", "real", 0.0], ["lt", "bool", 1, 0], ["constant", "int32", 70000], ["constant", "int32", 3]]
    steps += [["where", "int32", 2, 3, 4], ["mul", "int32", 5, 5], ["cast", "real", 6]]
    stored = {"name": "old", "width": 2, "normalize": False, "weight": steps, "slope": None}
    rule = rules.from_text(json.dumps({"version": 1, "interpolation": [stored], "border": []}))["interpolation"]
    assert nd.sample(np.ones((1, 1, 2)), np.full((1, 1, 1, 1, 1), 0.5), interpolation=rule).item() == 70000**2 + 9
