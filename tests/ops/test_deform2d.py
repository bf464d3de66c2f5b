"""The table of cases, and memory layouts, on every backend and path."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbadcn as nd
from tests.cases import CASES, LAYOUTS, check, for_columns, layer
from tests.runners import H100, RUNNERS, Emulated, OnGpu


@pytest.mark.parametrize("case", CASES)
def test_convolution(runner, case):
    result = check(runner, layer(**CASES[case]))
    assert (result.transpose(0, 2, 3, 1) if CASES[case].get("last") else result).flags.c_contiguous


@pytest.mark.parametrize("case", CASES)
def test_columns(runner, case):
    assert check(runner, for_columns(layer(**CASES[case])), nd.deform_im2col).flags.c_contiguous


def test_tf32(runner):
    check(runner, layer(channels=8, precision="tf32"), tolerance=1e-3)


def test_relu6_clamps_both_ends(runner):
    arguments = layer(activation="relu6")
    result = check(runner, arguments | {"input": 20 * arguments["input"]})
    assert (result.min(), result.max()) == (0, 6)


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_strides(runner, name):
    arguments = layer(batch=2, channels=8, filters=8, size=(3, 8), kernel=(2, 2))
    check(runner, {key: LAYOUTS[name](value) if np.ndim(value) else value for key, value in arguments.items()})


@pytest.mark.parametrize("batch", [0, 33, 37, 64])
def test_a_batch_equals_a_loop(runner, batch):
    arguments = layer(batch=batch, size=(1, 2), kernel=(1, 2), padding=0, sigma=0.5)
    result = check(runner, arguments)
    assert result.shape == (batch, 3, 1, 1)
    last = {name: arguments[name][-1:] for name in ("input", "offset", "mask")}
    np.testing.assert_allclose(result[-1:], runner(nd.deform_conv2d, **arguments | last), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("empty", [{"size": (0, 4)}, {"filters": 0}, {"size": (0, 2), "padding": 2}], ids=str)
def test_empty(runner, empty):
    check(runner, layer(**empty))


@st.composite
def layers(draw):
    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    groups, offset_groups = pair(1, 3)
    kernel, dilation = pair(1, 4), pair(1, 2)
    return layer(
        dtype=draw(st.sampled_from(["float64", "float32", "float16", "bfloat16"])),
        batch=draw(st.integers(1, 3)),
        channels=int(np.lcm(groups, offset_groups)) * draw(st.sampled_from([1, 2, 5, 8, 16, 23, 64])),
        filters=groups * draw(st.integers(4, 50)),
        size=pair(7, 20),
        kernel=kernel,
        groups=groups,
        offset_groups=offset_groups,
        last=draw(st.booleans()),
        masked=draw(st.booleans()),
        stride=pair(1, 3),
        padding=(pair(0, 3), pair(0, 3)),
        dilation=dilation,
    )


@pytest.mark.parametrize("name", ["cpu", pytest.param("gpu-explicit", marks=pytest.mark.gpu)])
@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(arguments=layers())
def test_random_layers(name, arguments):
    check(RUNNERS[name], arguments)


@pytest.mark.parametrize(
    "runner",
    [
        pytest.param(Emulated("staged", H100), marks=pytest.mark.slow),
        pytest.param(OnGpu("staged"), marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float16", "channels": 128, "kernel": (1, 2), "biased": False},  # cuBLAS writes the result
        {"dtype": "float16", "channels": 256, "offset_groups": 2, "size": (2, 19), "activation": "relu"},
        {"dtype": "bfloat16", "batch": 2, "channels": 256, "stride": 2, "masked": False},
    ],
    ids=str,
)
def test_the_staged_path(runner, options):
    arguments = layer(filters=24, last=True, **options)
    check(runner, arguments)
    arguments["offset"][0, :2, 1, 1] = np.nan
    assert np.isnan(runner(nd.deform_conv2d, **arguments)).sum() == 24
