"""A layer's 3x3 convolution on the CPU gives what a direct sum gives, also beside loud and wild values."""

from unittest import mock

import numpy as np
import pytest
from scipy import signal

from numbadcn import layers
from numbadcn.cpu.forward import winograd
from tests.cases import assert_close, assert_locally_close, assert_same_wild, channels_last, random_array


def direct(image, weight, padding=((1, 1), (1, 1))):
    padded = np.pad(image.astype("f8"), [(0, 0), (0, 0), *padding])
    return np.array([[signal.correlate(item, each, "valid", "direct")[0] for each in weight] for item in padded])


@pytest.fixture
def runs():
    with mock.patch.object(winograd, "run", wraps=winograd.run) as run:
        yield run


@pytest.mark.parametrize(
    ("dtype", "shape", "filters", "padding", "last"),
    [
        ("float32", (1, 16, 12, 12), 16, ((1, 1), (1, 1)), True),
        ("float32", (3, 32, 9, 11), 70, ((0, 2), (3, 0)), False),  # odd sides, and a panel and a bit
        ("float32", (1, 16, 3, 301), 3, ((1, 1), (0, 0)), True),  # a row of squares is longer than a block
        ("float16", (2, 16, 11, 13), 27, ((0, 0), (0, 0)), True),
        ("float64", (9, 48, 5, 4), 33, ((1, 1), (1, 1)), False),
    ],
)
def test_against_a_direct_sum(runs, dtype, shape, filters, padding, last):
    image = (channels_last if last else np.asarray)(random_array(*shape).astype(dtype))
    weight, bias = random_array(filters, shape[1], 3, 3), random_array(filters)
    expected = direct(image, weight, padding) + bias[:, None, None]
    residual, (first, second) = random_array(*expected.shape).astype(dtype), (layers.Input(), layers.Input())
    convolution = layers.Conv2d(weight, bias, padding=padding)
    block = layers.Model((first, second), layers.Activation("relu")(convolution(first) + second))
    assert_close(convolution(image), expected)
    assert_close(block(image, residual), np.maximum(expected + residual, 0))
    assert runs.call_count == 2


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_wild_value_reaches_only_its_window(runs, value):
    image, weight = random_array(2, 16, 15, 16), random_array(4, 16, 3, 3)
    for y, x in [(0, 0), (4, 5), (5, 10), (10, 2), (9, 15), (14, 7)]:  # at each place in a square
        image[0, 3, y, x] = value
    with np.errstate(invalid="ignore"):
        assert_same_wild(layers.Conv2d(weight, padding=1)(image), direct(image, weight))
    assert runs.called


def shifts():
    """Each filter takes each channel from one tap."""
    taps = np.random.default_rng(0).integers(9, size=(4, 128))
    return (taps[..., None] == np.arange(9)).reshape(4, 128, 3, 3) * random_array(4, 128, 3, 3)


WEIGHTS = {
    "dense": random_array(4, 128, 3, 3),
    "a column": random_array(4, 128, 3, 3) * np.float32([1e-9, 1, 1e-9]),
    "shifts": shifts(),
}


@pytest.mark.parametrize("edge", [7, 8])
@pytest.mark.parametrize("name", WEIGHTS)
def test_a_loud_region_leaves_the_next_column_accurate(runs, name, edge):
    image, weight = random_array(2, 128, 12, 12), WEIGHTS[name]
    image[0, 0, :, :edge] *= 1e9
    columns = [slice(x, x + 1) for x in range(12)]
    assert_locally_close(layers.Conv2d(weight, padding=1)(image), direct(image, weight), columns, 1e-5)
    assert runs.called == (name == "dense")
