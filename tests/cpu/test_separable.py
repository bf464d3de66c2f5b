"""The blend of a wide rule's strips and columns, in the forward pass."""

import numpy as np
import pytest

import numbadcn as nd
from tests.cases import channels_last, check, exact
from tests.ops.test_warping import assert_wild_alike
from tests.runners import Host
from tests.sampling.examples import gaussian, wrap_right

CPU = Host("cpu")


def sampled(channels, size, dtype="float32", taps=2):
    """Arguments of `sample`, with points to past the reach of the widest rule on every side."""
    random = np.random.default_rng(0)
    points = random.uniform(-5, np.add(size, 4), (2, 1, taps, 101, len(size)))
    image, mask = channels_last(random.normal(size=(2, channels, *size))), random.random(points.shape[:-1])
    return {"input": image.astype(dtype), "points": points.astype(dtype), "mask": mask.astype(dtype)}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("channels", [4, 8, 31, 64, 93])
def test_every_length_of_vector(dtype, channels):
    check(CPU, sampled(channels, (7, 9), dtype) | {"interpolation": "gaussian", "parameter": 0.8}, nd.sample)


@pytest.mark.parametrize("border", ["zeros", "reflect", wrap_right], ids=["zeros", "reflect", "wrap right"])
@pytest.mark.parametrize(
    ("size", "rule"),
    [((9,), "cubic"), ((6, 9), ("cubic", "nearest")), ((6, 9), ("linear", gaussian(5))), ((5, 6, 7), gaussian(7))],
    ids=["one strip", "one column", "two strips", "several cells"],
)
def test_any_strips_and_columns(size, rule, border):
    check(CPU, sampled(5, size) | {"interpolation": rule, "border": border}, nd.sample)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize(("size", "width"), [((12, 13), 4), ((7, 7, 7), 5)], ids=str)
def test_an_absent_corner_brings_no_wild_value(value, size, width):
    """It stands at a pixel that is present, such as one in a corner of the image."""
    arguments = sampled(4, size, taps=1) | {"interpolation": gaussian(width)}
    arguments["input"][0, 1].flat[0] = arguments["input"][1, 2].flat[-1] = value
    arguments["points"][0, 0, 0, :4, 0] = np.nan, np.inf, -1e30, 3e9
    with np.errstate(all="ignore"):
        assert_wild_alike(CPU(nd.sample, **arguments), exact(nd.sample, arguments))
