"""Max and average pooling."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbadcn as nd
from tests.cases import LAYOUTS, assert_close, channels_last, check
from tests.runners import runner_params


def image(dtype="float32", shape=(2, 3, 5, 6), last=False):
    array = np.random.default_rng(0).normal(0.5, 1, shape).astype(dtype)
    return channels_last(array) if last else array


@pytest.mark.parametrize("operation", [nd.max_pool2d, nd.avg_pool2d])
@pytest.mark.parametrize(
    ("input", "options"),
    [
        (image(), {"kernel_size": 2}),
        (image("float16", (1, 16, 4, 5), last=True), {"kernel_size": 3, "stride": 1, "padding": 1}),
        (image("bfloat16", (1, 11, 6, 7), last=True), {"kernel_size": (2, 3), "stride": 2, "ceil_mode": True}),
        (image("float64", (1, 264, 2, 3), last=True), {"kernel_size": 2, "stride": (1, 2), "padding": "same"}),
        (image("float64", (1, 9, 6, 11)), {"kernel_size": (6, 10), "stride": 1, "padding": (1, 0)}),  # a warp shares it
        (image(shape=(0, 1, 4, 4)), {"kernel_size": 2}),
        (image(shape=(1, 1, 0, 4)), {"kernel_size": 2, "padding": 1}),
    ],
)
def test_pooling(mover, operation, input, options):
    result = check(mover, {"input": input} | options, operation)
    assert (np.moveaxis(result, 1, -1) if input.strides[1] < input.strides[3] else result).flags.c_contiguous


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_strides(mover, name):
    check(mover, {"input": LAYOUTS[name](image(shape=(2, 8, 3, 8))), "kernel_size": 2}, nd.max_pool2d)


def test_the_two_rules_for_padding(mover):
    ones = {"input": np.ones((1, 1, 2, 3), "f4"), "kernel_size": 3, "stride": 1, "padding": 1}
    assert_close(mover(nd.avg_pool2d, **ones)[0, 0], np.array([[4, 6, 4]] * 2) / 9)
    assert_close(mover(nd.avg_pool2d, **ones, count_include_pad=False), np.ones((1, 1, 2, 3)))
    assert mover(nd.avg_pool2d, **ones, divisor_override=2)[0, 0, 0].tolist() == [2, 3, 2]
    assert (mover(nd.max_pool2d, **ones | {"input": -ones["input"]}) == -1).all()


def test_nan_wins_wherever_it_is(mover):
    row = np.array([np.nan, np.inf, 1, np.nan, -np.inf, -np.inf], "f4").reshape(1, 1, 1, 6)
    np.testing.assert_array_equal(
        mover(nd.max_pool2d, input=row, kernel_size=(1, 2)).ravel(), [np.nan, np.nan, -np.inf]
    )


@pytest.mark.parametrize("runner", runner_params("cpu", "gpu-explicit"))
def test_a_large_window_keeps_its_accuracy(runner):
    check(runner, {"input": image(shape=(1, 2, 700, 700)) / 100 + 1, "kernel_size": 700}, nd.avg_pool2d)


@pytest.mark.parametrize("runner", runner_params("reference", "cpu", "gpu-explicit"))
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data(), largest=st.booleans(), ceil_mode=st.booleans(), last=st.booleans())
def test_random_geometries_against_pytorch(runner, data, largest, ceil_mode, last):
    def pair(low, high):
        return data.draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    torch, kernel = pytest.importorskip("torch"), pair(1, 6)
    padding = tuple(data.draw(st.integers(0, side // 2)) for side in kernel)
    options = {"kernel_size": kernel, "stride": pair(1, 4), "padding": padding, "ceil_mode": ceil_mode}
    options |= {"dilation": pair(1, 2)} if largest else {"count_include_pad": data.draw(st.booleans())}
    operation, input = nd.max_pool2d if largest else nd.avg_pool2d, image(shape=(2, 8, *pair(11, 16)), last=last)
    expected = getattr(torch.nn.functional, operation.__name__)(torch.from_numpy(input).double(), **options)
    assert_close(runner(operation, input=input, **options), expected.numpy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": 2, "padding": 2}, "padding has 2; expected at most half of the window's 2"),
        ({"kernel_size": 7}, "input of size .* expected at least 7"),
        ({"kernel_size": 2, "divisor_override": 0}, "divisor_override has 0"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nd.avg_pool2d(image(), **options)
