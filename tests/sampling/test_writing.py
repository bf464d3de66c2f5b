"""Writing a rule: what is refused and how, what is stored, and rules drawn at random."""

import json
import math
import pickle
import random

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.sampling import rules
from numbadcn.sampling.rules import checked_rule
from tests.cases import assert_close, check, check_gradients, layer, random_array
from tests.runners import runner_params
from tests.sampling.examples import RULES, lanczos, wrap_right


def branches(t):
    if t > 0:
        return 1 - t
    return 1 + t


def assigns(t):
    weight = 1 - np.abs(t)
    weight[weight < 0] = 0
    return weight


def forgets_to_return(t):
    np.sinc(t)


def is_noisy(t):
    weight = 1 - np.abs(t) + random.random()
    return weight * weight


def never_ends(t):
    while True:
        t = t * 1


@pytest.mark.parametrize(
    ("function", "error", "advice", "line"),
    [
        (branches, TypeError, "np.where", "if t > 0:"),
        (assigns, TypeError, "np.where", "weight[weight < 0] = 0"),
        (forgets_to_return, TypeError, "returns None", "np.sinc(t)"),
        (is_noisy, ValueError, "drawn once", "+ random.random()"),
        (never_ends, ValueError, "over 256 operations", "t = t * 1"),
        (lambda t: sum(np.cos(k * t) for k in range(99)), ValueError, "over 256 operations", "range(99)"),
        (lambda t: max(t, 0), TypeError, "np.maximum", "max(t, 0)"),
        (lambda t: math.exp(t), TypeError, "np.sin for math.sin", "math.exp(t)"),
        (lambda t: np.arctan(t), TypeError, "arctan cannot be traced; expected arithmetic", "np.arctan(t)"),
        (lambda t: t.sum(), TypeError, "expected arithmetic", "t.sum()"),
        (lambda t: t * np.ones(3), TypeError, "an array of shape", "np.ones(3)"),
        (lambda t: t * 1j, TypeError, "a complex", "1j"),
        (lambda t: (t, t), TypeError, "returns a tuple", "(t, t)"),
        (lambda t: t > 0 & t < 1, TypeError, "in brackets", "0 & t"),
        (lambda t: t + np.random.normal(t), TypeError, "no Python number", "normal(t)"),
        (lambda t, a, b: t, TypeError, r"a function of \(t\), or of \(t, parameter\)", "lambda t, a, b"),
        (lambda t: cmath.sin(t), TypeError, "'cmath' is not defined; .* np.sin for", "cmath.sin(t)"),  # noqa: F821
        (lambda t: 1 - t ^ 2, TypeError, r"expected \*\* for a power", "t ^ 2"),
        (lambda t: np.max(0, t), TypeError, r"expected np.maximum\(a, b\)", "np.max(0, t)"),
        (lambda t: np.min(t, 1), TypeError, r"expected np.minimum\(a, b\)", "np.min(t, 1)"),
    ],
    ids=range(20),
)
def test_an_error_shows_the_line_and_what_to_write(function, error, advice, line):
    with pytest.raises(error, match=advice) as caught:
        nd.interpolation(function)
    assert line in str(caught.value).splitlines()[-1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nd.border(lambda index, size: index / 2), TypeError, "// in place of /"),
        (lambda: nd.border(lambda index, size: index < size), TypeError, "a truth value"),
        (lambda: nd.interpolation(np.sinc, width=9), ValueError, "width is 9"),
        (lambda: nd.interpolation(np.sinc, width=2.5), TypeError, "width"),
        (lambda: nd.interpolation(np.sinc, slope=1), TypeError, "slope is 1"),
        (lambda: nd.interpolation(4), TypeError, "expected a function"),
        (lambda: nd.deform_conv2d(**layer(), interpolation=np.sinc), TypeError, "decorated with @nd.interpolation"),
        (lambda: nd.deform_conv2d(**layer(), border=lanczos), TypeError, "decorated with @nd.border"),
        (lambda: nd.deform_conv2d(**layer(), border="wrap"), ValueError, "'circular'"),
        (lambda: nd.deform_conv2d(**layer(), border=["zeros"] * 3), ValueError, "each of 2 axes"),
        (
            lambda: nd.var_conv2d(nd.Ragged.from_list([np.ones((1, 2, 2))]), np.ones((1, 1, 1, 1)), border="reflect"),
            ValueError,
            "offset is None",
        ),
    ],
    ids=range(11),
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_weight_that_is_undefined_is_warned_of():
    with pytest.warns(RuntimeWarning, match="not finite at t = 0") as caught:
        nd.interpolation(lambda t: np.sin(t) / t)
    assert caught[0].filename == __file__


