"""The kernels that a T4 gets, under the emulator and on whichever GPU is at hand."""

import numpy as np
import pytest

import numbadcn as nd
from numbadcn.cuda.runtime.program import Card
from tests.cases import CASES, check, check_gradients, exact, layer, random_array
from tests.cuda.test_plans import T4, kernels, plan
from tests.runners import Emulated, OnGpu


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_t4(request, monkeypatch):
    """Gives the runner of a path."""
    if request.param == "emulated":
        return lambda path: Emulated(path, T4._replace(multiprocessors=1))
    from numbadcn.cuda.runtime import driver

    class Posing(Card):
        architecture = driver.gpu(0).card.architecture

    monkeypatch.setattr(driver.gpu(0), "card", Posing(*T4))
    return OnGpu


@pytest.mark.slow_emulation
@pytest.mark.parametrize("case", [name for name, options in CASES.items() if options.get("dtype") == "float16"])
def test_cases(on_t4, case):
    check(on_t4("fused"), layer(**CASES[case]))


@pytest.mark.parametrize(
    "options",
    [
        {"channels": 64, "filters": 40, "kernel": (1, 3), "last": True, "activation": "relu"},
        pytest.param({"channels": 16, "filters": 130, "offset_groups": 2}, marks=pytest.mark.slow_emulation),
        {"channels": 8, "kernel": (1, 1), "padding": 0},  # one step
    ],
    ids=["three steps", "wide", "one step"],
)
def test_the_fused_path(on_t4, options):
    check(on_t4("fused"), layer("float16", size=(3, 4), **options))


def test_nan_passes_the_activation(on_t4):
    arguments = layer("float16", channels=8, filters=8, size=(3, 4), last=True, activation="relu6")
    arguments["offset"][0, :2, 1, 1] = np.nan
    found = np.isnan(on_t4("fused")(nd.deform_conv2d, **arguments))
    np.testing.assert_array_equal(found, np.isnan(exact(nd.deform_conv2d, arguments)))
    assert found.sum() == 8


def test_a_plain_volume(on_t4):
    image, weight = (random_array(*shape).astype("float16") for shape in ((1, 16, 3, 3, 4), (8, 16, 2, 2, 2)))
    check(on_t4("fused"), {"input": image, "weight": weight}, nd.conv3d)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_depthwise_layer(on_t4, dtype):
    check(on_t4("direct"), layer(dtype, channels=8, filters=8, groups=8, last=True))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_gradients(on_t4, dtype):
    check_gradients(on_t4(None), nd.deform_conv2d, layer(dtype, channels=16, filters=8, size=(3, 4), last=True))


def test_its_weights_leave_most_of_l1_to_the_samples():
    _, convolve = kernels(plan((8, 64, 96, 96), 64, card=T4)[0])
    assert convolve.bounds[1] * convolve.shared_bytes <= 32 * 1024


def test_columns_are_staged_only_where_they_stay_in_l2():
    shape = 1, 256, 50, 84
    assert [plan(shape, 256, card=T4._replace(cache_bytes=each << 20))[0].path for each in (4, 40)] == [
        "fused",
        "staged",
    ]