def test_normalising_does_not_move_the_blame():
    with pytest.warns(RuntimeWarning, match="not finite at t = 0, .* np.sinc") as caught:
        nd.interpolation(width=6, normalize=True)(lambda t: np.sin(np.pi * t) / (np.pi * t))
    assert caught[0].filename == __file__
    with pytest.warns(RuntimeWarning, match="sum is 0 for a sample with a pixel at t = 0.5"):
        nd.interpolation(lambda t: t, normalize=True)


def test_a_rule_decorated_again_has_its_new_numbers():
    image, points, factor = np.ones((1, 1, 3)), np.ones((1, 1, 1, 1, 1)), 2

    def weight(t):
        return factor

    first, factor = nd.interpolation(weight, width=1), 3
    found = [nd.sample(image, points, interpolation=each).item() for each in (first, nd.interpolation(weight, width=1))]
    assert found == [2, 3]


def test_a_rule_can_be_called_and_can_call_another():
    t, indices = np.linspace(-2, 2, 9), np.arange(-3, 9)
    np.testing.assert_allclose(
        nd.interpolation(lambda t: 2 * lanczos(t))(t), 2 * np.sinc(t) * np.sinc(t / 2), atol=1e-15
    )
    np.testing.assert_array_equal(wrap_right(indices, 4), [-3, -2, -1, 0, 1, 2, 3, 0, 1, 2, 3, 0])


@pytest.mark.parametrize("name", RULES)
def test_a_rule_is_stored_as_data(name):
    expected, text = rules.checked_rule(**RULES[name], axes=2), rules.as_text(**RULES[name], axes=2)
    assert rules.checked_rule(**rules.from_text(text), axes=2) == pickle.loads(pickle.dumps(expected)) == expected


@pytest.mark.parametrize(
    "step",
    [
        ["__import__", "real", 0],
        ["constant", "real", "print(1)"],
        ["add", "real", 0, 7],
        ["cast", "int32", 0],
        ["neg", "code", 0],
        5,
    ],
)
def test_a_damaged_rule_is_refused(step):
    data = json.loads(rules.as_text("cubic", "zeros", 2))
    data["interpolation"][0]["weight"] = [step]
    with pytest.raises(ValueError, match="stored sampling rule cannot be read"):
        rules.from_text(json.dumps(data))


def test_plots():
    from matplotlib import pyplot

    weight, slope = nd.interpolation("cubic").plot().lines[:2]
    (t, values), slopes = weight.get_data(), slope.get_ydata()
    np.testing.assert_allclose(values, nd.interpolation("cubic")(t), atol=1e-12)
    np.testing.assert_allclose(slopes, np.gradient(values, t), atol=2e-3)
    np.testing.assert_array_equal(wrap_right.plot(2).lines[0].get_data(), [range(6), [0, 1] * 3])
    pyplot.close("all")


_REAL_STEPS = [
    *(lambda a, b, each=each: each(a) for each in (np.sin, np.cos, np.tanh, np.sinc, np.abs)),
    *(np.add, np.subtract, np.multiply, np.minimum, np.maximum),
    lambda a, b: np.exp(-a * a),
    lambda a, b: np.sqrt(1 + a**2) * np.log(2 + b**2),
    lambda a, b: a / (1.5 + np.abs(b)) ** 1.3,
    lambda a, b: np.where(a < b, a, 0.5 * (a + b)),
]
_WHOLE_STEPS = [
    np.add,
    np.subtract,
    np.minimum,
    np.maximum,
    np.remainder,
    np.floor_divide,
    lambda a, b: np.where(a < b, ~a, abs(b)),
]


def drawn(seed, steps, constant):
    """A function of random steps, each on the last value and another."""

    def function(*arguments):
        choose = random.Random(seed)
        values = [constant(choose), *arguments[::-1]]
        for _ in range(4):
            values.append(choose.choice(steps)(values[-1], choose.choice(values[:-1])))
        return values[-1]

    return function


def random_rule(seed):
    weight, read = (
        drawn(seed, _REAL_STEPS, lambda each: each.uniform(0.2, 1)),
        drawn(seed, _WHOLE_STEPS, lambda each: each.randint(-3, 3)),
    )
    made = nd.interpolation(
        lambda t: 2 + np.sin(weight(t) + t), width=1 + seed % 5, normalize=seed % 3 == 1 and seed % 5 > 0
    )
    return weight, read, {"interpolation": made, "border": nd.border(read)}


@pytest.mark.parametrize("seed", range(40))
def test_a_random_rule_is_traced_and_differentiated_rightly(seed):
    (weight, read, rule), t = random_rule(seed), random_array(99).astype("f8")
    traced = nd.interpolation(weight)
    np.testing.assert_allclose(traced(t), weight(t), 1e-12, 1e-14)
    np.testing.assert_allclose(traced.slope(t), (weight(t + 1e-6) - weight(t - 1e-6)) / 2e-6, 1e-6, 1e-7)
    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(rule["border"](np.arange(-20, 20), 5), read(np.arange(-20, 20), 5))

    given = {"input": t[None, None, :9], "points": 4 * t.reshape(1, 1, 1, 99, 1), **rule}
    after, before = (nd.sample(**given | {"points": given["points"] + step}) for step in (1e-6, -1e-6))
    slopes = nd.sample_backward(np.ones((1, 1, 99)), **given).points
    np.testing.assert_allclose(slopes.ravel(), (after - before).ravel() / 2e-6, 1e-6, 1e-7)


@pytest.mark.slow_emulation
@pytest.mark.parametrize("runner", runner_params("cpu", "emulated-wgmma", "gpu-wgmma"))
@pytest.mark.parametrize("seed", range(8))
def test_a_random_rule_on_every_backend(runner, seed):
    _, read, rule = random_rule(seed)
    outside = nd.border(lambda index, size: np.where((index >= 0) & (index < size), index, read(index, size)))
    arguments = layer(size=(3, 4), kernel=(1, 2), seed=seed) | rule | {"border": outside}
    check(runner, arguments)
    check_gradients(runner, nd.deform_conv2d, arguments)


@pytest.mark.parametrize("slopes", [False, True])
@pytest.mark.parametrize("name", ["cosine, circular", "lanczos", "widest", "by axis"])
def test_a_smooth_rule_becomes_a_polynomial_for_half_precision(name, slopes):
    rule = checked_rule(**RULES[name], axes=2)
    exact, fitted = rule.factors(1, slopes), rule._replace(coarse=True).factors(1, slopes)
    assert {step.operation for step in fitted.steps} <= {"argument", "constant", "add", "sub", "mul"}
    fractions = np.random.default_rng(0).random(999) - rule.interpolations[1].width % 2 / 2
    np.testing.assert_allclose(fitted(fractions), exact(fractions), atol=4e-5)
    np.testing.assert_allclose(fitted(0.0), exact(0.0), atol=1e-15)


@pytest.mark.parametrize(
    "weight", [lambda t: np.sqrt(np.abs(t)), lambda t: np.exp(t) * (t != 0.25), lambda t: np.sin(40 * t)]
)
def test_a_rule_that_no_polynomial_fits_stays_as_it_is(weight):
    rule = checked_rule(nd.interpolation(weight), "zeros", 2)
    assert rule._replace(coarse=True).factors(1) == rule.factors(1)


def test_the_emulator_is_a_backend_with_the_gpus_paths():
    arguments = layer("float16", channels=8, size=(2, 3), kernel=(1, 2)) | RULES["quadratic"]
    with nd.use_backend("emulator"):
        assert nd.explain(nd.deform_conv2d, **arguments, path="mma").instruction == "mma"
        assert_close(nd.deform_conv2d(**arguments, path="fused"), nd.deform_conv2d(**arguments, backend="reference"))
        assert nd.layers.MaxPool2d(2)(np.arange(4.0).reshape(1, 1, 2, 2)).item() == 3
